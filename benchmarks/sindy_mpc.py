"""What a knowledgeable user would do with a short log: sparse identification by PySINDy, and predictive control."""

import time

import numpy as np
import tasks
import thrift
from seeds import each, fresh

import neuralq as nq

STARTS = 10  # of the task's hundred, since each step of the peer is an optimisation
PLANS, KNOTS, HORIZON, PASSES, ELITE = 160, 7, 30, 2, 16


def identify(plant, x, u):
    """Cubics in the speeds, the input, and the angle's sine and cosine. Held-out episodes choose the threshold."""
    import pysindy

    def variables(x, u):
        angle = x[:, plant.angle, None]
        return np.concatenate([np.delete(x, plant.angle, 1), np.sin(angle), np.cos(angle), u], 1)

    moved = np.diff(x, axis=1)
    moved[..., plant.angle] = tasks.wrap(moved[..., plant.angle])
    points, moved = variables(*(each[:, :-1].reshape(-1, each.shape[-1]) for each in (x, u))), np.concatenate(moved)
    powers = pysindy.PolynomialLibrary(3).fit(points).powers_
    powers = powers[powers[:, -3] < 2]  # a sine's square is one less the cosine's
    columns, size = (points[:, None] ** powers).prod(-1), moved.std(0)
    scale, cut = columns.std(0) + (powers.sum(1) == 0), 4 * len(moved) // 5

    def fitted(threshold, rows):
        optimizer = pysindy.STLSQ(threshold, alpha=1e-2).fit(columns[rows] / scale, moved[rows] / size)
        return optimizer.coef_.T / scale[:, None] * size

    def error(threshold):
        return np.square((columns[cut:] @ fitted(threshold, slice(cut)) - moved[cut:]) / size).mean(0).prod()

    weights = fitted(min([0.003, 0.01, 0.02, 0.05, 0.1, 0.2], key=error), slice(None))
    used = weights.any(1)
    factors = [np.repeat(np.arange(len(each)), each) for each in powers[used]]

    def step(x, u):
        values = np.ascontiguousarray(variables(x, u).T)
        return x + np.stack([values[each].prod(0) for each in factors], 1) @ weights[used]

    return step


class Planner:
    """The cross-entropy method on smooth plans, each begun from the last."""

    def __init__(self, plant, step, seed):
        self.plant, self.step, self.random = plant, step, np.random.default_rng(seed)
        self.plan, times = np.zeros((STARTS, HORIZON)), np.linspace(0, KNOTS - 1, HORIZON)
        self.spline = np.stack([np.interp(times, range(KNOTS), each) for each in np.eye(KNOTS)])

    def __call__(self, x):
        limit = self.plant.limit
        for _ in range(PASSES):
            sizes = limit * np.geomspace(0.01, 1.5, PLANS)[:, None]
            changes = sizes * self.random.normal(size=(STARTS, PLANS, KNOTS)) @ self.spline
            plans, y, costs = (self.plan[:, None] + changes).clip(-limit, limit), x.repeat(PLANS, 0), 0
            for u in plans.reshape(-1, HORIZON).T[..., None]:
                y = self.step(y, u).clip(-1e3, 1e3)
                costs += self.plant.cost(y.T, u.T)
            costs, weights = costs.reshape(STARTS, PLANS), 0.5 ** np.arange(ELITE)
            self.plan = weights / weights.sum() @ np.take_along_axis(plans, costs.argsort()[:, :ELITE, None], 1)
        first, self.plan = self.plan[:, :1], np.c_[self.plan[:, 1:], self.plan[:, -1:]]
        return first


def _timed(plant, act):
    """The return, and the seconds of a step for one plant."""
    began = time.perf_counter()
    return plant.score(act, STARTS), (time.perf_counter() - began) / (200 * STARTS)


def _peer(task, seed):
    plant, began = tasks.LOGGED[task], time.perf_counter()
    step = identify(plant, *plant.log(10, 50, seed))
    return time.perf_counter() - began, *_timed(plant, Planner(plant, step, seed))


def _mine(task, seed):
    plant = tasks.LOGGED[task]
    data = nq.Recording.from_arrays(*plant.log(10, 50, seed), period=plant.period, **plant.names)
    run = thrift.judged(task, lambda: nq.fit(plant.problem, data, seed=seed), lambda act: _timed(plant, act))
    return run.seconds, run.score[0] if run.accepted else plant.score(lambda x: 0 * x[:, :1], STARTS), run.score[1]


def run():
    import pysindy  # noqa: F401 (its import is not timed)

    yield "| Task | Learner | Median return | Worst | Median seconds to learn | Milliseconds a step |"
    yield "|---|---|---|---|---|---|"
    for task in ("pendulum", "cart-pole"):
        for name, learner in [("neuralq", _mine), ("PySINDy and MPC", _peer)]:
            seconds, scores, steps = np.array(each(learner, [task], seeds=fresh(4))[0]).T
            figures = f"{np.median(scores):.1f} | {scores.min():.1f} | {np.median(seconds):.2f}"
            yield f"| {task} | {name} | {figures} | {1e3 * np.median(steps):.2f} |"
