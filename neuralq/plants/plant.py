"""What a simulated plant is."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from neuralq.data.recording import Signals
from neuralq.errors import InputError


class Plant:
    """dx/dt = f(x, u) (1). Subclass it, name the signals, and write `__call__` on batched float64 tensors.

    Attributes:
        states, inputs: the names of the signals.
        disturbances: those of the inputs, listed last, that are measured but are not ours to command.
        period: a time between rows that suits the plant.
        start: trajectories begin uniformly within ± this of zero. Override `initial` for anything else.
        limits: input name to (lowest, highest): where the actuator saturates.
        angles: the states that are angles. A config takes these, and the limits, unless it gives its own.
        noise: for a diffusion dx = f dt + noise · dW (section III), a standard deviation for each state.
    """

    states: Sequence[str]
    inputs: Sequence[str]
    disturbances: Sequence[str] = ()
    period: float = 0.05
    start: Sequence[float] | float = 1.0
    limits: Mapping[str, Sequence[float]] = {}
    angles: Sequence[str] = ()
    noise: Sequence[float] | float = 0.0
    partial = False  # whether `states` names only what is measured of the state
    ports: Mapping[str, str] = {}

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        raise NotImplementedError

    def named(self, hold: bool = True) -> Signals:
        """The signals of a recording of it."""
        m = len(self.inputs) - len(self.disturbances)
        if list(self.inputs[m:]) != list(self.disturbances):
            raise InputError(f"A plant's disturbances must be the last of its inputs, {', '.join(self.inputs)}.")
        return Signals(self.states, self.inputs[:m], hold, self.partial, self.disturbances, dict(self.ports))

    def measure(self, x: Tensor) -> Tensor:
        """The named signals of a whole state, which may hold entries of the plant's own."""
        return x[..., : len(self.states)]

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        draws = torch.rand(count, len(self.states), generator=generator, dtype=torch.float64)
        return (2 * draws - 1) * torch.as_tensor(self.start, dtype=torch.float64)

    def usual_inputs(self) -> tuple[Tensor, Tensor]:
        """The range of a random input that suits it: its limits, or else ±1."""
        low, high = torch.tensor([self.limits.get(name, (-1, 1)) for name in self.inputs], dtype=torch.float64).T
        return low.nan_to_num(neginf=-1), high.nan_to_num(posinf=1)

    def whole_state(self, measured: Tensor) -> Tensor:
        """The state that is measured thus at rest."""
        return measured

    def starting_at(self, start: Tensor) -> Tensor:
        """The whole state, from starts as a user gives them."""
        if start.shape[-1] != len(self.states):
            raise InputError(f"The start has {start.shape[-1]} entries, but the states are {', '.join(self.states)}.")
        return self.whole_state(start)


class SampledPlant(Plant):
    """A plant in discrete time: `step` gives the state one `period` later."""

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def steps_in(self, period: float) -> int:
        """For how many of its own steps an input is held."""
        steps = round(period / self.period)
        if not math.isclose(period, steps * self.period, rel_tol=0.01):
            raise InputError(
                f"This plant steps every {self.period:g}, so an input cannot be held for {period:g}. "
                "Use its own period, or a multiple of it."
            )
        return steps
