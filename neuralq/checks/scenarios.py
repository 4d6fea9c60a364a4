"""Running a controller of moves on the surrogate's witness and siblings: a step in the set points, then in the load."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.checks.rollouts import stillness, swinging
from neuralq.control.feedback import Feedback
from neuralq.plants.rollout import roll_out
from neuralq.tracking.design import TrackerDesigner

_LOAD = 0.6  # of each input's spread
_LONGEST = 3_000  # rows in a phase
_STILL = 0.01  # of a signal's spread, over a chunk of rows
_INSIDE = 0.08  # the share of the log that lies beyond the ends of a step


@dataclass(frozen=True)
class Answers:
    """How a controller did.

    Attributes:
        cost: the mean over the runs on the estimate, with no discount.
        escaped, swinging: the shares of all runs that ran away, and that never came to rest.
        offset: the largest error that stayed while no limit bound, in spreads.
        excess: how far a step in the set points carried a signal past its limit, in spreads.
    """

    cost: float
    escaped: float
    swinging: float
    offset: float
    excess: float


class Scenarios:
    """Steps and ramps up and down the log's range in each watched signal. Tensors are `[rows, models, runs, ·]`."""

    def __init__(self, designer: TrackerDesigner) -> None:
        self.designer, self.model, self.n, self.m = designer, designer.model, designer.n, designer.m
        points, model, pairs = designer.points, designer.model, []
        for signal in designer.watched:
            lowest, highest = designer.limits[:, signal]
            low, middle, high = points.table[:, signal].quantile(torch.tensor([_INSIDE, 0.5, 1 - _INSIDE]).double())
            # Where the log reaches a limit, a step goes right up to it.
            ends = [lowest if lowest >= model.low[signal] else low, highest if highest <= model.high[signal] else high]
            low, middle, high, bottom, top = (
                points.at(signal, each.clamp(lowest, highest)).level for each in (low, middle, high, *ends)
            )
            pairs += [(low, top), (high, bottom), *[(low, middle), (high, middle)] * (not model.is_linear)]
        self.ramps = (torch.arange(len(pairs) + 2) >= len(pairs))[:, None]
        starts, finishes = (torch.stack(each) for each in zip(*pairs, *pairs[:2], strict=True))
        for each in (starts, finishes) * (len(points.along) == 1 and bool(designer.tracked)):
            # The log's mean input at a level may be the one that turns the plant back from it.
            each[:, self.n : self.n + self.m] = designer.rest[0] + each[:, : self.n] @ designer.rest[1:]
        y, self.driving = starts.tensor_split([self.n], 1)
        self.wanted, self.box = finishes[:, designer.tracked], designer.box
        self.u = self.driving[:, : self.m] = self.driving[:, : self.m].clamp(self.box[0], self.box[1])
        self.x = model.rest_state(y, self.driving).expand(len(model.witness), -1, -1)
        self.drift = model.advance(self.x, self.driving.expand(len(self.x), -1, -1), model.witness) - self.x
        # A load that the input answers by moving toward its middle leaves it room.
        aside = finishes[:, self.n : self.n + self.m] - points.middle.level[self.n : self.n + self.m]
        held = finishes[:, self.n : self.n + self.m].clamp(self.box[0], self.box[1])
        room = torch.where(aside >= 0, held - self.box[0], self.box[1] - held)
        self.load = (_LOAD * designer.u).minimum(0.4 * room) * torch.where(aside >= 0, 1, -1)

    def run(self, feedback: Feedback, bandwidth: float) -> Answers:
        model, n, like, designer = self.model, self.n, feedback.q.domain.low, self.designer
        models, chunk = len(self.x), min(max(math.ceil(4 / bandwidth) + model.dead_time(), 20), _LONGEST // 4)
        upsets, reach = self.driving[:, self.m :].expand(models, -1, -1), 1e4 * model.spread[: self.x.shape[-1]]
        short, clock = (self.wanted - self.x[0, :, designer.tracked]) * self.ramps, itertools.count()
        lowest, highest, load = self.x - reach, self.x + reach, 0 * self.load

        def reading(x: Tensor, row: int) -> Tensor:
            wanted = self.wanted - short * max(0.0, 1 - 2 * row / chunk)
            return torch.cat([x[..., :n], wanted.expand(models, -1, -1), upsets], -1).to(like)

        def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            u, kept = feedback.forward(reading(x, next(clock)), kept)
            return u.double(), kept

        def advance(x: Tensor, u: Tensor) -> Tensor:
            after = model.advance(x, torch.cat([u + load, upsets], -1), model.witness) - self.drift
            return after.nan_to_num(1e300).clamp(lowest, highest)

        x, phases = self.x, []
        kept = feedback.at_rest(reading(x, 0), self.u.expand(models, -1, -1).to(like))
        for load in (0 * self.load, self.load):  # noqa: B007
            parts: list[Tensor] = []
            while len(parts) < 2 or not (self._has_ended(parts[-1]) or len(parts) * chunk >= _LONGEST):
                path, u, kept = roll_out(law, advance, x, kept, chunk)
                x = path[-1]
                parts.append(torch.cat([path[1:, ..., :n], u], -1))
            phases.append(torch.cat(parts))
        lost = self._has_escaped(torch.cat(phases)).any(0)
        spread = torch.cat([designer.y, designer.u])
        restless = torch.zeros_like(lost)
        for each in phases:
            restless |= swinging(each, n, stillness(model), spread) & ~self._is_still(each[-chunk:]) & ~lost
        return Answers(
            sum(self._cost(each[:, 0]) for each in phases),
            float(lost.double().mean()),
            float(restless.double().mean()),
            max(self._offset(each[-2 * chunk :, 0]) for each in phases),
            self._excess(phases[0][:, 0, :, :n]),
        )

    def _has_ended(self, signals: Tensor) -> bool:
        """Whether the runs on the estimate are still, and nearly all the others too."""
        over = self._is_still(signals) | self._has_escaped(signals[-1])
        return bool(over[0].all() and over.double().mean() > 0.7)

    def _is_still(self, signals: Tensor) -> Tensor:
        y = signals[..., : self.n]
        return (y.amax(0) - y.amin(0) <= _STILL * self.designer.y)[..., self.designer.watched].all(-1)

    def _has_escaped(self, signals: Tensor) -> Tensor:
        low, high, watched = self.model.low, self.model.high, self.designer.watched
        return ~((signals[..., : self.n] - (low + high) / 2).abs() <= 1.5 * (high - low))[..., watched].all(-1)

    def _offset(self, signals: Tensor) -> float:
        designer, (y, u) = self.designer, signals.tensor_split([self.n], -1)
        if not designer.tracked:
            return 0.0
        errors = (y[..., designer.tracked] - self.wanted) / designer.y[designer.tracked]
        before, late = (each.mean(0).abs().amax(-1) for each in errors.chunk(2))
        near, guarded = 0.05 * designer.y, designer.limits
        bound = ((y <= guarded[0] + near) | (y >= guarded[1] - near)).any(-1)
        bound |= ((u <= self.box[0]) | (u >= self.box[1])).any(-1)
        bound |= (u.diff(dim=0, prepend=u[:1]).abs() >= 0.99 * self.box[2]).any(-1)
        return float((late * (late > 0.9 * before) * ~bound.any(0)).max())

    def _excess(self, y: Tensor) -> float:
        lowest, highest = self.designer.limits
        began = self.x[0, :, : self.n]
        beyond = (y - highest).maximum(lowest - y).amax(0) * ((began >= lowest) & (began <= highest))
        return float((beyond.nan_to_num(0) / self.designer.y).max().clamp(min=0))

    def _cost(self, signals: Tensor) -> float:
        costs = self.designer.cost.incurred(signals[1:], signals[:-1], signals[-1], self.wanted)
        return float(costs.sum(0).mean().nan_to_num(math.inf)) * self.model.period
