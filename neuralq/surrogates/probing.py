"""What the logged input can reveal: whether it ever surprises the plant, and whether it is more than feedback."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq.data.motion import change, state_change
from neuralq.data.recursion import recur
from neuralq.data.regression import standardise, thin, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.bank import Tap, read
from neuralq.surrogates.structure import LONGEST_DEAD_TIME
from neuralq.surrogates.sums import steps_of, typical_length

_LAGS = 8  # enough to predict a few sinusoids, or a smooth move
_LAW_LAGS = 4  # enough to hold a PID with a filter
_ROWS = 12_000
_SURPRISING = 1e-4  # the share of an input's variance that its past must leave open
_STRONG = 0.01  # of an input's peak power
_SIGNIFICANT = 4.0  # standard errors


@dataclass(frozen=True)
class Probing:
    """How a log probes its plant.

    Attributes:
        surprises: for each input, whether some of it could not be foreseen and the plant is seen to answer that.
        own: for each input with no surprises, the share of it that no short feedback law explains.
        band: the highest frequency, in radians a row, at which the inputs have much power.
        span: the rows over which the log may be smoothed without losing that.
    """

    surprises: Tensor
    own: Tensor
    band: float
    span: int


def probe(rows: Rows, is_angle: Tensor, level: Tensor, pace: float, commanded: int) -> Probing:
    """`level[rows, n]` are the measurements about their centre. Nothing is asked of inputs beyond the `commanded`."""
    n, m = len(is_angle), rows.inputs.shape[1]
    lags = _affordable(rows, _LAGS)
    places = steps_of(rows, lags)
    places = places[thin(len(places), _ROWS)]
    past = with_constant(standardise(_past(rows, places, is_angle, level, lags)))
    u = standardise(rows.inputs[places])
    surprise = unexplained(past, u)
    answered = spared = torch.arange(m) >= commanded
    remaining = rows.remaining()[places]
    for power in range(math.ceil(math.log2(2 * pace + LONGEST_DEAD_TIME)) + 1):
        if (far := remaining >= 2**power).sum() < len(places) / 2 or answered.all():
            break
        moved = unexplained(past[far], change(rows, places[far], 2**power, is_angle))
        products = surprise[far, :, None] * moved[:, None, :n]
        noise = (surprise[far].square().sum(0)[:, None] * moved.square().mean(0)).sqrt()
        answered = answered | (products.sum(0).abs() > _SIGNIFICANT * noise).any(1)
    surprises, band = answered & (surprise.square().mean(0) > _SURPRISING) | spared, _band(rows)
    span, own = max(1, min(round(1 / band), typical_length(rows) // 30)), torch.ones(m, dtype=u.dtype)
    if not surprises.all():
        own = _own_share(rows, is_angle, level, span).masked_fill(surprises, 1)
    return Probing(surprises, own, band, span)


def _band(rows: Rows) -> float:
    length = min(typical_length(rows), 1024)
    # Welch's method. Importing SciPy's would add most of a second to every command.
    pieces = rows.inputs.unfold(0, length, length)
    power = torch.fft.rfft((pieces - pieces.mean(-1, keepdim=True)) * torch.hann_window(length)).abs().square().mean(0)
    power[:, 1 : (length + 1) // 2] *= 2
    strong = (power >= _STRONG * power.amax(1, keepdim=True)).any(0)
    return math.tau * max(int(strong.nonzero().max()), 1) / length


def _own_share(rows: Rows, is_angle: Tensor, level: Tensor, span: int) -> Tensor:
    """For each input, the share of it that no short feedback law explains, at the pace of the plant.

    A law can also hide a smooth probe by differencing it away. So what the law leaves is set against what the same
    differencing leaves of the input, and both are smoothed, or sensor noise fed back would swamp them.
    """
    n, m, lags = len(is_angle), rows.inputs.shape[1], _affordable(rows, _LAW_LAGS)
    places, shares = steps_of(rows, lags), []
    past = standardise(_past(rows, places, is_angle, level, lags))
    for i, u in enumerate(standardise(rows.inputs[places]).T):
        own = torch.zeros(past.shape[1], dtype=torch.bool)
        own[n + (n + i) * lags : n + (n + i + 1) * lags] = True
        weights = torch.linalg.solve(past.T @ past + 1e-13 * len(past) * torch.eye(len(own)), past.T @ u)
        both = torch.stack([u - past @ weights, u - past[:, own] @ weights[own]], 1)
        for _ in range(3):
            both = _low_pass(both, rows.ages()[places] == lags, span, at_rest=False)
        shares.append(both[:, 0].square().sum() / both[:, 1].square().sum().clamp(min=1e-300))
    return torch.stack(shares).view(m)


def smoothed(rows: Rows, is_angle: Tensor, span: int) -> Rows:
    """Every signal through one third-order filter, which leaves a linear plant's equations as they are."""
    y, u, fresh = rows.states, rows.inputs, rows.ages() == 0
    for _ in range(3 * (span > 1)):
        speed = _low_pass(state_change(y.roll(1, 0), y, is_angle) * ~fresh[:, None], fresh, span)
        y, u = y - (span - 1) * speed, _low_pass(u, fresh, span)
    return replace(rows, states=y, inputs=u)


def smooth(table: Tensor, rows: Rows, span: int) -> Tensor:
    """The same filter on any function of each row."""
    for _ in range(3 * (span > 1)):
        table = _low_pass(table, rows.ages() == 0, span)
    return table


def smoothing_gain(span: int) -> float:
    """The share of white noise's deviation that passes `smoothed`."""
    pulse = torch.zeros(40 * span, 1, dtype=torch.float64)
    pulse[0] = 1
    for _ in range(3):
        pulse = _low_pass(pulse, pulse[:, 0] < 0, span, at_rest=False)
    return float(pulse.norm())


def _low_pass(signals: Tensor, fresh: Tensor, span: int, at_rest: bool = True) -> Tensor:
    drive = torch.where(fresh[:, None] & at_rest, signals, signals / span)
    return recur((1 - 1 / span) * torch.eye(signals.shape[1], dtype=signals.dtype), drive, fresh)


def _affordable(rows: Rows, lags: int) -> int:
    signals = rows.states.shape[1] + rows.inputs.shape[1]
    return max(1, min(lags, typical_length(rows) // 4, len(rows) // (10 * signals), 200 // signals))


def _past(rows: Rows, places: Tensor, is_angle: Tensor, level: Tensor, lags: int) -> Tensor:
    n, m = len(is_angle), rows.inputs.shape[1]
    taps = [Tap(signal, lag + (signal >= n)) for signal in range(n + m) for lag in range(lags)]
    return torch.cat([level[places], read(taps, rows, places, is_angle)], 1)
