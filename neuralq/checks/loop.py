"""The checks on a controller's closed loop, around the surrogate's witness and its siblings."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from neuralq.checks.agreement import effect_on_value
from neuralq.checks.check import Check, Finding
from neuralq.checks.course import Convoy
from neuralq.checks.evidence import Scene
from neuralq.checks.figures import logged_cost
from neuralq.checks.rollouts import STRAYS, Bench, Runs, Subject
from neuralq.control.feedback import Feedback
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.design import Designer
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.robustness import MOST_DOUBT, MOST_LOST, MOST_PEAK, Jury, Robustness

_MISMATCH = 3.0  # the factor by which the input's effect may differ from what the Q-function holds
_MOST_PARTING = 0.2  # of the motion: 2.5 standard errors must not undo half of it
_TIE = 0.01  # costs that differ by less are the same
_CONVOY = 16, 256  # controllers in a batch: on a CPU, whose cache more would outgrow, and on a GPU
_CONVOY_NUMBERS = 1 << 28  # that its runs may hold


class LoopChecks:
    def __init__(self, designer: Designer, domain: Domain, endings: Endings | None) -> None:
        self.designer, self.domain, self.bench = designer, domain, Bench(designer, domain, endings)
        self._expected: dict[QFunction, tuple[Convoy, int]] = {}

    def expect(self, qs: Sequence[QFunction]) -> None:
        size = max(1, min(_CONVOY[qs[0].domain.low.is_cuda], _CONVOY_NUMBERS // self.bench.numbers))
        for group in itertools.batched(qs, size):
            convoy = Convoy(group, self.bench.course)
            self._expected |= {q: (convoy, member) for member, q in enumerate(group) if len(group) > 1}

    def __call__(self, q: QFunction) -> Finding:
        feedback, model = Feedback(q).hurried(), self.designer.model
        subject, smooth = _subject(feedback), not q.domain.inputs.finite
        if place := self._expected.pop(q, None):
            subject = replace(subject, in_convoy=partial(Convoy.chunks, *place))
        finding, runs, hearings = Finding(), None, []
        if smooth:
            goal = (self.designer.x, subject.at_rest(self.designer.x[: model.n]), self.designer.u)
            hearings = [self._hear(subject, *goal)] if subject.is_linear else []
            if all(each.is_sound for each in hearings) and not (hearings and model.is_linear):
                runs = self.bench.run(subject)
                rests = [rest for rest in runs.rests if not subject.is_linear or self.bench.are_apart(rest[0], goal[0])]
                hearings += [
                    self._hear(subject, *rest) for rest in rests or [goal] * (not hearings and not runs.finished)
                ]
        if hearings:
            ratio, finding.policy_spread = effect_on_value(feedback, self.bench, hearings[0].bandwidth)
            if not q.tied:  # a tied J is min H over the discount, which magnifies the errors of a small basis
                finding.checks.append(check_agreement(ratio))
            finding.checks += [check for each in hearings for check in check_robustness(each, model.period)]
            finding.margins = worst_margins(hearings, model.period)
        if runs is None and not any(check.failed for check in finding.checks):
            runs = self.bench.run(subject)
        if runs is not None:
            finding.cost = runs.cost
            finding.checks += [] if runs.doubt is None else [check_way(runs.doubt)]
            finding.checks += check_runs(runs.escaped, runs.swinging if smooth else None)
            if runs.lost and self.designer.soundest and not q.is_quadratic:
                finding.checks.append(check_runaways(runs.lost, self._reference.lost))
            finding.checks += self._check_cost(q, runs.cost)
        level = torch.cat([self.designer.x[: model.n], self.designer.u])
        finding.scene = Scene(feedback, hearings, 1, level, self._dearest, [])
        if gain := q.gain():
            finding.supported_gains = self._supported(q, gain[0].cpu().double())
        return finding

    def _supported(self, q: QFunction, gain: torch.Tensor) -> torch.Tensor | None:
        """Over a memory, gains that differ can act alike, so only their scatter means anything."""
        if not q.domain.memory.depth:
            return self._gains
        gains = self.designer.gains_over(Feedback(q).double().q.domain.memory)
        return None if gains is None else gains - gains[0] + gain

    def _hear(self, subject: Subject, x: torch.Tensor, kept: torch.Tensor, u: torch.Tensor) -> Robustness:
        model = self.designer.model
        jury = self.designer.jury if model.is_linear else Jury.of(model, model.linearise(x, u, model.witness))
        inputs = self.domain.inputs
        if self.bench.are_apart(x, self.designer.x) and ((u <= inputs.lower) | (u >= inputs.upper)).all():
            subject = replace(subject, free=subject.act)  # it leans on its limits, so the loop is open there
        return jury.hear(self.bench.law_near(subject, x[: model.n], kept))

    def _check_cost(self, q: QFunction, cost: float) -> list[Check]:
        floor, idle = self.bench.floor, self.bench.idle_cost
        logged = self._logged if self.domain.problem.discount else None
        return check_cost(cost, floor, idle, logged, self._best_linear(q, cost))

    def _best_linear(self, q: QFunction, cost: float) -> float | None:
        """The cost of the best linear controller on the surrogate, if there is a sound one."""
        design = self.designer.soundest
        if design is None:
            return None
        gain, own = q.gain(), -design.quadratic.best[:, 1:]
        if gain and gain[0].shape == own.shape and (gain[0].cpu() - own).norm() < 1e-4 * own.norm():
            x = design.teacher.origin[: own.shape[1]]
            if (gain[1].cpu() - gain[0].cpu().double() @ x - design.policy(x)).norm() < 1e-4 * self.designer.spread[
                -len(own) :
            ].norm():
                return cost
        return self._reference.cost

    @cached_property
    def _dearest(self) -> list[int]:
        """The measurements that the cost charges for, by what their usual variation costs."""
        model, u = self.designer.model, self.designer.u
        goal, steps = self.designer.x[: model.n], torch.diag(model.spread[: model.n])
        costs = self.domain.cost(goal + steps, u) + self.domain.cost(goal - steps, u) - 2 * self.domain.cost(goal, u)
        return [i for i in costs.argsort(descending=True).tolist() if costs[i] > 1e-3 * costs.max()] or [0]

    @cached_property
    def _reference(self) -> Runs:
        assert self.designer.soundest is not None
        return self.bench.run(self.bench.of_design(self.designer.soundest), cost_only=True)

    @cached_property
    def _logged(self) -> float:
        found, endings = self.designer.identified, self.bench.endings
        return logged_cost(self.domain, found.logged, found.places, endings.last_cost if endings else 0)

    @cached_property
    def _gains(self) -> "torch.Tensor | None":
        return self.designer.sibling_gains()


def worst_margins(loops: list[Robustness], period: float) -> dict[str, float | None]:
    margins = [each.margins(period) for each in loops]
    figures = {name: [value for each in margins if (value := each[name]) is not None] for name in margins[0]}
    return {name: (max if name == "peak_sensitivity" else min)(each, default=None) for name, each in figures.items()}


def check_agreement(ratio: float) -> Check:
    cause = "does not move the plant the way that the Q-function has learned, as if it were reversed"
    if ratio > 0:
        cause = f"acts far {'more' if ratio > 1 else 'less'} strongly than the Q-function has learned"
    return Check.at_most(
        "input acts as learned",
        max(ratio, 1 / ratio) if ratio > 0 else math.inf,
        _MISMATCH,
        f"In this log the input {cause}. If the actuator or its units have changed, restore them or learn again. If "
        "not, learning has failed: use the default loss, or record for longer.",
    )


def check_robustness(loop: Robustness, period: float) -> list[Check]:
    """The margins of an unstable loop mean nothing."""
    rate = loop.growth / period
    stable = Check.at_most(
        "stable",
        rate,
        loop.growth_allowed / period,
        f"The closed loop is unstable: it grows at a rate of {rate:.3g}, so the plant would not stay bounded. Charge "
        "for every unstable state, and use a discount below that rate, which leaves no growth worth ignoring. If "
        "that is so already, record for longer with a richer input.",
    )
    doubt = Check.at_most(
        "loop is known",
        loop.doubt,
        MOST_DOUBT,
        f"The input is too poor, or the recording too short or noisy, to show that the loop is stable: its response "
        f"is uncertain by {loop.doubt:.0%}. Record for longer, with random steps that are larger or more frequent, and "
        "that do not come from feedback. If the loop has a very slow mode, a smaller discount makes it faster.",
    )
    peak = Check.at_most(
        "margin of stability",
        loop.peak,
        MOST_PEAK,
        f"The closed loop is barely stable: it magnifies a disturbance {loop.peak:.3g} times. Charge more for the "
        "input, or measure more of the state.",
    )
    if stable.failed:
        return [doubt, stable]
    lost = Check.at_most(
        "slow modes decay",
        loop.lost,
        MOST_LOST,
        f"The recording is too short or noisy to show that the loop's slowest mode decays: it grows on {loop.lost:.0%} "
        "of the plants that fit the data. Record for longer, with some slow changes of input.",
    )
    return [doubt, stable, lost, peak]


def check_way(doubt: float) -> Check:
    return Check.at_most(
        "way is known",
        doubt,
        _MOST_PARTING,
        f"The controller takes the plant through states where the log leaves its motion uncertain by {doubt:.0%}. "
        "Record more runs from different starts, with random steps that do not come from feedback.",
    )


def is_far_from_known(finding: Finding) -> bool:
    return any(check.name == "way is known" and (check.value or 0) > 2 * _MOST_PARTING for check in finding.checks)


def check_runs(escaped: float, swinging: float | None) -> list[Check]:
    """With finitely many inputs, a controller holds a goal by switching among them."""
    bounded = Check.at_most(
        "stays in bounds",
        escaped,
        STRAYS,
        f"On the surrogate, the plant runs away in {escaped:.0%} of the runs from states that the log came back "
        "from. Widen the limits, or record more data around the goal and on the way to it.",
    )
    if swinging is None:
        return [bounded]
    rests = Check.at_most(
        "comes to rest",
        swinging,
        STRAYS,
        f"On the surrogate, {swinging:.0%} of the runs end in a lasting oscillation, as saturation or friction "
        "can cause. Charge more for the input, or record more data around the goal.",
    )
    return [bounded, rests]


def check_runaways(lost: float, linear: float) -> Check:
    """A run that escapes adds nothing to the cost, so even a few must not pass where they can be avoided."""
    return Check.at_most(
        "stays in bounds",
        lost,
        linear,
        f"On the surrogate, the plant runs away in {lost:.0%} of the runs, against {linear:.0%} under a linear "
        "controller. Use the default kind of Q-function, or record more data at the edges of the region.",
    )


def check_cost(cost: float, floor: float, idle: float, logged: float | None, best: float | None) -> list[Check]:
    """Against doing nothing, the log's own behaviour, and the best linear controller. Costs count from `floor`."""
    advice = "Record more data, with a richer input, around the goal and on the way to it."
    worthless = best is not None and best >= idle - _TIE * (idle - floor)  # then nothing is the best that can be done
    checks = [
        Check.at_most(
            "beats doing nothing",
            cost,
            idle + (idle - floor) * (_TIE if worthless else -_TIE / 2) if idle < math.inf else 1e300,
            f"The controller would cost {cost:.4g}, against {idle:.4g} for doing nothing. {advice}",
        )
    ]
    if logged is not None:
        reason = f"The controller would cost {cost:.4g}, against {logged:.4g} for the logged behaviour. {advice}"
        checks.append(Check.at_most("beats the log", cost, floor + 1.1 * (logged - floor), reason))
    if best is not None:
        limit = best + max(min((idle - best) / 2, best - floor), 3 * _TIE * (best - floor))
        reason = (
            f"Learning has fallen far short: the controller would cost {cost:.4g}, where a linear one would cost "
            f"{best:.4g}. Use the default loss and solver, or train for longer."
        )
        checks.append(Check.at_most("near the best", cost, limit, reason))
    return checks


def _subject(feedback: Feedback) -> Subject:
    like = feedback.q.domain.low

    def act(y: torch.Tensor, kept: torch.Tensor, limited: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        u, kept = feedback.forward(y.to(like), kept.to(like), limited)
        return u.double(), kept.double()

    def at_rest(y: torch.Tensor) -> torch.Tensor:
        return feedback.at_rest(y.to(like)).double()

    return Subject(feedback.q.domain.memory, act, partial(act, limited=False), at_rest, feedback.q.gain() is not None)
