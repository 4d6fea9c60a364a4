"""Things that can be run in closed loop for a budget of steps: the protocol, and simulated plants."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from neuralq.data.recording import Signals
from neuralq.data.rows import Rows
from neuralq.plants.plant import Plant
from neuralq.plants.rollout import roll_out
from neuralq.plants.simulation import System, input_bounds

_ESCAPED = 1e12


class Actor(Protocol):
    """From measurements `[plants, n]` to inputs `[plants, m]`. It is reset before each batch of episodes."""

    def reset(self) -> None: ...

    def __call__(self, measurement: Any, /) -> np.ndarray: ...


# Whether each plant's episode should be cut short, from its last state, input, step's cost (if known) and age.
Stop = Callable[[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray], np.ndarray]


class Environment(Protocol):
    signals: Signals
    period: float
    bounds: np.ndarray  # [2, m]
    episode_steps: int  # the length of an episode on which a controller is scored
    width: int  # how many episodes must run at once
    unrecorded: int  # steps taken so far that are in no rows, because their neighbours had to go on
    owed: int  # steps that were taken to set it up, which count against a budget

    def run(
        self,
        actor: Actor,
        steps: int,
        length: int,
        seed: int,
        episodes: int | None = None,
        stop: Stop | None = None,
    ) -> Rows:
        """Take at most `steps` steps, in at most `episodes` episodes of at most `length`. Equal seeds start alike."""


class Simulated:
    """A plant whose episodes run as one batch."""

    width, unrecorded, owed = 1, 0, 0

    def __init__(self, plant: Plant, period: float | None = None, episode_steps: int = 200) -> None:
        self.plant, self.period, self.episode_steps = plant, period or plant.period, episode_steps
        self.signals, self.bounds = plant.named(), input_bounds(plant).numpy()

    @torch.no_grad()
    def run(
        self,
        actor: Actor,
        steps: int,
        length: int,
        seed: int,
        episodes: int | None = None,
        stop: Stop | None = None,
    ) -> Rows:
        count = min(episodes or steps, math.ceil(steps / length))
        length, generator = min(length, steps // count), torch.Generator().manual_seed(int(seed))
        feedback: Callable[..., Any] = lambda x: actor(x.numpy())  # noqa: E731
        x, age = self.plant.initial(count, generator), torch.zeros(count, dtype=torch.float64)
        system, table = System(self.plant, None, feedback, x, generator, 1e-6), list[torch.Tensor]()

        def advance(x: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
            nonlocal age
            # An episode that runs away costs much.
            after = system.step(x, u, self.period).nan_to_num(_ESCAPED).clamp(-_ESCAPED, _ESCAPED)
            ends, y = torch.full((count,), len(table) == 2 * (length - 1)), self.plant.measure(x)
            if stop:
                ends |= torch.from_numpy(stop(y.numpy(), u.numpy(), None, age.numpy()))
            # Each step leaves its own row, and one for the state after it that is kept if the episode ends.
            table.append(torch.column_stack([torch.ones(count), age, y, u]))
            table.append(torch.column_stack([ends, age + 1, self.plant.measure(after), u]))
            age = (age + 1) * ~ends
            return torch.where(ends[:, None], self.plant.initial(count, generator), after) if ends.any() else after

        actor.reset()
        roll_out(system.law, advance, x, x, length)
        matrix = torch.stack(table, 1).flatten(0, 1)
        _, place, x, u = matrix[matrix[:, 0] > 0].split([1, 1, len(self.plant.states), len(self.plant.inputs)], 1)
        return Rows(self.period * place[:, 0], x, u, place[:, 0] == 0, torch.arange(len(place)))
