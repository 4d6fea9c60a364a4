"""The whole controller as an ONNX file."""

import json
import logging
import math
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.errors import import_extra
from neuralq.exports.step import BAD_READING, OUTSIDE_DATA, Step
from neuralq.files import write_atomically
from neuralq.qfunctions.base import QFunction

# ONNX Runtime has these in single precision only.
_SINGLE = {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Erf", "Gelu", "Mish"}
_SINGLE |= {"Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Softplus", "Softsign"}


class _Guarded(nn.Module):
    """The step in float32 outside. A bad reading changes no state, and holds the last input that is known."""

    def __init__(self, step: Step, applied: bool, flags: bool) -> None:
        super().__init__()
        self.step, self.applied = step, applied
        self.limits = [torch.from_numpy(each).float() for each in step.limits(False)]
        sizes = {name: len(each) for name, each in step.names.items() if name != "applied" or applied}
        self.takes = {name: size for name, size in (sizes | {"state": step.size}).items() if size}
        self.gives = ["input", *["next_state"] * bool(step.size), *["flags"] * flags]

    def forward(self, arguments: list[Tensor]) -> list[Tensor]:
        step = self.step
        named = {name: each.to(step.centre.dtype) for name, each in zip(self.takes, arguments, strict=True)}
        y = named["measurement"]
        signals = [
            named[name].where(_is_finite(named[name]), usual) if name in named else usual.expand(y.shape[0], -1)
            for name, usual in zip(step.names, step.middle, strict=True)
        ]
        state = named.get("state", y[:, :0])
        u, after, covered = step(*signals, torch.tensor([[True, True, self.applied]]), state)
        is_good = _is_finite(torch.cat([each.float() for each in (*arguments, u, *[after] * bool(step.size))], 1))
        held = step.last_input(state).where(state[:, :1] > 0, signals[3]) if step.size else signals[3]
        found = {
            "input": u.where(is_good, held).float().clamp(*self.limits),
            "next_state": after.where(is_good, state).float(),
            "flags": torch.where(is_good[:, 0], torch.where(covered, 0, OUTSIDE_DATA), BAD_READING).int(),
        }
        return [found[name] for name in self.gives]


def export_onnx(q: QFunction, path: str | PathLike[str], *, applied: bool = False, flags: bool = False) -> None:
    """Write the whole controller, as float32 `measurement[batch, n]` to `input[batch, m]`.

    With a memory it also takes `state` and returns `next_state`. Begin with a state of zeros. Where
    the problem has them, it takes `setpoint` and `disturbance` too.

    Args:
        applied: whether it also takes `applied[batch, m]`, the input that reached the plant last time.
        flags: whether it also returns `flags[batch]`: 1 for a bad reading, and 2 for a state outside the data.
    """
    import_extra("onnxscript", "onnx")
    module = _Guarded(Step(q, double=False), applied, flags).eval()
    batch, logger = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the operators of packages that are not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                ([torch.zeros(3, size) for size in module.takes.values()],),
                input_names=list(module.takes),
                output_names=module.gives,
                dynamic_shapes=[[{0: batch}] * len(module.takes)],
                optimize=False,  # the optimizer takes constants near 0 or 1 for exactly that
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in list(program.model.graph.all_nodes()):
        node.metadata_props.clear()  # stack traces, with this computer's paths
        if node.op_type in _SINGLE:
            _run_in_single(node)
    names = module.step.names
    facts = {"inputs": names["applied"], "period": q.domain.period}
    facts |= {f"{name}s": each for name, each in names.items() if each and name != "applied"}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    write_atomically(Path(path), program.model_proto.SerializeToString())


def _is_finite(rows: Tensor) -> Tensor:
    return (rows.abs() < math.inf).all(1, keepdim=True)


def _run_in_single(node: Any) -> None:
    from onnxscript import ir

    (given,), (result,) = node.inputs, node.outputs
    down = ir.node("Cast", [given], {"to": ir.DataType.FLOAT})
    inner = ir.node(node.op_type, down.outputs, dict(node.attributes))
    up = ir.node("CastLike", [inner.outputs[0], given])
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [down, inner, up], [result], up.outputs)
