"""What learning tells its callbacks. Logging and checkpoints attach here, so learning never imports them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.qfunctions.base import QFunction

if TYPE_CHECKING:
    from neuralq.pipeline.result import Result

State = dict[str, Tensor]


@dataclass(frozen=True)
class Progress:
    """One report. `step` grows through a whole run, and `done` goes from 0 to 1 in each stage.

    Attributes:
        scalars: the figures of the moment, by TensorBoard tag.
        state: where a run can go on from here, a function that gives all it needs, for `resume=`.
        result: in the last report only.
    """

    stage: str
    step: int
    done: float
    q: QFunction
    data: Recording | None
    scalars: Mapping[str, float] = field(default_factory=dict)
    state: Callable[[], State] | None = None
    result: "Result | None" = None


Callback = Callable[[Progress], None]


class Reporter:
    """Numbers the reports of successive stages, and hands them to the callbacks."""

    def __init__(self, callbacks: Sequence[Callback] = (), data: Recording | None = None) -> None:
        self.callbacks, self.data, self.step = list(callbacks), data, 0
        self.resumable = True
        self.seconds = 0.0  # spent in callbacks, which is no part of learning

    def __bool__(self) -> bool:
        return bool(self.callbacks)

    def __call__(
        self,
        stage: str,
        done: float,
        q: QFunction,
        scalars: Mapping[str, float],
        *,
        steps: int = 1,
        state: Callable[[], State] | None = None,
        result: "Result | None" = None,
    ) -> None:
        self.step += steps
        began = time.perf_counter()
        for callback in self.callbacks:
            callback(Progress(stage, self.step, done, q, self.data, scalars, state if self.resumable else None, result))
        self.seconds += time.perf_counter() - began


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """The entries of a flat state whose names begin with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {prefix + name: value for name, value in state.items()}
