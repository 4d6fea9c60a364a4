"""The Q-function of moves that is solved on the surrogate: a quadratic, or several under a schedule."""

from typing import Any

import torch
from torch import Tensor, nn

from neuralq.problem.minimiser import Dependence
from neuralq.qfunctions.base import QFunction, Terms
from neuralq.qfunctions.equation import move_equation
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.tracking.plan import Plan


class Quadratics(QFunction):
    """At each knot J = ξ'Vξ and A = (Δu - Kξ)'C(Δu - Kξ), for ξ = (x - origin) @ departures. The schedule blends them.

    ξ vanishes at every rest on the set points, so there is no offset.
    """

    domain: MoveDomain
    departures: Tensor
    values: Tensor
    slopes: Tensor
    curvatures: Tensor
    is_quadratic = is_solved = True
    is_flexible = False

    def __init__(self, domain: MoveDomain, plan: Plan | None = None) -> None:
        super().__init__(domain, None, None)
        for name in ("departures", "values", "slopes", "curvatures"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        if plan is not None:
            self.departures, self.values = plan.departures.movedim(0, 1).contiguous(), plan.optimum.value
            self.curvatures = 2 * plan.optimum.curvature
            self.slopes = -(plan.departures @ (self.curvatures @ plan.optimum.best).mT).movedim(0, 1).contiguous()

    @property
    def kind(self) -> str:
        return "scheduled" if len(self.values) > 1 else "quadratic"

    @property
    def is_linear(self) -> bool:
        return len(self.values) == 1

    def is_finite(self) -> bool:
        return bool(self.slopes.numel() and self.slopes.isfinite().all() and self.values.isfinite().all())

    def action(self, x: Tensor, limited: bool = True) -> Tensor:
        return self.domain.choose(x, *self._in_moves(x), limited)

    def dependence(self, x: Tensor) -> Dependence:
        domain, (slope, curvature) = self.domain, self._in_moves(x)
        scale, known = domain.inputs.scale, domain.cost.input_terms(x, domain.inputs)
        return domain.dependence(
            x, slope * scale - known[0], curvature * scale * scale[:, None] - known[1], convex=True
        )

    def value_of(self, x: Tensor) -> Tensor:
        xi = self._local(x, self.departures)
        return self.domain.schedule.blend(x, ((xi[..., None] * self.values).sum(-2) * xi).sum(-1, keepdim=True))[..., 0]

    def terms(self, x: Tensor, u: Tensor, slack: bool = False) -> Terms:
        dependence, value = self.dependence(x), self.value_of(x)
        return Terms(
            value, dependence.at(u) - dependence.least(limited=False)[0], torch.zeros_like(value) if slack else None
        )

    def features(self, x: Tensor) -> Tensor:
        return self._local(x, self.departures).flatten(-2)

    def equation(self, digits: int = 8) -> str:
        domain = self.domain
        if not self.is_linear or domain.memory.turns or len(domain.guards.reach) or len(domain.tiers.table):
            return super().equation()
        gains = -torch.linalg.solve(self.curvatures[0], self.slopes[:, 0].T)
        return move_equation(domain, gains, self.curvatures[0], digits)

    def describe(self) -> dict[str, Any]:
        return {"name": "Quadratics"}

    def _in_moves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """H's slope and curvature."""
        blend = self.domain.schedule.blend
        curvature = blend(x, self.curvatures.flatten(1)).unflatten(-1, self.curvatures.shape[1:])
        return blend(x, self._local(x, self.slopes)), curvature

    def _local(self, x: Tensor, table: Tensor) -> Tensor:
        return nn.functional.linear(x - self.domain.cost.origin, table.flatten(1).T).unflatten(-1, table.shape[1:])
