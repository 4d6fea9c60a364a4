"""Gymnasium environments, single or vector, as things that run in closed loop."""

import math
from typing import Any

import numpy as np
import torch

from neuralq.data.recording import Signals, numbered
from neuralq.data.rows import Rows
from neuralq.errors import InputError, import_extra
from neuralq.plants.environments import Actor, Stop
from neuralq.plants.gym_timing import timing_of
from neuralq.problem.problem import Problem

Episode = list[list[float]]  # rows of: the place in it, the step's cost, whether terminal, the state, the input
_MOST_LEVELS = 64  # an integer Box with more values than this is a range, whose inputs are rounded


class Gym:
    """A Gymnasium environment with box observations, by its id or as an object, which may be a vector environment.

    The state is the observation, and a reward is minus the step's integral of the cost. Time is in the
    environment's `dt`, or else in steps. The value is zero after termination, but not after truncation.
    Box actions are inputs with limits, and discrete ones are inputs with choices.
    """

    def __init__(self, environment: Any, **options: Any) -> None:
        gymnasium = import_extra("gymnasium", "gym")
        try:
            self.env = gymnasium.make(environment, **options) if isinstance(environment, str) else environment
        except Exception as error:  # an environment's own code may raise anything
            raise InputError(f"Gymnasium cannot make {environment!r}: {error}") from error
        if not isinstance(self.env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise InputError(f"{environment!r} is no Gymnasium environment. Give its id, or one that is made already.")
        self.is_vector, spaces = isinstance(self.env, gymnasium.vector.VectorEnv), gymnasium.spaces
        self.width, single = getattr(self.env, "num_envs", 1), "single_" * self.is_vector
        if not self.is_vector and isinstance(self.env.observation_space, spaces.Dict):
            self.env = gymnasium.wrappers.FlattenObservation(self.env)
        observations, self.actions = (getattr(self.env, f"{single}{kind}_space") for kind in ("observation", "action"))
        if not isinstance(observations, spaces.Box):
            raise InputError(f"The environment's observations are {observations}. Wrap it to make them a Box.")
        self.bounds = _bounds(self.actions, spaces)
        self.is_whole = not np.issubdtype(self.actions.dtype, np.floating)
        is_wide = isinstance(self.actions, spaces.Box) and (np.ptp(self.bounds, axis=0) + 1).prod() > _MOST_LEVELS
        self.is_discrete = self.is_whole and not is_wide
        self.signals = Signals(numbered("x", math.prod(observations.shape)), numbered("u", self.bounds.shape[1]))
        self.period, self.episode_steps, self.owed = timing_of(self.env, self.action(np.zeros(self.bounds.shape[1])))
        self.unrecorded = 0
        mode = self.env.metadata.get("autoreset_mode", "NextStep") if self.is_vector else None
        self._resets = getattr(mode, "value", mode)
        if self._resets == "Disabled":
            raise InputError("A vector environment must reset itself. Make it with another autoreset_mode.")

    def problem(self, **given: Any) -> Problem:
        """Its problem, with any of `Problem`'s arguments given. The default discount looks 50 to 100 steps ahead."""
        spans = dict(zip(self.signals.inputs, self.bounds.T, strict=True))
        own: dict[str, Any] = {"discount": min(max(4 / self.episode_steps, 0.01), 0.02) / self.period}
        if self.is_discrete:
            own["choices"] = {name: range(int(low), int(high) + 1) for name, (low, high) in spans.items()}
        elif not given.get("choices"):
            own["limits"] = {name: each for name, each in spans.items() if np.isfinite(each).any()}
        if given.get("limits") and not set(given["limits"]) & set(self.signals.inputs):
            given["limits"] = own.get("limits", {}) | given["limits"]
        return Problem(**own | given)

    def action(self, u: Any) -> Any:
        """A controller's input `[m]`, or a batch of them, as `env.step` takes it."""
        u = np.clip(u, *self.bounds)
        action = (u.round() if self.is_whole else u).astype(self.actions.dtype)
        return action.reshape((*u.shape[:-1], *self.actions.shape))[()]

    def run(
        self,
        actor: Actor,
        steps: int,
        length: int,
        seed: int,
        episodes: int | None = None,
        stop: Stop | None = None,
    ) -> Rows:
        table, begun = [], 0
        while (count := min(self.width, episodes - begun) if episodes else self.width) and steps >= count:
            renews = self.is_vector and not episodes
            wave, taken = self._wave(actor, count, min(length, steps // count), seed + begun, stop, renews)
            table += [row for episode in wave for row in episode]
            steps, begun = steps - count * taken, begun + count
        if not table:
            raise InputError(f"{steps} steps cannot be shared among {self.width} environments. Allow more samples.")
        matrix = torch.from_numpy(np.array(table, dtype=float))
        if not matrix.isfinite().all():
            raise InputError("The environment returned an observation or a reward that is not finite. Correct it.")
        x, u = matrix[:, 3:].split([len(self.signals.states), len(self.signals.inputs)], 1)
        place, costs, terminal = matrix[:, :3].T
        return Rows(self.period * place, x, u, place == 0, torch.arange(len(place)), costs, terminal > 0)

    def _wave(
        self, actor: Actor, count: int, length: int, seed: int, stop: Stop | None, renews: bool
    ) -> tuple[list[Episode], int]:
        """The episodes of the first `count` environments after one reset of all, and how many steps that took.

        With `renews`, those that begin by themselves on the way are kept too.
        """
        x = self._states(self.env.reset(seed=int(seed))[0])
        actor.reset()
        running = {i: list[list[float]]() for i in range(count)}
        episodes, resetting, taken = list(running.values()), np.zeros(self.width, dtype=bool), 0
        while taken < length and len(running) > renews * count // 2:
            action, taken = self.action(actor(x)), taken + 1
            after, reached, cost, terminated, ended = self._step(action)
            u, ages = action.reshape(len(x), -1), np.array([len(running.get(i, ())) for i in range(len(x))])
            cut = stop(x, u, cost, (ages - 1).clip(0)) & ~resetting if stop else np.zeros_like(ended)
            self.unrecorded += sum(i not in running for i in np.flatnonzero(~resetting))
            for i, episode in [(i, episode) for i, episode in running.items() if not resetting[i]]:
                place = max(len(episode) - 1, 0)  # its last row stands for the end, until another step follows
                episode[place:] = [[place, cost[i], 0, *x[i], *u[i]], [place + 1, 0, terminated[i], *reached[i], *u[i]]]
                if ended[i] and renews:
                    episodes.append([])
                    running[i] = episodes[-1]
                elif ended[i] or cut[i]:
                    del running[i]
            x, resetting = after, ended & (self._resets == "NextStep")
        return episodes, taken

    def _step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each environment: the next state, and the one reached before any reset; the cost; and how it ended."""
        observation, reward, terminated, truncated, info = self.env.step(action if self.is_vector else action[0])
        after, ended = self._states(observation), np.ravel(terminated | truncated)
        reached = after.copy()
        for i in np.flatnonzero(ended) if self._resets == "SameStep" else ():
            reached[i] = np.ravel(info["final_obs"][i])
        return after, reached, -np.ravel(reward).astype(float), np.ravel(terminated), ended

    def _states(self, observation: Any) -> np.ndarray:
        return np.array(observation, dtype=float).reshape(self.width, -1)


def _bounds(space: Any, spaces: Any) -> np.ndarray:
    """`[2, m]`: each input's lowest and highest value."""
    if isinstance(space, spaces.Box):
        ends = space.low, space.high
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ends = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        ends = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise InputError(f"The environment's actions are {space}. Wrap it to make them a Box, or discrete.")
    bounds = np.stack([np.ravel(each) for each in ends]).astype(float)
    # The largest number of a type is how many environments say that there is no limit.
    return np.where(np.abs(bounds) >= np.iinfo(np.int32).max, np.copysign(np.inf, bounds), bounds)
