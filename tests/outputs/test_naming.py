import pytest

from unhaze.outputs import build_depth_key, build_output_key, is_depth_key

EXTENSIONS = [".jpg", ".JPG", ".jpeg", ".png", ".PNG", ".depth.png", ".txt.png", ".tif"]


@pytest.mark.parametrize("beside_source", [False, True])
@pytest.mark.parametrize("format", [None, "jpeg", "png", "tiff"])
def test_output_keys_are_distinct(format, beside_source):
    infixes = ["", *EXTENSIONS]
    keys = {f"a{first}{second}{last}" for first in infixes for second in infixes for last in EXTENSIONS}
    output_keys = [build_output_key(key, format, beside_source) for key in keys]
    assert len(set(output_keys)) == len(keys)
    list_image_keys = {key for key in output_keys if not is_depth_key(key)}
    assert not list_image_keys & set(map(build_depth_key, list_image_keys))


def test_extension_is_appended_only_if_the_format_changes():
    assert [build_output_key(key, "jpeg") for key in ("a.JPEG", "b.png")] == ["a.JPEG", "b.png.jpg"]
    assert build_output_key("a.jpg", None, beside_source=True) == "a.dehazed.jpg"
