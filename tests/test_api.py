import copy
import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import create_hazy_scene, run_cli
from unhaze import Dehazer, images
from unhaze.errors import ConfigError, ImageError, LossWarning, StorageError
from unhaze.models.weights import BUNDLED_DIRECTORY

HAZY = create_hazy_scene()
ALPHA = np.random.default_rng(0).integers(1, 256, HAZY.shape[:2], np.uint8)


@pytest.fixture(scope="module")
def dehazer():
    return Dehazer("ipc-fast", device="cpu")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(HAZY).save(tmp_path / "hazy.png")
    return tmp_path / "hazy.png"


def test_every_input_type_is_returned_as_that_type_with_the_commands_pixels(dehazer, photo, tmp_path):
    (hard_link := tmp_path / "b.png").hardlink_to(photo)
    array, image, content, path, name = dehazer(
        [HAZY, Image.open(photo), photo.read_bytes(), photo, str(hard_link)]
    )
    assert (path, name) == (tmp_path / "hazy.dehazed.png", str(tmp_path / "b.dehazed.png"))
    assert isinstance(image, Image.Image)
    assert run_cli("dehaze", photo, "-o", tmp_path / "out", "--device", "cpu", "--model", "ipc-fast") == 0
    assert content == path.read_bytes()
    assert np.abs(array.astype(int) - Image.open(tmp_path / "out/hazy.png")).max() <= 1
    assert np.array_equal(array, image)
    assert np.array_equal(array, Image.open(io.BytesIO(content)))
    assert not np.array_equal(array, HAZY)


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), (">u2", 65535), ("f2", 1), ("f4", 1), ("f8", 1)])
def test_an_array_keeps_its_dtype_and_is_not_changed(dehazer, dtype, white):
    hazy = (HAZY / 255 * white).astype(dtype)
    hazy.flags.writeable = False
    result = dehazer(hazy)
    assert (result.dtype, result.flags.writeable) == (hazy.dtype, True)
    assert np.abs(result.astype(float) / white * 255 - dehazer(HAZY)).mean() < 1


@pytest.mark.parametrize(
    "hazy", [HAZY[..., 0], HAZY[..., :1], HAZY[::-1, ::2, ::-1], np.asfortranarray(HAZY)]
)
def test_grey_arrays_and_views_keep_their_shape(dehazer, hazy):
    assert dehazer(hazy).shape == hazy.shape
    assert np.array_equal(dehazer(hazy), dehazer(hazy.copy()))


def test_an_arrays_alpha_is_unchanged(dehazer):
    assert np.array_equal(dehazer(np.dstack([HAZY, ALPHA])), np.dstack([dehazer(HAZY), ALPHA]))


@pytest.mark.parametrize("hazy", [HAZY, HAZY / 255, Image.fromarray(HAZY).quantize()])
def test_strength_zero_gives_an_exact_copy(hazy):
    same = Dehazer(strength=0)(hazy)
    assert same is not hazy
    assert np.array_equal(same, hazy)


def test_more_strength_changes_more():
    changes = [
        np.abs(Dehazer("ipc-fast", value)(HAZY) - HAZY.astype(float)).mean() for value in (0.5, 1, 1.5)
    ]
    assert 0 < changes[0] < changes[1] < changes[2]


@pytest.mark.parametrize(
    ("hazy", "accepted"),
    [
        (HAZY.transpose(2, 0, 1), r"\(H, W, 3\)"),
        (HAZY[None], r"\(H, W, 3\)"),
        (HAZY[:0], r"\(H, W, 3\)"),
        (HAZY[0, 0], r"\(H, W, 3\)"),
        (HAZY.astype(np.int64), "uint8, uint16, or floats from 0 to 1; got int64"),
        (HAZY > 100, "got bool"),
        (HAZY.astype(np.float32), "floats from 0 to 1; got floats from"),
        (HAZY / 255 - 1, "floats from 0 to 1"),
        (HAZY * np.nan, "floats from 0 to 1; got floats from nan"),
        (Image.new("F", (9, 9)), "use L, RGB"),
    ],
)
def test_an_invalid_array_is_refused_with_what_is_accepted(dehazer, hazy, accepted):
    with pytest.raises(ValueError, match=accepted):
        dehazer(hazy)


@pytest.mark.parametrize("hazy", [None, {"a": HAZY}, HAZY.tolist()])
def test_an_unknown_type_is_refused_with_what_is_accepted(dehazer, hazy):
    with pytest.raises(TypeError, match="a path, bytes, a PIL image, a NumPy array"):
        dehazer(hazy)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "I;16"])
def test_a_pil_image_keeps_its_mode(dehazer, mode):
    grey16 = Image.fromarray(HAZY[..., 0].astype(np.uint16) * 257)
    hazy = grey16 if mode == "I;16" else Image.fromarray(HAZY).convert(mode)
    result = dehazer(hazy)
    assert (result.mode, result.size) == (mode, hazy.size)
    assert not np.array_equal(result, hazy)


