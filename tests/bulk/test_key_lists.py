import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from unhaze.errors import ConfigError
from unhaze.pipelines.bulk.source import open_source
from unhaze.storage import Location

KEYS = ["a b.jpg", "deep/é.jpg", " c,#.png"]


@pytest.fixture
def root(tmp_path):
    return Location.parse(tmp_path)


def list_keys(source):
    return [entry.key for entry in source.list_entries(Location("/nowhere"))]


def format_lines(template):
    return "".join(template.format(key=key, index=index) for index, key in enumerate(KEYS))


LIST_TEXTS = {
    "plain": "\n".join(KEYS),
    "windows": "\ufeff" + "\r\n".join(KEYS) + "\r\n\r\n",
    "find-twice": 2 * format_lines("./{key}\n"),
    "absolute": format_lines("ROOT/{key}\n"),
    "backslashes": format_lines(".\\{key}\r\n").replace("/", "\\"),
    "quoted": format_lines('"{key}" \t\n'),
    "home": format_lines("~/{key}\n"),
    "one-column": "File name\n" + format_lines("ROOT/{key}\n"),
    "commas": "Key,note\r\n" + format_lines('"{key}","two\r\nlines, {index}"\r\n'),
    "semicolons": "sep=;\nheight;file\n" + format_lines('{index},5;"{key}"\n') + ";\n",
    "tabs": "Flight 12\n\nid\tpath\tok\n" + format_lines('{index}\t"{key}"\tyes\n'),
    "footer": "id,file\n" + format_lines('{index},"{key}"\n') + "3 photos\n",
    "pandas": ",key\n" + format_lines('{index},"{key}"\n'),
    "no-header": format_lines('"{key}",{index}\n'),
    "two-image-columns": "mask,key\n" + format_lines('mask{index}.png,"{key}"\n'),
}


@pytest.mark.parametrize("text", LIST_TEXTS.values(), ids=LIST_TEXTS)
def test_key_list_is_read_in_any_dialect(root, text, monkeypatch):
    monkeypatch.setenv("HOME", root.uri)
    (file := root / "keys.txt").write(text.replace("ROOT", root.uri).encode())
    for source in (open_source(file, None), open_source(root, file)):
        assert (source.root, list_keys(source)) == (root, KEYS)


@pytest.mark.parametrize(
    "keys",
    [
        ["a\\b.jpg"],
        ["Rome, 1.jpg", "Rome, 2.jpg"],
        ["Rome, May", "Rome, May/a.jpg"],
        ["notes, old.txt", "a,b.jpg", "c;d.jpg", "e.jpg"],
    ],
)
def test_separators_stay_in_names_that_have_them(root, keys):
    (root / keys[0]).write(b"")
    (root / "keys.csv").write("\n".join(keys).encode())
    assert list_keys(open_source(root / "keys.csv", None)) == keys


@pytest.mark.parametrize("columns", [{"path": KEYS}, {"size": [1, 2, 3], "key": KEYS}])
def test_key_list_may_be_parquet(root, columns):
    pq.write_table(pa.table(columns), (root / "keys.parquet").uri)
    assert list_keys(open_source(root / "keys.parquet", None)) == KEYS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("keys.txt", "a.jpg".encode("utf-16"), "UTF-8"),
        ("keys.txt", "a.jpg".encode("utf-16-le"), "UTF-16"),
        ("keys.txt", b"\r\n", "is empty"),
        ("keys.txt", b"a.jpg\n/elsewhere/b.jpg", "not under"),
        ("keys.txt", b"s3://one/a.jpg\ns3://two/b.jpg", "share one bucket"),
        ("keys.csv", b"photo,mask\na.jpg,a.png", "columns 1 and 2"),
        ("keys.csv", b"key,size\na.jpg,1\nRome, 2.jpg,2", "line 3 has 3 columns, not 2"),
        ("keys.parquet", b"a.jpg", "not a list of keys"),
        ("a.jpg", b"", "one image"),
    ],
)
def test_invalid_key_list_is_refused_with_the_cause(root, name, content, message):
    (root / name).write(content)
    with pytest.raises(ConfigError, match=message):
        open_source(root / name, None)
