"""Newton's method for a linear basis, under each loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.losses.linear_residual import Instruments
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.convex import ConvexProgram
from neuralq.solvers.fixed_point import FixedPoint
from neuralq.solvers.level import anchor, sample_states
from neuralq.solvers.levenberg import minimise_linear
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter
from neuralq.solvers.settings import Objective


@dataclass(frozen=True)
class Solution:
    """The Galerkin solution in physical units, with what it came from, for resampling."""

    moments: Moments
    points: FixedPoint
    generator: Tensor
    weights: Tensor
    theta: Tensor
    magnification: float = 1.0  # by which the folds' differences understate the data's


@torch.no_grad()
def solve(
    q: LinearQ,
    data: Recording,
    objective: Objective,
    reporter: Reporter,
    instruments: Instruments | None = None,
) -> Solution | None:
    """Set the weights of `q`. Returns the Galerkin solution, from which the other losses start."""
    if objective.loss != "galerkin" and q.domain.agents:
        raise InputError('For many agents, Newton\'s method takes the loss "galerkin". Or use solver = "online".')
    if q.tied:
        if objective.loss != "bellman":
            raise InputError('With tied = true, Newton\'s method takes the loss "bellman".')
        minimise_linear(q, data, objective.beta, reporter)
        return None
    moments = Moments(q, instruments=instruments).add_all(data)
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
    return solution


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
    return Solution(moments, points, generator, weights, theta)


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
