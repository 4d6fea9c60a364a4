"""The paper's convex programs (35) and (40) as losses, and the form that (35) takes for a network."""

import torch
from torch import Tensor

from neuralq.data.windows import Windows
from neuralq.errors import InputError
from neuralq.losses.objectives import KNEE, TRACKING, Loss, emphasis, huber
from neuralq.losses.residual import combine, window_terms
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.own_module import training

KAPPA = 1e5
# Its weight beside the unsquared penalty. Any below 1 is exact; just above a half, what cannot be fitted raises J.
_OBJECTIVE = 0.55


class BellLPLoss(Loss):
    """The linear program (33): maximise ⟨G⟩, where G = λJ must not exceed min H.

    With a fixed basis, or with `kappa`, the loss is (35) divided by κ: -⟨G⟩/κ + (‖(G - min H)₊‖² + ‖δ‖²)/2.
    It is convex for a fixed basis, and its penalty biases the answer by about 1/κ.

    A network cannot follow the narrow valley of those penalties, so its work is divided. F, S and the slack
    regress on δ with J held. J sees only the objective and the broken constraint, whose other side is held:
    A as it stands, and J at the window's end from a target. That penalty is not squared, so it needs no large κ.
    """

    def __init__(self, q: QFunction, kappa: float | None = None) -> None:
        super().__init__(q, TRACKING if is_divided(q, kappa) else None)
        if q.tied:
            raise InputError("The convex losses need a value function of their own. Leave tied out.")
        self.kappa = kappa or KAPPA

    def evaluate(self, windows: Windows) -> dict[str, Tensor]:
        if self.target is not None:
            return self._divided(windows)
        value, advantage, slack = window_terms(self.q, windows, slack=True)
        assert slack is not None
        level = value[..., 0]
        if not self.q.problem.discount:  # J is fixed only up to a constant, which would leave no maximum
            with training(False):
                level = level - self.q.value_of(self.q.domain.anchor[None])
        return {
            "objective": -self._mean(windows, level) * (objective_rate(self.q) / self.kappa),
            "constraint": self._half_square(windows, slack[..., 0].clamp(max=0)),
            "residual": self._penalty(windows, combine(windows, value, advantage + slack, windows.costs)),
        }

    def _divided(self, windows: Windows) -> dict[str, Tensor]:
        value, advantage, slack = self._trailed_terms(windows, slack=True)
        assert slack is not None
        unit = emphasis(self.q, value[..., 0]) / self.q.domain.cost_scale
        level = -windows.value_weights[..., 0] * (value[..., 0] - self.q.domain.floor)
        room = combine(windows, value, advantage.detach(), windows.costs)
        delta = combine(windows, value.detach(), advantage + slack, windows.costs)
        return {
            "objective": -_OBJECTIVE * self._mean(windows, unit * level),
            "constraint": self._mean(windows, unit * (-room).relu()),
            "residual": self._mean(windows, huber(unit * delta)) / (2 * KNEE),
        }

    def _penalty(self, windows: Windows, delta: Tensor) -> Tensor:
        return self._half_square(windows, delta)


class BellGalerkinLoss(BellLPLoss):
    """The convex program (40): as (35), with Σ⟨δ, φ_i⟩² in place of ‖δ‖², so that process noise leaves no bias.

    φ is the basis of H at each window's start, made orthonormal on the minibatch. For linear bases only.
    """

    def __init__(self, q: QFunction, kappa: float | None = None) -> None:
        super().__init__(q, kappa or KAPPA)
        if not isinstance(self.q, LinearQ):
            raise InputError('The loss "bell-galerkin" needs a linear basis. For a network use "galerkin".')

    def _penalty(self, windows: Windows, delta: Tensor) -> Tensor:
        assert isinstance(self.q, LinearQ)
        with torch.no_grad(), training(False):
            x, u = windows.states[..., 0, :].to(delta.dtype), windows.inputs[..., 0, :].to(delta.dtype)
            root = torch.ones_like(delta) if (weight := self.q.weight(x)) is None else weight.sqrt()
            instruments = self.q.regressors(self.q.features(x), self.q.domain.inputs.encode(u))
            orthonormal = torch.linalg.qr(root[..., None] * instruments).Q
        projection = (root * delta / self.q.domain.cost_scale)[..., None, :] @ orthonormal
        return projection.square().sum() / (2 * len(windows))


def is_divided(q: QFunction, kappa: float | None) -> bool:
    """Whether Bell-LP takes its form for a network, which needs no warm start."""
    return kappa is None and not q.is_fixed_basis


def objective_rate(q: QFunction) -> Tensor:
    """What turns J into the LP's objective G, in units of the cost's typical variation."""
    return q.problem.discount / q.domain.cost_scale if q.problem.discount else 1 / q.domain.value_scale
