"""What a Q-function of moves of any kind rehearses on: the model that its observer is built on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.rows import Rows
from neuralq.tracking.tuning import Goal, Tuning

_ROWS, _RUN = 24_000, 6
_FLOOR = 1e-4  # of the largest variance, in the directions that neither the log nor the loop takes


@dataclass(frozen=True)
class Lesson:
    """ξ ← Aξ + BΔu, for the departures ξ = (x - origin) @ departures. `best` gives the designed loop's move.

    Attributes:
        scatter: ξ = (standard normal numbers) @ scatter, as in the log and in that loop after upsets of every sort.
        dither: for each input, a move that costs about as much as such a state does.
        wander: likewise for each set point, in spreads.
        value: what such a state costs.
    """

    A: Tensor
    B: Tensor
    best: Tensor
    origin: Tensor
    departures: Tensor
    scatter: Tensor
    dither: Tensor
    wander: Tensor
    value: Tensor
    depth = 8  # rows in which a quick observer forgets a reading's noise

    @staticmethod
    def of(
        goal: Goal, found: Tuning, origin: Tensor, departures: Tensor, logged: Tensor, spread: Tensor, period: float
    ) -> "Lesson":
        """`logged` are states of the log, and `spread` is the inputs'."""
        model, picks, value = found.model, goal.picks(found.model), found.optimum.value[0, 1:, 1:]
        A, B, best, p = model.A[picks][:, picks], model.B[picks], found.optimum.best[0, :, 1:], len(goal.tracked)
        seen = (logged - origin) @ departures
        seen[:, :p] = 0
        logs = seen.T @ seen / max(1, len(seen))
        usual = (logs * value).sum().clamp(min=1e-6 * value[0, 0].abs() + 1e-300)
        errors = usual / value.diagonal()[:p]
        logs[:p, :p] = torch.diag(errors)
        surprises = A.new_zeros(len(model.A), model.n + model.D.shape[1])
        surprises[model.seen] = found.observer.intake[0, :, : -model.m]
        surprises[: model.n, : model.n] += torch.eye(model.n)
        kicks = torch.cat([torch.eye(len(A), len(picks) - model.order), surprises[picks], B], 1)
        costs = (kicks * (value @ kicks)).sum(0)
        kicks, step = kicks / costs.clamp(min=1e-9 * costs.max()).sqrt(), 0.999 * (A + B @ best)
        loop = kicks @ kicks.T
        for _ in range(12):
            loop, step = loop + step @ loop @ step.T, step @ step
        covariance = (logs + (1 + p) * usual * loop / (loop * value).sum()).nan_to_num(0, 0, 0) / 2
        scale = covariance.diagonal().sqrt().clamp(min=1e-12)
        variances, axes = torch.linalg.eigh(covariance / scale / scale[:, None])
        scatter = (axes * variances.clamp(min=_FLOOR * variances[-1] + 1e-12).sqrt()).T * scale
        dither = (usual / period / found.optimum.curvature[0].diagonal()).sqrt() / 2
        best, wander = best * spread[:, None], (3 * errors).sqrt()
        return Lesson(A, B / spread, best, origin, departures, scatter, dither * spread, wander, (1 + p) * usual)

    def states(self, xi: Tensor) -> Tensor:
        return self.origin + xi @ torch.linalg.pinv(self.departures, rtol=1e-14)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Many lie near rest, where a loop spends its time."""
        sizes = 1.7 * torch.rand(count, 1, generator=generator, dtype=torch.float64)
        return sizes * torch.randn(count, len(self.A), generator=generator, dtype=torch.float64) @ self.scatter

    def runs(self, seed: int, period: float) -> Rows:
        """Short ones, under the designed loop plus random moves."""
        generator, path, moves = torch.Generator().manual_seed(seed), [], []
        xi = self.draw(_ROWS // _RUN, generator)
        loudness = torch.rand(len(xi), 1, generator=generator, dtype=xi.dtype) * self.dither
        for _ in range(_RUN):
            path.append(xi)
            moves.append(xi @ self.best.T + loudness * torch.randn(loudness.shape, generator=generator, dtype=xi.dtype))
            xi = xi @ self.A.T + moves[-1] @ self.B.T
        place = torch.arange(_RUN).repeat(len(xi))
        states, inputs = (torch.stack(each, 1).flatten(0, 1) for each in (path, moves))
        return Rows(period * place.double(), self.states(states), inputs, place == 0, place)

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """As instruments: each row's state as foreseen from `depth` rows before, and so free of recent noise."""
        moves, xi = rows.inputs.cpu(), ((rows.states.cpu() - self.origin) @ self.departures).roll(self.depth, 0)
        for back in range(self.depth, 0, -1):
            xi = xi @ self.A.T + moves.roll(back, 0) @ self.B.T
        return self.states(xi).to(rows.states), rows.inputs
