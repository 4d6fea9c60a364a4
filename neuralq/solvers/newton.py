"""Newton's method under each loss for a linear basis, and Levenberg-Marquardt for a small network."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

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
            with in_double(q):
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


@contextmanager
def in_double(q: QFunction) -> Iterator[None]:
    """Normal equations need the precision, even for a Q-function that is kept in less."""
    dtype = q.domain.low.dtype
    with ExitStack() as stack:
        if dtype != torch.float64:
            stack.callback(q.double().to, dtype)
        yield


@torch.no_grad()
def _solve(q: LinearQ, task: Task, reporter: Reporter) -> Outcome:
    """The squared residual has wrong roots, so its descent starts from the Galerkin solution."""
    data, objective = task.data, task.objective
    if q.tied:
        minimise_linear(q, data, objective.beta, reporter)
        return Outcome()
    moments = Moments(q, instruments=task.instruments).add_all(data)
    square = Moments(q, square=True, beta=objective.beta).add_all(data) if objective.loss == "bell-lp" else None
    converged = from_moments(moments, square, sample_states(q, data, 16_384), objective, reporter)
    weights = q.units[0] * q.value_weights
    anchor(q, data)
    if objective.loss == "bellman":
        minimise_linear(q, data, objective.beta, reporter)
    return Outcome(converged, None if q.domain.agents else moments.left_out(weights))


def from_moments(
    moments: Moments, square: Moments | None, states: Tensor, objective: Objective, reporter: Reporter
) -> Tensor:
    """Set the weights to a convex program's solution, or else Galerkin's, and say whether they converged.

    `square` is for (35), and `states` are those among which the collocation states are chosen.
    """
    q, points = moments.q, FixedPoint(moments.q, states)
    moments.choose_roughness()
    generator = moments.generator()
    points.penalty *= moments.noisiness

    def assign(w: Tensor) -> None:
        """The value weights, after theta where that is free."""
        theta, weights = w.tensor_split([-q.value_part.stop], -1)
        q.assign(weights, theta if theta.numel() else points.theta(generator, weights))

    def report(done: float, slack: float, w: Tensor, name: str = objective.loss) -> None:
        if reporter:
            assign(w)
            reporter(name, done, q, {"loss/galerkin" if name == "galerkin" else "loss/constraint": slack**2 / 2})

    def galerkin() -> Tensor:
        return points.solve(generator, partial(report, name="galerkin"))

    if not objective.is_convex:
        assign(galerkin())
        return points.converged
    used, is_spline = square or moments, q.basis.penalty() is not None
    used.roughness = moments.roughness
    if is_spline:  # it can hold J, kinks and all, and so gains nothing by multipliers
        weights = galerkin()
    else:
        # Nothing in (40) holds back the parts of J whose rate the basis cannot see, so it needs a sound start.
        start, points.limited = None if square else galerkin(), not q.is_quadratic
        weights, converged = ConvexProgram(used, points, generator).with_multipliers(start, report)
    if is_spline or objective.kappa is not None:
        start = torch.cat([points.theta(generator, weights), weights]).nan_to_num(0, 0, 0)
        weights, converged = ConvexProgram(used, points).at_penalty(start, objective.kappa, report), True
    assign(weights)
    return torch.tensor(converged)
