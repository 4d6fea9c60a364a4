"""Which taps of the past predict a measurement: its lags, each input's dead time, and how long its tails are."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from neuralq.data.motion import change
from neuralq.data.regression import standardise, thin, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.bank import Tap, read, settling_rows
from neuralq.surrogates.sums import steps_of, typical_length

LONGEST_DEAD_TIME = 128  # rows
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # of consecutive lags
_SPANS = tuple(2**power for power in range(1, 10))  # sums of such exponentials fit any smooth tail
_JOINTS = 4  # an input's smoothed tail may begin at every fourth lag
_WORK = 3e10  # multiplications in the table of all taps' products, about a second
_MODEST_LAGS, _MODEST_COUNT = 3, 3  # the most under an input with no surprises: a plant of fourth order
_WORTHY = 2.0  # the factor by which a further input tap, or two further lags, must cut such a model's error
_EXACT = 1e-13  # an unexplained share at which a prediction is perfect


@dataclass(frozen=True)
class Structure:
    """`lags` changes of each measurement; `counts` lags of each input, from its `delays` on; tails up to `span`."""

    lags: int
    delays: tuple[int, ...]
    counts: tuple[int, ...]
    span: int

    def taps(self, n: int) -> list[Tap]:
        def tail(signal: int, lag: int, count: int) -> list[Tap]:
            # Behind many single lags, a short tail adds nothing but rounding errors.
            return [Tap(signal, lag, span) for span in _SPANS if count / 3 <= span <= self.span]

        taps = [Tap(signal, lag) for signal in range(n) for lag in range(self.lags)]
        taps += [tap for signal in range(n) for tap in tail(signal, 0, self.lags)]
        for signal, (delay, count) in enumerate(zip(self.delays, self.counts, strict=True), n):
            joint = max(1, -(-delay // _JOINTS) * _JOINTS)
            smoothed = tail(signal, joint, count)
            taps += [Tap(signal, lag) for lag in range(delay, max(delay + count, joint * bool(smoothed)))] + smoothed
        return taps

    def richer(self, room: int) -> "Structure":
        """One with room for what this may have missed: less dead time, more lags, and longer tails."""

        def more(count: int) -> int:
            return max(count, min(2 * count + 4, count + 16, room))

        delays = tuple(delay - 2 - delay // 8 if delay > 8 else 0 for delay in self.delays)
        counts = tuple(
            more(count) + old - new for count, old, new in zip(self.counts, self.delays, delays, strict=True)
        )
        return Structure(more(self.lags), delays, counts, max(self.span, min(max(2 * self.span, 8), room)))

    def widened(self) -> "Structure":
        """The same for a smooth input, which can show little: a lag more of each signal, on either side."""
        delays = tuple(max(0, delay - 1) for delay in self.delays)
        counts = tuple(count + 1 + (delay > 0) for count, delay in zip(self.counts, self.delays, strict=True))
        return Structure(self.lags + 1, delays, counts, 0)


def room_in(rows: Rows) -> int:
    """The longest span, and the most lags, that leave most of the log to fit them on."""
    return max(1, min(typical_length(rows) // 4, len(rows) // 24, max(32, typical_length(rows) // 16)))


def choose_structures(rows: Rows, is_angle: Tensor, always: Tensor) -> list[Structure]:
    """For each measurement, by descent on the Bayesian information criterion. `always[rows, ·]` are in every model."""
    n, m, room = len(is_angle), rows.inputs.shape[1], room_in(rows)
    counts = [count for count in _COUNTS if count <= max(2, min(room, 96 // (n + m)))]
    spans = [0, *(span for span in _SPANS if span <= min(room, typical_length(rows) // 16))]
    delays = _delays(rows)
    widest = [Structure(count, (delay,) * m, (count,) * m, spans[-1]) for delay in delays for count in (1, counts[-1])]
    products = _Products(widest, rows, is_angle, always, 0)

    def descend(output: int, best: Structure) -> Structure:
        def pick(*structures: Structure) -> Structure:
            return min(structures, key=lambda structure: criterion(output, structure))

        before = None
        while best != before:
            before = best
            for i in range(m):
                best = pick(*(_with_window(best, i, delay, best.counts[i]) for delay in delays))
            best = pick(*(replace(best, lags=lags, span=span) for lags in [0, *counts] for span in spans))
            for i in range(m):
                near = [delay for delay in delays if abs(delay - best.delays[i]) <= 4 or not delay]
                best = pick(*(_with_window(best, i, delay, count) for delay in near for count in counts))
            best = pick(best, *(replace(best, lags=c, counts=(c,) * m, span=span) for c in counts for span in spans))
        return best

    @cache
    def criterion(output: int, structure: Structure) -> float:
        taps = structure.taps(n)
        return products.rows * math.log(products.error(output, taps)) + len(taps) * math.log(products.rows)

    count = min(4, counts[-1])
    starts = [Structure(count, (0,) * m, (count,) * m, span) for span in {0, spans[len(spans) * 2 // 3]}]
    return [min((descend(i, start) for start in starts), key=partial(criterion, i)) for i in range(n)]


def choose_modest(rows: Rows, is_angle: Tensor, always: Tensor, rubbing: Tensor, settling: int) -> list[Structure]:
    """For an input with no surprises. That leaves most frequencies open, where any spare tap would run wild.

    A smooth signal predicts itself ever better from more of its past, so the error alone says nothing of the order.
    What counts is the error beside what the inputs explain. `rubbing` holds the speeds' signs, or dry friction
    would pass for a higher order.
    """
    n, m, delays = len(is_angle), rows.inputs.shape[1], _delays(rows)
    widest = [Structure(_MODEST_LAGS, (delay,) * m, (_MODEST_COUNT,) * m, 0) for delay in delays]
    products = [_Products(widest, rows, is_angle, each, settling) for each in (always, torch.cat([always, rubbing], 1))]

    def criterion(output: int, structure: Structure) -> float:
        table, taps = products[structure.lags > 0], structure.taps(n)
        blind = table.error(output, [tap for tap in taps if tap.signal < n])
        return table.error(output, taps) / min(blind, 1) * _WORTHY ** (structure.lags / 2 + sum(structure.counts))

    def windows(output: int, lags: int) -> Structure:
        best = Structure(lags, (0,) * m, (1,) * m, 0)
        for i in [*range(m)] * min(m, 2):
            rivals = (_with_window(best, i, delay, count) for delay in delays for count in range(1, _MODEST_COUNT + 1))
            best = min(rivals, key=partial(criterion, output))
        return best

    return [min((windows(i, lags) for lags in range(_MODEST_LAGS + 1)), key=partial(criterion, i)) for i in range(n)]


def _delays(rows: Rows) -> range:
    return range(min(LONGEST_DEAD_TIME, typical_length(rows) // 4, len(rows) // 8) + 1)


def _with_window(structure: Structure, i: int, delay: int, count: int) -> Structure:
    def put(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:i], value, *values[i + 1 :])

    return replace(structure, delays=put(structure.delays, delay), counts=put(structure.counts, count))


class _Products:
    """The products of all taps are taken once. Any structure's error is then one small Cholesky factor."""

    def __init__(self, widest: list[Structure], rows: Rows, is_angle: Tensor, always: Tensor, settling: int) -> None:
        taps = sorted({tap for structure in widest for tap in structure.taps(len(is_angle))})
        places = steps_of(rows, min(settling_rows(taps) + settling, typical_length(rows) // 3))
        places = places[thin(len(places), int(min(max(_WORK / len(taps) ** 2, 4096), 12_000)))]
        columns = torch.cat([always[places], read(taps, rows, places, is_angle), change(rows, places, 1, is_angle)], 1)
        columns = with_constant(standardise(columns))
        self.gram = (columns.T @ columns / len(places)).numpy() + _EXACT * np.eye(columns.shape[1])
        self.fixed, self.n, self.rows = list(range(1 + always.shape[1])), len(is_angle), len(places)
        self.place = {tap: len(self.fixed) + i for i, tap in enumerate(taps)}

    def error(self, output: int, taps: list[Tap]) -> float:
        """The share of a measurement's change that the taps leave unexplained."""
        picks = np.array([*self.fixed, *map(self.place.__getitem__, taps), output - self.n])
        factor, failed = scipy.linalg.lapack.dpotrf(self.gram[picks[:, None], picks])
        return math.inf if failed or 3 * len(picks) > self.rows else max(factor[-1, -1] ** 2, 1e3 * _EXACT)
