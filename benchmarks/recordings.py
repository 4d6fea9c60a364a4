"""A real rig: the unbalanced disk of Gerben Beintema's gym-unbalanced-disk, judged on its authors' model.

Save that repository's disc-benchmark-files/training-val-test-data.csv, and name it in the variable DISK_LOG.
"""

import os
import time

import numpy as np
import scipy.linalg
import torch

import neuralq as nq

PERIOD = 0.025
FADE = np.exp(-PERIOD)


def advance(angle, speed, u):
    for _ in range(25):
        friction = 1.332834 * speed + 6.06273 * (speed / 1e-3).tanh()
        speed = speed + 1e-3 * (28.136158 * u - 11.339847**2 * angle.sin() - friction)
        angle = angle + 1e-3 * speed
    return angle, speed


def closed_loop_cost(act, goal):
    angle, speed, total = torch.linspace(-1, 1, 21, dtype=torch.float64), torch.zeros(21, dtype=torch.float64), 0
    for step in range(200):
        u = torch.as_tensor(act(angle, speed))
        total += PERIOD * FADE**step * float(((angle - goal) ** 2 + 0.01 * u**2).mean())
        angle, speed = advance(angle, speed, u)
    return total


def optimal_policies(goals):
    """By dynamic programming on a grid, with the speed known."""

    def look_up(value, angle, speed):
        places = torch.stack([speed / 18, angle / 1.8], -1).reshape(1, 1, -1, 2).float()
        found = torch.nn.functional.grid_sample(value[None, None], places, padding_mode="border", align_corners=True)
        return found.reshape(angle.shape)

    axes = (torch.linspace(-reach, reach, count) for reach, count in [(1.8, 241), (18, 241), (3, 25)])
    angles, speeds, inputs = torch.meshgrid(*axes, indexing="ij")
    after, fine = advance(angles, speeds, inputs), torch.linspace(-3, 3, 121, dtype=torch.float64)
    for goal in goals:
        value = torch.zeros(241, 241)
        for _ in range(60):
            value = (PERIOD * ((angles - goal) ** 2 + 0.01 * inputs**2) + FADE * look_up(value, *after)).amin(-1)

        def act(angle, speed, value=value):
            ahead = look_up(value, *advance(angle[:, None].expand(-1, 121), speed[:, None], fine))
            return fine[(PERIOD * 0.01 * fine**2 + FADE * ahead).argmin(1)]

        yield act


def arx_policy(y, u, goal):
    """A second-order ARX fit, then discounted LQR on (y, earlier y, 1)."""
    a, b, c, d = np.linalg.lstsq(np.c_[y[1:-1], y[:-2], np.ones(len(y) - 2), u[1:-1]], y[2:], rcond=None)[0]
    A, B = FADE**0.5 * np.array([[a, b, c], [1, 0, 0], [0, 0, 1]]), FADE**0.5 * np.array([[d], [0], [0]])
    P = scipy.linalg.solve_discrete_are(A, B, np.outer([1, 0, -goal], [1, 0, -goal]), 0.01)
    K, seen = (B.T @ P @ A / (0.01 + B.T @ P @ B))[0], []

    def act(angle, _):
        seen.append(angle)
        return (-K[0] * angle - K[1] * seen[max(len(seen) - 2, 0)] - K[2]).clamp(-3, 3)

    return act


def run():
    if "DISK_LOG" not in os.environ:
        return
    data = nq.read_log(os.environ["DISK_LOG"], period=PERIOD, outputs=["th"], inputs=["u"])
    rows, goals = data.excerpt(), [0.5, -1, -0.7, -0.4, 0, 0.3, 0.8, 1]
    yield "| Goal | Optimum | neuralq | Over the optimum | Kind | Seconds | ARX and LQR | Its seconds |"
    yield "|---|---|---|---|---|---|---|---|"
    for goal, optimal in zip(goals, optimal_policies(goals), strict=True):
        result = nq.fit(nq.Problem(f"(th - {goal})**2 + 0.01*u**2", discount=1, limits={"u": (-3, 3)}), data)
        controller, began = result.q.controller(), time.perf_counter()
        arx = arx_policy(rows.states[:, 0].numpy(), rows.inputs[:, 0].numpy(), goal)
        seconds = time.perf_counter() - began
        mine = closed_loop_cost(lambda angle, _, controller=controller: controller(angle[:, None])[:, 0], goal)
        best, peer = (closed_loop_cost(act, goal) for act in (optimal, arx))
        learned = f"{mine:.4f} | {mine / best:.3f} | {result.method['kind']} | {result.seconds:.1f}"
        yield f"| {goal} | {best:.4f} | {learned} | {peer:.4f} | {seconds:.3f} |"
