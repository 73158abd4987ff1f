"""Messages and progress. File names are printed as text, never as markup or control codes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_PLAIN_LINE_SECONDS = 10


def escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_result(text: str) -> None:
    stdout.print(escape_control_characters(text))


def print_diagnostic(text: str) -> None:
    stderr.print(escape_control_characters(text))


@contextmanager
def suppress_ray_output(verbose: bool) -> Iterator[None]:
    """Regardless of its settings, Ray reports each dead worker on standard output, which is for results."""
    with (
        open(os.devnull, "w", encoding="utf-8") as null_file,
        redirect_stdout(sys.stderr if verbose else null_file),
    ):
        yield


class ProgressBar:
    """A live bar on a terminal; elsewhere, a line every `_PLAIN_LINE_SECONDS`."""

    def __init__(self, label: str, total: int | None, done: int = 0) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[rate]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=stderr,
            redirect_stdout=False,
            disable=not stderr.is_terminal,
        )
        self._id = self._bar.add_task(label, total=total, completed=done, rate="", note="")
        self._start: tuple[int, float] | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self, error_class: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if stderr.is_terminal:
            self._bar.stop()

    def update(self, done: int, total: int | None = None, note: str = "") -> None:
        now = time.monotonic()
        # Counted from the first result, so that starting a cluster does not lower the rate.
        initial_count, start_time = self._start = self._start or (done, now)
        rate = (done - initial_count) / max(now - start_time, 1e-9)
        self._bar.update(self._id, completed=done, total=total, rate=f"{rate:.1f}/s", note=note)
        if stderr.is_terminal or now - start_time < 1 or now - self._last_line < _PLAIN_LINE_SECONDS:
            return
        self._last_line, task = now, self._bar.tasks[0]
        remaining_time = (
            f", {timedelta(seconds=round((task.total - done) / rate))} left" if task.total and rate else ""
        )
        print_diagnostic(
            f"{task.description}: {done}/{task.total or '?'}, {rate:.1f}/s{remaining_time} {note}".rstrip()
        )
