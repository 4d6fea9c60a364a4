"""Stand-ins for a row's state and input that are free of that row's sensor noise."""

import torch
from torch import Tensor

from neuralq.data.motion import state_change
from neuralq.data.regression import least_squares, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.sums import steps_of, typical_length

_LAG_COLUMNS = 120


class PastInstruments:
    """Each row's state as strictly earlier rows predict it, and its input less the feedback on the rest.

    Sensor noise is independent of both, so with them as instruments (39) has no bias.
    """

    def __init__(self, rows: Rows, is_angle: Tensor) -> None:
        columns = rows.states.shape[-1] + rows.inputs.shape[-1]
        self.depth = max(1, min(8, _LAG_COLUMNS // columns, typical_length(rows) // 8, len(rows) // (30 * columns)))
        self.is_angle, self.centre = is_angle, torch.cat([rows.states, rows.inputs], 1).mean(0)
        places = steps_of(rows, self.depth)
        past, moved = self._past(rows, places), state_change(rows.states[places - 1], rows.states[places], is_angle)
        self.motion = least_squares(past, moved, 1e-10)
        self.feedback = least_squares(moved - past @ self.motion, rows.inputs[places] - rows.inputs[places].mean(0))

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Rows with fewer than `depth` before them get values of no meaning."""
        device, rows = rows.time.device, rows.to("cpu")
        places = torch.arange(len(rows))
        x = rows.states[places - 1] + self._past(rows, places) @ self.motion
        return x.to(device), (rows.inputs - state_change(x, rows.states, self.is_angle) @ self.feedback).to(device)

    def _past(self, rows: Rows, places: Tensor) -> Tensor:
        back, n = (places[:, None] - torch.arange(1, self.depth + 1)).clamp(min=0), len(self.is_angle)
        x, u = rows.states[back], rows.inputs[back] - self.centre[n:]
        level, angles = (x[:, 0] - self.centre[:n])[:, ~self.is_angle], x[:, 0, self.is_angle]
        moves = state_change(x[:, 1:], x[:, :-1], self.is_angle)
        return with_constant(level, angles.sin(), angles.cos(), moves.flatten(1), u.flatten(1))
