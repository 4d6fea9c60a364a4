"""What to record after a rejection: random steps to add to each input."""

import csv
import io
import math
from dataclasses import dataclass

import numpy as np

from neuralq.checks.evidence import Evidence
from neuralq.qfunctions.domain import Domain

# More data would fail these in the same way.
_NOT_FOR_WANT_OF_DATA = {
    "angles in radians",
    "input on time",
    "input in every row",
    "state is whole",
    "inputs can hold the set points",
    "peak as asked",
}
_LOUDER = 8  # times the input's logged deviation
_OF_RANGE = 0.1
_DWELL = 8, 40  # rows
_STEPS = 300  # the least number of them
_MOST_ROWS = 200_000


@dataclass(frozen=True)
class Advice:
    """Levels within `amplitude` of `centre`, held for a mean of `dwell` rows. `choices` replace the input."""

    names: list[str]
    period: float
    amplitude: np.ndarray
    centre: np.ndarray
    dwell: int
    levels: np.ndarray
    choices: bool

    def csv(self) -> bytes:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["time", *self.names])
        writer.writerows(
            [f"{k * self.period:.10g}", *(f"{u:.8g}" for u in row)] for k, row in enumerate(self.levels.tolist())
        )
        return text.getvalue().encode()


def advise(evidence: Evidence, domain: Domain, samples: int) -> Advice | None:
    """None where the fault is not a want of data."""
    failed = {check.name for check in evidence.checks if check.failed}
    if failed & _NOT_FOR_WANT_OF_DATA or domain.agents:
        return None
    is_tied = "input varies freely" in failed
    problem, names = domain.problem, list(domain.signals.inputs)
    u = evidence.rows.inputs[:, : len(names)].numpy()
    lowest, highest, most = np.array(problem.box(names, domain.period))
    amplitude = np.array([float(f"{each:.2g}") for each in _amplitude(u, highest - lowest, is_tied)])
    dwell = round(min(max(evidence.pace, _DWELL[0]), _DWELL[1]))
    dwell = max(dwell, min(math.ceil((4 * amplitude / most).max()), _MOST_ROWS // _STEPS))
    rows, random = min(max((2 - is_tied) * samples, _STEPS * dwell), _MOST_ROWS), np.random.default_rng(0)
    turns = np.cumsum(random.random((rows, len(names))) < 1 / dwell, 0, dtype=int)
    draws = np.take_along_axis(random.uniform(-1, 1, (rows + 1, len(names))), turns, 0)
    if problem.choices:
        values = [np.array(problem.choices[name]) for name in names]
        levels = np.stack(
            [each[((draw + 1) / 2 * len(each)).astype(int)] for each, draw in zip(values, draws.T, strict=True)], 1
        )
        return Advice(names, domain.period, amplitude, 0 * amplitude, dwell, levels, True)
    # An input that was logged near a limit has room on one side only.
    centre = np.clip(0, lowest + amplitude - u.mean(0), highest - amplitude - u.mean(0))
    levels = centre + amplitude * draws.round(3)
    for k in range(rows * bool(problem.rates)):  # half of each rate is left for the feedback
        before = levels[k - 1] * (k > 0)
        levels[k] = levels[k].clip(before - most / 2, before + most / 2)
    return Advice(names, domain.period, amplitude, centre, dwell, levels, False)


def _amplitude(u: np.ndarray, allowed: np.ndarray, is_tied: bool) -> np.ndarray:
    """Well above what noise drew from the feedback, but within a tenth of the limits; or with none, of the log's own.

    An input that was excited already gets no less than it had.
    """
    tried, level = np.ptp(u, axis=0) / 2, np.abs(u.mean(0))
    unlimited = np.where(tried > 0, tried, _OF_RANGE * np.where(level > 0, level, 10))
    most = np.where(np.isfinite(allowed), _OF_RANGE * allowed, unlimited)
    had = np.minimum(3**0.5 * u.std(0), allowed / 2) * (not is_tied)
    return np.maximum(np.where(tried > 0, np.minimum(_LOUDER * u.std(0), most), most), had)
