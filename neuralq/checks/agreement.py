"""Whether the input does to the plant what the Q-function takes it to do."""

from functools import partial

import torch
from torch import Tensor

from neuralq.checks.rollouts import Bench
from neuralq.control.feedback import Feedback
from neuralq.plants.rollout import roll_out

_STARTS = 32
_SHORTEST, _LONGEST = 6, 300  # rows that are given to a pulse to show in the measurements
_CLEARLY = 0.5  # of the error, which a reversed plant would have to save
_PULSE = 0.2  # of the logged input's spread


def effect_on_value(feedback: Feedback, bench: Bench, bandwidth: float) -> tuple[float, float]:
    """The surrogate's dJ/du over the one that H holds, and the policy's RMS change over the siblings.

    `bandwidth` is the loop's, in radians a row.
    """
    ratio, spread, error = _answer_to_pulses(feedback, bench, bandwidth, 1)
    if not feedback.q.domain.memory.depth:
        return ratio, spread
    # A memory's state is reached by inputs too, so a reversal cancels in the ratio. It shows in the residual's size.
    mirrored = _answer_to_pulses(feedback, bench, bandwidth, -1)[2]
    return (-1.0 if mirrored < _CLEARLY * error else max(ratio, 1e-3)), spread


def _answer_to_pulses(feedback: Feedback, bench: Bench, bandwidth: float, sign: int) -> tuple[float, float, float]:
    """The residual is zero whatever the input, so its answer to a pulse is the error in H's slope.

    That error's size comes last. The plant feels the input's changes times `sign`.
    """
    q, model, designer = feedback.q, bench.model, bench.designer
    domain, m = q.domain, len(model.inputs)
    shape, size = (len(model.witness), 2 * m * _STARTS, -1), _PULSE * model.spread[-m:]
    steady, pulses = (
        designer.u.expand(shape),
        (size * torch.cat([torch.eye(m), -torch.eye(m)])).repeat_interleave(_STARTS, 0),
    )
    if domain.memory.depth:
        # A memory takes a while to see what a pulse did. For that long, only the loop near the goal stays comparable.
        steps = min(_LONGEST, model.dead_time() + max(_SHORTEST, round(min(2 * model.pace, 3 / bandwidth))))
        pushes = size * torch.randn(_STARTS, m, generator=torch.Generator().manual_seed(0), dtype=size.dtype)
        prelude, advance = [steady + pushes.repeat(2 * m, 1)] * steps, designer.jury.plant.advance
        x, kept = designer.x, feedback.at_rest(designer.x[: model.n].to(domain.low), designer.u.to(domain.low))
    else:
        picks = bench.heights.argsort()[(0.8 * len(bench.heights) * (torch.arange(_STARTS) + 0.5) / _STARTS).long()]
        steps, prelude, advance = 1, [], partial(model.advance, weights=model.witness)
        x, kept = model.starts[picks].repeat(2 * m, 1), domain.low[:0]
    inputs, seen = iter([*prelude, steady + pulses, *[steady] * steps]), []

    def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        seen.append(feedback.state(x[..., : model.n].to(domain.low), kept))
        u = next(inputs)
        return u, domain.memory.keep(seen[-1], u.to(domain.low), kept, domain.cost.is_angle)

    def felt(x: Tensor, u: Tensor) -> Tensor:
        return advance(x, steady + sign * (u - steady))

    _, u, _ = roll_out(law, felt, x.expand(shape), kept.expand(shape), len(prelude) + steps + 1)
    seen, u = seen[len(prelude) :], u[len(prelude) :].to(domain.low)
    residual = bench.fade**steps * q.value_of(seen[-1]).double() / model.period
    for k in range(steps):
        dependence = q.dependence(seen[k])
        advantage = dependence.at(u[k]) - dependence.least(limited=not q.is_quadratic)[0]
        rate = (domain.cost(seen[k], u[k]) + bench.fade * domain.cost(seen[k + 1], u[k])) / 2
        residual = residual + bench.fade**k * (rate - advantage)

    def odd(values: Tensor) -> Tensor:
        up, down = values.double().chunk(2, -1)
        return (up - down) / 2

    first, errors = q.dependence(seen[0][0]), odd(residual)
    pulsed = first.at(u[0, 0])
    held = odd(pulsed - domain.cost(seen[0][0], u[0, 0]))
    up, down = (pulsed - first.at(steady[0].to(domain.low))).chunk(2)
    moves = _PULSE * (errors[1:] - errors[0]) / (up + down).abs().mean()
    # Some logged starts lie at a cliff in J, where the slope at one point means nothing.
    usual = errors[0].abs().argsort()[: None if domain.memory.depth else len(held) * 7 // 8]
    ratio = 1 + errors[0, usual] @ held[usual] / held[usual].square().sum()
    return float(ratio), float(moves.square().mean().sqrt()), float(errors[0].norm())
