"""What a controller of moves does on a plant after a step in a set point, and after one in the load."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.control.trials import measured_among
from neuralq.plants.plant import Plant
from neuralq.plants.rollout import roll_out
from neuralq.plants.simulation import System
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.move_domain import MoveDomain

_STEP = 0.2  # of the log's range
_LOAD = 0.3  # of the input's logged spread


@dataclass(frozen=True)
class Step:
    """Tensors are `[rows, ·]`, and the step comes at time zero."""

    title: str
    time: Tensor
    measurements: Tensor
    setpoints: Tensor
    inputs: Tensor


@torch.no_grad()
def step_responses(q: QFunction, plant: Plant, seed: int = 0) -> list[Step]:
    """One for each tracked signal, input and disturbance, once the loop has settled in the middle of the log."""
    domain, controller, generator = q.domain, q.controller(), torch.Generator().manual_seed(int(seed))
    assert isinstance(domain, MoveDomain)
    memory, measured = domain.memory, measured_among(plant.named(), domain)
    base, spread, ranges, usual = (
        each.cpu().double()
        for each in (domain.cost.base, domain.cost.spread, domain.high - domain.low, domain.usual_disturbance)
    )
    p, rows = len(memory.tracked), min(max(3 * memory.stretch // 2, 100), 3000)
    upsets = torch.cat([spread[memory.n :], domain.disturbance_spread.cpu()])
    steps = torch.diag(torch.cat([_STEP * ranges[memory.tracked], _LOAD * upsets]))
    x = plant.measure(plant.initial(len(steps), generator)).clone()
    x[:, measured] = base[: memory.n]
    system, clock, wanted = (
        System(plant, None, None, x := plant.whole_state(x), generator, 1e-6),
        iter(range(2 * rows)),
        [],
    )

    def law(x: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        """What it keeps is what was commanded."""
        raised, load, upset = (steps * (next(clock) >= rows)).tensor_split([p, p + memory.m], 1)
        wanted.append(base[memory.tracked] + raised)
        given = {"setpoint": wanted[-1]} if p else {}
        given |= {"disturbance": usual + upset} if len(usual) else {}
        y = plant.measure(x)[:, measured].nan_to_num(0).clamp(-1e12, 1e12)
        commands.append(u := torch.from_numpy(controller(y, **given)).double())
        return torch.cat([u + load, usual + upset], 1), u

    commands: list[Tensor] = []
    path, _, _ = roll_out(law, lambda x, u: system.step(x, u, domain.period), x, x, 2 * rows)
    shown, signals = slice(rows - rows // 10, 2 * rows), domain.signals
    tables = [each[shown] for each in (plant.measure(path)[..., measured], torch.stack(wanted), torch.stack(commands))]
    titles = [f"Step in the set point of {name}" for name in domain.problem.track]
    titles += [f"Load step at {name}" for name in signals.inputs] + [f"Step in {name}" for name in signals.disturbances]
    time = domain.period * (torch.arange(2 * rows)[shown] - rows)
    return [Step(title, time, *(each[:, i] for each in tables)) for i, title in enumerate(titles)]
