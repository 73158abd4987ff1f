import pytest
import torch
from PIL import Image

from tests.support import create_scene
from unhaze.data.corpus import Example, ExampleKind, find_examples, split_examples
from unhaze.data.haze import HazeConfig
from unhaze.data.pairing import match_by_name
from unhaze.data.sampler import Sampler
from unhaze.data.scenes import DataConfig
from unhaze.errors import ConfigError, TrainingError
from unhaze.storage import Location

CPU = torch.device("cpu")


def write_photos(root, *keys, colour=None):
    for key in keys:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (Image.new("RGB", (40, 40), colour) if colour else Image.fromarray(create_scene(40, 40))).save(
            root / key
        )


def create_sampler(root, on_skip=pytest.fail):
    return Sampler(find_examples(Location.parse(root)), DataConfig(size=16), 0, on_skip)


@pytest.mark.parametrize(
    ("hazy", "clear"),
    [
        ("a.jpg", "a.png"),
        ("0001_0.8_0.2.jpg", "0001.png"),
        ("1400_1.png", "1400.png"),
        ("01_hazy.png", "01_GT.png"),
        ("01_indoor_hazy.jpg", "01_indoor_GT.jpg"),
        ("IMG_12_0.8_0.2.jpg", "IMG_12.png"),
        ("day/a.png", "day/a.png"),
    ],
)
def test_pairs_match_by_name(hazy, clear):
    assert match_by_name([hazy], ["0002.png", "IMG.png", "night/a.png", clear]) == {hazy: clear}


def test_an_ambiguous_match_is_refused():
    with pytest.raises(ConfigError, match="matches both"):
        match_by_name(["a.bmp"], ["a.png", "a.jpg"])


def test_nothing_beside_clear_and_depth_is_read(tmp_path):
    write_photos(tmp_path, "clear/a.jpg", "clear/b.jpg", "depth/a.png", "eval/c.png", "d.png")
    examples = find_examples(Location.parse(tmp_path))
    assert [(example.name, bool(example.depth)) for example in examples] == [
        ("a.jpg", True),
        ("b.jpg", False),
    ]


def test_real_pairs_are_used_as_they_are(tmp_path):
    write_photos(tmp_path, "clear/01_GT.png", colour=(51, 51, 51))
    write_photos(tmp_path, "hazy/01_hazy.png", colour=(204, 204, 204))
    pair = create_sampler(tmp_path).load_batch([0], CPU).build_pair(HazeConfig())
    assert (pair.hazy.unique().tolist(), pair.target.unique().tolist()) == (
        [pytest.approx(0.8)],
        [pytest.approx(0.2)],
    )


def test_an_unreadable_photo_is_reported_once_and_skipped(tmp_path):
    write_photos(tmp_path, "good.png")
    (tmp_path / "bad.jpg").write_text("no")
    reports = []
    assert len(create_sampler(tmp_path, reports.append).load_batch(range(6), CPU).image) == 6
    assert len(reports) == 1
    assert "bad.jpg" in reports[0]


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(TrainingError, match="no photos"):
        find_examples(Location.parse(tmp_path))


def test_adding_photos_moves_none_between_training_and_validation():
    examples = [Example(f"{number}.jpg", Location("/x")) for number in range(300)]
    assert set(split_examples(examples[:200], 0.1)[1]) < set(split_examples(examples, 0.1)[1])


def test_each_kind_of_photo_fills_its_share_of_a_batch(tmp_path):
    write_photos(tmp_path, "clear/a.png", "haze-free/a.png", "hazy-unpaired/a.png")
    config = DataConfig(size=16, haze_free_share=0.3, unpaired_share=0.1)
    batch = Sampler(find_examples(Location.parse(tmp_path)), config, 0, pytest.fail).load_batch(
        range(50), CPU
    )
    assert batch.kind.flatten().bincount().tolist() == pytest.approx([30, 15, 5], abs=1)
    assert batch.has_target.sum() == pytest.approx(45, abs=1)


def test_scenes_fill_the_share_of_a_missing_directory(tmp_path):
    write_photos(tmp_path, "clear/a.png")
    config = DataConfig(size=16, haze_free_share=0.3, unpaired_share=0.1)
    batch = Sampler(find_examples(Location.parse(tmp_path)), config, 0, pytest.fail).load_batch(
        range(20), CPU
    )
    assert batch.kind.unique().tolist() == [ExampleKind.SCENE]


@pytest.mark.parametrize("crop", ["patch", "scene", "device"])
def test_labels_and_the_hazy_twin_stay_aligned_with_the_cropped_photo(tmp_path, crop):
    pixels = create_scene(40, 40)
    layers = {"clear": pixels, "hazy": 255 - pixels, "depth": pixels[..., 0], "sky": pixels[..., 1]}
    for directory, layer in layers.items():
        (tmp_path / directory).mkdir()
        Image.fromarray(layer).save(tmp_path / directory / "a.png")
    sampler = Sampler(find_examples(Location.parse(tmp_path)), DataConfig(size=32, crop=crop), 0, pytest.fail)
    batch = sampler.load_batch(range(4), CPU)
    assert not torch.equal(batch.image[0], batch.image[1])
    assert (torch.cat([batch.nearness, batch.sky], 1) - batch.image[:, :2]).abs().mean() < 0.015
    assert (1 - batch.real_hazy - batch.image).abs().mean() < 0.005
