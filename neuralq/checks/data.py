"""Whether a log holds enough for any controller: objections that come before all training."""

import math

import torch
from torch import Tensor

from neuralq.checks.check import Check
from neuralq.data.regression import HeldOut, least_squares, standardise, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.bank import Tap, read
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.linear import secants

_EXACT = 1e-8  # a share of a signal's variance that is only the rounding of a log
_OWN_SHARE = 0.01  # below this, what an input adds to its feedback is no more than its rounding
_CLEAR = 4.0  # standard errors
_HIDDEN_SHARE = 0.15  # of the input's effect; a loop designed without so much has lost its margins


def check_goal(domain: Domain, rows: Rows, circles: Tensor) -> list[Check]:
    """How far the cost's minimiser lies outside the data, as a share of their range.

    On `circles` the surrogate is known all the way round, and its siblings show how well.
    """
    checks = []
    for i, name in enumerate(domain.signals.states):
        goal, low, high = float(domain.cost.goal[i]), float(domain.low[i]), float(domain.high[i])
        beyond = max(low - goal, goal - high, 0) - 1e-9 * abs(goal)
        if domain.cost.is_angle[i]:
            # Data on both sides of the goal may have come round the back of the circle.
            angles = (rows.states[..., i].flatten() - goal).remainder(math.tau).sort().values
            low, high = goal + float(angles[0]) - math.tau, goal + float(angles[-1]) - math.tau
            nearest = min(float(angles[0]), math.tau - float(angles[-1]))
            beyond = nearest - 1e-9 if math.tau - (high - low) > float(angles.diff().max()) and not circles[i] else 0
        shown = 0.0 if abs(goal) < 1e-6 * (high - low) else goal
        reason = (
            f"The cost is least at {name} = {shown:.4g}, but the recording only covers {name} from {low:.4g} "
            f"to {high:.4g}. Record the plant around that goal, or move the goal into the range."
        )
        checks.append(Check.at_most("goal in the data", max(beyond, 0) / (high - low + 1e-300), 0.02, reason))
    return checks


def check_excitation(found: Identified) -> list[Check]:
    """Each check means something only once those before it have passed."""
    checks = []
    for check in (_input_is_free, *[_state_is_whole] * (not found.surrogate.partial), _input_acts):
        checks.append(check(found))
        if checks[-1].failed:
            break
    return checks


def _input_is_free(found: Identified) -> Check:
    model, rows = found.surrogate, found.rows
    u, past = (
        standardise(rows.inputs[found.tables.steps]),
        with_constant(standardise(torch.cat([found.tables.past, found.tables.earlier], 1))),
    )
    shares = torch.stack(
        [
            unexplained(torch.cat([past, u[:, :i], u[:, i + 1 :]], 1), u[:, i, None], 1e-14).square().mean()
            for i in range(len(model.signals.inputs))
        ]
    )
    limit, exact = _EXACT, found.tables.is_exact(_EXACT)
    if model.partial and not exact and not found.probing.surprises.all() and shares.min() > limit:
        # Feedback alone leaves a regression that fits the controller, backwards, as well as it could the plant.
        shares, limit = found.probing.own[: len(shares)], _OWN_SHARE
    tied = ", ".join(name for name, share in zip(model.signals.inputs, shares, strict=True) if not share >= limit)
    return Check.at_least(
        "input varies freely",
        float(shares.min()),
        limit,
        f"The input {tied} is constant, or a function of the state or the other inputs, as under feedback alone, so "
        "the data cannot show what another input would do. Record again with random steps added to each input."
        + " If there are some already, see whether its column is a row late."
        * model.partial,
    )


def _input_acts(found: Identified) -> Check:
    """What the inputs explain beyond the rest, as a normal deviate. A search over dead times alone gives about 3."""
    model, others = found.surrogate, with_constant(standardise(torch.cat([found.tables.past, found.tables.terms], 1)))
    blind = unexplained(others, found.tables.change)
    left = unexplained(unexplained(others, standardise(found.tables.driven)), blind).square().mean(0)
    gain = (blind.square().mean(0) - left) / (left + 1e-12 * found.tables.change.square().mean(0) + 1e-300)
    count = max(1, found.tables.driven.shape[1])
    return Check.at_least(
        "input has an effect",
        math.sqrt(max(0.0, found.tables.evidence * float(gain.max()) - count + 1)) - math.sqrt(count) + 1,
        _CLEAR,
        f"The data show no effect of the input ({', '.join(model.signals.inputs)}) that can be told from noise and "
        "from the state's own effect. Check that it is the right column, then record for longer, with larger and more "
        "frequent changes of input that do not come from feedback.",
    )


