"""A python-control system as a plant."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralq.errors import InputError, import_extra
from neuralq.plants.plant import Plant, SampledPlant


def as_plant(system: Any) -> Plant:
    """A `Plant` as it is, or a python-control system's states and inputs under their own labels."""
    if isinstance(system, Plant):
        return system
    if not hasattr(system, "ninputs"):
        raise InputError(f"A {type(system).__name__} is no plant. Subclass nq.Plant, or give a python-control system.")
    control = import_extra("control", "control")
    system = control.ss(system) if isinstance(system, control.TransferFunction) else system
    return _Discrete(system) if system.isdtime(strict=True) else _Continuous(system)


class _Continuous(Plant):
    def __init__(self, system: Any) -> None:
        # x[0] becomes x0, so that a formula can use it.
        self.states, self.inputs = (
            [label.replace("[", "").replace("]", "") for label in labels]
            for labels in (system.state_labels, system.input_labels)
        )
        self.system = system

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        if hasattr(self.system, "A"):
            return x @ x.new_tensor(self.system.A).T + u @ x.new_tensor(self.system.B).T
        each = zip(x.cpu().numpy(), u.cpu().numpy(), strict=True)
        return x.new_tensor(np.array([self.system.dynamics(0, state, drive) for state, drive in each]))


class _Discrete(_Continuous, SampledPlant):
    def __init__(self, system: Any) -> None:
        super().__init__(system)
        self.period = float(system.dt)

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        return self(x, u)
