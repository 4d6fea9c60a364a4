"""Scoring a controller in closed loop."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuralq.control.controller import Controller
from neuralq.control.exploration import Idle
from neuralq.data.rows import Rows
from neuralq.data.windows import Steps
from neuralq.errors import InputError
from neuralq.plants.environments import Environment, Gym, Simulated
from neuralq.plants.plant import Plant
from neuralq.plants.python_control import as_plant
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain


@dataclass(frozen=True)
class Trial:
    """Episodes under a controller.

    Attributes:
        costs: each episode's discounted cost.
        totals: each episode's cost with no discount. For Gymnasium, minus its return.
    """

    rows: Rows
    costs: Tensor
    totals: Tensor

    @staticmethod
    def of(rows: Rows, domain: Domain) -> "Trial":
        steps = domain.steps(rows.to(domain.low.device))
        rates = torch.where(steps.rows.remaining() > 0, steps.rates, 0).cpu() * domain.period
        episode = rows.starts.cumsum(0) - 1
        fading = torch.exp(-domain.problem.discount * rows.time)
        if rows.costs is None:
            undiscounted = Steps(steps.rows, domain.cost_of, 0.0, steps.hold, steps.period).rates
            totals = episode.bincount(torch.where(steps.rows.remaining() > 0, undiscounted, 0).cpu() * domain.period)
        else:
            totals = episode.bincount(rows.costs)
        return Trial(rows, episode.bincount(rates * fading), totals)


def evaluate(
    q: QFunction,
    environment: Environment | Plant,
    *,
    episodes: int = 100,
    seed: int = 1000,
    idle: bool = False,
) -> Trial:
    """Run the controller, or with `idle` do nothing, on a plant or a `Gym`. Episode i of a `Gym` has seed + i."""
    if not isinstance(environment, Gym | Simulated):
        environment = _simulated(as_plant(environment), q.domain)
    theirs, mine = environment.signals, q.domain.signals
    if not set(mine.states) <= set(theirs.states) or list(mine.inputs) != list(theirs.inputs) or q.domain.agents:
        raise InputError(
            f"The controller maps {', '.join(mine.states)} to {', '.join(mine.inputs)}, but the plant has the states "
            f"{', '.join(theirs.states[:12])} and the inputs {', '.join(theirs.inputs[:12])}. Name them alike."
        )
    measured = [list(theirs.states).index(name) for name in mine.states]
    length = environment.episode_steps
    actor = Idle(q.domain.inputs) if idle else _Measuring(q.controller(), measured)
    rows = environment.run(actor, episodes * length, length, seed, episodes)
    return Trial.of(replace(rows, states=rows.states[:, measured]), q.domain)


@dataclass(frozen=True)
class _Measuring:
    """Shows a controller only the states that it was trained on."""

    controller: Controller
    measured: list[int]

    def reset(self) -> None:
        self.controller.reset()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.controller(x[:, self.measured])


def _simulated(plant: Plant, domain: Domain) -> Simulated:
    """The plant at the Q-function's period, in episodes that outlast its motion, whatever the discount."""
    return Simulated(plant, domain.period, round(min(max(60 * domain.pace, 200), 1000)))