def test_a_pil_image_is_seen_upright_and_keeps_its_info(dehazer, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(HAZY)).save(tmp_path / "turned.png", exif=exif, dpi=(254, 254))
    hazy = Image.open(tmp_path / "turned.png")
    result = dehazer(hazy)
    assert result.info == hazy.info
    assert np.abs(np.asarray(result, int) - np.rot90(dehazer(HAZY))).max() <= 1


def test_a_pil_animation_is_refused(dehazer, tmp_path):
    Image.fromarray(HAZY).save(tmp_path / "a.gif", append_images=[Image.fromarray(255 - HAZY)])
    with pytest.raises(ImageError, match="animation"):
        dehazer(Image.open(tmp_path / "a.gif"))


def test_out_is_a_directory_or_a_file(dehazer, photo, tmp_path):
    assert dehazer([photo], out=tmp_path / "results") == [tmp_path / "results/hazy.png"]
    assert Image.open(dehazer(photo, out=tmp_path / "clear.JPG")).format == "JPEG"
    assert Image.open(Dehazer(format="webp")(photo)).filename == str(tmp_path / "hazy.dehazed.png.webp")


def test_no_source_or_result_is_overwritten(dehazer, photo, tmp_path):
    before = photo.read_bytes()
    for hazy, out in [(photo, photo), (photo, tmp_path), ([photo, photo], None), (HAZY, tmp_path)]:
        with pytest.raises(ConfigError, match="`out`"):
            dehazer(hazy, out)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_bad_file_is_named(dehazer, tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(ImageError, match=r"empty\.jpg: the file is empty"):
        dehazer(tmp_path / "empty.jpg")
    with pytest.raises(StorageError, match=r"missing\.jpg: no such file"):
        dehazer(Path("missing.jpg"))


def test_a_loss_is_a_warning(tmp_path):
    Image.fromarray(np.dstack([HAZY, ALPHA])).save(tmp_path / "a.png")
    with pytest.warns(LossWarning, match="a.png: not kept in jpeg: transparency"):
        Dehazer(format="jpeg")(tmp_path / "a.png")


def test_a_list_divides_the_callers_threads_and_does_not_change_their_count(monkeypatch):
    dehazer, thread_counts = Dehazer("ipc-fast", device="cpu"), []
    monkeypatch.setattr("unhaze.threads.count_usable_cores", lambda: 2)
    monkeypatch.setattr(dehazer, "_dehaze_input", lambda *_: thread_counts.append(torch.get_num_threads()))
    torch.set_num_threads(4)
    dehazer([create_hazy_scene()] * 3)
    assert (thread_counts, torch.get_num_threads()) == ([2, 2, 2], 4)


@pytest.mark.parametrize(("out", "name"), [(None, "hazy.dehazed.png"), ("results", "results/hazy.png")])
def test_a_foreign_file_is_replaced_only_with_overwrite(dehazer, photo, tmp_path, out, name):
    out, foreign = out and tmp_path / out, tmp_path / name
    foreign.parent.mkdir(exist_ok=True)
    for overwrite in (
        lambda: dehazer(photo, out, overwrite=True),
        lambda: Dehazer("ipc-fast", overwrite=True)(photo, out),
    ):
        foreign.write_text("the user's own")
        with pytest.raises(StorageError, match=f"{name}.*--overwrite"):
            dehazer(photo, out)
        assert foreign.read_text() == "the user's own"
        assert overwrite().read_bytes() == dehazer(photo.read_bytes())
    assert Dehazer(strength=0)(photo, out).read_bytes() == photo.read_bytes()


def test_a_file_that_out_names_is_replaced_unless_it_is_the_source(dehazer, photo, tmp_path):
    (tmp_path / "named.png").write_text("old")
    assert dehazer(photo, tmp_path / "named.png").read_bytes() == dehazer(photo.read_bytes())
    (tmp_path / "link.png").hardlink_to(photo)
    with pytest.raises(StorageError, match="is a source"):
        dehazer(photo, tmp_path / "link.png", overwrite=True)


def test_one_failure_does_not_stop_a_list(dehazer, photo, tmp_path):
    copies = [Path(shutil.copy(photo, tmp_path / f"{index}.png")) for index in range(8)]
    copies[0].write_text("not an image")
    with pytest.raises(ImageError, match=r"0\.png"):
        dehazer(copies, out=tmp_path / "results")
    assert len(list(tmp_path.glob("results/*.png"))) == 7


def test_a_pickle_holds_the_options_and_the_weights(tmp_path):
    shutil.copytree(BUNDLED_DIRECTORY / "ipc-fast", tmp_path / "model")
    original = Dehazer(tmp_path / "model", 1.3, overrides={"finish.enabled": False}, format="bmp")
    expected = original(HAZY)
    shutil.rmtree(tmp_path / "model")
    for duplicate in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert np.array_equal(duplicate(HAZY), expected)
        assert duplicate(images.encode_pixels(HAZY, "png")).startswith(b"BM")


def test_dehazing_changes_no_environment_variable_and_imports_no_platform(tmp_path):
    script = """
import os, sys, cv2, numpy, threadpoolctl, timm, torch._dynamo  # some of these set variables themselves
before = dict(os.environ)
from unhaze import Dehazer
Dehazer()([numpy.zeros((8, 8, 3), "uint8")])
assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
assert "unhaze.platform" not in sys.modules
"""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
