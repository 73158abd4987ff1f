"""`process_file` returns every failure as a result with its kind."""

import threading
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from tests.inference.support import get_engine
from tests.support import create_hazy_scene
from unhaze import images
from unhaze.errors import DeviceError
from unhaze.inference.depth import open_depth_engine
from unhaze.media.companions import write_depth_companion
from unhaze.media.process import process_bytes, process_file
from unhaze.media.result import ErrorKind, FileStatus
from unhaze.media.streams import FileTarget
from unhaze.options import FileOptions
from unhaze.outputs import OutputWriter
from unhaze.storage import Location

PNG = images.encode_pixels(create_hazy_scene(), "png")


@pytest.fixture
def run_file(tmp_path):
    def process_source(key="a.png", **arguments):
        source = Location.parse(tmp_path / "a.png")
        target = FileTarget(OutputWriter(Location.parse(tmp_path / "out"), [source]), key, source)
        return process_file(get_engine(), source, target, **arguments)

    (tmp_path / "a.png").write_bytes(PNG)
    return process_source


def test_a_file_and_its_bytes_give_the_same_result(run_file, tmp_path):
    on_disk = run_file(companions=[partial(write_depth_companion, open_depth_engine())])
    in_memory = process_bytes(get_engine(), PNG)
    assert (tmp_path / "out/a.png").read_bytes() == in_memory.content != PNG
    assert (tmp_path / "out/a.png.depth.png").read_bytes() == process_bytes(open_depth_engine(), PNG).content
    for result in (on_disk, in_memory):
        assert (result.status, result.format, result.width, result.height) == ("done", "png", 128, 96)
        assert (result.error_kind, result.reason) == (None, None)
        assert result.seconds > 0


def test_the_result_is_written_outside_the_compute_slot(run_file, monkeypatch):
    slot, lock_states = threading.Lock(), {}
    encode = images.encode
    monkeypatch.setattr(
        images, "encode", lambda *arguments: lock_states.update(encode=slot.locked()) or encode(*arguments)
    )
    monkeypatch.setattr(FileTarget, "write_bytes", lambda *_: lock_states.update(write=slot.locked()))
    run_file(compute_slot=slot).raise_for_error()
    assert lock_states == {"encode": True, "write": False}


@pytest.mark.parametrize(
    ("content", "max_pixels", "expected"),
    [
        (b"plain text", 10**6, ErrorKind.UNSUPPORTED_IMAGE),
        (PNG[: len(PNG) // 2], 10**6, ErrorKind.INVALID_IMAGE),
        (PNG, 100, ErrorKind.IMAGE_TOO_LARGE),
    ],
    ids=["text", "truncated", "large"],
)
def test_a_bad_image_has_its_kind(content, max_pixels, expected):
    result = process_bytes(get_engine(), content, file_options=FileOptions(max_pixels=max_pixels))
    assert (result.status, result.error_kind) == (FileStatus.FAILED, expected)


def test_a_storage_error_has_its_kind_and_a_reason_without_the_name(run_file, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/foreign.png").write_text("the user's own")
    conflict, unwritable = run_file("foreign.png"), run_file("../outside.png")
    (tmp_path / "a.png").unlink()
    missing = run_file()
    assert [result.error_kind for result in (conflict, unwritable, missing)] == [
        ErrorKind.OUTPUT_CONFLICT,
        ErrorKind.WRITE_ERROR,
        ErrorKind.MISSING_SOURCE,
    ]
    assert not any(str(tmp_path) in result.reason for result in (conflict, unwritable, missing))


@pytest.mark.parametrize(
    "allocate",
    [
        pytest.param(lambda: np.empty(2**60, np.uint8), id="NumPy"),
        pytest.param(lambda: torch.empty(2**60, dtype=torch.uint8), id="torch"),
        pytest.param(lambda: cv2.resize(np.ones((2, 2)), (2**27, 2**27)), id="OpenCV"),
    ],
)
def test_a_failed_allocation_is_reported_as_out_of_memory(allocate, monkeypatch):
    monkeypatch.setattr("unhaze.inference.pytorch.backend.apply_correction", lambda *_: allocate())
    result = process_bytes(get_engine(), PNG)
    assert (result.error_kind, result.reason) == (ErrorKind.OUT_OF_MEMORY, "out of memory")
    with pytest.raises(MemoryError):
        result.raise_for_error()


def test_only_a_failed_gpu_is_raised(monkeypatch):
    def fail_with(error):
        def raise_error(*_):
            raise error

        monkeypatch.setattr("unhaze.inference.pytorch.backend.apply_correction", raise_error)
        return process_bytes(get_engine(), PNG)

    result = fail_with(ZeroDivisionError("first line\nsecond line"))
    assert (result.error_kind, result.reason) == (ErrorKind.INTERNAL_ERROR, "ZeroDivisionError: first line")
    with pytest.raises(DeviceError, match="illegal memory access"):
        fail_with(torch.AcceleratorError("CUDA error: an illegal memory access was encountered"))
