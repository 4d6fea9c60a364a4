"""Excitation as an autonomous process: dξ/dt = g(ξ) (16), or a Markov process that jumps (section III)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralq.errors import InputError


class Excitation:
    """A process ξ `[trajectories, w]` and the input that it gives. Add two with `+`."""

    jumps = False

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def __call__(self, xi: Tensor) -> Tensor:
        """g(ξ)."""
        return torch.zeros_like(xi)

    def jump(self, xi: Tensor, period: float, generator: torch.Generator) -> Tensor:
        """What happens to ξ at the end of each period."""
        return xi

    def output(self, xi: Tensor) -> Tensor:
        raise NotImplementedError

    def __add__(self, other: "Excitation") -> "Excitation":
        return _Sum(self, other)


class Sinusoids(Excitation):
    """u = offset + amplitude · Σ sin(ωt + phase), from a bank of harmonic oscillators.

    `frequencies` are in radians per unit of time: a list, or a list for each input. The first
    trajectory has zero phases, and the others random ones.
    """

    def __init__(self, frequencies: Any, amplitude: Any = 1.0, offset: Any = 0.0) -> None:
        self.frequencies = _tensor(frequencies, 2)
        self.amplitude, self.offset = _tensor(amplitude, 1), _tensor(offset, 1)
        self._ones = torch.ones_like(self.frequencies[0])
        self._turning = torch.cat([self.frequencies.flatten(), -self.frequencies.flatten()])

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        phases = math.tau * torch.rand(count, self.frequencies.numel(), generator=generator, dtype=torch.float64)
        phases[0] = 0
        return torch.cat([phases.sin(), phases.cos()], -1)

    def __call__(self, xi: Tensor) -> Tensor:
        return xi.roll(xi.shape[-1] // 2, -1) * self._turning.to(xi)

    def output(self, xi: Tensor) -> Tensor:
        sines = xi[..., : xi.shape[-1] // 2].unflatten(-1, self.frequencies.shape)
        # A product with ones, because summing a short last dimension is slow.
        return torch.addcmul(self.offset.to(xi), self.amplitude.to(xi), sines @ self._ones.to(xi))


class Pulses(Sinusoids):
    """A smooth pulse of this `amplitude` and `width` (at half height) once in each `interval`."""

    def __init__(self, interval: float, width: float, amplitude: Any = 1.0) -> None:
        if not 0 < width < interval:
            raise InputError(f"Pulses of width {width} every {interval} overlap or vanish. Give 0 < width < interval.")
        super().__init__([math.tau / interval], amplitude)
        self._sharpness = math.log(2) / (1 - math.cos(math.pi * width / interval))

    def output(self, xi: Tensor) -> Tensor:
        return self.amplitude.to(xi) * torch.exp(-self._sharpness * (1 + xi[..., 1:]))


class RandomSteps(Excitation):
    """A Markov input: uniform from `low` to `high`, or among `choices`, and redrawn after a mean time `dwell`.

    Each argument but `dwell` has an entry for each input. By default it is redrawn at every row.
    """

    jumps = True

    def __init__(
        self,
        low: Any = -1.0,
        high: Any = 1.0,
        *,
        dwell: float = 0.0,
        choices: Sequence[Sequence[float]] | None = None,
    ) -> None:
        self.low, self.high = torch.broadcast_tensors(_tensor(low, 1), _tensor(high, 1))
        self.dwell, self.choices = dwell, [_tensor(each, 1) for each in choices or []]

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        if self.choices:
            return torch.stack(
                [each[torch.randint(len(each), (count,), generator=generator)] for each in self.choices], -1
            )
        return self.low.lerp(self.high, torch.rand(count, len(self.low), generator=generator, dtype=torch.float64))

    def jump(self, xi: Tensor, period: float, generator: torch.Generator) -> Tensor:
        stays = torch.rand(xi.shape, generator=generator) * self.dwell > period
        return torch.where(stays.to(xi.device), xi, self.initial(len(xi), generator).to(xi))

    def output(self, xi: Tensor) -> Tensor:
        return xi


class _Sum(Excitation):
    def __init__(self, *parts: Excitation) -> None:
        self.parts, self.jumps = parts, any(part.jumps for part in parts)
        self.widths = [part.initial(1, torch.Generator()).shape[-1] for part in parts]

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.cat([part.initial(count, generator) for part in self.parts], -1)

    def __call__(self, xi: Tensor) -> Tensor:
        return torch.cat([part(own) for part, own in self._split(xi)], -1)

    def jump(self, xi: Tensor, period: float, generator: torch.Generator) -> Tensor:
        return torch.cat([part.jump(own, period, generator) for part, own in self._split(xi)], -1)

    def output(self, xi: Tensor) -> Tensor:
        first, second = (part.output(own) for part, own in self._split(xi))
        return first + second

    def _split(self, xi: Tensor) -> list[tuple[Excitation, Tensor]]:
        return list(zip(self.parts, xi.split(self.widths, -1), strict=True))


def _tensor(values: Any, dimensions: int) -> Tensor:
    try:
        return torch.tensor(np.array(np.asarray(values), dtype=float, ndmin=dimensions))
    except ValueError:
        raise InputError(f"{values} must be numbers, as many for one input as for another.") from None
