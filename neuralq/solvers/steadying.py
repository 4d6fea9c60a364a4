"""The curvature of H in a held input, at the goal.

S is a small part of H, so a flexible basis learns it coarsely, and too low where J bends sharply. With a cheap input
the policy then overcorrects at each step, and chatters between its limits. But S is also the change that an input
makes in H's own slope a row later, which the data show directly.
"""

import torch

from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares, thin, with_constant
from neuralq.problem.minimiser import BoxDependence
from neuralq.qfunctions.base import QFunction

_NEAREST = 0.01  # the share of the data, lowest in J, that counts as the goal
_FAR = 0.2  # and the share beyond which the goal's curvature no longer applies
_TRUSTED = 0.9  # a curvature that was learned stands if it is at least this share of the one shown


def unsteady(q: QFunction) -> None:
    """Before learning, which must be free to move S, and finds J's level afresh."""
    q.domain.overrating = torch.zeros_like(q.domain.overrating)
    q.domain.steadying = q.domain.steadying[:0]


@torch.no_grad()
def steady(q: QFunction, data: Recording) -> None:
    domain = q.domain
    if (
        not q.is_flexible
        or q.tied
        or not domain.learns_curvature
        or domain.inputs.finite
        or domain.agents
        or not q.is_finite()
    ):
        return
    steps = domain.excerpt(data)
    firsts, states = steps.firsts[thin(len(steps.firsts), 8192)], steps.rows.states.to(domain.low)
    count = max(round(_NEAREST * len(firsts)), 10 * (domain.size + domain.inputs.width))
    values, order = ((q.value_of(states[firsts]) + q.value_of(states[firsts + 1])) / 2).sort()
    firsts, near, far = (
        firsts[order[:count]],
        values[:count][-1],
        values[: max(2 * count, round(_FAR * len(firsts)))][-1],
    )
    x, v = states[firsts], domain.inputs.encode(steps.rows.inputs[firsts].to(domain.low))
    now, after = q.dependence(x), q.dependence(states[firsts + 1])
    assert isinstance(now, BoxDependence) and isinstance(after, BoxDependence)
    shown = least_squares(with_constant(domain.scaling(x), v), after.slope - now.slope, 1e-6)[-v.shape[1] :].diagonal()
    known = domain.cost.input_terms(x, domain.inputs)[1].diagonal(dim1=-2, dim2=-1).reshape(-1, len(shown)).amin(0)
    fading = torch.stack([-torch.ones_like(far), far]) / (far - near).clamp(min=1e-6 * domain.value_scale)
    domain.steadying = torch.cat([fading, _TRUSTED * (known + shown).nan_to_num(0)])
