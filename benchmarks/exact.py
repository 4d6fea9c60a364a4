"""Problems with exact answers, from the paper and the literature."""

import numpy as np
import scipy.linalg
import torch
from seeds import FIRST as SEED

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Cubic, Linear

PROBE = [1, np.pi, np.e]
LOSSES = ["galerkin", "bellman", "bell-lp", "bell-galerkin"]
IV_A, IV_B = nq.Problem("x**2/2 + u**2/2", discount=0.1), nq.Problem(Q=np.eye(2) / 2, R=0.5, discount=0.1)


class VamvoudakisLewis(nq.Plant):
    states, inputs, cost = ("x1", "x2"), ("u",), "x1**2 + x2**2 + u**2"

    def __call__(self, x, u):
        a, b = x.unbind(-1)
        g = (2 * a).cos() + 2
        return torch.stack([b - a, -a / 2 - b * (1 - g * g) / 2 + g * u[..., 0]], -1)

    def policy(self, x):
        return -((2 * x[:, :1]).cos() + 2) * x[:, 1:]


class VrabieLewis(nq.Plant):
    states, inputs, cost = ("x1", "x2"), ("u",), "x1**2 + x2**2 + 2*x2**4 + u**2"

    def __call__(self, x, u):
        a, b = x.unbind(-1)
        drift = -(a + b) / 2 + b * (1 + 2 * b * b) * a.sin() ** 2 / 2
        return torch.stack([b - a + 2 * b**3, drift + a.sin() * u[..., 0]], -1)

    def policy(self, x):
        return -x[:, :1].sin() * (x[:, 1:] + 2 * x[:, 1:] ** 3)


def relative(found, exact):
    return np.linalg.norm(np.asarray(found) - np.asarray(exact)) / np.linalg.norm(exact)


def held_log(A, B, period, rows, seed, feedback=0.0, process=0.0, sensor=0.0, plants=1):
    random, (n, m) = np.random.default_rng(seed), B.shape
    flow = scipy.linalg.expm(period * np.block([[A, B], [np.zeros((m, n + m))]]))[:n]
    x, u = np.zeros((plants, rows + 1, n)), 2 * random.normal(size=(plants, rows, m))
    for k in range(rows):
        u[:, k] -= x[:, k] @ np.broadcast_to(feedback, (m, n)).T
        x[:, k + 1] = np.c_[x[:, k], u[:, k]] @ flow.T + process * period**0.5 * random.normal(size=(plants, n))
    x = x[:, :-1] + sensor * x.std((0, 1)) * random.normal(size=(plants, rows, n))
    return nq.Recording.from_arrays(x, u, period=period)


def example_a():
    for amplitude, theta in [(0.2, (-0.058, 1.033)), (1, (-0.389, 1.308))]:
        data, errors = (
            nq.simulate(Cubic(), nq.Sinusoids(PROBE, amplitude), duration=1000, start=[0], tolerance=1e-6),
            [],
        )
        for solver in ("newton", "online"):
            q = nq.LinearQ(IV_A, data, nq.Formulas(["x**2"], ["x/(1 + 2*x**2)"]), tied=True)
            errors.append(np.abs(nq.fit(q, data, solver=solver, beta=0.1).q.theta.detach().numpy() - theta).max())
        yield f"IV-A, two terms, amplitude {amplitude}", "largest error in θ: Newton; on-line SDQ(β)", errors


def networks():
    costate, probe = reference.cubic_costate(0.1), nq.Sinusoids([*PROBE, 7], 0.5)
    cases = [
        (
            "IV-A",
            IV_A,
            nq.simulate(Cubic(), nq.Sinusoids(PROBE), duration=100, period=0.02),
            lambda x: -costate(x.numpy()),
        )
    ]
    for name, plant in [("Vamvoudakis-Lewis", VamvoudakisLewis()), ("Vrabie-Lewis", VrabieLewis())]:
        # Both are unstable, so they are logged under a feedback that is stronger than the best one.
        feedback = lambda x, plant=plant: 1.5 * plant.policy(x)  # noqa: E731
        data = nq.simulate(plant, probe, duration=2, trajectories=100, period=0.02, feedback=feedback, seed=SEED)
        cases.append((name, nq.Problem(plant.cost, discount=0), data, plant.policy))
    for name, problem, data, policy in cases:
        x = data.excerpt().states
        qs = (nq.fit(nq.MLP(problem, data, seed=seed), data, seed=seed).q for seed in (SEED, SEED + 1))
        yield (
            f"{name}, MLP",
            "relative RMS policy error, two seeds",
            [relative(q.policy(x).detach(), policy(x)) for q in qs],
        )


