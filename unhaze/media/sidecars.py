"""The sidecar files that place a JPEG, PNG or TIFF on a map."""

import posixpath
from dataclasses import replace

from unhaze import images
from unhaze.images import rasters
from unhaze.media.streams import FileTarget

_WORLD_FILE_EXTENSIONS = {"jpeg": ".jgw", "png": ".pgw", "tiff": ".tfw"}
_GENERIC_WORLD_FILE = ".wld"
_TIFF_SUFFIXES = (".rpb", "_rpc.txt")  # rational polynomial coefficients
_AUXILIARY_SUFFIX = ".aux.xml"  # GDAL's and ArcGIS's; it follows the whole file name


def copy_sidecars(target: FileTarget) -> None:
    """Copy the source's sidecars beside the result, under the names that GIS software looks for."""
    if not (keys := _map_sidecar_keys(target)):
        return
    # A disk that ignores case reports one file under both spellings.
    names = {name.lower(): name for name in reversed(target.source.parent.find_existing_files(list(keys)))}
    for name in names.values():
        source = target.source.parent / name
        content = source.read()
        if name.endswith(_AUXILIARY_SUFFIX):
            content = rasters.remove_statistics(content)
        replace(target, key=keys[name], source=source).write_bytes(content)


def _map_sidecar_keys(target: FileTarget) -> dict[str, str]:
    """Return the output key for each file name that a sidecar of the source can have."""
    stem, extension = posixpath.splitext(target.source.name)
    result_stem, result_extension = posixpath.splitext(target.key)
    source_format, result_format = (
        images.EXTENSION_FORMATS.get(name.lower(), "") for name in (extension, result_extension)
    )
    if source_format not in _WORLD_FILE_EXTENSIONS:
        return {}
    kept_suffixes = (_GENERIC_WORLD_FILE, ".prj", *(_TIFF_SUFFIXES if source_format == "tiff" else ()))
    suffixes = {
        _WORLD_FILE_EXTENSIONS[source_format]: _WORLD_FILE_EXTENSIONS.get(result_format, _GENERIC_WORLD_FILE),
        f"{extension.lower()}w": f"{result_extension.lower()}w",
        **{suffix: suffix for suffix in kept_suffixes},
    }
    keys = {target.source.name + _AUXILIARY_SUFFIX: target.key + _AUXILIARY_SUFFIX}
    for suffix, result_suffix in suffixes.items():
        keys[stem + suffix] = result_stem + result_suffix
        keys[stem + suffix.upper()] = result_stem + result_suffix.upper()
    return keys
