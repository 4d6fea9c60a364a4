"""What a Q-function rehearses on: the surrogate of a plant whose state is measured, with its cost and its endings."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from neuralq.data.motion import state_change
from neuralq.data.regression import thin
from neuralq.memory.circles import Circles
from neuralq.memory.scaling import farthest_points
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.surrogate import Surrogate

_PACE = 5.5  # steps in which the state should move by half its spread
_DISAGREEMENT = 0.3  # of the usual motion: where siblings part by so much, the charge is the cost's usual variation
_BEYOND = 0.25  # of the data's range: so is it this far outside them
_CLEAR, _STILL = 4, 1e-3  # standard errors, and a share of the usual motion, beyond which a drift is real
_DEAR = 4  # times the change of input that costs as much as the state's usual variation
_FLAT = 0.01  # of the cost's usual variation
_RUNS = 256  # that score a policy
_JITTER = 0.25  # of each signal's spread
_NEAR_GOAL, _AS_LOGGED = 0.3, 0.25  # shares of the starts


def gentleness(pace: float) -> float:
    """The share of an input's range to try. It is less where the whole would throw the state across the data."""
    return min(1, pace / _PACE)


class Step(NamedTuple):
    """The state after it, what it cost, and the discount on all that follows, which an ending takes to zero."""

    x: Tensor
    cost: Tensor
    onward: Tensor


