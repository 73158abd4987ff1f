import os

import pytest

from unhaze.errors import ClusterError, ImageError
from unhaze.platform.cluster import open_ray_session
from unhaze.platform.ray_map import map_on_ray
from unhaze.platform.resources import WorkerPlan

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def map_items():
    def double_item(item):
        if item == "crash":
            os._exit(1)
        if item == "refuse":
            raise ImageError("a cause")
        return item * 2

    with open_ray_session():
        yield lambda *items: sorted(map_on_ray(lambda: double_item, items, WorkerPlan(1, 1, 0)))


def test_any_string_round_trips_and_a_worker_error_is_reraised(map_items):
    assert map_items("a", "\udcff") == ["aa", "\udcff\udcff"]
    with pytest.raises(ImageError) as raised:
        map_items("a", "refuse")
    assert str(raised.value) == "a cause"


def test_an_item_that_kills_every_worker_ends_the_job(map_items):
    with pytest.raises(ClusterError, match="3 workers crashed or were killed over crash"):
        map_items("a", "crash")
