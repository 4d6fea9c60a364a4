"""What a network does with each block of samples: one step, on that block alone."""

import copy

import torch
from torch import Tensor

from neuralq.data.rows import Rows
from neuralq.losses.objectives import emphasis, huber
from neuralq.losses.smoothed import SmoothedResidual
from neuralq.losses.target import follow
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.descent import make_optimizer
from neuralq.solvers.matrix_gain import MatrixGain
from neuralq.solvers.minibatch import loss_for
from neuralq.solvers.sampler import window_length
from neuralq.solvers.solver import Objective

_RATE = 3e-3
_RISE, _SETTLING = 1_600, 16_000  # samples in which the rate rises, and after which it falls as 1/√t
_AVERAGING = 8  # the weights at time t count t⁷ in the average
_SHIFT = 20  # the first rise of the discount, over the horizon of J's scale


class Streaming:
    """Neighbouring samples pull the weights all one way, so a copy learns, and the Q-function is its average.

    Under the loss "bellman" this is SDQ(β). Its discount begins raised, which leaves the error only one root.
    """

    def __init__(self, q: QFunction, objective: Objective, is_scalar: bool, rate: float | None) -> None:
        domain, self.q, self.rate = q.domain, q, rate or _RATE
        self.learner, self.beta = copy.deepcopy(q, {id(domain): domain}), objective.beta
        self.residual = SmoothedResidual(self.learner, objective.beta or 4 * domain.rate)
        self.loss = None if objective.loss == "bellman" else loss_for(self.learner, objective)
        self.optimizer = make_optimizer("Adam" if is_scalar else MatrixGain, self.residual.trained, self.rate)
        panel = 1 if domain.signals.hold else 2
        self.span = panel if self.loss is None else -(-window_length(q, self.beta) // panel) * panel
        self.tail: Rows | None = None
        self.error: float | None = None

    @torch.inference_mode(False)
    @torch.enable_grad()
    def step(self, block: Rows, seen: int) -> None:
        rows = Rows.join([block] if self.tail is None else [self.tail, block])
        self.tail, age = rows[-self.span :], 1 + seen / _SETTLING
        if len(rows) <= self.span:
            return
        self.optimizer.zero_grad()
        (self._smoothed_error(rows, age) if self.loss is None else self._window_loss(rows)).backward()
        self.optimizer.param_groups[0]["lr"] = self.rate * min(1, seen / _RISE) / age**0.5
        self.optimizer.step()
        if self.loss is not None:
            self.loss.follow(1)
        follow(self.q, self.learner, min(1.0, _AVERAGING * len(block) / seen))

    def finish(self) -> None:
        pass

    def _smoothed_error(self, rows: Rows, age: float) -> Tensor:
        domain = self.q.domain
        smoothed, value = self.residual(rows, _SHIFT / age * domain.cost_scale / domain.value_scale)
        smoothed = smoothed / domain.cost_scale
        self.error = float(smoothed.detach().square().mean())
        each, weight = huber(smoothed * emphasis(self.q, value)), self.q.weight(rows.states[: len(value)].to(value))
        return (each if weight is None else weight * each).mean()

    def _window_loss(self, rows: Rows) -> Tensor:
        assert self.loss is not None
        firsts = torch.arange(len(rows) - self.span, device=rows.time.device)
        first, *others = self.loss.evaluate(self.q.domain.steps(rows).windows(firsts, self.span, self.beta)).values()
        return sum(others, start=first)
