"""A controller's linear part at a rest."""

import torch
from torch import Tensor

from neuralq.control.feedback import Feedback
from neuralq.surrogates.linear import LinearLaw, secants

_NUDGE = 2e-4  # of each signal's range
_SEEN = 0.05  # the most by which a nudge may move the scaled state


def law_at_rest(feedback: Feedback, reading: Tensor, kept: Tensor) -> LinearLaw:
    """From the whole reading to the input, with no limits. Each nudge is small beside what the Q-function sees."""
    domain, size = feedback.q.domain, len(reading)

    def seen(points: Tensor) -> Tensor:
        points = points.to(domain.low)
        return domain.scaling(feedback.state(points[:, :size], points[:, size:])).double()

    def step(y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        u, kept = feedback.forward(y.to(domain.low), kept.to(domain.low), limited=False)
        return u.double(), kept.double()

    readings, inputs = domain.ranges()
    straight = torch.zeros_like(domain.cost.is_angle)
    remembered = (domain.memory.at_rest(each * readings, each * inputs, straight) for each in (1, 0))
    most = _NUDGE * torch.cat([readings, (next(remembered) - next(remembered)).abs()]).double()
    most = torch.where(most > 0, most, 1e-6)
    nudges = (_SEEN / secants(seen, torch.cat([reading, kept]), most / 100).norm(dim=0)).minimum(most)
    return LinearLaw.near(step, reading, kept, nudges)
