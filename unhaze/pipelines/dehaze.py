"""Processing files and directories in this process, for `unhaze dehaze` and `unhaze depth`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import unhaze
from unhaze import images
from unhaze.errors import ConfigError, StorageError
from unhaze.media.result import FileResult, FileStatus
from unhaze.media.streams import FileTarget, check_targets_are_distinct
from unhaze.outputs import OutputWriter, build_output_key, list_source_entries
from unhaze.storage import Entry, Location
from unhaze.threads import count_usable_cores, limit_library_threads, map_in_threads, reuse_freed_memory


@dataclass(frozen=True)
class LocalPlan:
    targets: list[FileTarget]
    unreadable_directories: dict[Location, str]
    """The subdirectories that could not be listed, with the reason."""

    @property
    def item_count(self) -> int:
        return len(self.targets) + len(self.unreadable_directories)


def plan_outputs(
    sources: Sequence[Location],
    output_directory: Location,
    format: str | None,
    overwrite: bool,
    settings: Mapping[str, Any] | None,
    companion_suffixes: Sequence[str] = (),
) -> LocalPlan:
    """Find the images in `sources` and name their results. Nothing is written.

    Args:
        settings: all that decides a result besides its source. With `None`, no result is up to date.
        companion_suffixes: those of the files that will be written beside each result.
    """
    if images.is_image_name(output_directory.name) and not output_directory.is_directory():
        raise ConfigError(
            f"the destination must be a directory, not {output_directory.name}: "
            "results keep their source's name"
        )
    found = [item for source in sources for item in _list_images(source, output_directory)]
    unreadable_directories = {location: entry.error for location, entry in found if entry.error}
    files = dict.fromkeys((location, entry.key) for location, entry in found if not entry.error)
    if not found:
        raise StorageError(f"no images in {', '.join(map(str, sources))}")

    settings = settings and {"version": unhaze.__version__, **settings}
    writer = OutputWriter(output_directory, {*sources, *(file for file, _ in files)}, overwrite, settings)
    writer.check_directory()
    targets = [FileTarget(writer, build_output_key(key, format), file) for file, key in files]
    check_targets_are_distinct(
        (target.with_suffix(suffix) for target in targets for suffix in ("", *companion_suffixes)),
        remedy="choose another destination",
    )
    return LocalPlan(targets, unreadable_directories)


def run_plan(
    plan: LocalPlan, process: Callable[[Location, FileTarget], FileResult]
) -> Iterator[tuple[Location, FileResult]]:
    """Yield each source with its result, in order. One file is processed on each core."""

    def process_unless_up_to_date(target: FileTarget) -> tuple[Location, FileResult]:
        with suppress(StorageError):  # `process` reports it
            if target.writer.is_up_to_date(target.key, target.source):
                return target.source, FileResult(FileStatus.SKIPPED)
        return target.source, process(target.source, target)

    for directory, reason in plan.unreadable_directories.items():
        yield directory, FileResult.from_error(StorageError(reason))
    core_count = count_usable_cores()
    thread_count = max(1, min(core_count, len(plan.targets)))
    limit_library_threads(core_count // thread_count)
    if len(plan.targets) > thread_count:
        reuse_freed_memory()
    yield from map_in_threads(process_unless_up_to_date, plan.targets, thread_count)


def _list_images(source: Location, output_directory: Location) -> list[tuple[Location, Entry]]:
    """Return the images and the unreadable subdirectories in `source`, or `source` if it is a file."""
    if source.is_directory():
        entries = sorted(list_source_entries(source, output_directory), key=lambda entry: entry.key)
        return [
            (source / entry.key, entry) for entry in entries if entry.error or images.is_image_name(entry.key)
        ]
    if not source.exists():
        raise StorageError(f"no such file or directory: {source}")
    return [(source, Entry(source.name))]
