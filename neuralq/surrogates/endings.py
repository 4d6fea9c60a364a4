"""Where a process stops, as far as a log with terminals shows."""

import numpy as np
import scipy.optimize
import scipy.special
import torch
from torch import Tensor, nn

from neuralq.data.regression import thin
from neuralq.data.rows import Rows
from neuralq.memory.history import History
from neuralq.memory.scaling import Scaling

_POINTS = 4096
_SPARSITY = 0.02  # the charge on each wall's slopes, which turns it square to the signals that decide


class Endings(nn.Module):
    """A run ends on crossing any of a few flat, slightly blurred walls.

    Attributes:
        last_cost: the mean logged cost of a step that ends.
    """

    walls: Tensor

    def __init__(self, rows: Rows, is_angle: Tensor) -> None:
        super().__init__()
        assert rows.terminal is not None
        ended, last = rows.terminal, rows.terminal.roll(-1)
        # Where the state that ended is unknown, the one before it stands for it.
        repeated = last & (rows.states == rows.states.roll(-1, 0)).all(-1)
        safe, lost = (rows.states[each][thin(int(each.sum()), _POINTS)] for each in (~ended & ~repeated, ended))
        self.scaling = Scaling()
        self.scaling.calibrate(torch.cat([safe, lost]), History(), is_angle, torch.zeros_like(safe[0]))
        self.register_buffer("walls", torch.from_numpy(_walls(self.scaling(safe).numpy(), self.scaling(lost).numpy())))
        self.last_cost = 0.0 if rows.costs is None else float(rows.costs[last].mean())

    @staticmethod
    def of(rows: Rows, is_angle: Tensor) -> "Endings | None":
        return Endings(rows, is_angle) if rows.has_endings else None

    def forward(self, y: Tensor) -> Tensor:
        """The chance that a run goes on from these measurements."""
        return (-self.scaling(y) @ self.walls[1:] - self.walls[0]).sigmoid().prod(-1)

    def price(self, y: Tensor) -> Tensor:
        """What it costs to end at these measurements; NaN where the process goes on."""
        return torch.full_like(y[..., 0], self.last_cost).where(self(y) < 0.5, torch.nan)


def _walls(safe: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """`[1 + signals, walls]`, by maximum likelihood. They start as the faces of the box around the safe states."""
    slopes = 3 * np.concatenate([np.eye(safe.shape[1]), -np.eye(safe.shape[1])], 1)
    start = np.vstack([-(safe @ slopes).max(0) - 1, slopes])
    safe, lost = (np.insert(each, 0, 1, 1) for each in (safe, lost))

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        walls = flat.reshape(start.shape)
        inside, outside, sizes = safe @ walls, lost @ walls, np.hypot(walls[1:], 0.1)
        hazard = np.logaddexp(0, outside).sum(1, keepdims=True).clip(1e-12, 50)
        value = np.logaddexp(0, inside).sum() - np.log(-np.expm1(-hazard)).sum() + _SPARSITY * sizes.sum()
        slope = safe.T @ scipy.special.expit(inside) - lost.T @ (scipy.special.expit(outside) / np.expm1(hazard))
        slope[1:] += _SPARSITY * walls[1:] / sizes
        return value, slope.ravel()

    found = scipy.optimize.minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 150})
    walls = found.x.reshape(start.shape)
    return np.ascontiguousarray(walls[:, (lost @ walls).max(0) >= min(-2, (lost @ walls).max())])
