import ntpath
import os

import pytest

from unhaze.errors import StorageError
from unhaze.storage import FileAlreadyExistsError, Location, MissingFileError, location

SPECIAL_KEYS = ["a b.jpg", "#1 100%25+[x]*.jpg", "q?versionId=1.jpg", "雾/туман.jpg", "<&>'\".jpg"]


@pytest.fixture(params=["disk", "bucket", "memory"])
def directory(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("bucket") / "top [1]"
    return Location.parse(
        tmp_path / "top [1]" if request.param == "disk" else f"memory://{tmp_path.name}/top"
    )


def test_names_are_literal(directory):
    for key in SPECIAL_KEYS:
        (directory / key).write(key.encode())
    Location(f"{directory}-neighbour/x.jpg").write(b"x")
    assert directory.list_keys() == sorted(SPECIAL_KEYS)
    assert [(directory / key).read().decode() for key in SPECIAL_KEYS] == SPECIAL_KEYS
    directory.delete_keys(SPECIAL_KEYS[1:])
    assert directory.list_keys() == SPECIAL_KEYS[:1]


def test_files_and_directories_are_distinguished(directory):
    assert (directory.exists(), directory.is_directory(), directory.list_keys()) == (False, False, [])
    (file := directory / "deep/a.jpg").write(b"a")
    assert (directory.exists(), directory.is_directory()) == (True, True)
    assert (file.exists(), file.is_directory()) == (True, False)
    file.delete()
    with pytest.raises(MissingFileError, match=r"deep/a\.jpg: no such file"):
        file.read()
    assert file.get_info() is None


def test_listing_reports_new_versions_and_excludes_a_directory(directory):
    for key in ("a.jpg", "out/b.jpg", "outer/c.jpg"):
        (directory / key).write(b"1")
    initial_entries = set(directory.walk(excluded_directory=directory / "out"))
    assert {entry.key for entry in initial_entries} == {"a.jpg", "outer/c.jpg"}
    (directory / "a.jpg").write(b"22")
    [changed_entry] = set(directory.walk(excluded_directory=directory / "out")) - initial_entries
    assert changed_entry[:3] == ("a.jpg", 2, (directory / "a.jpg").get_info().version)


def test_listing_skips_system_directories(directory):
    system_directories = ["@eaDir/x.jpg", "a/.Trash-1000/files", "$Recycle.Bin/S-1-5", "#recycle", "__MACOSX"]
    user_keys = [".hidden/b.jpg", "Trash/b.jpg", "my.thumbnails/b.jpg"]
    for key in (*user_keys, *(f"{name}/b.jpg" for name in system_directories)):
        (directory / key).write(b"1")
    assert directory.list_keys() == user_keys
    assert (directory / "#recycle").list_keys() == ["b.jpg"]


def test_exclusive_write_keeps_the_existing_file(directory, tmp_path):
    (directory / "a").write(b"first", exclusive=True)
    (local_file := tmp_path / "second").write_bytes(b"second")
    for content in (b"second", local_file):
        with pytest.raises(FileAlreadyExistsError):
            (directory / "a").write(content, exclusive=True)
    assert (directory.list_keys(), (directory / "a").read()) == (["a"], b"first")


def test_exclusive_write_works_without_hard_links(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(os, "link", refuse_link)
    Location.parse(tmp_path / "a").write(b"first", exclusive=True)
    with pytest.raises(FileAlreadyExistsError):
        Location.parse(tmp_path / "a").write(b"second", exclusive=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("s3_block_bytes", [4, 10, 100])
def test_reader_is_seekable(directory, s3_block_bytes, monkeypatch):
    monkeypatch.setattr("unhaze.storage.s3._READ_BLOCK_BYTES", s3_block_bytes)
    (directory / "empty").write(b"")
    with (directory / "empty").open_reader() as stream:
        assert stream.read() == b""
    (directory / "a").write(b"0123456789")
    with (directory / "a").open_reader() as stream:
        stream.seek(-4, os.SEEK_END)
        assert stream.read(2) == b"67"


def test_listing_follows_links_except_cycles(tmp_path):
    (Location.parse(tmp_path) / "elsewhere/a.jpg").write(b"a")
    (tmp_path / "top").mkdir()
    for name, target in {"linked": "../elsewhere", "cycle": ".", "broken.jpg": "gone"}.items():
        (tmp_path / "top" / name).symlink_to(target)
    os.mkfifo(tmp_path / "top/pipe.jpg")
    assert Location.parse(tmp_path / "top").list_keys() == ["broken.jpg", "linked/a.jpg"]


def test_unreadable_subdirectory_is_one_entry(tmp_path, monkeypatch):
    """Permission bits do not restrict root, so the system call is replaced."""
    directory, scan_directory = Location.parse(tmp_path), os.scandir

    def scan_unless_private(path):
        if path.endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    for key in ("private/a.jpg", "private/b.jpg", "public/c.jpg"):
        (directory / key).write(b"1")
    monkeypatch.setattr(os, "scandir", scan_unless_private)
    expected = [("private/", "cannot list: Permission denied"), ("public/c.jpg", "")]
    assert [(entry.key, entry.error) for entry in directory.walk()] == expected
    for unlistable in (directory, directory / "private"):
        with pytest.raises(StorageError, match=r"private.*Permission denied"):
            unlistable.list_keys()


def test_identity_is_device_and_inode(tmp_path):
    root = Location.parse(tmp_path)
    for key in ("photos/a.jpg", "photos/copy.jpg"):
        (root / key).write(b"a")
    (tmp_path / "alias").symlink_to("photos")
    (tmp_path / "link.jpg").hardlink_to(tmp_path / "photos/a.jpg")
    assert (root / "link.jpg").is_same_file(root / "alias/a.jpg")
    assert not (root / "photos/a.jpg").is_same_file(root / "photos/copy.jpg")
    assert (root / "photos").contains(root / "alias/new/b.jpg")
    assert not (root / "photos").contains(root / "photos2")


@pytest.mark.parametrize(
    ("text", "expected_uri", "expected_parent"),
    [
        (r"C:\Users\me\a.jpg", "C:/Users/me/a.jpg", "C:/Users/me"),
        (r"D:\a.jpg", "D:/a.jpg", "D:/"),
        ("D://trip/a.jpg", "D:/trip/a.jpg", "D:/trip"),
        ("file:///C:/trip/a.jpg", "C:/trip/a.jpg", "C:/trip"),
        (r"\\nas\share\trip\a.jpg", "//nas/share/trip/a.jpg", "//nas/share/trip"),
    ],
)
def test_windows_paths_are_parsed(text, expected_uri, expected_parent, monkeypatch):
    monkeypatch.setattr(location, "native_path", ntpath)
    file = Location.parse(text)
    assert (file.is_local, file.uri, file.name) == (True, expected_uri, "a.jpg")
    assert file.parent.uri == expected_parent
    assert file.parent.get_relative_key(file) == "a.jpg"
    assert file.parent / "a.jpg" == file
