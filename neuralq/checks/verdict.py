"""The verdict on a learned Q-function, and the figures that come with it."""

import math

import torch
from torch import Tensor

from neuralq.checks import closed_loop_check
from neuralq.checks.objections import object_to_data
from neuralq.checks.resampling import Resampling, resample
from neuralq.checks.survey import Survey
from neuralq.data.recording import Recording
from neuralq.data.regression import fold_of, thin
from neuralq.data.windows import Steps
from neuralq.losses.residual import residual
from neuralq.pipeline.result import Result
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.newton import Solution
from neuralq.solvers.sampler import is_held_out, window_length

_DIVERGED = (
    "Learning diverged: it found no policy with a bounded cost. Either the recording is too short, noisy or poorly "
    "excited to show one, or the input cannot stabilise the plant. Record for longer around the goal, with an "
    "input that changes often and takes many levels."
)


@torch.no_grad()
def judge(q: QFunction, data: Recording, survey: Survey, solution: Solution | None = None) -> Result:
    """The checks that need the cost's formula, or a single agent, are left out where there is none."""
    domain, steps = q.domain, q.domain.excerpt(data)
    result = describe(q, data)
    examined = q.problem.knows_cost and not domain.agents
    if examined:
        result.reasons += object_to_data(survey)
    if not q.is_finite() or (solution is not None and not solution.points.converged.any()):
        result.reasons = result.reasons or [_DIVERGED]
        return result
    resampling = resample(q, data, solution, survey.instruments)
    result.bellman_error = (
        _cross_validated_error(q, steps, len(data), resampling) if solution else held_out_error(q, data)
    )
    uncertain = _too_uncertain(result, steps, resampling)
    if solution is not None:
        uncertain |= ~solution.points.converged.to(uncertain.device)
    if uncertain.all():
        result.reasons = result.reasons or [
            "The input is too poor, or the recording too short or noisy, to identify the policy: over resampled "
            f"data it varies by {result.policy_spread:.0%} of the input's spread, which could undo what it gains. "
            "Record for longer, with an input that changes more often, by more, and independently of the state."
        ]
    elif uncertain.any():
        _silence(result, uncertain)
    gain = q.gain() if isinstance(q, LinearQ) else None
    if gain and (margin := resampling.gain_margin()) is not None:
        result.gain_interval = torch.stack([gain[0] - margin, gain[0] + margin]).cpu().numpy()
    if examined and not result.reasons:
        if not q.problem.discount:
            closed_loop_check.require_restful_goal(survey)
        _check_closed_loop(result, steps, survey, gain[0] if gain and survey.is_linear else None)
    return result


@torch.no_grad()
def assess(q: QFunction, data: Recording) -> Result:
    """The figures for a Q-function on a recording that it was not learned from, and any objection to it there."""
    steps, survey = q.domain.excerpt(data), Survey(q.domain, data)
    result = describe(q, data)
    result.bellman_error = bellman_error(q, steps, steps.firsts)
    covered = float(q.domain.covers(steps.rows.states[..., thin(len(steps.rows), 8192), :]).double().mean())
    result.notes.append(f"{covered:.1%} of this recording lies in the region that the training data covered.")
    if q.problem.knows_cost and not q.domain.agents and not survey.inputs_tied_to_state():
        resampling = resample(q, data, None, survey.instruments)
        uncertain, gain = (
            _too_uncertain(result, steps, resampling),
            q.gain() if isinstance(q, LinearQ) else None,
        )
        if gain and (margin := resampling.gain_margin()) is not None and (own := resampling.witness.gain()):
            result.gain_interval = torch.stack([own[0] - margin, own[0] + margin]).cpu().numpy()
        if not uncertain:
            _check_closed_loop(result, steps, survey, gain[0] if gain and survey.is_linear else None)
            return result
    result.notes.append("This recording is too poorly excited to check the closed loop.")
    return result


@torch.no_grad()
def describe(q: QFunction, data: Recording) -> Result:
    """A result with the figures that need no resampling."""
    is_angle, steps = q.domain.cost.is_angle.cpu(), q.domain.excerpt(data)
    turned = q.domain.cost.near_goal(steps.rows.states[..., : len(is_angle)]).flatten(0, -2).cpu()
    lows, highs = turned.amin(0).where(is_angle, data.low), turned.amax(0).where(is_angle, data.high)
    region = zip(data.signals.states, lows.tolist(), highs.tolist(), strict=True)
    result = Result(q, len(data), notes=list(data.notes), region={name: [low, high] for name, low, high in region})
    if isinstance(q, LinearQ) and (gain := q.gain()):
        result.gain, result.offset = (each.cpu().numpy() for each in gain)
    _, logged, predicted = _costs_to_go(q, steps, 1024)
    result.predicted_cost, result.logged_cost = float(predicted.mean()), float(logged.mean())
    return result


@torch.no_grad()
def held_out_error(q: QFunction, data: Recording) -> float:
    """The Bellman error on the rows that minibatches leave out."""
    steps = q.domain.excerpt(data)
    held = steps.firsts[is_held_out(steps.rows.number[steps.firsts], len(data))]
    return bellman_error(q, steps, held if len(held) else steps.firsts)


