import json

import pytest

from unhaze.errors import ModelError
from unhaze.storage import Location
from unhaze.versioning import read_versioned_json

MIGRATIONS = (
    lambda document: document | {"size": 1},
    lambda document: document | {"size": 10 * document["size"]},
)


def read_document(directory, **document):
    (file := Location.parse(directory / "a.json")).write(json.dumps(document).encode())
    return read_versioned_json(file, MIGRATIONS, ModelError)


@pytest.mark.parametrize(("version", "expected_size"), [(1, 10), (2, 70), (3, 7)])
def test_later_migrations_are_applied_in_order(tmp_path, version, expected_size):
    assert read_document(tmp_path, format_version=version, size=7)["size"] == expected_size


@pytest.mark.parametrize(("version", "message"), [(4, "upgrade unhaze"), (0, "invalid"), ("1", "invalid")])
def test_unknown_version_is_refused(tmp_path, version, message):
    with pytest.raises(ModelError, match=rf"a\.json has .*{message}"):
        read_document(tmp_path, format_version=version)
