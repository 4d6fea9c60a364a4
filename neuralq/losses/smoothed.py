"""The resolvent of a network's residual along a stream, with the eligibility vector that carries its gradient."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from neuralq.data.rows import Rows
from neuralq.losses.filter import ResolventFilter
from neuralq.losses.residual import combine, window_terms
from neuralq.qfunctions.base import QFunction


class SmoothedResidual(nn.Module):
    """βδ^β, whose mean square is the smoothed Bellman error of (29).

    Earlier chunks live on only in the filter's output and in `eligibility`, that output's gradient in the weights.
    It is the paper's ζ^β for the whole residual. It also corrects the output as the weights move.
    """

    eligibility: Tensor
    weights: Tensor

    def __init__(self, q: QFunction, beta: float) -> None:
        super().__init__()
        self.q, self.filter = q, ResolventFilter(beta, hold=True)
        self.trained: list[Tensor] = [each for each in q.parameters() if each.requires_grad]
        self.register_buffer("weights", parameters_to_vector(self.trained).detach())
        self.register_buffer("eligibility", torch.zeros_like(self.weights))

    def forward(self, rows: Rows, shift: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """It, and J, for each step. `rows` begin with the last that the chunk before could not use.

        With `shift`, the gradient is that at a discount raised so much, with shift·J as it stands added to the
        cost. The residual itself, and so the solution, stay the same.
        """
        steps = self.q.domain.steps(rows)
        count = len(rows) - steps.panel
        windows = steps.windows(torch.arange(count, device=rows.time.device))
        value, advantage, _ = window_terms(self.q, windows)
        delta = combine(windows, value, advantage, windows.costs) - shift * (value[:, 0] - value[:, 0].detach())
        delta = delta * (steps.reach[:count] > 0)
        weights = parameters_to_vector(self.trained)
        self.filter.output = self.filter.output + self.eligibility @ (weights - self.weights)
        held = nn.functional.pad(delta, (0, 1))[:, None]  # a step counts once the next row has come
        output = self.filter(held, rows.time[: count + 1], starts=rows.starts[: count + 1])[1:, 0]
        gradients = torch.autograd.grad(output[-1], self.trained, retain_graph=True, materialize_grads=True)
        self.eligibility, self.weights = torch.cat([each.flatten() for each in gradients]), weights.detach()
        return self.filter.beta * output, value[:, 0]
