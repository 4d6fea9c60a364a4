"""The one Bellman residual. Along any trajectory, the optimal J and advantage A satisfy

    δ = dJ/dt - γJ + c - A - s = 0,

where the slack s of the convex form (33) is zero. This is (10) divided by γ, and (37) for total cost.
"""

from torch import Tensor

from neuralq.data.windows import Windows
from neuralq.qfunctions.base import QFunction, Terms


def window_terms(q: QFunction, windows: Windows, slack: bool = False, rows: int | None = None) -> Terms:
    """J, A and s at the first `rows` rows of the windows, each `[..., B, K]`."""
    x, u = (each[..., :rows, :].to(q.domain.low.dtype) for each in (windows.states, windows.inputs))
    if not q.domain.agents:
        return q.terms(x, u, slack)
    shape = x.shape[-3:-1]
    value, advantage, gap = q.terms(x.flatten(-3, -2), u.flatten(-3, -2), slack)
    return Terms(
        value.unflatten(-1, shape),
        advantage.unflatten(-1, shape),
        None if gap is None else gap.unflatten(-1, shape),
    )


def combine(windows: Windows, value: Tensor, rate: Tensor, costs: Tensor | float) -> Tensor:
    """The smoothed residual of each window, from J and from A + s at its rows."""
    return (windows.value_weights * value + costs - windows.rate_weights * rate).sum(-1)


def residual(q: QFunction, windows: Windows) -> Tensor:
    """The smoothed Bellman residual of each window, in the cost's units."""
    value, advantage, _ = window_terms(q, windows)
    return combine(windows, value, advantage, windows.costs)
