"""On-line learning in constant memory: SDQ (20), SDQ(β) (30), and recursive forms of the other losses."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from neuralq.data import ranks
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction, uncompiled
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.level import anchor
from neuralq.solvers.online_linear import Recursive, Steepest
from neuralq.solvers.online_network import Streaming
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Outcome, Solver, Task, require_positive
from neuralq.threads import threads_for


@dataclass(frozen=True, kw_only=True)
class Online(Solver):
    """One pass through the data in constant memory, with an update every `block` samples.

    `gain` is the paper's scalar ε, which begins at `learning_rate` and falls as 1/t, or a matrix
    (approximate Newton-Raphson). For a network the one is Adam, and the other has a matrix for each layer's rows
    and for its columns. The default block is 32, or 8 for a linear basis under the scalar gain with no β.
    """

    name = "online"

    gain: Literal["matrix", "scalar"] = "matrix"
    learning_rate: float | None = None
    block: int | None = None

    def __post_init__(self) -> None:
        require_positive(block=self.block, learning_rate=self.learning_rate)
        if self.gain not in ("matrix", "scalar"):
            raise InputError(f'The gain is {self.gain!r}. Give "matrix" or "scalar".')

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return "bellman" if self.gain == "scalar" or not isinstance(q, LinearQ) else super().default_loss(q, beta)

    def require(self, q: QFunction, objective: Objective) -> None:
        loss = objective.loss
        if not isinstance(q, LinearQ):
            return
        if loss != "bellman" and (q.tied or self.gain == "scalar" or (q.domain.agents and loss != "galerkin")):
            raise InputError('On line, tied = true, the scalar gain and many agents each take the loss "bellman".')

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        if ranks.count() > 1:
            raise InputError('On-line learning takes the samples in order, in one process. Use solver = "newton".')
        data, objective = task.data, task.objective
        learner = OnlineLearner(q, objective.loss, beta=objective.beta, kappa=objective.kappa, solver=self)
        q.domain.require_match(data)
        size = sum(each.numel() * (each.shape[-1] if isinstance(q, LinearQ) else 1) for each in q.parameters())
        with threads_for(learner.block * size):
            for rows in data.chunks(learner.block * max(1, len(data) // (200 * learner.block))):
                learner.take(rows)
                scalars = {} if learner.error is None else {"loss/bellman": learner.error / 2}
                reporter("online", learner.samples / len(data), q, scalars, steps=len(rows))
            learner.flush()
        anchor(q, data)
        return Outcome()


class OnlineLearner:
    """Updates a Q-function as samples arrive. Read `q.policy` at any moment.

    The result does not depend on how the samples are grouped into calls. With the loss "bellman" this is
    SDQ-learning, and with `beta` SDQ(β); a network always has a β, by default from the data's pace. Under the
    other losses a linear basis updates its moments at each block, and its weights whenever the data have grown
    by a quarter.
    """

    def __init__(
        self,
        q: QFunction,
        loss: str = "bellman",
        *,
        beta: float | None = None,
        kappa: float | None = None,
        solver: Online = Online(),
    ) -> None:
        self.objective = Objective(loss, beta, kappa)
        self.q: QFunction = uncompiled(q)
        solver.require(self.q, self.objective)
        self.rule = _rule(self.q, self.objective, solver)
        is_plain = solver.gain == "scalar" and beta is None and isinstance(self.q, LinearQ)
        self.samples, self.block = 0, solver.block or (8 if is_plain else 32)
        self._waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray, bool]] = []
        self._waited, self._last_time, self._restart = 0, -q.domain.period, True
        self._carried: Any = None

    @property
    def error(self) -> float | None:
        """Under the loss "bellman", the mean squared residual of the last block, over the cost's variance."""
        return self.rule.error

    def update(self, x: Any, u: Any, time: Any = None) -> None:
        """Take a sample `x[n]`, `u[m]`, or a chunk `x[T, n]`, `u[T, m]`. With no `time` they are a period apart."""
        domain = self.q.domain
        x, u = np.array(np.asarray(x), dtype=float, ndmin=1), np.array(np.asarray(u), dtype=float, ndmin=1)
        if x.ndim == len(domain.agents) + 1:
            x, u = x[..., None, :], u[..., None, :]
        length = x.shape[-2]
        time = (
            self._last_time + domain.period * np.arange(1, length + 1)
            if time is None
            else np.array(np.asarray(time), float, ndmin=1)
        )
        shapes = [(*domain.agents, length, len(names)) for names in (domain.signals.states, domain.signals.inputs)]
        if [x.shape, u.shape, time.shape] != [*shapes, (length,)]:
            raise InputError(f"x and u have shapes {x.shape} and {u.shape}, but need {shapes[0]} and {shapes[1]}.")
        if not length:
            return
        increasing = (self._restart or time[0] > self._last_time) and (length == 1 or (np.diff(time) > 0).all())
        if not (increasing and np.isfinite(x.sum() + u.sum() + time[-1])):
            raise InputError("Samples must be finite, at increasing times. After a gap, call restart().")
        self._waiting.append((time, x, u, self._restart))
        self._waited, self._last_time, self._restart = self._waited + length, time[-1], False
        if self._waited >= self.block:
            self._take_waiting(self._waited // self.block * self.block)

    def restart(self) -> None:
        """The next sample begins a new trajectory."""
        self._restart = True

    def flush(self) -> None:
        """Learn from every sample given so far, without waiting for the block to fill."""
        if self._waited:
            self._take_waiting(self._waited)
        self.rule.finish()

    def take(self, rows: Rows) -> None:
        """Learn from rows of a recording, a block at a time."""
        memory, is_angle = self.q.domain.memory, self.q.domain.cost.is_angle
        for begin in range(0, len(rows), self.block):
            block = rows[begin : begin + self.block].to(self.q.domain.low.device)
            self.samples += len(block)
            block, self._carried = memory.extend(block, is_angle, self._carried)
            if len(block):
                self.rule.step(block, self.samples)

    def _take_waiting(self, count: int) -> None:
        times, xs, us, restarts = zip(*self._waiting, strict=True)
        time, x, u = np.concatenate(times), np.concatenate(xs, -2), np.concatenate(us, -2)
        starts = np.zeros(len(time), dtype=bool)
        starts[np.cumsum([0, *map(len, times[:-1])])] = restarts
        rest = (time[count:].copy(), x[..., count:, :].copy(), u[..., count:, :].copy())
        self._waiting, self._waited = [(*rest, False)] if count < len(time) else [], len(time) - count
        numbers = self.samples + np.arange(len(time))
        self.take(Rows(*map(torch.from_numpy, (time, x, u, starts, numbers)))[:count])


def _rule(q: QFunction, objective: Objective, settings: Online) -> Streaming | Steepest | Recursive:
    if not isinstance(q, LinearQ):
        return Streaming(q, objective, settings.gain == "scalar", settings.learning_rate)
    if objective.loss == "bellman":
        return Steepest(q, objective.beta, settings.gain == "scalar", settings.learning_rate)
    return Recursive(q, objective)
