import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from unhaze.errors import ConfigError, StorageError
from unhaze.outputs import OutputConflictError, OutputWriter, list_source_entries
from unhaze.storage import Location


@pytest.fixture(params=["disk", "bucket", "memory"])
def root(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("bucket")
    return Location.parse(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}")


@pytest.fixture
def disk(tmp_path):
    return Location.parse(tmp_path)


def create_file(file, content=b"original", mode=None):
    file.write(content)
    if mode:
        os.chmod(file.uri, mode)
    return file


def get_mode(file):
    return stat.S_IMODE(os.stat(file.uri).st_mode)


def list_source_keys(source_directory, output_directory):
    return sorted(entry.key for entry in list_source_entries(source_directory, output_directory))


def test_unchanged_result_is_replaced_from_any_output_directory(root):
    OutputWriter(root / "out").write_bytes("day/a.jpg", b"first")
    assert OutputWriter(root / "out/day").write_bytes("a.jpg", b"second").read() == b"second"
    assert root.list_keys() == ["out/day/a.jpg"]


def test_foreign_file_is_replaced_only_with_overwrite(root):
    foreign_file = create_file(root / "a.jpg")
    with pytest.raises(OutputConflictError, match=r"a\.jpg: .*no record.*--overwrite"):
        OutputWriter(root).write_bytes("a.jpg", b"result")
    assert foreign_file.read() == b"original"
    assert OutputWriter(root, overwrite=True).write_bytes("a.jpg", b"result").read() == b"result"


def test_edit_that_keeps_size_and_mtime_is_detected(disk):
    result = Path(OutputWriter(disk).write_bytes("a.jpg", b"rating=1").uri)
    status = result.stat()
    result.write_bytes(b"rating=5")
    os.utime(result, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OutputConflictError, match=r"was changed.*--overwrite"):
        OutputWriter(disk).check_target("a.jpg")


@pytest.mark.parametrize("has_earlier_result", [False, True])
def test_file_written_after_the_check_is_kept(root, has_earlier_result):
    if has_earlier_result:
        OutputWriter(root).write_bytes("a.jpg", b"first")
    (writer := OutputWriter(root)).check_target("a.jpg")
    foreign_file = create_file(root / "a.jpg")
    with pytest.raises(OutputConflictError):
        writer.write_bytes("a.jpg", b"second")
    assert foreign_file.read() == b"original"


def test_one_of_several_concurrent_writers_wins(root):
    barrier = threading.Barrier(6, timeout=20)

    def write_result(index):
        (writer := OutputWriter(root)).check_target("a.jpg")
        barrier.wait()
        try:
            writer.write_bytes("a.jpg", content := b"result %d" % index)
        except OutputConflictError:
            return None
        return content

    with ThreadPoolExecutor(barrier.parties) as executor:
        written_contents = list(filter(None, executor.map(write_result, range(barrier.parties))))
    assert written_contents == [(root / "a.jpg").read()]


def test_overwrite_never_replaces_a_source(root):
    first_source, nested_source = create_file(root / "trip/a.jpg"), create_file(root / "trip/day2/a.jpg")
    for sources in ([root / "trip"], [first_source, nested_source]):
        with pytest.raises(OutputConflictError, match="source"):
            OutputWriter(root / "trip/day2", sources, overwrite=True).write_bytes("a.jpg", b"x", first_source)
    result = OutputWriter(root / "out").write_bytes("a.jpg", b"result")
    with pytest.raises(OutputConflictError, match="is a source"):
        OutputWriter(root / "out", overwrite=True).write_bytes("a.jpg", b"x", result)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_source_is_recognised_under_another_name(disk, create_link):
    source = create_file(disk / "photos/a.jpg")
    create_link(source.uri, (disk / "b.jpg").uri)
    with pytest.raises(OutputConflictError, match="is a source"):
        OutputWriter(disk, [source], overwrite=True).check_target("b.jpg")


def test_names_that_differ_in_case_do_not_share_a_result(disk):
    """The hard link stands for a disk that ignores case."""
    first_result = OutputWriter(disk).write_bytes("Ä.jpg", b"first")
    os.link(first_result.uri, (disk / "ä.jpg").uri)
    with pytest.raises(OutputConflictError, match="differs only in case"):
        OutputWriter(disk, overwrite=True).write_bytes("ä.jpg", b"second")
    (disk / "ä.jpg").delete()
    for key in ("ä.jpg", "Ä.jpg", "ä.jpg"):
        assert OutputWriter(disk).write_bytes(key, key.encode()).read() == key.encode()


def test_two_sources_of_one_run_do_not_share_a_result(disk):
    writer = OutputWriter(disk / "out")
    writer.write_bytes("a.jpg", b"first", create_file(disk / "monday/a.jpg"))
    with pytest.raises(OutputConflictError, match="another source"):
        writer.write_bytes("a.jpg", b"second", create_file(disk / "tuesday/a.jpg"))


def test_result_is_up_to_date_until_source_settings_or_content_change(root):
    source = create_file(root / "a.jpg")

    def is_up_to_date(strength=1.0, **options):
        return OutputWriter(root / "out", settings={"strength": strength}, **options).is_up_to_date(
            "a.jpg", source
        )

    assert not is_up_to_date()
    result = OutputWriter(root / "out", settings={"strength": 1.0}).write_bytes("a.jpg", b"result", source)
    assert (is_up_to_date(), is_up_to_date(strength=0.5), is_up_to_date(overwrite=True)) == (
        True,
        False,
        False,
    )
    (writer := OutputWriter(root / "out", settings={"strength": 1.0})).check_target("b.jpg", source)
    create_file(source, b"changed while it was processed")
    writer.write_bytes("b.jpg", b"result", source)
    assert not is_up_to_date()
    assert not OutputWriter(root / "out", settings={"strength": 1.0}).is_up_to_date("b.jpg", source)
    OutputWriter(root / "out", settings={"strength": 1.0}).write_bytes("a.jpg", b"result", source)
    create_file(result, b"edited")
    assert not is_up_to_date()


def test_temporary_file_is_committed_only_on_success(root, tmp_path):
    writer = OutputWriter(root)
    with pytest.raises(ZeroDivisionError), writer.open_stream("clip.mp4") as stream:
        stream.write(b"%d" % (1 / 0))
    assert root.list_keys() == []
    with writer.open_temporary_file("clip.mp4") as path:
        assert path.name == "clip.mp4"
        path.write_bytes(b"first")
        path.with_suffix(".ovr").write_bytes(b"discarded")
    with OutputWriter(root).open_stream("clip.mp4") as stream:
        stream.write(b"?econd")
        stream.seek(0)
        stream.write(b"s")
    assert (root.list_keys(), (root / "clip.mp4").read()) == (["clip.mp4"], b"second")
    assert not path.parent.exists()
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(("source_mode", "expected_mode"), [(0o600, 0o600), (0o640, 0o640), (0o555, 0o644)])
def test_result_is_no_more_readable_than_its_source(disk, source_mode, expected_mode):
    source = create_file(disk / "a.jpg", mode=source_mode)
    writer = OutputWriter(disk / "out", [source, create_file(disk / "b.jpg", mode=0o644)])
    writer.write_bytes("bytes.jpg", b"x", source)
    writer.write_bytes("report.html", b"x")
    with writer.open_stream("stream.jpg", source) as stream:
        stream.write(b"x")
    default_mode = get_mode(create_file(disk / "default"))
    for key in ("bytes.jpg", "report.html", "stream.jpg"):
        assert get_mode(disk / "out" / key) & 0o755 == expected_mode & default_mode


def test_sync_tolerates_a_moved_result_but_not_a_device_error(disk, monkeypatch):
    def fail_sync(_descriptor):
        raise OSError(errno.EIO, "Input/output error")

    (writer := OutputWriter(disk)).write_bytes("a.jpg", b"x").delete()
    writer.sync_written_files()
    writer.write_bytes("b.jpg", b"x")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(StorageError, match="Input/output error"):
        writer.sync_written_files()


def test_replaced_result_stays_private(disk):
    os.chmod(OutputWriter(disk).write_bytes("a.jpg", b"first").uri, 0o600)
    assert get_mode(OutputWriter(disk).write_bytes("a.jpg", b"second")) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may assign any group")
def test_another_group_does_not_gain_access(disk):
    source = create_file(disk / "a.jpg", mode=0o640)
    os.chown(source.uri, -1, os.getegid() + 1)
    assert get_mode(OutputWriter(disk / "out").write_bytes("a.jpg", b"x", source)) == 0o600


@pytest.mark.parametrize("key", ["../a.jpg", "a/../../b.jpg", "/a.jpg", "./a.jpg"])
def test_key_cannot_leave_the_output_directory(disk, key):
    with pytest.raises(StorageError, match="not a relative path"):
        OutputWriter(disk / "out").write_bytes(key, b"x")


def test_file_or_directory_in_the_way_is_named(disk):
    create_file(disk / "file")
    create_file(disk / "a.jpg/inner")
    with pytest.raises(ConfigError, match="file is a file"):
        OutputWriter(disk / "file/out").check_directory()
    with pytest.raises(StorageError, match="file is a file, not a directory"):
        OutputWriter(disk).write_bytes("file/a.jpg", b"x")
    with pytest.raises(OutputConflictError, match="it is a directory"):
        OutputWriter(disk, overwrite=True).write_bytes("a.jpg", b"x")


def test_result_emptied_by_a_power_failure_is_replaced_and_a_truncated_record_is_ignored(disk, tmp_path):
    create_file(OutputWriter(disk).write_bytes("a.jpg", b"first"), b"")
    [record_file] = tmp_path.glob(".unhaze/*")
    record_file.write_bytes(record_file.read_bytes() + b'\n{"key_hash": "12')
    for content in (b"second", b"third"):
        assert OutputWriter(disk).write_bytes("a.jpg", content).read() == content


def test_earlier_results_are_sources_only_if_their_output_directory_is_given(root):
    trip = root / "trip"
    for key in ("a.jpg", "day/b.jpg"):
        OutputWriter(trip / "soft").write_bytes(key, b"result", create_file(trip / key))
    OutputWriter(trip).write_bytes("a.dehazed.jpg", b"result")
    for key in ("soft/foreign.jpg", "strong/foreign.jpg"):
        create_file(trip / key)
    assert list_source_keys(trip, trip / "strong") == ["a.jpg", "day/b.jpg", "soft/foreign.jpg"]
    assert list_source_keys(trip / "soft", root / "depth") == ["a.jpg", "day/b.jpg", "foreign.jpg"]
