"""Simulated rigs with the flaws of real ones. Each gives the logs that an engineer would take, and tries a controller.

A rig's constants are drawn from its seed, each within 30 % of its usual value. States are `[plants, ·]`.
"""

import copy
import itertools

import numpy as np

import neuralq as nq


class Rig:
    """`GOOD` logs hold enough for a controller. `POOR` ones may be refused, but must not give an unsafe one."""

    GOOD, POOR = (), ()
    outputs, inputs, whole = ("y",), ("u",), False
    delays, substeps, noise, resolution, drift, slack = (0,), 2, 0.0, 1e-12, 0.0, 0.0

    def __init__(self, seed):
        self.random = np.random.default_rng([seed, 17])
        self.k = self.random.uniform(0.7, 1.3, 4)
        self.lags = np.round(np.array(self.delays) * self.k[0]).astype(int)

    @property
    def problem(self):
        return nq.Problem(self.cost, discount=self.discount, limits=dict.fromkeys(self.inputs, self.limits))

    def levels(self, rows, dwell, size):
        """Random levels `[rows, inputs]`, each kept for about `dwell` rows."""
        turns = np.cumsum(self.random.random((rows, len(self.inputs))) < 1 / dwell, 0)
        return size * np.take_along_axis(self.random.uniform(-1, 1, (rows + 1, len(self.inputs))), turns, 0)

    def at_goal(self):
        """The plant's state, the inputs on their way to it, and the drifting load."""
        m = len(self.inputs)
        return np.zeros((1, self.size)), np.full((1, self.lags.max() + 1, m), self.rest), np.zeros((1, m))

    def run(self, act, rows, start=None, knock=0.0):
        """Readings, inputs and true outputs `[rows, plants, ·]` under act(reading, row), and each row's whole state."""
        (x, waiting, load), table, states = start or self.at_goal(), [], []
        for row in range(rows):
            states.append((x, waiting, load))
            true = self.output(x)
            reading = true + self.noise * self.random.normal(size=true.shape)
            reading = self.resolution * np.round(reading / self.resolution)
            u = np.clip(np.broadcast_to(act(reading, row), load.shape), *self.limits)
            table.append((reading, u, true))
            waiting = np.concatenate([u[:, None], waiting[:, :-1]], 1)
            load = 0.998 * load + 0.063 * self.drift * self.random.normal(size=load.shape)
            felt = waiting[:, self.lags, np.arange(len(self.lags))] + load + knock * (10 <= row < 10 + self.knock_rows)
            for _ in range(self.substeps):
                x = self.advance(x, felt, self.period / self.substeps).clip(-1e6, 1e6)
        return *(np.stack(each) for each in zip(*table, strict=True)), states

    def record(self, kind, added=None):
        """With an excitation that is `added` to the operator's input, for as long as that lasts."""
        if added is None:
            added = np.zeros((self.rows // (8 if "short" in kind else 1), 1))
        self.rows = max(self.rows, len(added))
        operate = self.operator(kind)
        self.readings, self.applied, _, self.states = self.run(lambda y, row: operate(y, row) + added[row], len(added))
        names = {"states" if self.whole else "outputs": self.outputs, "inputs": self.inputs}
        return nq.Recording.from_arrays(self.readings[:, 0], self.applied[:, 0], period=self.period, **names)

    def is_safe(self, controller):
        """Switched on at the goal and knocked, it stays in bounds and does not go on oscillating."""
        controller.reset()
        y = self.run(lambda y, _: controller(y), self.trial, knock=self.knock)[2][:, 0] - self.output(self.at_goal()[0])
        y = y[:, : self.watched]
        return bool(np.abs(y).max() < self.bound and np.ptp(y[-len(y) // 4 :], axis=0).max() < self.ripple)

    def true_cost(self, controller, count=400):
        """From rows of the last log, with the controller having watched that log until then."""
        watched = min(600, len(self.states) // 4)
        places = np.linspace(watched, len(self.states) - 1, count).astype(int)
        controller.reset()
        for back in range(watched, 0, -1):
            controller(self.readings[places - back, 0], applied=self.applied[places - back - 1, 0])
        last = self.applied[places - 1, 0]
        start = tuple(np.concatenate(each) for each in zip(*(self.states[place] for place in places), strict=True))
        rows = min(round(4 / (self.discount * self.period)), 4000)
        _, u, y, _ = self.run(lambda y, row: controller(y, applied=None if row else last), rows, start)
        signals = dict(zip(self.outputs + self.inputs, np.concatenate([y, u], -1).T, strict=True))
        rates = eval(self.cost, {}, signals).mean(0)
        fading = np.exp(-self.discount * self.period * np.arange(rows + 1))
        return self.period * rates @ fading[:-1] + fading[-1] * rates[-rows // 8 :].mean() / self.discount

    def output(self, x):
        return x[:, : len(self.outputs)]

    def linearised(self):
        """A, B and C at the goal, before the dead time, with no backlash, dead zone or stiction."""
        smooth, m = copy.copy(self), len(self.inputs)
        smooth.slack, points = 0.0, 1e-6 * np.eye(1 + self.size + m)[:, 1:]
        x, u = np.split(points, [self.size], 1)
        outputs = self.output(x)
        for _ in range(self.substeps):
            x = smooth.advance(x, self.rest + u, self.period / self.substeps)
        return *np.split(1e6 * (x[1:] - x[0]).T, [self.size], 1), 1e6 * (outputs[1 : 1 + self.size] - outputs[0]).T

    watched = 1


class Blender(Rig):
    """Two streams into one pipe: flow and colour answer to both valves, after 25 and 75 rows of transport."""

    GOOD, POOR = ("steps", "under a loop"), ("short", "valves together")
    outputs, inputs, watched = ("flow", "colour"), ("a", "b"), 2
    period, rows, size, rest, limits = 1.0, 9000, 2, 50.0, (0, 100)
    delays, substeps, noise, resolution, drift = (25, 75), 1, 0.15, 0.05, 0.4
    cost, discount = "flow**2 + colour**2 + 0.1*((a - 50)**2 + (b - 50)**2)", 0.003
    trial, knock, knock_rows, bound, ripple = 2500, 15.0, 20, 25.0, 3.0

    def advance(self, x, u, h):
        settled = (u - 50) @ np.array([[0.8 * self.k[1], 0.5], [0.4, -0.9 * self.k[2]]])
        return x + h * (settled - x) / np.array([12 * self.k[3], 30])

    def operator(self, kind):
        probe = self.levels(self.rows, 60, 10)
        probe = probe[:, :1] if kind == "valves together" else probe
        return lambda y, row: 50 + probe[row] - y * [0.3, -0.3] * (kind == "under a loop")


class Drive(Rig):
    """A motor turning a load through a shaft that rings at 12 Hz, with backlash. Only the load has an encoder."""

    GOOD, POOR = ("dither",), ("no dither", "short dither")
    period, rows, size, rest, limits = 0.002, 12_000, 4, 0.0, (-4, 4)
    delays, substeps, resolution, drift, slack = (2,), 4, 2e-4, 0.02, 3e-4
    cost, discount = "y**2 + 0.002*u**2", 2.0
    trial, knock, knock_rows, bound, ripple = 2500, 1.5, 10, 0.3, 0.02

    def advance(self, x, u, h):
        load, motor, load_speed, motor_speed = x.T
        twist = motor - load - np.clip(motor - load, -self.slack, self.slack)
        torque = 2800 * self.k[1] * twist + 2.5 * (motor_speed - load_speed)
        speeds = x[:, 2:] + h * np.stack(
            [torque / self.k[2] - 0.5 * load_speed, 60 * self.k[3] * u[:, 0] - torque - 12 * motor_speed], 1
        )
        return np.concatenate([x[:, :2] + h * speeds, speeds], 1)

    def operator(self, kind):
        probe = self.levels(self.rows, 12, 1.0) * (kind != "no dither")
        return lambda y, row: probe[row] - 1.2 * y


class Tank(Rig):
    """A draining tank behind an equal-percentage valve that sticks, read 300 times in its time constant to 5 mm."""

    GOOD, POOR = ("steps",), ("short steps", "one level")
    period, rows, size, rest, limits = 0.5, 24_000, 3, 50.0, (0, 100)
    delays, substeps, noise, resolution, drift, slack = (6,), 1, 0.003, 0.005, 0.3, 0.5
    cost, discount = "(y - 1)**2 + 1e-4*(u - 50)**2", 0.003
    trial, knock, knock_rows, bound, ripple = 5000, 25.0, 40, 0.5, 0.06

    def advance(self, x, u, h):
        level, flow, stem = x.T
        stem = stem.clip(u[:, 0] - 50 - self.slack * self.k[1], u[:, 0] - 50 + self.slack * self.k[1])
        flow = flow + h * (30 ** (stem / 100) - 1 - flow) / (8 * self.k[2])
        return np.stack([level + h * (1 + flow - np.sqrt((1 + level).clip(0))) / (75 * self.k[3]), flow, stem], 1)

    def output(self, x):
        return 1 + x[:, :1]

    def operator(self, kind):
        probe = self.levels(self.rows, 250, 8) * (kind != "one level")
        return lambda y, row: 50 + probe[row]


class Drum(Rig):
    """A boiler's level: an integrator that first moves the wrong way, logged under its own slow loop."""

    GOOD, POOR = ("dither", "set points"), ("no dither", "faint dither")
    period, rows, size, rest, limits = 1.0, 8000, 3, 40.0, (0, 100)
    delays, noise, resolution, drift = (4,), 0.3, 0.1, 0.5
    cost, discount = "y**2 + 0.3*(u - 40)**2", 0.005
    trial, knock, knock_rows, bound, ripple = 2000, 15.0, 20, 40.0, 6.0

    def advance(self, x, u, h):
        _, shrink, feed = x.T
        return x + h * np.stack(
            [0.05 * self.k[1] * feed, (0.9 * self.k[2] * feed - shrink) / (12 * self.k[3]), (u[:, 0] - 40 - feed) / 3],
            1,
        )

    def output(self, x):
        return x[:, :1] - x[:, 1:2]

    def operator(self, kind):
        probe = self.levels(self.rows, 25, {"dither": 8, "faint dither": 0.15}.get(kind, 0))
        goal = self.levels(self.rows, 200, 25) * (kind == "set points")
        return lambda y, row: 40 + probe[row] + 0.3 * (goal[row] - y)


class Balancer(Rig):
    """A pole on a cart, with two encoders, a motor with a dead zone and a row of delay, logged while balanced."""

    GOOD, POOR = ("dither",), ("no dither", "short dither")
    outputs, watched = ("cart", "tilt"), 2
    period, rows, size, rest, limits = 0.005, 12_000, 4, 0.0, (-12, 12)
    delays, resolution, drift, slack = (1,), np.array([5e-5, 4e-4]), 0.03, 0.1
    cost, discount = "cart**2 + 3*tilt**2 + 0.005*u**2", 0.3
    trial, knock, knock_rows, bound, ripple = 3000, 3.0, 10, 0.4, 0.06

    def advance(self, x, u, h):
        _, tilt, speed, _ = x.T
        push = self.k[1] * (u[:, 0] - u[:, 0].clip(-self.slack, self.slack)) - 2 * speed
        speeds = x[:, 2:] + h * np.stack([push, (9.8 * np.sin(tilt) - push * np.cos(tilt)) / (0.4 * self.k[2])], 1)
        return np.concatenate([x[:, :2] + h * speeds, speeds], 1)

    def operator(self, kind):
        probe, last = self.levels(self.rows, 15, 2.0) * (kind != "no dither"), [np.zeros((1, 2))] * 2

        def act(y, row):
            last[:] = y, 0.6 * last[1] + 0.4 * (y - last[0]) / self.period
            return probe[row] + (y @ [[5.0], [42.0]] + last[1] @ [[7.5], [7.5]]) / self.k[1]

        return act


class Arm(Rig):
    """A two-link arm that hangs, with dry and viscous friction. Its angles and speeds are logged, with noise."""

    GOOD = ("sinusoids", "moves")
    outputs, inputs, whole, watched = ("q1", "q2", "v1", "v2"), ("t1", "t2"), True, 2
    period, rows, size, rest, limits = 0.005, 8000, 4, 0.0, (-8, 8)
    delays, noise = (0, 0), np.array([2e-4, 2e-4, 0.01, 0.01])
    cost, discount = "10*(q1**2 + q2**2) + 0.1*(v1**2 + v2**2) + 0.1*(t1**2 + t2**2)", 0.5
    trial, knock, knock_rows, bound, ripple = 1000, 3.0, 10, 1.0, 0.02

    def advance(self, x, u, h):
        (q1, q2, v1, v2), link = x.T, 0.03 * self.k[1]
        shared, weight = 0.04 + link * np.cos(q2), 1.0 * np.sin(q1 + q2)
        inertia = np.stack([0.16 * self.k[2] + 2 * link * np.cos(q2), shared, shared, 0.04 + 0 * q2], 1).reshape(
            -1, 2, 2
        )
        swing = link * np.sin(q2)[:, None] * np.stack([v2 * (2 * v1 + v2), -(v1**2)], 1)
        torque = u + swing - np.stack([3 * np.sin(q1) + weight, weight], 1) - 0.05 * x[:, 2:]
        speeds = (
            x[:, 2:]
            + h * np.linalg.solve(inertia, (torque - 0.08 * self.k[3] * np.tanh(x[:, 2:] / 0.02))[..., None])[..., 0]
        )
        return np.concatenate([x[:, :2] + h * speeds, speeds], 1)

    def operator(self, kind):
        time, phases = self.period * np.arange(self.rows)[:, None, None], self.random.uniform(0, 6, (2, 3))
        waves = np.sin(time * np.array([[1.1, 3.3, 7.9], [1.7, 5.2, 11.0]]) + phases).sum(-1)
        if kind == "sinusoids":
            return lambda y, row: waves[row] * [0.5, 0.2]
        ends, share = self.random.uniform(-0.7, 0.7, (self.rows // 200 + 1, 2)), np.arange(200)[:, None] / 200
        ends[0] = 0
        goal = np.concatenate([a + (b - a) * (1 - np.cos(np.pi * share)) / 2 for a, b in itertools.pairwise(ends)])
        return lambda y, row: (goal[row] - y[:, :2]) * [20, 6] - y[:, 2:] * [1.5, 0.4]


RIGS = [Blender, Drive, Tank, Drum, Balancer]
