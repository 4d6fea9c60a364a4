"""Filling a table by dynamic programming on the surrogate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from neuralq.data.motion import state_change
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.table import Table
from neuralq.rehearsal.world import World
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Outcome, Solver, Task
from neuralq.threads import threads_for

_MARGIN = 0.1  # of the data's range
_PANELS, _FINER = 2, 4  # the surrogate is asked at the ends and middles of panels of inputs, and interpolated between
_SPAN = 4  # levels to each side of the parabola that gives F and S
_FAR = 8  # ranges of the input: a minimiser beyond this would only cost precision
_EVALUATIONS = 12  # sweeps under one policy
_IMPROVEMENTS = 60
_SETTLED = 1e-4  # of J's range


def suits_table(world: World) -> bool:
    inputs = world.domain.inputs
    few = len(inputs.choices) <= 2 * _PANELS * _FINER + 1
    return world.model.n == 2 and len(inputs.lower) == 1 and bool((inputs.upper - inputs.lower).isfinite()) and few


@dataclass(frozen=True)
class Sweeps(Solver):
    """Policy iteration from a coarse grid to the table's own. Interpolation only averages, so it must converge."""

    name = "sweeps"
    is_quick = True

    world: World

    def default_loss(self, q: QFunction, beta: float | None) -> str:
        return "bellman"

    def settings(self) -> dict[str, object]:
        return {}

    def solve(self, q: QFunction, task: Task, reporter: Reporter) -> Outcome:
        assert isinstance(q, Table)
        if not suits_table(self.world) or q.circles != self.world.circles:
            raise InputError("This log does not have the two coordinates that the table was made for. Fit its problem.")
        device = q.middle.device
        with threads_for(0):
            change = fill(q.cpu(), self.world)
        reporter("bellman", 1.0, q.to(device), {"loss/bellman": change**2 / 2})
        return Outcome()


@torch.no_grad()
def fill(table: Table, world: World) -> float:
    """Return the RMS Bellman error that is left at the nodes, over the cost's usual variation."""
    model, goal = world.model, world.domain.cost.goal[:2]
    margin = _MARGIN * model.width
    table.lay_over(
        (model.low - margin).where(~model.circles, goal - math.pi),
        (model.high + margin).where(~model.circles, goal + math.pi),
        model.is_angle,
    )
    inputs, places, costs, onward = _transitions(table, world)
    # Single precision keeps more of J once the least cost is taken from every step, which changes no policy.
    base = 0.0 if world.endings else float(costs.min())
    places, costs, onward, value = places.float(), (costs - base).float(), onward.float(), torch.zeros(2, 2)
    kicks = torch.cat([world.scatter, -world.scatter]) * 2**0.5 / table.reach
    blurred = None
    for every in (4, 2, 1):
        nodes = table.grid()[::every, ::every]
        if kicks.abs().max() * len(nodes) > 0.3:  # noise that the interpolation does not stand in for
            blurred = table.place(nodes + (kicks * table.reach)[:, None, None]).float()
        value = interpolate(value[None, None], nodes.shape[:2], mode="bilinear", align_corners=True)[0, 0]
        value, totals = _iterate(value, blurred, *(each[:, ::every, ::every] for each in (places, costs, onward)))
    error = (totals.amin(0) - value).square().mean().sqrt() / (world.duration * world.learner.cost_scale)
    heads = _input_terms(table, world.seen(table.grid()).flatten(0, 1), inputs, totals.flatten(1).T / world.duration)
    table.heads.copy_(torch.cat([totals.amin(0).double().view(-1, 1) + base / (1 - world.fade), heads], 1))
    return float(error)


