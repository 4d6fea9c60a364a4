"""Control tasks as Gymnasium environments, and their scores. Every learner meets the same dynamics and starts."""

import gymnasium
import numpy as np
import torch

import neuralq as nq
from neuralq.plants.builtin import CartPole, Quadrotor

SWING_UP = nq.Problem(
    "wrap(angle)**2 + 0.1*speed**2 + 0.001*torque**2",
    discount=0.3,
    angles=["angle"],
    limits={"torque": (-2, 2)},
)


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


class PlantEnv(gymnasium.Env):
    """A built-in plant under Runge-Kutta steps, with actions in ±1."""

    def __init__(self):
        self.dt = self.plant.period
        self.low, self.high = np.array(list(self.plant.limits.values())).T
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.observe(self.starts()[0]).shape, np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, self.low.shape, np.float32)

    def starts(self):
        return np.random.default_rng(7).uniform(-1, 1, (100, len(self.plant.states))) * self.plant.start

    def observe(self, x):
        return x

    def advance(self, x, action):
        u = self.low + (self.high - self.low) * (np.clip(action, -1, 1) + 1) / 2

        def field(x):
            return self.plant(torch.from_numpy(x), torch.from_numpy(u)).numpy()

        a = field(x)
        b = field(x + self.dt / 2 * a)
        c = field(x + self.dt / 2 * b)
        return x + self.dt / 6 * (a + 2 * b + 2 * c + field(x + self.dt * c)), self.cost(x.T, u.T)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, len(self.plant.states)) * self.plant.start
        return self.observe(self.x), {}

    def step(self, action):
        self.x, cost = self.advance(self.x, action)
        return self.observe(self.x), -float(cost), False, False, {}

    def score(self, act):
        """The mean return of 200 steps from 100 fixed starts."""
        x, total = self.starts(), 0
        for _ in range(200):
            x, cost = self.advance(x, act(self.observe(x)))
            total -= cost.mean()
        return total


class CartPoleEnv(PlantEnv):
    plant = CartPole()

    def observe(self, x):
        return np.concatenate([x[..., [0, 2, 3]], np.cos(x[..., 1:2]), np.sin(x[..., 1:2])], -1)

    def cost(self, x, u):
        return 0.5 * x[0] ** 2 + wrap(x[1]) ** 2 + 0.05 * x[2] ** 2 + 0.02 * x[3] ** 2 + 0.01 * u[0] ** 2


class QuadrotorEnv(PlantEnv):
    plant, hover = Quadrotor(), 2.4525

    def cost(self, x, u):
        return (x[:3] ** 2).sum(0) + 0.1 * (x[3:] ** 2).sum(0) + 0.1 * ((u - self.hover) ** 2).sum(0)


PLANTS = {"cart-pole": CartPoleEnv, "quadrotor": QuadrotorEnv}


def make(task):
    return gymnasium.wrappers.TimeLimit(PLANTS[task](), 50) if task in PLANTS else gymnasium.make(task)


def score(task, act):
    """The mean return of a deterministic policy on batches of observations, over the reset seeds from 1000."""
    if task in PLANTS:
        return float(PLANTS[task]().score(act))
    envs = [gymnasium.make(task) for _ in range(100 if task == "Pendulum-v1" else 30)]
    observations = np.stack([env.reset(seed=1000 + i)[0] for i, env in enumerate(envs)])
    running, total = set(range(len(envs))), 0.0
    while running:
        actions = act(observations)
        for i in list(running):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += reward
            if terminated or truncated:
                running.remove(i)
    return float(total / len(envs))


def torque_log(samples, seed):
    """Observations, torques and rewards `[episodes, 200, ·]` of Pendulum-v1 under uniformly random torques."""
    env, random, rows = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed), []
    for episode in range(samples // 200):
        observation, _ = env.reset(seed=100_000 * seed + episode)
        for torque in random.uniform(-2, 2, (200, 1)).astype("f"):
            after, reward, *_ = env.step(torque)
            rows.append([*observation, *torque, reward])
            observation = after
    return np.split(np.array(rows).reshape(-1, 200, 5), [3, 4], -1)


def angle_and_speed(observations):
    return np.stack([np.arctan2(observations[..., 1], observations[..., 0]), observations[..., 2]], -1)
