"""Newton's method on the convex programs (35) and (40), for a linear basis."""

import torch
from torch import Tensor

from neuralq.losses.objectives import objective_rate
from neuralq.solvers.fixed_point import FixedPoint, Report
from neuralq.solvers.moments import Moments

_KAPPAS = [10.0**power for power in range(2, 11)]


class ConvexProgram:
    """-⟨G⟩/κ + (‖(G - min H)₊‖² + residual)/2 in w = (theta, value_weights), in units of the cost's scale.

    The residual is ‖δ‖² for square moments (35), and otherwise the squared projection of δ on the basis (40).
    """

    def __init__(self, moments: Moments, points: FixedPoint) -> None:
        q = moments.q
        self.points, self.size, self.scale = points, moments.size, float(q.domain.cost_scale)
        products = moments.folds.sum(0)
        gram, _ = moments.normal_equations(products)
        penalty = moments.penalty(gram)
        if not moments.square:
            # Any positive definite weighting of the projections will do; this one makes them orthonormal.
            values, vectors = torch.linalg.eigh((gram + gram.T) / 2 + penalty)
            whitened = (vectors / values.abs().sqrt()).T @ products
            products = whitened.T @ whitened
        products[: self.size, : self.size] += penalty
        self.quadratic = products / (moments.count * self.scale**2)
        level = points.weight @ points.basis / len(points.x)
        if not q.problem.discount:
            level = level - q.features(q.domain.anchor[None])[0, q.value_part]
        self.objective = torch.cat([level.new_zeros(self.size), level * objective_rate(q)])

    def solve(self, w: Tensor, kappa: float | None, report: Report) -> Tensor:
        """From the Galerkin solution `w`. With no κ given, raise it until its bias is gone.

        A small κ overrates J, and with noise a large one shrinks it to nothing. So the rise ends where
        the mean of J comes down to that of the Galerkin solution.
        """
        kappas = _KAPPAS if kappa is None else [*(each for each in _KAPPAS if each < kappa), kappa]
        level = self.objective @ w
        for number, each in enumerate(kappas):
            trial = self._minimise(w, each)
            report((number + 1) / len(kappas), float(self._slack(trial)[0].square().mean().sqrt()), trial)
            if kappa is None and number and self.objective @ trial < level <= self.objective @ w:
                return torch.lerp(w, trial, (level - self.objective @ w) / (self.objective @ (trial - w)))
            w = trial
        return w

    def _slack(self, w: Tensor) -> tuple[Tensor, Tensor]:
        least, v = self.points.least(w[: self.size])
        return (least - self.points.q.problem.discount * (self.points.basis @ w[self.size :])) / self.scale, v

    def _minimise(self, w: Tensor, kappa: float) -> Tensor:
        points, weight = self.points, self.points.weight / len(self.points.x)
        hessian, damping = self.quadratic[:-1, :-1], 1e-2
        for _ in range(60):
            slack, v = self._slack(w)
            rows = [points.q.regressors(points.features, v), -points.q.problem.discount * points.basis]
            derivative = torch.cat(rows, -1) / self.scale
            violation = slack.clamp(max=0)
            smooth = hessian @ w + self.quadratic[:-1, -1] - self.objective / kappa
            gradient = smooth + derivative.T @ (weight * violation)
            # Constraints that hold get a little curvature too, or the step would run straight through them.
            matrix = hessian + derivative.T @ (derivative * (weight * torch.where(slack < 0, 1, damping))[:, None])
            matrix += torch.diag(1e-13 * matrix.diagonal() + 1e-18 * matrix.diagonal().max())
            step = -torch.linalg.solve(matrix, gradient)
            slope, length = float(gradient @ step), 1.0
            if -slope < 1e-7 / kappa**2:
                break
            while length > 1e-6:
                # The change is summed term by term: at a large κ it is lost in the rounding of the total.
                hinge = self._slack(w + length * step)[0].clamp(max=0).square() - violation.square()
                change = length * smooth @ step + length**2 * step @ hessian @ step / 2 + weight @ hinge / 2
                if change <= 1e-4 * length * slope:
                    break
                length /= 4
            else:
                break
            w, damping = w + length * step, max(damping / 10, 1e-10) if length == 1 else min(10 * damping, 1)
        return w
