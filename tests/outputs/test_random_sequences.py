"""Random sequences of writers, edits and foreign files over one tree."""

import os
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.bulk.inline import replace_ray_with_inline_worker
from tests.support import create_hazy_scene, run_cli
from unhaze import Dehazer, images
from unhaze.errors import UnhazeError
from unhaze.outputs import OutputWriter
from unhaze.storage import Location

DIRECTORIES = st.sampled_from(["trip", "trip/day", "out", "alias"])
"""`alias` is a symbolic link to `trip/day`."""
NAMES = st.sampled_from(["a.jpg", "a.jpg.png", "a.dehazed.jpg", "a.jpg.compare.jpg"])
WRITERS = ["dehaze", "dehaze --compare", "dehaze --format=png", "depth", "bulk", "Dehazer", "stream"]
STEPS = st.one_of(
    st.tuples(st.sampled_from(WRITERS), DIRECTORIES, DIRECTORIES, st.sampled_from([0, 0.5, 1])),
    st.tuples(st.sampled_from(["create", "edit", "delete"]), DIRECTORIES, NAMES, st.none()),
)


@pytest.fixture(scope="module", autouse=True)
def inline_bulk():
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace_ray_with_inline_worker(monkeypatch)
        yield


def run_writer(name, source, output_directory, strength):
    """Refusals and failures are expected; only what happens to the files is checked."""
    command, *flags = name.split()
    model_flags = ["--model=ipc-fast", f"--strength={strength}", *flags]
    if command == "dehaze":
        run_cli("dehaze", source, "-o", output_directory, *model_flags)
    elif command == "depth":
        run_cli("depth", source, "-o", output_directory)
    elif command == "bulk":
        run_cli("bulk", source, output_directory, *model_flags)
    elif command == "Dehazer":
        with suppress(UnhazeError):
            out = None if source == output_directory else output_directory
            Dehazer("ipc-fast", strength=strength)(source / "a.jpg", out=out)
    else:
        with (
            suppress(UnhazeError),
            OutputWriter(Location.parse(output_directory)).open_stream("a.jpg") as stream,
        ):
            stream.write(b"streamed at %f" % strength)


@settings(max_examples=20)
@given(st.lists(STEPS, min_size=4, max_size=8))
@example([("bulk", "trip", "out", 1), ("edit", "out", "a.jpg", None), ("dehaze", "trip", "out", 0.5)])
@example([("dehaze", "trip", "out", 0), ("dehaze", "out", "trip", 1), ("bulk", "out", "alias", 1)])
def test_no_file_that_a_user_wrote_ever_changes(tmp_path_factory, steps):
    root, seeds, user_files = tmp_path_factory.mktemp("tree").resolve(), count(), {}

    def write_user_file(file, content):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        user_files[file] = content

    for key in ("trip/a.jpg", "trip/day/a.jpg"):
        write_user_file(root / key, images.encode_pixels(create_hazy_scene(24, 32, next(seeds)), "jpeg"))
    (root / "alias").symlink_to("trip/day")

    for action, directory, target, strength in steps:
        file = (root / directory / target).resolve()
        if action == "create":
            write_user_file(file, images.encode_pixels(create_hazy_scene(24, 32, next(seeds)), "jpeg"))
        elif action == "edit" and file.exists():  # in place, and with the same size and mtime
            status, content = file.stat(), file.read_bytes()
            write_user_file(file, content[:-4] + next(seeds).to_bytes(2) + content[-2:])
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif action == "delete":
            file.unlink(missing_ok=True)
            user_files.pop(file, None)
        elif action in WRITERS:
            run_writer(action, root / directory, root / target, strength)
        assert {file: file.read_bytes() for file in user_files} == user_files
