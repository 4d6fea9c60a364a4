"""Things that can be run in closed loop for a budget of steps: simulated plants and Gymnasium environments."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from neuralq.data.recording import Signals, numbered
from neuralq.data.rows import Rows
from neuralq.errors import InputError, import_extra
from neuralq.plants.plant import Plant
from neuralq.plants.python_control import as_plant
from neuralq.plants.rollout import roll_out
from neuralq.plants.simulation import System, input_bounds
from neuralq.problem.problem import Problem

_ESCAPED = 1e12


class Actor(Protocol):
    """From measurements `[plants, n]` to inputs `[plants, m]`. It is reset before each batch of episodes."""

    def reset(self) -> None: ...

    def __call__(self, measurement: Any, /) -> np.ndarray: ...


# Whether each plant's episode should be cut short, from its last state, input, step's cost (if known) and age.
Stop = Callable[[np.ndarray, np.ndarray, float | None, np.ndarray], np.ndarray]


class Environment(Protocol):
    signals: Signals
    period: float
    bounds: np.ndarray  # [2, m]
    episode_steps: int  # the length of an episode on which a controller is scored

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
        length, generator = min(length, steps // count), torch.Generator().manual_seed(seed)
        feedback: Callable[..., Any] = lambda x: actor(x.numpy())  # noqa: E731
        x, age = self.plant.initial(count, generator), torch.zeros(count, dtype=torch.float64)
        system, table, n = (
            System(self.plant, None, feedback, x, generator, 1e-6),
            list[torch.Tensor](),
            len(self.plant.states),
        )

        def advance(x: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
            nonlocal age
            # An episode that runs away costs much.
            after = system.step(x, u, self.period).nan_to_num(_ESCAPED).clamp(-_ESCAPED, _ESCAPED)
            ends = torch.full((count,), len(table) == 2 * (length - 1))
            if stop:
                ends |= torch.from_numpy(stop(x[:, :n].numpy(), u.numpy(), None, age.numpy()))
            # Each step leaves its own row, and one for the state after it that is kept if the episode ends.
            table.append(torch.column_stack([torch.ones(count), age, x[:, :n], u]))
            table.append(torch.column_stack([ends, age + 1, after[:, :n], u]))
            age = (age + 1) * ~ends
            return torch.where(ends[:, None], self.plant.initial(count, generator), after) if ends.any() else after

        actor.reset()
        roll_out(system.law, advance, x, x, length)
        matrix = torch.stack(table, 1).flatten(0, 1)
        _, place, x, u = matrix[matrix[:, 0] > 0].split([1, 1, n, len(self.plant.inputs)], 1)
        return Rows(self.period * place[:, 0], x, u, place[:, 0] == 0, torch.arange(len(place)))


def as_environment(source: Any) -> Environment:
    """A `Gym` or a `Simulated` as it is, or else a plant."""
    return source if isinstance(source, Gym | Simulated) else Simulated(as_plant(source))


class Gym:
    """A Gymnasium environment with box observations and actions, by its id or as an object.

    The state is the observation, and a reward is minus the step's integral of the cost. Time is in the
    environment's `dt`, or else in steps. The value is zero after termination, but not after truncation.
    """

    def __init__(self, environment: Any, **options: Any) -> None:
        gymnasium = import_extra("gymnasium", "gym")
        try:
            self.env = gymnasium.make(environment, **options) if isinstance(environment, str) else environment
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Gymnasium cannot make {environment!r}: {error}") from error
        for kind, space in [("observations", self.env.observation_space), ("actions", self.env.action_space)]:
            if not isinstance(space, gymnasium.spaces.Box):
                raise InputError(f"The environment's {kind} are {space}, but must be a Box. Wrap it to make them one.")
        actions = self.env.action_space
        self.bounds = np.stack([actions.low.ravel(), actions.high.ravel()]).astype(float)
        self.signals = Signals(
            numbered("x", math.prod(self.env.observation_space.shape)), numbered("u", actions.low.size)
        )
        self.period = float(getattr(self.env.unwrapped, "dt", 1.0))
        self.episode_steps = getattr(self.env.spec, "max_episode_steps", None) or 200

    def problem(self, **given: Any) -> Problem:
        """Its problem, with any of `Problem`'s arguments given. The default discount looks 50 to 100 steps ahead."""
        limits = {
            name: each for name, each in zip(self.signals.inputs, self.bounds.T, strict=True) if np.isfinite(each).any()
        }
        discount = min(max(4 / self.episode_steps, 0.01), 0.02) / self.period
        own: dict[str, Any] = {"discount": discount, "limits": {} if given.get("choices") else limits}
        if given.get("limits") and not set(given["limits"]) & set(self.signals.inputs):
            given["limits"] = own["limits"] | given["limits"]
        return Problem(**own | given)

    def run(
        self,
        actor: Actor,
        steps: int,
        length: int,
        seed: int,
        episodes: int | None = None,
        stop: Stop | None = None,
    ) -> Rows:
        space, table = self.env.action_space, []
        begun = 0
        while steps and begun < (episodes or math.inf):
            observation, _ = self.env.reset(seed=seed + begun)
            actor.reset()
            begun += 1
            for step in range(min(length, steps)):
                x = np.array(observation, dtype=float).ravel()
                action = actor(x[None])[0].clip(*self.bounds).astype(space.dtype)
                observation, reward, terminated, truncated, _ = self.env.step(action.reshape(space.shape))
                table.append([step, -float(reward), False, *x, *action])
                steps -= 1
                if terminated or truncated or (stop and stop(x[None], action[None], -float(reward), np.array([step]))):
                    break
            table.append([step + 1, 0.0, terminated, *np.ravel(observation), *action])
        matrix = torch.from_numpy(np.array(table, dtype=float))
        if not matrix.isfinite().all():
            raise InputError("The environment returned an observation or a reward that is not finite. Correct it.")
        x, u = matrix[:, 3:].split([len(self.signals.states), len(self.signals.inputs)], 1)
        place, costs, terminal = matrix[:, :3].T
        return Rows(self.period * place, x, u, place == 0, torch.arange(len(place)), costs, terminal > 0)
