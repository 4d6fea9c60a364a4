"""The checks on a controller of moves: at every operating point, and through steps across the log's range."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from neuralq.checks.check import Check, Finding, worst_of
from neuralq.checks.evidence import Scene
from neuralq.checks.loop import check_agreement, check_robustness, check_runs, worst_margins
from neuralq.checks.scenarios import Scenarios
from neuralq.control.feedback import Feedback
from neuralq.control.linearising import law_at_rest
from neuralq.data.recording import Recording
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.qfunctions.quadratics import Quadratics
from neuralq.surrogates.linear import LinearLaw
from neuralq.surrogates.robustness import Integrating, Robustness, largest_gain
from neuralq.tracking.design import TrackerDesigner
from neuralq.tracking.increments import Increments
from neuralq.tracking.plan import Plan
from neuralq.tracking.points import Point

_OFFSET = 0.05  # of a signal's spread
_EXCESS = 0.1  # likewise
_SHORT = 3.0  # the factor by which a learned controller may cost more than the one designed
_REVERSED = -0.5  # the cosine between two of a signal's responses
_FADES = 0.35  # a gain that falls to this share over a factor of 8 toward zero frequency is taken to vanish there


class MoveChecks:
    def __init__(self, designer: TrackerDesigner, blank: MoveDomain, data: Recording) -> None:
        self.designer, self.blank, self.data, self.model = designer, blank, data, designer.model

    def __call__(self, q: QFunction) -> Finding:
        feedback, designer, period = Feedback(q).hurried(), self.designer, self.model.period
        kind = Integrating if designer.tracked else Robustness
        loops = [kind(point.jury, self._law_near(feedback, point)) for point in designer.points.all]
        finding = Finding([check_agreement(self._effect(feedback.q))], worst_margins(loops, period))
        along = designer.points.along
        level, size = along[len(along) // 2].level, designer.n + designer.m
        level = level if designer.tracked else torch.cat([designer.cost.base[:size], level[size:]])
        finding.scene = Scene(feedback, loops, len(along), level, designer.watched, designer.tracked)
        heard = [check for each in loops for check in check_robustness(each, period)]
        finding.checks += worst_of(heard if designer.problem.states_cost else [*map(_without_a_cost, heard)])
        if asked := designer.problem.peak_sensitivity:
            finding.checks.append(_check_peak(max(each.peak for each in loops), asked))
        if not (q.is_solved or designer.problem.states_cost):
            designed = Feedback(self._designed).hurried()
            aimed = max(point.jury.hear(self._law_near(designed, point)).peak for point in designer.points.all)
            peak = max(each.peak for each in loops)
            reason = (
                f"Learning has fallen far short: the loop's peak sensitivity is {peak:.3g}, where a linear one has "
                f"{aimed:.3g}. Use the default kind of Q-function, or train for longer."
            )
            finding.checks.append(Check.at_most("near the best", peak, 2 * aimed, reason))
        if any(check.failed for check in finding.checks):
            return finding
        answers = self._scenarios.run(feedback, _bandwidth(loops))
        finding.cost = answers.cost
        ran = check_runs(answers.escaped, answers.swinging)
        finding.checks += ran if designer.problem.states_cost else map(_without_a_cost, ran)
        if designer.tracked:
            reason = (
                f"On the surrogate an error of {answers.offset:.0%} of the signal's spread stays, though no limit "
                "binds. Record for longer around the set points, or use the default kind of Q-function."
            )
            finding.checks.append(Check.at_most("leaves no offset", answers.offset, _OFFSET, reason))
        if designer.guarded:
            reason = (
                f"On the surrogate, a step across the log's range carries a signal past its limit, by "
                f"{answers.excess:.0%} of its spread. Widen the limits, or record more data near them."
            )
            finding.checks.append(Check.at_most("keeps its limits", answers.excess, _EXCESS, reason))
        if not q.is_solved:
            reason = (
                f"Learning has fallen far short: the controller would cost {answers.cost:.4g}, where a linear one "
                f"would cost {self._reference:.4g}. Use the default kind of Q-function, or train for longer."
            )
            finding.checks.append(Check.at_most("near the best", answers.cost, _SHORT * self._reference, reason))
        return finding

    def solved(self, plan: Plan) -> Quadratics:
        return Quadratics(self.blank.under(plan, self.data), plan)

    @cached_property
    def _scenarios(self) -> Scenarios:
        return Scenarios(self.designer)

    @cached_property
    def _designed(self) -> Quadratics:
        return self.solved(self.designer.plan_for_learning)

    @cached_property
    def _reference(self) -> float:
        return self._scenarios.run(Feedback(self._designed).hurried(), float(self._designed.domain.frequency) / 2).cost

    def _law_near(self, feedback: Feedback, point: Point) -> LinearLaw:
        """From the measurements, at rest on the set points."""
        designer, like = self.designer, feedback.q.domain.low
        y, u, upsets = point.level.tensor_split([designer.n, designer.n + designer.m])
        reading = torch.cat([y, y[designer.tracked], upsets])
        law = law_at_rest(feedback, reading, feedback.at_rest(reading.to(like), u.to(like)).double())
        return replace(law, B=law.B[:, : designer.n], D=law.D[:, : designer.n])

    def _effect(self, q: QFunction) -> float:
        """The plant's response at the loop's bandwidth, over the one that it was designed for."""
        domain, designer = q.domain, self.designer
        assert isinstance(domain, MoveDomain)
        scale = (designer.u / designer.y[:, None])[designer.watched]
        now = designer.response(Point(self.model, domain.level.double()), float(domain.frequency))
        now, then = (each[designer.watched] * scale for each in (now, torch.view_as_complex(domain.response.double())))
        return float((now * then.conj()).real.sum() / then.abs().square().sum().clamp(min=1e-300))


def check_limits(designer: TrackerDesigner) -> list[Check]:
    """How far the range that a signal's limits allow lies outside the data, as a share of theirs."""
    checks, model = [], designer.model
    for name, column in zip([*model.states, *model.inputs], designer.points.table.T, strict=True):
        if name in designer.problem.limits:
            (lowest, highest), low, high = designer.problem.limits[name], float(column.min()), float(column.max())
            reason = (
                f"{name} must stay between {lowest:.4g} and {highest:.4g}, but the recording only covers it from "
                f"{low:.4g} to {high:.4g}. Record the plant within those limits, or correct them."
            )
            beyond = max(lowest - high, low - highest, 0) / (high - low + 1e-300)
            checks.append(Check.at_most("goal in the data", beyond, 0, reason))
    return checks


