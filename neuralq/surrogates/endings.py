"""Where a process stops, as far as a log with terminals shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.regression import thin
from neuralq.data.rows import Rows
from neuralq.memory.history import History
from neuralq.memory.scaling import Scaling

_POINTS = 4096


@dataclass(frozen=True)
class Endings:
    """A run has ended where the nearest logged state is one whose step was its last.

    Attributes:
        prices: the logged cost of that step, or NaN at a state from which the process went on.
    """

    scaling: Scaling
    points: Tensor
    prices: Tensor

    @staticmethod
    def of(rows: Rows, is_angle: Tensor) -> "Endings | None":
        if rows.terminal is None or not rows.terminal.any():
            return None
        places = (rows.remaining() > 0).nonzero()[:, 0]
        last = rows.terminal[places + 1]
        # However rare endings are, some are kept.
        kept = torch.cat([thin(len(places), _POINTS), last.nonzero()[:, 0][thin(int(last.sum()), 64)]])
        y, scaling = rows.states[places[kept]], Scaling()
        scaling.calibrate(y, History(), is_angle, torch.zeros_like(y[0]))
        costs = torch.zeros_like(rows.time) if rows.costs is None else rows.costs
        return Endings(scaling, scaling(y).float(), costs[places[kept]].where(last[kept], torch.nan))

    def price(self, y: Tensor) -> Tensor:
        """What it costs to end at these measurements; NaN where the process goes on."""
        nearness = torch.nn.functional.linear(self.scaling(y).float(), self.points, -self.points.square().sum(1) / 2)
        return self.prices[nearness.argmax(-1)]
