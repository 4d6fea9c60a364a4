"""Test problems and their exact answers. The logs of linear plants are made without the package's simulator."""

from pathlib import Path

import numpy as np
import scipy.linalg
import torch

import neuralq as nq
from neuralq.plants.builtin import Linear, Pendulum

ROOT = Path(__file__).parents[1]
PROBE = nq.Sinusoids([1, np.pi, np.e])
IV_B = Linear()
IV_B_PROBLEM = nq.Problem(Q=np.eye(2) / 2, R=[[0.5]], discount=0.1)
IV_B_GAIN = np.array([[0.36842039, 0.63503436]])
A, B = IV_B.A.numpy(), IV_B.B.numpy()
UNIT_COST = nq.Problem("x1**2 + x2**2 + u**2", discount=0.1)
SWING_UP = nq.Problem(
    "wrap(angle)**2 + 0.1*speed**2 + 0.001*torque**2",
    discount=0.3,
    angles=["angle"],
    limits={"torque": (-2, 2)},
)


class VamvoudakisLewis(nq.Plant):
    states, inputs = ("x1", "x2"), ("u",)
    problem = nq.Problem("x1**2 + x2**2 + u**2", discount=0)

    def __call__(self, x, u):
        a, b = x.unbind(-1)
        g = (2 * a).cos() + 2
        return torch.stack([b - a, -a / 2 - b * (1 - g * g) / 2 + g * u[..., 0]], -1)

    def policy(self, x):
        return -((2 * x[:, :1]).cos() + 2) * x[:, 1:]

    def log(self, seed=0):
        probe = nq.Sinusoids([1, np.pi, np.e, 7], 0.4)
        return nq.simulate(
            self,
            probe,
            duration=4,
            trajectories=40,
            period=0.02,
            feedback=lambda x: -2.5 * x[:, 1:],
            seed=seed,
        )


def relative(found, exact):
    found, exact = (np.asarray(each.detach() if torch.is_tensor(each) else each) for each in (found, exact))
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def policy_error(q, data, policy):
    x = data.excerpt().states
    return relative(q.policy(x), policy(x))


def linear_policy(gain):
    return lambda x: -x @ torch.tensor(gain).T


def held_log(
    A=A,
    B=B,
    *,
    rows=2000,
    period=0.05,
    seed=0,
    feedback=None,
    excitation=1.0,
    process=0.0,
    sensor=0.0,
    delay=0,
    shape=None,
):
    """Arrays x, u of a linear plant under a held random input, by the matrix exponential.

    `process` is the diffusion's intensity, and `sensor` a standard deviation for each state.
    """
    A, B, random = np.atleast_2d(A), np.atleast_2d(B), np.random.default_rng(seed)
    n, m = B.shape
    flow = scipy.linalg.expm(period * np.block([[A, B], [np.zeros((m, n + m))]]))[:n]
    u = excitation * random.normal(size=(rows, m))
    u = shape(u) if shape else u
    kicks, y = process * period**0.5 * random.normal(size=(rows, n)), sensor * random.normal(size=(rows, n))
    x = np.zeros(n)
    for k in range(rows):
        y[k] += x
        if feedback is not None:
            u[k] -= feedback @ y[k]
        x = flow[:, :n] @ x + flow[:, n:] @ u[max(k - delay, 0)] + kicks[k]
    return y, u


def recording(x, u, period=0.05, **options):
    return nq.Recording.from_arrays(x, u, period=period, **options)


def swing_log(samples=5000, seed=0):
    return nq.simulate(Pendulum(), duration=10, trajectories=samples // 200, seed=seed)


def stepped(step, starts, inputs):
    """States `[runs, rows, n]` under `inputs[runs, rows, m]`."""
    states = [starts]
    for u in inputs.swapaxes(0, 1)[:-1]:
        states.append(step(states[-1], u))
    return np.stack(states, 1)


def swing(x, u):
    speed = x[:, 1] + 0.05 * (15 * np.sin(x[:, 0]) + 3 * u[:, 0])
    return np.stack([x[:, 0] + 0.05 * speed, speed], 1)


def low_swings(least, runs=10, rows=50, noise=0.0):
    """Of a pendulum that starts at rest, at least so far from the top."""
    random = np.random.default_rng(0)
    u = random.uniform(-2, 2, (runs, rows, 1))
    x = stepped(swing, np.c_[np.linspace(least, 2 * np.pi - least, runs), np.zeros(runs)], u)
    return recording(x + noise * random.normal(size=x.shape), u, states=["angle", "speed"], inputs=["torque"])


def swing_cost(q):
    """The mean undiscounted cost of 10 s, as a share of doing nothing. The optimum is near 0.11."""
    mine, idle = (nq.evaluate(q, Pendulum(), episodes=50, idle=idle).totals.mean() for idle in (False, True))
    return float(mine / idle)


def write_csv(path, x, u, period=0.05, header="t,x1,x2,u"):
    np.savetxt(path, np.column_stack([period * np.arange(len(x)), x, u]), delimiter=",", header=header, comments="")
    return path
