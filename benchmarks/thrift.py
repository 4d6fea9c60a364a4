"""How few samples suffice, from a log and in rounds; and whether a miss is ever accepted."""

import sys
from typing import NamedTuple

import numpy as np
import tasks
from seeds import each, fresh

import neuralq as nq

HEADER = (
    "| Case | Samples | Seeds | Median return | Worst | Goal | Reach it | Refused | Accepted misses | Seconds |\n"
    "|---|---|---|---|---|---|---|---|---|---|"
)


class Run(NamedTuple):
    """A rejected controller is scored too, to show whether it deserved that."""

    score: float
    accepted: bool
    seconds: float


def judged(name, learn, score):
    try:
        result = learn()
    except nq.Rejected as rejection:
        result = rejection.result
    run = Run(score(result.q.controller()) if result.q.is_finite() else -np.inf, not result.reasons, result.seconds)
    print(name, result.method["kind"], run, *(each[:100] for each in result.reasons), file=sys.stderr, flush=True)
    return run


def from_log(task, episodes, length, seed):
    plant = tasks.LOGGED[task]
    data = nq.Recording.from_arrays(*plant.log(episodes, length, seed), period=plant.period, **plant.names)
    return judged((task, seed), lambda: nq.fit(plant.problem, data, seed=seed), plant.score)


def in_rounds(task, samples, seed):
    gym = nq.Gym(tasks.make(task))
    return judged((task, seed), lambda: nq.fit_in_rounds(gym, samples, seed=seed), lambda act: tasks.score(task, act))


def row(name, samples, runs, goal):
    """`goal` may hold one return for each seed."""
    scores, accepted, seconds = map(np.array, zip(*runs, strict=True))
    reached, shown = scores >= goal, f"{goal:g}" if np.isscalar(goal) else "within 10 % of the row above"
    counts = f"{(reached & accepted).sum()} | {(~accepted).sum()} | {(accepted & ~reached).sum()}"
    figures = f"{np.median(scores):.1f} | {scores.min():.1f} | {shown} | {counts} | {np.median(seconds):.1f}"
    return f"| {name} | {samples:,} | {len(runs)} | {figures} |"


def logs():
    yield HEADER
    for name, task, episodes, length, goal in [
        ("Pendulum-v1", "pendulum", 10, 50, -160),
        ("Pendulum-v1", "pendulum", 100, 200, -148),
        ("Cart-pole, sensor noise 0.01", "cart-pole", 10, 50, -130),
    ]:
        yield row(name, episodes * length, each(from_log, [task], [episodes], [length], seeds=fresh(20))[0], goal)
    many, few = each(from_log, ["sticky"], [400, 12], [50], seeds=fresh(20))
    idle = tasks.LOGGED["sticky"].score(lambda x: 0 * x[:, :1])
    yield row("Sticky pendulum; the goal is doing nothing", 20_000, many, round(idle))
    yield row("Sticky pendulum", 600, few, 1.1 * np.array([run.score for run in many]))


def _rounds(cases):
    yield HEADER
    for task, samples, count, goal in cases:
        yield row(task, samples, each(in_rounds, [task], [samples], seeds=fresh(count))[0], goal)


def rounds():
    return _rounds(
        [("Pendulum-v1", 1000, 20, -160), ("MountainCarContinuous-v0", 10_000, 20, 90), ("quadrotor", 2000, 20, -23.8)]
    )


def mujoco():
    return _rounds([("InvertedPendulum-v5", 2000, 5, 1000), ("InvertedDoublePendulum-v5", 5000, 5, 9000)])


def dm_control():
    goals = {"cartpole-swingup": 848, "pendulum-swingup": 649}
    return _rounds([(f"dm_control/{name}-v0", 12_500, 5, goal) for name, goal in goals.items()])


def reacher():
    return _rounds([("dm_control/reacher-easy-v0", 12_500, 5, 711)])
