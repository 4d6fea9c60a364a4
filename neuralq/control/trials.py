"""Scoring a controller in closed loop."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralq.control.controller import Controller
from neuralq.data.recording import Signals
from neuralq.data.rows import Rows
from neuralq.data.windows import Steps
from neuralq.errors import InputError
from neuralq.plants.environments import Environment, Simulated
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.plants.python_control import as_plant
from neuralq.problem.input_set import InputSet
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.move_domain import MoveDomain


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
    def of(rows: Rows, domain: Domain, setpoint: Tensor | None = None) -> "Trial":
        if isinstance(domain, MoveDomain):
            rates = domain.costs_along(rows, usual_setpoint(domain) if setpoint is None else setpoint).cpu()
            rates, episode = rates * (rows.remaining() > 0) * domain.period, rows.starts.cumsum(0) - 1
            fading = torch.exp(-domain.problem.discount * rows.time).nan_to_num(1)
            return Trial(rows, episode.bincount(rates * fading), episode.bincount(rates))
        steps = domain.steps(rows.to(domain.low.device), as_paid=True)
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
    setpoint: Any = None,
) -> Trial:
    """Run the controller, or with `idle` do nothing, on a plant or a `Gym`. Episode i of a `Gym` has seed + i.

    The set points are by default in the middle of the training log. Any disturbances stay at their usual values.
    """
    if not isinstance(environment, Gym | Simulated):
        environment = _simulated(as_plant(environment), q.domain)
    measured, length = measured_among(environment.signals, q.domain), environment.episode_steps
    wanted = usual_setpoint(q.domain) if setpoint is None else torch.as_tensor(setpoint, dtype=torch.float64).flatten()
    actor = Operator(None if idle else q.controller(), q.domain, measured, wanted.numpy())
    rows = environment.run(actor, episodes * length, length, seed, episodes)
    return Trial.of(replace(rows, states=rows.states[:, measured]), q.domain, wanted)


def measured_among(theirs: Signals, domain: Domain) -> list[int]:
    """Where a plant has the states that a controller measures."""
    mine = domain.signals
    if not set(mine.states) <= set(theirs.states) or mine.driving != theirs.driving or domain.agents:
        raise InputError(
            f"The controller maps {', '.join(mine.states)} to {', '.join(mine.driving)}, but the plant has the states "
            f"{', '.join(theirs.states[:12])} and the inputs {', '.join(theirs.driving[:12])}. Name them alike."
        )
    return [list(theirs.states).index(name) for name in mine.states]


def usual_setpoint(domain: Domain) -> Tensor:
    return domain.cost.goal[[list(domain.signals.states).index(name) for name in domain.problem.track]].cpu().double()


@dataclass(frozen=True)
class Operator:
    """Gives a controller its own measurements and set points, and the plant its usual disturbances.

    With no controller it does nothing: it gives the admissible input nearest to zero.
    """

    controller: Controller | None
    domain: Domain
    measured: list[int] | slice
    setpoint: np.ndarray

    @cached_property
    def _idle(self) -> np.ndarray:
        inputs = InputSet(self.domain.problem, self.domain.signals.inputs)
        return np.clip(0, inputs.lower.numpy(), inputs.upper.numpy())

    def reset(self) -> None:
        if self.controller:
            self.controller.reset()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.controller:
            u = self.controller(x[:, self.measured], setpoint=self.setpoint if self.setpoint.size else None)
        else:
            u = np.tile(self._idle, (len(x), 1))
        return np.concatenate([u, np.tile(self.domain.usual_disturbance.cpu().numpy(), (len(x), 1))], 1)


def _simulated(plant: Plant, domain: Domain) -> Simulated:
    """The plant at the Q-function's period, in episodes that outlast its motion, whatever the discount."""
    return Simulated(plant, domain.period, round(min(max(60 * domain.pace, 200), 1000)))