def check_guarded(designer: TrackerDesigner, output: int) -> Check:
    """A guard that pushes the wrong way drives the input to its limit, and holds it there."""
    circle = torch.exp(1j * torch.tensor([0.5 / designer.model.pace], dtype=torch.float64))
    plants = [point.witness.response(circle)[:, 0, output, : designer.m] * designer.u for point in designer.points.all]
    ways = torch.nn.functional.normalize(torch.cat(plants), dim=1, eps=1e-300)
    name = designer.model.states[output]
    return Check.at_least(
        "inputs move the limited signals",
        float((ways @ ways.mH).real.min()),
        _REVERSED,
        f"{name} has limits, but the log does not show the inputs moving it the same way everywhere. If it is a square "
        "or a size, limit the signal that it comes from. Otherwise record larger changes of it, or drop its limits.",
    )


def check_authority(designer: TrackerDesigner) -> Check:
    """Whether a lasting change of the inputs moves each tracked signal apart from the others."""
    model, tracked = designer.model, designer.tracked
    speeds = torch.tensor([1, 8], dtype=torch.float64) * min(2 / model.rows, 0.005 / model.pace)
    moved = Increments.of(designer.points.middle.lean, designer.m, model.rows).response(1 + 1j * speeds)
    slow, quicker = torch.linalg.svdvals(moved[:, tracked, : designer.m] * speeds[:, None, None])[:, -1].tolist()
    names = ", ".join(model.states[i] for i in tracked)
    return Check.at_least(
        "inputs can hold the set points",
        slow / max(quicker, 1e-3),
        _FADES,
        f"No steady input holds {names} at any set point{'s' * (len(tracked) > 1)}: in this log the inputs move "
        + ("these signals only together, or only for a while. " if len(tracked) > 1 else "it only for a while. ")
        + "Track fewer signals, or other ones.",
    )


def _without_a_cost(check: Check) -> Check:
    """The usual advice is to change the cost."""
    if check.name not in ("stable", "margin of stability", "comes to rest"):
        return check
    advice = "Record for longer, with larger and more frequent steps, and only where the plant is to work."
    return replace(check, reason=f"{check.reason.split('. ')[0]}. {advice}")


def _check_peak(peak: float, asked: float) -> Check:
    return Check.at_most(
        "peak as asked",
        peak,
        asked,
        f"A peak sensitivity of {asked:g} was asked for, but the most robust controller found has {peak:.3g}. An "
        "unstable plant or a long dead time sets a floor under it, and so does a poor log. Ask for that much, or leave "
        "peak_sensitivity out.",
    )


def _bandwidth(loops: list[Robustness]) -> float:
    """Of the slowest direction. The typical one over the loops serves, since each run goes on as long as it needs."""

    def lowest(loop: Robustness) -> float:
        gives_way = int((largest_gain(loop.sensitivity[0]) > 0.7).long().argmax())
        return float(loop.jury.frequencies[gives_way]) if gives_way else loop.bandwidth

    return math.exp(sum(math.log(lowest(each)) for each in loops) / len(loops))
