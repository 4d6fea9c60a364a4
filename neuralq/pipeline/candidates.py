"""Learning the Q-functions among which one is chosen: from the log, on the surrogate, or both."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from neuralq.checks.agents import Population
from neuralq.checks.check import Finding
from neuralq.checks.figures import bellman_error, held_out_error
from neuralq.checks.judges import Judge
from neuralq.checks.loop import is_far_from_known
from neuralq.control.feedback import Feedback
from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.losses.linear_residual import Instruments
from neuralq.memory.history import History
from neuralq.memory.memory import Memory
from neuralq.pipeline.defaults import is_linear_quadratic, main_kind, polynomials
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.rehearsal.choice import blank_table, log_teaches_better, solver_for
from neuralq.rehearsal.recorded import rehearsal
from neuralq.rehearsal.world import World
from neuralq.solvers.choice import Method
from neuralq.solvers.level import anchor, sample_states
from neuralq.solvers.progress import Postponed, Reporter, State
from neuralq.solvers.solver import Outcome, Solver, Task
from neuralq.surrogates.design import CAUTIONS, Design
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.robustness import MOST_DOUBT

MakeQ = Callable[[Problem, Recording], QFunction]
_AS_GOOD = 0.01  # costs on the surrogate that differ by less are a tie
_TRUER = 0.7  # a tie goes to a later candidate only if its Bellman error is at most this share
_CLEAN = 1e-2  # an unexplained share of the motion that is only the surrogate's own error
_PROMISE = 0.3  # the share of the gain that J promises which a controller may miss before more is tried


@dataclass
class Candidate:
    q: QFunction
    method: dict[str, str]
    notes: list[str] = field(default_factory=list)
    reports: Postponed | None = None
    outcome: Outcome = field(default_factory=Outcome)
    finding: Finding = field(default_factory=Finding)
    bellman_error: float | None = None
    settings: dict[str, str | float] = field(default_factory=dict)


class Study:
    """The candidates for one problem, cheapest first. Each is checked at once, so that none is tried in vain."""

    def __init__(
        self, judge: Judge, method: Method, reporter: Reporter, device: torch.device | None, resume: State | None = None
    ) -> None:
        self.judge, self.method, self.reporter, self.device, self.resume = judge, method, reporter, device, resume
        self.data, self.designer, self.candidates = judge.data, judge.designer, list[Candidate]()
        self.untrained: QFunction | None = None  # of a Q-function that was learned in a batch
        self.rehearses = method.rehearse is not False and self.can_rehearse
        if method.rehearse and not self.rehearses and not judge.objects:
            raise InputError(
                "Only one plant can be rehearsed, and not a finite chain, whose table is its own model. A cost that is "
                "known only by samples also needs measured states, a discount, and the default loss and solver. Leave "
                "rehearse out."
            )

    @property
    def can_rehearse(self) -> bool:
        return self.designer is not None or self.world is not None

    @property
    def world(self) -> World | None:
        return self.judge.world if self.method.may_look_ahead else None

    def unlearned(self) -> Candidate:
        """What stands in a result where the data allow no learning."""
        return self.record(LinearQ(self.judge.domain, self.data), "log")

    def first_choice(self) -> QFunction:
        """The kind that suits the log, untrained."""
        return main_kind(self.judge, self._domain(self._memory()), self.method.seed)

    @property
    def is_exact(self) -> bool:
        """Whether the surrogate's Q-function is the answer. For a smooth input, Simpson's rule on the log is finer."""
        return (
            self.teaches_directly
            and is_linear_quadratic(self.judge)
            and (self.data.signals.hold or self.data.signals.partial)
        )

    @property
    def teaches_directly(self) -> bool:
        return self.rehearses and self.method.is_usual and self.designer is not None and self.designer.suits_linear_law

    def try_all_kinds(self) -> None:
        """For a problem alone."""
        if self.teaches_directly:
            self._try_designs()
            if self.is_exact or (self.designer and self.designer.memory.holds_input):
                return  # an observer was made for the linear law, and is too large for any other
        elif not is_linear_quadratic(self.judge) and (linear := self.linear_law()):
            self.check(linear)
        simple = polynomials(self.judge, self._domain(self._memory())) if self.method.is_usual else []
        for q in simple:
            self.try_given(q, thorough=False)
        if (table := self.table()) is not None and not self.prefers_log:
            self._rehearse(table)
            if self.candidates[-1].finding.passed and not simple:
                return
        main = self.first_choice()
        if main.is_fixed_basis or not self.method.is_usual:
            self.try_given(main, thorough=True)
        if self.method.is_usual and self.method.solver is None and main.is_flexible:
            network = MLP(copy.deepcopy(main.domain).cpu(), seed=self.method.seed) if main.is_fixed_basis else main
            if self._could_do_better(network):
                self.try_given(network, thorough=True)
        if table is not None and self.prefers_log and not self.best().finding.passed:
            self._rehearse(table)

    def linear_law(self) -> Candidate | None:
        """The judge's own, where rehearsal has a world."""
        law = self.judge.linear_law if self.world else None
        return law and self._adopted(LinearQ(copy.deepcopy(self.judge.domain), self.data), *law)

    def table(self) -> QFunction | None:
        """An empty one, where it can be filled and no quadratic is exact."""
        return blank_table(self.world) if self.world and not is_linear_quadratic(self.judge) else None

    @cached_property
    def prefers_log(self) -> bool:
        return not self.method.rehearse and (self.world is None or log_teaches_better(self.world))

    def try_given(self, q: QFunction, thorough: bool, learned: bool = False) -> None:
        """From the log, unless told to rehearse. If `thorough`, a fresh twin rehearses where that may do better."""
        if self.method.rehearse or q.is_solved:
            self._rehearse(q)
            return
        thorough = thorough and self.rehearses and not (q.domain.memory.depth and self.designer is None)
        twin = (self.untrained if learned else copy.deepcopy(q)) if thorough else None
        if twin is not None and twin.is_quadratic and not twin.tied and self.teaches_directly and not self.candidates:
            self._rehearse(twin)
            twin = None
            if self.is_exact and self.best().finding.passed:
                return
        if twin is not None and not (q.is_fixed_basis or learned or self.prefers_log):
            self._rehearse(twin)
            twin = None
            if self.candidates[-1].finding.passed:
                return
        self.check(self.record(q, "log") if learned else self.learn(q))
        if twin is not None and not self._keeps_its_promise(self.best()) and not self._is_hopeless():
            self._rehearse(twin)

    def learn(
        self, q: QFunction, data: Recording | None = None, source: str = "log", solver: Solver | None = None
    ) -> Candidate:
        method = replace(self.method, solver=solver or self.method.solver)
        objective, solver = method.pair(q.to(self.device))
        reporter, resume = self._reporter_for(solver.is_quick and (q.is_fixed_basis or q.is_solved))
        instruments = self.instruments_for(q) if data is None else None
        outcome = solver.learn(q, Task(data or self.data, objective, self.method.seed, resume, instruments), reporter)
        candidate = self.record(q, source, solver)
        candidate.outcome, candidate.reports = outcome, reporter if isinstance(reporter, Postponed) else None
        if q.domain.agents:
            self._silence_unidentified(candidate)
        return candidate

    def instruments_for(self, q: QFunction) -> Instruments | None:
        """What removes the bias of sensor noise from a fixed basis, where the log shows such noise."""
        domain = q.domain
        if domain.agents or domain.inputs.indicators or domain.signals.partial or not q.is_fixed_basis:
            return None
        return self.judge.identified.instruments

    def adopt(self, design: Design, q: LinearQ | None = None) -> Candidate:
        """The quadratic on which the residual vanishes at every step of the design's teacher."""
        q = LinearQ(self._domain(design.teacher.memory), self.data) if q is None else q
        candidate = self._adopted(q, design.quadratic, design.teacher.origin)
        if design.caution:
            candidate.notes.append(
                "The best controller for this cost did not pass the checks, so this one is gentler: it was learned "
                f"with H {1 + design.caution:g} times as curved in the input. A richer log would allow a bolder one."
            )
        return candidate

    def record(self, q: QFunction, source: str, solver: Solver | None = None) -> Candidate:
        objective, solver = replace(self.method, solver=solver or self.method.solver).pair(q)
        method = {"kind": q.kind, "loss": objective.loss, "solver": solver.name, "source": source}
        given = {**vars(objective), **solver.settings(), "seed": self.method.seed}
        settings = {name: _shown(each) for name, each in given.items() if each is not None}
        return Candidate(q, method, settings=settings)

    def check(self, candidate: Candidate) -> None:
        q, (converged, left_out) = candidate.q, candidate.outcome
        candidate.finding = self.judge.hear(q, converged is None or bool(converged.any()))
        if q.is_finite() and candidate.method["source"] == "log":
            candidate.bellman_error = held_out_error(q, self.data, left_out)
        elif q.is_finite():
            steps = q.domain.excerpt(self.data)
            candidate.bellman_error = bellman_error(q, steps, steps.firsts, 4096)
        self.candidates.append(candidate)

    def best(self) -> Candidate:
        """Of those that passed and cost about the least, the first unless another is clearly truer.

        With none, the first that got as far as the closed loop: it is the simplest, so its faults name the cause best.
        """
        passed = [each for each in self.candidates if each.finding.passed]
        if not passed:
            return min(self.candidates, key=lambda each: each.bellman_error is None)
        heights = [(each.finding.cost or 0.0) - float(self.judge.domain.floor) for each in passed]
        chosen, *others = (
            each for each, height in zip(passed, heights, strict=True) if height <= min(heights) * (1 + _AS_GOOD)
        )
        for each in others:
            chosen = each if (each.bellman_error or 0.0) < _TRUER * (chosen.bellman_error or 0.0) else chosen
        return chosen

    def _adopted(self, q: LinearQ, law: Quadratic, origin: torch.Tensor) -> Candidate:
        q.to(self.device).adopt(law, origin)
        anchor(q, self.data)
        candidate = self.record(q, "surrogate")
        candidate.reports = self.reporter.postponed()
        if candidate.reports:
            candidate.reports("galerkin", 1.0, q, {"loss/galerkin": held_out_error(q, self.data) ** 2 / 2})
        return candidate

    def _try_designs(self) -> None:
        """From the boldest, until one passes. Those that the witness already finds unsound need no trial."""
        assert self.designer is not None
        for caution in CAUTIONS:
            for design in self.designer.designs(caution):
                if design.robustness.is_sound or not self.candidates:
                    self.check(self.adopt(design))
            if self.candidates and self.best().finding.passed:
                return
        if not self.candidates:
            self.check(self.record(LinearQ(self.judge.domain, self.data), "surrogate"))
            self.candidates[-1].finding = self.judge.hear(self.candidates[-1].q, converged=False)

    def _rehearse(self, q: QFunction) -> None:
        if self.world and not q.domain.memory.depth and not (q.is_fixed_basis and self.designer):
            self.check(self.learn(q, None, "surrogate", solver_for(q, replace(self.world, learner=_on_cpu(q)))))
            return
        if self.designer is None or q.is_solved:
            raise InputError(
                "A table is filled by rehearsal on measured states, with the default loss and solver; and so is any "
                "rehearsal of a cost that is known only by samples. Leave out rehearse, loss, solver and history."
            )
        designer, found = self.designer, self.judge.identified
        domain = _on_cpu(q)
        if self.teaches_directly and isinstance(q, LinearQ) and q.is_quadratic and not q.tied:
            design = designer.on(domain.memory)
            if design is not None:
                self.check(self.adopt(design, q))
                return
        passed = (each.q for each in reversed(self.candidates) if each.finding.passed and each.q.names == q.names)
        guide = next((Feedback(each).double() for each in passed), None)
        # A log with sensor noise would bring back the bias that the surrogate is free of.
        log = None if found.surrogate.sensed.any() or found.surrogate.is_linear else self.data
        data = rehearsal(found, domain, guide, log, self.method.seed)
        self.check(self.learn(q, data, "surrogate" if log is None else "both"))

    def _keeps_its_promise(self, candidate: Candidate) -> bool:
        """Whether it passed, and gains on the surrogate most of what its own J predicts."""
        if not candidate.finding.passed or self.designer is None:
            return candidate.finding.passed
        q, cost = candidate.q, candidate.finding.cost or 0.0
        with torch.no_grad():
            promised = float(q.value(sample_states(q, self.data)).mean())
        logged = next((check.limit for check in candidate.finding.checks if check.name == "beats the log"), None)
        return cost - promised <= _PROMISE * abs((logged or 2 * cost) - promised)

    def _could_do_better(self, network: QFunction) -> bool:
        """Whether a network is worth its time: the others fall short, or a clean log allows a nearly exact answer."""
        if not self.candidates:
            return True
        best, clean = self.best(), self.judge.identified.tables.is_exact(_CLEAN)
        if network.is_small_and_smooth and clean and (best.bellman_error or 1.0) > _CLEAN:
            return True
        if self.data.signals.partial and self.designer and self.designer.suits_linear_law:
            return False  # on a memory that was made for a linear law, it has little to add
        return not (self._keeps_its_promise(best) or self._is_hopeless())

    def _is_hopeless(self) -> bool:
        """Whether the log leaves the way far from known, or even the gentlest linear loop in doubt."""
        designer = self.designer
        rehearsed = (each for each in self.candidates if each.method.get("source") == "surrogate" and each.q.is_solved)
        if any(is_far_from_known(each.finding) for each in rehearsed):
            return True
        if designer is None or not designer.suits_linear_law or designer.soundest:
            return False
        doubts = [design.robustness.doubt for caution in CAUTIONS for design in designer.designs(caution)]
        return min(doubts, default=0) > MOST_DOUBT

    def _reporter_for(self, quick: bool) -> tuple[Reporter, State | None]:
        """Slow solvers report as they go, and can resume. One that an earlier run finished repeats quietly."""
        if quick:
            return self.reporter.postponed(), None
        self.reporter.candidate = number = len(self.candidates)
        if self.resume is None or number > int(self.resume["candidate"]):
            return self.reporter, None
        if number < int(self.resume["candidate"]):
            return Reporter(), None
        self.reporter.step = int(self.resume["reported"] - self.resume["step"])
        return self.reporter, self.resume

    def _memory(self) -> Memory | None:
        if not self.data.signals.partial:
            return History()
        return self.designer.memory if self.designer else None

    def _domain(self, memory: Memory | None) -> Domain:
        if memory == History():
            return copy.deepcopy(self.judge.domain)
        return Domain.from_data(self.judge.domain.problem, self.data, history=memory)

    @torch.no_grad()
    def _silence_unidentified(self, candidate: Candidate) -> None:
        """An agent whose policy the data leave open gets the input that costs least, which ignores the state."""
        q, converged = candidate.q, candidate.outcome.converged
        assert isinstance(q, LinearQ)
        q.value_weights.nan_to_num_(0, 0, 0)
        lost = ~q.theta.isfinite().all(-1) | (False if converged is None else ~converged)
        q.theta[lost] = 0
        agents = Population.under(q, self.data).unidentified | lost.cpu()
        if agents.any() and not agents.all():
            q.theta[agents] = 0
            listed = ", ".join(str(i + 1) for i in agents.flatten().nonzero()[:20, 0].tolist())
            candidate.notes.append(
                f"The input of {int(agents.sum())} of the agents ({listed}) has too little effect to identify a "
                "policy, so their gain is zero. Excite them more strongly."
            )


def _on_cpu(q: QFunction) -> Domain:
    return copy.deepcopy(q.domain).to("cpu", torch.float64)


def _shown(setting: object) -> str | float:
    return setting if isinstance(setting, str | int | float) else getattr(setting, "__name__", type(setting).__name__)
