"""The one loop in which anything is run under feedback: a plant, a surrogate, or a batch of either."""

from collections.abc import Callable

import torch
from torch import Tensor

Law = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (state, what it kept) to (input, what it keeps)


def roll_out(
    law: Law, advance: Callable[[Tensor, Tensor], Tensor], x: Tensor, kept: Tensor, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """States `[steps + 1, ...]`, inputs `[steps, ...]`, and what the law keeps at the end."""
    states, inputs = [x], []
    for _ in range(steps):
        u, kept = law(states[-1], kept)
        inputs.append(u)
        states.append(advance(states[-1], u))
    return torch.stack(states), torch.stack(inputs), kept
