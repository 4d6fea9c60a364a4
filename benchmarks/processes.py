"""Processes to run: the 133 of Åström and Hägglund's test batch, Wood and Berry's column, and two that change tenfold.

The batch is from "Revisiting the Ziegler-Nichols step response method for PID control" (2004), and the column from
"Terminal composition control of a binary distillation column" (1973).
"""

from functools import reduce

import numpy as np
import scipy.signal

import neuralq as nq

CIRCLE = np.exp(1j * np.pi * np.geomspace(2e-4, 1, 400))


def levels(random, rows, dwell, size=1.0):
    return size * random.uniform(-1, 1, rows + 1)[np.cumsum(random.random(rows) < 1 / dwell)]


def batch():
    """Each as a numerator, the factors of its denominator, and a dead time."""
    lags = [0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.3, 1.5, 2, 4, 6, 8, 10, 20, 50, 100, 200, 500, 1000]
    shares, tenths = [0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 1], np.arange(1, 12) / 10
    return [
        *(([1], [[T, 1]], 1) for T in lags),
        *(([1], [[T, 1]] * 2, 1) for T in [0.01, *lags[:-1]]),
        *(([1], [[1, 1], [T, 1], [T, 1]], 0) for T in [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 2, 5, 10]),
        *(([1], [[1, 1]] * order, 0) for order in range(3, 9)),
        *(([1], [[a**power, 1] for power in range(4)], 0) for a in tenths[:9]),
        *(([1], [[1, 0], [1 - L, 1]], L) for L in shares),
        *(([T], [[T, 1], [1 - L, 1]], L) for T in (1, 2, 5, 10) for L in shares),
        *(([-a, 1], [[1, 1]] * 3, 0) for a in tenths),
        *(([1], [[1, 1], [T * T, 1.4 * T, 1]], 0) for T in tenths[:10]),
    ]


class Process:
    """One input and one output. `advance` gives the next state, and `rest` the state that an input holds."""

    delay, limits = 0, (-np.inf, np.inf)

    def run(self, act, rows, start=0.0, load=0.0, noise=0.0):
        """Readings, inputs and true outputs under act(reading, row)."""
        x, waiting, table = self.rest(start), [start] * self.delay, []
        for row, (push, error) in enumerate(np.broadcast(load + np.zeros(rows), noise)):
            y = self.output(x)
            u = min(max(float(act(y + error, row)), self.limits[0]), self.limits[1])
            table.append((y + error, u, y))
            waiting.append(u + push)
            x = self.advance(x, waiting.pop(0))
        return np.array(table).T

    def response(self, start=0.0):
        y = self.run(lambda _, row: start + 1e-5 * (row == 0), 5000, start)[2]
        return np.polyval(y[::-1] - y[0], 1 / CIRCLE) / 1e-5

    def score(self, make_law, start=0.0, load=1.0, rows=1500):
        """After a load step, the summed |error| and the last error over the largest; then the sensitivity's peak."""
        wanted = self.output(self.rest(start))
        errors = np.abs(self.run(make_law(wanted, start), rows, start, load)[2] - wanted)
        glitch = 1e-6 * (np.arange(rows) == 3)
        seen = self.run(make_law(wanted, start), rows, start, noise=glitch)[0] - wanted
        return errors.sum(), errors[-20:].mean() / errors.max(), np.abs(np.fft.rfft(seen, 2**15)).max() / 1e-6


class Lagging(Process):
    """One of the batch, sampled about 40 times in the period at which its phase lags by half a turn."""

    def __init__(self, numerator, factors, dead_time):
        denominator, speeds = np.trim_zeros(reduce(np.convolve, factors), "f"), np.geomspace(1e-4, 3e3, 5000)
        phase = np.unwrap(np.angle(scipy.signal.freqs(numerator, denominator, speeds)[1])) - speeds * dead_time
        self.period = np.pi / 20 / speeds[np.argmax(phase < -np.pi)]
        self.delay = max(1, round(dead_time / self.period)) if dead_time else 0
        self.period = dead_time / self.delay if dead_time else self.period
        self.A, self.B, self.C, *_ = scipy.signal.cont2discrete(scipy.signal.tf2ss(numerator, denominator), self.period)

    def rest(self, u):
        return np.zeros(len(self.A))

    def advance(self, x, u):
        return self.A @ x + self.B[:, 0] * u

    def output(self, x):
        return self.C[0] @ x

    def response(self, start=0.0, circle=CIRCLE):
        inverse = np.linalg.inv(circle[:, None, None] * np.eye(len(self.A)) - self.A)
        return (self.C @ inverse @ self.B)[:, 0, 0] / circle**self.delay

    def record(self, seed, pi, rows=3000):
        """Under a sluggish PI, with steps in its set point and added to its output, a drifting load and 2 % noise."""
        random, response = np.random.default_rng(seed), self.response()
        size = 1 / abs(response[np.argmax(np.unwrap(np.angle(response)) < -0.75 * np.pi)])
        probe, wanted = levels(random, rows, 15, size), levels(random, rows, 300)
        drift = 0.002 * size * random.normal(size=rows).cumsum()

        def run(noise):
            law = PID(pi.kp / 2, pi.ki / 4)(0, 0)
            return self.run(lambda y, row: law(y - wanted[row], row) + probe[row], rows, 0, drift, noise)

        y, u, _ = run(0.02 * run(0)[0].std() * random.normal(size=rows))
        return nq.Recording.from_arrays(y, u, period=self.period, outputs=["y"], inputs=["u"])


