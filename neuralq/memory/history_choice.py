"""The short history that predicts a log best: a memory of few dimensions, for flexible Q-functions."""

import itertools

import torch
from torch import Tensor

from neuralq.data.motion import change, circular_mean, spread, steps_to_move
from neuralq.data.regression import HeldOut, standardise, thin, with_constant
from neuralq.data.rows import Rows
from neuralq.memory.history import History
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


def _coming_inputs(rows: Rows, firsts: Tensor, horizon: int) -> Tensor:
    """The inputs over the next `horizon` steps, as the means of at most 32 runs."""
    sums = torch.nn.functional.pad((rows.inputs - rows.inputs.mean(0)).cumsum(0), (0, 0, 1, 0))
    edges = torch.linspace(0, horizon, min(horizon, max(4, 32 // rows.inputs.shape[-1])) + 1).round().long()
    return standardise(sums[firsts[:, None] + edges.to(firsts.device)].diff(dim=1).flatten(1))


def _errors(rows: Rows, is_angle: Tensor, longest: History, horizon: int) -> dict[History, float]:
    stacked = longest.over(rows, is_angle)
    firsts = (stacked.remaining() > horizon).nonzero()[:, 0]
    if len(firsts) < 20:
        return {History(): 1.0}
    firsts = firsts[thin(len(firsts), 8192)]
    n, m = len(is_angle), rows.inputs.shape[-1]
    target = change(stacked, firsts, horizon, is_angle) / spread(rows, is_angle)
    now, earlier, past_inputs = stacked.states[firsts].split([n, n * longest.outputs, m * longest.inputs], 1)
    angles = now[:, is_angle]
    turned = wrap(angles - circular_mean(angles))
    circle = torch.cat([turned, angles.sin(), angles.cos(), now[:, ~is_angle]], 1)
    always = with_constant(standardise(circle), _coming_inputs(stacked, firsts, horizon))
    differences = torch.cat([now, earlier], 1).unflatten(1, (-1, n)).diff(dim=1).flatten(1)
    regression = HeldOut(torch.cat([always, standardise(torch.cat([differences, past_inputs], 1))], 1), target)
    errors, size = {}, float(target.var(0).sum()) or 1.0
    for outputs, inputs in itertools.product(range(longest.outputs + 1), range(longest.inputs + 1)):
        past = always.shape[1] + n * longest.outputs + torch.arange(m * inputs)
        columns = torch.cat([torch.arange(always.shape[1] + n * outputs), past])
        history = History(outputs, inputs, longest.spacing if outputs or inputs else 1)
        errors[history] = float(regression.errors(columns).mean(0).sum()) / size
    return errors
