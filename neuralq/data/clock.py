"""Time stamps: date-times as seconds, and the even clock behind stamps that were rounded."""

import datetime
from typing import Any

import numpy as np

_EVIDENCE = 5  # odd steps; fewer could be lost rows that happen to be evenly spread
_TRUE_STEP = 1.5  # signals that move this much more, in the square, over the long steps show them to be long


def in_seconds(time: Any) -> Any:
    """Date-times count from the first, and durations from zero. Numbers stay as they are."""
    if isinstance(time, datetime.timedelta):
        return time.total_seconds()
    values = np.asarray(time.cpu() if hasattr(time, "cpu") else time)
    known = [each for each in values.flat if each is not None and each == each] if values.dtype == object else []
    if known and isinstance(known[0], datetime.date | datetime.timedelta):
        return [(each - known[0]).total_seconds() if each is not None else np.nan for each in values.flat]
    if values.dtype.kind == "M":
        values = values - np.nanmin(values)
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else time


def longest_step(steps: np.ndarray) -> float:
    """On a regular clock one lost row is a gap. On an irregular one, only an outlying step is."""
    low, middle, high = np.quantile(steps, [0.25, 0.5, 0.75], method="lower")
    regular = np.mean(np.abs(steps - middle) < 0.1 * middle) > 0.4
    return 1.6 * middle if regular else max(1.6 * middle, high + 3 * (high - low))


def unrounded(steps: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """The steps into each row of `signals[rows, ·]`, as they were before an even clock's stamps were rounded.

    Rounding leaves steps of two lengths, a tick apart, and stamps that never stray a tick from a straight line.
    Lost rows leave two lengths too, but they come at random and the signals move further over them.
    """
    # A computer's tick may itself be written rounded, as 15.6 ms is.
    if (found := _two_lengths(steps, 1e-3) or _two_lengths(steps, 0.1)) is None:
        return steps
    tick, short, long = found
    usual, rare = short | long, min(short.sum(), long.sum())
    if steps[long].mean() > 1.8 * steps[short].mean() and _are_lost_rows(signals, short, long):
        return steps
    # Pieces, so that a lost row spoils only its own. Jitter is allowed for where many odd steps back it.
    length, time = max(64, 12 * usual.sum() // rare), np.where(usual, steps, 0).cumsum()
    begins = ~usual | (np.arange(len(steps)) % length == 0)
    strays, firsts = time - _slope(time, begins) * np.arange(len(steps)), np.flatnonzero(begins)
    widths = np.maximum.reduceat(strays, firsts) - np.minimum.reduceat(strays, firsts)
    even = usual & (widths <= tick * (1 + min(rare, 12) / 20))[begins.cumsum() - 1]
    if even.sum() < 0.7 * usual.sum():
        return steps
    return np.where(even, _slope(time, ~even), steps)


def _are_lost_rows(signals: np.ndarray, short: np.ndarray, long: np.ndarray) -> bool:
    """Whether the signals move further over the long steps; or, if those are few, fail to show that they do not."""
    one, two = ((signals - np.concatenate([signals[:lag], signals[:-lag]])) ** 2 for lag in (1, 2))
    moved, doubled = (np.mean(each.mean(0) / (one[short].mean(0) + 1e-300)) for each in (one[long], two[short]))
    is_shown = long.sum() >= 4 * _EVIDENCE and doubled > _TRUE_STEP * moved
    return bool(moved > _TRUE_STEP or (long.sum() < 0.2 * short.sum() and not is_shown))


def _two_lengths(steps: np.ndarray, blur: float) -> tuple[float, np.ndarray, np.ndarray] | None:
    """The tick, and which steps are short and which long, if nearly all are two neighbouring multiples of it.

    Steps that differ by less than the share `blur` have the same length.
    """
    if not (steps > 0).any():
        return None
    middle = np.quantile(steps[steps > 0], 0.5, method="lower")
    others = steps[(np.abs(steps - middle) > blur * middle) & (np.abs(steps - middle) < 1.15 * middle)]
    if len(others) < _EVIDENCE:
        return None
    low, high = sorted([middle, np.quantile(others, 0.5, method="lower")])
    short, long = (np.abs(steps - each) < 0.1 * (high - low) for each in (low, high))
    low, tick = steps[short].mean(), steps[long].mean() - steps[short].mean()
    is_whole = abs(low / tick - round(low / tick)) < 0.02 * (1 + low / tick)
    is_doubled = low < tick / 2 and short.sum() > 0.8 * long.sum()  # as where trajectories are interleaved
    if is_doubled or not is_whole or min(short.sum(), long.sum()) < _EVIDENCE or (short | long).mean() < 0.8:
        return None
    return tick, short, long


def _slope(time: np.ndarray, begins: np.ndarray) -> float:
    """The time for each row, by least squares with an offset for each run of rows."""
    run, place = begins.cumsum() - begins[0], np.arange(len(time))
    place, time = (each - (np.bincount(run, each) / np.bincount(run))[run] for each in (place, time))
    return float(place @ time / (place @ place))
