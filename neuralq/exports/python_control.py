"""The controller as a python-control system."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralq.control.linearising import law_at_rest
from neuralq.errors import InputError, import_extra
from neuralq.exports.step import Step
from neuralq.qfunctions.base import QFunction


def to_control(q: QFunction, name: str = "neuralq", *, linear: bool = False, at: Any = None) -> Any:
    """The controller as a python-control system, with the recording's signal names.

    A linear controller with no limits is a `StateSpace`. Its matrices act on departures from rest, and
    `control.input_output_response` runs it in your own units. Any other is a nonlinear system.

    After the measurements, its inputs are any set points, named like `T_setpoint`, and any disturbances. It is in
    discrete time, except for a smooth input with no memory: that joins a continuous plant as it is.

    Args:
        linear: give the `StateSpace` of any controller's linear part, with no limits.
        at: the measurements at which that is taken. By default the goal, or with set points the middle of the log.
    """
    control, step = import_extra("control", "control"), Step(q)
    signals, problem = q.domain.signals, q.problem
    if linear and problem.choices:
        raise InputError("A controller that picks among choices has no linear part. Leave linear out.")
    inputs = [*signals.states, *(f"{name}_setpoint" for name in problem.track), *signals.disturbances]
    inputs, outputs = (
        [signals.ports.get(each, each).replace(".", "_") for each in names] for names in (inputs, signals.inputs)
    )
    if twice := [each for each in inputs if inputs.count(each) > 1]:
        raise InputError(f"Two of the system's inputs would be called {twice[0]}. Give that column another name.")
    labels = {
        "inputs": inputs,
        "outputs": outputs,
        "dt": q.domain.period if signals.hold or step.size else None,
        "name": name,
    }
    if linear or (q.is_linear and not (problem.limits or problem.rates or problem.angles)):
        return _state_space(control, step, at, labels)
    given, sizes = torch.tensor([[True, True, False]]), [len(each) for each in step.middle[:3]]

    def respond(state: np.ndarray, reading: np.ndarray) -> list[np.ndarray]:
        readings, kept = (torch.tensor(each, dtype=torch.float64)[None] for each in (reading, state))
        return [each[0].numpy() for each in step(*readings.split(sizes, 1), step.middle[3][None], given, kept)]

    return control.nlsys(
        (lambda time, state, y, parameters: respond(state, y)[1]) if step.size else None,
        lambda time, state, y, parameters: respond(state, y)[0],
        states=step.size or None,
        **labels,
    )


def _state_space(control: Any, step: Step, at: Any, labels: dict[str, Any]) -> Any:
    domain, n = step.domain, len(step.middle[0])
    y = domain.cost.goal[:n] if at is None else torch.as_tensor(at, dtype=torch.float64).flatten()
    if len(y) != n:
        raise InputError(f"at has {len(y)} entries. Give one for each of {', '.join(domain.signals.states)}.")
    reading = torch.cat([y, y[step.tracked], domain.usual_disturbance])
    kept = step.feedback.at_rest(reading)
    law = law_at_rest(step.feedback, reading, kept)
    u, after = (each[0] for each in step.feedback(reading[None], kept[None], limited=False))
    used = _felt(law.A, law.C) & _felt(law.A.T, torch.cat([law.B.T, (after - kept)[None]]))
    A, B, C, D = (each.numpy() for each in (law.A[used][:, used], law.B[used], law.C[:, used], law.D))
    system = control.ss(A, B, C, D, **labels)
    rest, held, drift = reading.numpy(), u.numpy(), (after - kept)[used].numpy()
    system.updfcn = lambda time, state, y, parameters: drift + A @ state + B @ (y - rest)
    system.outfcn = lambda time, state, y, parameters: held + C @ state + D @ (y - rest)
    return system


def _felt(A: Tensor, C: Tensor) -> Tensor:
    """The states from which some path leads to an output."""
    felt = C.any(0)
    for _ in range(len(A)):
        felt = felt | A[felt].any(0)
    return felt
