"""The operating points of a surrogate: where a loop must be sound, and what a schedule goes by."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from neuralq.data.regression import thin
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.linear import LinearPlant
from neuralq.surrogates.robustness import Jury
from neuralq.surrogates.surrogate import Surrogate

KNOTS = 5
_EDGES = (0.04, 0.08, 0.14, 0.22)  # shares of rows beyond the outermost points, where the surrogate is a guess
_KNOWN = 0.15  # the relative error of the response at such a point
_ALIKE = 0.2  # responses whose logarithms differ by less need no schedule
_PUSH = 0.3  # of an input's spread: the reach of a secant, unless it must cross a dead zone


@dataclass(frozen=True)
class Point:
    """The surrogate near `level`, which holds the measurements, the inputs and the disturbances."""

    model: Surrogate
    level: Tensor

    @cached_property
    def x(self) -> Tensor:
        return self.model.rest_state(*self.level.tensor_split([self.model.n]))

    def linearised(self, weights: Tensor) -> LinearPlant:
        push = {} if self.model.terms.break_in_inputs() else {"push": _PUSH}
        return self.model.linearise(self.x, self.level[self.model.n :], weights, **push)

    @cached_property
    def lean(self) -> LinearPlant:
        return self.linearised(self.model.lean[:1])

    @cached_property
    def witness(self) -> LinearPlant:
        return self.linearised(self.model.witness)

    @cached_property
    def jury(self) -> Jury:
        """The disturbances are no part of the loop."""
        plant, m = self.witness, len(self.model.signals.inputs)
        size = plant.A.shape[-1] + m
        own = replace(plant, B=plant.B[..., :m], origin=plant.origin[:size], spread=plant.spread[:size])
        return replace(Jury.of(self.model, own), states=0)


class Points:
    """`along` runs across the log in the signal `variable`, on which the plant depends most. `across` are the rest.

    A linear plant has one point. Every other point of `along` is a knot of the schedule.
    """

    def __init__(self, found: Identified, watched: list[int]) -> None:
        self.model = model = found.surrogate
        rows = found.rows[thin(len(found.rows), 16_384)]
        turned = model.offsets(rows.states) + model.centre[: model.n]
        self.table = torch.cat([turned, rows.inputs], 1)
        self.spread = torch.cat([model.spread[: model.n], model.spread[-len(model.inputs) :]])
        self.middle = Point(model, self.table.mean(0))
        self.edges = dict[int, tuple[float, float]]()
        self.variable, self.along, self.across = watched[0], [self.middle], list[Point]()
        if model.is_linear:
            return
        signals = [*watched, *range(model.n, len(self.spread))]
        changes = {signal: self._dependence(signal) for signal in signals}
        # An input and the output that it holds go together in a log, so a regression may credit either.
        commanded = range(model.n, model.n + len(model.signals.inputs))
        self.variable = max(signals, key=lambda each: changes[each] / (2 if each in commanded else 1))
        self.edges = {signal: self._known_edges(signal) for signal in signals}
        along = [self.at(self.variable, value) for value in self.levels(self.variable, 2 * KNOTS - 1)]
        if self.variation(along) > _ALIKE:
            self.along = along
        others = [each for each in signals if changes[each] > _ALIKE and each != self.variable]
        self.across = [self.at(signal, value) for signal in others for value in self.levels(signal, 2)]

    @property
    def all(self) -> list[Point]:
        return [*self.along, *self.across]

    def levels(self, signal: int, count: int) -> Tensor:
        """Between even steps and even shares of the log, so that neither a rare stretch nor a narrow one is missed."""
        column = self.table[:, signal]
        shares = column.quantile(
            torch.linspace(*self.edges.get(signal, (_EDGES[0], 1 - _EDGES[0])), count, dtype=column.dtype)
        )
        return (shares + torch.linspace(float(shares[0]), float(shares[-1]), count, dtype=column.dtype)) / 2

    def at(self, signal: int, value: Tensor | float) -> Point:
        """The mean of the rows where a signal is near a value. At a given measurement a log is, on average, at rest."""
        distances = (self.table[:, signal] - value).abs()
        level = self.table[distances <= distances.quantile(0.06)].mean(0)
        level[signal] = value
        return Point(self.model, level)

    @property
    def is_trimmed(self) -> bool:
        """Whether `along` stops short, because the log does not show the plant well at an end of its range."""
        return len(self.along) > 1 and self.edges[self.variable] != (_EDGES[0], 1 - _EDGES[0])

    def _known_edges(self, signal: int) -> tuple[float, float]:
        """One doubtful point would slow the loop everywhere. If no end is known, the checks must say so."""

        def is_known(share: float) -> bool:
            point = self.at(signal, self.table[:, signal].quantile(share))
            responses = self._scaled(point.witness)
            errors = (responses[1:] - responses[0]).abs().square().sum(-1).mean(0).sqrt()
            return bool((errors <= _KNOWN * responses[0].norm(dim=-1)).all())

        low = next((share for share in _EDGES if is_known(share)), _EDGES[0])
        return low, 1 - next((share for share in _EDGES if is_known(1 - share)), _EDGES[0])

    def _scaled(self, plant: LinearPlant) -> Tensor:
        """`[models, frequencies, ·]`: the response in spreads, at frequencies where the plant moves."""
        circle = torch.exp(1j * torch.tensor([0.3, 1.0], dtype=torch.float64) / self.model.pace)
        n, m = self.model.n, len(self.model.signals.inputs)
        return (plant.response(circle)[..., :m] * self.spread[n : n + m] / self.spread[:n, None]).flatten(2)

    def _dependence(self, signal: int) -> float:
        """With the other signals held."""
        levels = (self.middle.level.index_fill(0, torch.tensor(signal), each) for each in self.levels(signal, KNOTS))
        return self.variation([Point(self.model, each) for each in levels])

    def variation(self, points: list[Point]) -> float:
        """The logarithm of the factor by which their responses differ."""
        responses = torch.cat([self._scaled(each.lean) for each in points])
        gaps = (responses[:, None] - responses).norm(dim=-1) / responses.norm(dim=-1).clamp(min=1e-300)
        return math.log1p(float(gaps.max()))
