"""A problem that stands in for one whose cost is known only by samples, so that its closed loop can be checked."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from neuralq.data.motion import steps_to_move
from neuralq.data.recording import Recording, Signals
from neuralq.memory.circles import Circles
from neuralq.problem.cost import Cost, descend
from neuralq.problem.minimiser import Dependence
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.fitted_cost import FittedCost
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.linear import secants
from neuralq.surrogates.riccati import Quadratic

_RESTLESS = 0.1  # of the usual squared motion in a row


class StandIn:
    """The log with each circle as an angle, and the problem on it with a fitted cost."""

    def __init__(self, problem: Problem, data: Recording) -> None:
        y, signals = data.excerpt().states, data.signals
        self.signals = signals
        self.circles = Circles.none(y.shape[1]) if signals.partial else Circles.among(y)
        names = self.circles.names(list(signals.states))
        self.data = _mapped(data, self.circles.fold, replace(signals, states=names))
        angles = [*problem.angles, *names[len(self.circles.others) :]]
        is_angle, rows = torch.tensor([name in angles for name in names]), self.data.excerpt()
        # A fitted cost is never quite zero at the goal, which total cost would add up for ever.
        discount = problem.discount or 0.01 / (data.period * steps_to_move(rows, is_angle))
        self.problem = replace(problem, cost=FittedCost(rows, is_angle), angles=angles, discount=discount, weight=None)

    def unfolded(self, data: Recording) -> Recording:
        return _mapped(data, self.circles.unfold, self.signals)

    def unfolded_law(self, law: Quadratic, origin: Tensor) -> tuple[Quadratic, Tensor]:
        """With each angle's turn from the origin taken along the tangent to its circle."""
        x, u = origin.tensor_split([len(self.data.signals.states)])
        tangents = secants(self.circles.unfold, x, torch.full_like(x, 1e-3)).T
        points = torch.block_diag(x.new_ones(1, 1), tangents)
        unfolded = Quadratic(points.T @ law.value @ points, law.best @ points, law.curvature)
        return unfolded, torch.cat([self.circles.unfold(x), u])


def restful_goal(cost: Cost, found: Identified) -> Tensor:
    """Along a speed that costs nothing, the fit's errors decide where a cost is least. A goal must stand still."""
    model, m = found.surrogate, len(cost.inputs)
    spread, motion = torch.cat([model.spread[: model.n], model.spread[-m:]]), found.tables.change.std(0) + 1e-300

    def unrest(points: Tensor) -> Tensor:
        y, u = points.split([model.n, m], 1)
        x = model.rest_state(y, u)
        return ((model.advance(x, u, model.lean[0]) - x)[:, : model.n] / motion).square().sum(1)

    if unrest(cost.goal[None]) < _RESTLESS:
        return cost.goal
    logged = torch.cat([found.rows.states, found.rows.inputs], 1)[found.places]
    size = cost(logged[:, :-m], logged[:, -m:]).std() + 1e-300

    def height(points: Tensor) -> Tensor:
        return cost(points[:, :-m], points[:, -m:]) / size + unrest(points) / _RESTLESS

    start = logged[height(logged).argmin()]
    bounds = ((each - start) / spread for each in logged.aminmax(dim=0))
    return start + spread * descend(lambda offsets: height(start + spread * offsets), *bounds)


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
