"""All that a Q-function knows apart from its weights: the problem, the signals, and scales from data."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.motion import steps_to_move
from neuralq.data.recording import CHUNK_ROWS, EXCERPT_ROWS, Recording, Signals
from neuralq.data.regression import thin
from neuralq.data.rows import Rows
from neuralq.data.windows import Steps
from neuralq.errors import InputError
from neuralq.memory.history import History
from neuralq.memory.history_choice import choose_history
from neuralq.memory.memory import Memory
from neuralq.memory.scaling import Scaling, farthest_points
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet
from neuralq.problem.minimiser import BoxDependence, Dependence, FiniteDependence
from neuralq.problem.problem import Problem
from neuralq.surrogates.design import Designer
from neuralq.surrogates.identify import identify
from neuralq.writing import typable, written_departure

_LANDMARKS = 256


class Domain(nn.Module):
    """Built by `Domain.from_data`, which every Q-function's constructor calls for you.

    Attributes:
        pace: the number of rows in which the logged state moves by half a standard deviation.
        cost_scale, value_scale: the typical variation of c and of J.
        floor: a lower bound on J, and ceiling: an upper one on the data.
        landmarks, cover: scaled states, and the distance from them within which the data lie.
        rest: the input that holds a measurement y still, as rest[0] + y @ rest[1:].
        anchor: the state at which J is zero under total cost.
        homing: where only survival is rewarded, the most that learning charges for straying from the data's middle.
        overrating: the share of J's height above the floor that is too much, as after it sank and was lifted.
        steadying: (a, b, least), if H's curvature in each scaled input is at least `least` times aJ + b, from 0 to 1.
    """

    cost_scale: Tensor
    value_scale: Tensor
    curvature_scale: Tensor
    floor: Tensor
    ceiling: Tensor
    least_curvature: Tensor
    low: Tensor
    high: Tensor
    landmarks: Tensor
    cover: Tensor
    rest: Tensor
    mean_weight: Tensor
    anchor: Tensor
    homing: Tensor
    overrating: Tensor
    steadying: Tensor

    def __init__(
        self,
        problem: Problem,
        signals: Signals,
        period: float,
        memory: Memory,
        pace: float,
        agents: tuple[int, ...] = (),
        separable: bool = True,
        indicators: bool = False,
    ) -> None:
        super().__init__()
        self.problem, self.signals, self.period, self.memory = problem, signals, period, memory
        self.pace, self.agents = pace, tuple(agents)
        self.names = memory.names(signals.states, signals.inputs)
        self.cost = Cost(problem, signals.states, signals.inputs, separable=separable)
        self.inputs = InputSet(problem, signals.inputs, indicators=indicators)
        self.scaling = Scaling()
        for name in Domain.__annotations__:
            self.register_buffer(name, torch.zeros(0 if name == "steadying" else (), dtype=torch.float64))

    @classmethod
    def from_data(
        cls, problem: Problem, data: Recording, *, history: Memory | None = None, scale_inputs: bool = True
    ) -> "Domain":
        problem.check_names(data.signals.states, data.signals.inputs)
        rows = data.excerpt()
        if not problem.knows_cost and rows.costs is None:
            raise InputError(
                "The problem has no cost. Give a formula or a function as cost, or give Q and R; or give the "
                "recording its rewards or costs."
            )
        is_angle = torch.tensor([name in problem.angles for name in data.signals.states])
        if history is None and data.signals.partial and data.agents:
            history = choose_history(rows, is_angle)
        elif history is None and data.signals.partial:
            bare = cls.from_data(problem, data, history=History())
            history = Designer(identify(data, is_angle), bare.cost, bare.inputs).memory
        indicators = InputSet(problem, data.signals.inputs).are_choices(rows.inputs[..., thin(len(rows), 4096), :])
        pace = steps_to_move(rows, is_angle)
        domain = cls(
            problem,
            data.signals,
            data.period,
            copy.deepcopy(history or History()),
            pace,
            data.agents,
            indicators=indicators,
        )
        domain._calibrate(data, scale_inputs)
        return domain

    @property
    def learns_curvature(self) -> bool:
        """A held input gives H a curvature S of order the period, beside the cost's."""
        return (
            self.signals.hold or self.memory.holds_input or not self.problem.knows_cost
        ) and not self.inputs.indicators

    @property
    def rate(self) -> float:
        """Standard deviations that the logged state moves in a unit of time."""
        return 0.5 / (self.pace * self.period)

    @property
    def lowest(self) -> Tensor:
        """Where learning stops J from falling. At the floor itself, that would flatten J around the goal."""
        return self.floor - self.value_scale

    def levelled(self, value: Tensor) -> Tensor:
        """The cost to go, from J as it was learned."""
        return value - self.overrating * (value - self.floor)

    def dependence(self, x: Tensor, F: Tensor, S: Tensor | None, convex: bool = False) -> Dependence:
        """H as a function of the input. `convex` promises that S is positive semidefinite."""
        if self.inputs.finite:
            return FiniteDependence(self.cost, self.inputs, x, F, S)
        return BoxDependence(self.cost, self.inputs, x, F, S, None if convex else self.least_curvature)

    @property
    def size(self) -> int:
        """How many numbers of the state a Q-function depends on."""
        return len(self.names)

    @property
    def actions(self) -> list[str]:
        """The names of what the policy chooses."""
        return list(self.signals.inputs)

    @property
    def usual_disturbance(self) -> Tensor:
        return self.low[:0]

    @property
    def play(self) -> Tensor:
        """How far the input that was applied may lie from the one asked for, and still be taken for it."""
        return torch.zeros_like(self.inputs.scale)

    @property
    def typed(self) -> dict[str, str]:
        return typable([*self.signals.states, *self.signals.driving], self.problem.track)

    def written(self, digits: int) -> tuple[list[str], list[str]]:
        """As `Memory.written`, with each angle taken within π of its goal."""
        outputs, inputs = ([self.typed[name] for name in each] for each in (self.signals.states, self.signals.driving))
        angles = {
            name: f"wrap({name})" if abs(goal) < 1e-6 else f"({goal:.8g} + wrap{written_departure(name, goal)})"
            for name, goal, is_angle in zip(outputs, self.cost.goal.tolist(), self.cost.is_angle, strict=False)
            if is_angle
        }
        return self.memory.written(outputs, inputs, angles, digits)

    def ranges(self) -> tuple[Tensor, Tensor]:
        """About how widely each entry of a reading varied in the log, and each input."""
        return self.high - self.low, 4 * self.inputs.scale

    def policy(self, dependence: Callable[[Tensor], Dependence], x: Tensor, limited: bool = True) -> Tensor:
        return dependence(x).policy(limited)

    def input_for(self, x: Tensor, action: Tensor, limited: bool = True) -> Tensor:
        return action

    def holding(self, y: Tensor) -> Tensor:
        """The input that holds a measurement still."""
        return (self.cost.near_goal(y) @ self.rest[1:] + self.rest[0]).clamp(self.inputs.lower, self.inputs.upper)

    def steadied(self, dependence: Dependence, value: Callable[[], Tensor]) -> Dependence:
        """With the least curvature that learning has set near the goal. `value` gives J."""
        if len(self.steadying) and isinstance(dependence, BoxDependence):
            slope, offset, least = self.steadying.split([1, 1, self.inputs.width])
            dependence.steady(least * torch.addcmul(offset, slope, value()[..., None]).clamp(0, 1))
        return dependence

    def excerpt(self, data: Recording, size: int = EXCERPT_ROWS, phase: int = 0) -> Steps:
        self.require_match(data)
        steps = self.steps(self.memory.over(data.excerpt(size, phase).to(self.low.device), self.cost.is_angle))
        if not len(steps.firsts):
            raise InputError(
                f"No trajectory has the {self.memory.depth + steps.panel + 1} rows needed. Record longer ones."
            )
        return steps

    def stream(self, data: Recording, size: int = CHUNK_ROWS) -> Iterator[Rows]:
        self.require_match(data)
        return self.memory.stream((rows.to(self.low.device) for rows in data.chunks(size)), self.cost.is_angle)

    def cost_of(self, x: Tensor, u: Tensor) -> Tensor:
        """The cost of rows, in their own dtype."""
        return self.cost(x.to(self.low.dtype), u.to(self.low.dtype)).to(x.dtype)

    def steps(self, rows: Rows, as_paid: bool = False) -> Steps:
        """With the costs that are learned from; or `as_paid`, with no charge for straying."""
        known = self.cost_of if self.problem.knows_cost else None
        steps = Steps(rows, known, self.problem.discount, self.signals.hold, self.period)
        if known is None and not as_paid and self.homing:
            steps.rates = steps.rates + self.straying(rows.states)
        return steps

    def straying(self, x: Tensor) -> Tensor:
        """A rate that rises from nothing at the data's middle, and levels off at `homing`."""
        squares = self.scaling(x.to(self.low)).square()
        return (self.homing * (squares / (squares + 4)).mean(-1)).to(x)

    def require_match(self, data: Recording) -> None:
        self._require_signals(data.signals, data.period)

    def _require_signals(self, theirs: Signals, period: float) -> None:
        mine = self.signals
        if ([*mine.states], mine.driving, mine.hold) != ([*theirs.states], theirs.driving, theirs.hold):
            raise InputError(f"The Q-function is for {mine}, but the recording has {theirs}. Name them alike.")
        if (mine.hold or self.memory.depth) and not math.isclose(self.period, period, rel_tol=0.1):
            raise InputError(
                f"The Q-function is for a period of {self.period:.4g}, but the recording's is {period:.4g}. "
                "Record at the same period."
            )

    def covers(self, x: Tensor) -> Tensor:
        """Whether the data reached these states: within their range, and near some of them."""
        return self.spans(x) & (self._landmark_distance(x) <= self.cover)

    def spans(self, x: Tensor) -> Tensor:
        return self.in_range(x[..., : len(self.low)])

    def in_range(self, y: Tensor) -> Tensor:
        measured, margin = self.cost.near_goal(y), 0.02 * (self.high - self.low)
        return ((measured >= self.low - margin) & (measured <= self.high + margin)).all(-1)

    def widen(self, data: Recording) -> None:
        """Take the region covered, and the bounds on J, from this recording. The scales stay."""
        steps = self.excerpt(data)
        if not self.problem.knows_cost:
            self.homing = _homing(self.steps(steps.rows, as_paid=True)).to(self.homing)
            steps = self.steps(steps.rows)
        x = self._sample(steps.rows.states)
        turned = self.cost.near_goal(x[:, : len(self.cost.is_angle)])
        self.low = torch.where(self.cost.is_angle, turned.amin(0), data.low.to(x))
        self.high = torch.where(self.cost.is_angle, turned.amax(0), data.high.to(x))
        z = self.scaling(x[thin(len(x), 4096)])
        self.landmarks = z[farthest_points(z, _LANDMARKS)]
        self.cover = 1.25 * self._landmark_distance(x[thin(len(x), 16_384)]).max() + 1e-6
        rates = steps.rates[..., steps.firsts]
        least, most = rates.min(), rates.max()
        if self.problem.knows_cost:
            trapezoid = (1 + math.exp(-self.problem.discount * self.period)) / 2 if self.signals.hold else 1
            least = torch.minimum(least, trapezoid * self._goal_cost())
        elif least > 0:  # cheaper states may lie unseen, but a cost that keeps its sign is taken to go on so
            least = torch.zeros_like(least)
        if steps.rows.has_endings:
            least, most = least.clamp(max=0), most.clamp(min=0)
        if not self.problem.discount:
            self.floor, self.ceiling = torch.zeros_like(least), torch.full_like(least, math.inf)
            return
        # A rate held for each step adds up to a little more than its integral.
        exposure = self.problem.discount * self.period
        horizon = self.period / -math.expm1(-exposure) if self.signals.hold else 1 / self.problem.discount
        self.floor, self.ceiling = least * horizon, most * horizon

    def describe(self) -> dict[str, Any]:
        """The arguments of the constructor, as JSON. A cost function is left out."""
        problem = {each.name: getattr(self.problem, each.name) for each in fields(self.problem)}
        return {
            "problem": problem | ({"cost": {"function": True}} if callable(self.problem.cost) else {}),
            "signals": asdict(self.signals),
            "period": self.period,
            "memory": self.memory.describe(),
            "pace": self.pace,
            "agents": self.agents,
            "separable": self.cost.separable,
            "indicators": self.inputs.indicators,
        }

    def _calibrate(self, data: Recording, scale_inputs: bool) -> None:
        rows = self.memory.over(data.excerpt(), self.cost.is_angle)
        if not len(rows):
            raise InputError(f"No trajectory has the {self.memory.depth + 1} rows that its memory needs.")
        x, u = self._sample(rows.states), self._sample(rows.inputs)
        if scale_inputs:
            self.inputs.calibrate(u)
        self.cost.calibrate(x[:, : len(self.signals.states)], u, self.inputs)
        self.scaling.calibrate(x, self.memory, self.cost.is_angle, self.cost.goal)
        self.widen(data)
        self.mean_weight = self.cost.weight(x).mean()
        self.anchor = x[self.cost(x, u).argmin()].clone()
        self.anchor[: len(self.low)] = self.cost.goal[: len(self.low)]
        if self.memory.depth:
            self.rest = identify(data, self.cost.is_angle).surrogate.holding()
        steps = self.excerpt(data)
        rates = steps.rates[..., steps.firsts]
        # J follows the state's cost. What the excitation happened to cost says little about its size.
        variations = [self.cost(x, self.cost.goal[len(self.low) :]).std(), rates.std(), rates.abs().max()]
        self.cost_scale = next(
            (each for each in variations if each > 1e-9 * variations[-1]), torch.ones_like(self.floor)
        )
        if self.problem.knows_cost and not self.problem.discount and abs(self._goal_cost()) > 1e-6 * self.cost_scale:
            raise InputError(
                "Total cost (discount = 0) needs a goal that costs nothing to stay at, but the least cost is "
                f"{float(self._goal_cost()):.4g}. Give a discount."
            )
        horizon = 1 / max(self.problem.discount, self.rate / 4)
        if self.problem.discount and rows.has_endings:
            # Ending an episode then matters as much as any cost does.
            self.cost_scale = self.cost_scale.maximum(rates.mean().abs() / (3 * self.problem.discount * horizon))
        self.value_scale = self.cost_scale * horizon
        self.curvature_scale = 0.2 * self.cost_scale / self.pace  # S is of order the period
        # Without limits a curvature near zero would send the minimiser to infinity.
        known = torch.linalg.eigvalsh(self.cost.curvature)[0] if self.cost.separable else self.cost.curvature.sum() * 0
        bounded = bool((self.inputs.upper - self.inputs.lower).isfinite().all())
        self.least_curvature = 1e-9 * self.cost_scale if known <= 0 else known * (1e-6 if bounded else 0.25)

    def _goal_cost(self) -> Tensor:
        return self.cost(*self.cost.goal.split([len(self.low), len(self.inputs.scale)]))

    def _landmark_distance(self, x: Tensor) -> Tensor:
        z = self.scaling(x)
        nearest = nn.functional.linear(-2 * z, self.landmarks, self.landmarks.square().sum(-1)).amin(-1)
        return (nearest + z.square().sum(-1)).clamp(min=0).sqrt()

    @staticmethod
    def _sample(signal: Tensor) -> Tensor:
        flat = signal.flatten(0, -2)
        return flat[thin(len(flat), EXCERPT_ROWS)]


def _homing(steps: Steps) -> Tensor:
    """Half of what an ending loses, as a rate, if every step that goes on costs the same.

    All inputs far from an ending are then equally good, and a policy drifts until it is too late.
    """
    if steps.rows.terminal is None:
        return steps.rates.new_zeros(())
    last, rates = steps.rows.terminal[steps.firsts + 1], steps.rates[steps.firsts]
    loss = steps.discount * steps.period * rates[last].mean() - rates[~last].mean()
    return torch.where(rates[~last].std() < 1e-3 * loss, loss / 2, 0)
