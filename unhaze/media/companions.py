"""Extra files that are written beside a result. Bind the leading parameters to get a `Companion`."""

from collections.abc import Callable
from dataclasses import replace

from unhaze import images
from unhaze.inference.depth import DepthEngine
from unhaze.inference.engine import Engine
from unhaze.media.handler import FileTask
from unhaze.media.photo import add_photo_options, decode_photo, write_depth_map
from unhaze.media.streams import FileTarget
from unhaze.outputs import build_depth_key

Companion = Callable[[FileTask, FileTarget], object]
"""Called with the task and its target once the result has been written."""

COMPARISON_SUFFIX = ".compare.jpg"


def write_comparison(task: FileTask, target: FileTarget) -> None:
    """The picture is made from the two files, so that it shows what was written."""
    before, after = (
        images.render_preview(decode_photo(content, task))
        for content in (task.read_source(), target.location.read())
    )
    target.with_suffix(COMPARISON_SUFFIX).write_bytes(
        images.encode_pixels(images.build_comparison_image(before, after), "jpeg")
    )


def write_step_images(engine: Engine, task: FileTask, target: FileTarget) -> None:
    """Write IPC's result after each step, and its mask, which is white where tokens were still open."""
    photo = decode_photo(task.read_source(), task)
    steps = engine.trace_steps(photo.pixels, photo.get_valid_mask(), add_photo_options(task.options, photo))
    for number, (pixels, token_mask) in enumerate(steps, start=1):
        for suffix, image in [("", images.to_rgb8(pixels)), ("-mask", token_mask.astype("uint8") * 255)]:
            target.with_suffix(f".steps/{number:02d}{suffix}.png").write_bytes(
                images.encode_pixels(image, "png")
            )


def write_depth_companion(engine: DepthEngine, task: FileTask, target: FileTarget) -> None:
    depth_task = replace(task, target=replace(target, key=build_depth_key(target.key)))
    write_depth_map(engine, depth_task)
    task.compute_seconds = depth_task.compute_seconds
