"""A problem that stands in for one whose cost is known only by samples, so that its closed loop can be checked."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq.data.motion import steps_to_move
from neuralq.data.recording import Recording, Signals
from neuralq.data.regression import centre_and_scale, least_squares, thin, with_constant
from neuralq.data.rows import Rows
from neuralq.memory.history import History
from neuralq.memory.scaling import Scaling, farthest_points
from neuralq.problem.minimiser import Dependence
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.sums import steps_of

_ROUND = 0.05  # the most by which a cosine and a sine may stray from their circle, in RMS
_CENTRES = 200
_FAINT = 1e-4  # of the cost's size: a bowl that gives a flat cost a goal, and a curvature in the input


@dataclass(frozen=True)
class Circles:
    """Pairs of signals that are an angle's cosine and sine. The angles follow the other signals."""

    pairs: list[tuple[int, int]]
    others: list[int]

    @staticmethod
    def among(y: Tensor) -> "Circles":
        pairs, others = list[tuple[int, int]](), list(range(y.shape[1]))
        for i, j in itertools.combinations(others, 2):
            stray = (y[:, [i, j]].norm(dim=1) - 1).square().mean().sqrt()
            if i in others and j in others and stray < _ROUND * y[:, [i, j]].std(0).min():
                pairs, others = [*pairs, (i, j)], [each for each in others if each not in (i, j)]
        return Circles(pairs, others)

    def names(self, names: list[str]) -> list[str]:
        return [names[i] for i in self.others] + [f"angle({names[i]}, {names[j]})" for i, j in self.pairs]

    def fold(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., self.others], *(y[..., [j]].atan2(y[..., [i]]) for i, j in self.pairs)], -1)

    def unfold(self, x: Tensor) -> Tensor:
        if not self.pairs:
            return x
        angles = x[..., len(self.others) :]
        order = torch.tensor([*self.others, *(i for i, _ in self.pairs), *(j for _, j in self.pairs)]).argsort()
        return torch.cat([x[..., : len(self.others)], angles.cos(), angles.sin()], -1)[..., order]


class FittedCost:
    """A quadratic in the state and the input, plus bumps in the state for what that leaves. Level beyond the log."""

    def __init__(self, rows: Rows, is_angle: Tensor) -> None:
        assert rows.costs is not None
        places = steps_of(rows)
        places = places[thin(len(places), 16_384)]
        x, u, rates = rows.states[places], rows.inputs[places], rows.costs[places] / rows.time.diff()[places]
        self.scaling, (self.centre, self.scale) = Scaling(), centre_and_scale(u)
        self.scaling.calibrate(x, History(), is_angle, torch.zeros_like(x[0]))
        z, v = self.scaling(x), (u - self.centre) / self.scale
        self.box, self.centres = z.aminmax(dim=0), z[farthest_points(z, min(_CENTRES, len(z) // 10))]
        self.width = torch.pdist(self.centres).min() * 2
        plain, bumps = self._features(z, v)
        columns = torch.cat([plain, (v[:, :, None] * v[:, None]).flatten(1)], 1)
        weights = least_squares(columns, rates[:, None], 1e-9)
        self.bumps = least_squares(bumps, rates[:, None] - columns @ weights, 1e-6)[:, 0]
        weights = least_squares(columns, (rates - bumps @ self.bumps)[:, None], 1e-9)[:, 0]
        self.faint = _FAINT * rates.square().mean().sqrt().clamp(min=1e-300)
        values, vectors = torch.linalg.eigh(weights[plain.shape[1] :].view(v.shape[1], -1))
        self.root = vectors * values.clamp(min=self.faint).sqrt()
        left = rates - bumps @ self.bumps - (v @ self.root).square().sum(1)
        self.weights = least_squares(plain, left[:, None], 1e-9)[:, 0]

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        z, v = self.scaling(x).clamp(*self.box), (u - self.centre) / self.scale
        plain, bumps = self._features(z, v)
        return (
            plain @ self.weights + bumps @ self.bumps + (v @ self.root).square().sum(1) + self.faint * z.square().sum(1)
        )

    def _features(self, z: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        linear = with_constant(z)
        i, j = torch.triu_indices(linear.shape[1], linear.shape[1])
        plain = torch.cat([linear[:, i] * linear[:, j], (linear[:, :, None] * v[:, None]).flatten(1)], 1)
        return plain, (-(torch.cdist(z, self.centres) / self.width).square()).exp()


class StandIn:
    """The log with each circle as an angle, and the problem on it with a fitted cost."""

    def __init__(self, problem: Problem, data: Recording) -> None:
        y, signals = data.excerpt().states, data.signals
        self.signals = signals
        self.circles = Circles([], list(range(y.shape[1]))) if signals.partial else Circles.among(y)
        names = self.circles.names(list(signals.states))
        self.data = _mapped(data, self.circles.fold, replace(signals, states=names))
        angles = [*problem.angles, *names[len(self.circles.others) :]]
        is_angle, rows = torch.tensor([name in angles for name in names]), self.data.excerpt()
        # A fitted cost is never quite zero at the goal, which total cost would add up for ever.
        discount = problem.discount or 0.01 / (data.period * steps_to_move(rows, is_angle))
        self.problem = replace(problem, cost=FittedCost(rows, is_angle), angles=angles, discount=discount, weight=None)

    def unfolded(self, data: Recording) -> Recording:
        return _mapped(data, self.circles.unfold, self.signals)


def _mapped(data: Recording, change: Callable[[Tensor], Tensor], signals: Signals) -> Recording:
    data = data.revised(lambda chunks: (replace(rows, states=change(rows.states)) for rows in chunks))
    data.signals = signals
    return data


class Seen(QFunction):
    """A Q-function as it appears on a stand-in's domain."""

    def __init__(self, q: QFunction, domain: Domain, circles: Circles) -> None:
        super().__init__(copy.deepcopy(domain), None, None)
        self.q, self.circles = copy.deepcopy(q).to("cpu", torch.float64), circles
        self.is_quadratic, self.tied = q.is_quadratic, q.tied
        self.domain.memory, self.domain.rest = self.q.domain.memory, self.q.domain.rest

    def value_of(self, x: Tensor) -> Tensor:
        return self.q.value_of(self.circles.unfold(x))

    def dependence(self, x: Tensor) -> Dependence:
        return self.q.dependence(self.circles.unfold(x))

    def gain(self) -> tuple[Tensor, Tensor] | None:
        return None if self.circles.pairs else self.q.gain()
