"""The Galerkin solution (39) for a linear basis.

The data have given theta as a function of J. What remains is min H = γJ at collocation states, which is
reached along the flow dJ/dτ = min H - γJ from J = 0. That flow is the cost over a growing horizon, so
it ends at the optimal value and never at another root.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from neuralq.qfunctions.linear import LinearQ

Report = Callable[[float, float, Tensor], None]  # the share done, the size of the slack, and the weights
_SMOOTHING = 2e-4
_MOST_SWEEPS = 3_000
_ITERATIONS = 100


class FixedPoint:
    """Holds the collocation states, and solves for the value weights in physical units."""

    def __init__(self, q: LinearQ, states: Tensor) -> None:
        self.q, domain = q, q.domain
        self.x = q.basis.collocation(states.to(domain.low.dtype), domain, q.value_part.stop)
        self.features = q.features(self.x).double()
        self.basis = self.features[:, q.value_part]
        self.base = domain.cost(self.x, domain.inputs.centre).double()
        self.weight = torch.ones_like(self.base) if (weight := q.weight(self.x)) is None else weight.double()
        self.tests = (self.basis * self.weight[:, None]).T.contiguous() / len(self.x)
        self.gram = self.tests @ self.basis
        self.gram += 1e-13 * torch.diag(self.gram.diagonal() + 1e-6)
        self.converged = torch.zeros(domain.agents, dtype=torch.bool, device=self.x.device)
        self.limited = True
        self.penalty = torch.zeros_like(self.gram)
        if (roughness := q.basis.penalty()) is not None:
            # Fewer data get fewer centres, and can vouch for less detail in J.
            smoothing = _SMOOTHING * min(1, 300 / len(self.gram)) ** 3
            self.penalty = smoothing * domain.rate / len(self.x) * roughness

    def theta(self, generator: Tensor, weights: Tensor) -> Tensor:
        return _times(generator[..., :-1], weights) + generator[..., -1]

    def least(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """min H at the collocation states, and its encoded minimiser."""
        least, v = self.q.respond(self.x, self.features, theta).least(self.limited)
        return least + self.base + self.q.level(self.features, theta), v

    def sensitivity(self, v: Tensor) -> Tensor:
        """The derivative of the projected min H in theta."""
        return self.tests @ self.q.regressors(self.features, v)

    def jacobian(self, generator: Tensor, v: Tensor, shift: Tensor | float) -> Tensor:
        """Minus the derivative of the projected slack in the value weights, at a discount raised by `shift`."""
        matrix = (
            (self.q.problem.discount + shift) * self.gram + self.penalty - self.sensitivity(v) @ generator[..., :-1]
        )
        if not self.q.problem.discount:  # J's constant does nothing; the mean cost per unit time takes its place
            matrix[..., 0] = self.gram[:, 0] * self.q.domain.rate
        return matrix

    def solve(self, generator: Tensor, report: Report) -> Tensor:
        if self.q.basis.penalty() is not None and (self.q.domain.inputs.limited or self.q.domain.inputs.finite):
            return self._sweep(generator, report)
        start = self._project(self.q.domain.floor.double().expand(*self.q.domain.agents, len(self.x)))
        self.limited = False
        free = self._newton(generator, start, report)
        solved, self.limited = self.converged, True
        theta = self.theta(generator, free)
        # Under limits J is not quadratic, and the quadratic that fits it best misses the goal.
        if self.q.is_quadratic or torch.equal(
            self.least(theta)[1], self.q.respond(self.x, self.features, theta).least(False)[1]
        ):
            self.limited = False
            return free
        # A basis may be too poor for the value under limits. The clipped policy of the free one then stands.
        limited = self._newton(generator, torch.where(solved[..., None], free, start), report)
        weights = torch.where(self.converged[..., None] | ~solved[..., None], limited, free)
        self.converged = self.converged | solved
        return weights

    def _project(self, values: Tensor) -> Tensor:
        return torch.linalg.solve(self.gram, self.tests @ values[..., None])[..., 0]

    def _newton(
        self, generator: Tensor, weights: Tensor, report: Report, shift: Tensor | None = None, first: int = 0
    ) -> Tensor:
        """Implicit steps along the flow, which lengthen into Newton's method (policy iteration).

        A step of length 1/shift is taken only if the policy is stable at the discount γ + shift.
        """
        domain, discount = self.q.domain, self.q.problem.discount
        shift = torch.full_like(weights[..., :1], domain.rate) if shift is None else shift
        probe = self.tests @ domain.scaling(self.x, periodic=False).double().square().sum(-1)
        previous = torch.full_like(shift, math.inf)
        for iteration in range(first, _ITERATIONS):
            value = weights @ self.basis.T
            least, v = self.least(self.theta(generator, weights))
            slack = (least - discount * value) @ self.tests.T - weights @ self.penalty
            right = torch.stack([slack, probe.expand_as(slack)], -1)
            step, lyapunov = torch.linalg.solve_ex(self.jacobian(generator, v, shift[..., None]), right).result.unbind(
                -1
            )
            stable = (step.isfinite().all(-1) & self._is_positive(lyapunov))[..., None]
            if not discount:
                step[..., 0] = 0
            weights = torch.where(stable, weights + step, weights)
            moved = (step @ self.basis.T).square().mean(-1, keepdim=True).sqrt()
            size = value.square().mean(-1, keepdim=True).sqrt() + 1e-3 * domain.value_scale
            change = torch.where(stable, moved / size * (1 + shift / max(discount, 1e-3 * domain.rate)), math.inf)
            # Where rounding sets a floor, the change stops falling.
            done = (change < 1e-11) | ((change < 1e-5) & (change > previous / 2))
            self.converged = (torch.minimum(change, previous) < 1e-4)[..., 0]
            report(iteration / _ITERATIONS, float(slack.norm(dim=-1).mean() / domain.cost_scale), weights)
            if done.all():
                break
            previous = torch.where(stable, change, previous)
            shift = torch.where(stable, shift / 4, 3 * shift).clamp(min=1e-12 * domain.rate)
            if done.double().mean() > 0.5 and iteration + 1 < _ITERATIONS:  # the slower agents go on alone
                rest, converged = ~done[..., 0], self.converged.clone()
                weights[rest] = self._newton(
                    generator[rest], weights[rest], lambda *_: None, shift[rest], iteration + 1
                )
                converged[rest] = self.converged
                self.converged = converged
                break
        return weights

    def _is_positive(self, weights: Tensor) -> Tensor:
        """Whether the cost of a positive definite running cost is positive, as it is for a stable policy."""
        weights = weights.nan_to_num(0, 0, 0)
        if (exact := self.q.basis.is_positive(weights)) is not None:
            return exact
        value = weights @ self.basis.T
        if not self.q.problem.discount:
            return value.amax(-1) - value.mean(-1) > 0.5 * (value.mean(-1) - value.amin(-1))
        return value.amin(-1) >= -0.1 * value.amax(-1)

    def _sweep(self, generator: Tensor, report: Report) -> Tensor:
        """Explicit steps, with J kept within its bounds and smoother than the data can resolve."""
        domain, discount = self.q.domain, self.q.problem.discount
        horizon = min(3 / discount if discount else math.inf, 100 / domain.rate)
        # The best policy may move far faster than the logged one did, so steps are as short as time allows.
        step = max(domain.period if domain.signals.hold else 0, horizon / _MOST_SWEEPS)
        projection = torch.linalg.solve(self.gram + step * self.penalty, self.tests).T.contiguous()
        sweeps = math.ceil(horizon / step)
        weights = domain.floor.double().expand(*domain.agents, len(self.x)) @ projection
        for sweep in range(max(sweeps, 20)):
            value = weights @ self.basis.T
            slack = self.least(self.theta(generator, weights))[0] - discount * value
            value = value + step * slack
            if not discount and domain.problem.knows_cost:
                value = value - value.amin(-1, keepdim=True)
            weights = value.clamp(domain.lowest, domain.ceiling) @ projection
            if sweep % max(sweeps // 8, 1) == 0:
                report(sweep / sweeps, float(slack.square().mean().sqrt() / domain.cost_scale), weights)
        self.converged = weights.isfinite().all(-1)
        return weights


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix @ vector if vector.dim() == 1 else (matrix @ vector[..., None])[..., 0]
