"""From a surrogate and a cost to a memory, and the quadratic Q-function over it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from neuralq.data.motion import state_change
from neuralq.data.regression import centre_and_scale, with_constant
from neuralq.memory.history import History
from neuralq.memory.history_choice import choose_history
from neuralq.memory.memory import Memory
from neuralq.memory.observer import Observer
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet
from neuralq.surrogates import riccati
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.linear import LinearLaw, LinearPlant
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.robustness import Jury, Robustness, largest_gain
from neuralq.surrogates.sums import Sums, steps_of, typical_length

# Loads that the log need not have shown, as shares of its input's spread. The first is the one expected. An observer
# tuned to a quiet log alone would trust its model and ignore the sensor.
_UPSETS = (0.1, 0.02, 0.004, 0.5)
CAUTIONS = (0.0, 3.0, 15.0)  # each about halves the gain of the one before
_ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96)  # of an observer
_ALIKE = 0.03  # loops whose sensitivities, or whose costs, differ by less are as good as each other


@dataclass(frozen=True)
class Teacher:
    """x ← Ax + Bu + drift in departures from `origin` = (x, u), for the state x that `memory` gives."""

    memory: Memory
    origin: Tensor
    A: Tensor
    B: Tensor
    drift: Tensor

    @property
    def step(self) -> Tensor:
        return riccati.joint_step(self.A, self.B, self.drift)


@dataclass(frozen=True)
class Design:
    teacher: Teacher
    quadratic: Quadratic
    robustness: Robustness
    caution: float

    def policy(self, x: Tensor) -> Tensor:
        return _policy(self.teacher, self.quadratic, x)


class Designer:
    """Works near the goal. `caution` adds that many times H's own curvature to the charge on the input."""

    def __init__(self, identified: Identified, cost: Cost, inputs: InputSet) -> None:
        self.identified, self.cost, self.inputs = identified, cost, inputs
        self.model = model = identified.surrogate
        self.n, self.m = model.n, len(model.inputs)
        self.exposure = cost.problem.discount * model.period
        goal = torch.where(model.is_angle, cost.goal[: self.n], cost.goal[: self.n].clamp(model.low, model.high))
        self.u = model.holding_input(goal).clamp(inputs.lower, inputs.upper)
        self.x = model.rest_state(goal, self.u)
        self._designs: dict[float, list[Design]] = {}
        self.spread = torch.cat([model.spread[: self.n], model.spread[-self.m :]])

    @cached_property
    def jury(self) -> Jury:
        return Jury.of(self.model, self.model.linearise(self.x, self.u, self.model.witness))

    @cached_property
    def plants(self) -> list[LinearPlant]:
        """The lean model's tangent at the goal; and for a nonlinear plant, the linear model of the whole log."""
        model = self.model
        weights = [model.lean[:1], *[model.plain] * (not model.is_linear and not model.circles.any())]
        return [model.linearise(self.x, self.u, each) for each in weights]

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the cost is, on the log. A quadratic has no third difference along any line."""
        rows, picks = self.identified.rows, self.identified.places
        x, u, shift = self.cost.near_goal(rows.states[picks]), rows.inputs[picks], len(picks) // 2
        along = [self.cost(x.lerp(x.roll(shift, 0), k / 3), u.lerp(u.roll(shift, 0), k / 3)) for k in range(4)]
        return not self.inputs.finite and bool(
            (along[3] - 3 * along[2] + 3 * along[1] - along[0]).abs().max() < 1e-6 * along[0].std()
        )

    @property
    def suits_linear_law(self) -> bool:
        return self.cost.problem.knows_cost and not (self.model.circles.any() or self.inputs.finite)

    def designs(self, caution: float) -> list[Design]:
        """One from each linear model that has a bounded cost."""
        if caution not in self._designs:
            self._designs[caution] = list(filter(None, (self._design(plant, caution) for plant in self.plants)))
        return self._designs[caution]

    @cached_property
    def soundest(self) -> Design | None:
        """The boldest design that the witness finds sound."""
        designs = (design for caution in CAUTIONS * self.suits_linear_law for design in self.designs(caution))
        return next((design for design in designs if design.robustness.is_sound), None)

    def _design(self, plant: LinearPlant, caution: float = 0.0) -> Design | None:
        """For outputs, with the observer that does best on the witness, cut to the fewest states that act alike."""
        if not self.model.partial:
            return self.taught(self._on_measured(plant), caution)
        size, A, B = plant.A.shape[-1], plant.A[0], plant.B[0]
        whole = self.optimum(Teacher(History(), plant.origin, A, B, plant.drift[0]), caution, sampled=True)
        if whole is None:
            return None
        trials = []
        for upset in _UPSETS:
            error, gain = self._filter(plant, upset)
            correction = torch.eye(size, dtype=A.dtype) - gain @ torch.eye(self.n, size, dtype=A.dtype)
            feedback = whole.best[:, 1:]
            onward = A + B @ feedback
            law = LinearLaw(
                onward @ correction, onward @ gain, feedback @ correction, feedback @ gain, plant.spread[:size]
            )
            if law.A.isfinite().all():
                trials.append((self.jury.hear(law), error, gain))
                if upset == _UPSETS[0] and trials[0][0].is_sound and trials[0][0].peak < 2:
                    break
        if not trials:
            return None
        full, error, gain = min(trials, key=lambda each: (not each[0].is_sound, self.expected_cost(each[0].law)))
        found = None
        for teacher in self._reductions(plant, whole, error, gain):
            found = self.taught(teacher, caution, whole.curvature / (1 + caution)) or found
            alike = found and largest_gain(found.robustness.sensitivity[0] - full.sensitivity[0]).max() < _ALIKE
            if found and alike and (found.robustness.is_sound or not full.is_sound):
                break
        return found

    def on(self, memory: Memory) -> Design | None:
        """The boldest sound design over a memory that is given, or else the boldest."""
        if self.soundest and memory.is_like(self.soundest.teacher.memory):
            return self.soundest
        teacher = self.regressed(memory)
        designs = list(filter(None, (self.taught(teacher, caution) for caution in CAUTIONS)))
        return min(designs, key=lambda design: not design.robustness.is_sound, default=None)

    def taught(self, teacher: Teacher, caution: float = 0.0, curvature: Tensor | None = None) -> Design | None:
        quadratic = self.optimum(teacher, caution, curvature)
        if quadratic is None:
            return None
        memory, is_angle, n = teacher.memory, self.model.is_angle, self.n

        def step(y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            x = memory.state(y, kept, is_angle)
            u = _policy(teacher, quadratic, x)
            return u, memory.keep(x, u, kept, is_angle)

        kept = memory.at_rest(self.x[:n], self.u, is_angle)
        law = LinearLaw.near(step, self.x[:n], kept, nudges(memory, self.spread, n))
        return Design(teacher, quadratic, self.jury.hear(law), caution)

    def optimum(
        self, teacher: Teacher, caution: float = 0.0, curvature: Tensor | None = None, sampled: bool = False
    ) -> Quadratic | None:
        """None where no policy has a bounded cost."""
        step, rate, period = teacher.step, self.rate(len(teacher.A)), self.model.period
        smooth = not (sampled or self.model.signals.hold or teacher.memory.depth)
        flow = riccati.generator(step) if smooth else None
        for _ in range(1 + bool(caution and curvature is None)):
            if curvature is not None:
                rate[-self.m :, -self.m :] += caution * curvature
            if flow is None:
                found = riccati.held_optimum(step, rate, self.exposure, period, self.m)
            else:
                found = riccati.smooth_optimum(flow, rate, self.exposure, period, self.m)
            curvature = found.curvature
        return found if found.best.isfinite().all() and found.value.abs().max() < 1e100 else None

    def regressed(self, memory: Memory) -> Teacher:
        """For a memory that is given: the least-squares step of its state over the log."""
        if not memory.depth and not self.model.partial:
            return self._on_measured(self.plants[0])
        teachers = self._regressions(memory)
        return replace(teachers, A=teachers.A[0], B=teachers.B[0], drift=teachers.drift[0])

    def gains_over(self, memory: Memory) -> Tensor | None:
        """K in u = -Kx from that step, and then from its siblings."""
        teachers = self._regressions(memory)
        rate = self.rate(teachers.A.shape[-1])
        gains = -riccati.held_optimum(teachers.step, rate, self.exposure, self.model.period, self.m).best[..., 1:]
        return gains if gains.isfinite().all() else None

    def _regressions(self, memory: Memory) -> Teacher:
        is_angle, n = self.model.is_angle, self.n
        rows = memory.over(self.identified.logged, is_angle)
        places = steps_of(rows)
        x = memory.state(self.x[:n], memory.at_rest(self.x[:n], self.u, is_angle), is_angle)
        turning = torch.nn.functional.pad(is_angle.repeat(1 + memory.outputs), (0, len(x) - n * (1 + memory.outputs)))
        points = torch.cat([state_change(x, rows.states[places], turning), rows.inputs[places] - self.u], 1)
        centre, scale = centre_and_scale(points)
        moved = state_change(rows.states[places], rows.states[places + 1], turning)
        weights = Sums.of(with_constant((points - centre) / scale), moved).solve()
        slopes = (weights[:, 1:] / scale[:, None]).mT
        A = torch.eye(len(x), dtype=x.dtype) + slopes[..., : len(x)]
        return Teacher(memory, torch.cat([x, self.u]), A, slopes[..., len(x) :], weights[:, 0] - slopes @ centre)

    def sibling_gains(self) -> Tensor | None:
        """For measured states, K in u = -Kx for the lean model and each sibling, with the cost integrated exactly."""
        plant = self.model.linearise(self.x, self.u, self.model.lean)
        n, rate = self.n, self.rate(self.n)
        steps = riccati.joint_step(plant.A[:, :n, :n], plant.B[:, :n], plant.drift[:, :n])
        flow = riccati.generator(steps[0])
        arguments = (rate, self.exposure, self.model.period, self.m)
        gains = -riccati.held_optimum(steps, *arguments).best[..., 1:]
        if flow is not None:
            if self.model.signals.hold:
                exact = riccati.held_optimum(steps[0], *arguments, torch.linalg.matrix_exp(flow / 2))
            else:
                exact = riccati.smooth_optimum(flow, *arguments)
            gains = gains - gains[0] - exact.best[:, 1:]
        return gains if gains.isfinite().all() else None

    @cached_property
    def memory(self) -> Memory:
        """For any kind of Q-function. A flexible one needs few dimensions, so a short history serves if it can."""
        history = self.history
        if self.model.circles.any():
            return history
        best = self.soundest or min(self.designs(0.0), key=lambda each: not each.robustness.is_sound, default=None)
        if best is None:
            return history
        short = self.taught(self.regressed(history))
        if short is None or not short.robustness.is_sound:
            return best.teacher.memory if best.robustness.is_sound or self.model.is_linear else history
        allowed = 1 + (_ALIKE if self.model.is_linear else 1)
        suffices = self.expected_cost(short.robustness.law) <= allowed * self.expected_cost(best.robustness.law)
        return history if suffices or not best.robustness.is_sound else best.teacher.memory

    @cached_property
    def history(self) -> History:
        return choose_history(self.identified.logged, self.model.is_angle)

    def rate(self, size: int) -> Tensor:
        """The cost's form in (1, x, u), for an x of this size that begins with the measurements."""
        places = torch.tensor([*range(1 + self.n), *range(1 + size, 1 + size + self.m)])
        rate = self._form.new_zeros(1 + size + self.m, 1 + size + self.m)
        rate[places[:, None], places] = self._form
        return rate

    def expected_cost(self, law: LinearLaw) -> float:
        """Of the loop under the log's noise and the expected upsets, as a mean over the witness's siblings."""
        points, plant = self._discounted
        control, m = law.response(points), self.m
        sensor = torch.diag(self.model.sensor).expand_as(plant[..., m:])
        sources = torch.cat([plant[..., :m] * self._upset(_UPSETS[0]), plant[..., m:], sensor], -1)
        u = torch.linalg.solve_ex(torch.eye(m) - control @ plant[..., :m], control @ sources).result
        signals = torch.cat([sources + plant[..., :m] @ u, u], -2)
        density = (signals.conj() * (self._form[1:, 1:].to(torch.complex128) @ signals)).real.sum((-1, -2)).mean(0)
        return float(torch.trapezoid(density, self.jury.frequencies).nan_to_num(math.inf))

    @cached_property
    def _discounted(self) -> tuple[Tensor, Tensor]:
        points = torch.exp(1j * self.jury.frequencies + self.exposure / 2 + 3 / self.model.rows)
        return points, self.jury.plant.response(points)

    @cached_property
    def _form(self) -> Tensor:
        """A cost that is not known, or has no curvature to go by, gives way to each signal's spread."""
        neutral = torch.diag(torch.nn.functional.pad(self.spread**-2, (1, 0)))
        if not self.cost.problem.knows_cost or self.inputs.finite:
            return neutral

        def cost(point: Tensor) -> Tensor:
            return self.cost(point[..., : self.n], point[..., self.n :])

        return riccati.quadratic_form(cost, torch.cat([self.x[: self.n], self.u]), self.spread / 4)

    def _upset(self, share: float) -> Tensor:
        """White noise on the inputs that does as much as a load of this share, lasting while the plant moves."""
        return share * self.spread[self.n :] * self.model.pace**0.5

    def _on_measured(self, plant: LinearPlant) -> Teacher:
        n = self.n
        return Teacher(
            History(), torch.cat([self.x[:n], self.u]), plant.A[0, :n, :n], plant.B[0, :n], plant.drift[0, :n]
        )

    def _filter(self, plant: LinearPlant, upset: float) -> tuple[Tensor, Tensor]:
        """The covariance of the Kalman predictor's error, and the filter's gain."""
        n, pushes = self.n, torch.cat([plant.surprise, plant.B[0] * self._upset(upset)], 1)
        process = pushes @ pushes.T
        # With an exact sensor the filter would cancel the plant's zeros, which sampling puts near -1.
        sensor = torch.diag(0.1 * process.diagonal()[:n] + plant.sensor.square() + (1e-6 * self.spread[:n]).square())
        error = riccati.prediction_error(plant.A[0], torch.eye(n, len(process), dtype=process.dtype), process, sensor)
        return error, torch.linalg.solve_ex(error[:n, :n] + sensor, error[:n]).result.T

    def _reductions(self, plant: LinearPlant, whole: Quadratic, error: Tensor, gain: Tensor) -> Iterator[Teacher]:
        """Observers of growing order, in the directions that are both uncertain and costly (LQG balancing)."""
        n, scale, A = self.n, plant.spread[: -self.m], plant.A[0]
        costly = whole.value[1:, 1:] * scale * scale[:, None]
        # Every measurement must be predicted, whether or not it is charged for.
        costly[:n, :n] += 1e-2 * costly[:n, :n].trace() / n * torch.eye(n) + 1e-300
        into, back = riccati.balance(costly, error / scale / scale[:, None])
        for order in sorted({min(order, len(into)) for order in _ORDERS if order >= n} - {0}):
            shrink, expand = into[:order] / scale, scale[:, None] * back[:, :order]
            C = expand[:n]
            G, H, drift = shrink @ A @ gain, shrink @ plant.B[0], shrink @ plant.drift[0]
            F, identity = shrink @ A @ expand - G @ C, torch.eye(order, dtype=A.dtype)
            slowest = float(torch.linalg.eigvals(F).abs().max())
            if slowest >= 1:
                continue
            # The observer's own z has no constant drive, so it lies this far below the model's.
            lift, intake = torch.linalg.solve(identity - F, drift), torch.cat([G, H], 1)
            rest = torch.linalg.solve(identity - F, intake)
            depth = max(1, min(math.ceil(3 / (1 - slowest)), typical_length(self.identified.rows) // 8))
            observer = Observer.of(
                F.T.contiguous(), intake.T.contiguous(), torch.cat([self.x[:n], self.u]), rest.T.contiguous(), depth
            )
            both = torch.cat([C, identity])
            origin = torch.cat([self.x[:n], -lift, self.u])
            yield Teacher(observer, origin, both @ torch.cat([G, F], 1), both @ H, both @ drift)


def _policy(teacher: Teacher, quadratic: Quadratic, x: Tensor) -> Tensor:
    size = x.shape[-1]
    return teacher.origin[size:] + quadratic.best[:, 0] + (x - teacher.origin[:size]) @ quadratic.best[:, 1:].T


def nudges(memory: Memory, spread: Tensor, n: int) -> Tensor:
    """Small steps in (y, kept), from the spread of (y, u)."""
    at_rest = memory.at_rest(spread[:n], spread[n:], spread[:n] < 0) - memory.at_rest(
        0 * spread[:n], 0 * spread[n:], spread[:n] < 0
    )
    return 0.01 * torch.cat([spread[:n], at_rest.abs().clamp(min=1e-3 * float(spread.min()))])
