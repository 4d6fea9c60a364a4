"""The surrogate: a plant of its own, which steps and linearises."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recording import Signals
from neuralq.plants.plant import SampledPlant
from neuralq.problem.formula import wrap
from neuralq.surrogates.linear import LinearPlant, secants
from neuralq.surrogates.remainder import Waves, smooth_variables
from neuralq.surrogates.terms import Terms

_NUDGE = 0.02  # of each signal's spread, for secants
_PUSH = 1.0  # the same for an input, which must carry it across any dead zone


class Surrogate(SampledPlant, nn.Module):
    """A plant fitted to a log. It can be passed wherever a plant can, and steps at the log's period.

    Its state is x = (y, z): the measurements, and what it knows of their past. In each row

        y changes by Δ + e, with Δ = (1, (x, u) - centre, terms(x, u), waves(y, u)) @ weights and a noise e,
        z becomes (z, u, terms) @ transition + Δ @ intake + e @ surprise.

    Weights have a leading dimension of models. The first is the estimate, and the others are its siblings:
    what other logs like this one might have given, a standard error away.

    Attributes:
        lean: the simplest weights that explain the log. They teach.
        witness: those of a richer model, which can see what the lean one leaves out. They judge.
        plain: those of the best linear model over the whole log.
        starts: x at rows of the log.
        scatter: e = (standard normal numbers) @ scatter. A share `sensed` of e is the sensor's own.
        sensor: the deviation of any further noise in the readings, which e leaves out.
        misfit: where its order was held low, its relative error, and the frequency beyond which that may grow.
        spread: that of (x, u) in the log.
        feedback: the slope of the logged input on the measurements.
    """

    lean: Tensor
    witness: Tensor
    plain: Tensor
    transition: Tensor
    intake: Tensor
    surprise: Tensor
    scatter: Tensor
    sensed: Tensor
    sensor: Tensor
    misfit: Tensor
    centre: Tensor
    spread: Tensor
    is_angle: Tensor
    circles: Tensor
    low: Tensor
    high: Tensor
    starts: Tensor
    feedback: Tensor

    def __init__(self, signals: Signals, period: float, pace: float, rows: int) -> None:
        nn.Module.__init__(self)
        self.signals, self.period, self.pace, self.rows = signals, period, pace, rows
        self.states, self.inputs, self.partial = list(signals.states), signals.driving, signals.partial
        self.disturbances = list(signals.disturbances)
        self.terms, self.waves = Terms(), Waves()
        for name in Surrogate.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @property
    def n(self) -> int:
        return len(self.states)

    @property
    def is_linear(self) -> bool:
        return not len(self.terms)

    @property
    def width(self) -> Tensor:
        """Of the log in each measurement, and never zero."""
        return (self.high - self.low).maximum(self.spread[: self.n])

    def columns(self, x: Tensor, u: Tensor) -> Tensor:
        """What the weights multiply at logged rows."""
        point = torch.cat([x, u], -1)
        offsets = self.offsets(point)
        offsets = offsets * (offsets.abs() > 1e-13 * self.centre.abs())  # or a constant's rounding would be fitted
        waves = self.waves(self.smooth_variables(x, u)) if len(self.waves) else u[..., :0]
        return torch.cat([torch.ones_like(u[..., :1]), offsets, self.terms(point), waves], -1)

    def smooth_variables(self, x: Tensor, u: Tensor) -> Tensor:
        return smooth_variables(x[..., : self.n], u, self.is_angle)

    def offsets(self, point: Tensor) -> Tensor:
        """From the centre. An angle that goes all the way round acts through its sine and cosine alone."""
        offsets = point - self.centre[: point.shape[-1]]
        if self.is_angle.any():
            level = offsets[..., : self.n]
            offsets[..., : self.n] = torch.where(self.is_angle, wrap(level) * ~self.circles, level)
        return offsets

    def advance(
        self, x: Tensor, u: Tensor, weights: Tensor, noise: Tensor | None = None, friction: bool = True
    ) -> Tensor:
        """x a row later, for `x[..., runs, ·]` and `weights[..., ·, n]`."""
        point, first = torch.cat([x, u], -1), 1 + len(self.centre)
        change = weights[..., :1, :] + self.offsets(point) @ weights[..., 1:first, :]
        if not self.is_linear:
            of_terms, of_waves = weights[..., first:, :].split([len(self.terms), len(self.waves)], -2)
            if len(self.waves):
                change = change + self.waves.weighed(self.smooth_variables(x, u), of_waves)
            terms = self.terms.simulated(point, change, of_terms, friction)
            point, change = torch.cat([point, terms], -1), change + terms @ of_terms
        y, z = x[..., : self.n] + change, point[..., self.n :] @ self.transition + change @ self.intake
        return torch.cat([y, z] if noise is None else [y + noise, z + noise @ self.surprise], -1)

    def rest_state(self, y: Tensor, u: Tensor) -> Tensor:
        """x for a plant that has stood still."""
        own, driven = self.transition.tensor_split([self.transition.shape[1]])
        gains = torch.linalg.solve(torch.eye(len(own)) - own, driven, left=False)
        x = torch.cat([y, u @ gains[: u.shape[-1]]], -1)
        variables = torch.cat([x, u], -1) @ self.terms.projection
        return x + nn.functional.pad(self.terms.unrubbed(variables) @ gains[u.shape[-1] :], (self.n, 0))

    def holding(self) -> Tensor:
        """The input that comes nearest to holding a measurement y still, as result[0] + y @ result[1:]."""
        n, m = self.n, len(self.inputs)
        origin, spread = (torch.cat([each[:n], each[-m:]]) for each in (self.centre, self.spread))
        points = origin + _NUDGE * torch.cat([0 * spread[None], torch.diag(spread)])
        x = self.rest_state(*points.split([n, m], 1))
        moves = (self.advance(x, points[:, n:], self.plain[0]) - x)[:, :n] / self._step_scale
        slopes = (moves[1:] - moves[0]) / _NUDGE
        response = -torch.cat([moves[:1], slopes[:n]]) @ torch.linalg.pinv(slopes[n:], rtol=1e-3) * spread[n:]
        slope = response[1:] / spread[:n, None]
        return torch.cat([(origin[n:] + response[0] - origin[:n] @ slope)[None], slope])

    def holding_input(self, y: Tensor) -> Tensor:
        """The same for one measurement, and on the lean model."""
        m, u = len(self.inputs), self.centre[-len(self.inputs) :]

        def moves(u: Tensor) -> Tensor:
            x = self.rest_state(y.expand(len(u), -1), u)
            return (self.advance(x, u, self.lean[0], friction=False) - x)[:, : self.n] / self._step_scale

        for _ in range(1 if self.is_linear else 4):
            slopes = secants(moves, u, _PUSH * self.spread[-m:]) * self.spread[-m:]
            u = u - self.spread[-m:] * (torch.linalg.pinv(slopes, rtol=1e-3) @ moves(u[None])[0])
            u = self.centre[-m:] + (u - self.centre[-m:]).clamp(-4 * self.spread[-m:], 4 * self.spread[-m:])
        return u

    @property
    def _step_scale(self) -> Tensor:
        return self.scatter.norm(dim=0).clamp(min=1e-6 * self.spread[: self.n])

    def linearise(self, x: Tensor, u: Tensor, weights: Tensor, push: float = _PUSH) -> LinearPlant:
        """Each model near (x, u). Dry friction is left out: a loop must be stable once it has broken loose."""
        size, origin = len(x), torch.cat([x, u])

        def after(points: Tensor) -> Tensor:
            points = points.expand(len(weights), -1, -1)
            return self.advance(points[..., :size], points[..., size:], weights, friction=False)

        pushed = torch.arange(len(origin)) >= size
        if not self.is_linear:  # behind a dead time, an input acts from a place in the state
            pushed |= self.terms.projection[:, self.terms.carried > 1].any(1)
        nudges = self.spread * torch.where(pushed, push, _NUDGE)
        A, B = secants(after, origin, nudges).split([size, len(u)], -1)
        surprise = torch.cat([self.scatter, self.scatter @ self.surprise], 1).T
        return LinearPlant(
            A, B, after(origin[None])[:, 0] - x, surprise, self.sensor, self.intake.T, origin, self.spread
        )

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return self.starts[torch.randint(len(self.starts), (count,), generator=generator)]

    def usual_inputs(self) -> tuple[Tensor, Tensor]:
        """As widely as in the log."""
        m = len(self.inputs)
        return self.centre[-m:] - 3**0.5 * self.spread[-m:], self.centre[-m:] + 3**0.5 * self.spread[-m:]

    def whole_state(self, measured: Tensor, lower: Tensor | None = None, upper: Tensor | None = None) -> Tensor:
        holding = self.holding()
        u = holding[0] + measured @ holding[1:]
        return self.rest_state(measured, u if lower is None else u.clamp(lower, upper))

    def dead_time(self) -> int:
        """The rows that pass before the slowest input begins to act."""
        pulses, rows = torch.eye(len(self.inputs), dtype=torch.float64), 0
        waiting, weights = torch.cat([pulses.new_zeros(len(pulses), len(self.intake.T)), pulses], 1), self.lean[0]
        while (
            len(waiting := waiting[(waiting @ weights[1 + self.n : 1 + len(self.centre)] == 0).all(1)]) and rows < 200
        ):
            waiting, rows = nn.functional.pad(waiting @ self.transition[: waiting.shape[1]], (0, len(pulses))), rows + 1
        return rows

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(len(x), self.n, generator=generator, dtype=torch.float64) @ self.scatter
        return self.advance(x.cpu(), u.cpu(), self.lean[0], noise).to(x)

    def describe(self) -> dict[str, Any]:
        """The arguments of the constructor, as JSON."""
        return {"signals": asdict(self.signals), "period": self.period, "pace": self.pace, "rows": self.rows}

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """The mean rate of change of x over a row."""
        return (self.advance(x, u, self.lean[0]) - x) / self.period

    __call__ = forward


def circling(low: Tensor, high: Tensor, is_angle: Tensor) -> Tensor:
    """Which signals are angles whose range leaves no room for a cut in the circle."""
    return is_angle & (high - low > 1.8 * math.pi)
