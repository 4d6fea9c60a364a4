"""The domain of a Q-function whose action is the input's change: for set points, rates, disturbances and guards."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from neuralq.data.motion import spread, steps_to_move
from neuralq.data.recording import Recording, Signals
from neuralq.data.regression import centre_and_scale
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.memory.memory import Memory
from neuralq.memory.tracking import Tracking
from neuralq.problem import box_qp
from neuralq.problem.input_set import InputSet
from neuralq.problem.minimiser import BoxDependence, Dependence
from neuralq.problem.move_cost import MoveCost
from neuralq.problem.problem import Problem
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.identify import identify
from neuralq.tracking.design import TrackerDesigner
from neuralq.tracking.guards import Guards, Schedule, Tiers
from neuralq.tracking.plan import Plan

_TRUSTED = 1.5  # the RMS of the scaled state up to which a learned Q-function is believed
_PLAY = 0.1  # of an input's logged spread
_WIDEST = 12.0  # of a scaled move while learning, which keeps a poor first guess from running away


class MoveDomain(Domain):
    """Learning sees none of the limits. The policy minimises H within the input's limits and rates, and the guards.

    Attributes:
        box: the inputs' lowest, highest and largest move.
        frequency, response, level: the plant's response at the loop's bandwidth, and where, when it was designed.
    """

    box: Tensor
    frequency: Tensor
    response: Tensor
    level: Tensor
    disturbance_spread: Tensor
    memory: Tracking
    cost: MoveCost

    def __init__(
        self,
        problem: Problem,
        signals: Signals,
        period: float,
        memory: Tracking,
        pace: float,
        agents: tuple[int, ...] = (),
        separable: bool = True,
        indicators: bool = False,
    ) -> None:
        super().__init__(problem, replace(signals, hold=True), period, memory, pace)
        self.cost, self.schedule, self.guards = (
            MoveCost(problem, signals.states, signals.inputs, period),
            Schedule(),
            Guards(),
        )
        self.cost.separable, self.tiers = separable, Tiers()
        self.register_buffer("box", self.low.new_tensor(problem.box(signals.inputs, period)))
        self.inputs = InputSet(
            replace(problem, limits=dict.fromkeys(signals.inputs, (-_WIDEST, _WIDEST))), signals.inputs
        )
        for name in ("frequency", "response", "level", "disturbance_spread"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @classmethod
    def blank(cls, problem: Problem, data: Recording) -> "MoveDomain":
        """With the cost located on the log, but with nothing designed."""
        signals, rows = data.signals, data.excerpt()
        problem.check_names(signals.states, signals.inputs, signals.disturbances)
        if data.agents:
            raise InputError("Many agents cannot have set points, rates or limits on their states. Fit each alone.")
        n, m, tracked = len(signals.states), len(signals.inputs), [signals.states.index(each) for each in problem.track]
        is_angle = torch.tensor([name in problem.angles for name in signals.states])
        memory = Tracking(n, m, tracked, signals.disturbances)
        domain = cls(problem, signals, data.period, memory, steps_to_move(rows, is_angle))
        domain.low, domain.high = data.low.clone(), data.high.clone()
        centre, scale = centre_and_scale(torch.cat([rows.states, rows.inputs[:, :m]], 1))
        centre[:n] = torch.where(is_angle, rows.states.sin().mean(0).atan2(rows.states.cos().mean(0)), centre[:n])
        domain.cost.locate(centre, torch.cat([spread(rows, is_angle), scale[n:]]))
        return domain

    @classmethod
    def designed(cls, problem: Problem, data: Recording) -> "MoveDomain":
        blank = cls.blank(problem, data)
        with torch.no_grad():
            return blank.under(TrackerDesigner(identify(data, blank.cost.is_angle), blank.cost).plan_for_learning, data)

    def under(self, plan: Plan, data: Recording) -> "MoveDomain":
        """This blank domain, filled in. Its problem has the discount that was used."""
        problem, pace = replace(self.problem, discount=plan.discount), max(1.0, 0.5 / plan.frequency)
        domain = MoveDomain(problem, self.signals, self.period, copy.deepcopy(plan.memory), pace)
        domain.schedule, domain.guards, cost = copy.deepcopy(plan.schedule), copy.deepcopy(plan.guards), domain.cost
        cost.base, cost.spread, cost.goal = (
            each.clone() for each in (self.cost.base, self.cost.spread, self.cost.goal)
        )
        cost.origin, cost.view, cost.weights = plan.origin, plan.view, plan.weights
        domain.frequency, domain.response, domain.level = self.low.new_tensor(plan.frequency), plan.response, plan.level
        domain.disturbance_spread = data.excerpt().inputs.std(0)[domain.memory.m :]
        lesson = plan.lesson
        x = lesson.states(lesson.draw(4096, torch.Generator().manual_seed(0)))
        domain.inputs.scale = lesson.dither.hypot((lesson.scatter @ lesson.best.T).norm(dim=0))
        domain.inputs.lower, domain.inputs.upper = (sign * _WIDEST * domain.inputs.scale for sign in (-1, 1))
        cost.calibrate(x, x[:, :0], domain.inputs)
        domain.scaling.project(plan.origin, lesson.departures @ torch.linalg.inv(lesson.scatter))
        domain.tiers = copy.deepcopy(plan.tiers)
        domain.widen(data)
        domain.mean_weight, domain.anchor = cost.weight(x).mean().clamp(min=1e-300), plan.origin.clone()
        domain.rest = plan.rest
        domain.cost_scale = cost(x, domain.inputs.centre).std().clamp(min=1e-300)
        domain.value_scale = lesson.value
        curvature = 2 * plan.optimum.curvature[len(plan.departures) // 2].diagonal() * domain.inputs.scale.square()
        domain.curvature_scale, domain.least_curvature = curvature.mean(), 0.01 * curvature.min()
        return domain

    @property
    def size(self) -> int:
        return self.scaling.matrix.shape[1]

    @property
    def actions(self) -> list[str]:
        return [f"move({name})" for name in self.signals.inputs]

    @property
    def usual_disturbance(self) -> Tensor:
        return self.level[self.memory.n + self.memory.m :]

    @property
    def play(self) -> Tensor:
        """A move that the actuator rounds away must add up. Under a rate, each counts from what was applied."""
        return _PLAY * self.cost.spread[self.memory.n :] * self.box[2].isinf()

    def ranges(self) -> tuple[Tensor, Tensor]:
        y = self.high - self.low
        return torch.cat([y, y[self.memory.tracked], 4 * self.disturbance_spread]), 4 * self.cost.spread[len(y) :]

    def policy(self, dependence: Callable[[Tensor], Dependence], x: Tensor, limited: bool = True) -> Tensor:
        """H's slope counts from its own at rest on the set points, so that no error of learning leaves an offset.

        Beyond the states that were learned on, it grows in proportion, as a quadratic's does.
        """
        origin, scale = self.cost.origin, self.inputs.scale
        far = (self.scaling(x).square().mean(-1, keepdim=True).sqrt() / _TRUSTED).clamp(min=1)
        here, rest = dependence(origin + (x - origin) / far), dependence(origin.expand_as(x))
        assert isinstance(here, BoxDependence) and isinstance(rest, BoxDependence)
        return self.choose(x, far * (here.slope - rest.slope) / scale, here.curvature / scale / scale[:, None], limited)

    def choose(self, x: Tensor, slope: Tensor, curvature: Tensor, limited: bool) -> Tensor:
        """The move that minimises this quadratic. From beyond its limits, an input returns to them at once."""
        if not limited:
            return box_qp.minimise(slope, curvature, None, None)
        last, (lowest, highest, most) = x[..., self.memory.last_input], self.box.unbind()
        lowest, highest = lowest - last, highest - last
        lower, upper = (-most).clamp(lowest, highest), most.clamp(lowest, highest)
        slope, curvature = self.tiers.soften(x, self.cost.origin, self.schedule, slope, curvature)
        return self.guards.keep(x, self.schedule, slope, curvature, lower, upper)

    def input_for(self, x: Tensor, action: Tensor, limited: bool = True) -> Tensor:
        u = x[..., self.memory.last_input] + action
        return u.clamp(self.box[0], self.box[1]) if limited else u

    def costs_along(self, rows: Rows, setpoint: Tensor) -> Tensor:
        """The stated cost of each row of a log, under a constant set point."""
        signals, place = (
            torch.cat([rows.states, rows.inputs[:, : self.memory.m]], 1).to(self.low),
            torch.arange(len(rows)),
        )
        before, ends = place - (rows.ages() > 0).long(), place + rows.remaining()
        return self.cost.incurred(signals, signals[before], signals[ends], setpoint.to(self.low))

    def holding(self, y: Tensor) -> Tensor:
        held = self.cost.near_goal(y[..., : self.memory.n]) @ self.rest[1:] + self.rest[0]
        return held.clamp(self.box[0], self.box[1])

    def covers(self, x: Tensor) -> Tensor:
        return self.spans(x)

    def spans(self, x: Tensor) -> Tensor:
        """Whether the measurements and the set points lie in the log's range."""
        n, tracked = self.memory.n, self.memory.tracked
        wanted = [n + tracked.index(i) if i in tracked else i for i in range(n)]
        return self.in_range(x[..., :n]) & self.in_range(x[..., wanted])

    def require_match(self, data: Recording) -> None:
        self._require_signals(replace(data.signals, hold=True), data.period)

    def _goal_cost(self) -> Tensor:
        return torch.zeros_like(self.floor)


def domain_for(problem: Problem, data: Recording, history: Memory | None = None, scale_inputs: bool = True) -> Domain:
    if not problem.acts_by_moves(data.signals.states, data.signals.disturbances):
        return Domain.from_data(problem, data, history=history, scale_inputs=scale_inputs)
    if history is not None:
        raise InputError(
            "With set points, rates, disturbances or limits on measured signals, the memory is an observer of the "
            "loads, which is designed with the loop. Leave history out."
        )
    return MoveDomain.designed(problem, data)
