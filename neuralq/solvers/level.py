"""The level of J. It leaves the policy alone, and descent is slow to find it."""

import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.data.regression import centre_and_scale, thin
from neuralq.losses.residual import residual
from neuralq.problem.cost import descend
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.sampler import window_length
from neuralq.solvers.solver import Objective


def sample_states(q: QFunction, data: Recording, count: int = 4096) -> Tensor:
    x = q.domain.excerpt(data).rows.states.flatten(0, -2)
    return x[thin(len(x), count)].to(q.domain.low.dtype)


@torch.no_grad()
def anchor(q: QFunction, data: Recording) -> None:
    """Under total cost, make J zero at the goal. Entries of the goal that the cost leaves free minimise J.

    With a discount, lift a flexible J that has sunk below its floor, as the minimum of a noisy H makes it do.
    """
    domain = q.domain
    if domain.problem.discount:
        if q.is_flexible:
            _lift(q, data)
        return
    if domain.problem.knows_cost and not domain.agents:
        x = sample_states(q, data)
        start, scale, u = (
            x[q.value_of(x).argmin()],
            centre_and_scale(x)[1],
            domain.cost.goal[len(domain.low) :],
        )
        nudged = domain.anchor + torch.diag(scale) / 10
        costed = domain.cost(nudged, u) - domain.cost(domain.anchor, u) > 1e-12 * domain.cost_scale
        start, reach = torch.where(costed, domain.anchor, start), 3.0 * ~costed
        least = descend(lambda moved: q.value_of(start + scale * moved) / domain.value_scale, -reach.to(x), reach.to(x))
        domain.anchor = start + scale * least
    if domain.problem.knows_cost:
        q.shift_value(-q.value_of(domain.anchor[None])[..., 0])


def _lift(q: QFunction, data: Recording) -> None:
    """J sinks at the goal, and elsewhere by that much, discounted over the time to get there.

    So a lift overrates it more and more, up to the cost of never arriving: the log's own, or that of an ending.
    """
    domain, steps = q.domain, q.domain.excerpt(data)
    lift = (domain.floor - q.value_of(sample_states(q, data, 1024)).amin(-1)).clamp(min=0)
    logged = (steps.rates[..., steps.firsts].mean() / domain.problem.discount).to(lift)
    never = (domain.ceiling if steps.rows.has_endings else logged).maximum(domain.floor + domain.value_scale)
    q.shift_value(lift)
    domain.overrating = domain.overrating.maximum((lift / (never - domain.floor + lift)).mean())


def settle(q: QFunction, data: Recording, objective: Objective) -> None:
    """Finish a descent by setting J's constant."""
    if objective.loss == "galerkin":
        _centre_residual(q, data)
    anchor(q, data)


@torch.no_grad()
def _centre_residual(q: QFunction, data: Recording) -> None:
    """With a discount, shift J so that the residual's mean is zero, as (39) asks of the constant feature."""
    steps = q.domain.excerpt(data)
    if q.problem.discount and not steps.rows.has_endings:
        length = window_length(q)
        windows = steps.windows(steps.firsts[thin(len(steps.firsts), 65_536 // length)], length)
        q.shift_value(-residual(q, windows).mean(-1) / windows.value_weights.sum(-1).mean())
