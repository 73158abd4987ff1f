"""The engine: one model, and images of any size and sample type.

Images are upright arrays (H, W, 1 or 3) of uint8, uint16, or float32 in [0, 1], and are never modified.
A `valid_mask` is (H, W). Pixels where it is 0, such as transparent ones, do not affect the estimate.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from unhaze.errors import ConfigError
from unhaze.inference.adjustments import compute_mean_change, compute_mean_difference, compute_strength
from unhaze.inference.backend import create_backend
from unhaze.inference.borders import Border, find_border
from unhaze.inference.estimate import HazeEstimate
from unhaze.inference.overlays import find_overlay_cells
from unhaze.inference.panorama import has_matching_edges, predict_without_seam
from unhaze.inference.preprocess import (
    build_working_copy,
    extract_grey_channel,
    fill_invalid_cells,
    fill_invalid_pixels,
    find_white_level,
)
from unhaze.models.weights import StoredModel
from unhaze.options import DehazeOptions, RuntimeOptions

if TYPE_CHECKING:
    from unhaze.models.base import Decoding, DehazingModel

Layout = Literal["auto", "panorama", "plain"]
"""`auto` looks for a black border, burned-in text and a 360-degree projection. `panorama` declares that
projection. `plain` looks for none of them, as suits a window of a larger image."""


@dataclass(frozen=True)
class DehazeResult:
    pixels: np.ndarray
    haze_removed: float
    """The mean change of a sample, as a share of the range."""
    is_clear: bool = False
    """Nothing was changed, and `pixels` is the input array itself."""


class Engine:
    """Thread-safe. On a GPU, the working copies of concurrent calls run as one batch."""

    def __init__(
        self, model: "StoredModel | DehazingModel", runtime: RuntimeOptions = RuntimeOptions()
    ) -> None:
        self._backend = create_backend(model, runtime)
        self.config, self.device_type = self._backend.config, self._backend.device_type

    def resolve_decoding(self, options: DehazeOptions = DehazeOptions()) -> "Decoding":
        """Return the model's decoding settings, with those that `options` sets in their place."""
        values = {name: getattr(options, name) for name in ("steps", "temperature", "render")}
        return replace(
            self.config.decoding, **{name: value for name, value in values.items() if value is not None}
        )

    def dehaze(
        self,
        pixels: np.ndarray,
        valid_mask: np.ndarray | None = None,
        options: DehazeOptions = DehazeOptions(),
        reference: np.ndarray | None = None,
        layout: Layout = "auto",
    ) -> DehazeResult:
        """Run `estimate_haze` and `apply_estimate`, or the decoder at full size if `render` is `decode`."""
        uses_decoder = self.resolve_decoding(options).render == "decode"
        if uses_decoder and reference is not None:
            raise ConfigError("guidance by the reference image needs --render transfer")
        if options.strength == 0 or (valid_mask is not None and not valid_mask.any()):
            return DehazeResult(pixels, 0.0, is_clear=True)

        def dehaze_channels(channels: np.ndarray) -> DehazeResult:
            if uses_decoder:
                return self._decode_pixels(channels, valid_mask, options)
            return self._correct_pixels(
                channels, self.estimate_haze(channels, valid_mask, options, reference, layout), options
            )

        return _preserve_greyscale(pixels, dehaze_channels)

    def estimate_haze(
        self,
        pixels: np.ndarray,
        valid_mask: np.ndarray | None = None,
        options: DehazeOptions = DehazeOptions(),
        reference: np.ndarray | None = None,
        layout: Layout = "auto",
    ) -> HazeEstimate:
        """Run the network on a working copy. The result does not depend on `strength` or `force`.

        `reference` is the ground truth, for the ablation that lets SelfPromer see its depth.
        """
        size = self.config.working_size
        white_level = find_white_level(pixels, valid_mask, options.white_level)
        # Transparent pixels are often black, but are already excluded.
        is_opaque = valid_mask is None or valid_mask.all()
        border = find_border(pixels, white_level) if layout != "plain" and is_opaque else None
        if border:
            pixels, valid_mask = border.crop_content(pixels), None
        working_copy = build_working_copy(pixels, size, white_level, valid_mask)
        if layout != "plain":
            working_copy = fill_invalid_cells(
                working_copy, _find_scene_cells(pixels, white_level, size, border)
            )
        if reference is not None:
            reference = border.crop_content(reference) if border else reference
            reference = build_working_copy(reference, size, find_white_level(reference), valid_mask)

        decoding = replace(self.resolve_decoding(options), render="transfer")
        predict = partial(self._backend.predict_correction, decoding=decoding, reference=reference)
        is_panorama = layout == "panorama" or (layout == "auto" and has_matching_edges(pixels))
        prediction = (
            predict_without_seam(predict, working_copy)
            if is_panorama and reference is None
            else predict(working_copy)
        )
        return HazeEstimate(*prediction, working_copy, white_level, border)

    def apply_estimate(
        self, pixels: np.ndarray, estimate: HazeEstimate, options: DehazeOptions = DehazeOptions()
    ) -> DehazeResult:
        """Correct `pixels`, which must have the dtype of the estimated image, but may differ in size."""
        return _preserve_greyscale(pixels, lambda channels: self._correct_pixels(channels, estimate, options))

    def check_stepwise(self) -> None:
        """Raise `ConfigError` unless `trace_steps` works for this model."""
        self._backend.check_stepwise()

    def trace_steps(
        self,
        pixels: np.ndarray,
        valid_mask: np.ndarray | None = None,
        options: DehazeOptions = DehazeOptions(),
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield IPC's result after each step, with the mask of the tokens that were still open in it."""
        if (grey := extract_grey_channel(pixels)) is not None:
            pixels = grey
        decoding = self.resolve_decoding(options)
        if decoding.render == "decode":
            white_level = find_white_level(pixels, valid_mask, options.white_level)
            filled = fill_invalid_pixels(pixels, valid_mask)
            yield from self._backend.trace_decoded_pixels(filled, decoding, options.strength, white_level)
            return
        estimate = self.estimate_haze(pixels, valid_mask, options)
        for prediction, token_mask in self._backend.trace_corrections(estimate.working_copy, decoding):
            yield (
                self._correct_pixels(pixels, replace(estimate, **prediction._asdict()), options).pixels,
                token_mask,
            )

    def _correct_pixels(
        self, pixels: np.ndarray, estimate: HazeEstimate, options: DehazeOptions
    ) -> DehazeResult:
        strength = compute_strength(estimate, options, self.config.classifier)
        if strength == 0:
            return DehazeResult(pixels, 0.0, is_clear=True)
        maps = estimate.maps.scale_strength(strength)
        correct = partial(self._backend.apply_correction, maps=maps, white_level=estimate.white_level)
        corrected = estimate.border.correct_content(pixels, correct) if estimate.border else correct(pixels)
        return DehazeResult(corrected, compute_mean_change(maps, estimate.working_copy))

    def _decode_pixels(
        self, pixels: np.ndarray, valid_mask: np.ndarray | None, options: DehazeOptions
    ) -> DehazeResult:
        white_level = find_white_level(pixels, valid_mask, options.white_level)
        decoded = self._backend.decode_pixels(
            fill_invalid_pixels(pixels, valid_mask),
            self.resolve_decoding(options),
            options.strength,
            white_level,
        )
        before, after = (
            build_working_copy(image, self.config.working_size, white_level, valid_mask)
            for image in (pixels, decoded)
        )
        return DehazeResult(decoded, compute_mean_difference(before, after))


def _find_scene_cells(pixels: np.ndarray, white_level: float, size: int, border: Border | None) -> np.ndarray:
    """Return bool (size, size): the cells of the working copy that show neither text nor the border."""
    cells = ~find_overlay_cells(pixels, white_level, size)
    return cells & border.get_content_cells(size) if border else cells


def _preserve_greyscale(pixels: np.ndarray, dehaze: Callable[[np.ndarray], DehazeResult]) -> DehazeResult:
    """Process a greyscale image that is stored as RGB as one channel, so that it gains no tint."""
    if (grey := extract_grey_channel(pixels)) is None:
        return dehaze(pixels)
    result = dehaze(grey)
    return replace(result, pixels=pixels if result.is_clear else cv2.merge([result.pixels] * 3))
