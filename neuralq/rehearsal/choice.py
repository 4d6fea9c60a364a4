"""When a Q-function rehearses before it tries the log, and with which solver."""

import copy

from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.table import Table
from neuralq.rehearsal.lookahead import Lookahead, usual_steps
from neuralq.rehearsal.sweeps import Sweeps, fill, suits_table
from neuralq.rehearsal.world import World
from neuralq.solvers.solver import Solver

_FAITHFUL = 0.01  # the share of the motion that a surrogate may leave unexplained, and still teach best
_ENOUGH = 300  # times that the state has moved, for each of its dimensions


def log_teaches_better(world: World) -> bool:
    """Whether the log is long and its sensors clean, while the surrogate leaves much of it unexplained."""
    model = world.model
    is_long = model.rows / model.pace >= _ENOUGH * model.n
    return is_long and not model.sensed.max() > 0.5 and not world.found.tables.is_exact(_FAITHFUL)


def blank_table(world: World) -> Table | None:
    return Table(copy.deepcopy(world.learner).cpu(), world.circles) if suits_table(world) else None


def solver_for(q: QFunction, world: World, share: float = 1.0) -> Solver:
    """A network takes a `share` of its usual steps. Where a table can be filled, that teaches it."""
    if q.is_solved:
        return Sweeps(world)
    if (teacher := blank_table(world)) is not None:
        fill(teacher, world)
    return Lookahead(world, round(usual_steps(world) * share), teacher)
