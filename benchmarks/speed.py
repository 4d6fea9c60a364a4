"""Each feature's time beside its peer or its floor."""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.signal
import torch
from seeds import FIRST

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Agents, Linear, Pendulum

PROBE = [1, np.pi, np.e]


def seconds(work, repeat=3, number=1):
    return min(timeit.repeat(work, repeat=repeat, number=number)) / number


def large_linear(n=50, m=10, rows=30_000, period=0.02):
    random = np.random.default_rng(FIRST)
    A, B = random.normal(size=(n, n)) / n**0.5, random.normal(size=(n, m))
    A -= (np.linalg.eigvals(A).real.max() + 0.2) * np.eye(n)
    flow = scipy.linalg.expm(period * np.block([[A, B], [np.zeros((m, n + m))]]))[:n]
    x, u = np.zeros((rows, n)), random.normal(size=(rows, m))
    for k in range(rows - 1):
        x[k + 1] = flow @ np.r_[x[k], u[k]]
    setting, data = (A, B, np.eye(n), np.eye(m), 0.1), nq.Recording.from_arrays(x, u, period=period)
    problem = nq.Problem(Q=np.eye(n), R=np.eye(m), discount=0.1)
    # A recording keeps its surrogate, so each repeat gets its own.
    result, mine = (
        nq.fit(problem, data),
        seconds(lambda: nq.fit(problem, nq.Recording.from_arrays(x, u, period=period))),
    )
    best = reference.linear_cost(*setting, reference.sampled_riccati(*setting, period)[0], period)
    excess = reference.linear_cost(*setting, result.gain, period) / best - 1

    def identify():
        model = np.linalg.lstsq(np.c_[x, u][:-1], x[1:], rcond=None)[0].T * np.exp(-0.05 * period)
        scipy.linalg.solve_discrete_are(model[:, :n], model[:, n:], np.eye(n), np.eye(m))

    peer = seconds(identify)
    yield (
        "Linear plant: 50 states, 10 inputs, 30,000 rows",
        f"{mine:.1f} s, {excess:.0e} above the optimal cost",
        f"least squares and Riccati: {peer:.2f} s",
        f"{mine / peer:.0f}x the time",
    )


def long_logs():
    measure = (
        "import resource, sys, neuralq.cli.app as cli\ntry: cli.app()\nfinally: print(resource.getrusage(0).ru_maxrss)"
    )
    config = '[log]\nfiles = "{}"\nperiod = 0.05\nstates = ["x1", "x2"]\ninputs = ["u"]\n'
    config += '[problem]\ncost = "x1**2 + x2**2 + u**2"\ndiscount = 0.1\n[q]\nkind = "{}"\n'
    system = scipy.signal.cont2discrete((Linear().A.numpy(), Linear().B.numpy(), np.eye(2), np.zeros((2, 1))), 0.05)
    numerators, denominator = scipy.signal.ss2tf(*system[:4])
    with tempfile.TemporaryDirectory() as folder:
        writer = f"""
import numpy as np, pyarrow as pa, pyarrow.csv, scipy.signal
for rows in (10**6, 10**7):
    u = np.random.default_rng(0).normal(0, 3, rows)
    x1, x2 = (scipy.signal.lfilter(each, {denominator.tolist()}, u) for each in {numerators.tolist()})
    pa.csv.write_csv(pa.table(dict(x1=x1, x2=x2, u=u)), f"{{rows}}.csv")
"""
        subprocess.run([sys.executable, "-c", writer], cwd=folder, check=True)
        for kind in ("quadratic", "mlp"):
            figures = []
            for rows in (10**6, 10**7):
                Path(folder, "job.toml").write_text(config.format(f"{rows}.csv", kind))
                # A shell in between, because a child's peak memory starts from its parent's.
                command = [
                    "sh",
                    "-c",
                    '"$@"; exit $?',
                    "sh",
                    sys.executable,
                    "-c",
                    measure,
                    "train",
                    "job.toml",
                ]
                began = time.perf_counter()
                output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
                figures.append((time.perf_counter() - began, int(output.split()[-1]) / 1024))
            (short, small), (long, large) = figures
            yield (
                f"`neuralq train`, CSV of 10 million rows, {kind}",
                f"{long:.0f} s, {large:.0f} MB",
                f"1 million rows: {short:.0f} s, {small:.0f} MB",
                f"{long / short:.1f}x the time, {large / small:.2f}x the memory",
            )


