"""A python-control system as a plant."""

import re
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from neuralq.errors import InputError, import_extra
from neuralq.plants.plant import Plant, SampledPlant


def as_plant(system: Any) -> Plant:
    """A `Plant` as it is, or a python-control system that is measured at its outputs."""
    if isinstance(system, Plant):
        return system
    if not hasattr(system, "ninputs"):
        raise InputError(f"A {type(system).__name__} is no plant. Subclass nq.Plant, or give a python-control system.")
    control = import_extra("control", "control")
    try:
        system = control.ss(system) if isinstance(system, control.TransferFunction) else system
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"python-control cannot give this system states: {error}. Give a StateSpace.") from error
    if not system.ninputs or not system.noutputs:
        raise InputError("The system does not say what goes in and comes out. Make it with inputs= and outputs=.")
    return _Discrete(system) if system.isdtime(strict=True) else _Continuous(system)


class _Continuous(Plant):
    """Its whole state is the system's, and then the time."""

    def __init__(self, system: Any) -> None:
        self.system, self.n, self.is_linear = system, system.nstates or 0, hasattr(system, "A")
        x, u = np.linspace(0.3, 0.7, self.n), np.linspace(0.2, 0.6, system.ninputs)
        y = system.output(0, x, u) if self.n else None
        if y is None or not np.allclose(y, system.output(0, x, 2 * u), 1e-12, 0, equal_nan=True):
            raise InputError(
                "The system's input reaches its output at once (D is not 0), so no controller can read the output "
                "before it sets the input. Put the sensor's lag, or a delay of one step, in series with it."
            )
        self.partial = bool(np.linalg.matrix_rank(np.nan_to_num(system.linearize(x, u).C)) < self.n)
        # Outputs that are the states, and were given no names, go by the states' names.
        is_unnamed = np.array_equal(y, x) and system.output_labels == [f"y[{i}]" for i in range(self.n)]
        self.states = [_name(each) for each in (system.state_labels if is_unnamed else system.output_labels)]
        self.inputs = [_name(each) for each in system.input_labels]
        self.ports = dict(zip(self.states + self.inputs, system.output_labels + system.input_labels, strict=True))

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.cat([self._dynamics(x, u), torch.ones_like(x[:, :1])], 1)

    def measure(self, x: Tensor) -> Tensor:
        if self.system.outfcn is None:
            return x[..., : self.n]
        if self.is_linear:
            return x[..., : self.n] @ x.new_tensor(self.system.C).T
        rows, idle = x.flatten(0, -2).cpu().numpy(), np.zeros(len(self.inputs))
        outputs = x.new_tensor(np.array([self.system.output(row[-1], row[:-1], idle) for row in rows]))
        return outputs.reshape(*x.shape[:-1], -1)

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return self.starting_at(2 * torch.rand(count, self.n, generator=generator, dtype=torch.float64) - 1)

    def starting_at(self, start: Tensor) -> Tensor:
        if start.shape[-1] != self.n:
            raise InputError(f"The start has {start.shape[-1]} entries, but the system has {self.n} states.")
        return torch.cat([start, torch.zeros_like(start[:, :1])], 1)

    def whole_state(self, measured: Tensor) -> Tensor:
        def unrest(point: np.ndarray, y: np.ndarray) -> np.ndarray:
            x, u = np.split(point, [self.n])
            motion = self.system.dynamics(0, x, u) - isinstance(self, SampledPlant) * x
            return np.concatenate([motion, 1e3 * (self.system.output(0, x, u) - y)])

        origin = np.zeros(self.n + len(self.inputs))
        found = [scipy.optimize.least_squares(unrest, origin, args=(y,)).x for y in measured.cpu().numpy()]
        return self.starting_at(measured.new_tensor(np.array(found)[:, : self.n]))

    def _dynamics(self, x: Tensor, u: Tensor) -> Tensor:
        if self.is_linear:
            return x[:, :-1] @ x.new_tensor(self.system.A).T + u @ x.new_tensor(self.system.B).T
        each = zip(x.cpu().numpy(), u.cpu().numpy(), strict=True)
        return x.new_tensor(np.array([self.system.dynamics(row[-1], row[:-1], drive) for row, drive in each]))


class _Discrete(_Continuous, SampledPlant):
    def __init__(self, system: Any) -> None:
        super().__init__(system)
        self.period = float(system.dt)

    def steps_in(self, period: float) -> int:
        return 1 if self.system.dt is True else super().steps_in(period)  # True leaves the period open

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        return torch.cat([self._dynamics(x, u), x[:, -1:] + self.period], 1)


def _name(label: str) -> str:
    """x[0] becomes x0, so that a formula can use it."""
    return re.sub(r"[\[\]]", "", label)
