"""The sums through which data enter Newton's method: accumulated once, in chunks, and summed over ranks."""

import math

import torch
from torch import Tensor

from neuralq import limits
from neuralq.data import ranks
from neuralq.data.recording import Recording
from neuralq.data.regression import FOLDS, fold_of
from neuralq.data.rows import Rows
from neuralq.losses.linear_residual import Instruments, LinearResidual
from neuralq.qfunctions.linear import LinearQ

_CHUNK_NUMBERS = 250_000  # a chunk that fits in the cache
_FOLDS = FOLDS // 2  # for held-out errors; each costs a solve
_RIDGE = 1e-13
_CLEAN = -7  # the power of ten of the roughness penalty for data with no noise


class Moments:
    """⟨ψ, δ⟩ as a matrix on (theta, value_weights, 1), for each fold of the data; with `square`, ⟨δ, δ⟩.

    Setting ⟨ψ, δ⟩ to zero gives theta as an affine function of value_weights, `generator()`: the
    projection of the generator (3), which takes J to dJ/dt, onto the basis.
    """

    def __init__(
        self,
        q: LinearQ,
        *,
        square: bool = False,
        beta: float | None = None,
        instruments: Instruments | None = None,
    ) -> None:
        self.q, self.square, self.size = q, square, q.theta.shape[-1]
        self.residual = LinearResidual(q, convex=True, beta=beta, instruments=None if square else instruments)
        width = self.size + q.value_part.stop + 1
        shape = (1 if q.domain.agents else _FOLDS, *q.domain.agents, width if square else self.size, width)
        # Solving holds about twice as much again.
        limits.require_memory(
            3 * 8 * math.prod(shape), f"A basis of {self.size:,} weights", "Use a smaller one, or the MLP"
        )
        self.folds = torch.zeros(shape, dtype=torch.float64, device=q.theta.device)
        self.count = 0
        self.roughness = 0.0

    def add(self, rows: Rows, total: int | None = None) -> None:
        """`total` is the recording's length, which lays out the folds. An endless stream has short folds."""
        matrix, instruments, number = self.residual(rows)
        left = matrix if self.square else instruments
        folds, lengths = (fold_of(number, total) if total else number // 256 % FOLDS).unique_consecutive(
            return_counts=True
        )
        runs = (each.split(lengths.tolist(), -2) for each in (left, matrix))
        for fold, a, b in zip(folds.tolist(), *runs, strict=False):
            if a.dim() == 2:
                self.folds[fold % len(self.folds)].addmm_(a.T, b)
            else:
                self.folds[fold % len(self.folds)] += a.mT @ b
        self.count += len(number)

    def add_all(self, data: Recording) -> "Moments":
        for rows in self.q.domain.stream(data, chunk_rows(self.q)):
            self.add(rows, len(data))
        if data.shared:
            ranks.add_up(self.folds)
        self.count = data.steps
        return self

    def normal_equations(self, products: Tensor) -> tuple[Tensor, Tensor]:
        """A and B in A theta = B (value_weights, 1), from any sum of folds."""
        sign = -1 if self.square else 1
        return -sign * products[..., : self.size, : self.size], sign * products[..., : self.size, self.size :]

    def penalty(self, gram: Tensor, roughness: float | None = None) -> Tensor:
        """What is added to A: a ridge at the level of rounding and, for a spline, its roughness."""
        diagonal = gram.diagonal(dim1=-2, dim2=-1).abs()
        ridge = torch.diag_embed(_RIDGE * (diagonal + 1e-3 * diagonal.mean(-1, keepdim=True)) + 1e-200)
        q = self.q
        if (spline := q.basis.penalty()) is None:
            return ridge
        parts = zip(q.heads, [q.level_part, q.gain_part, q.curvature_part], [1, 1, 100], strict=True)
        blocks = [scale * spline[part, part] for heads, part, scale in parts for _ in range(heads)]
        return ridge + (self.roughness if roughness is None else roughness) * torch.block_diag(*blocks)

    @property
    def noisiness(self) -> float:
        """1 for clean data, and more where they needed smoothing. J must then be smoother too."""
        return min(max(self.roughness / 10.0**_CLEAN, 1) ** 0.5, 100)

    def generator(self) -> Tensor:
        """`[..., size of theta, size of value_weights + 1]`."""
        gram, cross = self.normal_equations(self.folds.sum(0))
        return torch.linalg.solve_ex(gram + self.penalty(gram), cross).result

    def left_out(self, weights: Tensor) -> Tensor:
        """`[folds, size of theta]`: how theta changes, for these value weights, when each fold is left out."""
        grams, crosses = self.normal_equations(self.folds)
        crosses = crosses @ torch.nn.functional.pad(weights, (0, 1), value=1)
        gram, cross = grams.sum(0) + self.penalty(grams.sum(0)), crosses.sum(0)
        return torch.linalg.solve_ex(gram - grams, cross - crosses).result - torch.linalg.solve_ex(gram, cross).result

    def choose_roughness(self) -> None:
        """For a spline: the penalty under which dJ/dt of its smoothest features is best predicted."""
        if self.q.basis.penalty() is None:
            return
        held = self.folds[0]
        (gram, cross), (held_gram, held_cross) = map(self.normal_equations, (self.folds.sum(0) - held, held))
        probes = slice(1, 1 + (cross.shape[-1] - 1) // 3)

        def error(roughness: float) -> float:
            weights = torch.linalg.solve_ex(gram + self.penalty(gram, roughness), cross[..., probes]).result
            return float((weights * (held_gram @ weights - 2 * held_cross[..., probes])).sum().nan_to_num(math.inf))

        # Past its best, the error only grows with the penalty.
        least = math.inf
        for roughness in (10.0**power for power in range(_CLEAN, 2, 2)):
            if (found := error(roughness)) > least:
                break
            least, self.roughness = found, roughness


def chunk_rows(q: LinearQ) -> int:
    return max(16 if q.domain.agents else 384, min(16_384, _CHUNK_NUMBERS // q.theta.numel()))
