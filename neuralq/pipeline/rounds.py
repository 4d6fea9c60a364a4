"""Learning in rounds: collect under the current policy plus excitation, learn on everything so far, repeat."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from neuralq.checks.survey import Survey
from neuralq.checks.verdict import describe, held_out_error
from neuralq.control.exploration import Explorer, Leash
from neuralq.control.trials import Trial
from neuralq.data.recording import Recording
from neuralq.data.rows import Rows
from neuralq.errors import InputError, Rejected
from neuralq.pipeline.defaults import choose_method, choose_q
from neuralq.pipeline.fit import conclude, learn, named, seeded
from neuralq.pipeline.result import Result
from neuralq.plants.environments import Environment, Gym, as_environment
from neuralq.plants.plant import Plant
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem
from neuralq.qfunctions import packing
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.solvers import minibatch
from neuralq.solvers.level import settle
from neuralq.solvers.progress import Callback, Progress, Reporter, State, prefixed, under
from neuralq.solvers.settings import Minibatch, Solver


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """A budget of `samples` steps, every one counted, those spent on choosing among checkpoints too.

    Attributes:
        count: the number of rounds. With 1, the whole budget is a log of random inputs.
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


def fit_in_rounds(
    environment: Environment | Plant,
    budget: int | Rounds,
    problem: Problem | None = None,
    *,
    make_q: Callable[[Problem, Recording], QFunction] | None = None,
    loss: str | None = None,
    solver: str | Solver | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    callbacks: Sequence[Callback] = (),
    resume: State | None = None,
) -> Result:
    """Learn on a plant or a `Gym` within a budget of samples. The other arguments are as for `fit`.

    `make_q(problem, data)`, such as `nq.MLP`, makes the Q-function; by default one is chosen. The last
    controller is returned unless an earlier one beats it from the same starts.
    """
    began = time.perf_counter()
    environment = as_environment(environment)
    if problem is None and not isinstance(environment, Gym):
        raise InputError("A plant has no rewards. Give a problem with a cost.")
    problem = environment.problem() if problem is None and isinstance(environment, Gym) else problem
    assert problem is not None
    problem.check_names(environment.signals.states, environment.signals.inputs)
    rounds = Rounds(samples=budget) if isinstance(budget, int) else budget
    run = _Run(environment, problem, rounds, make_q, loss, solver, seed, torch.device(device), Reporter(callbacks))
    if resume:
        run.load(resume)
    while len(run.collected) < len(run.shares):
        with seeded(seed + len(run.collected)):
            run.play_round()
    q, data = run.best(), run.recording()
    result = describe(q, data)
    result.samples, result.bellman_error = run.spent, held_out_error(q, data)
    if not q.is_finite():
        result.reasons.append("Learning diverged. Allow more samples, or give a larger discount.")
    conclude(named(result, *choose_method(q, loss, solver, None, None)), run.reporter, began)
    if result.reasons:
        raise Rejected(result)
    return result


