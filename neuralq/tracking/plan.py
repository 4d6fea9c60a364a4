"""From tuned loops to all that a controller of moves needs: its memory, cost, guards and quadratics."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from neuralq.data.regression import thin
from neuralq.memory.tracking import Tracking
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.sums import typical_length
from neuralq.tracking.approach import Law
from neuralq.tracking.guards import Guards, Schedule, Tiers
from neuralq.tracking.lesson import Lesson
from neuralq.tracking.setting import Setting
from neuralq.tracking.tuning import Tuner, Tuning

_NOISE = 3.0  # deviations of the sensor's noise by which a first reading may be off
_SETTLED = 0.5  # of the bandwidth: the rate at which the schedule follows its signal
_SPARE, _GUARD_SPARE = 0.02, 0.005  # the overshoot that the input's limits may add, as a share of the step
_CLEAR = 3.0  # standard errors in its effect
_TIERS, _GENTLER = 10, 0.45  # the most, and the step between them in the logarithm of their speed
_FAR = 1e9  # spreads: no limit


@dataclass(frozen=True)
class Loop:
    tuner: Tuner
    found: Tuning

    @cached_property
    def bandwidth(self) -> float:
        return self.tuner.bandwidth(self.found)

    @property
    def rows(self) -> int:
        """In which it settles."""
        return math.ceil(8 / self.bandwidth) + self.tuner.surrogate.dead_time()

    @property
    def law(self) -> Law:
        found = self.found
        return Law(found.model, self.tuner.goal.gains(found.model, found.optimum), found.optimum.curvature)


@dataclass(frozen=True)
class Plan:
    """Everything is in physical units, and about the state `origin`.

    Attributes:
        departures: `[knots, x, ·]`, from x to what each local quadratic depends on.
        optimum: those quadratics.
        lesson: for any other kind of Q-function, at the middle knot.
        view, weights: as in `MoveCost`.
        frequency, response: the loop's bandwidth in radians a row, and the plant's response there, at `level`.
        rest: the inputs that hold a measurement y still, as rest[0] + y @ rest[1:].
        deaf: the disturbances that it does not answer to.
        merit: the error after a load, raised where the loop is less robust than asked. Less is better.
    """

    memory: Tracking
    schedule: Schedule
    tiers: Tiers
    guards: Guards
    origin: Tensor
    departures: Tensor
    optimum: Quadratic
    lesson: Lesson
    view: Tensor
    weights: Tensor
    discount: float
    frequency: float
    response: Tensor
    level: Tensor
    rest: Tensor
    deaf: list[str]
    merit: float


def assemble(setting: Setting, main: list[Loop], guarding: list[list[Loop]]) -> Plan:
    """There is a loop for each knot, and likewise for each guarded signal."""
    n, m, tracked, y, u = setting.n, setting.m, setting.tracked, setting.y, setting.u
    middle, period, every = main[len(main) // 2], setting.model.period, [*main, *sum(guarding, [])]  # noqa: RUF017
    heeds = _heeded(setting, middle)
    memory = _memory(setting, main, every, heeds)
    estimates = _estimates(setting, memory, every)
    guards = _guards(setting, guarding, estimates[len(main) :])
    memory.denoising = estimates[len(main) // 2][memory.filtered, tracked] * y[tracked]
    origin = u.new_zeros(memory.size)
    origin[:n], origin[memory.last_input] = setting.cost.base[:n], setting.cost.base[n : n + m]
    origin[memory.aims], departures = origin[tracked], []
    for loop, estimate in zip(main, estimates, strict=False):
        estimate[memory.aims, tracked] = -torch.diag(1 / y[tracked])
        departures.append(estimate[:, setting.goal.picks(loop.found.model)])
    own = departures[len(main) // 2]
    logged = memory.over(setting.identified.logged, setting.model.is_angle).states
    lesson = Lesson.of(setting.goal, middle.found, origin, own, logged[thin(len(logged), 8192)], u, period)
    memory.wander = lesson.wander * y[tracked]
    levels, held, speeds = (own @ setting.goal.view(middle.found.model).T).split([n, m, n], 1)
    optima = [loop.found.optimum for loop in main]
    return Plan(
        memory,
        _schedule(setting, memory, main),
        _tiers(setting, main, departures),
        guards,
        origin,
        _stacked(departures),
        Quadratic(
            _stacked([each.value[0, 1:, 1:] for each in optima]),
            _stacked([each.best[0, :, 1:] * u[:, None] for each in optima]),
            torch.stack([each.curvature[0] / u / u[:, None] for each in optima]),
        ),
        lesson,
        torch.cat([levels * y, pad(held * u, (0, len(tracked))), pad(speeds * y / period, (0, m))], 1),
        (middle.found.weight + setting.trace) / u**2,
        middle.tuner.demands.exposure / period,
        middle.bandwidth,
        torch.view_as_real(setting.response(middle.tuner.point, middle.bandwidth)).clone(),
        middle.tuner.point.level,
        setting.rest,
        [name for name, heeded in zip(setting.model.disturbances, heeds, strict=True) if not heeded],
        statistics.geometric_mean(loop.found.merit for loop in main),
    )


def _memory(setting: Setting, main: list[Loop], every: list[Loop], heeds: Tensor) -> Tracking:
    model, tracked, n, scale = setting.model, setting.tracked, setting.n, setting.y[setting.tracked]
    transition = torch.block_diag(*(loop.found.observer.transition[0].T for loop in every))
    intake = torch.cat([loop.found.observer.intake[0].T for loop in every], 1)
    intake = intake * torch.cat([1 / setting.y, heeds / setting.d, 1 / setting.u])[:, None]
    intake = torch.cat([intake[:n], intake.new_zeros(len(tracked), len(transition)), intake[n:]])
    if len(main) > 1:  # the last entry of z is how far the schedule's signal has lately come
        fade = math.exp(-_SETTLED * max(loop.bandwidth for loop in main))
        transition, intake = torch.block_diag(transition, intake.new_tensor([[fade]])), pad(intake, (0, 1))
        intake[_place(setting), -1] = fade
    slowest, settling = float(torch.linalg.eigvals(transition).abs().max()), max(loop.rows for loop in main)
    depth = max(1, min(math.ceil(3 / max(1 - slowest, 1e-6)), settling, typical_length(setting.identified.rows) // 8))
    memory = Tracking(
        n, setting.m, tracked, model.disturbances, len(transition), depth, settling, bool(model.is_angle.any())
    )
    memory.transition, memory.intake, memory.origin = transition.contiguous(), intake, setting.cost.base[:n].clone()
    if tracked:
        quickest = min(main, key=lambda loop: loop.rows)
        memory.lead = quickest.law.lead(tracked, quickest.bandwidth) * scale / scale.repeat(2)[:, None]
        memory.reach = scale * scale.new_tensor([_reach(setting, main, output, _SPARE) for output in tracked])
        memory.lowest, memory.highest = setting.limits[:, tracked]
        memory.noise = _NOISE * setting.noise[tracked]
    return memory


def _estimates(setting: Setting, memory: Tracking, loops: list[Loop]) -> list[Tensor]:
    """From x to the state of each loop's model."""
    n, m, first, estimates = setting.n, setting.m, memory.filtered.start, []
    for model in (loop.found.model for loop in loops):
        estimates.append(estimate := model.A.new_zeros(memory.size, len(model.A)))
        estimate[:n, :n], estimate[memory.last_input, n : n + m] = torch.diag(1 / setting.y), torch.diag(1 / setting.u)
        estimate[first + torch.arange(len(model.seen)), model.seen] = 1
        first += len(model.seen)
    return estimates


