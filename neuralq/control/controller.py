"""A learned policy as a feedback controller."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction


class Feedback(nn.Module):
    """The controller as a pure function: (measurement, what its memory kept) to (input, what it keeps).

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
            return self.q.dependence(x[..., None, :]).policy(limited)[..., 0, :]
        return self.q.dependence(x).policy(limited)

    def state(self, y: Tensor, kept: Tensor) -> Tensor:
        return self.q.domain.memory.state(y, kept, self.q.domain.cost.is_angle)

    def at_rest(self, y: Tensor, u: Tensor | None = None) -> Tensor:
        """What is kept of a plant that has stood still at `y`, by default under the input that holds it."""
        domain = self.q.domain
        if not domain.memory.depth:
            return y[..., :0]
        if u is None:
            u = domain.cost.near_goal(y) @ domain.rest[1:] + domain.rest[0]
            u = u.clamp(domain.inputs.lower, domain.inputs.upper)
        return domain.memory.at_rest(y, u, domain.cost.is_angle)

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
        self._dtype, self._remembers = domain.low.numpy().dtype, bool(domain.memory.depth)
        self._kept: Tensor | None = None

    def reset(self) -> None:
        """Forget the past."""
        self._kept = None

    def __call__(self, measurement: Any, applied: Any = None) -> np.ndarray:
        """`applied` is the input that really reached the plant last time, if not the one returned."""
        y = self._tensor(measurement, self.measurements)
        with torch.inference_mode():
            if self._remembers:
                u, self._kept = self.feedback.forward(y, self._recall(y, applied))
            else:
                u = self.feedback.act(y)
        action = u.numpy()
        if not math.isfinite(action.sum()):
            raise InputError(f"The measurement {y.numpy()} is too large to give a finite input. Check the sensor.")
        return action

    def covers(self, measurement: Any) -> Any:
        """Whether the data reached this measurement. Call it before acting on the measurement."""
        y = self._tensor(measurement, self.measurements)
        with torch.inference_mode():
            running = self._kept is not None and self._kept.shape[:-1] == y.shape[:-1]
            x = self.feedback.state(y, self._recall(y, None) if running else self.feedback.at_rest(y))
            covered = self.feedback.q.domain.covers(x).numpy()
        return covered if covered.ndim else bool(covered)

    def _recall(self, y: Tensor, applied: Any) -> Tensor:
        u = None if applied is None else self._tensor(applied, self.inputs)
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

    def _tensor(self, values: Any, names: list[str]) -> Tensor:
        array = np.array(np.asarray(values), dtype=self._dtype, ndmin=1)
        if array.shape[-1] != len(names):
            raise InputError(f"Got shape {array.shape}, but its last dimension must hold {', '.join(names)}.")
        if not math.isfinite(array.sum()):
            raise InputError(f"{', '.join(names)} must be finite, but got {array}. Check the sensor.")
        return torch.from_numpy(array)
