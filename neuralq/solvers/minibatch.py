"""Minimising a loss with a torch optimizer, in streaming minibatches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from neuralq.data import ranks
from neuralq.data.windows import Windows
from neuralq.errors import InputError
from neuralq.losses.objectives import LOSSES, GalerkinLoss, Loss
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.cuda_graph import graphed
from neuralq.solvers.learners import Population, Single, are_alike
from neuralq.solvers.level import anchor, sample_states, settle
from neuralq.solvers.progress import Reporter, State, prefixed, under
from neuralq.solvers.sampler import Sampler, window_shape
from neuralq.solvers.solver import Objective, Outcome, Solver, Task, require_positive
from neuralq.threads import threads_for

_REPORT_EVERY = 100


@dataclass(frozen=True, kw_only=True)
class Minibatch(Solver):
    """Descent on shuffled windows. Any loss but Galerkin's starts where Galerkin's leaves off.

    `optimizer` is a class of `torch.optim`, its name, or any function of (parameters, lr=...).
    """

    name = "minibatch"
    is_gradual = True

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    optimizer: str | Callable[..., Any] = "Adam"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return super().default_loss(q, None)

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        self.solve_together([q], task, [reporter])
        return Outcome()

    def can_batch(self, qs: Sequence[QFunction]) -> bool:
        return are_alike(qs)

    def for_round(self, q: QFunction, objective: Objective, samples: int, share: float) -> Solver:
        total = self.steps or min(2 * default_steps(q, samples, objective), max(14_000, samples // 3))
        steps = max(1, int(total * share))
        return Minibatch(
            steps=steps, batch_size=self.batch_size, learning_rate=self.learning_rate, optimizer=self.optimizer
        )

    def solve_together(self, qs: Sequence[QFunction], task: Task, reporters: Sequence[Reporter]) -> None:
        sampler = Sampler(
            qs, task.data, self.batch_size, beta=task.objective.beta, seed=task.seed, hold_out=task.hold_out
        )
        with threads_for(len(qs) * sum(each.numel() for each in qs[0].parameters()) * sampler.size * sampler.length):
            _descend(sampler, task.objective, self, reporters, task.resume)
        for q in qs:
            settle(q, task.data, task.objective)


def _descend(
    sampler: Sampler,
    objective: Objective,
    settings: Minibatch,
    reporters: Sequence[Reporter],
    resume: State | None,
) -> None:
    qs, data = sampler.qs, sampler.data
    total = settings.steps or default_steps(qs[0], len(data), objective)
    rate = settings.learning_rate or qs[0].learning_rate
    # Descent on a squared residual finds wrong solutions from a cold start, and Galerkin's flow does not.
    switch = total if objective.loss == "galerkin" else total * 2 // 3
    stages = [(Objective("galerkin"), range(switch), rate), (objective, range(switch, total), rate / 30)]
    done = int(resume["step"]) if resume else 0
    for reporter in reporters:
        reporter.step += done
    for number, (stage, steps, peak) in enumerate(stages):
        if not steps or done > steps.stop:
            continue
        if number and done <= steps.start:
            for q in qs:
                anchor(q, data)
                q.close_slack(sample_states(q, data))
        losses = [_loss(q.train(), stage) for q in qs]
        descent = _Descent(Single(losses[0]) if len(qs) == 1 else Population(losses), settings, peak)
        if resume and steps.start < done:
            descent.load(resume)
        for step in range(max(done, steps.start), steps.stop):
            terms = descent.step(sampler[step], peak * _one_cycle((step - steps.start + 0.5) / len(steps)))
            count = (step - steps.start) % _REPORT_EVERY + 1
            if any(reporters) and (count == _REPORT_EVERY or step + 1 == steps.stop):
                descent.learner.write_back()
                state = partial(descent.state, step + 1)
                for i, (q, reporter) in enumerate(zip(qs, reporters, strict=True)):
                    scalars = {f"loss/{name}": float(value.flatten()[i]) for name, value in terms.items()}
                    reporter(stage.loss, (step + 1) / total, q, scalars, steps=count, state=state)
        descent.learner.write_back()
    for q in qs:
        q.eval().zero_grad()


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


class _Descent:
    def __init__(self, learner: Single | Population, settings: Minibatch, rate: float) -> None:
        self.learner, self.on_gpu = learner, learner.parameters[0].is_cuda
        self.optimizer = _optimizer(settings.optimizer, learner.parameters, rate)
        capturable = self.on_gpu and ranks.count() == 1 and self.optimizer.defaults.get("capturable")
        self.update = graphed(self._update) if capturable else self._update

    def step(self, windows: Windows, rate: float) -> dict[str, Tensor]:
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        return self.update(windows)

    def _update(self, windows: Windows) -> dict[str, Tensor]:
        share = windows[ranks.rank() :: ranks.count()] if ranks.count() > 1 else windows
        terms = self.learner.terms(share)
        first, *others = terms.values()
        loss = sum(others, start=first)
        gradients = torch.autograd.grad(
            loss.sum() if loss.dim() else loss, self.learner.parameters, materialize_grads=True
        )
        if share is not windows:
            flat = ranks.add_up(torch.cat([each.flatten() for each in gradients]) * (len(share) / len(windows)))
            parts = flat.split([each.numel() for each in gradients])
            gradients = tuple(part.view_as(each).to(each.dtype) for part, each in zip(parts, gradients, strict=True))
        for parameter, gradient in zip(self.learner.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self.optimizer.step()
        return {name: value.detach() for name, value in terms.items()}

    def state(self, step: int) -> State:
        moments = {
            f"{index}.{name}": torch.as_tensor(value)
            for index, entries in self.optimizer.state_dict()["state"].items()
            for name, value in entries.items()
            if value is not None
        }
        state = {"step": torch.tensor(step), "random": torch.get_rng_state()}
        return state | prefixed("learner.", self.learner.tensors()) | prefixed("optimizer.", moments)

    @torch.no_grad()
    def load(self, state: State) -> None:
        saved = under("learner.", state)
        for name, value in self.learner.tensors().items():
            if name not in saved or saved[name].shape != value.shape:
                raise InputError("The run to resume was learning a Q-function of another shape. Start a new run.")
            value.copy_(saved[name])
        moments = {i: under(f"optimizer.{i}.", state) for i in range(len(self.learner.parameters))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        torch.set_rng_state(state["random"])


def _loss(q: QFunction, objective: Objective) -> Loss:
    if objective.loss == "galerkin":
        return GalerkinLoss(q)
    return LOSSES[objective.loss](q, **({} if objective.kappa is None else {"kappa": objective.kappa}))


def _optimizer(
    kind: str | Callable[..., torch.optim.Optimizer], parameters: list[Tensor], rate: float
) -> torch.optim.Optimizer:
    if kind == "Adam":
        on_gpu = parameters[0].is_cuda
        lr = torch.tensor(rate, device=parameters[0].device) if on_gpu else rate
        return torch.optim.Adam(parameters, lr=lr, betas=(0.9, 0.99), eps=1e-12, fused=True, capturable=on_gpu)
    if callable(kind):
        return kind(parameters, lr=rate)
    known = {name.lower(): name for name in ["Adam", "AdamW", "Adamax", "Adagrad", "NAdam", "RAdam", "RMSprop", "SGD"]}
    if kind.lower() not in known:
        raise InputError(f"The optimizer is {kind!r}. Give one of {', '.join(known.values())}.")
    name = known[kind.lower()]
    return _optimizer(name if name == "Adam" else getattr(torch.optim, name), parameters, rate)


def _one_cycle(done: float) -> float:
    return min(done / 0.05, 1) * (1 + math.cos(math.pi * done)) / 2
