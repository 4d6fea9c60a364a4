"""One optimizer's steps on a loss: its gradient over all ranks, its learning rate, and its state."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from neuralq.data import ranks
from neuralq.errors import InputError
from neuralq.solvers.cuda_graph import Replay, Step
from neuralq.solvers.progress import State, prefixed, under

MakeOptimizer = str | Callable[..., Any]
MakeScheduler = Callable[[Optimizer], LRScheduler]
_NAMES = ["Adam", "AdamW", "Adamax", "Adagrad", "LBFGS", "NAdam", "RAdam", "RMSprop", "SGD"]


class Learner(Protocol):
    """What an optimizer steps. A batch is anything that the ranks can share out by slicing."""

    parameters: list[Tensor]
    can_replay: bool  # whether `terms` is sure to stay on the device

    def terms(self, batch: Any, trains: bool, /) -> dict[str, Tensor]: ...

    def follow(self, updates: int) -> None: ...

    def tensors(self) -> dict[str, Tensor]: ...


class Descent:
    """`steps` steps. With no scheduler the rate rises to `rate` and falls to nothing; a line search keeps it."""

    def __init__(
        self, learner: Learner, kind: MakeOptimizer, schedule: MakeScheduler | None, rate: float, steps: int
    ) -> None:
        self.learner, self.steps, self.taken = learner, steps, 0
        self.optimizer = make_optimizer(kind, learner.parameters, rate)
        self.searches = isinstance(self.optimizer, LBFGS)
        self.peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scheduler = schedule(self.optimizer) if schedule else None
        self._replays: dict[bool, Replay] = {}
        # A graph would not see what a scheduler changes, nor a rate that is a plain number.
        first, is_fixed = learner.parameters[0], learner.can_replay and not schedule and ranks.count() == 1
        if is_fixed and first.is_cuda and self.optimizer.defaults.get("capturable"):
            self._replays = {trains: Replay(first.device) for trains in (False, True)}
            for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
                group["lr"] = torch.tensor(peak, device=first.device)

    def step(self, batch: Any, trains: bool) -> dict[str, Tensor]:
        """`trains` is the mode of a user's module."""
        update: Step = partial(self._update, trains)
        if self._replays:
            update = partial(self._replays[trains], update)
        if self.scheduler is None and not self.searches:
            self._set_rates([peak * _one_cycle((self.taken + 0.5) / self.steps) for peak in self.peaks])
        self.rate = self.optimizer.param_groups[0]["lr"]
        terms, self.taken = update(batch), self.taken + 1
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(ranks.add_up(torch.stack(list(terms.values())).sum())))
        elif self.scheduler:
            self.scheduler.step()
        return terms

    def scalars(self, terms: dict[str, Tensor], member: int) -> dict[str, float]:
        """Of the last step, for one member of a population."""
        count = next(iter(terms.values())).numel()
        gradients = [each.grad.reshape(count, -1)[member] for each in self.learner.parameters if each.grad is not None]
        return {f"loss/{name}": float(value.flatten()[member]) for name, value in terms.items()} | {
            "optimizer/learning_rate": float(self.rate),
            "optimizer/gradient_norm": float(torch.nn.utils.get_total_norm(gradients)),
        }

    def state(self) -> State:
        moments = {
            f"{index}.{name}": torch.as_tensor(value)
            for index, entries in self.optimizer.state_dict()["state"].items()
            for name, value in entries.items()
            if value is not None
        }
        rates = torch.tensor([float(group["lr"]) for group in self.optimizer.param_groups], dtype=torch.float64)
        state = {"random": torch.get_rng_state(), "rates": rates}
        return state | prefixed("learner.", self.learner.tensors()) | prefixed("optimizer.", moments)

    @torch.no_grad()
    def load(self, state: State, taken: int) -> None:
        saved, self.taken = under("learner.", state), taken
        for name, value in self.learner.tensors().items():
            if name not in saved or saved[name].shape != value.shape:
                raise InputError("The run to resume was learning a Q-function of another shape. Start a new run.")
            value.copy_(saved[name])
        moments = {i: under(f"optimizer.{i}.", state) for i in range(len(self.learner.parameters))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if self.scheduler:
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(0 if isinstance(self.scheduler, ReduceLROnPlateau) else taken):
                    self.scheduler.step()
            self._set_rates(state["rates"].tolist())
        torch.set_rng_state(state["random"])

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def _update(self, trains: bool, batch: Any) -> dict[str, Tensor]:
        evaluations: list[dict[str, Tensor]] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            loss, terms = self._differentiate(batch, trains)
            evaluations.append(terms)
            return loss

        if self.searches:
            self.optimizer.step(closure)  # type: ignore[arg-type]
            self.optimizer.state.clear()  # the curvature of one batch's loss misleads on the next
        else:
            closure()
            self.optimizer.step()
        self.learner.follow(len(evaluations))
        return evaluations[0]

    def _differentiate(self, batch: Any, trains: bool) -> tuple[Tensor, dict[str, Tensor]]:
        share = batch[ranks.rank() :: ranks.count()] if ranks.count() > 1 else batch
        terms = self.learner.terms(share, trains)
        first, *others = terms.values()
        loss = sum(others, start=first)
        loss = loss.sum() if loss.dim() else loss
        results = [loss.detach(), *torch.autograd.grad(loss, self.learner.parameters, materialize_grads=True)]
        if share is not batch:
            flat = ranks.add_up(torch.cat([each.flatten() for each in results]) * (len(share) / len(batch)))
            parts = flat.split([each.numel() for each in results])
            results = [part.view_as(each).to(each.dtype) for part, each in zip(parts, results, strict=True)]
        for parameter, gradient in zip(self.learner.parameters, results[1:], strict=True):
            parameter.grad = gradient.contiguous()
        return results[0], {name: value.detach() for name, value in terms.items()}


def make_optimizer(kind: MakeOptimizer, parameters: list[Tensor], rate: float) -> Optimizer:
    if isinstance(kind, str):
        known = {name.lower(): name for name in _NAMES}
        if kind.lower() not in known:
            raise InputError(f"The optimizer is {kind!r}. Give one of {', '.join(_NAMES)}.")
        if kind.lower() == "adam":
            on_gpu = parameters[0].is_cuda
            return torch.optim.Adam(parameters, lr=rate, betas=(0.9, 0.99), eps=1e-12, fused=True, capturable=on_gpu)
    make = getattr(torch.optim, known[kind.lower()]) if isinstance(kind, str) else kind
    if make is LBFGS:
        return LBFGS(parameters, lr=rate, line_search_fn="strong_wolfe", tolerance_grad=0, tolerance_change=1e-14)
    return make(parameters, lr=rate)


def searches_lines(kind: MakeOptimizer, q: torch.nn.Module) -> bool:
    """Whether it is L-BFGS, which takes many evaluations of a batch for each step."""
    return isinstance(make_optimizer(kind, list(q.parameters()), 1.0), LBFGS)


def _one_cycle(done: float) -> float:
    return min(done / 0.05, 1) * (1 + math.cos(math.pi * done)) / 2
