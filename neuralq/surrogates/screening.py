"""A quick linear regression of each step, which shows flaws in a log before a surrogate takes them for dynamics."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq.data.motion import change, middle, spread, state_change
from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares, thin, unexplained, with_constant
from neuralq.data.rows import Rows, overlapping
from neuralq.problem.input_set import InputSet
from neuralq.surrogates.bank import Tap, read
from neuralq.surrogates.holding import as_held
from neuralq.surrogates.structure import LONGEST_DEAD_TIME
from neuralq.surrogates.sums import steps_of, typical_length

_ROWS = 12_000
_LAGS = 3  # of the measurements, where they are not the whole state
_LEAP = 8  # a jump is this many times the errors before it, after it, and at large
_SMALLEST_JUMP = 0.05  # of a signal's spread


@dataclass(frozen=True)
class Screen:
    """Columns: a constant, the measurements, sines and cosines of angles, `taps` of the past, and last the input."""

    is_angle: Tensor
    centre: Tensor
    scale: Tensor
    taps: list[Tap]
    lags: int

    @staticmethod
    def over(rows: Rows, is_angle: Tensor, partial: bool) -> "Screen":
        n, m = len(is_angle), rows.inputs.shape[1]
        lags = min(_LAGS, typical_length(rows) // 4) * partial
        reach = min(LONGEST_DEAD_TIME, typical_length(rows) // 4, len(rows) // (30 * m)) * partial
        taps = [Tap(i, lag) for i in range(n) for lag in range(lags)]
        taps += [Tap(n + i, lag) for lag in reversed(range(reach + 1)) for i in range(m)]
        centre = middle(rows.states, is_angle)
        return Screen(is_angle, torch.cat([centre, rows.inputs.mean(0)]), spread(rows, is_angle), taps, lags)

    def places(self, rows: Rows) -> Tensor:
        places = steps_of(rows, self.lags)
        return places[thin(len(places), _ROWS)]

    def table(self, rows: Rows, places: Tensor) -> tuple[Tensor, Tensor]:
        """The columns, and the next change in units of each signal's spread."""
        n, rows = len(self.is_angle), replace(rows, inputs=rows.inputs - self.centre[len(self.is_angle) :])
        level = state_change(self.centre[:n], rows.states[places], self.is_angle)
        angles = level[:, self.is_angle]
        columns = with_constant(level, angles.sin(), angles.cos(), read(self.taps, rows, places, self.is_angle))
        return columns, change(rows, places, 1, self.is_angle) / self.scale


def misfit(columns: Tensor, moved: Tensor) -> float:
    """The mean logarithm of the variance that the columns leave unexplained."""
    left = unexplained(columns, moved).square().sum(0) / max(1, len(moved) - columns.shape[1])
    return float((left + 1e-12 * moved.var(0) + 1e-300).log().mean())


def mended(data: Recording, is_angle: Tensor, inputs: InputSet) -> Recording:
    """The log as the plant saw it: cut where it jumps to a new start, and with commands clipped if they were."""
    return _clipped(_cut_at_jumps(data, is_angle), is_angle, inputs)


def _clipped(data: Recording, is_angle: Tensor, inputs: InputSet) -> Recording:
    """A log may also go beyond the limits because they are meant only for the controller. The fit tells which."""
    rows, hold, names = data.excerpt(), data.signals.hold, data.signals.driving
    screen = Screen.over(rows, is_angle, data.signals.partial)
    places, within = screen.places(rows), rows.inputs.clamp(inputs.lower, inputs.upper)
    beyond = (within - rows.inputs).abs().amax(0) > 1e-6 * rows.inputs.std(0)
    if not (inputs.limited and beyond.any()):
        return data

    def error(which: Tensor) -> float:
        return misfit(*screen.table(as_held(replace(rows, inputs=within.where(which, rows.inputs)), hold), places))

    clipped = torch.zeros_like(beyond)
    for i in beyond.nonzero()[:, 0].tolist():
        trial = clipped | (torch.arange(len(names)) == i)
        clipped = min(clipped, trial, key=error)
    if not clipped.any():
        return data
    data = data.revised(
        lambda chunks: (
            replace(each, inputs=each.inputs.clamp(inputs.lower, inputs.upper).where(clipped, each.inputs))
            for each in chunks
        )
    )
    listed = ", ".join(name for name, each in zip(names, clipped, strict=True) if each)
    data.notes.append(
        f"The logged {listed} goes beyond its limits, where the plant does not follow it. It was clipped."
    )
    return data


def _cut_at_jumps(data: Recording, is_angle: Tensor) -> Recording:
    rows, hold = data.excerpt(), data.signals.hold
    screen = Screen.over(rows, is_angle, data.signals.partial)
    places = screen.places(rows)
    columns, moved = screen.table(as_held(rows, hold), places)
    if len(places) < 5 * columns.shape[1]:
        return data
    calm = torch.ones_like(places, dtype=torch.bool)
    for _ in range(3):
        weights = least_squares(columns[calm], moved[calm])
        sizes = (moved - columns @ weights).norm(dim=1)
        calm = sizes <= 3 * sizes.quantile(0.75)
    # A coarse sensor's least step is no jump, however rare.
    finest = moved.abs().masked_fill(moved == 0, torch.inf).amin(0).nan_to_num(posinf=0).norm()
    least = max(_LEAP * float(sizes.quantile(0.75)), _SMALLEST_JUMP, 3 * float(finest))

    def jumps(rows: Rows) -> Tensor:
        """The rows that follow one. An error that grows or fades over several rows is the plant's own."""
        places, sizes = steps_of(rows, screen.lags), rows.time.new_zeros(len(rows))
        columns, moved = screen.table(as_held(rows, hold), places)
        sizes[places] = (moved - columns @ weights).norm(dim=1)
        beside = torch.stack([sizes.roll(shift) for shift in (1, 2, -1 - screen.lags, -2 - screen.lags)]).amax(0)
        return ((sizes > least) & (sizes > _LEAP / 2 * beside)).roll(1)

    if not jumps(rows).any():
        return data

    def cut(chunks: Iterator[Rows]) -> Iterator[Rows]:
        for rows, first in overlapping(chunks, LONGEST_DEAD_TIME + 2 * _LAGS):
            yield replace(rows, starts=rows.starts | jumps(rows))[first:]

    whole, data = data.steps, data.revised(cut)
    data.notes.append(
        f"{whole - data.steps:,} jumps that no input explains, as at a reset, each began a new trajectory."
    )
    return data
