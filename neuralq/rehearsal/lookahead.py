"""A network that rehearses: it runs many copies of the surrogate, and is fitted to what a few steps ahead show.

J's target is the λ-return along each run. H's is the cost of a few inputs around the policy's, each followed a step on.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from neuralq.losses.objectives import huber
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.own_module import training
from neuralq.rehearsal.world import World
from neuralq.solvers.descent import Descent
from neuralq.solvers.matrix_gain import MatrixGain
from neuralq.solvers.progress import Reporter, State
from neuralq.solvers.solver import Outcome, Solver, Task
from neuralq.solvers.steadying import unsteady
from neuralq.threads import threads_for

_RUNS, _DEPTH = 256, 8  # each lesson gives as many minibatches as it has steps
_TRACE = 0.9  # λ
_LEARNING_RATE = 1e-2
_LIFE, _LIFE_AT_GOAL = 60, 20  # the mean steps of a run, before it starts afresh
_LOW = 0.04  # of J's usual variation: a height above the floor that counts as the goal
_FINE = 0.2, 0.03  # of the same, at first and at last: J's errors count relative to its height plus this
_PROBE = 0.25  # of the world's scale of inputs
_DITHER = 0.2, 0.03  # the same, for the noise on the inputs at first and at last
_FLAT = 0.6  # of the cost's usual variation: H's errors count relative to its own variation plus this
_MOST_CHOICES = 8
_INPUT_WEIGHT = 0.4  # of the loss on H's dependence on the input, beside J's
_REPORT_EVERY = 12  # lessons


class Lesson(NamedTuple):
    """States and inputs to try there; what J and H should be; and how much each error counts."""

    x: Tensor
    probes: Tensor
    value: Tensor
    heights: Tensor
    value_weight: Tensor
    height_weight: Tensor


@dataclass(frozen=True)
class Lookahead(Solver):
    """With a `teacher`, the targets are that one's, and the network only has to match them."""

    name = "lookahead"
    is_gradual = True

    world: World
    steps: int | None = None
    teacher: QFunction | None = None

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return "galerkin"

    def settings(self) -> dict[str, object]:
        return {"steps": self.steps, "learning_rate": _LEARNING_RATE}

    def learn(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        """The curvature in the input is shown directly, so it needs no steadying."""
        unsteady(q)
        return self.solve(q, task, reporter)

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        pupil, lessons = (
            _Pupil(q, self.teacher or q, self.world, task.seed),
            math.ceil((self.steps or usual_steps(self.world)) / _DEPTH),
        )
        descent, first = Descent(pupil, MatrixGain, None, _LEARNING_RATE, lessons * _DEPTH), 0
        if task.resume:
            descent.load(task.resume, int(task.resume["step"]))
            pupil.generator.set_state(task.resume["generator"])
            first, reporter.step = descent.taken // _DEPTH, reporter.step + descent.taken
        with threads_for(_RUNS * sum(each.numel() for each in q.parameters())):
            for number in range(first, lessons):
                pupil.prepare(number / lessons)
                for places in torch.randperm(_RUNS * _DEPTH, generator=pupil.generator).split(_RUNS):
                    terms = descent.step(places, number < lessons * 2 // 3)
                count = number % _REPORT_EVERY + 1
                if reporter and (count == _REPORT_EVERY or number + 1 == lessons):
                    scalars, state = descent.scalars(terms, 0), partial(_state, descent, pupil)
                    reporter(self.name, (number + 1) / lessons, q, scalars, steps=count * _DEPTH, state=state)
        q.zero_grad()
        # A smooth J rounds off the teacher's ridges, and its own policy costs a little more.
        if self.teacher is not None:
            q.domain.overrating = self.world.overrating(q)
        return Outcome()


def usual_steps(world: World) -> int:
    return 280 * min(world.model.n + 3 * len(world.model.inputs), 10)


class _Pupil:
    """The runs, and the loss on the lesson that they last gave. The surrogate steps on the CPU, wherever `q` is."""

    can_replay = False

    def __init__(self, q: QFunction, teacher: QFunction, world: World, seed: int) -> None:
        self.q, self.teacher, self.world, self.generator = q, teacher, world, torch.Generator().manual_seed(seed)
        self.parameters: list[Tensor] = [each for each in q.parameters() if each.requires_grad]
        self.x = world.starts(_RUNS, self.generator)
        domain = q.domain
        self.floor, self.value_scale, self.cost_scale = map(
            float, (domain.floor, domain.value_scale, domain.cost_scale)
        )
        self.lowest = self.floor if domain.problem.knows_cost else float(domain.lowest)

    @torch.no_grad()
    def prepare(self, done: float) -> None:
        world, x, path = self.world, self.x, []
        for _ in range(_DEPTH):
            value, best = self._ask(x)
            rows = world.move(x, u := self._dithered(best, _falling(_DITHER, done)))
            path.append((rows, value, best, u))
            x = rows[-1] + world.noise(_RUNS, self.generator)
        rows, values, best, applied = map(torch.stack, zip(*path, strict=True))
        states, (costs, onward) = rows[:, 0], world.price(rows.transpose(0, 1), applied)
        costs, last = costs + world.charge(states, applied), self._ask(x)[0]
        targets, following = values.clone(), last
        for k in reversed(range(_DEPTH * (self.teacher is self.q))):
            targets[k] = costs[k] + onward[k] * following
            following = values[k].lerp(targets[k], _TRACE)
        alive = torch.cat([torch.ones_like(onward[:1]), (onward / world.fade).cumprod(0)])
        probes, tried = self._probes(best), slice(None, None, 2)  # neighbouring states show much the same
        heights, height_weight = torch.zeros_like(probes[..., 0]), torch.zeros_like(values)
        followed = self._followed(states[tried, :, None].expand(*probes[tried].shape[:-1], -1), probes[tried])
        heights[tried] = (followed - followed.mean(-1, keepdim=True)) / world.duration
        height_weight[tried] = 1 / (heights[tried].std(-1) + _FLAT * self.cost_scale)
        weights = 1 / ((values - self.floor).clamp(min=0) + _falling(_FINE, done) * self.value_scale), height_weight
        parts = world.seen(states), probes, targets, heights, *(alive[:-1] * each for each in weights)
        self.lesson = Lesson(*(each.flatten(0, 1).nan_to_num(0, 0, 0).to(self.q.domain.low) for each in parts))
        life = torch.where(last < self.floor + _LOW * self.value_scale, _LIFE_AT_GOAL, _LIFE)
        goes_on = torch.rand(_RUNS, generator=self.generator) < alive[-1] * (1 - _DEPTH / life)
        goes_on &= world.excess(x).amax(-1) < 1
        self.x = x.where(goes_on[:, None], world.starts(_RUNS, self.generator))

    def terms(self, places: Tensor, trains: bool) -> dict[str, Tensor]:
        lesson = Lesson(*(each[places] for each in self.lesson))
        with training(trains):
            value, dependence = self.q.parts(lesson.x[:, None])
        errors = dependence.at(lesson.probes) - lesson.heights
        errors = (errors - errors.mean(-1, keepdim=True)) * lesson.height_weight[:, None]
        return {
            "value": huber((value[:, 0] - lesson.value) * lesson.value_weight).mean(),
            "advantage": _INPUT_WEIGHT * huber(errors).mean(),
        }

    def follow(self, updates: int) -> None:
        """The targets stand still through a lesson."""

    def tensors(self) -> dict[str, Tensor]:
        weights = {name: each for name, each in self.q.state_dict().items() if not name.startswith("domain.")}
        return weights | {"runs": self.x}

    def _ask(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's J and input."""
        value, dependence = self.teacher.parts(self.world.seen(x).to(self.teacher.domain.low))
        return value.cpu().double().clamp(min=self.lowest), dependence.policy().cpu().double()

    def _followed(self, x: Tensor, u: Tensor) -> Tensor:
        """The cost to go under this input, then the policy's, and then as J has it."""
        x, cost, onward = self.world.step(x, u)
        if self.teacher is not self.q:
            return cost + onward * self._ask(x)[0]
        x, later, further = self.world.step(x, self._ask(x)[1])
        return cost + onward * (later + further * self.q.value_of(self.world.seen(x).to(self.q.domain.low)).cpu())

    def _dithered(self, u: Tensor, size: float) -> Tensor:
        inputs = self.world.domain.inputs
        if inputs.finite:
            others = inputs.choices[torch.randint(len(inputs.choices), u.shape[:-1], generator=self.generator)]
            return others.where(torch.rand(len(u), 1, generator=self.generator) < size, u)
        return u + size * self.world.input_scale * torch.randn(u.shape, generator=self.generator, dtype=u.dtype)

    def _probes(self, u: Tensor) -> Tensor:
        """`[..., probes, m]`: the choices, or the policy's input and a step each way along axes that turn at random."""
        inputs, (low, high), m = self.world.domain.inputs, self.world.input_range, u.shape[-1]
        if inputs.finite:
            picks = torch.rand(*u.shape[:-1], len(inputs.choices), generator=self.generator).argsort()
            return inputs.choices[picks[..., :_MOST_CHOICES]]
        axes = torch.linalg.qr(torch.randn(len(u), 1, m, m, generator=self.generator, dtype=u.dtype)).Q
        # Some look twice as far. Across a ridge in J, small steps would keep the policy on the wrong side.
        reach = _PROBE * self.world.input_scale * (1 + (torch.arange(u.shape[-2]) % 4 == 0))[:, None]
        offsets = reach[:, None] * torch.cat([0 * axes[..., :1, :], axes, -axes], -2)
        return u.clamp(low + reach, high - reach)[..., None, :] + offsets


def _falling(ends: tuple[float, float], done: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** done


def _state(descent: Descent, pupil: _Pupil) -> State:
    return descent.state() | {"step": torch.tensor(descent.taken), "generator": pupil.generator.get_state()}
