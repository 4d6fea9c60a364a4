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


def runge_kutta(plant, x, u):
    def field(x):
        return plant(torch.from_numpy(x), torch.from_numpy(u)).numpy()

    a = field(x)
    b = field(x + plant.period / 2 * a)
    c = field(x + plant.period / 2 * b)
    return x + plant.period / 6 * (a + 2 * b + 2 * c + field(x + plant.period * c))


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

        return runge_kutta(self.plant, x, u), self.cost(x.T, u.T)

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


class Logged:
    """Pendulum-v1 with its angle and speed as states, and with its cost as a formula. The others are alike."""

    problem, period, limit, start, noise, angle = SWING_UP, 0.05, 2, (np.pi, 1), 0, 0
    states, input = ("angle", "speed"), "torque"

    @property
    def names(self):
        return {"states": self.states, "inputs": [self.input]}

    def step(self, x, u):
        speed = (x[:, 1] + 0.05 * (15 * np.sin(x[:, 0]) + 3 * u[:, 0])).clip(-8, 8)
        return np.stack([wrap(x[:, 0] + 0.05 * speed), speed], 1)

    def cost(self, x, u):
        return wrap(x[0]) ** 2 + 0.1 * x[1] ** 2 + 0.001 * u[0] ** 2

    def starts(self):
        """Those of the environment's resets with seeds 1000 to 1099."""
        return np.stack([np.random.default_rng(1000 + i).uniform(-1, 1, 2) * self.start for i in range(100)])

    def log(self, episodes, length, seed):
        """States and uniformly random inputs, `[episodes, length, ·]`."""
        random = np.random.default_rng(seed)
        states = [random.uniform(-1, 1, (episodes, len(self.start))) * self.start]
        u = random.uniform(-self.limit, self.limit, (length, episodes, 1))
        for each in u[:-1]:
            states.append(self.step(states[-1], each))
        x = np.stack(states, 1)
        return x + self.noise * random.normal(size=x.shape), u.swapaxes(0, 1)

    def score(self, act, count=100):
        x, total = self.starts()[:count], 0
        for _ in range(200):
            u = act(x)
            x, total = self.step(x, u), total - self.cost(x.T, u.T).mean()
        return float(total)


class LoggedCartPole(Logged):
    formula = "0.5*position**2 + wrap(angle)**2 + 0.05*speed**2 + 0.02*spin**2 + 0.01*force**2"
    problem = nq.Problem(formula, discount=0.3, angles=["angle"], limits=CartPole.limits)
    period, limit, start, noise, angle = CartPole.period, 10, CartPole.start, 0.01, 1
    states, input, cost = CartPole.states, "force", CartPoleEnv.cost

    def step(self, x, u):
        return runge_kutta(CartPole(), x, u)

    def starts(self):
        return CartPoleEnv().starts()


class Sticky(Logged):
    """A pendulum with stiction, quadratic drag, and a motor that fades with speed."""

    formula = "wrap(angle)**2 + 0.05*speed**2 + 0.05*volts**2"
    problem = nq.Problem(formula, discount=0.3, angles=["angle"], limits={"volts": (-1, 1)})
    limit, start, noise, input = 1, (np.pi, 2), 0.002, "volts"

    def step(self, x, u):
        angle, speed = x.T
        for _ in range(10):
            speed = speed + 0.005 * (
                12 * np.sin(angle) + 7 * u[:, 0] / (1 + (speed / 5) ** 2) - 0.04 * speed * abs(speed)
            )
            friction = 0.005 * (0.6 + 0.5 * np.exp(-((speed / 0.3) ** 2)))
            speed = np.sign(speed) * np.maximum(abs(speed) - friction, 0)
            angle = angle + 0.005 * speed
        return np.stack([wrap(angle), speed], 1)

    def cost(self, x, u):
        return wrap(x[0]) ** 2 + 0.05 * x[1] ** 2 + 0.05 * u[0] ** 2


LOGGED = {"pendulum": Logged(), "cart-pole": LoggedCartPole(), "sticky": Sticky()}


def make(task):
    if task.startswith("dm_control/"):
        return gymnasium.wrappers.FlattenObservation(gymnasium.make(f"shimmy:{task}"))
    return gymnasium.wrappers.TimeLimit(PLANTS[task](), 50) if task in PLANTS else gymnasium.make(task)


def score(task, act):
    """The mean return of a deterministic policy on batches of observations, over the reset seeds from 1000."""
    if task in PLANTS:
        return float(PLANTS[task]().score(act))
    envs = [make(task) for _ in range(100 if task == "Pendulum-v1" else 10 if "/" in task else 30)]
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
