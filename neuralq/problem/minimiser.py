"""How H depends on the input at given states, and its exact minimum over the input set (23)."""

import torch
from torch import Tensor

from neuralq.problem import box_qp
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet


class BoxDependence:
    """h(u) = c(x, u) - c(x, centre) + F'v + v'Sv/2 on a box, for the scaled input v.

    With a `floor`, the curvature is first made positive definite.
    """

    def __init__(
        self, cost: Cost, inputs: InputSet, x: Tensor, F: Tensor, S: Tensor | None, floor: Tensor | None
    ) -> None:
        slope, curvature = cost.input_terms(x, inputs)
        self.inputs, self.slope = inputs, slope + F
        self.curvature = curvature if S is None else curvature + S
        if S is not None and floor is not None:
            self.curvature = box_qp.convexify(self.curvature, floor)

    def steady(self, least: Tensor) -> None:
        """Raise the curvature's diagonal to `least[..., m]`."""
        identity = torch.eye(least.shape[-1], dtype=least.dtype, device=least.device)
        self.curvature = self.curvature + identity * (least[..., None] - self.curvature).clamp(min=0)

    def at(self, u: Tensor) -> Tensor:
        return box_qp.quadratic(self.slope, self.curvature, self.inputs.encode(u))

    def policy(self, limited: bool = True) -> Tensor:
        return self.inputs.decode(self._minimiser(self.slope, self.curvature, limited), limited)

    def least(self, limited: bool = True) -> tuple[Tensor, Tensor]:
        """The minimum, and the encoded minimiser. By the envelope theorem the latter needs no gradient."""
        v = self._minimiser(self.slope.detach(), self.curvature.detach(), limited)
        return box_qp.quadratic(self.slope, self.curvature, v), v

    def _minimiser(self, slope: Tensor, curvature: Tensor, limited: bool) -> Tensor:
        if limited and self.inputs.limited:
            return box_qp.minimise(slope, curvature, self.inputs.scaled_lower, self.inputs.scaled_upper)
        return box_qp.minimise(slope, curvature, None, None)


class FiniteDependence:
    """The same h(u) on finitely many choices, where c may depend on the input in any way."""

    def __init__(self, cost: Cost, inputs: InputSet, x: Tensor, F: Tensor, S: Tensor | None) -> None:
        self.cost, self.inputs, self.x, self.F, self.S = cost, inputs, x, F, S
        self.base = cost(x, inputs.centre)

    def at(self, u: Tensor) -> Tensor:
        return self.cost(self.x, u) - self.base + _learned(self.F, self.S, self.inputs.encode(u))

    def policy(self, limited: bool = True) -> Tensor:
        return self.inputs.choices[self._table().argmin(-1)]

    def least(self, limited: bool = True) -> tuple[Tensor, Tensor]:
        least, choice = self._table().min(-1)
        return least, self.inputs.encode(self.inputs.choices)[choice]

    def _table(self) -> Tensor:
        S = None if self.S is None else self.S[..., None, :, :]
        learned = _learned(self.F[..., None, :], S, self.inputs.encode(self.inputs.choices))
        return self.cost(self.x[..., None, :], self.inputs.choices) - self.base[..., None] + learned


Dependence = BoxDependence | FiniteDependence


def _learned(F: Tensor, S: Tensor | None, v: Tensor) -> Tensor:
    return torch.linalg.vecdot(F, v) if S is None else box_qp.quadratic(F, S, v)
