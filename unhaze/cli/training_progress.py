"""A training run's progress in the terminal."""

from collections.abc import Mapping
from contextlib import ExitStack

from unhaze.cli.console import ProgressBar, print_diagnostic
from unhaze.training.reporter import Reporter
from unhaze.training.validation import Validation


class ConsoleReporter(Reporter, ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._printed_messages: set[str] = set()

    def on_depth_progress(self, done: int, total: int) -> None:
        if done == 0:
            print_diagnostic(f"estimating {total} depth maps")
            self._start_progress_bar("depth maps", total, 0)
        else:
            self._bar.update(done)

    def on_stage_start(self, stage: str, step: int, steps: int) -> None:
        self.close()
        print_diagnostic(
            f"{stage}: resuming at step {step} of {steps}" if step else f"{stage}: {steps} steps"
        )
        self._start_progress_bar(stage, steps, step)

    def on_progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self._bar.update(step, note=f"loss {metrics['loss']:.4f}")

    def on_validation(self, step: int, validation: Validation) -> None:
        scores = ", ".join(f"{name} {value:.3f}" for name, value in validation.scores.items())
        print_diagnostic(f"{self._label}: validation at step {step}: {scores}")

    def on_warning(self, message: str) -> None:
        # Every rank meets an unreadable photo again in every stage.
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            print_diagnostic(message)

    def on_stage_end(self) -> None:
        self.close()

    def _start_progress_bar(self, label: str, total: int, done: int) -> None:
        self._label, self._bar = label, self.enter_context(ProgressBar(label, total, done))
