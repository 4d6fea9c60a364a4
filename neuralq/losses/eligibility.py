"""The gradient (29) of the smoothed Bellman error, from causal filters alone."""

import torch
from torch import Tensor, nn

from neuralq.data.rows import Rows
from neuralq.losses.filter import ResolventFilter
from neuralq.qfunctions.linear import LinearQ


class Eligibility(nn.Module):
    """The bracket in (30) at each sample, divided by γ² so that it holds for total cost too.

    With d = c - A + (β - γ)J, ζ = ∇d, and the superscript β for a filtered signal, it is

        J∇J - (J^β ζ + d (∇J)^β) + (d^β ζ + d ζ^β) / 2β.

    The filters hold the coefficients of J and d in the weights, not their values, so that what they
    remember does not go stale as the weights move.
    """

    def __init__(self, q: LinearQ, beta: float) -> None:
        super().__init__()
        self.q, self.filter = q, ResolventFilter(beta)

    @torch.no_grad()
    def forward(self, rows: Rows) -> Tensor:
        """`[..., T, P]`, for the parameters (value_weights, theta)."""
        q, beta = self.q, self.filter.beta
        value, advantage = q.linearise(rows.states, rows.inputs)
        d = (beta - q.problem.discount) * value - advantage
        d[..., 0] += q.domain.cost(rows.states, rows.inputs)
        filtered_value, filtered_d = self.filter(torch.cat([value, d], -1), rows.time, starts=rows.starts).chunk(2, -1)
        weights = affine_weights(q)[..., None].to(d)

        def product(signal: Tensor, other: Tensor) -> Tensor:
            """A signal times another's gradient."""
            return (signal @ weights) * other[..., 1:]

        return (
            product(value, value)
            - (product(filtered_value, d) + product(d, filtered_value))
            + (product(filtered_d, d) + product(d, filtered_d)) / (2 * beta)
        )


def affine_weights(q: LinearQ) -> Tensor:
    """(1, value_weights, theta), which the rows of `q.linearise` multiply."""
    return torch.cat([torch.ones_like(q.theta[..., :1]), q.value_weights, q.theta], -1).detach()
