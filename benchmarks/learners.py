"""Many networks at once, from making them to their verdicts. It needs no peer, so it also runs as a script."""

import time

import numpy as np
import torch
from seeds import FIRST, fresh

import neuralq as nq
from neuralq.plants.builtin import Pendulum

COST = "wrap(angle)**2 + 0.1*speed**2 + 0.001*torque**2"
PROBLEM = nq.Problem(COST, discount=0.3, angles=["angle"], limits={"torque": (-2, 2)})
SCORED = 16
moments = []


class Timed(nq.Minibatch):
    def solve_together(self, *arguments):
        moments.append(time.perf_counter())
        super().solve_together(*arguments)
        moments.append(time.perf_counter())


def row(data, device, count):
    began = time.perf_counter()
    qs = [nq.MLP(PROBLEM, data, seed=seed).to(device) for seed in fresh(count)]
    results = nq.fit_many(qs, data, solver=Timed(), seed=FIRST)
    making, training, checking = np.diff([began, *moments[-2:], ended := time.perf_counter()])
    accepted = [each.q for each in results if not each.reasons]
    costs = [float(nq.evaluate(q, Pendulum()).costs.mean()) for q in accepted[:SCORED]] or [np.nan]
    seconds = f"{making:.1f} | {training:.1f} | {checking:.1f} | {(ended - began) / count:.2f}"
    return f"| {device} | {count:,} | {seconds} | {len(accepted):,} | {np.median(costs):.2f}; {max(costs):.2f} |"


def run():
    torch.set_num_threads(1)
    gpu, log = torch.cuda.is_available(), nq.simulate(Pendulum(), duration=10, trajectories=25, seed=FIRST)
    warming = [nq.MLP(PROBLEM, log).to("cuda" if gpu else "cpu") for _ in range(2)]
    nq.fit_many(warming, log, solver=nq.Minibatch(steps=10))
    yield "| Device | Learners | Making | Training | Checks | Seconds each | Accepted | True cost: median; worst |"
    yield "|---|---|---|---|---|---|---|---|"
    for device, count in [("cpu", 1), ("cpu", 16), *[("cuda", each) for each in (1, 64, 1024) if gpu]]:
        yield row(log, device, count)


if __name__ == "__main__":
    for line in run():
        print(line, flush=True)
