"""The paper's losses as modules: `loss(windows)` is a scalar for any `torch.optim` optimizer.

Each is a function of the one residual δ, measured in units of the cost's typical variation.
"""

import copy

import torch
from torch import Tensor, nn

from neuralq.data.windows import Windows
from neuralq.errors import InputError
from neuralq.losses.residual import combine, residual, window_terms
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ


class Loss(nn.Module):
    def __init__(self, q: QFunction) -> None:
        super().__init__()
        self.q = q

    def forward(self, windows: Windows) -> Tensor:
        first, *others = self.terms(windows).values()
        return sum(others, start=first)

    def terms(self, windows: Windows) -> dict[str, Tensor]:
        """The loss's terms by name."""
        raise NotImplementedError

    def _mean(self, windows: Windows, each: Tensor) -> Tensor:
        """Over the windows, with the problem's state weighting. Agents add up: each has its own gradient."""
        if (weight := self.q.weight(windows.states[..., 0, :].to(each.dtype))) is not None:
            each = each * weight
        return each.mean() if each.dim() == 1 else each.mean(-1).sum()

    def _half_square(self, windows: Windows, each: Tensor) -> Tensor:
        return self._mean(windows, (each / self.q.domain.cost_scale).square()) / 2


class BellmanLoss(Loss):
    """The smoothed Bellman error ‖δ‖²/2 of (9) and (29). Noise biases it, and it is not convex."""

    def terms(self, windows: Windows) -> dict[str, Tensor]:
        return {"bellman": self._half_square(windows, residual(self.q, windows))}


class GalerkinLoss(Loss):
    """A loss whose gradient vanishes where ⟨δ, φ⟩ = 0 (39), with φ the gradient of H: Q-learning.

    J at the window's end comes from a target, which each call in training mode moves a share
    `tracking` of the way to the Q-function. For a network with held or limited inputs, δ is taken
    relative to J, under Huber's loss.
    """

    def __init__(self, q: QFunction, tracking: float = 0.1) -> None:
        super().__init__(q)
        self.tracking = tracking
        self.target = copy.deepcopy(q, {id(q.domain): q.domain}).requires_grad_(False).eval()
        self._followed: tuple[list[Tensor], list[Tensor]] = (
            list(self.target.parameters()),
            list(q.parameters()),
        )

    def terms(self, windows: Windows) -> dict[str, Tensor]:
        domain = self.q.domain
        with torch.no_grad():
            if self.training:
                torch._foreach_lerp_(*self._followed, self.tracking)
            end = self.target.value_of(windows.states[..., -1, :].to(domain.floor.dtype))
            end = end.clamp(domain.lowest, domain.ceiling)[..., None]
        # A held input's last row only ends the window, so the Q-function need not see it.
        seen = windows.rate_weights.shape[-1] - domain.signals.hold
        value, advantage, _ = window_terms(self.q, windows, rows=seen)
        inner = value[..., 1 : seen - (not domain.signals.hold)].detach()
        value = torch.cat([value[..., :1], inner, end], -1)
        advantage = nn.functional.pad(advantage, (0, int(domain.signals.hold)))
        delta = combine(windows, value, advantage, windows.costs) / domain.cost_scale
        if not self.q.is_rough:
            return {"galerkin": self._mean(windows, delta.square()) / 2}
        # A network cannot be right everywhere, and the policy spends its time where J is small.
        # The more dimensions there are, the more it must favour that region.
        height = ((value[..., 0].detach() - domain.floor) / domain.value_scale).clamp(min=0)
        relative = delta / (height + (1.0 if len(domain.names) <= 3 else 0.3))
        return {
            "galerkin": self._mean(windows, nn.functional.huber_loss(relative, torch.zeros_like(delta), "none", 0.3))
        }


class BellLPLoss(Loss):
    """The convex program (35), divided by κ: -⟨G⟩/κ + (‖(G - min H)₊‖² + ‖δ‖²)/2.

    It is convex for a linear basis. The penalty biases the answer by about 1/κ.
    """

    def __init__(self, q: QFunction, kappa: float = 1e5) -> None:
        super().__init__(q)
        if q.tied:
            raise InputError("The convex losses need a value function of their own. Leave tied out.")
        self.kappa = kappa

    def terms(self, windows: Windows) -> dict[str, Tensor]:
        domain = self.q.domain
        value, advantage, slack = window_terms(self.q, windows, slack=True)
        assert slack is not None
        level = value[..., 0]
        if not domain.problem.discount:  # J is fixed only up to a constant, which would leave no maximum
            level = level - self.q.value_of(domain.anchor[None])
        return {
            "objective": -self._mean(windows, level) * (objective_rate(self.q) / self.kappa),
            "constraint": self._half_square(windows, slack[..., 0].clamp(max=0)),
            "residual": self._penalty(windows, combine(windows, value, advantage + slack, windows.costs)),
        }

    def _penalty(self, windows: Windows, delta: Tensor) -> Tensor:
        return self._half_square(windows, delta)


class BellGalerkinLoss(BellLPLoss):
    """The convex program (40): as (35), with Σ⟨δ, φ_i⟩² in place of ‖δ‖², so that process noise leaves no bias.

    φ is the basis of H at each window's start, made orthonormal on the minibatch. For linear bases only.
    """

    def __init__(self, q: QFunction, kappa: float = 1e5) -> None:
        super().__init__(q, kappa)
        if not isinstance(q, LinearQ):
            raise InputError('The loss "bell-galerkin" needs a linear basis. For a network use "galerkin".')

    def _penalty(self, windows: Windows, delta: Tensor) -> Tensor:
        assert isinstance(self.q, LinearQ)
        with torch.no_grad():
            x, u = windows.states[..., 0, :].to(delta.dtype), windows.inputs[..., 0, :].to(delta.dtype)
            root = torch.ones_like(delta) if (weight := self.q.weight(x)) is None else weight.sqrt()
            instruments = self.q.regressors(self.q.features(x), self.q.domain.inputs.encode(u))
            orthonormal = torch.linalg.qr(root[..., None] * instruments).Q
        projection = (root * delta / self.q.domain.cost_scale)[..., None, :] @ orthonormal
        return projection.square().sum() / (2 * len(windows))


def objective_rate(q: QFunction) -> Tensor:
    """What turns J into the LP's objective G, in units of the cost's typical variation."""
    return q.problem.discount / q.domain.cost_scale if q.problem.discount else 1 / q.domain.value_scale


LOSSES: dict[str, type[Loss]] = {
    "galerkin": GalerkinLoss,
    "bellman": BellmanLoss,
    "bell-lp": BellLPLoss,
    "bell-galerkin": BellGalerkinLoss,
}
