"""A call of the controller as one pure function of tensors."""

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.control.feedback import Feedback
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction

BAD_READING, OUTSIDE_DATA = 1, 2  # the flags
_MOST_COMPARED = 8  # entries of a state; the landmarks of a longer one would outweigh the controller


class Step(nn.Module):
    """The state is zero at a reset. It holds whether it runs, whether any disturbance was read, and then the memory.

    A signal far from zero counts from its level, or single precision would lose its small changes.

    Attributes:
        names: of the signals in each argument.
        middle: a usual value of each argument.
        levels: that value where it is far from zero, and else zero. Either is taken off a float with no rounding.
        centre: the memory at rest at those levels.
        size: of the state.
    """

    centre: Tensor

    def __init__(self, q: QFunction, double: bool = True) -> None:
        super().__init__()
        if q.domain.agents:
            raise InputError("A batch of agents cannot be exported. Read each agent's gain from q.gain().")
        if not q.is_finite():
            raise InputError("This Q-function has no finite weights, so it has no controller. Export an accepted one.")
        self.feedback = Feedback(q).double() if double else Feedback(q)
        self.domain = domain = self.feedback.q.domain
        signals, track = domain.signals, list(q.problem.track)
        self.names = {
            "measurement": list(signals.states),
            "setpoint": track,
            "disturbance": list(signals.disturbances),
            "applied": list(signals.inputs),
        }
        self.tracked, y = [signals.states.index(name) for name in track], (domain.low + domain.high) / 2
        u = domain.holding(y) if domain.memory.depth and not domain.inputs.finite else domain.inputs.centre
        self.middle = [each.float().to(y) for each in (y, y[self.tracked], domain.usual_disturbance, u)]
        ranges = torch.cat(domain.ranges()).split([len(each) for each in self.middle])
        self.levels = [each * (each.abs() > 2 * size) for each, size in zip(self.middle, ranges, strict=True)]
        self.register_buffer("centre", self.feedback.at_rest(torch.cat(self.levels[:3]), self.levels[3]))
        self.marks = 1 + bool(signals.disturbances)
        self.size = len(self.centre) and self.marks + len(self.centre)

    def forward(
        self, y: Tensor, setpoint: Tensor, disturbance: Tensor, applied: Tensor, given: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The input, the next state, and whether the data reached here. `given` marks which of the three count."""
        feedback, domain = self.feedback, self.domain
        if not self.size:
            return feedback.act(y), state, self._covers(y)
        reading, kept, marks = self._recall(y, setpoint, disturbance, applied, given, state)
        x = feedback.state(reading, kept)
        u = feedback.act(x)
        kept = domain.memory.keep(x, u, kept, domain.cost.is_angle)
        return u, torch.cat([marks, kept - self.centre], 1), self._covers(x)

    def limits(self, double: bool) -> tuple[np.ndarray, np.ndarray]:
        """Of the inputs, rounded inward to a precision, so that none lies beyond those that were stated."""
        exact = np.array(self.domain.problem.box(self.names["applied"], 1)[:2])
        rounded, inward = exact.astype(float if double else np.float32), np.array([[1], [-1]], np.float32)
        lowest, highest = np.where(inward * rounded < inward * exact, np.nextafter(rounded, inward * np.inf), rounded)
        return lowest.astype(float), highest.astype(float)

    def last_input(self, state: Tensor) -> Tensor:
        first = sum(map(len, self.middle[:3]))
        return (state[:, self.marks :] + self.centre)[:, first : first + len(self.middle[3])]

    def _covers(self, x: Tensor) -> Tensor:
        return self.domain.covers(x) if x.shape[1] <= _MOST_COMPARED else self.domain.spans(x)

    def _recall(
        self, y: Tensor, setpoint: Tensor, disturbance: Tensor, applied: Tensor, given: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `Controller` does: what is left out stays, and the first call finds the plant at rest."""
        sizes, domain = [len(each) for each in self.middle], self.domain
        runs, marks, readings = state[:, :1] > 0, [torch.ones_like(y[:, :1])], [y]
        seen, wanted, upsets, asked, rest = (state[:, self.marks :] + self.centre).split_with_sizes(
            [*sizes, len(self.centre) - sum(sizes)], 1
        )
        before = [seen]
        if sizes[1]:
            readings.append(setpoint.where(given[:, :1], wanted.where(runs, y[:, self.tracked])))
            before.append(wanted)
        if sizes[2]:
            was_read = state[:, 1:2] > 0
            readings.append(disturbance.where(given[:, 1:2], upsets.where(was_read, domain.usual_disturbance)))
            before.append(upsets.where(was_read, readings[-1]))  # its first reading is no step
            marks.append((was_read | given[:, 1:2]).to(y.dtype))
        reading = torch.cat(readings, 1)
        overridden = given[:, 2:] & ((applied - asked).abs() > domain.play)
        kept = torch.cat([*before, applied.where(overridden, asked), *[rest] * bool(rest.shape[1])], 1)
        at_rest = self.feedback.at_rest(reading, applied.where(given[:, 2:], domain.holding(reading)))
        return reading, kept.where(runs, at_rest), torch.cat(marks, 1)
