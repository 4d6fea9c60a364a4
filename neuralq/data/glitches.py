"""Bad readings: a sensor's error code, such as -999, or a lone spike."""

import numpy as np

_GAP = 1.5  # an empty stretch this many times the usual range sets a reading apart
_RARE = 0.1  # the share of rows on either side that may be bad
_LEVELS = 32  # signals that all have no more values than this are a finite chain's, where no state is far
_ANSWER = 8  # rows in which the plant may answer to a pulse of input


def bad_readings(states: np.ndarray, inputs: np.ndarray, whole: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows at which a signal has leapt far from all its usual values, and is stuck there or leaps straight back.

    A real excursion passes through the values between, or goes on changing. A real pulse of input moves the plant.
    """
    found = np.zeros_like(whole)
    if states.ndim > 2 or whole.sum() < 200:
        return found
    signals = np.concatenate([states, inputs], 1)[whole]
    far = np.stack([_apart(signal) for signal in signals.T], 1)
    if not far.any() or all(len(np.unique(signal)) <= _LEVELS for signal in signals.T):
        return found
    n, fresh = states.shape[1], np.concatenate([[True], labels[whole][1:] != labels[whole][:-1]])
    stuck = np.stack([_stuck(signal, each, fresh) for signal, each in zip(signals.T, far.T, strict=True)], 1)
    for i in n + np.flatnonzero(stuck[:, n:].any(0)):
        after = np.convolve(stuck[:, i], np.ones(_ANSWER))[: len(signals)] > 0
        # A logger that drops out writes its code in every column, which is no answer.
        sound = ~(stuck[:, :n] & (signals[:, :n] == signals[stuck[:, i], i][0]))
        steps = np.diff(signals[:, :n], axis=0) ** 2 * (sound[1:] & sound[:-1] & ~fresh[1:, None])
        size = np.abs(signals[stuck[:, i], i] - np.median(signals[:, i])).min() / np.ptp(signals[~far[:, i], i])
        moved, usual = (steps[each].sum(0) / max(1, each.sum()) for each in (after[:-1], ~after[:-1]))
        if (moved > max(4, (size / 10) ** 2) * usual).any():
            stuck[:, i] = False
            stuck[after, :n] &= ~sound[after]
    found[whole] = stuck.any(1)
    return found


def _apart(signal: np.ndarray) -> np.ndarray:
    """Values beyond a gap that is wide beside the range of all those on its near side."""
    low, high = np.quantile(signal[:: len(signal) // 4096 + 1], [_RARE, 1 - _RARE])
    far = np.zeros(len(signal), dtype=bool)
    for sign, edge, other in [(1, high, low), (-1, -low, -high)] * bool(high > low):
        if (sign * signal).max() - edge > _GAP * (high - low):
            outer = np.append(edge, np.sort(sign * signal[sign * signal > edge]))
            gaps = (np.diff(outer) > _GAP * (outer[:-1] - other)).nonzero()[0]
            far |= sign * signal > outer[gaps[0]] if len(gaps) else False
    return far


def _stuck(signal: np.ndarray, far: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """The runs of far values that never change, unless one is a whole trajectory."""
    run = np.cumsum(fresh | (far != np.roll(far, 1))) - 1
    firsts = np.diff(run, prepend=-1).nonzero()[0]
    moves = np.bincount(run, signal != signal[firsts][run]) > 0
    alone = fresh[firsts] & np.append(fresh[firsts[1:]], True)
    return far & ~(moves | alone)[run]
