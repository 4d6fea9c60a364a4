"""What a Q-function of moves of any kind rehearses on: the model that its observer is built on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.rows import Rows
from neuralq.tracking.tuning import Goal, Tuning

_ROWS, _RUN = 24_000, 6
_FLOOR = 1e-4  # of the largest variance, in the directions that a loop never takes


@dataclass(frozen=True)
class Lesson:
    """ξ ← Aξ + BΔu, for the departures ξ and a move in spreads. `best` is the designed loop's move.

    Attributes:
        scatter: ξ = (standard normal numbers) @ scatter, as in that loop after upsets of every sort.
        dither: for each input, a move that costs as much as such a state does.
    """

    A: Tensor
    B: Tensor
    best: Tensor
    scatter: Tensor
    dither: Tensor

    @staticmethod
    def of(goal: Goal, found: Tuning, size: float, period: float) -> "Lesson":
        """Each upset costs as much as an error of `size` spreads does."""
        model, picks, value = found.model, goal.picks(found.model), found.optimum.value[0, 1:, 1:]
        A, B, best = model.A[picks][:, picks], model.B[picks], found.optimum.best[0, :, 1:]
        surprises = torch.eye(len(model.A), model.n + model.D.shape[1], dtype=A.dtype)
        surprises[model.n :] = 0
        surprises[model.seen] += found.observer.intake[0, :, : -model.m]
        leading = len(picks) - model.order
        kicks = torch.cat([torch.eye(len(A), leading), surprises[picks], B], 1)
        costs = (kicks * (value @ kicks)).sum(0)
        usual = size**2 * costs[:leading].max()
        kicks, step = kicks * (usual / costs.clamp(min=1e-9 * costs.max())).sqrt(), 0.999 * (A + B @ best)
        covariance = kicks @ kicks.T
        for _ in range(12):
            covariance, step = covariance + step @ covariance @ step.T, step @ step
        covariance = covariance * usual / (covariance * value).sum()
        scale = covariance.diagonal().sqrt().clamp(min=1e-300)
        variances, axes = torch.linalg.eigh(covariance / scale / scale[:, None])
        scatter = (axes * variances.clamp(min=_FLOOR * variances[-1]).sqrt()).T * scale
        return Lesson(A, B, best, scatter, (usual / period / found.optimum.curvature[0].diagonal()).sqrt() / 2)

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
        return Rows(period * place.double(), states, inputs, place == 0, place)