def _reach(setting: Setting, loops: list[Loop], output: int, spare: float) -> float:
    """The least over the knots."""
    reaches = [math.inf]
    for loop in loops * bool(setting.box.isfinite().any()):
        box = setting.box.clone()
        box[:2] -= loop.tuner.point.level[setting.n : setting.n + setting.m].clamp(box[0], box[1])
        reaches.append(loop.law.reach(output, box / setting.u, loop.rows, spare, loop.tuner.demands.charges_moves))
    return min(reaches)


def _tiers(setting: Setting, main: list[Loop], departures: list[Tensor]) -> Tiers:
    """A loop survives its moves being cut to a certain share. Its J bounds every move that it will yet ask for."""
    tiers, goal, rates, tables, curvatures = Tiers(), setting.goal, setting.box[2] / setting.u, [], []
    if not rates.isfinite().any() or not any(loop.law.weakest(goal.picks(loop.found.model)) for loop in main):
        return tiers
    for loop, own in zip(main, departures, strict=True):
        model, tuner, picks = loop.found.model, loop.tuner, goal.picks(loop.found.model)
        speeds = math.log(loop.bandwidth) + _GENTLER * (2 - torch.arange(_TIERS, dtype=own.dtype))
        added = torch.cat([speeds[:1] * 0, tuner.weights(goal, speeds.clamp(min=tuner.slowest))])
        optima = goal.optimum(model, loop.found.weight + added, tuner.demands.exposure, 1.0)
        rows = []
        for i, gains in enumerate(goal.gains(model, optima)[:-1]):
            values, axes = torch.linalg.eigh(optima.value[i, 1:, 1:])
            values = values.clamp(min=1e-10 * values[-1])
            asked = ((optima.best[i, :, 1:] @ axes / values.sqrt()).norm(dim=1) / rates).max()
            root = axes * values.sqrt() * asked * Law(model, gains[None], optima.curvature[i, None]).weakest(picks)
            slope = -2 * (optima.curvature[i + 1] @ optima.best[i + 1, :, 1:]).T / setting.u
            rows.append(own @ torch.cat([slope, root], 1))
        tables.append(torch.stack(rows, 1))
        curvatures.append(2 * optima.curvature[1:] / setting.u / setting.u[:, None])
    width = max(each.shape[-1] for each in tables)
    tiers.table = torch.stack([pad(each, (0, width - each.shape[-1])) for each in tables], 1)
    tiers.curvatures = torch.stack(curvatures)
    return tiers


