"""The rounds themselves: collecting, learning on everything so far, and choosing among the checkpoints."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from neuralq.checks.check import Check
from neuralq.checks.judges import Judge, examine
from neuralq.control.exploration import Explorer, Leash
from neuralq.control.trials import Operator, Trial
from neuralq.data.recording import Recording
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.pipeline.candidates import Candidate, MakeQ, Study
from neuralq.pipeline.fit import Entry, fit_each
from neuralq.pipeline.rehearsed_round import rehearse_round
from neuralq.plants.environments import Actor, Environment, Stop
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem
from neuralq.qfunctions import packing
from neuralq.qfunctions.base import QFunction
from neuralq.rehearsal.lookahead import Lookahead
from neuralq.rehearsal.sweeps import Sweeps
from neuralq.rehearsal.world import gentleness
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Progress, Reporter, State, prefixed, under
from neuralq.solvers.solver import Task

_SOURCES = ("log", "surrogate", "both")


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """A budget of `samples` steps, every one counted, those spent on choosing among checkpoints too.

    Attributes:
        count: the number of rounds. With 1, all but the final trial is a log of random inputs.
        length: the most steps in an episode while collecting. Short ones visit more starts.
        amplitude: of the excitation, for an input without limits.
    """

    samples: int
    count: int | None = None
    length: int | None = None
    amplitude: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        if min(self.count or 1, self.length or 1) < 1 or self.samples < 50 * (self.count or 2):
            raise InputError(f"{self.samples} samples are too few. Allow at least 50 for each round, and 100 in all.")


@dataclass
class Campaign:
    environment: Environment
    problem: Problem
    rounds: Rounds
    make_q: MakeQ | None
    method: Method
    device: torch.device
    reporter: Reporter
    trains = True  # whether each round's checkpoint is of the caller's kind

    def __post_init__(self) -> None:
        samples, self.seed = self.rounds.samples, self.method.seed
        count = self.rounds.count or min(
            max(samples // 200, 2), 20 if samples >= 4000 and not self.method.may_look_ahead else 10
        )
        self.reserve = max(samples // 12, min(samples // 8, 100), min(samples // 4, 100 * self.environment.width - 100))
        # The first round, which is all random, is twice the size of the others.
        edges = [round((samples - self.reserve) * (i + 2) / (count + 1)) for i in range(count)]
        self.shares = [b - a for a, b in zip([0, *edges], edges, strict=False)]
        self.length = self.rounds.length or (
            self.environment.episode_steps
            if count == 1
            else max(50, min(self.environment.episode_steps, edges[0]) // 4)
        )
        self.collected: list[Rows] = []
        self.checkpoints: list[QFunction] = []
        self.sources: list[str] = []
        self._recorded, self._unrecorded_before = self.environment.owed, self.environment.unrecorded

    @property
    def spent(self) -> int:
        return self._recorded + self.environment.unrecorded - self._unrecorded_before

    def recording(self) -> Recording:
        return Recording(self.environment.signals, [[rows] for rows in self.collected])

    def play_round(self) -> None:
        number, q = len(self.collected), self.checkpoints[-1] if self.checkpoints else None
        usable = q is not None and q.is_finite()
        lower, upper = self.environment.bounds
        inputs = InputSet(self.problem, self.environment.signals.driving)
        inputs.lower, inputs.upper = (
            inputs.lower.clamp(min=torch.tensor(lower)),
            inputs.upper.clamp(max=torch.tensor(upper)),
        )
        explorer = Explorer(
            self._collector(q) if q and usable else None,
            inputs,
            np.asarray(self.rounds.amplitude),
            [self.seed, number],
            gentleness(q.domain.pace) if q and self.trains and self.sources[-1] == "surrogate" else 1,
        )
        leash = self._leash() if len(self.shares) > 1 else None
        rows = self.environment.run(explorer, self.shares[number], self.length, self._starts(number), stop=leash)
        self.collected.append(self._counted(rows))
        data = self.reporter.data = self.recording()
        q, source = self._train(data, copy.deepcopy(q) if usable else None)
        self.checkpoints.append(q)
        self.sources.append(source)
        if self.reporter:
            episode_cost = float(Trial.of(self.collected[-1], q.domain).totals.mean())
            scalars = {"rounds/samples": float(self.spent), "rounds/episode_cost": episode_cost}
            self.reporter("rounds", (number + 1) / len(self.shares), q, scalars, state=self.state)

    def choose(self) -> tuple[Candidate, Judge]:
        """The last checkpoint, unless one of a few before it does clearly better from the same starts; then checked."""
        judge, left = examine(self.problem, self.recording()), self.rounds.samples - self.spent
        study = Study(judge, self.method, Reporter(), self.device)

        @cache
        def checked(q: QFunction) -> Candidate:
            source = self.sources[self.checkpoints.index(q)]
            world = study.world if source == "surrogate" and not q.is_fixed_basis else None
            solver = (Sweeps if q.is_solved else Lookahead)(world) if world else None
            study.check(candidate := study.record(q, source, solver))
            return candidate

        owed = self.method.rehearse and self.sources[-1] == "log"
        if study.rehearses and (owed or not checked(self.checkpoints[-1]).finding.passed):
            self._learn_afresh()
        left //= (width := self.environment.width)
        wanted = left if _is_sparse(self.collected[0]) else max(self.length, left // 12)
        length = max(1, min(self.environment.episode_steps, wanted, left // 2))
        # Doing nothing takes a share too.
        rivals = self._rivals()[: min(left // length - 1 if left < 6 * length else left // (3 * length), 4)]
        episodes, seed = width * (left // (length * (len(rivals) + 1))), self._starts(len(self.shares))

        def totals(actor: Actor) -> Tensor:
            rows = self._counted(self.environment.run(actor, episodes * length, length, seed, episodes))
            # So short a trial ends before a drift does harm, but the charge for straying shows it.
            strayed = (rows.starts.cumsum(0) - 1).bincount(judge.domain.straying(rows.states) * (rows.remaining() > 0))
            return Trial.of(rows, judge.domain).totals + judge.domain.period * strayed

        trials = [totals(q.controller()) for q in rivals]
        ranked = sorted(range(len(rivals)), key=lambda i: -max(0.0, _sure_gain(trials[0], trials[i], 0.1)))
        idle, order = (
            totals(Operator(None, judge.domain, slice(None), np.zeros(0))),
            [rivals[i] for i in ranked] or self.checkpoints[-1:],
        )
        for q in order:
            candidate = checked(q)
            if rivals:
                candidate.finding.checks.append(check_trial(trials[rivals.index(q)], idle))
            if candidate.finding.passed or judge.objects:
                return candidate, judge
        return checked(order[0]), judge

    def _collector(self, q: QFunction) -> Actor:
        return q.controller()

    def _leash(self) -> Stop:
        signals = self.environment.signals
        return Leash(Cost(self.problem, signals.states, signals.inputs, separable=False))

    def _learn_afresh(self) -> None:
        """One more checkpoint, by `fit` on every round's rows. It may rehearse, which spends no samples."""
        entry = Entry(self.problem, self.make_q, self.seed, ())
        (result,) = fit_each([entry], self.recording(), self.method, self.device, None)
        if not result.reasons:
            self.checkpoints.append(result.q)
            self.sources.append(result.method["source"])

    def _rivals(self) -> list[QFunction]:
        """The last two, then others by what each cost while collecting the next round: the only free evidence."""
        finite = [q for q in self.checkpoints if q.is_finite()]
        if self.sources[-1] == "surrogate" and self.trains:  # the others were only to explore
            return finite[-1:]
        pairs = zip(self.checkpoints, self.collected[1:], strict=False)
        logged = {
            q: float(Trial.of(rows, q.domain).totals.mean()) for q, rows in pairs if q in finite[len(finite) // 3 : -1]
        }
        return list(dict.fromkeys([*finite[:-3:-1], *sorted(logged, key=logged.__getitem__)]))

    def state(self) -> State:
        state = {"sources": torch.tensor([_SOURCES.index(each) for each in self.sources])}
        for i, (rows, q) in enumerate(zip(self.collected, self.checkpoints, strict=True)):
            state |= prefixed(f"rows.{i}.", rows.tensors()) | prefixed(f"q.{i}.", packing.pack(q))
        return state

    def load(self, state: State) -> None:
        self.reporter.step = int(state["reported"])
        self.sources = [_SOURCES[i] for i in state["sources"]]
        while rows := under(f"rows.{len(self.collected)}.", state):
            packed = under(f"q.{len(self.collected)}.", state)
            self.collected.append(self._counted(Rows(**rows)))
            custom = self.make_q(self.problem, self.recording()).own_module() if self.make_q and self.trains else None
            cost = self.problem.cost if callable(self.problem.cost) else None
            self.checkpoints.append(packing.unpack(packed, copy.deepcopy(custom), cost).to(self.device))
        self.reporter.data = self.recording()

    def _train(self, data: Recording, q: QFunction | None) -> tuple[QFunction, str]:
        """Minibatches go on from the last round. Other solvers start afresh, on a basis fitted to all the data."""
        number, count, instruments = len(self.collected), len(self.shares), None
        study = cache(lambda: Study(examine(self.problem, data), self.method, Reporter(), self.device))
        reporter = Reporter([partial(self._relay, number)] if self.reporter else [], data)
        if self.method.may_look_ahead and (
            rehearsed := rehearse_round(study(), self.make_q, q, number, count, reporter)
        ):
            return rehearsed, "surrogate"
        if q is not None and not q.is_solved and self.method.pair(q)[1].is_gradual:
            q.domain.widen(data)
        else:
            judge = study().judge
            q = self.make_q(self.problem, data) if self.make_q else None
            if study().is_exact and judge.designer and judge.designer.soundest and q is None:
                return study().adopt(judge.designer.soundest).q, "surrogate"
            q = (q or study().first_choice()).to(self.device)
            instruments = study().instruments_for(q)
        objective, solver = self.method.pair(q)
        # The last round gets a third of the steps, since its result is the one that counts.
        share = 1 / 2 if count == 1 else 1 / 3 if number == count else 2 / (3 * (count - 1))
        task = Task(data, objective, self.seed * 1000 + number, None, instruments, hold_out=count == 1)
        solver.for_round(q, objective, self.rounds.samples, share).learn(q, task, reporter)
        return q, "log"

    def _relay(self, number: int, progress: Progress) -> None:
        done = (number - 1 + progress.done) / len(self.shares)
        self.reporter("rounds", done, progress.q, progress.scalars, steps=100 if progress.state else 1)

    def _counted(self, rows: Rows) -> Rows:
        self._recorded += int((~rows.starts).sum())
        return rows

    def _starts(self, number: int) -> int:
        """Seeds of episodes, far from the small ones on which controllers are usually scored."""
        return (1 + self.seed % 1000) * 1_000_000_007 % 2**31 + number * 1_000_003


def _is_sparse(rows: Rows) -> bool:
    """Whether most steps earn the same, so that a short episode may end before a controller has shown anything."""
    if rows.costs is None or rows.has_endings:
        return False
    costs = rows.costs[rows.remaining() > 0]
    return bool((costs == costs.median()).double().mean() > 0.5)


def _sure_gain(baseline: Tensor, totals: Tensor, guess: float) -> float:
    """The gain over the baseline from the same starts, less its error. For one episode, that share is a `guess`."""
    gains = baseline - totals
    doubt = gains.std() / math.sqrt(len(gains)) if len(gains) > 1 else guess * baseline[0].abs()
    return float(gains.mean() - doubt)


def check_trial(totals: Tensor, idle: Tensor) -> Check:
    mine, other = float(totals.mean()), float(idle.mean())
    return Check.at_most(
        "beats doing nothing on the plant",
        mine,
        min(mine + _sure_gain(idle, totals, 0.01), other) - 1e-9 * abs(other) - 1e-300,
        f"On the plant itself the controller did not clearly beat doing nothing: from the same starts its episodes "
        f"cost {mine:.4g}, against {other:.4g}. Check that the input reaches the plant, then allow more samples.",
    )
