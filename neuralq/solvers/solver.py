"""What a solver is, and what it is asked to do. Settings that are left as None are derived from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.losses.linear_residual import Instruments
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.progress import Reporter, State
from neuralq.solvers.steadying import steady, unsteady

LOSS_NAMES = ("galerkin", "bellman", "bell-lp", "bell-galerkin")


@dataclass(frozen=True)
class Objective:
    """A loss, with the smoothing rate β of (27) and the penalty κ of (35)."""

    loss: str = "galerkin"
    beta: float | None = None
    kappa: float | None = None

    def __post_init__(self) -> None:
        if self.loss not in LOSS_NAMES:
            raise InputError(f"The loss is {self.loss!r}. Give one of {', '.join(LOSS_NAMES)}.")
        require_positive(beta=self.beta, kappa=self.kappa)
        if self.kappa is not None and not self.is_convex:
            raise InputError('kappa belongs to the losses "bell-lp" and "bell-galerkin". Choose one, or leave it out.')

    @property
    def is_convex(self) -> bool:
        return self.loss.startswith("bell-")


@dataclass(frozen=True)
class Task:
    """Data to learn from, and how. `resume` is what an earlier report's state gave."""

    data: Recording
    objective: Objective
    seed: int = 0
    resume: State | None = None
    instruments: Instruments | None = None
    hold_out: bool = True


class Outcome(NamedTuple):
    """What a solver knows of its answer.

    Attributes:
        converged: for each agent, where the solver can tell.
        left_out: `[folds, ·]`, how a linear basis's theta changes when each fold is left out.
    """

    converged: Tensor | None = None
    left_out: Tensor | None = None


class Solver:
    """It owns its start, its steps and its state.

    Attributes:
        is_gradual: whether it improves the weights that it finds, in place of starting afresh.
        is_quick: whether it is done with a fixed basis before anyone could watch it.
    """

    name: ClassVar[str]
    is_gradual: ClassVar[bool] = False
    is_quick: ClassVar[bool] = False

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return "bellman" if beta is not None or q.tied else "galerkin"

    def settings(self) -> dict[str, object]:
        """For a run's record."""
        return dict(vars(self))

    def require(self, q: QFunction, objective: Objective) -> None:
        """Refuse what it cannot learn, before anything is done."""

    def learn(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        unsteady(q)
        outcome = self.solve(q, task, reporter)
        steady(q, task.data)
        return outcome

    def learn_together(self, qs: Sequence[QFunction], task: Task, reporters: Sequence[Reporter]) -> bool:
        """Train several as one batch if it can, and say whether it did."""
        if not self.can_batch(qs):
            return False
        for q in qs:
            unsteady(q)
        self.solve_together(qs, task, reporters)
        for q in qs:
            steady(q, task.data)
        return True

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        raise NotImplementedError

    def can_batch(self, qs: Sequence[QFunction]) -> bool:
        return False

    def solve_together(self, qs: Sequence[QFunction], task: Task, reporters: Sequence[Reporter]) -> None:
        raise NotImplementedError

    def for_round(self, q: QFunction, objective: Objective, samples: int, share: float) -> "Solver":
        """The solver for one round, which gets this share of all the training on `samples` samples."""
        return self


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}. Give a positive number, or leave it out.")