@dataclass(frozen=True)
class World:
    """Its states are the surrogate's. An input is held for `stride` rows, so that a step shows, however fast the log.

    Attributes:
        domain: the problem on the surrogate's signals, with any cost that was fitted.
        learner: the same as a Q-function sees it, with `circles` between the two.
        sibling: which of the surrogate's models steps.
        wariness: the weight of the charge for going where the surrogate is in doubt.
        is_curious: whether the cost gives way to a reward for going where the log has not been.
    """

    found: Identified
    domain: Domain
    learner: Domain
    circles: Circles
    endings: Endings | None
    sibling: int = 0
    wariness: float = 1.0
    is_curious: bool = False

    @property
    def model(self) -> Surrogate:
        return self.found.surrogate

    @cached_property
    def stride(self) -> int:
        return max(1, round(self.model.pace / _PACE))

    @property
    def duration(self) -> float:
        return self.stride * self.model.period

    @property
    def fade(self) -> float:
        """Of a step that ends nothing."""
        return math.exp(-self.domain.problem.discount * self.duration)

    @cached_property
    def input_range(self) -> tuple[Tensor, Tensor]:
        """The limits, but not far beyond what the log has tried."""
        (low, high), inputs = self.found.rows.inputs.aminmax(dim=0), self.domain.inputs
        margin = _BEYOND * (high - low)
        return (low - margin).clamp(inputs.lower, inputs.upper), (high + margin).clamp(inputs.lower, inputs.upper)

    @cached_property
    def input_scale(self) -> Tensor:
        """Of the changes that are tried in the input. Ones that cost far more than the state would hide its part."""
        (low, high), domain = self.input_range, self.domain
        dear = domain.inputs.scale * (2 * self.learner.cost_scale / domain.cost.curvature.diagonal()).sqrt()
        return ((high - low) * gentleness(self.model.pace)).fmin(_DEAR * dear)

    def seen(self, x: Tensor) -> Tensor:
        """The state of a Q-function."""
        return self.circles.unfold(x[..., : self.model.n])

    def whole(self, y: Tensor) -> Tensor:
        """The lean model gives no weight to earlier inputs, and with no noise it has no errors to remember."""
        return torch.nn.functional.pad(y, (0, self.model.starts.shape[1] - self.model.n))

    def step(self, x: Tensor, u: Tensor) -> Step:
        path = self.move(x, u)
        return Step(path[-1], *self.price(path, u))

    def move(self, x: Tensor, u: Tensor) -> Tensor:
        """The states at the rows of a step, `[1 + stride, ...]`."""
        path = [x]
        for _ in range(self.stride):
            path.append(self.model.advance(path[-1], u, self._weights))
        return torch.stack(path)

    def price(self, path: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """A step's cost and discount. A formula is integrated by the trapezoid rule; samples are of whole rows."""
        y, fade, is_known = path[..., : self.model.n], self.fade ** (1 / self.stride), self.learner.problem.knows_cost
        rates = self._rate(y if is_known else y[:-1], u)
        costs = self.model.period * ((rates[:-1] + fade * rates[1:]) / 2 if is_known else rates)
        survives = self.endings(y[1:]) if self.endings else torch.ones_like(costs)
        if self.endings and not is_known:
            costs = survives * costs + (1 - survives) * self.endings.last_cost
        onward = (fade * survives).cumprod(0)
        return costs[0] + (onward[:-1] * costs[1:]).sum(0), onward[-1]

    def charge(self, x: Tensor, u: Tensor) -> Tensor:
        """For a step from where the siblings disagree, or from beyond the data."""
        doubt = (self.model.columns(x, u) @ self._deviations).square().mean(-1).clamp(max=9)
        return self.wariness * self.duration * self.learner.cost_scale * (doubt + self.excess(x).square().sum(-1))

    def excess(self, x: Tensor) -> Tensor:
        """How far each measurement lies beyond the data, where 1 is as far as the surrogate is worth following."""
        model = self.model
        gap = state_change((model.low + model.high) / 2, x[..., : model.n], model.is_angle).abs()
        return (gap / model.width - 0.5).clamp(min=0) * ~model.circles / _BEYOND

    def starts(self, count: int, generator: torch.Generator) -> Tensor:
        """Logged states; others near them, and near where episodes began; and some drawn in towards the goal."""
        model, rows, n = self.model, self.found.rows, self.model.n
        logged, firsts = model.initial(count, generator)[:, :n], rows.states[rows.starts]
        mixed = firsts.gather(0, torch.randint(len(firsts), (count, n), generator=generator))
        choice, kind, share = torch.rand(3, count, 1, generator=generator, dtype=logged.dtype)
        jitter = _JITTER * self._spread * torch.randn(count, n, generator=generator, dtype=logged.dtype)
        y, goal = mixed.where(choice < 0.5, logged) + jitter, self.domain.cost.goal[:n]
        y = torch.where(kind < _NEAR_GOAL, goal + share / 2 * state_change(goal, y, model.is_angle), y)
        return self.whole(logged.where(kind > 1 - _AS_LOGGED, y))

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """What moves the plant in a step, besides its input."""
        return self.whole(torch.randn(count, self.model.n, generator=generator, dtype=torch.float64) @ self.scatter)

    @cached_property
    def scatter(self) -> Tensor:
        return self.model.scatter * (1 - self.model.sensed) * self.stride**0.5

    @torch.no_grad()
    def episode_cost(self, q: QFunction) -> float:
        """The mean under this policy, from where the logged episodes began."""
        rows = self.found.rows
        total, _, _ = self.run(q, rows.states[rows.starts][thin(int(rows.starts.sum()), _RUNS)])
        return float(total.mean().nan_to_num(math.inf))

    @torch.no_grad()
    def overrating(self, q: QFunction) -> Tensor:
        """The share of J's height by which it exceeds what its own policy costs, from logged states."""
        y = self.model.starts[thin(len(self.model.starts), _RUNS), : self.model.n]
        total, weight, last = self.run(q, y)
        first, last = (q.value_of(self.seen(each).to(q.domain.low)).cpu() for each in (y, last))
        paid, promised = (each.mean() - q.domain.floor.cpu() for each in (total + weight * last, first))
        return (1 - paid / promised).nan_to_num(0).clamp(-0.5, 0.5).to(q.domain.low)

    def run(self, q: QFunction, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From these measurements, until little more counts: the cost, the discount on the rest, and the state."""
        x, total, weight = self.whole(y), torch.zeros_like(y[:, 0]), torch.ones_like(y[:, 0])
        for _ in range(min(math.ceil(-3 / math.log(self.fade)), 1000)):
            after, cost, onward = self.step(x, q.policy(self.seen(x)).cpu())
            total, weight = total + weight * cost, weight * onward
            x = after.where(weight[:, None] > 1e-6, x)  # past its ending a run may overflow
        return total, weight, x

    def for_exploring(self, number: int) -> "World":
        """One sibling, taken for the truth: a policy that suits it goes where the errors matter to the cost.

        Until some state has shown itself to be better than another, the only thing to seek is a new one.
        """
        model, domain = self.model, self.domain
        heights = domain.cost(model.starts, domain.cost.goal[model.n :])
        is_flat = not self.endings and bool(heights.std() < _FLAT * self.learner.cost_scale)
        return replace(self, sibling=1 + number % (len(model.lean) - 1), wariness=0.1, is_curious=is_flat)

    def _rate(self, y: Tensor, u: Tensor) -> Tensor:
        if self.is_curious:
            z = self.domain.scaling(y)
            distance = torch.cdist(z.flatten(0, -2), self._visited).amin(-1).view_as(z[..., 0])
            return self.learner.cost_scale * (-distance).exp()
        rate = self.domain.cost(y, u.expand(*y.shape[:-1], -1))
        return rate + self.learner.straying(self.seen(y)) if self.learner.homing else rate

    @cached_property
    def _weights(self) -> Tensor:
        """A goal that the log cannot tell from a point of rest is made one, or the policy would stop beside it."""
        model, (y, u) = self.model, self.domain.cost.goal.split([self.model.n, len(self.model.inputs)])
        x = self.whole(y).expand(len(model.lean), 1, -1)
        drifts = (model.advance(x, u.expand(len(x), 1, -1), model.lean) - x)[:, 0, : model.n]
        weights, doubt = model.lean[self.sibling].clone(), (drifts[1:] - drifts[0]).square().mean(0).sqrt()
        if (drifts[0].abs() <= _CLEAR * doubt + _STILL * self.found.tables.change.std(0)).all():
            weights[0] -= drifts[self.sibling]
        return weights

    @cached_property
    def _spread(self) -> Tensor:
        """Nothing for a signal that never moved."""
        model = self.model
        return model.spread[: model.n] * (model.high > model.low)

    @cached_property
    def _visited(self) -> Tensor:
        z = self.domain.scaling(self.model.starts[:, : self.model.n])
        return z[farthest_points(z, 128)]

    @cached_property
    def _deviations(self) -> Tensor:
        """From the surrogate's columns to each sibling's departure from the estimate."""
        lean, motion = self.model.lean, self.found.tables.change.std(0)
        return ((lean[1:] - lean[0]) / (_DISAGREEMENT * motion + 1e-300) * (motion > 0)).transpose(0, 1).flatten(1)
