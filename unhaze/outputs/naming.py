"""The names of results. No two sources share an output key, whatever else their directory holds."""

import posixpath

from unhaze import images

SIBLING_INFIX = ".dehazed"
_DEPTH_SUFFIX = ".depth.png"


def build_output_key(key: str, format: str | None, beside_source: bool = False) -> str:
    """Return `key`, with the extension of `format` appended if it is converted: `a.jpg` gives `a.jpg.png`.

    With `beside_source`, the result shares its source's directory: `a.jpg` gives `a.dehazed.jpg`.
    """
    stem, extension = posixpath.splitext(key)
    output_key = f"{stem}{SIBLING_INFIX}{extension}" if beside_source else key
    # `a.png` can keep its name, but `a.jpg.png` would collide with the output of `a.jpg`.
    has_format = images.EXTENSION_FORMATS.get(extension.lower()) == format and not images.is_image_name(stem)
    return output_key if format is None or has_format else output_key + images.FORMAT_EXTENSIONS[format]


def build_depth_key(output_key: str) -> str:
    """Return the key of the nearness map that is written beside `output_key`."""
    return output_key + _DEPTH_SUFFIX


def is_depth_key(key: str) -> bool:
    return key.endswith(_DEPTH_SUFFIX) and images.is_image_name(key.removesuffix(_DEPTH_SUFFIX))
