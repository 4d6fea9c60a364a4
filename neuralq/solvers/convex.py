"""Newton's method on the convex programs (35) and (40), for a linear basis."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuralq.losses.programs import objective_rate
from neuralq.solvers.fixed_point import FixedPoint, Report
from neuralq.solvers.moments import Moments

_KAPPAS = [10.0**power for power in range(2, 11)]
# A high κ can give a first policy too timid to stabilise, and a low one lets J run up where the data are thin.
_FIRST_KAPPAS = (300.0, 30.0)
_UNPROJECTED = 0.02  # the weight of the part of δ that the basis cannot take up, and that would shrink J
_MULTIPLIER = 3.0  # times κ and the RMS slack, so that nearly every constraint stays active
_PROGRAMS = 60
_EXACT = 1e-3  # a slack so small shows that the basis holds J


class ConvexProgram:
    """-⟨G⟩/κ + (‖(G - min H)₊‖² + residual)/2 in w = (theta, value_weights), in units of the cost's scale.

    The residual is ‖δ‖² for square moments (35), and otherwise the squared projection of δ on the basis (40).
    With a `generator`, that projection is held at zero, so theta follows and w is the value weights alone.
    """

    def __init__(self, moments: Moments, points: FixedPoint, generator: Tensor | None = None) -> None:
        q = moments.q
        self.points, self.generator, self.size = points, generator, moments.size
        self.scale, self.weight = float(q.domain.cost_scale), points.weight / len(points.x)
        self.quadratic = _residual_form(moments, generator) / (moments.count * self.scale**2)
        level = self.weight @ points.basis
        if not q.problem.discount:
            level = level - self.weight.sum() * q.features(q.domain.anchor[None])[0, q.value_part]
        self.objective = level * objective_rate(q)
        if generator is None:
            self.objective = pad(self.objective, (self.size, 0))

    def at_penalty(self, w: Tensor, kappa: float | None, report: Report) -> Tensor:
        """The minimum at this κ, which is approached in stages. The start `w` only saves time.

        A small κ overrates J, and with noise a large one shrinks it to nothing. So with no κ given, the rise
        ends where the mean of J comes down to that of the start.
        """
        kappas = _KAPPAS if kappa is None else [*(each for each in _KAPPAS if each < kappa), kappa]
        level = self.objective @ w
        for number, each in enumerate(kappas):
            trial = self._minimise(w, self.quadratic, self.objective / each, 0.0, 1e-7 / each**2)
            report((number + 1) / len(kappas), self._size(self._slack(trial)[0]), trial)
            if kappa is None and number and self.objective @ trial < level <= self.objective @ w:
                return torch.lerp(w, trial, (level - self.objective @ w) / (self.objective @ (trial - w)))
            w = trial
        return w

    def with_multipliers(self, w: Tensor | None, report: Report) -> tuple[Tensor, bool]:
        """The solution with no bias from the penalty, and whether it converged. With no `w`, it begins at J = 0.

        The constraint's multipliers are the time that the policy spends at each state. They crowd at the goal, so
        elsewhere a basis that cannot hold J gives a lower bound with the wrong slope. But any weighting of ⟨G⟩ has
        the same exact solution, and the weighting γ - d/dt along the policy makes the multipliers even. So the
        program is solved again under that weighting, with those multipliers, until the policy stays.
        Where that ends can depend on the first policy, so of two the one that leaves less slack is kept.
        """
        if w is not None:
            return self._evened(w, report)
        found = []
        for kappa in _FIRST_KAPPAS:
            first = self._minimise(0 * self.objective, self.quadratic, self.objective / kappa, 0.0, 1e-7)
            w, converged = self._evened(first, report)
            found.append((self._size(self._slack(w)[0].nan_to_num(1e100)), w, converged))
            if found[-1][0] < _EXACT:
                break
        size, w, converged = min(found, key=lambda each: each[0])
        if not _EXACT < size < 1e50:
            return w, converged
        # The slack that must remain does least harm where J is high, since the policy soon leaves there.
        value = self.points.basis @ w
        favour = (1 + (value - value.min()) / self.points.q.domain.value_scale) ** -4
        self.weight = self.weight * favour / favour.mean()
        return self._evened(w, report)

    def _evened(self, w: Tensor, report: Report) -> tuple[Tensor, bool]:
        (slack, v), quadratic = self._slack(w), _UNPROJECTED * self.quadratic
        for number in range(_PROGRAMS):
            report(number / _PROGRAMS, size := self._size(slack), w)
            multiplier = _MULTIPLIER * size
            before, objective = slack, -multiplier * self.weight @ self._derivative(v)
            slack, v = self._slack(w := self._minimise(w, quadratic, objective, multiplier, 1e-2 * size**2))
            # Far from the solution too the steps can be short, but there the slack keeps falling.
            if not (self._size(slack - before) > 3e-2 * size + 1e-13 or self._size(slack) < 0.998 * size - 1e-13):
                return w, bool(slack.isfinite().all())
        return w, False

    def _size(self, slack: Tensor) -> float:
        return float((self.weight @ slack.square() / self.weight.sum()).sqrt())

    def _slack(self, w: Tensor) -> tuple[Tensor, Tensor]:
        generator = self.generator
        theta, weights = w.tensor_split([self.size]) if generator is None else (self.points.theta(generator, w), w)
        least, v = self.points.least(theta)
        return (least - self.points.q.problem.discount * (self.points.basis @ weights)) / self.scale, v

    def _derivative(self, v: Tensor) -> Tensor:
        """Of the slack in w, where the minimiser is v."""
        points = self.points
        of_theta, of_value = points.q.regressors(points.features, v), -points.q.problem.discount * points.basis
        if self.generator is None:
            return torch.cat([of_theta, of_value], -1) / self.scale
        return of_value.addmm_(of_theta, self.generator[:, :-1]) / self.scale

    def _minimise(self, w: Tensor, quadratic: Tensor, objective: Tensor, multiplier: float, enough: float) -> Tensor:
        """Of -objective·w + (‖(multiplier - slack)₊‖² + residual)/2, until a step would gain less than `enough`."""
        weight, hessian, damping = self.weight, quadratic[:-1, :-1], 1e-2
        for _ in range(60):
            slack, v = self._slack(w)
            derivative, violation = self._derivative(v), (slack - multiplier).clamp(max=0)
            smooth = hessian @ w + quadratic[:-1, -1] - objective
            gradient = smooth + derivative.T @ (weight * violation)
            # Constraints that hold get a little curvature too, or the step would run straight through them.
            curvature = weight * torch.where(violation < 0, 1, damping)
            matrix = hessian + derivative.T @ (derivative * curvature[:, None])
            matrix += torch.diag(1e-13 * matrix.diagonal() + 1e-18 * matrix.diagonal().max())
            step = -torch.linalg.solve_ex(matrix, gradient).result
            slope, length = float(gradient @ step), 1.0
            while length > 1e-6:
                # The change is summed term by term: at a large κ it is lost in the rounding of the total.
                hinge = (self._slack(w + length * step)[0] - multiplier).clamp(max=0).square() - violation.square()
                change = length * smooth @ step + length**2 * step @ hessian @ step / 2 + weight @ hinge / 2
                if change <= 1e-4 * length * slope:
                    break
                length /= 4
            else:
                break
            w, damping = w + length * step, max(damping / 10, 1e-10) if length == 1 else min(10 * damping, 1)
            if -slope < enough:
                break
        return w


def _residual_form(moments: Moments, generator: Tensor | None) -> Tensor:
    """The residual's term, summed over the data, as a quadratic form in (w, 1)."""
    products = moments.folds.sum(0)
    if generator is not None:
        whole = torch.cat([generator, torch.eye(generator.shape[1]).to(generator)])
        return whole.T @ products @ whole if moments.square else 0 * whole[moments.size :]
    gram, _ = moments.normal_equations(products)
    penalty = moments.penalty(gram)
    if not moments.square:
        # Any positive definite weighting of the projections will do; this one makes them orthonormal.
        values, vectors = torch.linalg.eigh((gram + gram.T) / 2 + penalty)
        whitened = (vectors / values.abs().sqrt()).T @ products
        products = whitened.T @ whitened
    products[: moments.size, : moments.size] += penalty
    return products
