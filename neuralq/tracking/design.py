"""From a surrogate and a problem to all that a controller of moves needs: its memory, cost, guards and quadratics."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuralq.data.motion import change
from neuralq.errors import InputError
from neuralq.memory.tracking import Tracking
from neuralq.problem.move_cost import MoveCost
from neuralq.surrogates import riccati
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.sums import steps_of, typical_length
from neuralq.tracking.approach import Law
from neuralq.tracking.guards import Guards, Schedule
from neuralq.tracking.lesson import Lesson
from neuralq.tracking.points import Point, Points
from neuralq.tracking.tuning import Demands, Goal, Tuner, Tuning, holding

USUAL_PEAK = 1.6
_TOLERATED_PEAK = 2.0  # for the observer, beside a cost of the user's
_GUARD_PEAK = 1.8
_JITTER, _JITTER_IN_RANGE = 0.2, 0.03  # the input's RMS answer to noise, over its logged spread and over its range
_CHATTER = 0.5  # the same for its move, over the largest allowed
_HORIZONS = 5  # in the log's length, where no discount is given
_BACK_OFF = 2.0  # from a limit, in deviations of the sensor's noise
_FORESIGHT = 1.5  # of a guard, over its bandwidth: the model's errors must die out faster than it nears the limit
_NOISE = 3.0  # such deviations that a first reading may be off
_SETTLED = 0.5  # of the bandwidth: the rate at which the schedule follows its signal
_MYOPIA = 0.1  # of the bandwidth: the discount of a Q-function that is learned, where none is given
_FAR = 1e9  # spreads: no limit


@dataclass(frozen=True)
class Plan:
    """Everything is in physical units, and about the state `origin`.

    Attributes:
        departures: `[knots, x, ·]`, from x to what each local quadratic depends on.
        optimum: those quadratics.
        lesson: for any other kind of Q-function, at the middle knot.
        view, weights: as in `MoveCost`.
        frequency, response: the loop's bandwidth in radians a row, and the plant's there, at `level`.
        deaf: the disturbances that it does not answer to.
    """

    memory: Tracking
    schedule: Schedule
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
    deaf: list[str]

    @property
    def own(self) -> Tensor:
        """The departures of the middle knot."""
        return self.departures[len(self.departures) // 2, :, : len(self.lesson.A)]

    def states_at(self, departures: Tensor) -> Tensor:
        return self.origin + departures @ torch.linalg.pinv(self.own, rtol=1e-14)


@dataclass(frozen=True)
class _Local:
    tuner: Tuner
    found: Tuning

    @staticmethod
    def of(tuner: Tuner) -> "_Local":
        return _Local(tuner, tuner.tune())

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


class TrackerDesigner:
    """`cost` must have been located. Inside, each signal counts in its logged spread."""

    def __init__(self, identified: Identified, cost: MoveCost) -> None:
        self.identified, self.cost, self.problem = identified, cost, cost.problem
        self.model = model = identified.surrogate
        self.n, self.m, self.tracked = model.n, len(model.signals.inputs), cost.tracked
        self.guarded = [i for i, name in enumerate(model.states) if name in self.problem.limits]
        self.y, self.u, self.d = torch.cat([model.spread[: self.n], model.spread[-len(model.inputs) :]]).tensor_split(
            [self.n, self.n + self.m]
        )
        self.goal = Goal(self.tracked, self._form())
        charged = self.goal.form.diagonal()[: self.n] > 1e-9 * self.goal.form.diagonal().max()
        self.watched = self.tracked or charged.nonzero()[:, 0].tolist() or [0]
        self.points = Points(identified, self.watched)

    @property
    def can_schedule(self) -> bool:
        return len(self.points.along) > 1

    def plan(self, scheduled: bool = False, slack: float = 1.0) -> Plan:
        """One loop for every operating point, or one for each knot. `slack` trades speed for robustness.

        Under a schedule each loop eases into its set point, so that the input does not leap across the knots.
        """
        return self._plan(scheduled, replace(self._demands, slack=slack, eases=scheduled))

    @cached_property
    def plan_for_learning(self) -> Plan:
        """A loop that eases, and looks only a few of its own time constants ahead, is far easier to learn."""
        demands = replace(self._demands, eases=True)
        if math.isnan(self.problem.discount):
            bandwidth = _Local.of(Tuner(self.points.middle, [], self.goal, demands)).bandwidth
            demands = replace(demands, exposure=max(demands.exposure, _MYOPIA * min(bandwidth, 0.5)))
        return self._plan(False, demands)

    def _plan(self, scheduled: bool, demands: Demands) -> Plan:
        along = self.points.along
        if scheduled:
            groups = [(along[i], along[max(0, i - 1) : i] + along[i + 1 : i + 2]) for i in range(0, len(along), 2)]
            for each in self.points.across:  # the nearest knot must cope with it
                min(groups, key=lambda group: (group[0].level - each.level)[self.points.variable].abs())[1].append(each)
            main = [_Local.of(Tuner(*group, self.goal, demands)) for group in groups]
        else:
            ranked = sorted(along, key=self._strength)
            centres = {id(each): each for each in (ranked[-1], ranked[len(ranked) // 2], ranked[0])}.values()
            rivals = [(centre, [each for each in self.points.all if each is not centre]) for centre in centres]
            tuned = [(_Local.of(Tuner(*group, self.goal, demands)), group) for group in rivals]
            best, group = min(tuned, key=lambda each: each[0].found.merit)
            main, groups = [best], [group]
        return self._assemble(main, [[self._guard(group, each, demands) for group in groups] for each in self.guarded])

    def _guard(self, group: tuple[Point, list[Point]], output: int, demands: Demands) -> _Local:
        """It has its own observer. One tuned for a gentle loop is noisy, and a guard on it would trip far too soon."""
        peak = max(demands.peak, USUAL_PEAK) if demands.insists else _GUARD_PEAK
        demands = replace(self._demands, peak=peak, insists=False, charges_moves=False, kicks=False, slack=demands.slack)
        bare = _Local.of(Tuner(*group, holding(output, self.n, self.m), demands))
        return _Local.of(Tuner(*group, holding(output, self.n, self.m, _FORESIGHT / bare.bandwidth), demands))

    @cached_property
    def _demands(self) -> Demands:
        problem, model, rows = self.problem, self.model, self.identified.rows
        motion = change(rows, steps_of(rows), 1, model.is_angle).square().mean(0).sqrt()
        sensor = model.scatter.norm(dim=0).hypot(model.sensor).hypot(1e-4 * motion + 1e-9 * self.y) / self.y
        lower, upper, rates = self.box
        exposure = (problem.discount or 0.1 / model.rows / model.period) * model.period
        return Demands(
            0.995 * (problem.peak_sensitivity or (_TOLERATED_PEAK if problem.states_cost else USUAL_PEAK)),
            problem.peak_sensitivity is not None,
            sensor,
            (_JITTER_IN_RANGE * (upper - lower)).clamp(max=_JITTER),
            _CHATTER * rates,
            min(_HORIZONS / model.rows, 0.02 / model.pace) if math.isnan(exposure) else exposure,
            problem.states_cost,
        )

    @cached_property
    def box(self) -> Tensor:
        """The inputs' lowest, highest and largest move."""
        names, problem = self.model.signals.inputs, self.problem
        moves = {name: rate * self.model.period for name, rate in problem.rates.items()}
        table = [[*problem.limits.get(name, (-math.inf, math.inf)), moves.get(name, math.inf)] for name in names]
        return self.u.new_tensor(table).T / self.u

    def _strength(self, point: Point) -> float:
        return float(self.response(point, 1 / self.model.pace).abs().norm())

    def response(self, point: Point, frequency: float) -> Tensor:
        return point.lean.response(torch.exp(1j * self.u.new_tensor([frequency])))[0, 0, :, : self.m]

    def _form(self) -> Tensor:
        cost, period, n, m = self.cost, self.model.period, self.n, self.m
        scales = torch.cat([self.y, self.u, self.y / period, self.u / period])
        places = torch.tensor([*range(n + m), *range(n + m + len(self.tracked), len(cost.base))])
        spreading = torch.eye(len(cost.base), dtype=scales.dtype)[places] * scales[:, None]
        nudges = torch.cat([torch.full((n + m,), 0.25), torch.full((n + m,), 0.05)]).double()
        form = riccati.quadratic_form(lambda a: cost.stated(cost.base + a @ spreading), 0 * scales, nudges)[1:, 1:]
        values, vectors = torch.linalg.eigh(form)
        effort = form[n : n + m, n : n + m] + form[-m:, -m:]
        if self.problem.states_cost and not torch.linalg.eigvalsh(effort)[0] > 1e-14 * values[-1]:
            name = self.model.inputs[0]
            raise InputError(
                "The cost must be strictly convex in every input or its rate. Add a term such as "
                f"0.1*rate({name})**2 for each input" + (", or leave the cost out." if self.tracked else ".")
            )
        if self.problem.states_cost:  # a move must cost something of itself, if only a trace
            form = form + torch.diag(pad(1e-6 * effort.diagonal(), (2 * n + m, 0)))
        return form if values[0] >= -1e-9 * values[-1] else vectors * values.clamp(min=1e-9 * values[-1]) @ vectors.T

    def _assemble(self, locals_: list[_Local], guarding: list[list[_Local]]) -> Plan:
        n, m, tracked, middle = self.n, self.m, self.tracked, locals_[len(locals_) // 2]
        heeds = self._heeded(middle)
        every = [*locals_, *(each for loops in guarding for each in loops)]
        memory = self._memory(every, locals_, heeds)
        origin = self.u.new_zeros(memory.size)
        origin[:n], origin[memory.last_input] = self.cost.base[:n], self.cost.base[n : n + m]
        origin[memory.aims] = origin[tracked]
        estimates, first = [], memory.filtered.start
        for each in every:
            model = each.found.model
            estimate = origin.new_zeros(memory.size, len(model.A))
            estimate[:n, :n], estimate[memory.last_input, n : n + m] = torch.diag(1 / self.y), torch.diag(1 / self.u)
            estimate[first + torch.arange(len(model.seen)), model.seen] = 1
            estimates.append(estimate)
            first += len(model.seen)
        guards, estimates, departures = self._guards(guarding, estimates[len(locals_) :]), estimates[: len(locals_)], []
        memory.denoising = estimates[len(locals_) // 2][memory.filtered, tracked] * self.y[tracked]
        memory.seeding = (sum(each[memory.filtered, tracked] for each in estimates) / self.y[tracked]).T.contiguous()
        memory.noise = _NOISE * (self._demands.sensor * self.y)[tracked]
        for each, estimate in zip(locals_, estimates, strict=True):
            estimate[memory.aims, tracked] = -torch.diag(1 / self.y[tracked])
            departures.append(estimate[:, self.goal.picks(each.found.model)])
        schedule, own = self._schedule(locals_, memory), departures[len(locals_) // 2]
        y, u, speeds = (own @ self.goal.view(middle.found.model).T).split([n, m, n], 1)
        period, blank = self.model.period, origin.new_zeros(memory.size, 1)
        view = [y * self.y, u * self.u, blank.expand(-1, len(tracked)), speeds * self.y / period, blank.expand(-1, m)]
        traces = self.goal.form.diagonal()[n : n + m] + self.goal.form.diagonal()[-m:]
        return Plan(
            memory,
            schedule,
            guards,
            origin,
            _stacked(departures),
            Quadratic(
                _stacked([each.found.optimum.value[0, 1:, 1:] for each in locals_]),
                _stacked([each.found.optimum.best[0, :, 1:] * self.u[:, None] for each in locals_]),
                torch.stack([each.found.optimum.curvature[0] / self.u / self.u[:, None] for each in locals_]),
            ),
            Lesson.of(self.goal, middle.found, float((memory.wander / self.y[tracked]).mean()) / 2 if tracked else 1.0, period),
            torch.cat(view, 1),
            (middle.found.weight + 1e-6 * traces) / self.u**2,
            middle.tuner.demands.exposure / period,
            middle.bandwidth,
            torch.view_as_real(self.response(middle.tuner.point, middle.bandwidth)).clone(),
            middle.tuner.point.level,
            [name for name, heeded in zip(self.model.disturbances, heeds, strict=True) if not heeded],
        )

    def _memory(self, every: list[_Local], locals_: list[_Local], heeds: Tensor) -> Tracking:
        model, rows, tracked, n = self.model, self.identified.rows, self.tracked, self.n
        transition = torch.block_diag(*(each.found.observer.transition[0].T for each in every))
        scales = torch.cat([1 / self.y, heeds / self.d, 1 / self.u])
        intake = torch.cat([each.found.observer.intake[0].T for each in every], 1) * scales[:, None]
        if len(locals_) > 1:  # the last entry of z is what the schedule's signal has lately done
            fade = math.exp(-_SETTLED * max(each.bandwidth for each in locals_))
            column = torch.zeros_like(intake[:, :1])
            column[
                [*range(n), *range(n + len(self.d), len(intake)), *range(n, n + len(self.d))][self.points.variable]
            ] = fade
            transition, intake = (
                torch.block_diag(transition, column.new_tensor([[fade]])),
                torch.cat([intake, column], 1),
            )
        slowest, length = float(torch.linalg.eigvals(transition).abs().max()), typical_length(rows)
        settling, quickest = max(each.rows for each in locals_), min(locals_, key=lambda each: each.rows)
        depth = max(1, min(math.ceil(3 / max(1 - slowest, 1e-6)), settling, length // 8))
        turns = bool(model.is_angle.any())
        memory = Tracking(n, self.m, tracked, model.disturbances, len(transition), depth, max(8, settling // 4), turns)
        memory.transition = transition.contiguous()
        memory.intake = torch.cat([intake[:n], intake.new_zeros(len(tracked), len(transition)), intake[n:]])
        memory.origin = self.cost.base[:n].clone()
        if not tracked:
            return memory
        scale, lag = self.y[tracked], max(1, min(round(1 / quickest.bandwidth), length // 2))
        moved = change(rows, (rows.remaining() >= lag).nonzero()[:, 0], lag, model.is_angle)
        memory.wander = 3 * moved.square().mean(0).sqrt()[tracked]
        memory.lead = quickest.law.lead(tracked, quickest.bandwidth) * scale / scale.repeat(2)[:, None]
        memory.reach = scale * self._reaches(locals_, tracked)
        memory.lowest, memory.highest = self.limits[:, tracked]
        return memory

    def _reaches(self, loops: list[_Local], outputs: list[int]) -> Tensor:
        """The least over the knots."""
        reaches = []
        for each in loops:
            box = self.box.clone()
            box[:2] -= (each.tuner.point.level[self.n : self.n + self.m] / self.u).clamp(box[0], box[1])
            reaches.append([each.law.reach(i, box, each.rows) if box.isfinite().any() else math.inf for i in outputs])
        return self.u.new_tensor(reaches).amin(0)

    @cached_property
    def limits(self) -> Tensor:
        """Of each measurement, drawn in so that noise does not carry it across."""
        table = [self.problem.limits.get(name, (-math.inf, math.inf)) for name in self.model.states]
        limits = self.y.new_tensor(table).T
        margin = (_BACK_OFF * self._demands.sensor * self.y).minimum((limits[1] - limits[0]) / 8)
        return limits + margin * limits.new_tensor([[1], [-1]])

    def _guards(self, guarding: list[list[_Local]], estimates: list[Tensor]) -> Guards:
        guards, guarded, kept = Guards(), self.guarded, self.n + self.m
        if not guarded:
            return guards
        guards.table = self.y.new_zeros(1 + len(estimates[0]), len(guarding[0]), len(guarded), 3 + self.m)
        guards.lowest, guards.highest = (self.limits / self.y)[:, guarded].clamp(-_FAR, _FAR)
        reaches, own = [], iter(estimates)
        for i, (output, loops) in enumerate(zip(guarded, guarding, strict=True)):
            reaches.append(self._reaches(loops, [output]))
            for table, law in zip(guards.table[:, :, i].unbind(1), (each.law for each in loops), strict=True):
                gains, estimate = law.gains[0], next(own)
                direction = torch.nn.functional.normalize(-law.curvature[0] @ gains[:, output], dim=0, eps=1e-300)
                table[1:, 0], table[1:, 1] = estimate[:, output], estimate[:, kept:] @ (direction @ gains[:, kept:])
                table[0, 2], table[0, 3:] = -direction @ gains[:, output], direction / self.u
        guards.reach = torch.cat(reaches)
        return guards

    def _schedule(self, locals_: list[_Local], memory: Tracking) -> Schedule:
        n, schedule, variable = self.n, Schedule(), self.points.variable
        places = [
            *range(n),
            *range(memory.reading, memory.reading + self.m),
            *range(n + len(self.tracked), memory.reading),
        ]
        schedule.reading = torch.eye(memory.size, dtype=torch.float64)[:, places[variable], None].clone()
        if len(locals_) > 1:
            schedule.reading[memory.filtered.stop - 1] = -1
        schedule.knots = torch.stack([each.tuner.point.level[variable] for each in locals_])
        return schedule

    def _heeded(self, local: _Local) -> Tensor:
        """Which disturbances the log shows well enough that answering them helps, on the witness and its siblings."""
        tuner, n, m, count = local.tuner, self.n, self.m, len(self.d)
        if not count:
            return self.d
        law = tuner.law(local.found)
        plants = (
            tuner.point.witness.response(tuner.circle)[..., : m + count] * torch.cat([self.u, self.d]) / self.y[:, None]
        )
        closing = torch.linalg.inv_ex(torch.eye(n) - plants[..., :m] @ law[..., :n]).inverse

        def error(upset: Tensor) -> Tensor:
            felt = (closing @ upset)[:, :, self.watched].abs() / (tuner.circle - 1).abs()[:, None, None]
            return torch.trapezoid(felt.square().sum(2).mean(0), tuner.frequencies, dim=0)

        return (error(plants[..., m:] + plants[..., :m] @ law[..., n:]) < 0.9 * error(plants[..., m:])).double()


def _stacked(matrices: list[Tensor]) -> Tensor:
    """Filled out with zeros."""
    rows, columns = (max(each.shape[i] for each in matrices) for i in (0, 1))
    return torch.stack([pad(each, (0, columns - each.shape[1], 0, rows - len(each))) for each in matrices])