def example_b():
    plant = Linear()
    data, gain = (
        nq.simulate(plant, nq.Sinusoids(PROBE), duration=100, period=0.01, start=[0, 0]),
        reference.riccati(plant.A, plant.B, IV_B.Q, IV_B.R, 0.1)[0],
    )
    for solver in ("newton", "minibatch", "online"):
        gains = (nq.fit(nq.LinearQ(IV_B, data), data, loss=loss, solver=solver, seed=SEED).gain for loss in LOSSES)
        yield (
            f"IV-B, quadratic, {solver}",
            f"gain error: {'; '.join(LOSSES)}",
            [relative(each, gain) for each in gains],
        )
    x = data.excerpt().states
    qs = (nq.fit(nq.MLP(IV_B, data, seed=SEED), data, loss=loss, seed=SEED).q for loss in LOSSES[:3])
    yield (
        "IV-B, MLP, minibatch",
        f"policy error: {'; '.join(LOSSES[:3])}",
        [relative(q.policy(x).detach(), -x.numpy() @ gain.T) for q in qs],
    )


def diesel():
    """Example 2.2 of Jiang and Jiang, Robust Adaptive Dynamic Programming."""
    A = [
        [-0.4125, -0.0248, 0.0741, 0.0089, 0, 0],
        [101.5873, -7.2651, 2.7608, 2.8068, 0, 0],
        [0.0704, 0.0085, -0.0741, -0.0089, 0, 0.02],
        [0.0878, 0.2672, 0, -0.3674, 0.0044, 0.3962],
        [-1.8414, 0.099, 0, 0, -0.0343, -0.033],
        [0, 0, 0, -359, 187.5364, -87.0316],
    ]
    B = [[-0.0042, 0.0064], [-1.036, 1.5849], [0.0042, 0], [0.1261, 0], [0, -0.0168], [0, 0]]
    problem, random = (
        nq.Problem(Q=np.diag([100, 0, 0, 0, 0, 100]), R=np.eye(2), discount=0),
        np.random.default_rng(SEED),
    )
    probe = nq.Sinusoids(np.exp(random.uniform(np.log(0.2), np.log(60), (2, 12))))
    data = nq.simulate(Linear(A, B), probe, duration=20, period=0.001, start=np.zeros(6), tolerance=1e-11)
    yield (
        "Diesel engine, 20 s at 1 kHz",
        "gain error",
        [relative(nq.fit(problem, data).gain, reference.riccati(A, B, problem.Q, problem.R)[0])],
    )


def random_plants():
    excess = []
    for seed in range(SEED, SEED + 100):
        random = np.random.default_rng(seed)
        n, m, unstable = random.integers(2, 9), random.integers(1, 4), seed % 2
        A, B = random.normal(size=(n, n)) / n**0.5, random.normal(size=(n, m))
        A -= (np.linalg.eigvals(A).real.max() + random.uniform(0.1, 1) * (-1 if unstable else 1)) * np.eye(n)
        logged = unstable * reference.sampled_riccati(A, B, 3 * np.eye(n), np.eye(m), 0, 0.02)[0]
        setting = (A, B, np.eye(n), np.eye(m), 0.1)
        try:
            gain = nq.fit(
                nq.Problem(Q=np.eye(n), R=np.eye(m), discount=0.1), held_log(A, B, 0.02, 3000, seed, logged)
            ).gain
        except nq.Rejected:
            gain = None
        best = reference.linear_cost(*setting, reference.sampled_riccati(*setting, 0.02)[0], 0.02)
        excess.append(np.inf if gain is None else reference.linear_cost(*setting, gain, 0.02) / best - 1)
    yield (
        "100 random plants, 2 to 8 states, half unstable",
        "excess cost: median; worst",
        [np.median(excess), max(excess)],
    )


def noise():
    A, B = Linear().A.numpy(), Linear().B.numpy()
    gain = reference.sampled_riccati(A, B, IV_B.Q, IV_B.R, 0.1, 0.05)[0]

    def error(plants, loss="galerkin", seeds=8, **noise):
        logs = (held_log(A, B, 0.05, 2500, seed, plants=plants, **noise) for seed in range(SEED, SEED + seeds))
        return (
            np.mean(
                [relative(nq.fit_many([nq.LinearQ(IV_B, each)], each, loss=loss)[0].gain, gain) ** 2 for each in logs]
            )
            ** 0.5
        )

    for loss, seeds in [("galerkin", 8), ("bellman", 2)]:
        errors = [error(plants, loss, seeds, process=0.5) for plants in (4, 16, 64, 256)]
        yield (
            f"IV-B with process noise 0.5, {loss}",
            "RMS gain error at 10,000; 40,000; 160,000; 640,000 rows",
            errors,
        )
    logs = (held_log(A, B, 0.05, 2500, seed, plants=80, sensor=0.2) for seed in range(SEED, SEED + 8))
    errors = [[relative(nq.fit(IV_B, each, rehearse=way).gain, gain) for way in (None, False)] for each in logs]
    yield (
        "IV-B with 20 % sensor noise, 200,000 rows",
        "RMS gain error: default; from the log alone",
        np.square(errors).mean(0) ** 0.5,
    )


def run():
    yield "| Case | Figure | Measured |\n|---|---|---|"
    for part in (example_a, networks, example_b, diesel, random_plants, noise):
        yield from (
            f"| {case} | {figure} | {'; '.join(f'{each:.1e}' for each in values)} |" for case, figure, values in part()
        )
