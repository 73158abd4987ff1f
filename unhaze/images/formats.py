"""Lookup of formats by name and by file extension. All tables are derived from `CODECS`."""

from unhaze.errors import ConfigError
from unhaze.images.codecs import CODECS

FORMAT_EXTENSIONS = {name: codec.extensions[0] for name, codec in CODECS.items()}
"""The usual extension of each format, with its dot."""
EXTENSION_FORMATS = {extension: name for name, codec in CODECS.items() for extension in codec.extensions}
MEDIA_TYPES = {name: f"image/{name}" for name in CODECS}
LOSSY_FORMATS = tuple(name for name, codec in CODECS.items() if codec.is_lossy)

_RAW_EXTENSIONS = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".gpr", ".iiq", ".kdc", ".mos", ".mrw"),
    *(".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
# These count as images, so that they are reported as failed instead of being skipped.
_UNSUPPORTED_EXTENSIONS = (*_RAW_EXTENSIONS, ".gif", ".apng", ".jxl", ".jp2")


def is_image_name(name: str) -> bool:
    """Whether `name` has an image extension and is not an AppleDouble (`._*`) file."""
    base_name = name.rpartition("/")[2].lower()
    return not base_name.startswith("._") and base_name.endswith(
        (*EXTENSION_FORMATS, *_UNSUPPORTED_EXTENSIONS)
    )


def is_raw_name(name: str) -> bool:
    return name.lower().endswith(_RAW_EXTENSIONS)


def parse_format_name(name: str) -> str:
    """Return the format for a name or extension such as `JPG`, `.tif` or `webp`."""
    if format := EXTENSION_FORMATS.get(f".{name.lower().removeprefix('.')}"):
        return format
    raise ConfigError(f"format must be one of {', '.join(CODECS)}, not {name!r}")
