"""The candidates for a controller of moves: designed on the surrogate, or of any kind and learned."""

import copy
import math

import torch

from neuralq.checks.judges import Judge
from neuralq.checks.moves import MoveChecks
from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.losses.linear_residual import Instruments
from neuralq.pipeline.candidates import Candidate, Study
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.qfunctions.quadratics import Quadratics
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Reporter
from neuralq.tracking.design import USUAL_PEAK
from neuralq.tracking.plan import Plan

_SLACKS = (None, 1.0, 3.0, 10.0)  # each accepts this many times the least error after a load, for a more robust loop
_EARNED = 0.85  # the share of one loop's error after a load that a schedule must come under


def study_for(judge: Judge, method: Method, reporter: Reporter, device: torch.device | None) -> Study:
    return (MoveStudy if isinstance(judge.domain, MoveDomain) else Study)(judge, method, reporter, device)


class MoveStudy(Study):
    @property
    def checks(self) -> MoveChecks:
        assert self.judge.moves is not None
        return self.judge.moves

    @property
    def can_rehearse(self) -> bool:
        return self.judge.moves is not None

    def unlearned(self) -> Candidate:
        assert isinstance(self.judge.domain, MoveDomain)
        return Candidate(Quadratics(self.judge.domain), {})

    def first_choice(self) -> QFunction:
        return LinearQ(self.checks.blank.under(self.checks.designer.plan_for_learning, self.data), self.data)

    def instruments_for(self, q: QFunction) -> Instruments | None:
        plan = self.checks.designer.plan_for_learning
        noisy = not self.judge.identified.tables.is_exact(1e-6)
        return plan.lesson if noisy and q.is_fixed_basis and q.domain.memory.is_like(plan.memory) else None

    def try_all_kinds(self) -> None:
        """The boldest design that passes. A schedule must earn its place beside one loop for the whole range."""
        if not (self.rehearses and self.method.is_usual):
            self.try_given(self.first_choice(), thorough=True)
            return
        designer = self.checks.designer
        for slack in _SLACKS:
            plans = [designer.boldest if slack is None else designer.plan(False, slack)]
            if designer.can_schedule and slack != 1:
                scheduled = designer.plan(True, slack)
                plans.insert(scheduled.merit > _EARNED * plans[0].merit, scheduled)
            for plan in plans:
                self.check(candidate := self.solved(plan))
                if slack is not None and slack > 1:
                    candidate.notes.append(
                        "The boldest controller did not pass the checks, so this one is gentler. A richer log, or "
                        "wider limits, would allow a bolder one."
                    )
                if candidate.finding.passed and not designer.problem.states_cost:
                    return
            if self.best().finding.passed:
                return

    def try_given(self, q: QFunction, thorough: bool, learned: bool = False) -> None:
        """A log shows a loop's answer to a load only faintly, so a Q-function that is ours to choose for rehearses."""
        if q.is_solved:
            raise InputError("This Q-function was solved on a surrogate, and cannot be trained. Fit its problem again.")
        if self.method.rehearse or (thorough and self.rehearses):
            twin = (self.untrained if learned else None) or (copy.deepcopy(q) if not self.method.rehearse else q)
            self.check(self._rehearsed(twin))
            if self.method.rehearse or self.best().finding.passed:
                return
        self.check(self.record(q, "log") if learned else self.learn(q))

    def solved(self, plan: Plan) -> Candidate:
        method = {"loss": "galerkin", "solver": "newton", "source": "surrogate"}
        q = self.checks.solved(plan).to(self.device)
        candidate = Candidate(q, {"kind": q.kind} | method)
        candidate.notes += [
            f"The log does not show what {name} does clearly enough to answer it, so the controller waits for its "
            f"effect. To change that, record more and larger changes of {name}."
            for name in plan.deaf
        ]
        if not self.checks.designer.is_quadratic:
            candidate.notes.append(
                "The cost was taken for the quadratic that matches it near its least value. To learn the cost itself, "
                "ask for a flexible kind of Q-function, such as the MLP."
            )
        return candidate

    def check(self, candidate: Candidate) -> None:
        super().check(candidate)
        designer, peak = self.checks.designer, candidate.finding.margins.get("peak_sensitivity") or 0
        problem, model = designer.problem, designer.model
        if (
            candidate.finding.passed
            and peak > 1.03 * USUAL_PEAK
            and not (problem.states_cost or problem.peak_sensitivity)
        ):
            cause = "is out of reach, as it often is for an unstable plant" if candidate.q.is_solved else "was aimed at"
            candidate.notes.append(f"A peak sensitivity of {USUAL_PEAK} {cause}. This controller's is {peak:.3g}.")
        if (
            candidate.q.is_solved
        ):  # its residual on the log would hold the observer's surprises, and no error of its own
            candidate.bellman_error = None
        if (points := designer.points).is_trimmed:
            name = [*model.states, *model.inputs][points.variable]
            low, high = (float(points.along[end].level[points.variable]) for end in (0, -1))
            candidate.notes.append(
                f"The log shows the plant well only for {name} from {low:.4g} to {high:.4g}, so the margins hold "
                "there. To widen that, record more steps near the ends of the range."
            )
        for i in designer.guarded:
            name, low, high = model.states[i], float(model.low[i]), float(model.high[i])
            candidate.notes += [
                f"The log covers {name} from {low:.4g} to {high:.4g}, and does not reach its limit of {limit:.4g}. "
                "Keeping that limit rests on the plant acting there as it does in the log."
                for limit in problem.limits[name]
                if math.isfinite(limit) and not low <= limit <= high
            ]

    def best(self) -> Candidate:
        """The cheapest that passed, or else the one with the fewest faults."""
        if passed := [each for each in self.candidates if each.finding.passed]:
            return min(passed, key=lambda each: each.finding.cost or 0)
        return min(self.candidates, key=lambda each: len({check.name for check in each.finding.checks if check.failed}))

    def _rehearsed(self, q: QFunction) -> Candidate:
        """Under a quadratic cost the answer is known, and a fixed basis need only come near it."""
        designer = self.checks.designer
        plan = designer.plan_for_learning
        if not q.domain.memory.is_like(plan.memory):
            raise InputError(
                "This Q-function's observer was made for another log or problem. Make it anew, to rehearse."
            )
        rows = plan.lesson.runs(self.method.seed, q.domain.period)
        if self.method.is_usual and designer.is_quadratic:
            teacher, like = self.checks.solved(plan), q.to(self.device).domain.low
            if q.imitate(teacher.to(like), rows.states[::3].to(like)):
                return self.record(q, "surrogate")
        return self.learn(q, Recording(q.domain.signals, [[rows]]), "surrogate")
