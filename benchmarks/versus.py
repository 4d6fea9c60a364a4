"""Nonlinear control, beside deep reinforcement learning."""

from pathlib import Path

import numpy as np
import peers
import tasks
from matplotlib.figure import Figure
from seeds import fresh

import neuralq as nq

SEEDS = fresh(20)
TARGET = -160
DOCS = Path(__file__).parents[1] / "docs"
HEADER = "| Learner | Samples | Seeds | Median return | Worst | {} | Median seconds |\n|---|---|---|---|---|---|---|"


def row(name, samples, runs, target):
    """`runs` holds (seconds, score) for each seed."""
    seconds, scores = np.array(runs, dtype=float).T
    clock = "" if np.isnan(seconds).all() else f"{np.median(seconds):.3g}"
    figures = f"{np.median(scores):.1f} | {scores.min():.1f} | {(scores >= target).sum()}"
    return f"| {name} | {samples:,} | {len(runs)} | {figures} | {clock} |"


def from_log(samples, seed, **options):
    observations, torques, _ = tasks.torque_log(samples, seed)
    data = nq.Recording.from_arrays(
        tasks.angle_and_speed(observations),
        torques,
        period=0.05,
        states=["angle", "speed"],
        inputs=["torque"],
    )
    try:
        result = nq.fit(tasks.SWING_UP, data, seed=seed, **options)
    except nq.Rejected as rejection:  # with no controller, nothing is done
        return rejection.result.seconds, tasks.score("Pendulum-v1", lambda x: 0 * x[:, :1])
    controller = result.q.controller()
    return result.seconds, tasks.score("Pendulum-v1", lambda x: controller(tasks.angle_and_speed(x)))


def in_rounds(task, samples, seed):
    try:
        result = nq.fit_in_rounds(nq.Gym(tasks.make(task)), samples, seed=seed)
    except nq.Rejected as rejection:
        count = tasks.make(task).action_space.shape[0]
        return rejection.result.seconds, tasks.score(task, lambda x: 0 * x[:, :count])
    return result.seconds, tasks.score(task, result.q.controller())


def until_target(curve):
    points = []
    for point in curve:
        points.append(point)
        if point[2] >= TARGET:
            break
    return points


def pendulum():
    """Timed: run it on a quiet machine."""
    (
        from_log(1000, 0),
        from_log(1000, 0, make_q=nq.MLP),
        next(iter(peers.d3rlpy_sac(0))),
        list(peers.sbx(0)),
    )  # warm caches
    mine = {
        "neuralq from a log": (5000, [from_log(5000, seed) for seed in SEEDS]),
        "neuralq from a log, `rehearse=False`": (5000, [from_log(5000, seed, rehearse=False) for seed in SEEDS[:5]]),
        "neuralq from a log, MLP": (5000, [from_log(5000, seed, make_q=nq.MLP) for seed in SEEDS[:5]]),
        "neuralq in rounds": (1000, [in_rounds("Pendulum-v1", 1000, seed) for seed in SEEDS[:5]]),
    }
    theirs = {
        "SBX SAC, tuned": [until_target(peers.sbx(seed)) for seed in SEEDS[:5]],
        "d3rlpy SAC from a log, tuned": [until_target(peers.d3rlpy_sac(seed)) for seed in SEEDS[:5]],
    }
    yield HEADER.format(f"Reach {TARGET}")
    yield from (row(name, samples, runs, TARGET) for name, (samples, runs) in mine.items())
    ends = {name: np.array([curve[-1] for curve in curves]) for name, curves in theirs.items()}
    yield from (row(name, int(np.median(each[:, 0])), each[:, 1:], TARGET) for name, each in ends.items())
    default, _, network, _ = (np.median([seconds for seconds, _ in runs]) for _, runs in mine.values())
    sbx, d3rlpy = (np.median(each[:, 1]) for each in ends.values())
    yield (
        f"\nFrom a log, the default is {sbx / default:.1f} times as fast as SBX, and "
        f"the MLP {d3rlpy / network:.1f} times as fast as d3rlpy."
    )
    _draw(mine, theirs)


def sac():
    """SBX on the tasks that neuralq learns in rounds, with as many samples and with ten times as many."""
    yield "| Task | Samples | Seeds | Median return | Worst | Median seconds |\n|---|---|---|---|---|---|"
    for task in ("cart-pole", "quadrotor", "InvertedPendulum-v5"):
        curves = np.array([list(peers.sbx(seed, task, 20_480, 2048)) for seed in SEEDS[:4]])
        for samples, seconds, scores in curves.transpose(1, 2, 0)[[0, -1]]:
            figures = f"{np.median(scores):.4g} | {scores.min():.4g} | {np.median(seconds):.0f}"
            yield f"| {task} | {samples[0]:,.0f} | {len(scores)} | {figures} |"


def _draw(mine, theirs):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    by_samples, by_time = figure.subplots(1, 2, sharey=True)
    for number, (name, (samples, runs)) in enumerate(mine.items()):
        seconds, scores = np.array(runs).T
        by_samples.plot(np.full(len(runs), samples), -scores, "o", color=f"C{number}", alpha=0.6)
        by_time.plot(seconds, -scores, "o", color=f"C{number}", alpha=0.6, label=name)
    for number, (name, curves) in enumerate(theirs.items(), len(mine)):
        for i, (samples, seconds, scores) in enumerate(np.array(curve).T for curve in curves):
            by_samples.plot(samples, -scores, color=f"C{number}", linewidth=1)
            by_time.plot(seconds, -scores, color=f"C{number}", linewidth=1, label=None if i else name)
    by_samples.set(xlabel="samples", ylabel="cost (minus the return)", yscale="log")
    by_time.set(xlabel="seconds of learning, one thread", xscale="log")
    for axes in (by_samples, by_time):
        axes.axhline(-TARGET, color="0.5", linestyle="--", linewidth=0.8)
    figure.legend(loc="outside right center", fontsize="small")
    figure.savefig(DOCS / "learning_curves.png", dpi=100)
