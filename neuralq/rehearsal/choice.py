"""When a Q-function rehearses before it tries the log, and with which solver."""

import copy

from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.table import Table
from neuralq.rehearsal.lookahead import Lookahead, usual_steps
from neuralq.rehearsal.sweeps import Sweeps, fill, suits_table
from neuralq.rehearsal.world import World
from neuralq.solvers.solver import Solver
from neuralq.surrogates.fitting import lasting

_FAITHFUL = 0.05  # of the motion: the median error with which a surrogate still teaches best
_UNEVEN = 2.2  # the RMS error over the median one, which is 1.5 for normal noise
_LASTING = 0.3  # the correlation of an error with the next
_ENOUGH = 300  # times that the state has moved, for each of its dimensions


def log_teaches_better(world: World) -> bool:
    """Whether the log is long and its sensors clean, while the surrogate makes large errors that are not noise."""
    model, tables = world.model, world.found.tables
    usual, sizes = tables.errors.abs().median(0).values, tables.errors.square().mean(0).sqrt()
    # Noise neither lasts from row to row nor crowds into a few rows.
    is_misfit = (sizes > _UNEVEN * usual) | (lasting(tables.errors, tables.steps) > _LASTING)
    is_poor = bool((is_misfit & (usual > _FAITHFUL * tables.change.std(0))).any())
    return is_poor and model.rows / model.pace >= _ENOUGH * model.n and not model.sensed.max() > 0.5


def blank_table(world: World) -> Table | None:
    return Table(copy.deepcopy(world.learner).cpu(), world.circles) if suits_table(world) else None


def solver_for(q: QFunction, world: World, share: float = 1.0) -> Solver:
    """A network takes a `share` of its usual steps. Where a table can be filled, that teaches it."""
    if q.is_solved:
        return Sweeps(world)
    if (teacher := blank_table(world)) is not None:
        fill(teacher, world)
    return Lookahead(world, round(usual_steps(world) * share), teacher)
