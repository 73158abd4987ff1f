"""How a running stage talks to the outside. Only rank 0 reports progress; any rank may warn."""

from collections.abc import Callable, Mapping
from functools import partial

from unhaze.storage import Location
from unhaze.training.validation import Validation


class Reporter:
    """Ignores everything. Subclasses override what they care about."""

    def on_depth_progress(self, done: int, total: int) -> None:
        """Depth maps estimated so far, before the first stage."""

    def on_stage_start(self, stage: str, step: int, steps: int) -> None:
        """`step` is above 0 on a resume."""

    def on_progress(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def on_validation(self, step: int, validation: Validation) -> None: ...

    def on_checkpoint(self, step: int, file: Location) -> None: ...

    def on_warning(self, message: str) -> None: ...

    def on_stage_end(self) -> None: ...


class Relay(Reporter):
    """Turns every report into a call of `send(method name, *arguments)`, which may cross processes."""

    def __init__(self, send: Callable[..., object]) -> None:
        for event in vars(Reporter):
            if not event.startswith("_"):
                setattr(self, event, partial(send, event))


def combine_reporters(*reporters: Reporter) -> Reporter:
    return Relay(lambda event, *arguments: [getattr(each, event)(*arguments) for each in reporters])
