"""Maximum likelihood for measured states, where noise leaves a trace from one step to the next.

Sensor noise and drift bias least squares. Here the model also weighs its own earlier errors, which makes it a
Kalman predictor, and Levenberg-Marquardt minimises the prediction error.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from neuralq.data.recursion import recur

_ITERATIONS = 40


@dataclass(frozen=True)
class ErrorMemory:
    """w ← w @ transition + e @ intake, for the prediction errors e. Its weights are the last rows of the model's."""

    transition: Tensor
    intake: Tensor

    @staticmethod
    def over(spans: list[float], n: int) -> "ErrorMemory":
        """The errors, smoothed over each of these numbers of rows."""
        shares, identity = 1 / torch.tensor(spans, dtype=torch.float64), torch.eye(n, dtype=torch.float64)
        return ErrorMemory(torch.kron(torch.diag(1 - shares), identity), torch.kron(shares[None], identity))

    def __len__(self) -> int:
        return len(self.transition)

    def loop(self, weights: Tensor) -> Tensor:
        return self.transition - weights[len(weights) - len(self) :] @ self.intake

    def is_stable(self, weights: Tensor) -> bool:
        return bool(weights.isfinite().all() and torch.linalg.eigvals(self.loop(weights)).abs().max() < 1)

    def errors(self, weights: Tensor, columns: Tensor, change: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """w at each row of a log, and the error of the prediction made there."""
        own, remembered = weights.split([columns.shape[1], len(self)])
        left = change - columns @ own
        w = self._filtered(weights, left @ self.intake, starts)
        return w, left - w @ remembered

    def slopes(self, weights: Tensor, columns: Tensor, starts: Tensor) -> Tensor:
        """`[rows, n, weights]`: the derivative of each prediction. `columns` end with w."""
        n = len(self.intake)
        direct = columns[:, :, None, None] * torch.eye(n, dtype=columns.dtype)
        echo = self._filtered(weights, columns[:, :, None, None] * self.intake, starts)
        return (direct - echo @ weights[len(weights) - len(self) :]).flatten(1, 2).mT

    def _filtered(self, weights: Tensor, drive: Tensor, starts: Tensor) -> Tensor:
        drive = drive.roll(1, 0)
        drive[0] = drive[starts] = 0
        return recur(self.loop(weights), drive, starts)


class Assessment(NamedTuple):
    """Minus the log likelihood; w at every row; the errors that count; and what makes those white."""

    cost: float
    w: Tensor
    errors: Tensor
    white: Tensor


@dataclass(frozen=True)
class Likelihood:
    """Of the errors at the rows `places` of a table. None is taken to be below `floor`."""

    columns: Tensor
    change: Tensor
    starts: Tensor
    places: Tensor
    floor: Tensor

    def assess(self, memory: ErrorMemory, weights: Tensor) -> Assessment:
        if not memory.is_stable(weights):
            return Assessment(math.inf, weights, weights, weights)
        w, errors = memory.errors(weights, self.columns, self.change, self.starts)
        errors = errors[self.places]
        factor = torch.linalg.cholesky_ex(errors.T @ errors / len(errors) + torch.diag(self.floor.square())).L
        cost = float(factor.diagonal().log().sum().nan_to_num(math.inf, math.inf, math.inf)) * len(errors)
        return Assessment(cost, w, errors, torch.linalg.inv_ex(factor).inverse.T)

    def maximise(self, memory: ErrorMemory, start: Tensor) -> Tensor:
        """Weights that `start` lacks begin at zero."""
        weights = torch.nn.functional.pad(start, (0, 0, 0, self.columns.shape[1] + len(memory) - len(start)))
        best, damping = self.assess(memory, weights), 1e-4
        for _ in range(_ITERATIONS):
            slopes = memory.slopes(weights, torch.cat([self.columns, best.w], 1), self.starts)[self.places]
            slopes = (best.white.T @ slopes).flatten(0, 1)
            gram, gradient = slopes.T @ slopes, slopes.T @ (best.errors @ best.white).flatten()
            while damping < 1e4:
                step = torch.linalg.solve_ex(gram + torch.diag(damping * gram.diagonal() + 1e-30), gradient).result
                if (found := self.assess(memory, weights + step.view_as(weights))).cost < best.cost:
                    break
                damping *= 10
            else:
                break
            gained, weights, best, damping = (
                best.cost - found.cost,
                weights + step.view_as(weights),
                found,
                damping / 30,
            )
            if gained < 0.05:  # a small part of a standard error
                break
        return weights
