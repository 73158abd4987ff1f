"""Fitting a photo to a format's capabilities, and recording each feature that is dropped."""

import io
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import ImageCms

from unhaze.images import exif, xmp
from unhaze.images.cmyk import convert_rgb_to_cmyk
from unhaze.images.codecs import CODECS, pillow
from unhaze.images.codecs.spec import FormatCapabilities
from unhaze.images.orientation import SIDEWAYS
from unhaze.images.photo import Metadata, Photo
from unhaze.images.previews import PREVIEW_SIDE, composite_on_white, convert_to_uint8, shrink_to_fit, to_rgb8


def convert(photo: Photo, format: str | None = None, strip_metadata: bool = False) -> Photo:
    """Return `photo` as `format` can store it, ready for `encode`; `dropped_features` lists the losses."""
    source_format, format = photo.format, format or photo.format
    is_conversion = format != source_format
    if strip_metadata:
        photo = photo.replace_properties(metadata=Metadata())
    if is_conversion or strip_metadata:
        photo = photo.record_loss(*photo.properties.attachments).replace_properties(attachments={})
    # In its own format a photo keeps its stored orientation, so that camera calibrations and maps still fit.
    # Otherwise it is stored upright, because viewers apply the orientation tag in some formats only.
    if is_conversion or (strip_metadata and format != "tiff"):
        photo = _normalise_orientation(photo)
    if is_conversion:
        for fit in (_fit_metadata, _fit_colour, _fit_bit_depth, _fit_alpha):
            photo = fit(photo, CODECS[format].capabilities)
    # A TIFF stores EXIF entries in its own directories, so reading or writing one relocates their values.
    if "tiff" in (source_format, format) and exif.has_maker_note(photo.properties.metadata.exif):
        photo = photo.record_loss("the maker note's offset, on which some cameras' notes depend")
    return replace(photo, format=format)


def render_preview(photo: Photo, longest_side: int = PREVIEW_SIDE) -> np.ndarray:
    """Return (H, W, 3) uint8 as a viewer displays it: upright, in sRGB, composited on white."""

    def shrink_samples(samples: np.ndarray) -> np.ndarray:
        return convert_to_uint8(shrink_to_fit(samples, longest_side))

    cmyk_samples = None if photo.cmyk_samples is None else shrink_samples(photo.cmyk_samples)
    pixels = _convert_to_srgb(
        replace(photo, pixels=shrink_samples(photo.pixels), cmyk_samples=cmyk_samples)
    ).pixels
    if photo.alpha is not None:
        pixels = composite_on_white(pixels, shrink_samples(photo.alpha[..., None])[..., 0])
    return to_rgb8(pixels)


def _normalise_orientation(photo: Photo) -> Photo:
    source = photo.properties.metadata
    dpi = source.dpi[::-1] if source.dpi and photo.properties.orientation in SIDEWAYS else source.dpi
    metadata = replace(
        source, exif=exif.reset_orientation(source.exif), xmp=xmp.reset_orientation(source.xmp), dpi=dpi
    )
    return photo.replace_properties(metadata=metadata, orientation=1, valid_mask=None)


def _fit_metadata(photo: Photo, capabilities: FormatCapabilities) -> Photo:
    source = photo.properties.metadata
    result = replace(source, iptc=source.iptc if capabilities.has_iptc else b"", native={})
    if capabilities.has_exif_and_xmp:
        block, invalid_tags = exif.drop_invalid_entries(source.exif)
        result = replace(result, exif=block)
        photo = photo.record_loss(*exif.describe_invalid_entries(invalid_tags))
    else:
        result = replace(result, exif=b"", xmp=b"")
    if result.dpi and not capabilities.has_dpi_field:
        block = result.exif or exif.build_dpi_block(result.dpi)
        result = replace(result, exif=block, dpi=exif.read_dpi(block))
    dropped_blocks = [
        name.upper()
        for name in ("exif", "xmp", "iptc", "dpi")
        if getattr(source, name) and not getattr(result, name)
    ]
    photo = photo.record_loss(*dropped_blocks, *source.native, *photo.properties.native)
    return photo.replace_properties(metadata=result, encoding={}, native={})


def _fit_colour(photo: Photo, capabilities: FormatCapabilities) -> Photo:
    if photo.properties.is_cmyk and not capabilities.has_cmyk:
        return _convert_to_srgb(photo).record_loss("CMYK (now RGB)")
    becomes_rgb = photo.pixels.shape[2] == 1 and 8 * photo.pixels.itemsize > capabilities.max_grey_bits
    if photo.properties.profile and becomes_rgb:
        return _convert_to_srgb(photo).record_loss("the ICC profile (now sRGB)")
    return photo


def _convert_to_srgb(photo: Photo) -> Photo:
    """Apply the ICC profile to the pixels and remove it."""
    pixels, properties = photo.pixels, photo.properties
    if properties.profile:
        samples = pixels if photo.cmyk_samples is None else convert_rgb_to_cmyk(pixels, photo.cmyk_samples)
        image = pillow.to_image(convert_to_uint8(samples), properties.is_cmyk)
        with suppress(ImageCms.PyCMSError):  # viewers also ignore a damaged profile
            srgb = ImageCms.createProfile("sRGB")
            pixels = np.asarray(
                ImageCms.profileToProfile(image, io.BytesIO(properties.profile), srgb, outputMode="RGB")
            )
    if pixels.dtype != photo.pixels.dtype:
        photo = _fit_bit_depth(photo, FormatCapabilities(max_bits=8))
    return replace(photo, pixels=pixels, cmyk_samples=None).replace_properties(profile=b"", is_cmyk=False)


def _fit_bit_depth(photo: Photo, capabilities: FormatCapabilities) -> Photo:
    if photo.pixels.dtype == np.uint8 or capabilities.max_bits == 16:
        return photo
    if capabilities.max_bits > 8:
        return photo.record_loss("bit depth (now 10 bits)")
    alpha, cmyk_samples = (
        None if samples is None else convert_to_uint8(samples)
        for samples in (photo.alpha, photo.cmyk_samples)
    )
    photo = replace(photo, pixels=convert_to_uint8(photo.pixels), alpha=alpha, cmyk_samples=cmyk_samples)
    return photo.record_loss("bit depth (now 8 bits)")


def _fit_alpha(photo: Photo, capabilities: FormatCapabilities) -> Photo:
    if photo.alpha is None or capabilities.has_alpha:
        return photo
    if photo.alpha.min() == 255:
        return replace(photo, alpha=None)
    opaque = replace(photo, pixels=composite_on_white(photo.pixels, photo.alpha), alpha=None)
    return opaque.record_loss("transparency (now on white)")
