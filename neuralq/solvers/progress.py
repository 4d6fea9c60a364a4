"""What learning tells its callbacks. Logging and checkpoints attach here, so learning never imports them."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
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
        self.resumable, self.candidate = True, 0
        self.seconds = 0.0  # spent in callbacks, which is no part of learning

    def postponed(self) -> "Postponed":
        return Postponed(self)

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
        place = {"reported": torch.tensor(self.step), "candidate": torch.tensor(self.candidate)}
        whole = (lambda: state() | place) if state and self.resumable else None
        for callback in self.callbacks:
            callback(Progress(stage, self.step, done, q, self.data, scalars, whole, result))
        self.seconds += time.perf_counter() - began


class Postponed(Reporter):
    """Keeps a quick solver's reports, to be handed on only if its Q-function is the one chosen."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__([self._keep] if reporter else [], reporter.data)
        self.reporter = reporter
        self.kept: list[tuple[Progress, list[Tensor]]] = []

    @torch.no_grad()
    def hand_on(self, q: QFunction) -> None:
        """Each report shows `q` with the weights that it had then."""
        shown, last = copy.deepcopy(q) if self.kept else q, 0
        for progress, weights in self.kept:
            for parameter, then in zip(shown.parameters(), weights, strict=True):
                parameter.copy_(then)
            self.reporter(progress.stage, progress.done, shown, progress.scalars, steps=progress.step - last)
            last = progress.step

    def _keep(self, progress: Progress) -> None:
        self.kept.append((progress, [each.detach().clone() for each in progress.q.parameters()]))


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """The entries of a flat state whose names begin with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {prefix + name: value for name, value in state.items()}
