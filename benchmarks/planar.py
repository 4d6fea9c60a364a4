"""Nonlinear plants with two states, whose optimum dynamic programming can find. Learners see only their logs."""

import math
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import grid_sample

import neuralq as nq

_GRID = 161


class Planar:
    """States lie within `reach` of `middle`. Logs begin in the inner 5/8 of that box, and trials in its inner half."""

    middle, limits = (0.0, 0.0), None

    def __init__(self):
        self.middle, self.reach = (torch.tensor(each, dtype=torch.float64) for each in (self.middle, self.reach))
        self.fade = math.exp(-self.discount * self.period)
        self.problem = nq.Problem(self.formula, discount=self.discount, limits=self.limits and {"u": self.limits})

    def step(self, x, u):
        def field(x):
            return torch.stack(self.field(*x.unbind(-1), u), -1) * self.period

        first = field(x)
        second = field(x + first / 2)
        third = field(x + second / 2)
        return x + (first + 2 * (second + third) + field(x + third)) / 6

    def step_cost(self, x, after, u):
        return self.period * (self.rate(*x.unbind(-1), u) + self.fade * self.rate(*after.unbind(-1), u)) / 2

    def log(self, seed, episodes=200, steps=40):
        random = np.random.default_rng(seed)
        x = [self._starts(episodes, 5 / 8, random)]
        u = torch.from_numpy(random.uniform(*self.probe, (steps + 1, episodes)).T)
        for k in range(steps):
            x.append(self.step(x[-1], u[:, k]))
        return nq.Recording.from_arrays(torch.stack(x, 1), u[..., None], period=self.period)

    @torch.no_grad()
    def cost(self, policy):
        """The mean discounted cost of 300 steps from 100 fixed starts."""
        x, total = self._starts(100, 1 / 2, np.random.default_rng(0)), 0
        for k in range(300):
            u = torch.as_tensor(policy(x)).double().flatten()
            after = (
                self.step(x, u).nan_to_num(math.inf).clamp(self.middle - 8 * self.reach, self.middle + 8 * self.reach)
            )
            x, total = after, total + self.fade**k * self.step_cost(x, after, u)
        return float(total.mean())

    def excess(self, q):
        """A Q-function's cost over the optimum."""
        return self.cost(q.controller()) / self.optimum

    @cached_property
    def optimum(self):
        """By value iteration on a grid, over many inputs."""
        side = torch.linspace(-1, 1, _GRID, dtype=torch.float64)
        x, value = self.middle + self.reach * torch.cartesian_prod(side, side), side.new_zeros(_GRID**2)
        for _ in range(40):
            u = self._best(value, x)
            cost = self.step_cost(x, after := self.step(x, u), u)
            for _ in range(10):
                value = cost + self.fade * self._at(value, after)
        return self.cost(lambda x: self._best(value, x))

    def _starts(self, count, share, random):
        return self.middle + share * self.reach * torch.from_numpy(random.uniform(-1, 1, (count, 2)))

    def _at(self, table, x):
        places = ((x - self.middle) / self.reach).flip(-1).view(1, 1, -1, 2)
        return grid_sample(table.view(1, 1, _GRID, _GRID), places, "bilinear", "border", True).view(x.shape[:-1])

    def _best(self, value, x):
        low, high = self.probe
        inputs = torch.linspace(*self.limits or (2 * low - high, 2 * high - low), 97 if len(x) > 100 else 961).double()
        tried = inputs[:, None].expand(-1, len(x))
        after = self.step(x.expand(len(inputs), -1, -1), tried)
        return inputs[(self.step_cost(x, after, tried) + self.fade * self._at(value, after)).argmin(0)]


class VanDerPol(Planar):
    period, discount, reach, probe = 0.05, 0.2, (4, 4), (-4, 4)
    formula = "x1**2 + x2**2 + u**2"

    def field(self, place, speed, u):
        return speed, (1 - place**2) * speed - place + u

    def rate(self, place, speed, u):
        return place**2 + speed**2 + u**2


class DoubleWell(Planar):
    """To be held on the hump between its wells, by a limited force."""

    period, discount, reach, probe, limits = 0.1, 0.3, (3, 4), (-1.5, 1.5), (-1.5, 1.5)
    formula = "x1**2 + 0.3*x2**2 + 0.2*u**2"

    def field(self, place, speed, u):
        return speed, place - place**3 - 0.2 * speed + u

    def rate(self, place, speed, u):
        return place**2 + 0.3 * speed**2 + 0.2 * u**2


class Fishery(Planar):
    """Prey and predators, in thousands and in days. The input is the predators' death rate, so its gain varies."""

    period, discount, middle, reach, probe = 2.0, 0.005, (800, 50), (800, 50), (0.0, 0.06)
    formula = "((x1 - 800)/400)**2 + ((x2 - 50)/25)**2 + 2000*(u - 0.03)**2"

    def field(self, prey, predators, u):
        return prey * (0.04 - 0.0008 * predators), predators * (prey * 0.03 / 800 - u)

    def rate(self, prey, predators, u):
        return ((prey - 800) / 400) ** 2 + ((predators - 50) / 25) ** 2 + 2000 * (u - 0.03) ** 2


PLANTS = {"Van der Pol": VanDerPol(), "Double well": DoubleWell(), "Fishery": Fishery()}
