"""Each loss and filter on its own, with no rehearsal. Nothing is timed, so both cores work."""

import itertools
import math
import statistics
from functools import partial

import numpy as np
import tasks
import torch
from planar import PLANTS
from seeds import each, fresh
from trunks import TRUNKS, Fourier

import neuralq as nq

SEEDS = fresh(5)
LOSSES = ["galerkin", "bellman", "bell-lp"]
HEADER = f"| {' | '.join(PLANTS)} |\n|---{'|---' * len(PLANTS)}|"


def fit(q, data, seed, **settings):
    try:
        return nq.fit(q, data, rehearse=False, seed=seed, **settings)
    except nq.Rejected as rejection:
        return rejection.result


def cell(outcomes, digits=3, worst=max):
    """The median and the worst of (figure, whether rejected)."""
    figures, rejected = zip(*outcomes, strict=True)
    text = f"{statistics.median(figures):.{digits}f}; {worst(figures):.{digits}f}"
    return text + (f" ({sum(rejected)} rejected)" if any(rejected) else "")


def row(title, function):
    _ = [plant.optimum for plant in PLANTS.values()]  # found once, before the workers fork
    return f"| {title} | {' | '.join(map(cell, each(function, PLANTS, seeds=SEEDS)))} |"


def plain_loop(name, seed):
    plant = PLANTS[name]
    q = nq.MLP(plant.problem, data := plant.log(seed), seed=seed)
    loss, optimizer = nq.BellLPLoss(q), torch.optim.Adam(q.parameters())
    for windows in itertools.islice(nq.minibatches(q, data, seed=seed), 3000):
        optimizer.zero_grad()
        loss(windows).backward()
        optimizer.step()
    return plant.excess(q), False


def network(trunk, episodes, settings, name, seed):
    plant, _ = PLANTS[name], torch.manual_seed(seed)
    q = nq.MLP(plant.problem, data := plant.log(seed, episodes), trunk and TRUNKS[trunk](), seed=seed)
    result = fit(q, data, seed, **settings)
    return plant.excess(result.q), bool(result.reasons)


def run():
    yield "| Training " + HEADER
    yield row("`BellLPLoss`, cold, 3,000 steps of `Adam` with its defaults", plain_loop)
    yield row("SDQ(β) on line, 82,000 rows", partial(network, None, 2000, {"solver": "online"}))
    yield row("The same with the residual trunk", partial(network, "Residual", 2000, {"solver": "online"}))


def trunks():
    yield "| Trunk and loss " + HEADER
    for trunk, loss in itertools.product(TRUNKS, LOSSES):
        yield row(f"{trunk}, `{loss}`", partial(network, trunk, 200, {"loss": loss}))


def pretrained(plant, seed):
    """The layers of a network that learned from another log."""
    data = plant.log(seed + 1000)
    return fit(nq.MLP(plant.problem, data, seed=seed), data, seed, solver=nq.Minibatch(steps=1500)).q.trunk


BASES = {
    "60 random Fourier features": lambda plant, seed: Fourier(),
    "Quartic": lambda plant, seed: nq.Polynomial(4),
    "Frozen pretrained trunk": lambda plant, seed: pretrained(plant, seed).requires_grad_(False),
}


def against_galerkin(basis, name, seed):
    plant, _ = PLANTS[name], torch.manual_seed(seed)
    data, features = plant.log(seed), BASES[basis](plant, seed)
    galerkin, program = (fit(nq.LinearQ(plant.problem, data, features), data, seed, loss=loss) for loss in LOSSES[::2])
    return plant.cost(program.q.controller()) / plant.cost(galerkin.q.controller()), bool(program.reasons)


def bases():
    yield "| Basis " + HEADER
    for basis in BASES:
        found = each(partial(against_galerkin, basis), PLANTS, seeds=SEEDS)
        yield f"| {basis} | {' | '.join(map(cell, found))} |"


def true_cost(q, x):
    """The discounted cost of 20 s from these states of Pendulum-v1."""
    controller, fade, total = q.controller(), math.exp(-q.problem.discount * 0.05), 0
    for k in range(400):
        u = controller(x)[:, 0]
        speed = np.clip(x[:, 1] + 0.05 * (15 * np.sin(x[:, 0]) + 3 * u), -8, 8)
        after = np.stack([x[:, 0] + 0.05 * speed, speed], 1)
        now, then = (tasks.wrap(y[:, 0]) ** 2 + 0.1 * y[:, 1] ** 2 + 0.001 * u**2 for y in (x, after))
        x, total = after, total + fade**k * 0.025 * (now + fade * then)
    return total


def pendulum(make_q, loss, seed):
    """The return; and J over the true cost, and its error state by state, from the environment's starts."""
    observations, torques, _ = tasks.torque_log(20_000, seed)
    names = {"states": ["angle", "speed"], "inputs": ["torque"]}
    data = nq.Recording.from_arrays(tasks.angle_and_speed(observations), torques, period=0.05, **names)
    result = fit(tasks.SWING_UP, data, seed, make_q=make_q, loss=loss)
    controller, x = result.q.controller(), np.random.default_rng(0).uniform(-1, 1, (500, 2)) * [np.pi, 1]
    value, cost = result.q.value(x).detach().numpy(), true_cost(result.q, x)
    score = tasks.score("Pendulum-v1", lambda y: controller(tasks.angle_and_speed(y)))
    return (score, bool(result.reasons)), (value.mean() / cost.mean(), 0), (abs(value - cost).mean() / cost.mean(), 0)


def offline(seed):
    observations, torques, rewards = tasks.torque_log(5000, seed)
    data = nq.Recording.from_arrays(observations, torques, period=0.05, rewards=rewards)
    result = fit(nq.Problem(discount=0.3, limits={"u": (-2, 2)}), data, seed)
    return tasks.score("Pendulum-v1", result.q.controller()), bool(result.reasons)


def discrete(seed):
    gym = nq.Gym("CartPole-v1")
    try:
        result = nq.fit_in_rounds(gym, 5000, rehearse=False, seed=seed)
    except nq.Rejected as rejection:
        result = rejection.result
    controller = result.q.controller()
    return tasks.score("CartPole-v1", lambda y: gym.action(controller(y))), bool(result.reasons)


def swing_up():
    yield "| Case | Return | Mean J over mean true cost | Error of J, state by state |\n|---|---|---|---|"
    kinds = {"MLP, cold `bell-lp`": (nq.MLP, "bell-lp"), "MLP": (nq.MLP, None), "default": (None, None)}
    for title, kind in kinds.items():
        returns, levels, errors = zip(*each(partial(pendulum, *kind), seeds=SEEDS)[0], strict=True)
        farthest = partial(max, key=lambda level: abs(level - 1))
        cells = [cell(returns, 1, min), cell(levels, 2, farthest), cell(errors, 2)]
        yield f"| Pendulum-v1, 20,000 rows, {title} | {' | '.join(cells)} |"
    yield f"| Pendulum-v1, 5,000 rows with rewards and no formula | {cell(each(offline, seeds=SEEDS)[0], 1, min)} | | |"
    yield f"| CartPole-v1 in rounds, 5,000 samples | {cell(each(discrete, seeds=SEEDS)[0], 0, min)} | | |"
