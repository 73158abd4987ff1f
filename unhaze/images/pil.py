"""Conversion between `Photo` and the PIL images that callers pass to the Python interface."""

from PIL import Image

from unhaze.errors import ImageError
from unhaze.images import exif
from unhaze.images.codecs import pillow
from unhaze.images.failures import translate_codec_errors
from unhaze.images.photo import Photo


def from_pil(image: Image.Image) -> Photo:
    pillow.check_not_animated(image)
    with translate_codec_errors("damaged image"):  # Pillow decodes an opened file only here
        samples = pillow.to_samples(image)
    if not samples.size:
        raise ImageError("the image has no pixels")
    return Photo.from_samples(samples, "png", pillow.read_properties(image))


def to_pil(photo: Photo, like: Image.Image) -> Image.Image:
    """Return an image with the stored orientation and the `info` of `like`, and without a palette."""
    properties = photo.properties
    image = pillow.to_image(photo.to_samples(), properties.is_cmyk).copy()
    image.info = {key: value for key, value in like.info.items() if key != "transparency"}
    if block := properties.metadata.exif:
        image.info["exif"] = exif.PREFIX + exif.replace_thumbnail(block, photo.pixels, properties.orientation)
    return image
