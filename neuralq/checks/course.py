"""The runs behind the checks, a chunk of rows at a time: of one controller, or of many alike as one batch."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from neuralq.control.feedback import Feedback
from neuralq.plants.rollout import Law, roll_out
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.learners import stacked
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.surrogate import Surrogate

Chunk = tuple[Tensor, Tensor, Tensor]  # as `roll_out` gives


@dataclass(frozen=True)
class Course:
    """Groups of runs, each on its own weights of the surrogate. Every controller meets the same noise.

    Attributes:
        loud: `[groups, 1, 1]`, 1 for those with noise.
        rows: in a chunk.
    """

    model: Surrogate
    endings: Endings | None
    weights: Tensor
    loud: Tensor
    rows: int

    def to(self, device: torch.device) -> "Course":
        model, endings = copy.deepcopy((self.model, self.endings))
        weights, loud = self.weights.to(device), self.loud.to(device)
        return Course(model.to(device), endings and endings.to(device), weights, loud, self.rows)

    def chunks(self, act: Law, x: Tensor, kept: Tensor) -> Iterator[Chunk]:
        """From `x[..., groups, runs, ·]`, which may hold only the first groups."""
        model, (groups, runs), generator = self.model, x.shape[-3:-1], torch.Generator().manual_seed(0)
        n, loud, weights, senses = model.n, self.loud[:groups], self.weights[:groups], bool(model.sensor.any())
        lowest, highest = ((model.centre + sign * 1e4 * model.spread)[: x.shape[-1]] for sign in (-1, 1))

        def noise(count: int) -> Tensor:
            return loud * torch.randn(count, runs, n, generator=generator, dtype=x.dtype)[:groups].to(x.device)

        def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            return act(x[..., :n] + model.sensor * noise(groups) if senses else x[..., :n], kept)

        def advance(x: Tensor, u: Tensor) -> Tensor:
            after = model.advance(x, u, weights, noise(len(self.loud)) @ model.scatter)
            after = after.nan_to_num(1e300).clamp(lowest, highest)
            return after.where(self.endings.price(x[..., :n]).isnan()[..., None], x) if self.endings else after

        while True:
            path, u, kept = roll_out(law, advance, x, kept, self.rows)
            yield path, u, kept
            x = path[-1]


class Convoy:
    """Q-functions that differ only in their tensors run as one batch on their own device, as far as any is followed."""

    def __init__(self, qs: Sequence[QFunction], course: Course) -> None:
        self.qs, self.course = qs, course
        self._running: Iterator[Chunk] | None = None
        self._done: list[Chunk] = []

    def chunks(self, member: int, x: Tensor, kept: Tensor) -> Iterator[Chunk]:
        self._running = self._running or self._run(x, kept)
        for number in count():
            if number == len(self._done):
                self._done.append(next(self._running))
            path, u, kept = self._done[number]
            yield path[:, member].cpu(), u[:, member].cpu(), kept[member].cpu()

    def _run(self, x: Tensor, kept: Tensor) -> Iterator[Chunk]:
        like, size = self.qs[0].domain.low, len(self.qs)
        first = Feedback(self.qs[0]).to(like.device)
        tensors = {f"q.{name}": each for part in stacked(self.qs) for name, each in part.items()}
        each = torch.vmap(lambda own, *given: torch.func.functional_call(first, own, given, tie_weights=False))

        def act(y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            u, kept = each(tensors, y.to(like), kept.to(like))
            return u.double(), kept.double()

        x, kept = (start.to(like.device).expand(size, *start.shape) for start in (x, kept))
        return self.course.to(like.device).chunks(act, x, kept)
