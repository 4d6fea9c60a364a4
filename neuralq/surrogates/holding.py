"""The held input that acts over each row as a smooth one did."""

from dataclasses import replace

import torch
from torch import Tensor

from neuralq.data.regression import least_squares, thin, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.bank import Tap, read
from neuralq.surrogates.sums import steps_of, typical_length

LAGS = 6  # foresee a smooth input's next value to the sixth order


def as_held(rows: Rows, hold: bool, ahead: Tensor | None = None) -> Rows:
    """The mean of the input and its next value, or of what is given as that."""
    if hold:
        return rows
    ahead = torch.where(
        rows.remaining()[:, None] > 0, rows.inputs.roll(-1, -2) if ahead is None else ahead, rows.inputs
    )
    return replace(rows, inputs=(rows.inputs + ahead) / 2)


class Foresight:
    """Takes the input's next value as the past foresees it.

    Under feedback the logged one has already answered to the row's noise, and would be taken for its cause.
    """

    def __init__(self, rows: Rows, is_angle: Tensor, hold: bool) -> None:
        n, m = len(is_angle), rows.inputs.shape[1]
        self.is_angle, self.hold, self.centre = is_angle, hold, torch.cat([rows.states, rows.inputs], 1).mean(0)
        self.lags = max(1, min(LAGS, typical_length(rows) // 4, len(rows) // (20 * (n + m))))
        self.taps = [Tap(n + i, lag) for i in range(m) for lag in range(1, 1 + self.lags)] + [
            Tap(i, 0) for i in range(n)
        ]
        if not hold:
            places = steps_of(rows, self.lags)
            places = places[thin(len(places), 16_384)]
            self.weights = least_squares(self._past(rows, places), rows.inputs[places + 1] - rows.inputs[places], 1e-14)

    def __call__(self, rows: Rows) -> Rows:
        if self.hold:
            return rows
        foreseen = rows.inputs + self._past(rows, torch.arange(len(rows))) @ self.weights
        return as_held(rows, False, torch.where(rows.ages()[:, None] >= self.lags, foreseen, rows.inputs.roll(-1, 0)))

    def _past(self, rows: Rows, places: Tensor) -> Tensor:
        n, u = len(self.is_angle), rows.inputs[places]
        earlier, speeds = read(self.taps, rows, places, self.is_angle).tensor_split([-n], 1)
        level = (rows.states[places] - self.centre[:n]) * ~self.is_angle
        return with_constant(level, u - self.centre[n:], earlier - u.repeat_interleave(self.lags, 1), speeds)
