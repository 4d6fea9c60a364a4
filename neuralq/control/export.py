"""The whole controller for other tools: an ONNX file, or a python-control system."""

import json
import logging
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.control.feedback import Feedback
from neuralq.errors import InputError, import_extra
from neuralq.files import write_atomically
from neuralq.qfunctions.base import QFunction


class _Stateful(nn.Module):
    """The controller with its memory in one flat state. The first entry is 0 at a reset, and then 1."""

    def __init__(self, q: QFunction) -> None:
        super().__init__()
        if q.domain.agents:
            raise InputError("A batch of agents cannot be exported. Read each agent's gain from q.gain().")
        self.feedback = Feedback(q)
        width = q.domain.memory.width(len(q.domain.signals.states), len(q.domain.signals.inputs))
        self.size, signals = width and 1 + width, q.domain.signals
        named = {"measurement": signals.states, "setpoint": q.problem.track, "disturbance": signals.disturbances}
        self.readings = {name: list(each) for name, each in named.items() if each}

    def forward(self, given: list[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        """Of the `readings`, and then any state."""
        measurement, state = given[0], given[-1]
        y = torch.cat(given[: len(self.readings)], 1).to(self.feedback.q.domain.low.dtype)
        if not self.size:
            return self.feedback.act(y).to(measurement.dtype)
        u, kept = self.feedback(y, torch.where(state[:, :1] > 0, state[:, 1:].to(y.dtype), self.feedback.at_rest(y)))
        return u.to(measurement.dtype), torch.cat([torch.ones_like(u[:, :1]), kept], 1).to(state.dtype)


def export_onnx(q: QFunction, path: str | PathLike[str]) -> None:
    """Write the whole controller, as float32 `measurement[batch, n]` to `input[batch, m]`.

    With a memory it also takes `state` and returns `next_state`. Begin with a state of zeros. Where
    the problem has them, it takes `setpoint` and `disturbance` too.
    """
    import_extra("onnxscript", "onnx")
    module, signals = _Stateful(q).eval(), q.domain.signals
    examples = {name: torch.zeros(3, len(names)) for name, names in module.readings.items()}
    if module.size:
        examples["state"] = torch.zeros(3, module.size)
    batch, logger = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the operators of packages that are not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (list(examples.values()),),
                input_names=list(examples),
                output_names=["input", "next_state"][: 1 + bool(module.size)],
                dynamic_shapes=[[{0: batch}] * len(examples)],
                optimize=False,  # the optimizer takes constants near 0 or 1 for exactly that
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    facts = {"inputs": list(signals.inputs), "period": q.domain.period}
    facts |= {f"{name}s": names for name, names in module.readings.items()}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    write_atomically(Path(path), program.model_proto.SerializeToString())


def to_control(q: QFunction, name: str = "neuralq") -> Any:
    """The controller as a python-control system in discrete time, with the recording's signal names.

    A controller for a smooth input, with no memory, has no timebase: it joins a continuous plant as it is.
    After the measurements, its inputs are any set points, named like `T_setpoint`, and any disturbances.
    """
    control, module, signals = import_extra("control", "control"), _Stateful(q), q.domain.signals

    def respond(state: np.ndarray, measurement: np.ndarray) -> list[np.ndarray]:
        readings = torch.tensor(measurement, dtype=torch.float64)[None].split([*map(len, module.readings.values())], 1)
        out = module([*readings, torch.tensor(state, dtype=torch.float64)[None]])
        return [each[0].numpy() for each in (out if module.size else [out])]

    return control.nlsys(
        (lambda time, state, y, parameters: respond(state, y)[1]) if module.size else None,
        lambda time, state, y, parameters: respond(state, y)[0],
        inputs=[*signals.states, *(f"{name}_setpoint" for name in q.problem.track), *signals.disturbances],
        outputs=list(signals.inputs),
        states=module.size or None,
        dt=q.domain.period if signals.hold or module.size else None,
        name=name,
    )
