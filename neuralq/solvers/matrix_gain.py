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
        self.taken = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.taken += 1
        (group,) = self.param_groups
        rate = group["lr"] * (1 - _MEMORY**self.taken) ** 0.5 / (1 - _MOMENTUM**self.taken)
        for weight in (each for each in group["params"] if each.grad is not None):
            state, gradient = self.state[weight], weight.grad
            if not state:
                state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            mean, turns = (
                state["mean"].lerp_(gradient, 1 - _MOMENTUM),
                weight.dim() == 2 and max(weight.shape) <= _WIDEST,
            )
            if turns:
                left, right = self._axes(state, gradient)
                gradient, mean = left.T @ gradient @ right, left.T @ mean @ right
            square = state["square"].lerp_(gradient.square(), 1 - _MEMORY)
            step = mean / (square.sqrt() + (_DAMPING * square.mean().sqrt() + 1e-12))
            weight.sub_(left @ step @ right.T if turns else step, alpha=rate)

    def _axes(self, state: dict[str, Any], gradient: Tensor) -> list[Tensor]:
        products = [gradient @ gradient.T, gradient.T @ gradient]
        sums = state["sums"] = [
            new + _MEMORY * old for new, old in zip(products, state.get("sums", (0, 0)), strict=True)
        ]
        if "axes" not in state or self.taken % _RENEWAL == 1:
            state["axes"] = [torch.linalg.eigh(each.double().nan_to_num(0, 0, 0))[1].to(each) for each in sums]
        return state["axes"]