class Uneven(Process):
    """Logged in open loop, at levels all over its range with small steps on top."""

    limits = (0, 100)

    def record(self, seed, rows=8000):
        random = np.random.default_rng(seed)
        u = np.mean(self.span) + levels(random, rows, self.dwell, np.ptp(self.span) / 2) + levels(random, rows, 8, 4)
        y, u, _ = self.run(lambda _, row: u[row], rows, 50.0, noise=self.noise * random.normal(size=rows))
        return nq.Recording.from_arrays(y, u, period=1, outputs=["y"], inputs=["u"])


class Valve(Uneven):
    """An equal-percentage valve before two lags. Its gain changes tenfold."""

    delay, noise, dwell, span, starts = 4, 0.05, 120, (5, 95), np.linspace(15, 85, 7)

    def rest(self, u):
        return np.full(2, 4 * 27 ** (u / 100))

    def advance(self, x, u):
        return x + (np.array([self.rest(u)[0], x[0]]) - x) / [15, 5]

    def output(self, x):
        return x[1]


class Cone(Uneven):
    """A conical tank that drains. Its time constant changes from 5 rows to 150."""

    delay, noise, dwell, span, starts = 3, 0.003, 200, (28, 90), np.linspace(38, 80, 7)

    def rest(self, u):
        return np.array([(u / 50) ** 2, u])

    def advance(self, x, u):
        level, flow = x
        return np.array([level + (flow / 50 - max(level, 0) ** 0.5) / (7 * level**2 + 0.7), flow + (u - flow) / 4])

    def output(self, x):
        return x[0]


class PID:
    """On the error, in gains for a row. The derivative is filtered at a tenth of its time."""

    def __init__(self, kp, ki, kd=0.0):
        self.kp, self.ki, self.kd, self.fade = kp, ki, kd, kd / (kd + 10 * kp)

    def response(self):
        change = 1 - 1 / CIRCLE
        return self.kp + self.ki / change + self.kd * (1 - self.fade) * change / (1 - self.fade / CIRCLE)

    def __call__(self, wanted, start):
        total, slope, last = start, 0.0, 0.0

        def act(y, row):
            nonlocal total, slope, last
            error = wanted - y
            total, slope = total + self.ki * error, self.fade * slope + (1 - self.fade) * (error - last)
            last = error
            return self.kp * error + total + self.kd * slope

        return act

    @staticmethod
    def best(responses, derivative=False):
        """The largest integral gain with a sensitivity peak of at most 1.6 on each of these true responses."""
        responses = np.atleast_2d(responses)
        turns = [np.argmax(np.unwrap(np.angle(each)) < -np.pi) for each in responses]
        ultimate = min(1 / abs(each[turn]) for each, turn in zip(responses, turns, strict=True))
        period, best = 2 * np.pi / np.angle(CIRCLE[max(turns)]), PID(1e-9, 0)
        for time in period * np.geomspace(0.03, 3, 24) if derivative else [0]:
            for kp in ultimate * np.geomspace(0.002, 4 if derivative else 0.4, 70):
                gains = kp * np.geomspace(1e-4, 1, 160)
                gains = gains[gains > best.ki] if derivative and best.ki else gains
                law = PID(kp, 0, kp * time).response() + gains[:, None, None] / (1 - 1 / CIRCLE)
                returns = 1 + law * responses
                robust = (np.abs(returns).min(-1) > 1 / 1.6).all(-1)
                # A stable loop's return difference does not wind round the origin.
                lag = np.unwrap(np.angle(1j * returns[robust]))[..., -1]
                stable = gains[robust][(np.abs(lag - np.pi / 2) < 1).all(-1)]
                best = PID(kp, stable[-1], kp * time) if len(stable) and stable[-1] > best.ki else best
        return best


class Column:
    """Reflux, steam and feed to the top and bottom compositions, in deviations, each minute."""

    gains = np.array([[12.8, -18.9, 3.8], [6.6, -19.4, 4.9]])
    fades = np.exp(-1 / np.array([[16.7, 21, 14.9], [10.9, 14.4, 13.2]]))
    delays = np.array([[1, 3, 8], [7, 3, 3]])
    problem = nq.Problem(
        "(top - setpoint(top))**2 + (bottom - setpoint(bottom))**2 + rate(reflux)**2 + rate(steam)**2",
        track=["top", "bottom"],
        limits=dict.fromkeys(["reflux", "steam"], (-0.5, 0.5)),
        rates=dict.fromkeys(["reflux", "steam"], 0.05),
    )

    def run(self, act, feed, seed, upset=0.0):
        random, lags, sent = np.random.default_rng(seed), np.zeros((2, 3)), np.zeros((8 + len(feed), 3))
        true, seen = np.zeros((2, len(feed), 2))
        for row, offset in enumerate(upset + np.zeros_like(true)):
            true[row] = lags.sum(1) + offset
            seen[row] = true[row] + random.normal(0, 0.01, 2)
            sent[8 + row] = *act(seen[row], row), feed[row]
            lags += (1 - self.fades) * (self.gains * sent[8 + row - self.delays, [0, 1, 2]] - lags)
        return seen, sent[8:, :2], true

    def record(self, seed, fed=False, rows=1000):
        random = np.random.default_rng([seed, 3])
        u, feed = 0.1 * np.sign(random.normal(size=(rows // 5, 2))).repeat(5, 0), levels(random, rows, 20, 0.3 * fed)
        y = self.run(lambda _, row: u[row], feed, seed)[0]
        names = {"outputs": ["top", "bottom"], "inputs": ["reflux", "steam"]}
        return y, u, nq.Recording.from_arrays(y, u, period=1, disturbances={"feed": feed} if fed else {}, **names)