def many_agents(count=10_000):
    random = np.random.default_rng(FIRST)
    plant = Agents(random.uniform(-0.1, -0.03, count), random.choice([-1, 1], count) * random.uniform(0.5, 1.2, count))
    probe = nq.Sinusoids(random.uniform(0.1, 2, (count, 3)))
    data = plant.views(nq.simulate(plant, probe, duration=100, period=0.2, tolerance=1e-6))
    problem, rows = nq.Problem("(x - z)**2 + u**2", discount=0.1), data.excerpt()
    (together,) = nq.fit_many([problem], data)
    learned = together.gain.any((1, 2)).nonzero()[0]

    def alone(i):
        own = nq.Recording.from_arrays(rows.states[i], rows.inputs[i], time=rows.time, states=["x", "z"], hold=False)
        return nq.fit_many([nq.LinearQ(problem, own)], own)[0].gain

    began = time.perf_counter()
    gains = np.stack([alone(i) for i in learned[:20]])
    each, batched = (time.perf_counter() - began) / 20, together.seconds / count
    yield (
        "10,000 agents of example IV-C, 501 rows each",
        f"{1e3 * batched:.2f} ms an agent; {count - len(learned)} unidentified; {together.verdict}",
        f"one at a time: {1e3 * each:.0f} ms; gains differ by {np.abs(gains - together.gain[learned[:20]]).max():.0e}",
        f"{each / batched:.0f}x faster",
    )


def simulation(count=1000):
    starts, times = np.random.default_rng(0).uniform(-1, 1, (count, 2)), 0.05 * np.arange(101)
    plant = type("Hanging", (Pendulum,), {"limits": {}})()
    starts[:, 0] += np.pi

    class Shared(nq.Sinusoids):
        def initial(self, count, generator):
            return super().initial(1, generator).expand(count, -1)

    def field(t, x):
        return x[1], 15 * np.sin(x[0]) + 3 * np.sin(np.e * t)

    def loop(tolerance, some=starts):
        options = {"t_eval": times, "rtol": tolerance, "atol": tolerance / 10}
        return np.stack([scipy.integrate.solve_ivp(field, (0, 5), x, **options).y.T for x in some])

    def batch():
        return nq.simulate(plant, Shared([np.e]), duration=5, start=starts)

    exact = loop(1e-12, starts[:20])
    error = np.abs(next(batch().chunks()).states[: 20 * 101].reshape(exact.shape).numpy() - exact).max()
    # The loosest tolerance at which SciPy is as accurate.
    tolerance = next(
        each for each in 10 ** -np.arange(6, 12, 0.25) if np.abs(loop(each, starts[:20]) - exact).max() <= error
    )
    mine, theirs = seconds(batch), seconds(lambda: loop(tolerance), 1)
    yield (
        "1,000 pendulum trajectories of 5 s",
        f"{mine:.2f} s, error {error:.0e}",
        f"`solve_ivp` in a loop, as accurate: {theirs:.1f} s",
        f"{theirs / mine:.0f}x faster",
    )