def bellman_error(q: QFunction, steps: Steps, firsts: Tensor, rows: int = 8192) -> float:
    length = window_length(q)
    windows = steps.windows(firsts[thin(len(firsts), max(4, rows // (length * math.prod(q.domain.agents))))], length)
    return float(residual(q, windows).square().mean().sqrt() / q.domain.cost_scale)


def _cross_validated_error(q: QFunction, steps: Steps, total: int, resampling: Resampling) -> float:
    """Each fold under the weights that the other folds give."""
    assert isinstance(q, LinearQ)
    theta, folds, squares = (
        q.theta.clone(),
        fold_of(steps.rows.number[steps.firsts], total) % len(resampling.left_out),
        [],
    )
    for fold in folds.unique().tolist():
        q.theta.copy_(theta + resampling.left_out[fold] / q.units[1])
        squares.append(bellman_error(q, steps, steps.firsts[folds == fold], 400) ** 2)
    q.theta.copy_(theta)
    return math.sqrt(sum(squares) / len(squares))


def _horizon(q: QFunction) -> int:
    """In rows: as far as the discount looks, or as any transient lasts."""
    exposure = q.problem.discount * q.domain.period
    return max(2, math.ceil(min(3 / exposure if exposure else math.inf, 60 * q.domain.pace, 1000)))


def _costs_to_go(q: QFunction, steps: Steps, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Some logged states; the cost that followed each, completed by J; and J there."""
    horizon = _horizon(q)
    count = max(8, min(count, 4_000_000 // (horizon * steps.rows.states[..., 0, :].numel())))
    firsts = steps.firsts[thin(len(steps.firsts), count)]
    windows = steps.windows(firsts, horizon)
    x, end = windows.states[..., 0, :], windows.states[..., -1, :]
    unit = -windows.value_weights[:, 0]
    logged = (windows.costs.sum(-1) + windows.value_weights[:, -1] * q.value(end)) / unit
    return x, logged, q.value(x)


def _too_uncertain(result: Result, steps: Steps, resampling: Resampling) -> Tensor:
    """For each agent: whether the expected cost of the policy's error is large beside what it gains."""
    q, domain = result.q, result.q.domain
    picks = steps.firsts[thin(len(steps.firsts), 64 if len(result.q.domain.agents) else 1024)]
    x, u = (each[..., picks, :].to(domain.low.dtype) for each in (steps.rows.states, steps.rows.inputs))
    spread, regret, swamped = resampling.uncertainty(q, x)
    result.policy_spread = float(spread.median())
    gained = q.terms(x, u).advantage.mean(-1).clamp(min=0)
    excess = (steps.rates[..., picks].mean(-1) - q.problem.discount * domain.floor).clamp(min=0)
    # A wrong H overrates what its own policy gains, but no policy can gain more than the whole cost.
    return swamped | ~(regret <= 0.2 * torch.minimum(gained, excess) + 0.01 * excess)


def _silence(result: Result, agents: Tensor) -> None:
    """Give these agents the input that costs least, which ignores the state."""
    assert isinstance(result.q, LinearQ)
    result.q.theta[agents] = 0
    if gain := result.q.gain():
        result.gain, result.offset = (each.cpu().numpy() for each in gain)
    listed = ", ".join(str(i + 1) for i in agents.flatten().nonzero()[:20, 0].tolist())
    result.notes.append(
        f"The input of {int(agents.sum())} of the agents ({listed}) has too little effect to identify a policy, "
        "so their gain is zero. Excite them more strongly."
    )


def _check_closed_loop(result: Result, steps: Steps, survey: Survey, gain: Tensor | None) -> None:
    q, discount = result.q, result.q.problem.discount
    if gain is not None:
        growth, negligible = closed_loop_check.growth_rate(survey, gain.double()), 1e-4 * q.domain.rate
        if growth > discount / 2 + negligible:
            result.reasons.append(
                f"The closed loop would grow at a rate of {growth:.3g}, which the discount does not outweigh, so "
                "its cost is unbounded. Record more data with a richer input, and charge for every unstable state."
            )
            return
        if closed_loop_check.worst_growth_rate(survey, gain.double()) > discount / 2 + negligible:
            result.reasons.append(
                "The recording is too short or noisy to show that the closed loop is stable: within its errors, "
                "the cost could be unbounded. Record for longer with a larger input, or use a smaller discount."
            )
            return
        if growth > negligible:
            result.notes.append(
                f"The discounted optimum leaves a slow mode unstable: it grows at a rate of {growth:.3g}. "
                f"Use a smaller discount, such as {growth:.2g}, to stabilise it."
            )
    x, logged, _ = _costs_to_go(q, steps, 48)
    tried, escaped = closed_loop_check.rollout_costs(q, survey, x, max(2, 2 * _horizon(q) // 3))
    floor, result.predictor_cost = q.domain.floor, float(tried.mean())
    if not tried.mean() - floor <= 1.05 * (logged.mean() - floor):
        result.reasons.append(
            f"On a one-step predictor of the data, the controller costs {float(tried.mean()):.4g}, against "
            f"{float(logged.mean()):.4g} for the logged behaviour"
            + (f", and {float(escaped.double().mean()):.0%} of its runs leave the data" if escaped.any() else "")
            + ". Record more data, with a richer input, around the goal and on the way to it."
        )
