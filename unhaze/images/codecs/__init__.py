"""One module for each format, with one `CodecSpec` named `CODEC`.

To add a format, write its module and list it here. Only Pillow is imported before a file needs more.
"""

from unhaze.images.codecs import avif, bmp, heic, jpeg, png, tiff, webp

CODECS = {module.CODEC.name: module.CODEC for module in (jpeg, png, webp, tiff, bmp, avif, heic)}
"""By format name. The first codec whose signature matches decodes a file."""
