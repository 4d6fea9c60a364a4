"""Processes for the tests of set points, stepped without the package's simulator."""

import numpy as np
import scipy.linalg

import neuralq as nq

TRACK = nq.Problem(track=["y"])
PERIOD = 0.1


class Rig:
    """dx/dt = Ax + B(u, feed) behind a dead time, measured as Cx. `holding` is the feedback that it is logged under."""

    def __init__(self, A, B, C, *, delay=0, noise=0.002, holding=0.0, whole=False, fed=False):
        A, B = np.array(A, float), np.array(B, float).reshape(len(A), -1)
        flow = scipy.linalg.expm(PERIOD * np.block([[A, B], [np.zeros((B.shape[1], sum(B.shape)))]]))[: len(A)]
        self.A, self.B, self.C = flow[:, : len(A)], flow[:, len(A) :], np.array(C, float)
        self.delay, self.noise, self.holding, self.whole, self.fed = delay, noise, holding, whole, fed
        self.m = B.shape[1] - fed

    def felt(self, u):
        return u

    def run(self, act, rows, load=0.0, feed=0.0, noise=0.0):
        """Readings, inputs (and the feed) and true outputs under act(reading, row)."""
        x, waiting, table = np.zeros(len(self.A)), [np.zeros(self.m)] * self.delay, []
        for row, (push, upset) in enumerate(np.broadcast(load + np.zeros(rows), feed)):
            y = self.C @ x + (noise if np.ndim(noise) == 0 else noise[row])
            u = np.append(act(y, row), [upset] * self.fed)
            table.append((y, u, self.C @ x))
            waiting.append(self.felt(u[: self.m] + push))
            x = self.A @ x + self.B @ np.append(waiting.pop(0), u[self.m :])
        return [np.array(each) for each in zip(*table, strict=True)]

    def log(self, rows=3000, seed=0, dwell=10):
        random = np.random.default_rng(seed)
        u, feed = (random.uniform(-1, 1, (rows, self.m)).repeat(each, 0)[:rows] for each in (dwell, 37))
        noise = self.noise * random.normal(size=(rows, len(self.C)))
        return self.run(lambda y, row: u[row] - np.sum(self.holding * y), rows, 0, feed[:, 0], noise)

    def record(self, **options):
        y, u, _ = self.log(**options)
        names = {"states" if self.whole else "outputs": ["y", "v"][: len(self.C)], "disturbances": ["feed"] * self.fed}
        return nq.Recording.from_arrays(y, u, period=PERIOD, **names)

    def follow(self, q, setpoint, rows=600, feed=0.0, shown=1, **options):
        """Inputs and true outputs, from rest."""
        controller, feeds = q.controller(), shown * feed + np.zeros(rows)
        wanted = np.broadcast_to(setpoint, rows) if len(controller.tracked) < 2 else [setpoint] * rows

        def act(y, row):
            given = {"disturbance": feeds[row]} if self.fed else {}
            given |= {"setpoint": wanted[row]} if controller.tracked else {}
            return controller(y, None if row else np.zeros(self.m), **given)

        _, u, y = self.run(act, rows, feed=feed, **options)
        return u[:, : self.m], y

    def peak(self, q):
        """Of the true loop's sensitivity, from its answer to one wrong reading."""
        glitch = 1e-6 * (np.arange(1000) == 2)[:, None]
        return np.abs(np.fft.rfft((self.follow(q, 0, 1000, noise=glitch)[1] + glitch)[:, 0], 2**14)).max() / 1e-6


class Lags(Rig):
    """Lags of 2 and 0.5 behind a dead time of 0.4. Any feed passes through the first lag and then the second."""

    def __init__(self, fed=False, delay=4, **options):
        A, B = [[-2, 2, 0], [0, -0.5, 0.5], [0, 0, -1]], [[0, 0], [0.5, 0], [0, 1]]
        super().__init__(A, np.array(B)[:, : 1 + fed], [[1, 0, 0]], delay=delay, fed=fed, **options)


class Valve(Lags):
    """Its gain grows tenfold from u = -0.7 to 0.7."""

    def felt(self, u):
        return np.expm1(1.65 * u.clip(-1, 1)) / 1.65

    def log(self, rows=6000, seed=0):
        random = np.random.default_rng(seed)
        u = random.uniform(-0.9, 0.9, rows).repeat(100)[:rows] + random.uniform(-0.1, 0.1, rows).repeat(6)[:rows]
        return self.run(lambda y, row: u[row], rows, noise=self.noise * random.normal(size=(rows, 1)))


MASS = Rig([[0, 1], [0, 0]], [0, 1], np.eye(2), holding=np.array([0.1, 0.3]), whole=True, noise=0.001)
UNSTABLE = Rig([[1]], [1], [[1]], delay=3, holding=1.8)


def unstable_log():
    return UNSTABLE.record()
