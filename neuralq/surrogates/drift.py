"""Taking the drift out of a linear model.

A regression on the past explains a drifting load by a pole near 1, which a zero all but cancels in the input's path.
A design would spend its effort on that pair, and the true plant would then creep to its set point.
"""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from neuralq.surrogates import riccati
from neuralq.surrogates.linear import LinearPlant, growth_of

_SLOW = 12  # e-folds over the log
_FAINT = 0.01  # of each output's response, a little faster than that
_WEAK = 0.1  # the same, while a mode that does not decay is left: only a plain one is believed


def slowest_known(rows: int) -> float:
    """The rate in a row below which a log of this length may take a drift for a mode of the plant."""
    return min(_SLOW / rows, 0.02)


def without_drift(plant: LinearPlant, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """x ← Ax + Bu and y = Cx, in spreads, less the slow modes that hardly carry the input to the output."""
    scale, driving = plant.spread.tensor_split([plant.A.shape[-1]])
    A, B = plant.A[0] * scale / scale[:, None], plant.B[0] * driving / scale[:, None]
    C = torch.eye(plant.n, len(A), dtype=A.dtype)
    radius = min(5 * slowest_known(rows), 0.03)  # the plant's own slow modes must take up what the drift's leave
    T, turn, count = scipy.linalg.schur(A.numpy(), sort=lambda real, imaginary: np.hypot(real - 1, imaginary) < radius)
    if not count:
        return A, B, C
    parting = np.eye(len(T))
    if count < len(T):
        parting[:count, count:] = scipy.linalg.solve_sylvester(
            T[:count, :count], -T[count:, count:], -T[:count, count:]
        )
    shift = 1 + 1.5 * radius
    probe = torch.eye(len(A)) * torch.tensor(1 + 1.5j * radius, dtype=torch.complex128) - A
    sizes = (C.to(probe) @ torch.linalg.solve(probe, B.to(probe))).norm(dim=1, keepdim=True).clamp(min=1e-12)
    into, out = torch.from_numpy(np.linalg.solve(parting, turn.T)) @ B, C @ torch.from_numpy(turn @ parting)
    slow, fast = torch.from_numpy(T[:count, :count]), torch.from_numpy(T[count:, count:])

    def gramian(step: Tensor, drive: Tensor) -> Tensor:
        return torch.from_numpy(scipy.linalg.solve_discrete_lyapunov(step.numpy() / shift, (drive @ drive.T).numpy()))

    reached = gramian(slow, into[:count])
    shrink, expand = riccati.balance(gramian(slow.T, (out[:, :count] / sizes).T), reached)
    weights = (shrink @ reached @ shrink.T).diagonal()
    order = int((weights > _FAINT).sum())
    while order and weights[order - 1] < _WEAK and growth_of((shrink @ slow @ expand)[:order, :order]) > -1 / rows:
        order -= 1
    shrink, expand = shrink[:order], expand[:, :order]
    return (
        torch.block_diag(shrink @ slow @ expand, fast),
        torch.cat([shrink @ into[:count], into[count:]]),
        torch.cat([out[:, :count] @ expand, out[:, count:]], 1),
    )