def _transitions(table: Table, world: World) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Levels of the input; and for each, from every node, the next place, the cost and the discount."""
    inputs, (low, high), y = world.domain.inputs, world.input_range, table.grid()
    asked = inputs.choices if inputs.finite else low.lerp(high, torch.linspace(0, 1, 2 * _PANELS + 1).to(low)[:, None])
    x, coarse = world.whole(y), world.whole(y[::4, ::4])
    steps = [world.step(x, u.expand(*y.shape[:2], -1)) for u in asked]
    moves = torch.stack([state_change(y, each.x[..., :2], table.is_angle) for each in steps])
    charges = torch.stack([world.charge(coarse, u.expand(*coarse.shape[:2], -1)) for u in asked])
    charges = interpolate(charges[None], y.shape[:2], mode="bilinear", align_corners=True)[0]
    costs, onward = torch.stack([each.cost for each in steps]) + charges, torch.stack([each.onward for each in steps])
    if not inputs.finite:
        asked, moves, costs, onward = (torch.tensordot(_between(), each, 1) for each in (asked, moves, costs, onward))
    return asked, table.place(y + moves), costs, onward.clamp(0, world.fade)


def _between() -> Tensor:
    """From values at the levels asked to those at finer ones, along a parabola in each panel."""
    t, weights = torch.linspace(-1, 1, 2 * _FINER + 1), torch.zeros(2 * _PANELS * _FINER + 1, 2 * _PANELS + 1).double()
    for panel in range(_PANELS):
        rows = slice(2 * _FINER * panel, 2 * _FINER * (panel + 1) + 1)
        weights[rows, 2 * panel : 2 * panel + 3] = torch.stack([t * (t - 1) / 2, 1 - t * t, t * (t + 1) / 2], 1)
    return weights


def _iterate(
    value: Tensor, blurred: Tensor | None, places: Tensor, costs: Tensor, onward: Tensor
) -> tuple[Tensor, Tensor]:
    """J, and what each input would cost in all."""

    def backed_up(places: Tensor, costs: Tensor, onward: Tensor) -> Tensor:
        expected = value if blurred is None else _look_up(value, blurred).mean(0)
        return torch.addcmul(costs, onward, _look_up(expected, places))

    places, costs, onward = places.contiguous(), costs.contiguous(), onward.contiguous()
    for _ in range(_IMPROVEMENTS):
        before, best = value, backed_up(places, costs, onward).min(0, keepdim=True).indices
        chosen = places.take_along_dim(best[..., None], 0)[0], costs.gather(0, best)[0], onward.gather(0, best)[0]
        for _ in range(_EVALUATIONS):
            value = backed_up(*chosen)
        if (value - before).std() <= _SETTLED * (value.max() - value.min()):
            break
    return value, backed_up(places, costs, onward)


def _look_up(value: Tensor, places: Tensor) -> Tensor:
    found = grid_sample(value[None, None], places.view(1, 1, -1, 2), padding_mode="border", align_corners=True)
    return found.view(places.shape[:-1])


def _input_terms(table: Table, x: Tensor, inputs: Tensor, totals: Tensor) -> Tensor:
    """A table's heads after J at each node, from H at each level of the input."""
    domain, v = table.domain, table.domain.inputs.encode(inputs)
    if domain.inputs.finite:
        columns = torch.cat([torch.ones_like(v[:, :1]), v, *[v.square() / 2] * domain.learns_curvature], 1)
        return ((totals.double() - domain.cost(x[:, None], inputs)) @ torch.linalg.pinv(columns).T)[:, 1:]
    middle = totals.argmin(1, keepdim=True).clamp(_SPAN, len(v) - 1 - _SPAN)
    below, at, above = (totals.gather(1, middle + shift).double() for shift in (-_SPAN, 0, _SPAN))
    curvature, span = domain.cost.input_terms(x, domain.inputs)[1], v[_SPAN] - v[0]
    least = curvature[..., 0].clamp(min=1e-6 * domain.cost_scale)
    bend, tilt, there = (
        ((above + below - 2 * at) / span**2).maximum(least),
        (above - below) / (2 * span),
        v[middle[:, 0]],
    )
    # Where the limits are far wider than the log, the policy must not go on to inputs that were never rehearsed.
    for edge, is_limit in [(v[0], inputs[0] <= domain.inputs.lower), (v[-1], inputs[-1] >= domain.inputs.upper)]:
        bend = bend if is_limit else bend.maximum(tilt / (there - edge))
    return torch.cat([there - (tilt / bend).clamp(*(sign * _FAR * (v[-1] - v[0]) for sign in (-1, 1))), bend], 1)
