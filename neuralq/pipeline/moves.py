"""The candidates for a controller of moves: designed on the surrogate, or of any kind and learned."""

import copy
import math

import torch
from torch import Tensor

from neuralq.checks.judges import Judge
from neuralq.checks.moves import MoveChecks
from neuralq.control.controller import Feedback
from neuralq.data.recording import Recording, Signals
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.pipeline.candidates import Candidate, Study
from neuralq.plants.rollout import roll_out
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.qfunctions.quadratics import Quadratics
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Reporter
from neuralq.tracking.design import USUAL_PEAK, Plan

_SLACKS = (1.0, 2.0, 6.0)  # each accepts this many times the least error after a load, for a more robust loop
_EASED = 1.5  # the factor by which a schedule may cost more over steps across the whole range
_ROWS = 24_000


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
        return LinearQ(self.checks.blank.under(self.checks.plan, self.data), self.data)

    def instruments_for(self, q: QFunction) -> None:
        """The observer has filtered the noise already."""

    def try_all_kinds(self) -> None:
        """The boldest design that passes. A schedule must earn its place beside one loop for the whole range."""
        if not (self.rehearses and self.method.is_usual):
            self.try_given(self.first_choice(), thorough=True)
            return
        designer = self.checks.designer
        for slack in _SLACKS:
            for scheduled in (False, True)[: 1 + designer.can_schedule]:
                plan = self.checks.plan if slack == 1 and not scheduled else designer.plan(scheduled, slack)
                self.check(candidate := self.solved(plan))
                if slack > 1:
                    candidate.notes.append(
                        "The boldest controller did not pass the checks, so this one is gentler. A richer log, or "
                        "wider limits, would allow a bolder one."
                    )
            if self.best().finding.passed:
                return

    def try_given(self, q: QFunction, thorough: bool, learned: bool = False) -> None:
        """A log shows a loop's answer to a load only faintly, so a Q-function that is ours to choose for rehearses."""
        if q.is_solved:
            raise InputError("This Q-function was solved on a surrogate, and cannot be trained. Fit its problem again.")
        if self.method.rehearse or (thorough and self.rehearses):
            twin = (self.untrained if learned else None) or (copy.deepcopy(q) if not self.method.rehearse else q)
            self.check(self.learn(twin, self._rehearsal(twin), "surrogate"))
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
        return candidate

    def check(self, candidate: Candidate) -> None:
        super().check(candidate)
        designer, peak = self.checks.designer, candidate.finding.margins.get("peak_sensitivity") or 0
        problem, model = designer.problem, designer.model
        if candidate.finding.passed and peak > 1.03 * USUAL_PEAK and not (problem.states_cost or problem.peak_sensitivity):
            candidate.notes.append(
                f"A peak sensitivity of {USUAL_PEAK} is out of reach, as it often is for an unstable plant. This "
                f"controller's is {peak:.3g}."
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
        """Of those that passed, the most robust if it is clearly so, and otherwise the cheapest."""
        passed = [each for each in self.candidates if each.finding.passed]
        if not passed:
            return min(self.candidates, key=lambda each: sum(check.failed for check in each.finding.checks))
        peaks = [max(each.finding.margins["peak_sensitivity"] or 0, USUAL_PEAK) for each in passed]
        robust = [each for each, peak in zip(passed, peaks, strict=True) if peak <= 1.1 * min(peaks)]
        least = min(each.finding.cost or 0 for each in robust)
        # A schedule eases into set points, but rejects loads faster wherever the plant is weak or slow.
        allowed = 1 if self.checks.designer.problem.states_cost else _EASED
        return next(each for each in reversed(robust) if (each.finding.cost or 0) <= allowed * least)

    @torch.no_grad()
    def _rehearsal(self, q: QFunction) -> Recording:
        """Runs from rest toward nearby set points, under the designed loop plus random moves."""
        designer, guide = self.checks.designer, Feedback(self.checks.solved(self.checks.plan)).hurried()
        domain = copy.deepcopy(q.domain).to("cpu", torch.float64)
        assert isinstance(domain, MoveDomain)
        model, memory, n, m = designer.model, domain.memory, designer.n, designer.m
        generator, length = torch.Generator().manual_seed(self.method.seed), min(2 * memory.stretch, 200)
        starts = [each.level for each in designer.points.all]
        levels = torch.stack(starts)[torch.arange(_ROWS // length) % len(starts)]

        def draw(size: Tensor) -> Tensor:
            return size * torch.randn(len(levels), len(size), generator=generator, dtype=torch.float64)

        y, u, upsets = levels.tensor_split([n, n + m], 1)
        if not memory.tracked:  # any level is a rest under some load
            y, u = domain.cost.base[:n] + draw(designer.y), domain.cost.base[n : n + m] + draw(designer.u)
        x = model.rest_state(y, torch.cat([u, upsets], 1))
        drift = model.advance(x, torch.cat([u, upsets], 1), model.lean[0], friction=False) - x
        loudness, seen = draw(torch.ones(1)).abs(), []
        given = torch.cat([y[:, memory.tracked] + loudness * draw(memory.wander) / 2, upsets], 1)
        first = torch.cat([y, given], 1)

        def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            reading, (own, guiding) = torch.cat([x[:, :n], given], 1), kept.tensor_split([memory.width(n, m)], 1)
            states = [memory.state(reading, own, model.is_angle), guide.state(reading, guiding)]
            states[0][:, memory.aims] = states[1][:, guide.q.domain.memory.size - len(memory.tracked) :] = given[:, : len(memory.tracked)]
            u = guide.act(states[1], limited=False) + loudness * draw(domain.inputs.scale) / 2
            seen.append(states[0])
            kept = [each.keep(state, u, own, model.is_angle) for each, state in zip((memory, guide.q.domain.memory), states, strict=True)]
            return u, torch.cat(kept, 1)

        def advance(x: Tensor, u: Tensor) -> Tensor:
            return model.advance(x, torch.cat([u, upsets], 1), model.lean[0], friction=False) - drift

        kept = torch.cat([memory.at_rest(first, u, model.is_angle), guide.at_rest(first, u)], 1)
        _, inputs, _ = roll_out(law, advance, x, kept, length)
        states, place = torch.stack(seen, 1).flatten(0, 1), torch.arange(length).repeat(len(x))
        moves = inputs.transpose(0, 1).flatten(0, 1) - states[:, memory.last_input]
        signals: Signals = domain.signals
        return Recording(signals, [[Rows(domain.period * place.double(), states, moves, place == 0, place)]])