def _guards(setting: Setting, guarding: list[list[Loop]], estimates: list[Tensor]) -> Guards:
    guards, guarded, kept, own = Guards(), setting.guarded, setting.n + setting.m, iter(estimates)
    if not guarded:
        return guards
    guards.table = setting.y.new_zeros(1 + len(estimates[0]), len(guarding[0]), len(guarded), 3 + setting.m)
    guards.lowest, guards.highest = (setting.limits / setting.y)[:, guarded].clamp(-_FAR, _FAR)
    guards.reach = setting.y.new_zeros(len(guarded))
    for i, (output, loops) in enumerate(zip(guarded, guarding, strict=True)):
        guards.reach[i] = _reach(setting, loops, output, _GUARD_SPARE)
        for table, law in zip(guards.table[:, :, i].unbind(1), (loop.law for loop in loops), strict=True):
            gains, estimate = law.gains[0], next(own)
            direction = normalize(-law.curvature[0] @ gains[:, output], dim=0, eps=1e-300)
            table[1:, 0], table[1:, 1] = estimate[:, output], estimate[:, kept:] @ (direction @ gains[:, kept:])
            table[0, 2], table[0, 3:] = -direction @ gains[:, output], direction / setting.u
    return guards


def _schedule(setting: Setting, memory: Tracking, main: list[Loop]) -> Schedule:
    schedule = Schedule()
    schedule.knots = torch.stack([loop.tuner.point.level[setting.points.variable] for loop in main])
    schedule.reading = schedule.knots.new_zeros(memory.size, 1)
    if len(main) > 1:
        schedule.reading[_place(setting)], schedule.reading[memory.filtered.stop - 1] = 1, -1
    return schedule


def _place(setting: Setting) -> int:
    """Of the schedule's signal in x, which begins with y, the set points, the disturbances and the last input."""
    first, count = setting.n + len(setting.tracked), len(setting.d)
    places = [*range(setting.n), *range(first + count, first + count + setting.m), *range(first, first + count)]
    return places[setting.points.variable]


def _heeded(setting: Setting, loop: Loop) -> Tensor:
    """Which disturbances the log shows well enough that answering them helps, on the witness and its siblings."""
    tuner, n, m, driving = loop.tuner, setting.n, setting.m, torch.cat([setting.u, setting.d])
    if not len(setting.d):
        return setting.d
    law = tuner.law(loop.found)
    plants = tuner.point.witness.response(tuner.circle)[..., : len(driving)] * driving / setting.y[:, None]
    closing = torch.linalg.inv_ex(torch.eye(n) - plants[..., :m] @ law[..., :n]).inverse

    def error(upset: Tensor) -> Tensor:
        felt = (closing @ upset)[:, :, setting.watched].abs() / (tuner.circle - 1).abs()[:, None, None]
        return torch.trapezoid(felt.square().sum(2).mean(0), tuner.frequencies, dim=0)

    unanswered, doubt = error(plants[..., m:]), error(plants[..., m:] - plants[:1, ..., m:])
    answered = error(plants[..., m:] + plants[..., :m] @ law[..., n:])
    return ((answered < unanswered) & (unanswered > _CLEAR**2 * doubt)).double()


def _stacked(matrices: list[Tensor]) -> Tensor:
    """Filled out with zeros."""
    rows, columns = (max(each.shape[i] for each in matrices) for i in (0, 1))
    return torch.stack([pad(each, (0, columns - each.shape[1], 0, rows - len(each))) for each in matrices])
