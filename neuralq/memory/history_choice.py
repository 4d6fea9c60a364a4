"""Choosing how much history stands in for an unmeasured state, and so any input delay, on held-out data."""

import itertools

import torch
from torch import Tensor

from neuralq.data.motion import change, spread, steps_to_move
from neuralq.data.regression import HeldOut, centre_and_scale, least_squares, standardise, thin, with_constant
from neuralq.data.rows import Rows
from neuralq.memory.history import History
from neuralq.problem.cost import Cost
from neuralq.problem.formula import wrap

_MOST_OUTPUTS, _MOST_INPUTS = 6, 10
_EXACT = 1e-7  # a relative squared error at which a prediction is perfect


def choose_history(rows: Rows, is_angle: Tensor) -> History:
    """The shortest history that predicts the outputs, some steps ahead, nearly as well as any.

    One step ahead, a long history wins by fitting sensor noise and the fine structure of a smooth
    input, and a controller that leans on those is fragile.
    """
    rows = rows.agent(0)
    pace = steps_to_move(rows, is_angle)
    spacings = sorted({1, *(max(1, min(round(pace / parts), 256)) for parts in (2, 6))})
    room = int((rows.ages() + rows.remaining()).median()) // 2
    horizon = max(1, min(round(2 * pace), room // 2))
    errors: dict[History, float] = {}
    for spacing in spacings:
        lags = min(_MOST_INPUTS, room // spacing, len(rows) // (40 * (rows.inputs.shape[-1] + len(is_angle))))
        longest = History(min(_MOST_OUTPUTS, lags), lags, spacing)
        if lags >= 2 or spacing == 1:
            errors |= _errors(rows, is_angle, longest, horizon)
    best = max(min(errors.values()), _EXACT)
    enough = max(1.1 * best, min(2.25 * best, best + 0.005))
    n, m = len(is_angle), rows.inputs.shape[-1]
    good = [history for history, error in errors.items() if error <= enough]
    return min(good, key=lambda history: (history.outputs * n + history.inputs * m, errors[history]))


def coming_inputs(rows: Rows, firsts: Tensor, horizon: int) -> Tensor:
    """The inputs over the next `horizon` steps, as the means of at most 32 runs."""
    sums = torch.nn.functional.pad((rows.inputs - rows.inputs.mean(0)).cumsum(0), (0, 0, 1, 0))
    edges = torch.linspace(0, horizon, min(horizon, max(4, 32 // rows.inputs.shape[-1])) + 1).round().long()
    return standardise(sums[firsts[:, None] + edges.to(firsts.device)].diff(dim=1).flatten(1))


def holding_input(rows: Rows, history: History, cost: Cost) -> Tensor:
    """The constant input under which a measurement y is seen to stay still, as result[0] + y @ result[1:]."""
    n, m = len(cost.is_angle), rows.inputs.shape[-1]
    firsts = rows.remaining().nonzero()[:, 0]
    y, earlier, past_inputs = rows.states[firsts].split([n, n * history.outputs, m * history.inputs], 1)
    u = rows.inputs[firsts]
    # These columns vanish at rest, which leaves the weights of y and u to say where rest is.
    moving = torch.cat([earlier - y.repeat(1, history.outputs), past_inputs - u.repeat(1, history.inputs)], 1)
    still = torch.cat([cost.near_goal(y), u], 1)
    centre, scale = centre_and_scale(still)
    features = with_constant((still - centre) / scale, moving / centre_and_scale(moving)[1])
    weights = least_squares(features, change(rows, firsts, 1, cost.is_angle) / spread(rows, cost.is_angle))
    response = -weights[: 1 + n] @ torch.linalg.pinv(weights[1 + n : 1 + n + m], rtol=1e-3) * scale[n:]
    slope = response[1:] / scale[:n, None]
    return torch.cat([(centre[n:] + response[0] - centre[:n] @ slope)[None], slope])


def _errors(rows: Rows, is_angle: Tensor, longest: History, horizon: int) -> dict[History, float]:
    stacked = longest.apply(rows, is_angle)
    firsts = (stacked.remaining() > horizon).nonzero()[:, 0]
    if len(firsts) < 20:
        return {History(): 1.0}
    firsts = firsts[thin(len(firsts), 8192)]
    n, m = len(is_angle), rows.inputs.shape[-1]
    target = change(stacked, firsts, horizon, is_angle) / spread(rows, is_angle)
    now, earlier, past_inputs = stacked.states[firsts].split([n, n * longest.outputs, m * longest.inputs], 1)
    angles = now[:, is_angle]
    turned = wrap(angles - angles.sin().mean(0).atan2(angles.cos().mean(0)))
    circle = torch.cat([turned, angles.sin(), angles.cos(), now[:, ~is_angle]], 1)
    always = with_constant(standardise(circle), coming_inputs(stacked, firsts, horizon))
    differences = torch.cat([now, earlier], 1).unflatten(1, (-1, n)).diff(dim=1).flatten(1)
    regression = HeldOut(torch.cat([always, standardise(torch.cat([differences, past_inputs], 1))], 1), target)
    errors, size = {}, float(target.var(0).sum()) or 1.0
    for outputs, inputs in itertools.product(range(longest.outputs + 1), range(longest.inputs + 1)):
        past = always.shape[1] + n * longest.outputs + torch.arange(m * inputs)
        columns = torch.cat([torch.arange(always.shape[1] + n * outputs), past])
        history = History(outputs, inputs, longest.spacing if outputs or inputs else 1)
        errors[history] = float(regression.errors(columns).mean(0).sum()) / size
    return errors
