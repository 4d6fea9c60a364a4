"""Trying a policy on the survey's predictor before anyone tries it on the plant."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from neuralq.checks.predictor import Predictor
from neuralq.checks.survey import Survey
from neuralq.data.regression import FOLDS
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction


def worst_growth_rate(survey: Survey, gain: Tensor) -> float:
    """The largest `growth_rate` among predictors that are about two standard errors away, by the jackknife."""
    central = survey.predictor
    errors = (2 * math.sqrt(FOLDS - 1) * (each - central.weights) for each in survey.left_out_weights(FOLDS))
    return max(growth_rate(survey, gain, replace(central, weights=central.weights + error)) for error in errors)


def growth_rate(survey: Survey, gain: Tensor, predictor: Predictor | None = None) -> float:
    """The fastest exponential growth of a linear plant's state under u = -Kx. Negative where it is stable."""
    domain = survey.domain
    x, u = domain.scaling.centre.clone(), domain.inputs.centre
    x[domain.scaling.angles] = domain.scaling.angle_origin
    n, m = len(x), len(u)
    sizes = 1e-3 * torch.cat([survey.x.std(0).clamp(min=1e-9), domain.inputs.scale, domain.inputs.scale])
    points = torch.cat([x, u, u]) + torch.cat([0 * sizes[None], torch.diag(sizes)])
    after = (predictor or survey.predictor)(*points.split([n, m, m], 1))
    A, now, ahead = ((after[1:] - after[0]).T / sizes).split([n, m, m], 1)
    loop = torch.linalg.solve(torch.eye(n).to(A) + ahead @ gain, A - now @ gain)
    return math.log(float(torch.linalg.eigvals(loop).abs().max()) + 1e-300) / domain.period


def rollout_costs(q: QFunction, survey: Survey, x: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The cost from each state, for `steps` periods and on at the last rate, and whether it left the data."""
    domain, n = q.domain, len(q.domain.low)
    centre, reach = survey.x.mean(0), 3 * (survey.x.amax(0) - survey.x.amin(0))
    reach[: n * (1 + domain.history.outputs)].view(-1, n)[:, domain.cost.is_angle] = math.inf
    states, inputs = [x], []
    for _ in range(steps):
        inputs.append(q.dependence(states[-1]).policy())
        states.append(survey.predictor(states[-1], inputs[-1]).nan_to_num(0).clamp(centre - reach, centre + reach))
    path, u = torch.stack(states, 1), torch.stack(inputs, 1)
    fading = torch.exp(-q.problem.discount * domain.period * torch.arange(steps + 1).to(x))
    rates = domain.cost(path[:, :-1], u) * fading[:-1] + domain.cost(path[:, 1:], u) * fading[1:]
    cost = rates.sum(1) * domain.period / 2
    if q.problem.discount:  # J would do for the rest, but it is J that is in question
        late = slice(3 * steps // 4, None)
        cost = cost + fading[-1] * domain.cost(path[:, :-1][:, late], u[:, late]).mean(1) / q.problem.discount
    return cost, (((path[:, -1] - centre).abs() >= 0.99 * reach) & (reach > 0)).any(-1)


def require_restful_goal(survey: Survey) -> None:
    """Total cost is finite only if the plant can stay at a goal that costs nothing."""
    domain, n = survey.domain, len(survey.domain.low)
    x, u = domain.anchor[None], domain.cost.goal[None, n:]
    drift = ((survey.predictor(x, u) - x)[0, :n] / survey.spread).square().mean()
    allowed = (0.02 if survey.is_linear else 0.2) * domain.rate * domain.period
    if drift > allowed**2 + 50 * survey.step_error * len(domain.names) / len(survey.x):
        raise InputError(
            "Total cost (discount = 0) needs a goal that costs nothing to stay at, but the data show the plant "
            "drifting from this one. Give a discount, or charge only for the input's departure from the value "
            "that holds the goal."
        )
