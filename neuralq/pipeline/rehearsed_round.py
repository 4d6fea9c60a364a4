"""Learning on the surrogate after a round: a policy to explore with, or after the last, the one to keep."""

import copy
import math
from dataclasses import replace

import torch

from neuralq.pipeline.candidates import MakeQ, Study
from neuralq.pipeline.defaults import is_linear_quadratic
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.mlp import MLP
from neuralq.rehearsal.choice import solver_for
from neuralq.rehearsal.world import World
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Task

_CLEARLY = 0.01  # of J's usual variation
_DRIFT = 3  # the factor by which a scale may change before a network starts afresh


def rehearse_round(
    study: Study, make_q: MakeQ | None, last: QFunction | None, number: int, count: int, reporter: Reporter
) -> QFunction | None:
    """After round `number` of `count`. None where the log teaches better, or a fixed basis has its own way."""
    world, judge, seed, is_final = study.world, study.judge, study.method.seed, number == count
    if world is None or study.prefers_log or (is_linear_quadratic(judge) and not make_q):
        return None
    q = make_q(judge.domain.problem, study.data) if make_q else study.table()
    if q is None and (linear := study.linear_law()):
        if not is_final:  # it collects as well as a network would, in far less time
            return linear.q
        study.check(linear)
        if linear.finding.passed and _to_beat(linear.q, world) <= judge.domain.floor:
            return linear.q
    q, share = q or MLP(copy.deepcopy(judge.domain), seed=seed), 0.4
    if q.is_fixed_basis or q.domain.memory.depth:
        return None
    if last and last.kind == q.kind and not q.is_solved and _scales_hold(last.cpu().domain, q.domain):
        q, floor, share = last, last.domain.floor, 1.2 / count
        q.domain.widen(study.data)
        q.shift_value(floor - q.domain.floor)
    world = replace(world, learner=copy.deepcopy(q.domain))
    solver = solver_for(q, world) if is_final else solver_for(q, world.for_exploring(number), share)
    solver.learn(q.to(study.device), Task(study.data, Objective(), seed * 1000 + number), reporter)
    if not study.candidates:
        return q
    (linear,) = study.candidates
    study.check(network := study.record(q, "surrogate", solver))
    if network.finding.passed != linear.finding.passed:
        return q if network.finding.passed else linear.q
    return q if world.episode_cost(q) < _to_beat(linear.q, world) else linear.q


def _to_beat(linear: QFunction, world: World) -> float:
    """The linear law has run on the plant itself, and a network only on the surrogate, so it must win clearly."""
    return world.episode_cost(linear) - _CLEARLY * float(world.learner.value_scale)


def _scales_hold(old: Domain, new: Domain) -> bool:
    before, now = (torch.cat([each.value_scale[None], each.scaling.matrix.norm(dim=0)]) for each in (old, new))
    return bool((now / before).log().abs().max() < math.log(_DRIFT))