@dataclass
class _Run:
    environment: Environment
    problem: Problem
    rounds: Rounds
    make_q: Callable[[Problem, Recording], QFunction] | None
    loss: str | None
    solver: str | Solver | None
    seed: int
    device: torch.device
    reporter: Reporter

    def __post_init__(self) -> None:
        samples = self.rounds.samples
        count = self.rounds.count or min(max(samples // 200, 2), 10 if samples < 4000 else 20)
        self.reserve = 0 if count == 1 else samples // 12
        # The first round, which is all random, is twice the size of the others.
        edges = [round((samples - self.reserve) * (i + 2) / (count + 1)) for i in range(count)]
        self.shares = [b - a for a, b in zip([0, *edges], edges, strict=False)]
        self.length = self.rounds.length or (
            self.environment.episode_steps if count == 1 else max(50, self.environment.episode_steps // 4)
        )
        self.collected: list[Rows] = []
        self.checkpoints: list[QFunction] = []
        self.spent = 0

    def recording(self) -> Recording:
        return Recording(self.environment.signals, [[rows] for rows in self.collected])

    def play_round(self) -> None:
        number, q = len(self.collected), self.checkpoints[-1] if self.checkpoints else None
        usable = q is not None and q.is_finite()
        lower, upper = self.environment.bounds
        inputs = InputSet(self.problem, self.environment.signals.inputs)
        inputs.lower, inputs.upper = (
            inputs.lower.clamp(min=torch.tensor(lower)),
            inputs.upper.clamp(max=torch.tensor(upper)),
        )
        explorer = Explorer(
            q.controller() if q and usable else None,
            inputs,
            np.asarray(self.rounds.amplitude),
            [self.seed, number],
        )
        signals = self.environment.signals
        cost = Cost(self.problem, signals.states, signals.inputs, separable=False)
        leash = Leash(cost) if len(self.shares) > 1 else None
        rows = self.environment.run(explorer, self.shares[number], self.length, self._starts(number), stop=leash)
        self.collected.append(self._counted(rows))
        data = self.reporter.data = self.recording()
        q = self._train(data, copy.deepcopy(q) if usable else None)
        self.checkpoints.append(q)
        if self.reporter:
            episode_cost = float(Trial.of(self.collected[-1], q.domain).totals.mean())
            scalars = {"rounds/samples": float(self.spent), "rounds/episode_cost": episode_cost}
            self.reporter("rounds", (number + 1) / len(self.shares), q, scalars, state=self.state)

    def best(self) -> QFunction:
        """The last checkpoint, unless one of a few before it does clearly better from the same starts."""
        finite = [q for q in self.checkpoints if q.is_finite()]
        left = self.rounds.samples - self.spent
        length = min(self.environment.episode_steps, max(self.length, left // 12))
        rivals = min(len(finite), 4, left // length if left < 6 * length else left // (3 * length))
        if rivals < 2:
            return (finite or self.checkpoints)[-1]
        # What a checkpoint cost while collecting the next round is the only free evidence about it.
        pairs = zip(self.checkpoints, self.collected[1:], strict=False)
        logged = {
            q: float(Trial.of(rows, q.domain).totals.mean()) for q, rows in pairs if q in finite[len(finite) // 3 : -1]
        }
        candidates = list(dict.fromkeys([finite[-1], finite[-2], *sorted(logged, key=logged.__getitem__)]))[:rivals]
        episodes, seed = left // (length * len(candidates)), self._starts(len(self.shares))
        trials = [
            self._counted(self.environment.run(q.controller(), episodes * length, length, seed, episodes))
            for q in candidates
        ]
        totals = torch.stack([Trial.of(rows, q.domain).totals for rows, q in zip(trials, candidates, strict=True)])
        gains = totals[0] - totals
        doubt = gains.std(1) / math.sqrt(episodes) if episodes > 1 else 0.1 * totals[0].abs()
        return candidates[int((gains.mean(1) - doubt).clamp(min=0).argmax())]

    def state(self) -> State:
        state = {"step": torch.tensor(self.reporter.step)}
        for i, (rows, q) in enumerate(zip(self.collected, self.checkpoints, strict=True)):
            state |= prefixed(f"rows.{i}.", rows.tensors()) | prefixed(f"q.{i}.", packing.pack(q))
        return state

    def load(self, state: State) -> None:
        self.reporter.step = int(state["step"])
        while rows := under(f"rows.{len(self.collected)}.", state):
            packed = under(f"q.{len(self.collected)}.", state)
            self.collected.append(self._counted(Rows(**rows)))
            custom = packing.user_module(self.make_q(self.problem, self.recording())) if self.make_q else None
            cost = self.problem.cost if callable(self.problem.cost) else None
            self.checkpoints.append(packing.unpack(packed, copy.deepcopy(custom), cost).to(self.device))
        self.reporter.data = self.recording()

    def _train(self, data: Recording, q: QFunction | None) -> QFunction:
        """Minibatches go on from the last round. Other solvers start afresh, on a basis fitted to all the data."""
        number, count = len(self.collected), len(self.shares)
        if q is not None and isinstance(choose_method(q, self.loss, self.solver, None, None)[1], Minibatch):
            q.domain.widen(data)
        elif self.make_q:
            q = self.make_q(self.problem, data).to(self.device)
        else:
            q = choose_q(Survey(Domain.from_data(self.problem, data), data), data, self.seed).to(self.device)
        objective, settings = choose_method(q, self.loss, self.solver, None, None)
        inner = partial(self._relay, number)
        reporter = Reporter([inner] if self.reporter else [], data)
        if not isinstance(settings, Minibatch):
            learn(q, data, Survey(q.domain, data), objective, settings, reporter, seed=self.seed)
            return q
        most = max(14_000, self.rounds.samples // 3)
        total = settings.steps or min(2 * minibatch.default_steps(q, self.rounds.samples, objective), most)
        # The last round gets a third of the steps, since its result is the one that counts.
        steps = total // 2 if count == 1 else total // 3 if number == count else 2 * total // (3 * (count - 1))
        settings = replace(settings, steps=max(1, steps))
        minibatch.descend(
            [q], data, objective, settings, [reporter], seed=self.seed * 1000 + number, hold_out=count == 1
        )
        settle(q, data, objective)
        return q

    def _relay(self, number: int, progress: Progress) -> None:
        done = (number - 1 + progress.done) / len(self.shares)
        self.reporter("rounds", done, progress.q, progress.scalars, steps=100 if progress.state else 1)

    def _counted(self, rows: Rows) -> Rows:
        self.spent += int((~rows.starts).sum())
        return rows

    def _starts(self, number: int) -> int:
        """Seeds of episodes, far from the small ones on which controllers are usually scored."""
        return (1 + self.seed % 1000) * 1_000_000_007 % 2**31 + number * 1_000_003
