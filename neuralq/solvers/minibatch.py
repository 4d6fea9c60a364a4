"""Minimising a loss with a torch optimizer, in streaming minibatches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from neuralq import limits
from neuralq.losses.objectives import BellmanLoss, GalerkinLoss, Loss
from neuralq.losses.programs import KAPPA, BellGalerkinLoss, BellLPLoss, is_divided
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.descent import Descent, MakeOptimizer, MakeScheduler, searches_lines
from neuralq.solvers.learners import Population, Single, are_alike
from neuralq.solvers.level import anchor, sample_states, settle
from neuralq.solvers.progress import Reporter, State
from neuralq.solvers.sampler import Sampler, window_shape
from neuralq.solvers.solver import Objective, Outcome, Solver, Task, require_positive
from neuralq.threads import threads_for

_REPORT_EVERY = 100
_SEARCH_WORK, _SEARCH_BATCH = 25, 2048  # L-BFGS evaluates a batch this often in a step, and would overfit a small one


class Stage(NamedTuple):
    objective: Objective
    steps: range
    rate: float


@dataclass(frozen=True, kw_only=True)
class Minibatch(Solver):
    """Descent on shuffled windows.

    Attributes:
        optimizer: a class of `torch.optim`, its name, or any function of (parameters, lr=...).
        scheduler: a function from the optimizer to a scheduler, which steps after each minibatch. By default
            the rate rises to `learning_rate` and falls along a cosine.
        warm_start: whether the Galerkin loss takes the first two thirds of the steps. By default it does for
            the squared losses, which have wrong minima, and not for Bell-LP with a network.
    """

    name = "minibatch"
    is_gradual = True

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    optimizer: MakeOptimizer = "Adam"
    scheduler: MakeScheduler | None = None
    warm_start: bool | None = None

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return super().default_loss(q, None)

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        self.solve_together([q], task, [reporter])
        return Outcome()

    def can_batch(self, qs: Sequence[QFunction]) -> bool:
        return are_alike(qs) and not searches_lines(self.optimizer, qs[0])

    def for_round(self, q: QFunction, objective: Objective, samples: int, share: float) -> Solver:
        usual = min(2 * default_steps(q, samples, objective), max(14_000, samples // 3))
        steps = max(1, int((self.steps or usual // self._work(q)) * share))
        return Minibatch(**vars(replace(self, steps=steps)))

    def solve_together(self, qs: Sequence[QFunction], task: Task, reporters: Sequence[Reporter]) -> None:
        work = self._work(qs[0])
        size = self.batch_size or (_SEARCH_BATCH if work > 1 else None)
        sampler = Sampler(qs, task.data, size, beta=task.objective.beta, seed=task.seed, hold_out=task.hold_out)
        stages = self._stages(qs[0], task, work)
        if not qs[0].domain.low.is_cuda:
            # A weight has its gradient, moments and copies. A bias stands for a number that is kept for each row.
            rows = sampler.size * sampler.length
            each = sum(weight.nbytes * (10 if weight.dim() > 1 else 10 + 2 * rows) for weight in qs[0].parameters())
            limits.require_memory(len(qs) * each, "Training", "Use smaller batches, fewer weights or fewer learners")
        for reporter in reporters:
            reporter.step += int(task.resume["step"]) if task.resume else 0
        with threads_for(len(qs) * sum(each.numel() for each in qs[0].parameters()) * sampler.size * sampler.length):
            for stage in stages:
                self._descend(sampler, stage, stages[-1].steps.stop, _REPORT_EVERY // work, reporters, task.resume)
        for q in qs:
            q.zero_grad()
            settle(q, task.data, task.objective)

    def _work(self, q: QFunction) -> int:
        return _SEARCH_WORK if searches_lines(self.optimizer, q) else 1

    def _stages(self, q: QFunction, task: Task, work: int) -> list[Stage]:
        objective = task.objective
        if work > 1 and objective.is_convex:  # a line search needs one function, which the divided form is not
            objective = replace(objective, kappa=objective.kappa or KAPPA)
        total = self.steps or default_steps(q, len(task.data), objective) // work
        is_squared = objective.loss != "bell-lp" or not is_divided(q, objective.kappa)
        # An unsquared penalty's gradient never shrinks, and a user's module may have no normalisation to calm it.
        usual = q.learning_rate * (1 if is_squared or self.warm_start or q.own_module() is None else 0.3)
        rate = self.learning_rate or (1.0 if work > 1 else usual)
        if objective.loss == "galerkin" or not (is_squared if self.warm_start is None else self.warm_start):
            return [Stage(objective, range(total), rate)]
        switch = total * 2 // 3
        return [
            Stage(Objective("galerkin"), range(switch), rate),
            Stage(objective, range(switch, total), rate if work > 1 else rate / 30),
        ]

    def _descend(
        self,
        sampler: Sampler,
        stage: Stage,
        total: int,
        every: int,
        reporters: Sequence[Reporter],
        resume: State | None,
    ) -> None:
        qs, steps, done = sampler.qs, stage.steps, int(resume["step"]) if resume else 0
        if not steps or done > steps.stop:
            return
        if steps.start and done <= steps.start:
            for q in qs:
                anchor(q, sampler.data)
                q.close_slack(sample_states(q, sampler.data))
        losses = [loss_for(q, stage.objective) for q in qs]
        learner = Single(losses[0]) if len(qs) == 1 else Population(losses)
        descent = Descent(learner, self.optimizer, self.scheduler, stage.rate, len(steps))
        if resume and steps.start < done:
            descent.load(resume, done - steps.start)
        for step in range(max(done, steps.start), steps.stop):
            # The policy will act with no dropout and on running statistics, so it learns so before its rate is low.
            trains = not steps.start and step < len(steps) * 2 // 3 and not descent.searches
            terms, count = descent.step(sampler[step], trains), (step - steps.start) % every + 1
            if any(reporters) and (count == every or step + 1 == steps.stop):
                learner.write_back()
                state = partial(_state, descent, step + 1)
                for i, (q, reporter) in enumerate(zip(qs, reporters, strict=True)):
                    scalars = descent.scalars(terms, i)
                    reporter(stage.objective.loss, (step + 1) / total, q, scalars, steps=count, state=state)
        learner.write_back()


def default_steps(q: QFunction, rows: int, objective: Objective) -> int:
    """More for more data and more dimensions, and for windows that are short beside the plant's motion."""
    domain = q.domain
    moves, span = min(rows, 1_000_000) / domain.pace, math.prod(window_shape(q))
    steps = 1200 * max(1, moves / 1500) ** 0.5 * max(1, (domain.size + len(domain.signals.inputs)) / 3) ** 2
    steps *= max(1, domain.pace / (2 * span))
    if not domain.inputs.limited:  # a policy that never saturates shows every error
        steps = max(steps, q.least_steps)
    steps = min(steps, 20_000) * (1 if objective.loss == "galerkin" else 1.5)
    return _REPORT_EVERY * math.ceil(steps / _REPORT_EVERY)


def loss_for(q: QFunction, objective: Objective) -> Loss:
    if objective.is_convex:
        return (BellLPLoss if objective.loss == "bell-lp" else BellGalerkinLoss)(q, objective.kappa)
    return GalerkinLoss(q) if objective.loss == "galerkin" else BellmanLoss(q)


def _state(descent: Descent, step: int) -> State:
    return descent.state() | {"step": torch.tensor(step)}
