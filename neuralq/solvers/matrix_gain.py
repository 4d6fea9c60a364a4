"""A matrix gain that a network can afford: Adam, along the principal axes of each weight matrix's gradients.

The axes are those of the gradients' rows and of their columns, so the gain is a Kronecker product. This is the
SOAP of Vyas and others (2024).
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.99
_RENEWAL = 10  # steps for which the axes stand
_WIDEST = 256  # finding the axes of a wider matrix would take longer than the steps do
_DAMPING = 1e-3  # of the typical gradient, so that axes with nothing but rounding on them stay still


class MatrixGain(torch.optim.Optimizer):
    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = [each for each in group["params"] if each.grad is not None]
        states, gradients = [self.state[each] or self._begin(each) for each in weights], [each.grad for each in weights]
        means, squares, counts = ([state[name] for state in states] for name in ("mean", "square", "step"))
        torch._foreach_add_(counts, 1)
        torch._foreach_lerp_(means, gradients, 1 - _MOMENTUM)
        taken, turned = int(counts[0]), [(i, state) for i, state in enumerate(states) if "rows" in state]
        for i, state in turned:
            state["rows"].addmm_(gradients[i], gradients[i].T, beta=_MEMORY)
            state["columns"].addmm_(gradients[i].T, gradients[i], beta=_MEMORY)
            if "left" not in state or taken % _RENEWAL == 1:
                state["left"], state["right"] = _axes(state["rows"]), _axes(state["columns"])
            gradients[i], means[i] = (state["left"].T @ each @ state["right"] for each in (gradients[i], means[i]))
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - _MEMORY)
        sizes = torch._foreach_sqrt(squares)
        typical = torch._foreach_mul(torch._foreach_norm(sizes), [_DAMPING / each.numel() ** 0.5 for each in sizes])
        torch._foreach_add_(sizes, torch._foreach_add(typical, 1e-12))
        steps = list(torch._foreach_div(means, sizes))
        for i, state in turned:
            steps[i] = state["left"] @ steps[i] @ state["right"].T
        torch._foreach_sub_(weights, steps, alpha=group["lr"] * (1 - _MEMORY**taken) ** 0.5 / (1 - _MOMENTUM**taken))

    def _begin(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        state |= {"step": torch.zeros(()), "mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
        if weight.dim() == 2 and max(weight.shape) <= _WIDEST:
            state["rows"], state["columns"] = (weight.new_zeros(size, size) for size in weight.shape)
        return state


def _axes(products: Tensor) -> Tensor:
    return torch.linalg.eigh(products.double().nan_to_num(0, 0, 0))[1].to(products).contiguous()
