"""On-line learning in constant memory: SDQ (20), SDQ(β) (30), and recursive forms of the other losses."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from neuralq.data import ranks
from neuralq.data.regression import ridge_solve
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.losses.eligibility import Eligibility, affine_weights
from neuralq.losses.linear_residual import LinearResidual
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers import newton
from neuralq.solvers.level import anchor
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Outcome, Solver, Task, require_positive
from neuralq.threads import threads_for

_FORGETTING = 4  # a sample at time t weighs t³, so what was linearised about early policies fades
_COLLOCATION = 2_048


@dataclass(frozen=True, kw_only=True)
class Online(Solver):
    """One pass through the data in constant memory, with an update every `block` samples.

    `gain` is the paper's scalar ε, which begins at `learning_rate` and falls as 1/t, or a matrix
    (approximate Newton-Raphson). The default block is 8 for the one and 32 for the other.
    """

    name = "online"

    gain: Literal["matrix", "scalar"] = "matrix"
    learning_rate: float | None = None
    block: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", self.block or (32 if self.gain == "matrix" else 8))
        require_positive(block=self.block, learning_rate=self.learning_rate)
        if self.gain not in ("matrix", "scalar"):
            raise InputError(f'The gain is {self.gain!r}. Give "matrix" or "scalar".')

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return "bellman" if self.gain == "scalar" else super().default_loss(q, beta)

    def require(self, q: QFunction, objective: Objective) -> None:
        if not isinstance(q, LinearQ):
            raise InputError('On-line learning needs a linear basis. For a network use solver = "minibatch".')
        loss = objective.loss
        if loss != "bellman" and (q.tied or self.gain == "scalar" or (q.domain.agents and loss != "galerkin")):
            raise InputError('On line, tied = true, the scalar gain and many agents each take the loss "bellman".')

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        if ranks.count() > 1:
            raise InputError('On-line learning takes the samples in order, in one process. Use solver = "newton".')
        data, objective = task.data, task.objective
        learner = OnlineLearner(q, objective.loss, beta=objective.beta, kappa=objective.kappa, solver=self)
        q.domain.require_match(data)
        with threads_for(self.block * sum(each.numel() * each.shape[-1] for each in q.parameters())):
            for rows in data.chunks(self.block * max(1, len(data) // (200 * self.block))):
                learner.take(rows)
                scalars = {} if learner.error is None else {"loss/bellman": learner.error / 2}
                reporter("online", learner.samples / len(data), q, scalars, steps=len(rows))
            learner.flush()
        anchor(q, data)
        return Outcome()


class OnlineLearner:
    """Updates a linear Q-function as samples arrive. Read `q.policy` at any moment.

    The result does not depend on how the samples are grouped into calls. With the loss "bellman" this is
    SDQ-learning, and with `beta` SDQ(β). The other losses update their moments at each block, and
    their weights whenever the data have grown by a quarter.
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
        self.objective, self.settings = Objective(loss, beta, kappa), solver
        solver.require(q, self.objective)
        assert isinstance(q, LinearQ)
        self.q = q
        self.rule = _Descent(q, beta, solver) if loss == "bellman" else _Recursive(q, self.objective)
        self.samples = 0
        self._waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray, bool]] = []
        self._waited, self._last_time, self._restart = 0, -q.domain.period, True
        self._carried: Any = None

    @property
    def error(self) -> float | None:
        """Under the loss "bellman", the mean squared residual of the last block, over the cost's variance."""
        return self.rule.error if isinstance(self.rule, _Descent) else None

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
        if self._waited >= self.settings.block:
            self._take_waiting(self._waited // self.settings.block * self.settings.block)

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
        for begin in range(0, len(rows), self.settings.block):
            block = rows[begin : begin + self.settings.block].to(self.q.theta.device)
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


class _Descent:
    """θ moves against the gradient of the smoothed Bellman error, times a gain that falls as 1/t."""

    def __init__(self, q: LinearQ, beta: float | None, settings: Online) -> None:
        self.q, self.settings = q, settings
        self.residual = LinearResidual(q, convex=False, beta=beta)
        self.eligibility = Eligibility(q, beta) if beta and settings.gain == "scalar" else None
        size = affine_weights(q).shape[-1]
        self.products = torch.zeros(*q.domain.agents, size, size, dtype=torch.float64, device=q.theta.device)
        self.error = 0.0

    @torch.no_grad()
    def step(self, rows: Rows, seen: int) -> None:
        q, domain = self.q, self.q.domain
        matrix, weights = self.residual(rows).matrix, affine_weights(q)[..., None]
        if not matrix.shape[-2]:
            return
        delta = matrix @ weights
        self.error = float((delta / domain.cost_scale).square().mean())
        self.products.lerp_(matrix.mT @ matrix / len(rows), min(1.0, _FORGETTING * len(rows) / seen))
        curvature = self.products[..., 1:, 1:]
        # How many times the state has moved on, for each parameter. Few times determine nothing.
        experience = seen / (domain.pace * curvature.shape[-1])
        if self.settings.gain == "matrix":
            if experience < 2:
                return
            step = ridge_solve(curvature, self.products[..., 1:, :] @ weights, 1e-9)
        else:
            gradient = matrix[..., 1:].mT @ delta / len(rows)
            if self.eligibility:
                bracket, weight = self.eligibility(rows), q.weight(rows.states)
                bracket = bracket if weight is None else weight[..., None] * bracket
                gradient = self.eligibility.filter.beta**2 * bracket.mean(-2)[..., None]
            trace = curvature.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None] + 1e-200
            gain = (self.settings.learning_rate or 0.3) * len(rows) / domain.pace / (1 + experience / 100)
            step = min(gain, 0.5) * gradient / trace
        value_step, theta_step = step[..., 0].split([q.value_weights.shape[-1], q.theta.shape[-1]], -1)
        q.value_weights.sub_(value_step)
        q.theta.sub_(theta_step)

    def finish(self) -> None:
        pass


class _Recursive:
    """Moments, and a fixed number of collocation states spread over all that has been seen."""

    def __init__(self, q: LinearQ, objective: Objective) -> None:
        self.q, self.objective = q, objective
        self.moments = Moments(q)
        self.square = Moments(q, square=True, beta=objective.beta) if objective.loss == "bell-lp" else None
        self.states = q.domain.scaling.centre[None][:0]
        self.stride, self.due = 1, 4 * q.theta.shape[-1]

    def step(self, rows: Rows, seen: int) -> None:
        for moments in filter(None, (self.moments, self.square)):
            moments.add(rows)
        self.states = torch.cat([self.states, rows.agent(0).states[rows.number % self.stride == 0]])
        if len(self.states) > _COLLOCATION:
            self.states, self.stride = self.states[::2], 2 * self.stride
        if seen >= self.due:
            self.due = seen * 5 // 4
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        if len(self.states) < self.q.value_part.stop:
            return
        newton.from_moments(self.moments, self.square, self.states, self.objective, Reporter())
