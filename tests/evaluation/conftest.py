import pytest
from PIL import Image

from tests.support import create_hazy_scene, create_scene


@pytest.fixture
def dataset(tmp_path):
    """Three pairs, named as RESIDE names them, and another tool's results."""
    for part in ("hazy", "clear", "theirs"):
        (tmp_path / "roads" / part).mkdir(parents=True)
    for seed in range(3):
        Image.fromarray(create_hazy_scene(seed=seed)).save(tmp_path / f"roads/hazy/{seed}_0.8_0.2.png")
        Image.fromarray(create_scene(seed=seed)).save(tmp_path / f"roads/clear/{seed}.png")
        Image.fromarray(create_scene(seed=seed) // 2).save(tmp_path / f"roads/theirs/{seed}_0.8_0.2.tif")
    return tmp_path / "roads"
