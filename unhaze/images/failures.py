"""Translation of the codec libraries' exceptions."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from unhaze.errors import ImageError, MissingExtraError, UnhazeError, UnsupportedImageError

# libjpeg, libvips, libheif, libaom, libwebp, zlib, OpenCV and GDAL report a failed allocation only as text.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|(insufficient|not enough) memory|memory allocation|bad_alloc"
    r"|(cannot|could not|failed to|unable to) allocate|failed to map segment",
    re.IGNORECASE,
)


@contextmanager
def translate_codec_errors(prefix: str) -> Iterator[None]:
    """Raise `MemoryError` for a failed allocation, and `ImageError` with `prefix` for any other failure."""
    try:
        yield
    except MissingExtraError as error:
        raise UnsupportedImageError(str(error)) from None
    except (UnhazeError, MemoryError):
        raise
    except Exception as error:  # on damaged files, codecs raise exceptions of every class
        cause: BaseException = error
        while cause.__cause__:  # rasterio chains GDAL's messages, the most specific last
            cause = cause.__cause__
        message = " ".join(str(getattr(cause, "detail", "") or cause).split()) or repr(error)
        if _OUT_OF_MEMORY.search(message) or getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError(message) from error
        if isinstance(error, ImportError):
            raise UnsupportedImageError(f"this format needs a package that is missing: {message}") from None
        raise ImageError(f"{prefix}: {message}") from error
