"""The set of admissible inputs, and the coordinates in which a Q-function depends on the input."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from neuralq.problem.problem import Problem


class InputSet(nn.Module):
    """A box, or finitely many choices. v = (u - centre) / scale is the scaled input.

    Where every logged input is one of the choices, v indicates the choice instead (`indicators`), so
    that H may depend on the input in any way.
    """

    centre: Tensor
    scale: Tensor
    lower: Tensor
    upper: Tensor
    scaled_lower: Tensor
    scaled_upper: Tensor
    choices: Tensor

    def __init__(self, problem: Problem, names: Sequence[str], *, indicators: bool = False) -> None:
        super().__init__()
        self.limited, self.finite, self.indicators = bool(problem.limits), bool(problem.choices), indicators
        spans = {name: (min(values), max(values)) for name, values in {**problem.limits, **problem.choices}.items()}
        bounds = torch.tensor([spans.get(name, (-math.inf, math.inf)) for name in names], dtype=torch.float64)
        combinations = list(itertools.product(*(problem.choices.get(name, ()) for name in names)))
        self.register_buffer("choices", bounds.new_tensor(combinations).reshape(-1, len(names)))
        self.register_buffer("centre", bounds.new_zeros(len(names)))
        self.register_buffer("scale", bounds.new_ones(len(names)))
        for name, column in zip(["lower", "upper"], bounds.T, strict=True):
            self.register_buffer(name, column.clone())
            self.register_buffer(f"scaled_{name}", column.clone())
        self.width = len(combinations) - 1 if indicators else len(names)

    def calibrate(self, inputs: Tensor) -> None:
        """Centre and scale on logged inputs `[rows, m]`."""
        self.centre = inputs.mean(0).clamp(self.lower, self.upper)
        if self.finite:  # the cost may be undefined between the choices
            self.centre = self.choices[self._distances(self.centre).argmin()].clone()
        spread = (inputs - self.centre).square().mean(0).sqrt()
        self.scale = torch.where(spread > 1e-12 * self.centre.abs(), spread, self.centre.abs().clamp(min=1))
        self.scaled_lower = (self.lower - self.centre) / self.scale
        self.scaled_upper = (self.upper - self.centre) / self.scale

    def are_choices(self, inputs: Tensor) -> bool:
        return self.finite and bool(self._distances(inputs).amin(-1).max() < 1e-4)

    def encode(self, u: Tensor) -> Tensor:
        if self.indicators:
            others = torch.arange(1, self.width + 1, device=u.device)
            return (self._distances(u).argmin(-1, keepdim=True) == others).to(u.dtype)
        return (u - self.centre) / self.scale

    def decode(self, v: Tensor, limited: bool = True) -> Tensor:
        u = torch.addcmul(self.centre, v, self.scale)
        # Rounding in the scaling must not carry an input past its limit.
        return u.clamp(self.lower, self.upper) if limited and self.limited else u

    def _distances(self, u: Tensor) -> Tensor:
        return ((u[..., None, :] - self.choices) / (self.upper - self.lower)).abs().sum(-1)
