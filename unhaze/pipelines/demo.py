"""The bundled photos through the bulk pipeline, and one picture of the results."""

import cv2
import numpy as np

from unhaze import images, sample_photos
from unhaze.errors import ImageError
from unhaze.outputs import OutputWriter
from unhaze.pipelines.bulk.job import BulkJob
from unhaze.pipelines.bulk.run import Observer, run_bulk
from unhaze.storage import Location

_PICTURE_NAME = "before-after.jpg"
_PICTURE_WIDTH = 1600


def run_demo(
    output_directory: Location, model: str, observer: Observer, overwrite: bool = False, verbose: bool = False
) -> Location:
    """Return the picture, which has a row for each photo, with the hazy one on the left."""
    writer, results = OutputWriter(output_directory, overwrite=overwrite), output_directory / "results"
    writer.check_directory()
    for key in (_PICTURE_NAME, sample_photos.CREDITS.name):
        writer.check_target(key)
    source = Location.parse(sample_photos.FOLDER)
    job = BulkJob(source, results, model=model, overwrite=overwrite, restart=True, verbose=verbose)
    if failures := run_bulk(job, observer).failures:
        raise ImageError(f"{results / failures[0].example}: {failures[0].reason}")
    rows = [_build_row(Location.parse(photo), results / photo.name) for photo in sample_photos.PHOTOS]
    writer.write_bytes(sample_photos.CREDITS.name, sample_photos.CREDITS.read_bytes())
    return writer.write_bytes(_PICTURE_NAME, images.encode_pixels(np.vstack(rows), "jpeg", quality=90))


def _build_row(source: Location, result: Location) -> np.ndarray:
    source_content, result_content = source.read(), result.read()
    pair = images.build_comparison_image(
        images.decode(source_content).pixels, images.decode(result_content).pixels
    )
    height, width, _ = pair.shape
    interpolation = cv2.INTER_AREA if width > _PICTURE_WIDTH else cv2.INTER_CUBIC
    row = cv2.resize(
        pair, (_PICTURE_WIDTH, round(height * _PICTURE_WIDTH / width)), interpolation=interpolation
    )
    caption = source.name + (" (judged clear, and copied)" if source_content == result_content else "")
    return cv2.putText(row, caption, (14, 32), cv2.FONT_HERSHEY_SIMPLEX, 0.75, (50, 50, 50), 1, cv2.LINE_AA)
