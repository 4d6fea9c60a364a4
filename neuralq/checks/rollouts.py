"""Running a controller on the surrogate from logged states: with noise for its cost, and on the siblings without."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from neuralq.checks.course import Chunk, Course
from neuralq.data.motion import state_change
from neuralq.data.regression import centre_and_scale
from neuralq.memory.history import History
from neuralq.memory.memory import Memory
from neuralq.plants.rollout import Law
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.design import Design, Designer
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.linear import LinearLaw, Loop
from neuralq.surrogates.surrogate import Surrogate

_RUNS = 8  # for each model
_NOISY = 16  # groups of as many runs that give the cost
_LONGEST = 6_000  # rows
_WIDE = 0.5  # of a signal's spread: a swing of an input or a measurement that is no mere hunting
STRAYS = 0.12  # the share of runs that may go wrong: those of one sibling in ten, which is a standard error off
_STILL = 0.003  # of a signal's spread: a smaller ripple counts as rest


@dataclass(frozen=True)
class Subject:
    """What is run. `act` takes (measurement, kept); `free` is the same without limits.

    `in_convoy` gives its runs from (x, kept), where they are made in a batch with those of others.
    """

    memory: Memory
    act: Law
    free: Law
    at_rest: Callable[[Tensor], Tensor]
    is_linear: bool
    in_convoy: Callable[[Tensor, Tensor], Iterator[Chunk]] | None = None


@dataclass(frozen=True)
class Runs:
    """How a controller did.

    Attributes:
        cost: the mean from logged states.
        swinging, escaped: the shares of runs that never came to rest, and that ran away where the log came back.
        rests: where runs on the estimate itself ended, as (x, kept, u): the cheapest, and any other far from it.
        finished: whether those runs all came to a terminal state, so that there is no rest to look at.
        doubt: for a nonlinear model of measured states, how far its siblings part on the way, over how far it moves.
        lost: the share that ran away on the estimate itself, where no sibling's error excuses it.
    """

    cost: float
    swinging: float
    escaped: float
    rests: list[tuple[Tensor, Tensor, Tensor]]
    finished: bool = False
    doubt: float | None = None
    lost: float = 0.0


class Bench:
    """Every controller meets the same starts and the same noise."""

    def __init__(self, designer: Designer, domain: Domain, endings: Endings | None) -> None:
        self.designer, self.domain, self.found, self.endings = designer, domain, designer.identified, endings
        self.model = model = designer.model
        self.n, self.fade = model.n, math.exp(-designer.exposure)
        self.floor = min(float(domain.floor), endings.last_cost if endings else math.inf)  # an ending may be a reward
        self.heights = domain.cost(model.starts, domain.cost.goal[self.n :])
        order, groups = self.heights.argsort(), len(model.witness)

        def spread_over(count: int) -> Tensor:
            """Starts at even quantiles of the cost, dealt out so that each group gets the whole range."""
            return (
                order[((torch.arange(count * _RUNS) + 0.5) * len(order) / (count * _RUNS)).long()].view(_RUNS, count).T
            )

        self.picks = torch.cat([spread_over(_NOISY), spread_over(groups)])
        self.chunk = min(max(50, round(8 * model.pace)), _LONGEST // 8)
        self.needed = max(12 * self.chunk, 150 * model.pace)  # rows, for runs that neither rest nor escape
        weights = torch.cat([model.witness[:1].expand(_NOISY, -1, -1), model.witness])
        # Under total cost, noise would make every cost infinite.
        loud = (torch.arange(len(weights)) < _NOISY * (self.fade < 1)).double()[:, None, None]
        self.course = Course(model, endings, weights, loud, self.chunk)

    @property
    def numbers(self) -> int:
        """At most, in the runs of one controller."""
        return round(min(self.needed, _LONGEST)) * self.picks.numel() * len(self.model.centre)

    def run(self, subject: Subject, cost_only: bool = False) -> Runs:
        model, n, designer = self.model, self.n, self.designer
        goal, kept = (designer.x, subject.at_rest(designer.x[:n]), designer.u), self.recall(subject.memory)
        # Whether the cost to go is known wherever no limit binds.
        extends = model.is_linear and designer.is_quadratic and self.endings is None
        if extends and subject.is_linear and not self.domain.inputs.limited:
            return Runs(self._denoised(self._to_go(subject, goal, model.starts, kept).mean()), 0.0, 0.0, [goal])
        x, kept = self._starts(subject, kept, _NOISY if cost_only else len(self.picks))
        chunks = subject.in_convoy(x, kept) if subject.in_convoy else self.course.chunks(subject.act, x, kept)
        costs, fading, quiet, doubt = x.new_zeros(_NOISY, _RUNS), 1.0, list[Tensor](), None
        while len(quiet) * self.chunk < min(self.needed, _LONGEST):
            path, u, kept = next(chunks)
            doubt = doubt if quiet or cost_only else self._doubt(path[:, :_NOISY], u[:, :_NOISY])
            x, y = path[-1], self.domain.cost.near_goal(path[..., :n])
            now, then = (self.domain.cost(each[:, :_NOISY], u[:, :_NOISY]) for each in (y[:-1], y[1:]))
            price = self._price(y[-1])
            stopped = ((path[1:] == path[:-1]).all(-1) & ~price.isnan())[:, :_NOISY]
            rates = torch.where(stopped, (1 - self.fade) * price[:_NOISY], model.period * (now + self.fade * then) / 2)
            costs += fading * torch.tensordot(self.fade ** torch.arange(self.chunk).double(), rates, 1)
            fading, escaped = fading * self.fade**self.chunk, self._has_escaped(y[-1]) & price.isnan()
            quiet.append(torch.cat([y[1:, _NOISY:], u[:, _NOISY:]], -1))
            if self._has_ended(quiet, u, escaped, extends and subject.is_linear, fading, cost_only):
                quiet = []
                break
        if extends and self._within_limits(u[:, :_NOISY]):
            ends = x[:_NOISY].flatten(0, 1), kept[:_NOISY].flatten(0, 1), u[-1, :_NOISY].flatten(0, 1)
            near = goal if subject.is_linear else (ends[0].mean(0), ends[1].mean(0), ends[2].mean(0))
            costs += fading * self._to_go(subject, near, *ends[:2]).view_as(costs)
            quiet *= self.needed <= _LONGEST and not subject.is_linear  # or they are only slow
        elif self.fade < 1:
            costs += fading / (1 - self.fade) * rates[self.chunk // 2 :].mean(0)
        back = self._came_back[self.picks[: len(x)]]
        # To end is to fail if going on at the log's usual cost would have been cheaper.
        failed = escaped | ((1 - self.fade) * price > model.period * self.heights.mean())
        surely, perhaps = (
            float((failed & back)[part].sum() / back[part].sum().clamp(min=1))
            for part in (slice(_NOISY), slice(_NOISY, None))
        )
        if cost_only:
            return Runs(self._denoised(costs.mean()), 0.0, surely, [], lost=surely)
        # A run that leaves the data has a cost that the surrogate cannot know. It counts as an escape instead.
        known = ~escaped[:_NOISY] | (escaped[:_NOISY].double().mean() > 0.5)
        restless = 0.0
        if quiet:
            swings = swinging(torch.cat(quiet), n, stillness(model), designer.spread)
            restless = float((swings & ~escaped[_NOISY:]).double().mean())
        rests = self._rests(x, kept, u[-1], escaped | ~price.isnan())
        finished = bool((~price[_NOISY].isnan()).all())
        return Runs(self._denoised(costs[known].mean()), restless, max(surely, perhaps), rests, finished, doubt, surely)

    def _doubt(self, path: Tensor, inputs: Tensor) -> float | None:
        """Each sibling replays a piece of each run, as long as it takes the log to move by half its spread.

        The loop at rest may be well known, while the way there leads through states that the log never met.
        """
        model, path, inputs = self.model, path.flatten(1, 2), inputs.flatten(1, 2)
        if model.is_linear or model.partial:
            return None
        runs, length = torch.arange(path.shape[1]), min(math.ceil(model.pace), self.chunk // 2)
        firsts = runs * 7 % min(self.chunk - length, 5 * length)
        x = path[firsts, runs].expand(len(model.witness), -1, -1)
        for k in range(length):
            x = model.advance(x, inputs[firsts + k, runs].expand(len(x), -1, -1), model.witness)
        gaps = ((x[1:] - x[0])[..., : self.n] / model.spread[: self.n]).square().mean(0).sqrt().amax(-1)
        followed = self._price(path[firsts + length, runs, : self.n]).isnan() & ~self._has_escaped(x[0, :, : self.n])
        return float((gaps * followed).nan_to_num(math.inf).quantile(1 - 2 * STRAYS, interpolation="lower")) / 0.5

    def _price(self, y: Tensor) -> Tensor:
        """Of the ending at which a run has stopped; NaN for one that goes on."""
        return self.endings.price(y) if self.endings else torch.full_like(y[..., 0], math.nan)

    def _starts(self, subject: Subject, kept: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        """Some quiet runs begin at rest, as at switching on. With more outputs than inputs, few places allow that."""
        model, inputs, n = self.model, self.domain.inputs, self.n
        x, kept = model.starts[self.picks[:groups]], kept[self.picks[:groups]]
        if model.partial and groups > _NOISY:
            cold = slice(0, None if n <= len(model.inputs) else 1, 2)
            x[_NOISY:, cold] = model.whole_state(x[_NOISY:, cold, :n], inputs.lower, inputs.upper)
            kept[_NOISY:, cold] = subject.at_rest(x[_NOISY:, cold, :n])
        return x, kept

    def _has_escaped(self, y: Tensor) -> Tensor:
        """Whether it is farther from the data than they are wide."""
        model = self.model
        return ~(((y - (model.low + model.high) / 2).abs() <= 1.5 * model.width) | ~self._charged).all(-1)

    def are_apart(self, x: Tensor, other: Tensor) -> bool:
        """Whether two states are different operating points."""
        gap = state_change(x[: self.n], other[: self.n], self.model.is_angle) / self.model.spread[: self.n]
        return bool((gap.abs() * (self._charged | self.model.circles)).max() > _WIDE)

    def recall(self, memory: Memory) -> Tensor:
        """What a controller would have kept on reaching each start."""
        return memory.recall(self.found.rows, self.found.places, self.model.is_angle)

    def law_near(self, subject: Subject, y: Tensor, kept: Tensor) -> LinearLaw:
        spread = torch.cat([self.model.spread[: self.n], centre_and_scale(self.recall(subject.memory))[1]])
        return LinearLaw.near(subject.free, y, kept, 0.02 * spread)

    def of_design(self, design: Design) -> Subject:
        memory, inputs, is_angle = design.teacher.memory, self.domain.inputs, self.model.is_angle

        def act(y: Tensor, kept: Tensor, limited: bool = True) -> tuple[Tensor, Tensor]:
            x = memory.state(self.domain.cost.near_goal(y), kept, is_angle)
            u = design.policy(x).clamp(inputs.lower, inputs.upper) if limited else design.policy(x)
            return u, memory.keep(x, u, kept, is_angle)

        def at_rest(y: Tensor) -> Tensor:
            return memory.at_rest(y, self.designer.u.expand(*y.shape[:-1], -1), is_angle)

        return Subject(memory, act, lambda y, kept: act(y, kept, False), at_rest, True)

    @cached_property
    def idle_cost(self) -> float:
        """Of holding the input that costs least at the goal."""
        inputs, goal = self.domain.inputs, self.domain.cost.goal
        u = (
            inputs.choices[self.domain.cost(goal[: self.n], inputs.choices).argmin()]
            if inputs.finite
            else goal[self.n :]
        )

        def act(y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            return u.expand(*y.shape[:-1], -1), kept

        return self.run(Subject(History(), act, act, lambda y: y[..., :0], True), cost_only=True).cost

    def _has_ended(
        self, quiet: list[Tensor], u: Tensor, escaped: Tensor, linear: bool, weight: float, cost_only: bool
    ) -> bool:
        """Whether the rest of the runs is known: they are still, or lost, or linear from here on."""
        if linear and self._within_limits(u):
            return True
        if cost_only:
            return weight < 0.03 or bool(escaped.double().mean() > 0.5)
        late, lately = quiet[-1][self.chunk // 2 :, ..., : self.n], torch.cat(quiet[-2:])
        still = (late.amax(0) - late.amin(0) <= stillness(self.model)).all(-1)
        hunting = (lately.amax(0) - lately.amin(0) <= _WIDE / 2 * self.designer.spread).all(-1) & (len(quiet) >= 4)
        return bool((still | hunting | escaped[_NOISY:]).double().mean() > 1 - STRAYS)

    def _rests(self, x: Tensor, kept: Tensor, u: Tensor, escaped: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        ends = [each[_NOISY][~escaped[_NOISY]] for each in (x, kept, u)]
        if not len(ends[0]):
            return []
        order = self.domain.cost(ends[0], ends[2]).argsort()
        apart = self.are_apart(ends[0][order[0]], ends[0][order[-1]])
        return [(ends[0][i], ends[1][i], ends[2][i]) for i in order[[0, -1][: 1 + bool(apart)]]]

    def _within_limits(self, u: Tensor) -> bool:
        inputs = self.domain.inputs
        late = u[len(u) // 2 :]
        return not inputs.finite and bool(((late <= inputs.lower) | (late >= inputs.upper)).double().mean() < 0.002)

    def _to_go(self, subject: Subject, near: tuple[Tensor, Tensor, Tensor], x: Tensor, kept: Tensor) -> Tensor:
        """The exact cost from these states of the loop that is linear about `near`, by doubling the horizon."""
        model, plant, n, m = self.model, self.designer.jury.plant, self.n, len(near[2])
        loop = Loop(plant, self.law_near(subject, near[0][:n], near[1]))
        u, onward = subject.free(near[0][None, :n], near[1][None])
        after = model.advance(near[0][None], u, model.witness[0])
        step = torch.block_diag(x.new_ones(1, 1), loop.matrix())
        step[1:, 0] = torch.cat([after[0] - near[0], onward[0] - near[1]])
        signals = x.new_zeros(1 + n + m, len(step))
        signals[: 1 + n, : 1 + n] = torch.eye(1 + n)
        signals[1:, 0] = torch.cat(
            [self.domain.cost.near_goal(near[0][:n]) - self.designer.x[:n], u[0] - self.designer.u]
        )
        signals[1 + n :, 1:] = loop.input
        later = torch.cat([signals[: 1 + n] @ step, signals[1 + n :]])
        rate = self.designer.rate(n)
        value = model.period * (signals.T @ rate @ signals + self.fade * later.T @ rate @ later) / 2
        # Under total cost a goal is held only to within the fit's errors, which must not add up for ever.
        step = step * (self.fade if self.fade < 1 else 1 - 1e-4 / model.pace) ** 0.5
        for _ in range(40):
            value, step = value + step.T @ value @ step, step @ step
            if not step.abs().max() > 1e-9:
                break
        points = torch.cat([torch.ones_like(x[:, :1]), model.offsets(x) - model.offsets(near[0]), kept - near[1]], 1)
        costs = ((points @ value) * points).sum(1)
        if self.fade < 1:
            sensed = torch.cat([plant.B[0] @ loop.law.D, loop.law.B]) * model.sensor
            kicks = torch.cat([torch.nn.functional.pad(plant.surprise, (0, 0, 0, len(near[1]))), sensed], 1)
            fresh = (plant.surprise[:n] * (rate[1 : 1 + n, 1 : 1 + n] @ plant.surprise[:n])).sum() * model.period / 2
            costs = costs + self.fade / (1 - self.fade) * ((kicks * (value[1:, 1:] @ kicks)).sum() + fresh)
        return costs.nan_to_num(math.inf, math.inf, math.inf)

    def _denoised(self, cost: Tensor) -> float:
        """The sensor's noise is in the readings, but costs the plant nothing."""
        if self.fade < 1:
            scatter, curvature = self.model.scatter, self.designer.rate(self.n)[1 : 1 + self.n, 1 : 1 + self.n]
            real = scatter * (1 - self.model.sensed)
            cost = cost - self.model.period / (1 - self.fade) * (
                (scatter @ curvature * scatter).sum() - (real @ curvature * real).sum()
            )
        return float(cost.nan_to_num(math.inf).clamp(min=self.floor))

    @cached_property
    def _charged(self) -> Tensor:
        """The measurements that the cost depends on, apart from angles that go round. Others may wander."""
        y, u = self.model.starts[:64, : self.n], self.domain.cost.goal[self.n :]
        moved = (
            self.domain.cost(y[:, None] + torch.diag(self.model.spread[: self.n]), u) - self.domain.cost(y, u)[:, None]
        )
        return (moved.abs().amax(0) > 0) & ~self.model.circles

    @cached_property
    def _came_back(self) -> Tensor:
        """Whether the log went on from each start to the cheaper half of its states, so that the way back exists.

        Where episodes end, it is whether the start followed an ending, or lay in the first half of a long episode.
        """
        rows = self.found.rows
        if self.endings and rows.terminal is not None:
            lasted = rows.remaining() >= rows.ages().clamp(min=10 + round(3 * self.model.pace))
            return (rows.terminal.roll(1) | lasted)[self.found.places]
        cheap = self.domain.cost(rows.states, self.domain.cost.goal[self.n :]) <= self.heights.median()
        counts = cheap.cumsum(0)
        places, remaining = self.found.places, rows.remaining()[self.found.places]
        return counts[places + remaining] > counts[places + remaining // 2]


def stillness(model: Surrogate) -> Tensor:
    """A ripple within the sensor's noise cannot be seen."""
    return _STILL * model.spread[: model.n] + 2 * (model.scatter.norm(dim=0) * model.sensed + model.sensor)


def swinging(signals: Tensor, n: int, still: Tensor, spread: Tensor) -> Tensor:
    """Which runs of (y, u) still go widely up and down in their last third, and no less than in the third before.

    A dead zone or a coarse sensor keeps any controller hunting a little around an unstable goal, which is harmless.
    """

    def swing(part: Tensor) -> Tensor:
        return (part - part.cummin(0).values).amax(0).minimum((part.cummax(0).values - part).amax(0))

    _, before, last = map(swing, signals.tensor_split(3))
    lasting = ((last > 0.8 * before)[..., :n] & (last[..., :n] > still)).any(-1)
    return lasting & (last > _WIDE * spread).any(-1)
