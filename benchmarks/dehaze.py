"""`unhaze dehaze` on a directory, against the codecs alone."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import (
    MODEL_NAMES,
    UNHAZE,
    Table,
    compute_steady_seconds,
    measure_codec_seconds,
    run_command,
)
from benchmarks.photos import write_photos
from unhaze.threads import count_usable_cores

_PHOTOS_PER_CORE = {0.3: 80, 2: 70, 12: 20, 50: 7}


def time_directory(photos: Sequence[Path], *options: str) -> tuple[float, int]:
    """Return the seconds per photo in the steady state, and the peak megabytes."""
    directory = photos[0].parent
    output_directory = directory.with_name(f"{directory.name}-out")
    result = run_command(*UNHAZE, "dehaze", directory, "-o", output_directory, "--force", *options)
    core_count = count_usable_cores()
    steady_photos = photos[
        len(photos) // 5 // core_count * core_count :
    ]  # by then the network has been traced
    seconds_per_photo = compute_steady_seconds(
        [output_directory / photo.name for photo in steady_photos], core_count
    )
    shutil.rmtree(output_directory)
    return seconds_per_photo, result.peak_megabytes


def run_benchmark(quick: bool) -> list[Table]:
    core_count = count_usable_cores()
    table = Table(
        "A directory of JPEGs",
        "`unhaze dehaze --force`, file to file, with the first photos left out. The floor is Pillow "
        "decoding the same files and encoding them at quality 95 on the same cores.",
        ["Model", "MP", "Photos/s", "Floor, photos/s", "Times the floor", "Core-hours a million", "Peak MB"],
    )
    for megapixels, count in ({0.3: 5} if quick else _PHOTOS_PER_CORE).items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            photos = write_photos(Path(temporary_directory, "photos"), megapixels, count * core_count)
            floor = measure_codec_seconds(photos[: len(photos) // 3 // core_count * core_count], core_count)
            for model in MODEL_NAMES:
                seconds_per_photo, peak_megabytes = time_directory(
                    photos, "--model", model, "--device", "cpu"
                )
                core_hours = seconds_per_photo * core_count * 1e6 / 3600
                table.add_row(
                    f"`{model}`",
                    f"{megapixels}",
                    1 / seconds_per_photo,
                    1 / floor,
                    seconds_per_photo / floor,
                    core_hours,
                    peak_megabytes,
                )
    table.rows.sort(key=lambda row: row[0])
    return [table]
