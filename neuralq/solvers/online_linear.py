"""What a linear basis does with each block of samples: SDQ (20), SDQ(β) (30), or the other losses' moments."""

import torch

from neuralq.data.regression import ridge_solve
from neuralq.data.rows import Rows
from neuralq.losses.eligibility import Eligibility, affine_weights
from neuralq.losses.linear_residual import LinearResidual
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers import newton
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective

_FORGETTING = 4  # a sample at time t weighs t³, so what was linearised about early policies fades
_COLLOCATION = 2_048
_SCALAR_GAIN = 0.3
_SLOWNESS = 0.09  # of the filters' memory: the least time that counts as one move of the state


class Steepest:
    """θ moves against the gradient of the smoothed Bellman error, times a gain that falls as 1/t."""

    def __init__(self, q: LinearQ, beta: float | None, is_scalar: bool, rate: float | None) -> None:
        self.q, self.is_scalar, self.rate = q, is_scalar, rate or _SCALAR_GAIN
        self.residual = LinearResidual(q, convex=False, beta=beta)
        self.eligibility = Eligibility(q, beta) if beta and is_scalar else None
        # The bracket in (30) is not zero at the solution, and biases weights that move faster than the filters do.
        self.pace = max(q.domain.pace, _SLOWNESS / (beta * q.domain.period) if beta and is_scalar else 0)
        size = affine_weights(q).shape[-1]
        self.products = torch.zeros(*q.domain.agents, size, size, dtype=torch.float64, device=q.theta.device)
        self.error: float | None = None

    @torch.no_grad()
    def step(self, rows: Rows, seen: int) -> None:
        q, domain = self.q, self.q.domain
        matrix, weights = self.residual(rows).matrix.double(), affine_weights(q)[..., None].double()
        if not matrix.shape[-2]:
            return
        delta = matrix @ weights
        self.error = float((delta / domain.cost_scale).square().mean())
        self.products.lerp_(matrix.mT @ matrix / len(rows), min(1.0, _FORGETTING * len(rows) / seen))
        curvature = self.products[..., 1:, 1:]
        # How many times the state has moved on, for each parameter. Few times determine nothing.
        experience = seen / (self.pace * curvature.shape[-1])
        if not self.is_scalar:
            if experience < 2:
                return
            step = ridge_solve(curvature, self.products[..., 1:, :] @ weights, 1e-9)
        else:
            gradient = matrix[..., 1:].mT @ delta / len(rows)
            if self.eligibility:
                bracket, weight = self.eligibility(rows), q.weight(rows.states)
                bracket = bracket if weight is None else weight[..., None] * bracket
                gradient = self.eligibility.filter.beta**2 * bracket.mean(-2)[..., None]
            trace = curvature.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None] + 1e-200
            gain = self.rate * len(rows) / self.pace / (1 + experience / 100)
            step = min(gain, 0.5) * gradient / trace
        value_step, theta_step = step[..., 0].split([q.value_weights.shape[-1], q.theta.shape[-1]], -1)
        q.value_weights.sub_(value_step)
        q.theta.sub_(theta_step)

    def finish(self) -> None:
        pass


class Recursive:
    """Moments, and a fixed number of collocation states spread over all that has been seen."""

    def __init__(self, q: LinearQ, objective: Objective) -> None:
        self.q, self.objective = q, objective
        self.moments = Moments(q)
        self.square = Moments(q, square=True, beta=objective.beta) if objective.loss == "bell-lp" else None
        self.states = q.domain.scaling.centre[None][:0]
        self.error: float | None = None
        # Until the state has moved on for each weight, the program is nearly unbounded and slow to solve.
        self.stride, self.due = 1, round(max(4, q.domain.pace if self.square else 0) * q.theta.shape[-1])

    def step(self, rows: Rows, seen: int) -> None:
        for moments in filter(None, (self.moments, self.square)):
            moments.add(rows)
        self.states = torch.cat([self.states, rows.agent(0).states[rows.number % self.stride == 0]])
        if len(self.states) > _COLLOCATION:
            self.states, self.stride = self.states[::2], 2 * self.stride
        if seen >= self.due:
            self.due = seen * 5 // 4
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        if len(self.states) < self.q.value_part.stop:
            return
        with newton.in_double(self.q):
            newton.from_moments(self.moments, self.square, self.states, self.objective, Reporter())
