"""Newton's method under each loss for a linear basis, and Levenberg-Marquardt for a small network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.convex import ConvexProgram
from neuralq.solvers.fixed_point import FixedPoint
from neuralq.solvers.level import anchor, sample_states
from neuralq.solvers.levenberg import minimise_linear, minimise_network, require_small
from neuralq.solvers.minibatch import Minibatch
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Outcome, Solver, Task


@dataclass(frozen=True, kw_only=True)
class Newton(Solver):
    """Newton's method on moments of the data for a linear basis; Levenberg-Marquardt for a small network."""

    name = "newton"
    is_quick = True

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return super().default_loss(q, beta) if isinstance(q, LinearQ) else "bellman"

    def require(self, q: QFunction, objective: Objective) -> None:
        if not isinstance(q, LinearQ):
            if objective.loss != "bellman":
                raise InputError(
                    'For a network, Newton\'s method takes the loss "bellman". Or use solver = "minibatch".'
                )
            require_small(q)
        if objective.loss != "galerkin" and q.domain.agents:
            raise InputError('For many agents, Newton\'s method takes the loss "galerkin". Or use solver = "online".')
        if q.tied and objective.loss != "bellman":
            raise InputError('With tied = true, Newton\'s method takes the loss "bellman".')

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        if isinstance(q, LinearQ):
            return _solve(q, task, reporter)
        Minibatch().solve(q, replace(task, objective=Objective()), reporter)
        minimise_network(q, task.data, reporter)
        anchor(q, task.data)
        return Outcome()


class Finished(Minibatch):
    """Minibatches, and then Levenberg-Marquardt if the data are clean enough to gain by it."""

    def solve_together(self, qs: Sequence[QFunction], task: Task, reporters: Sequence[Reporter]) -> None:
        super().solve_together(qs, task, reporters)
        for q, reporter in zip(qs, reporters, strict=True):
            minimise_network(q, task.data, reporter, only_if_smooth=True)
            anchor(q, task.data)


@dataclass(frozen=True)
class Solution:
    """The Galerkin solution in physical units, with what it came from."""

    moments: Moments
    points: FixedPoint
    weights: Tensor
    theta: Tensor


@torch.no_grad()
def _solve(q: LinearQ, task: Task, reporter: Reporter) -> Outcome:
    """The other losses start from the Galerkin solution."""
    data, objective = task.data, task.objective
    if q.tied:
        minimise_linear(q, data, objective.beta, reporter)
        return Outcome()
    moments = Moments(q, instruments=task.instruments).add_all(data)
    solution = galerkin(moments, FixedPoint(q, sample_states(q, data, 16_384)), reporter)
    anchor(q, data)
    if objective.loss == "bellman":
        minimise_linear(q, data, objective.beta, reporter)
    elif objective.is_convex:
        if objective.loss == "bell-lp":
            moments = Moments(q, square=True, beta=objective.beta).add_all(data)
            moments.roughness = solution.moments.roughness
        convex(moments, solution, objective, reporter)
        anchor(q, data)
    return Outcome(solution.points.converged, None if q.domain.agents else solution.moments.left_out(solution.weights))


def galerkin(moments: Moments, points: FixedPoint, reporter: Reporter) -> Solution:
    q = moments.q
    moments.choose_roughness()
    generator = moments.generator()
    points.penalty *= moments.noisiness

    def report(done: float, slack: float, weights: Tensor) -> None:
        if reporter:
            q.assign(weights, points.theta(generator, weights))
            reporter("galerkin", done, q, {"loss/galerkin": slack**2 / 2})

    weights = points.solve(generator, report)
    theta = points.theta(generator, weights)
    q.assign(weights, theta)
    return Solution(moments, points, weights, theta)


def convex(moments: Moments, start: Solution, objective: Objective, reporter: Reporter) -> None:
    """The program is convex, so its start only saves time."""
    q = moments.q

    def assign(w: Tensor) -> None:
        q.assign(w[moments.size :], w[: moments.size])

    def report(done: float, slack: float, w: Tensor) -> None:
        assign(w)
        reporter(objective.loss, done, q, {"loss/constraint": slack**2 / 2})

    program = ConvexProgram(moments, start.points)
    assign(program.solve(torch.cat([start.theta, start.weights]).nan_to_num(0, 0, 0), objective.kappa, report))
