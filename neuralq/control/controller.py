"""A learned policy as a feedback controller."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from neuralq.control.feedback import Feedback
from neuralq.control.shortcut import Shortcut
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction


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
        self._setpoint_names = [f"the set point of {name}" for name in self.tracked]
        self._places = [self.measurements.index(name) for name in self.tracked]
        self._usual, self._shortcut = domain.usual_disturbance.numpy(), Shortcut.of(self.feedback)
        self._play = domain.play.numpy()
        self.reset()

    def reset(self) -> None:
        """Forget the past, and the set points."""
        self._kept: np.ndarray | None = None
        self._setpoint: np.ndarray | None = None
        self._disturbance: np.ndarray | None = None
        self._warned = False

    def __call__(
        self, measurement: Any, applied: Any = None, *, setpoint: Any = None, disturbance: Any = None
    ) -> np.ndarray:
        """`applied` is the input that really reached the plant last time, if not the one returned.

        A set point or disturbance that is left out stays as it was. The first set point is then the first measurement.
        """
        reading, wanted, upsets = self._reading(measurement, setpoint, disturbance)
        if not self._remembers:
            with torch.inference_mode():
                return self._finite(self.feedback.act(torch.from_numpy(reading)).numpy(), reading)
        kept = self._recall(reading, applied)
        if disturbance is not None and self._disturbance is None:  # its first reading is no step
            kept = kept.copy()
            kept[..., reading.shape[-1] - len(self.disturbances) : reading.shape[-1]] = upsets
        step = self._shortcut(reading, kept) if self._shortcut else None
        if step is None:
            with torch.inference_mode():
                u, after = self.feedback.forward(torch.from_numpy(reading), torch.from_numpy(kept))
            step = u.numpy(), after.numpy()
        action = self._finite(step[0], reading)
        if (
            self.tracked
            and not self._warned
            and (self._setpoint is None or wanted.tobytes() != self._setpoint.tobytes())
        ):
            self._warn_if_beyond(wanted)
        self._kept, self._setpoint = step[1], wanted
        self._disturbance = self._disturbance if disturbance is None else upsets
        return action

    def covers(self, measurement: Any, *, setpoint: Any = None) -> Any:
        """Whether the data reached this measurement, and the set point. Call it before acting on the measurement."""
        y = torch.from_numpy(self._reading(measurement, setpoint, None)[0])
        with torch.inference_mode():
            running = self._kept is not None and self._kept.shape[:-1] == y.shape[:-1]
            x = self.feedback.state(y, torch.from_numpy(self._kept) if running else self.feedback.at_rest(y))
            covered = self.feedback.q.domain.covers(x).numpy()
        return covered if covered.ndim else bool(covered)

    def _reading(self, measurement: Any, setpoint: Any, disturbance: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The whole of it, and then its set points and disturbances."""
        y = self._array(measurement, self.measurements)
        if setpoint is not None and not self.tracked:
            raise InputError("This controller takes no set point. Learn it again with track.")
        if disturbance is not None and not self.disturbances:
            raise InputError("This controller takes no disturbance. Learn it again from a log with disturbances.")
        if not (self.tracked or self.disturbances):
            return y, self._usual, self._usual
        wanted = self._setpoint if setpoint is None else self._array(setpoint, self._setpoint_names)
        upsets = self._disturbance if disturbance is None else self._array(disturbance, self.disturbances)
        parts = [y, y[..., self._places] if wanted is None else wanted, self._usual if upsets is None else upsets]
        try:
            spread = parts if y.ndim == 1 else [np.broadcast_to(each, y.shape[:-1] + each.shape[-1:]) for each in parts]
            return np.concatenate(spread, -1), parts[1], parts[2]
        except ValueError:
            raise InputError(
                "Give one set point and disturbance for each plant. If the number of plants has changed, call reset()."
            ) from None

    def _recall(self, reading: np.ndarray, applied: Any) -> np.ndarray:
        plants, u = reading.shape[:-1], None if applied is None else self._array(applied, self.inputs)
        if u is not None and u.shape[:-1] not in ((), plants):
            raise InputError(f"applied has shape {u.shape}. Give one row for each plant that is measured.")
        if self._kept is None:
            with torch.inference_mode():
                last = None if u is None else torch.from_numpy(u).expand(*plants, -1)
                return self.feedback.at_rest(torch.from_numpy(reading), last).numpy()
        if self._kept.shape[:-1] != plants:
            raise InputError("The number of plants has changed since the last call. Call reset() first.")
        if u is None:
            return self._kept
        kept = self._kept.copy()
        asked = kept[..., reading.shape[-1] : reading.shape[-1] + u.shape[-1]]
        np.copyto(asked, u, where=np.abs(u - asked) > self._play)
        return kept

    def _warn_if_beyond(self, wanted: np.ndarray) -> None:
        domain = self.feedback.q.domain
        for name, place, values in zip(self.tracked, self._places, wanted.T, strict=True):
            low, high = float(domain.low[place]), float(domain.high[place])
            if np.abs(values - (low + high) / 2).max() > 0.52 * (high - low) and name not in domain.problem.angles:
                self._warned = True
                warnings.warn(
                    f"The set point of {name} lies outside the log, which covers {low:.4g} to {high:.4g}. The loop was "
                    "not checked there. Record the plant around that set point, and learn again.",
                    stacklevel=3,
                )

    def _array(self, values: Any, names: list[str]) -> np.ndarray:
        try:
            array = np.array(np.asarray(values), dtype=self._dtype, ndmin=1)
        except (TypeError, ValueError):
            raise InputError(f"Got {values!r}. Give numbers for {', '.join(names)}, in that order.") from None
        if array.shape[-1] != len(names):
            raise InputError(f"Got shape {array.shape}, but its last dimension must hold {', '.join(names)}.")
        if not _is_finite(array):
            raise InputError(f"{', '.join(names)} must be finite, but got {array}. Check where it comes from.")
        return array

    def _finite(self, action: np.ndarray, reading: np.ndarray) -> np.ndarray:
        if not _is_finite(action):
            raise InputError(f"The measurement {reading} is too large to give a finite input. Check the sensor.")
        return action


def _is_finite(array: np.ndarray) -> bool:
    return math.isfinite(sum(array.tolist()) if array.ndim == 1 else array.sum())
