"""Taking the drift out of a linear model.

A regression on the past explains a drifting load by a pole near 1, which a zero all but cancels in the input's path.
A design would spend its effort on that pair, and the true plant would then creep to its set point.
"""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from neuralq.surrogates import riccati
from neuralq.surrogates.linear import LinearPlant, growth_of, resolvent

_SLOW = 12  # e-folds over the log
_FAINT = 0.01  # of each output's response, a little faster than that
_WEAK = 0.1  # the same, while a mode as slow as a drift is left: only a plain one is believed
_WRONG = 0.2  # the most by which the response may change at higher frequencies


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
    slow, reaching, showing = shrink @ slow @ expand, shrink @ into[:count], out[:, :count] @ expand
    points = 1 + 1j * radius * torch.tensor([2.0, 5.0], dtype=A.dtype)
    whole, order = C.to(points) @ resolvent(A, B, points), len(weights)

    def part(order: int) -> Tensor:
        return showing[:, :order].to(points) @ resolvent(slow[:order, :order], reaching[:order], points)

    while order and weights[order - 1] < (_WEAK if growth_of(slow[:order, :order]) > -radius / 5 else _FAINT):
        # The last of a chain of integrators seems as faint, but it sets how the response falls.
        if ((part(order - 1) - part(len(weights))).norm(dim=-1) > _WRONG * whole.norm(dim=-1) + 1e-9 * sizes.T).any():
            break
        order -= 1
    return (
        torch.block_diag(slow[:order, :order], fast),
        torch.cat([reaching[:order], into[count:]]),
        torch.cat([showing[:, :order], out[:, count:]], 1),
    )
