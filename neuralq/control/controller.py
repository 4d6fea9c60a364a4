"""A learned policy as a feedback controller."""

import copy
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.errors import InputError

if TYPE_CHECKING:
    from neuralq.qfunctions.base import QFunction


class Feedback(nn.Module):
    """The controller as a pure function: (measurement, memory) to (input, next memory).

    The memory is `[..., depth, n + m]`: the earlier measurements and inputs, the newest first.
    """

    def __init__(self, q: "QFunction") -> None:
        super().__init__()
        self.q = q

    def forward(self, y: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        u = self.act(self.state(y, memory))
        return u, torch.cat([torch.cat([y, u], -1)[..., None, :], memory[..., :-1, :]], -2)

    def act(self, x: Tensor) -> Tensor:
        if self.q.domain.agents:
            return self.q.dependence(x[..., None, :]).policy()[..., 0, :]
        return self.q.dependence(x).policy()

    def state(self, y: Tensor, memory: Tensor) -> Tensor:
        domain, n = self.q.domain, y.shape[-1]
        return domain.history.stack(y, memory[..., :n], memory[..., n:], domain.cost.is_angle)

    def at_rest(self, y: Tensor, u: Tensor | None = None) -> Tensor:
        """The memory of a plant that has stood still at `y`, by default under the input that holds it."""
        domain = self.q.domain
        if u is None:
            u = domain.cost.near_goal(y) @ domain.rest[1:] + domain.rest[0]
            u = u.clamp(domain.inputs.lower, domain.inputs.upper)
        return torch.cat([y, u], -1)[..., None, :].expand(*y.shape[:-1], domain.history.depth, -1)


class Controller:
    """Call it every `period` with a measurement, and apply the input that it returns.

    Signals are in the recording's order and units. A batch `[plants, n]` is that many parallel plants,
    each with its own history. The first call after `reset` takes the plant to have been at rest there.
    """

    def __init__(self, q: "QFunction") -> None:
        self._feedback = Feedback(copy.deepcopy(q).to("cpu").eval().requires_grad_(False))
        for module in self._feedback.modules():
            # This copy never changes, and nn.Module's lookup of its parts would take a third of each call.
            vars(module).update(module._parameters, **module._buffers, **module._modules)
        domain = self._feedback.q.domain
        self.period: float = domain.period
        self.measurements, self.inputs = list(domain.signals.states), list(domain.signals.inputs)
        self._dtype, self._remembers = domain.low.numpy().dtype, bool(domain.history.depth)
        self._memory: Tensor | None = None

    def reset(self) -> None:
        """Forget the history."""
        self._memory = None

    def __call__(self, measurement: Any, applied: Any = None) -> np.ndarray:
        """`applied` is the input that really reached the plant last time, if not the one returned."""
        y = self._tensor(measurement, self.measurements)
        with torch.inference_mode():
            if self._remembers:
                u, self._memory = self._feedback(y, self._recall(y, applied))
            else:
                u = self._feedback.act(y)
        action = u.numpy()
        if not math.isfinite(action.sum()):
            raise InputError(f"The measurement {y.numpy()} is too large to give a finite input. Check the sensor.")
        return action

    def covers(self, measurement: Any) -> Any:
        """Whether the data reached this measurement. Call it before acting on the measurement."""
        y = self._tensor(measurement, self.measurements)
        with torch.inference_mode():
            x = y
            if self._remembers:
                running = self._memory is not None and self._memory.shape[:-2] == y.shape[:-1]
                x = self._feedback.state(y, self._recall(y, None) if running else self._feedback.at_rest(y))
            covered = self._feedback.q.domain.covers(x).numpy()
        return covered if covered.ndim else bool(covered)

    def _recall(self, y: Tensor, applied: Any) -> Tensor:
        u = None if applied is None else self._tensor(applied, self.inputs)
        if u is not None and u.shape[:-1] not in ((), y.shape[:-1]):
            raise InputError(f"applied has shape {tuple(u.shape)}. Give one row for each plant that is measured.")
        u = None if u is None else u.expand(*y.shape[:-1], -1)
        if self._memory is None:
            return self._feedback.at_rest(y, u)
        if self._memory.shape[:-2] != y.shape[:-1]:
            raise InputError("The number of plants has changed since the last call. Call reset() first.")
        if u is None:
            return self._memory
        memory = self._memory.clone()
        memory[..., 0, y.shape[-1] :] = u
        return memory

    def _tensor(self, values: Any, names: list[str]) -> Tensor:
        array = np.array(np.asarray(values), dtype=self._dtype, ndmin=1)
        if array.shape[-1] != len(names):
            raise InputError(f"Got shape {array.shape}, but its last dimension must hold {', '.join(names)}.")
        if not math.isfinite(array.sum()):
            raise InputError(f"{', '.join(names)} must be finite, but got {array}. Check the sensor.")
        return torch.from_numpy(array)