def _state_is_whole(found: Identified) -> Check:
    """The effect of earlier inputs that bypasses the measured state, beside that of the present input.

    Noise and outside disturbances do not depend on earlier inputs, so they do not count.
    """
    model, rows, steps, n = found.surrogate, found.rows, found.tables.steps, found.surrogate.n
    spans = sorted({1, 2 + round(model.pace / 2), 2 + round(3 * model.pace)})
    taps = [Tap(n + i, 1, span) for i in range(len(model.inputs)) for span in spans]
    errors, u = found.tables.errors / model.spread[:n], standardise(rows.inputs[steps])
    state = with_constant(standardise(found.tables.past))
    earlier = unexplained(torch.cat([state, u], 1), standardise(read(taps, rows, steps, model.is_angle)))
    # An input that the state gives away leaves only rounding errors here.
    earlier = earlier * (earlier.square().mean(0) > _EXACT)
    gains = torch.stack([each.square().mean(0) for each in errors.tensor_split(5)]) - HeldOut(earlier, errors).errors(
        ridge=1e-6
    )
    hidden = gains.mean(0) * (gains.mean(0) > 3 * gains.std(0) / math.sqrt(len(gains)))
    own = unexplained(state, u)
    direct = own @ least_squares(own, found.tables.change / model.spread[:n])
    # A small effect that persists moves the state as far as a large one that averages out.
    span = max(1, min(math.ceil(model.pace), len(direct) // 10))
    hidden = (hidden * _persistence(earlier @ least_squares(earlier, errors, 1e-6), span)).sum()
    share = float(hidden / (hidden + (direct.square().mean(0) * _persistence(direct, span)).sum() + 1e-300))
    return Check.at_most(
        "state is whole",
        share,
        _HIDDEN_SHARE,
        f"The measured states omit something that matters: {share:.0%} of the input's effect arrives through "
        "a missing state or a delay. Record the missing state, such as a velocity or an actuator's output, "
        "or list the columns as outputs in place of states, so that a memory stands in for it.",
    )


def require_restful_goal(domain: Domain, found: Identified) -> None:
    """Total cost is finite only if the plant can stay at a goal that costs nothing."""
    model, n = found.surrogate, found.surrogate.n
    y, u = domain.cost.goal.split([n, len(model.inputs)])
    motion = found.tables.change.square().mean(0).sqrt() + 1e-300

    def drift(y: Tensor) -> Tensor:
        x, held = model.rest_state(y, u.expand(len(y), -1)), u.expand(len(y), -1)
        return model.columns(x, held) @ model.lean / motion

    free = domain.cost(y + torch.diag(model.spread[:n]) / 10, u) - domain.cost(y, u) <= 1e-12 * domain.cost_scale
    slopes = secants(drift, y, model.spread[:n] / 50)[0] * model.spread[:n] * free
    drifts = drift(y[None] - model.spread[:n] * (torch.linalg.pinv(slopes, rtol=1e-6) @ drift(y[None])[0, 0]))[:, 0]
    if (
        drifts[0].norm()
        > (0.02 if model.is_linear else 0.2) + _CLEAR * (drifts[1:] - drifts[0]).square().sum(1).mean().sqrt()
    ):
        raise InputError(
            "Total cost (discount = 0) needs a goal that costs nothing to stay at, but the data show the plant "
            "drifting from this one. Give a discount, or charge only for the input's departure from the value "
            "that holds the goal."
        )


def _persistence(signals: Tensor, span: int) -> Tensor:
    """The share of each signal's power that survives averaging over `span` rows."""
    return signals.unfold(0, span, span).mean(-1).square().mean(0) / (signals.square().mean(0) + 1e-300)
