"""Nonlinear control, beside deep reinforcement learning."""

from pathlib import Path

import numpy as np
import peers
import tasks
from matplotlib.figure import Figure

import neuralq as nq
from neuralq import reference

SEEDS = range(100, 110)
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
        "neuralq from a log, MLP": (5000, [from_log(5000, seed, make_q=nq.MLP) for seed in SEEDS]),
        "neuralq in rounds": (2000, [in_rounds("Pendulum-v1", 2000, seed) for seed in SEEDS]),
    }
    theirs = {
        "SBX SAC, tuned": [until_target(peers.sbx(seed)) for seed in SEEDS[:5]],
        "d3rlpy SAC from a log, tuned": [until_target(peers.d3rlpy_sac(seed)) for seed in SEEDS[:5]],
        "Stable-Baselines3 SAC": [until_target(peers.sac("Pendulum-v1", 8000, seed, 500)) for seed in SEEDS[:2]],
    }
    yield HEADER.format(f"Reach {TARGET}")
    yield from (row(name, samples, runs, TARGET) for name, (samples, runs) in mine.items())
    ends = {name: np.array([curve[-1] for curve in curves]) for name, curves in theirs.items()}
    yield from (row(name, int(np.median(each[:, 0])), each[:, 1:], TARGET) for name, each in ends.items())
    default, network, _ = (np.median([seconds for seconds, _ in runs]) for _, runs in mine.values())
    sbx, d3rlpy, sb3 = (np.median(each[:, 1]) for each in ends.values())
    yield (
        f"\nFrom a log, the default is {sbx / default:.1f} times as fast as SBX and {sb3 / default:.0f} times "
        f"as fast as Stable-Baselines3, and the MLP {d3rlpy / network:.1f} times as fast as d3rlpy."
    )
    _draw(mine, theirs)


def pendulum_samples():
    yield HEADER.format(f"Reach {TARGET}")
    yield row("From a log", 2000, [from_log(2000, seed) for seed in SEEDS], TARGET)
    yield row("From a log", 20_000, [from_log(20_000, seed) for seed in SEEDS[:7]], TARGET)
    yield row(
        "From a log, MLP, `bellman`",
        20_000,
        [from_log(20_000, seed, make_q=nq.MLP, loss="bellman") for seed in SEEDS[:3]],
        TARGET,
    )
    yield row("In rounds", 1000, [in_rounds("Pendulum-v1", 1000, seed) for seed in SEEDS], TARGET)


def cart_pole():
    """Timed: run it on a quiet machine."""
    yield HEADER.format("Reach -145")
    for samples, count in [(6000, 5), (30_000, 3)]:
        yield row("neuralq", samples, [in_rounds("cart-pole", samples, seed) for seed in SEEDS[:count]], -145)
    for samples, seconds, score in peers.sac("cart-pole", 30_000, SEEDS[0], 6000):
        if samples in (6000, 12_000, 30_000):
            yield row("Stable-Baselines3 SAC", samples, [(seconds, score)], -145)


def larger():
    yield "| Task | neuralq: samples | Its return for each seed | SAC: samples | Its return | Saturated LQR |"
    yield "|---|---|---|---|---|---|"
    for task, mine, theirs in [
        ("quadrotor", 30_000, 30_000),
        ("Reacher-v5", 25_000, 50_000),
        ("InvertedPendulum-v5", 25_000, 50_000),
    ]:
        scores = ", ".join(f"{in_rounds(task, mine, seed)[1]:.4g}" for seed in SEEDS[:3])
        lqr = f"{_quadrotor_lqr():.4g}" if task == "quadrotor" else ""
        sac = peers.sac_scores(task, theirs, SEEDS[0])[-1][1]
        yield f"| {task} | {mine:,} | {scores} | {theirs:,} | {sac:.4g} | {lqr} |"


def _quadrotor_lqr():
    A, B = np.eye(6, k=3), np.zeros((6, 2))
    A[3, 2], B[4], B[5] = -9.81, 2, (-7.5, 7.5)
    K = reference.sampled_riccati(A, B, np.diag([1, 1, 1, 0.1, 0.1, 0.1]), 0.1 * np.eye(2), 0, 0.05)[0]
    return tasks.score("quadrotor", lambda x: (tasks.QuadrotorEnv.hover - x @ K.T) / 2.5 - 1)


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
