"""Rounds for a controller of moves."""

import numpy as np
import torch
from torch import Tensor

from neuralq.checks.judges import Judge, examine
from neuralq.control.trials import Operator, Trial, usual_setpoint
from neuralq.data.recording import Recording
from neuralq.pipeline.campaign import Campaign, check_trial
from neuralq.pipeline.candidates import Candidate
from neuralq.pipeline.fit import seeded
from neuralq.pipeline.moves import MoveStudy
from neuralq.plants.environments import Actor, Stop
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.progress import Reporter


class MoveCampaign(Campaign):
    """Each round collects under the loop designed so far, at a set point of its own."""

    trains = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.length = self.rounds.length or self.environment.episode_steps  # a load takes long to show

    def choose(self) -> tuple[Candidate, Judge]:
        study, left = self._study(self.recording()), self.rounds.samples - self.spent
        if study.judge.objects:
            return study.unlearned(), study.judge
        with seeded(self.seed):
            if self.make_q:
                study.try_given(self.make_q(self.problem, study.data), thorough=True)
            else:
                study.try_all_kinds()
        best, length = study.best(), min(self.length, left // 2)
        if best.finding.passed:
            domain, episodes, trials = best.q.domain, left // (2 * length), []
            setpoint = self._setpoint(best.q, 0.5)
            for controller in (best.q.controller(), None):
                actor = Operator(controller, domain, slice(None), setpoint.numpy())
                rows = self.environment.run(actor, episodes * length, length, self._starts(len(self.shares)), episodes)
                trials.append(Trial.of(self._counted(rows), domain, setpoint).totals)
            best.finding.checks.append(check_trial(*trials))
        return best, study.judge

    def _study(self, data: Recording) -> MoveStudy:
        return MoveStudy(examine(self.problem, data), self.method, Reporter(), self.device)

    def _train(self, data: Recording, q: QFunction | None) -> tuple[QFunction, str]:
        study = self._study(data)
        if not study.judge.objects:
            study.check(study.solved(study.checks.designer.boldest))
        passed = study.candidates and study.best().finding.passed
        return (study.best().q if passed else q or study.unlearned().q), "surrogate"

    def _collector(self, q: QFunction) -> Actor:
        share = np.random.default_rng([self.seed, len(self.collected)]).uniform(-1, 1, len(self.problem.track))
        return Operator(q.controller(), q.domain, slice(None), self._setpoint(q, torch.from_numpy(share)).numpy())

    def _leash(self) -> Stop:
        """Only a runaway is cut short: nothing says how far from its start a plant is meant to work."""
        size = 0.0

        def stop(x: np.ndarray, u: np.ndarray, cost: np.ndarray | None, age: np.ndarray) -> np.ndarray:
            nonlocal size
            size = np.abs(x[age < 10]).max(initial=size)
            return np.abs(x).max(1) > 30 * size

        return stop

    def _setpoint(self, q: QFunction, share: Tensor | float) -> Tensor:
        """This share of the way from the middle of the data to halfway to their nearer edge."""
        tracked, middle = (
            [list(q.domain.signals.states).index(name) for name in self.problem.track],
            usual_setpoint(q.domain),
        )
        low, high = (each[tracked].cpu() for each in (q.domain.low, q.domain.high))
        return middle + share * torch.minimum(high - middle, middle - low) / 2
