"""A learned policy as a feedback controller."""

import copy
import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction


class Feedback(nn.Module):
    """The controller as a pure function: (reading, what its memory kept) to (input, what it keeps).

    A reading is the measurement, followed by any set points and disturbances.
    It holds a frozen copy of the Q-function, on the CPU.
    """

    def __init__(self, q: QFunction) -> None:
        super().__init__()
        self.q = copy.deepcopy(q).to("cpu").eval().requires_grad_(False)

    def forward(self, y: Tensor, kept: Tensor, limited: bool = True) -> tuple[Tensor, Tensor]:
        x, domain = self.state(y, kept), self.q.domain
        u = self.act(x, limited)
        return u, domain.memory.keep(x, u, kept, domain.cost.is_angle)

    def act(self, x: Tensor, limited: bool = True) -> Tensor:
        if self.q.domain.agents:
            return self.q.action(x[..., None, :], limited)[..., 0, :]
        return self.q.domain.input_for(x, self.q.action(x, limited), limited)

    def state(self, y: Tensor, kept: Tensor) -> Tensor:
        return self.q.domain.memory.state(y, kept, self.q.domain.cost.is_angle)

    def at_rest(self, y: Tensor, u: Tensor | None = None) -> Tensor:
        """What is kept of a plant that has stood still at `y`, by default under the input that holds it."""
        domain = self.q.domain
        if not domain.memory.depth:
            return y[..., :0]
        return domain.memory.at_rest(y, domain.holding(y) if u is None else u, domain.cost.is_angle)

    def hurried(self) -> "Feedback":
        """For many small calls. The copy never changes, and nn.Module's lookup of its parts takes a third of each."""
        for module in self.modules():
            vars(module).update(module._parameters, **module._buffers, **module._modules)
        return self


class Controller:
    """Call it every `period` with a measurement, and apply the input that it returns.

    Signals are in the recording's order and units. A batch `[plants, n]` is that many parallel plants,
    each with its own memory. The first call after `reset` takes the plant to have been at rest there.
    """

    def __init__(self, q: QFunction) -> None:
        self.feedback = Feedback(q).hurried()
        domain = self.feedback.q.domain
        self.period: float = domain.period
        self.measurements, self.inputs = list(domain.signals.states), list(domain.signals.inputs)
        self.tracked, self.disturbances = list(domain.problem.track), list(domain.signals.disturbances)
        self._dtype, self._remembers = domain.low.numpy().dtype, bool(domain.memory.depth)
        self._places = [self.measurements.index(name) for name in self.tracked]
        self._reached = torch.stack([domain.low, domain.high])[:, self._places].numpy()
        self.reset()

    def reset(self) -> None:
        """Forget the past, and the set points."""
        self._kept: Tensor | None = None
        self._setpoint: np.ndarray | None = None
        self._disturbance: np.ndarray | None = None
        self._warned = False

    def __call__(
        self, measurement: Any, applied: Any = None, *, setpoint: Any = None, disturbance: Any = None
    ) -> np.ndarray:
        """`applied` is the input that really reached the plant last time, if not the one returned.

        A set point or disturbance that is left out stays as it was. The first set point is then the first measurement.
        """
        y = torch.from_numpy(self._reading(measurement, setpoint, disturbance))
        with torch.inference_mode():
            if self._remembers:
                kept = self._recall(y, applied)
                if disturbance is not None and self._disturbance is None:  # its first reading is no step
                    places = slice(y.shape[-1] - len(self.disturbances), y.shape[-1])
                    kept[..., places] = y[..., places]
                u, self._kept = self.feedback.forward(y, kept)
            else:
                u = self.feedback.act(y)
        action = u.numpy()
        if not math.isfinite(action.sum()):
            raise InputError(f"The measurement {y.numpy()} is too large to give a finite input. Check the sensor.")
        if self.tracked or self.disturbances:
            wanted, upsets = np.split(y.numpy()[..., len(self.measurements) :], [len(self.tracked)], -1)
            self._setpoint, self._disturbance = wanted, self._disturbance if disturbance is None else upsets
            if setpoint is not None and not self._warned:
                self._warn_if_beyond(wanted)
        return action

    def covers(self, measurement: Any, *, setpoint: Any = None) -> Any:
        """Whether the data reached this measurement, and the set point. Call it before acting on the measurement."""
        y = torch.from_numpy(self._reading(measurement, setpoint, None))
        with torch.inference_mode():
            running = self._kept is not None and self._kept.shape[:-1] == y.shape[:-1]
            x = self.feedback.state(y, self._recall(y, None) if running else self.feedback.at_rest(y))
            covered = self.feedback.q.domain.covers(x).numpy()
        return covered if covered.ndim else bool(covered)

    def _reading(self, measurement: Any, setpoint: Any, disturbance: Any) -> np.ndarray:
        y = self._array(measurement, self.measurements)
        if setpoint is None and disturbance is None and not (self.tracked or self.disturbances):
            return y
        if (setpoint is not None and not self.tracked) or (disturbance is not None and not self.disturbances):
            raise InputError(
                "This controller takes no set point. Learn it again with track."
                if setpoint is not None and not self.tracked
                else "This controller takes no disturbance. Learn it again from a log with disturbances."
            )
        wanted = self._setpoint if setpoint is None else self._array(setpoint, self.tracked)
        upsets = self._disturbance if disturbance is None else self._array(disturbance, self.disturbances)
        parts = [y, y[..., self._places] if wanted is None else wanted]
        parts.append(self.feedback.q.domain.usual_disturbance.numpy() if upsets is None else upsets)
        try:
            return np.concatenate([np.broadcast_to(each, y.shape[:-1] + each.shape[-1:]) for each in parts], -1)
        except ValueError:
            raise InputError(
                "Give one set point and disturbance for each plant. If these have changed, reset()."
            ) from None

    def _warn_if_beyond(self, wanted: np.ndarray) -> None:
        for name, values, (low, high) in zip(self.tracked, wanted.T, self._reached.T, strict=True):
            if (
                np.abs(values - (low + high) / 2).max() > 0.52 * (high - low)
                and name not in self.feedback.q.problem.angles
            ):
                self._warned = True
                warnings.warn(
                    f"The set point of {name} lies outside the log, which covers {low:.4g} to {high:.4g}. The loop was "
                    "not checked there. Record the plant around that set point, and learn again.",
                    stacklevel=3,
                )

    def _recall(self, y: Tensor, applied: Any) -> Tensor:
        u = None if applied is None else torch.from_numpy(self._array(applied, self.inputs))
        if u is not None and u.shape[:-1] not in ((), y.shape[:-1]):
            raise InputError(f"applied has shape {tuple(u.shape)}. Give one row for each plant that is measured.")
        u = None if u is None else u.expand(*y.shape[:-1], -1)
        if self._kept is None:
            return self.feedback.at_rest(y, u)
        if self._kept.shape[:-1] != y.shape[:-1]:
            raise InputError("The number of plants has changed since the last call. Call reset() first.")
        if u is None:
            return self._kept
        kept = self._kept.clone()
        kept[..., y.shape[-1] : y.shape[-1] + u.shape[-1]] = u
        return kept

    def _array(self, values: Any, names: list[str]) -> np.ndarray:
        array = np.array(np.asarray(values), dtype=self._dtype, ndmin=1)
        if array.shape[-1] != len(names):
            raise InputError(f"Got shape {array.shape}, but its last dimension must hold {', '.join(names)}.")
        if not math.isfinite(array.sum()):
            raise InputError(f"{', '.join(names)} must be finite, but got {array}. Check the sensor.")
        return array
