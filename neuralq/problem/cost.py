"""A problem's cost as a module on named signals, with its goal and its dependence on the input."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.optimize
import torch
from torch import Tensor, nn

from neuralq.errors import InputError
from neuralq.problem.box_qp import quadratic
from neuralq.problem.formula import Formula, wrap
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem


class Cost(nn.Module):
    """c(x, u). It is zero where the cost is known only by samples, so that all of H is then learned."""

    is_angle: Tensor
    goal: Tensor
    slope: Tensor
    curvature: Tensor
    Q: Tensor
    R: Tensor

    def __init__(self, problem: Problem, states: Sequence[str], inputs: Sequence[str], *, separable: bool) -> None:
        super().__init__()
        problem.check_names(states, inputs)
        self.problem, self.states, self.inputs = problem, list(states), list(inputs)
        self.separable = separable  # the terms in the input do not depend on the state
        self.formula = Formula(problem.cost) if isinstance(problem.cost, str) else None
        self.weighting = Formula(problem.weight) if problem.weight else None
        n, m = len(states), len(inputs)
        self.register_buffer("is_angle", torch.tensor([name in problem.angles for name in states]))
        for name, shape in [("goal", (n + m,)), ("slope", (m,)), ("curvature", (m, m))]:
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        for name in "QR":
            self.register_buffer(name, torch.tensor(getattr(problem, name) or [], dtype=torch.float64))

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """`x` may carry a history after the measured signals."""
        return self._unwrapped(self.near_goal(x[..., : len(self.states)]), u)

    def near_goal(self, measured: Tensor) -> Tensor:
        """Take each angle within π of its goal."""
        if not self.problem.angles:
            return measured
        goal = self.goal[: len(self.states)]
        return torch.where(self.is_angle, goal + wrap(measured - goal), measured)

    def named(self, x: Tensor) -> tuple[list[str], Tensor]:
        """The signals that a formula in the state may use."""
        return self.states, self.near_goal(x[..., : len(self.states)])

    def weight(self, x: Tensor) -> Tensor:
        """The state weighting of the losses."""
        if self.weighting is None:
            return x.new_ones(x.shape[:-1])
        return self.weighting(self.states, self.near_goal(x[..., : len(self.states)]))

    def input_terms(self, x: Tensor, inputs: InputSet) -> tuple[Tensor, Tensor]:
        """b and C in c(x, u) = c(x, centre) + b'v + v'Cv/2, for the scaled input v."""
        if self.separable:
            return self.slope, self.curvature
        # Differences are exact on a quadratic.
        unit = torch.eye(len(self.inputs), dtype=x.dtype, device=x.device)
        probes = torch.cat([0 * unit[:1], unit, -unit, (unit[:, None] + unit).flatten(0, 1)])
        c = self(x[..., None, :], inputs.centre + inputs.scale * probes)
        middle, up, down, pairs = c.split([1, len(unit), len(unit), unit.numel()], -1)
        curvature = pairs.unflatten(-1, unit.shape) - up[..., None] - up[..., None, :] + middle[..., None]
        return (up - down) / 2, curvature

    def calibrate(self, x: Tensor, u: Tensor, inputs: InputSet) -> None:
        """Find the goal, and check the cost's form, on logged rows."""
        if not self.problem.knows_cost:
            self.separable = True
            self.goal[: x.shape[-1]] = torch.where(self.is_angle, x.sin().mean(0).atan2(x.cos().mean(0)), 0)
        else:
            self._require_finite(self._unwrapped(x, u), x, u)
            self.goal = self._find_goal(x, u, inputs)
            if not inputs.finite:
                thin = max(1, len(x) // 256)
                self._check_input_terms(x[::thin], inputs)
        weight = self.weight(x)
        if not (weight.isfinite().all() and weight.min() >= 0 and weight.max() > 0):
            raise InputError("The weight must be finite and not negative on the data, and positive somewhere.")

    def _unwrapped(self, x: Tensor, u: Tensor) -> Tensor:
        if self.problem.Q is not None:
            return ((x @ self.Q) * x).sum(-1) + ((u @ self.R) * u).sum(-1)
        shape = torch.broadcast_tensors(x[..., 0], u[..., 0])[0].shape
        x, u = x.expand(*shape, -1), u.expand(*shape, -1)
        if self.formula is not None:
            return self.formula(self.states + self.inputs, torch.cat([x, u], -1))
        if not callable(self.problem.cost):
            return x.new_zeros(shape)
        return self._called(x, u)

    def _called(self, *signals: Tensor) -> Tensor:
        assert callable(self.problem.cost)
        shape, c = signals[0].shape[:-1], self.problem.cost(*(each.reshape(-1, each.shape[-1]) for each in signals))
        if not isinstance(c, Tensor) or c.numel() != math.prod(shape):
            raise InputError(
                "The cost function must take tensors x[rows, n] and u[rows, m] and return a tensor of one "
                "number for each row. Sum over the last dimension only."
            )
        return c.reshape(shape)

    def _require_finite(self, c: Tensor, x: Tensor, u: Tensor) -> None:
        if not c.isfinite().all():
            row = torch.cat([x, u], -1)[~c.isfinite()][0].tolist()
            where = ", ".join(f"{name} = {v:.4g}" for name, v in zip(self.states + self.inputs, row, strict=True))
            raise InputError(f"The cost is not finite at {where}, which the data reach. Correct the cost.")

    def _find_goal(self, x: Tensor, u: Tensor, inputs: InputSet) -> Tensor:
        """The cheapest (x, u), by descent from the cheapest logged row."""
        n = x.shape[-1]
        rows = torch.cat([x, u], -1)
        logged = self._unwrapped(x, u)
        start, scale, size = rows[logged.argmin()], rows.std(0), logged.std().clamp(min=1e-300)
        scale = torch.where(scale > 0, scale, 1)

        def cost(offsets: Tensor) -> Tensor:
            points = start + scale * offsets
            return self._unwrapped(points[..., :n], points[..., n:]) / size

        # A cost that falls for ever is followed only far enough to show that it leaves the data.
        reach = torch.full_like(start, 1e3)
        lower = (torch.cat([-reach[:n] * math.inf, inputs.lower]) - start) / scale
        upper = (torch.cat([reach[:n] * math.inf, inputs.upper]) - start) / scale
        goal = start + scale * descend(cost, lower.clamp(-reach, reach), upper.clamp(-reach, reach))
        for i in self.is_angle.nonzero()[:, 0].tolist():
            turned = goal.clone()
            turned[i] = wrap(goal[i])
            if self._unwrapped(turned[:n], turned[n:]) <= self._unwrapped(goal[:n], goal[n:]) + 1e-9 * size:
                goal = turned
        return goal

    def _check_input_terms(self, x: Tensor, inputs: InputSet) -> None:
        self.separable = False
        slope, curvature = self.input_terms(x, inputs)
        v = 2 * torch.randn(slope.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0)).to(x.device)
        middle, moved = self(x, inputs.centre), self(x, inputs.centre + inputs.scale * v)
        rounding = 1e-12 * torch.maximum(middle.abs(), moved.abs()).max()
        mismatch = (moved - middle - quadratic(slope, curvature, v)).abs().max()
        if not mismatch <= 1e-6 * (moved - middle).abs().max() + 10 * rounding:
            raise InputError(
                "The cost must be linear plus quadratic in the input, such as (u - 3)**2 or x*u. "
                "Rewrite its terms in the input, or list the input's values in choices."
            )
        if not torch.linalg.eigvalsh(curvature).min() > rounding / 100:
            raise InputError(
                "The cost must be strictly convex in every input, in every state. Add a term such as "
                f"0.01*{self.inputs[0]}**2 for each input, or make R positive definite."
            )
        self.slope, self.curvature = slope.mean(0), curvature.mean(0)
        variation = (slope - self.slope).abs().max() + (curvature - self.curvature).abs().max()
        self.separable = bool(variation <= rounding)


def descend(function: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor) -> Tensor:
    """A local minimiser in a box, from the origin, of a batched function of variables of order one."""
    unit = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    probes = 1e-5 * torch.cat([0 * unit[:1], unit, -unit])

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = function(lower.new_tensor(point) + probes).detach().double().nan_to_num(1e30, 1e30, -1e30)
        up, down = values[1:].chunk(2)
        return float(values[0]), ((up - down) / 2e-5).cpu().numpy()

    bounds = scipy.optimize.Bounds(lower.cpu().numpy(), upper.cpu().numpy())
    options = {"ftol": 0, "gtol": 1e-9, "maxiter": 200}
    found = scipy.optimize.minimize(
        value_and_gradient, np.zeros(len(lower)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return lower.new_tensor(found.x)
