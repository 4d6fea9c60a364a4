"""Draws counterparts of the paper's Figures 1 to 4 from the example configs, into runs/paper."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import neuralq as nq
from neuralq import reference
from neuralq.cli import build
from neuralq.cli.config import read_config

ROOT = Path(__file__).parents[1]
OUT = ROOT / "runs/paper"


def learn(name, scalar=False):
    """The plant, the recording, the result, and the times and gains along the way."""
    config = read_config(ROOT / f"configs/{name}.toml")
    plant, method, times, gains = build.environment(config), build.method(config), [], []
    (problem,) = build.problems(config, plant)
    if scalar:  # steepest descent needs twenty times as long
        excitation, method["solver"] = build.excitation(config.excitation, plant, problem), nq.Online(gain="scalar")
        data = nq.simulate(plant, excitation, duration=4000, period=0.1, start=config.plant.start, tolerance=1e-4)
    else:
        data = build.recording(config, plant, problem, "cpu")

    def watch(progress):
        if not progress.result and (gain := progress.q.gain()):
            times.append(progress.step * data.period)
            gains.append(gain[0].numpy())

    q = build.q_function(config, problem, data, 0)
    return plant, data, nq.fit(q, data, callbacks=[watch], **method), times, np.array(gains)


def figure_for_example_a(name):
    _, data, result, _, _ = learn(name)
    figure, x = Figure(figsize=(6, 4), layout="constrained"), np.linspace(-1.5, 1.5, 301)
    axes = figure.subplots()
    density = axes.twinx()
    density.hist(data.excerpt().states[:, 0], bins=60, color="0.5", alpha=0.25)
    density.set(yticks=[], ylabel="density of the data")
    axes.plot(x, result.q.policy(torch.tensor(x)[:, None]).detach(), label="learned")
    axes.plot(x, -reference.cubic_costate(0.1)(x), "k--", label="optimal")
    axes.set(xlabel="x", ylabel="u", title=f"IV-A: θ = {result.q.theta.detach().numpy().round(3)}")
    axes.legend()
    return figure


def figure_for_example_b():
    figure = Figure(figsize=(13, 5), layout="constrained")
    for (left, *others), name in zip(figure.subplots(2, 3), ["paper_b", "paper_b_pulses"], strict=True):
        for axes, gain in zip(others, ["matrix", "scalar"], strict=True):
            plant, data, result, times, gains = learn(name, gain == "scalar")
            exact = reference.riccati(plant.A, plant.B, result.q.problem.Q, result.q.problem.R, 0.1)[0]
            error = np.linalg.norm(result.gain - exact) / np.linalg.norm(exact)
            axes.plot(times, gains[:, 0], label=["$F_1$", "$F_2$"])
            axes.hlines(exact[0], 0, times[-1], "k", "--")
            axes.set(xlabel="time", ylabel="gain", ylim=(0, 1), title=f"{gain} gain: error {error:.2%}")
            axes.legend()
            print(f"{name}, {gain} gain: error {error:.2%} at time {times[-1]:.0f}")
        rows = data.excerpt()[:600]
        left.plot(rows.time, rows.inputs)
        left.set(xlabel="time", ylabel="input")
    return figure


def closed_loop_costs(plant, gains):
    """Each agent's discounted cost from independent standard normal states, by a Lyapunov equation."""
    n = len(gains)
    K = np.diag(gains[:, 0]) + gains[:, 1:] / n
    gaps, A, B = np.eye(n) - 1 / n, np.diag(plant.a), np.diag(plant.b)
    return [
        reference.linear_cost(A, B, np.outer(gap, gap), np.diag(unit), 0.1, K)
        for gap, unit in zip(gaps, np.eye(n), strict=True)
    ]


def figure_for_example_c():
    plant, _, result, times, gains = learn("paper_c")
    limit, figure = (
        reference.mean_field_gains(plant.a, plant.b, 0.1),
        Figure(figsize=(10, 3.5), layout="constrained"),
    )
    for axes, agent in zip(figure.subplots(1, 2), [3, 4], strict=True):
        axes.plot(times, gains[:, agent, 0], label=["$k_x$", "$k_z$"])
        axes.hlines(limit[agent], 0, times[-1], "k", "--")
        axes.set(xlabel="time", title=f"IV-C: agent {agent + 1}, returned as {result.gain[agent, 0].round(2) + 0}")
        axes.legend()
    print("agent   learned k_x, k_z   limit k_x, k_z    closed-loop cost: learned, limit")
    costs = zip(closed_loop_costs(plant, result.gain[:, 0]), closed_loop_costs(plant, limit), strict=True)
    for agent, (learned, exact, cost) in enumerate(zip(result.gain[:, 0], limit, costs, strict=True), 1):
        print(f"{agent:>5}   " + "    ".join(f"{a:7.3f} {b:7.3f}" for a, b in (learned, exact, cost)))
    print(*result.notes)
    return figure


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    figures = [
        *map(figure_for_example_a, ["paper_a_small", "paper_a_large"]),
        figure_for_example_b(),
        figure_for_example_c(),
    ]
    for number, figure in enumerate(figures, 1):
        figure.savefig(OUT / f"figure_{number}.png", dpi=110)
    print(f"Figures 1 to 4 are in {OUT.relative_to(ROOT)}.")
