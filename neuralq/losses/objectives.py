"""The paper's squared losses as modules: `loss(windows)` is a scalar for any `torch.optim` optimizer.

Each is a function of the one residual δ, measured in units of the cost's typical variation.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from neuralq.data.windows import Windows
from neuralq.losses.residual import combine, residual, window_terms
from neuralq.losses.target import Updates, copy_of, follow
from neuralq.qfunctions.base import QFunction, Terms, uncompiled
from neuralq.qfunctions.own_module import training

TRACKING = 0.1
KNEE = 0.3  # of Huber's loss


class Loss(nn.Module):
    """With `tracking`, J at a window's end comes from a target that trails the Q-function.

    The target moves that share of the way for each change of the weights, but never within an optimizer's step.
    """

    def __init__(self, q: QFunction, tracking: float | None = None) -> None:
        super().__init__()
        self.q: QFunction = uncompiled(q)
        self.tracking, self._updates = tracking, Updates()
        self.target = None if tracking is None else copy_of(self.q)

    def forward(self, windows: Windows | Mapping[str, Tensor]) -> Tensor:
        first, *others = self.terms(windows).values()
        return sum(others, start=first)

    def terms(self, windows: Windows | Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The loss's terms by name, for a minibatch or for what a `DataLoader` makes of a `WindowDataset`."""
        if self.training and self.target is not None:
            self.follow(self._updates.since_last(self.q))
        with self.mode(self.training):
            return self.evaluate(windows if isinstance(windows, Windows) else Windows.collated(windows))

    def mode(self, trains: bool) -> AbstractContextManager[None]:
        """For a user's module. Dropout rests where there is no target: its variance would be minimised along with δ."""
        return training(trains, dropout=self.target is not None)

    def evaluate(self, windows: Windows) -> dict[str, Tensor]:
        """The terms, as a function of the weights, the target and the windows alone."""
        raise NotImplementedError

    def follow(self, updates: int) -> None:
        if updates and self.target is not None:
            follow(self.target, self.q, self.share(updates))

    def share(self, updates: int) -> float:
        """Of the way that the target moves, after this many changes to the weights."""
        return 1 - (1 - (self.tracking or 0)) ** updates

    def _trailed_terms(self, windows: Windows, slack: bool = False) -> Terms:
        """J has a gradient only at each window's start."""
        assert self.target is not None
        domain, hold = self.q.domain, int(self.q.domain.signals.hold)
        with torch.no_grad(), training(False):
            end = self.target.value_of(windows.states[..., -1, :].to(domain.floor.dtype))
            end = end.clamp(domain.lowest, domain.ceiling)[..., None]
        # A held input's last row only ends the window, so the Q-function need not see it.
        last = windows.rate_weights.shape[-1] - 1
        value, advantage, gap = window_terms(self.q, windows, slack, rows=last + 1 - hold)
        return Terms(
            torch.cat([value[..., :1], value[..., 1:last].detach(), end], -1),
            nn.functional.pad(advantage, (0, hold)),
            None if gap is None else nn.functional.pad(gap, (0, hold)),
        )

    def _mean(self, windows: Windows, each: Tensor) -> Tensor:
        """Over the windows, with the problem's state weighting. Agents add up: each has its own gradient."""
        if (weight := self.q.weight(windows.states[..., 0, :].to(each.dtype))) is not None:
            each = each * weight
        return each.mean() if each.dim() == 1 else each.mean(-1).sum()

    def _half_square(self, windows: Windows, each: Tensor) -> Tensor:
        return self._mean(windows, (each / self.q.domain.cost_scale).square()) / 2


class BellmanLoss(Loss):
    """The smoothed Bellman error ‖δ‖²/2 of (9) and (29). Noise biases it, and it is not convex."""

    def __init__(self, q: QFunction) -> None:
        super().__init__(q)

    def evaluate(self, windows: Windows) -> dict[str, Tensor]:
        return {"bellman": self._half_square(windows, residual(self.q, windows))}


class GalerkinLoss(Loss):
    """A loss whose gradient vanishes where ⟨δ, φ⟩ = 0 (39), with φ the gradient of H: Q-learning.

    J at the window's end comes from a target, which moves a share `tracking` of the way to the Q-function for
    each change of the weights. For a network with held or limited inputs, δ is taken relative to J, under
    Huber's loss.
    """

    def __init__(self, q: QFunction, tracking: float = TRACKING) -> None:
        super().__init__(q, tracking)

    def evaluate(self, windows: Windows) -> dict[str, Tensor]:
        value, advantage, _ = self._trailed_terms(windows)
        delta = combine(windows, value, advantage, windows.costs) / self.q.domain.cost_scale
        if not self.q.is_rough:
            return {"galerkin": self._mean(windows, delta.square()) / 2}
        return {"galerkin": self._mean(windows, huber(delta * emphasis(self.q, value[..., 0])))}


def emphasis(q: QFunction, value: Tensor) -> Tensor:
    """A network cannot be right everywhere, and the policy spends its time where J is small.

    The more dimensions there are, the more it must favour that region.
    """
    height = ((value.detach() - q.domain.floor) / q.domain.value_scale).clamp(min=0)
    return 1 / (height + (1.0 if len(q.names) <= 3 else 0.3))


def huber(delta: Tensor) -> Tensor:
    return nn.functional.huber_loss(delta, torch.zeros_like(delta), "none", KNEE)
