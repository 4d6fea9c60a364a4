"""The actor that collects a round's data: the current policy plus excitation (15)."""

import math
from typing import Any

import numpy as np
import torch

from neuralq.plants.environments import Actor
from neuralq.problem.cost import Cost
from neuralq.problem.input_set import InputSet


class Explorer:
    """With no controller, the input is uniformly random. Each episode draws its own level of noise.

    Quiet episodes refine the policy near the goal, and loud ones keep showing what other inputs do.
    An input without limits is excited within ±`amplitude`. `loudness` scales what is added to a controller.
    """

    def __init__(
        self, controller: Actor | None, inputs: InputSet, amplitude: np.ndarray, seed: list[int], loudness: float = 1.0
    ) -> None:
        self.loudness = loudness
        self.controller, self.inputs, self.random = controller, inputs, np.random.default_rng(seed)
        self.lower, self.upper = inputs.lower.numpy(), inputs.upper.numpy()
        self.bounded = np.isfinite(self.upper - self.lower)
        self.low = np.where(self.bounded, self.lower, np.clip(-amplitude, self.lower, self.upper - 2 * amplitude))
        self.high = np.where(self.bounded, self.upper, self.low + 2 * amplitude)
        self.reset()

    def reset(self) -> None:
        self.levels: np.ndarray | None = None
        if self.controller:
            self.controller.reset()

    def __call__(self, measurement: Any) -> np.ndarray:
        random, shape = self.random, (len(measurement), len(self.low))
        anything = random.uniform(self.low, self.high, shape)
        if self.inputs.finite:
            anything = random.choice(self.inputs.choices.numpy(), len(measurement))
        if self.levels is None:
            self.levels, self.last = random.uniform(0.1, 1, (len(measurement), 1)) ** 2, anything
        if self.controller is None:
            # Inputs that dwell carry a plant farther than white noise does.
            self.last = np.where(random.random(self.levels.shape) < 0.9 * self.levels**2, self.last, anything)
            return self.last
        u = self.controller(measurement)
        if not self.inputs.finite:
            size = self.loudness * (0.04 + 0.3 * self.levels) * (self.high - self.low) / 2
            u = (u + size * random.normal(size=shape)).clip(self.lower, self.upper)
        strays = random.random(self.levels.shape) < 0.4 * self.levels * self.loudness**2
        return np.where(strays & self.bounded, anything, u)


class Leash:
    """Cuts short an episode whose cost has run far above any at the start of one.

    A plant that has run away teaches little about the goal, and its large numbers would set the scales.
    """

    def __init__(self, cost: Cost) -> None:
        self.cost, self.low, self.high = cost, math.inf, -math.inf

    def __call__(self, x: np.ndarray, u: np.ndarray, sampled: np.ndarray | None, age: np.ndarray) -> np.ndarray:
        known = self.cost.problem.knows_cost
        costs = self.cost(torch.tensor(x), torch.tensor(u).double()).numpy() if known else np.asarray(sampled)
        self.low, self.high = costs[age < 3].min(initial=self.low), costs[age < 3].max(initial=self.high)
        return (age >= 5) & (costs > self.high + 2 * max(self.high - self.low, abs(self.high), abs(self.low)))
