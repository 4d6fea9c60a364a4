"""Pairing a loss with a solver, as the user asks or as suits the Q-function."""

from dataclasses import dataclass

from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.minibatch import Minibatch
from neuralq.solvers.newton import Finished, Newton
from neuralq.solvers.online import Online
from neuralq.solvers.solver import Objective, Solver

SOLVERS: dict[str, type[Solver]] = {each.name: each for each in (Minibatch, Newton, Online)}


@dataclass(frozen=True)
class Method:
    """The arguments that `fit` and its relatives share."""

    loss: str | None = None
    solver: str | Solver | None = None
    beta: float | None = None
    kappa: float | None = None
    rehearse: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", int(self.seed))  # torch refuses NumPy's integers
        if isinstance(self.solver, str) and self.solver not in SOLVERS:
            raise InputError(f"The solver is {self.solver!r}. Give one of {', '.join(SOLVERS)}.")
        if self.rehearse not in (None, True, False):
            raise InputError(f"rehearse is {self.rehearse!r}. Give True or False, or leave it out.")
        Objective(self.loss or "galerkin", self.beta, self.kappa)

    @property
    def is_usual(self) -> bool:
        """Whether it asks for nothing but the default for a fixed basis."""
        return self.loss in (None, "galerkin") and self.solver in (None, Newton.name, Newton()) and self.beta is None

    @property
    def may_look_ahead(self) -> bool:
        """Whether rehearsal may use its own solvers. With any other loss or solver, it is on a recording."""
        return self.rehearse is not False and self.is_usual and self.solver is None

    def pair(self, q: QFunction) -> tuple[Objective, Solver]:
        solver = SOLVERS[self.solver]() if isinstance(self.solver, str) else self.solver
        if solver is None:
            finished = q.is_small_and_smooth and self.loss in (None, "galerkin")
            solver = Newton() if q.is_fixed_basis else Finished() if finished else Minibatch()
        objective = Objective(self.loss or solver.default_loss(q, self.beta), self.beta, self.kappa)
        solver.require(q, objective)
        return objective, solver
