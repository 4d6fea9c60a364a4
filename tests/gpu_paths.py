"""The main paths on a device, each beside the CPU's answer.

As a script, it runs them on the stand-in for CUDA in the folder PRETEND_GPU, which patches torch for good.
"""

import gc
import os
import sys
from functools import partial

import torch
from problems import IV_B, SWING_UP, UNIT_COST, held_log, recording, relative, swing_log

import neuralq as nq
from neuralq.checks.judges import examine
from neuralq.plants.builtin import Pendulum
from neuralq.rehearsal.lookahead import Lookahead
from neuralq.solvers.cuda_graph import Replay
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Task

STATES = torch.linspace(-1, 1, 40, dtype=torch.float64).reshape(20, 2)


def alike(learn, device, tolerance):
    """`learn` gives a Q-function on a device."""
    here, there = learn("cpu"), learn(device)
    assert there.domain.low.is_cuda
    x = STATES[:, :1].expand(-1, len(here.names)) if len(here.names) != 2 else STATES
    assert relative(there.policy(x.to(device)).detach().cpu(), here.policy(x).detach()) < tolerance


def fitted(*arguments, **options):
    try:
        return nq.fit(*arguments, **options).q
    except nq.Rejected as rejection:  # so few steps may not be enough
        return rejection.result.q


def linear(device):
    x, u = held_log(rows=1500, sensor=1e-4, excitation=3)
    for rehearse in (None, False):
        alike(lambda on, it=rehearse: nq.fit(UNIT_COST, recording(x, u), rehearse=it, device=on).q, device, 1e-6)
    data = recording(x[:, 0], u, outputs=["y"])
    for problem in (nq.Problem("y**2 + 0.1*u**2", discount=0.1), nq.Problem(track=["y"])):
        alike(lambda on, it=problem: nq.fit(it, data, device=on).q, device, 1e-3)


def swing_up(device):
    for rehearse in (None, False):
        make_q = None if rehearse is None else lambda *both: nq.LinearQ(*both, nq.RBF(60))
        alike(lambda on: fitted(SWING_UP, swing_log(2000), make_q=make_q, rehearse=rehearse, device=on), device, 1e-3)  # noqa: B023


def networks(device):
    data, weights = recording(*held_log(rows=500)), torch.ones(2, dtype=torch.float64)
    own_cost = nq.Problem(lambda x, u: x.square() @ weights.to(x) + (1 + x[:, 0] ** 2) * u[:, 0] ** 2, discount=0.5)

    def learn(problem, optimizer, loss, on):
        own = partial(torch.optim.Adam, capturable=on != "cpu", fused=True)
        solver = nq.Minibatch(steps=24, optimizer=optimizer or own)
        return fitted(nq.MLP(problem, data, layers=[8]), data, loss=loss, solver=solver, device=on)

    for case in [(UNIT_COST, "Adam", "bell-lp"), (UNIT_COST, None, "galerkin"), (own_cost, "Adam", "bellman")]:
        gc.disable()
        alike(partial(learn, *case), device, 1e-2)
        assert not any(type(each) is Replay for each in gc.get_objects())  # none waits for the collector
        gc.enable()


def sweep(device):
    data, costs = swing_log(600), []

    def learn(on):
        qs = [nq.MLP(nq.LinearQ(SWING_UP, data).domain.to(on), layers=[8], seed=seed) for seed in range(2)]
        result = nq.fit_many(qs, data, solver=nq.Minibatch(steps=12))[1]
        costs.append(result.predicted_cost)
        return result.q

    alike(learn, device, 1e-2)
    assert relative(*costs) < 0.05


def rehearsed_network(device):
    data = swing_log(600)
    world = examine(SWING_UP, data).world

    def learn(on):
        q = nq.MLP(SWING_UP, data, layers=[8]).to(on)
        Lookahead(world, steps=16).learn(q, Task(data, Objective("galerkin"), 0, None), Reporter())
        return q

    alike(learn, device, 0.05)


def rounds(device):
    alike(lambda on: nq.fit_in_rounds(IV_B, nq.Rounds(samples=400, count=2), UNIT_COST, device=on).q, device, 1e-4)


def simulation(device):
    plant = Pendulum()
    plant.noise = 0.1
    here, there = (nq.simulate(plant, duration=0.5, trajectories=3, device=on).excerpt() for on in ("cpu", device))
    assert relative(there.states, here.states) < 1e-9


PATHS = [linear, swing_up, networks, sweep, rehearsed_network, rounds, simulation]

if __name__ == "__main__":
    sys.path.append(os.environ["PRETEND_GPU"])
    import pretend_gpu

    with pretend_gpu.pretend() as pretended:
        globals()[sys.argv[1]](pretended)
    faults = [fault for fault in pretend_gpu.FOUND if not fault[0].startswith("(check)")]
    assert not faults, faults