def filtering(rows=100_000):
    y = torch.randn(rows, 100, dtype=torch.float64)
    uneven, by_channel = torch.rand(rows, dtype=torch.float64).cumsum(0) / 50, y.T.contiguous().numpy()
    floor = seconds(lambda: scipy.signal.lfilter([0.005, 0.005], [1, -0.99], by_channel), 5)
    for name, clock in [("even", {"period": 0.01}), ("uneven", {"time": uneven})]:
        mine = seconds(lambda clock=clock: nq.ResolventFilter(1.0)(y, **clock), 5)
        yield (
            f"Filter, 100,000 rows x 100 channels, {name} steps",
            f"{1e3 * mine:.0f} ms",
            f"`lfilter`, even steps: {1e3 * floor:.0f} ms",
            f"{mine / floor:.1f}x the time",
        )


def online():
    data = nq.simulate(Linear(), nq.Sinusoids(PROBE), duration=60, period=0.01)
    basis, rows = nq.Formulas(["x1**2", "x2**2", "x1*x2"], ["x1", "x2"]), data.excerpt()
    learner = nq.OnlineLearner(nq.LinearQ(nq.Problem(Q=np.eye(2), R=1, discount=0.1), data, basis, tied=True), beta=0.1)
    stamps = [time.perf_counter()]
    for x, u in zip(rows.states.numpy(), rows.inputs.numpy(), strict=True):
        learner.update(x, u)
        stamps.append(time.perf_counter())
    calls = 1e6 * np.diff(stamps)
    yield (
        "On-line SDQ(β), one sample a call",
        f"{calls.mean():.0f} µs a call; every 32nd, which updates, {np.median(calls[31::32]):.0f} µs",
        "a 2 kHz loop allows 500 µs",
        f"keeps up with {1e3 / calls.mean():.0f} kHz",
    )


def latency():
    import tasks
    from stable_baselines3 import SAC

    peer, observation = SAC("MlpPolicy", "Pendulum-v1"), np.array([1, 0, 0.5], "f")
    theirs = seconds(lambda: peer.predict(observation, deterministic=True), 7, 500)
    data, x = nq.simulate(Pendulum(), duration=10, trajectories=25), np.array([0.1, 0.5])
    kinds = {"quadratic": nq.LinearQ(tasks.SWING_UP, data), "RBF": nq.LinearQ(tasks.SWING_UP, data, nq.RBF())}
    for kind, q in (kinds | {"MLP": nq.MLP(tasks.SWING_UP, data), "table": nq.fit(tasks.SWING_UP, data).q}).items():
        mine = seconds(lambda controller=q.controller(): controller(x), 7, 500)  # noqa: B008
        yield (
            f"`controller(x)`, {kind}",
            f"{1e6 * mine:.0f} µs",
            f"Stable-Baselines3's `predict`: {1e6 * theirs:.0f} µs",
            f"{theirs / mine:.1f}x faster",
        )


def start_up():
    def command(*arguments):
        return seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True))

    floor, error = command("-c", "import torch"), command("-m", "neuralq", "train", "pyproject.toml")
    yield (
        "`neuralq --help`; a config error",
        f"{command('-m', 'neuralq', '--help'):.2f} s; {error:.2f} s",
        f"`import torch`: {floor:.2f} s",
        "torch is not imported",
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in ("paper_b", "pendulum"):
            config, out = Path(__file__).parents[1] / f"configs/{name}.toml", Path(folder, name)
            arguments = [sys.executable, "-m", "neuralq", "train", config, "--out", out]
            whole = seconds(partial(subprocess.run, arguments, capture_output=True, check=True), 1)
            fit = json.loads((out / "summary.json").read_text())["seconds"]
            yield (
                f"`neuralq train configs/{name}.toml`",
                f"{whole:.1f} s, with simulation, trials and figures",
                f"its fit: {fit:.1f} s; `import torch`: {floor:.1f} s",
                f"{whole - fit - floor:.1f} s beyond both",
            )


def run():
    yield "| Work | neuralq | Peer or floor | Ratio |\n|---|---|---|---|"
    for part in (large_linear, long_logs, many_agents, simulation, filtering, online, latency, start_up):
        yield from (f"| {' | '.join(row)} |" for row in part())
