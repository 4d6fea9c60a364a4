"""Windows of a trajectory, with the quadrature that turns the Bellman residual into a weighted sum.

Over a window of duration T, integration by parts removes the derivative of the data:

    ∫ exp(-βτ) (dJ/dt - γJ + c - A) dτ / T = Σ_k  value_weights_k J_k + costs_k - rate_weights_k A_k.

Held inputs use the exact sampled equation, with the cost by the trapezoid rule. Smooth inputs use
Simpson's rule on pairs of steps, even or uneven. With β = γ only the two ends' values appear.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuralq.data.rows import Rows


@dataclass(frozen=True)
class Windows:
    """B windows of K rows: `states[..., B, K, n]`, `inputs[..., B, K, m]`, and the rest `[..., B, K]`."""

    states: Tensor
    inputs: Tensor
    costs: Tensor
    value_weights: Tensor
    rate_weights: Tensor

    def __len__(self) -> int:
        return self.states.shape[-3]

    def __getitem__(self, index: int | slice | Tensor) -> "Windows":
        x, u, *rest = vars(self).values()
        return Windows(x[..., index, :, :], u[..., index, :, :], *(each[..., index, :] for each in rest))

    @staticmethod
    def collated(batch: Mapping[str, Tensor]) -> "Windows":
        """From single windows that were stacked along a first dimension."""
        x, u, *rest = (batch[each.name] for each in fields(Windows))
        return Windows(x.movedim(0, -3), u.movedim(0, -3), *(each.movedim(0, -2) for each in rest))

    def to(self, *args: Any) -> "Windows":
        return Windows(*(each.to(*args) for each in vars(self).values()))


class Steps:
    """Rows with their costs, ready to be cut into windows. `cost` is None where the rows carry it."""

    def __init__(
        self,
        rows: Rows,
        cost: Callable[[Tensor, Tensor], Tensor] | None,
        discount: float,
        hold: bool,
        period: float,
    ) -> None:
        self.rows, self.discount, self.hold, self.period = rows, discount, hold, period
        self.panel = 1 if hold else 2
        self.reach = rows.remaining() // self.panel * self.panel
        self.firsts = self.reach.nonzero()[:, 0]  # the rows at which a window can begin
        x, u = rows.states, rows.inputs
        step = pad(rows.time.diff(), (0, 1), value=period).where(rows.remaining() > 0, period)
        if cost is None:
            assert rows.costs is not None
            self.rates = rows.costs / step
        elif hold:
            self.rates = (cost(x, u) + torch.exp(-discount * step) * cost(x.roll(-1, -2), u)) / 2
        else:
            self.rates = cost(x, u)

    def windows(self, firsts: Tensor, length: int = 1, beta: float | None = None, stride: int = 1) -> Windows:
        """Windows of `length` steps from the rows `firsts`. At a trajectory's end they stop short.

        A step of a smooth input may span `stride` rows.
        """
        rows, panel = self.rows, self.panel
        length = -(-length // panel) * panel
        offsets = torch.arange(length + 1, device=firsts.device)
        index = firsts[:, None] + stride * torch.minimum(offsets, self.reach[firsts, None] // (stride * panel) * panel)
        elapsed = rows.time[index] - rows.time[firsts, None]
        edges = elapsed[:, ::panel]
        fading = torch.exp(-(self.discount if beta is None else beta) * edges[:, :-1]) / (length * stride * self.period)
        value_weights, rate_weights = torch.zeros_like(elapsed), torch.zeros_like(elapsed)
        value_weights[:, :-1:panel] -= fading
        value_weights[:, panel::panel] += fading * torch.exp(-self.discount * edges.diff())
        if self.hold:
            rate_weights[:, :-1] = fading * elapsed.diff()
        else:
            for k, weight in enumerate(_simpson(elapsed.diff())):
                nodes = slice(k, length - 1 + k, 2)
                rate_weights[:, nodes] += (
                    fading * weight * torch.exp(-self.discount * (elapsed[:, nodes] - edges[:, :-1]))
                )
        if rows.terminal is not None:
            value_weights = value_weights.masked_fill(rows.terminal[index], 0)
        x, u = rows.states[..., index, :], rows.inputs[..., index, :]
        return Windows(x, u, rate_weights * self.rates[..., index], value_weights, rate_weights)


def _simpson(steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    a, b = steps[:, ::2], steps[:, 1::2]
    sixth = (a + b) / 6
    ratio = torch.where(sixth > 0, b / a, 1)
    return sixth * (2 - ratio), sixth * (2 + ratio + 1 / ratio), sixth * (2 - 1 / ratio)
