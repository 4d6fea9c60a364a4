"""Rare steps that nothing smooth explains, as at an end stop. Least squares would bend the whole model to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.regression import least_squares, thin

_RARE = 8  # times the error that four rows in five stay below
_GROSS = 0.5  # of the usual motion
_PASSES = 4
_ROWS = 4096


@dataclass(frozen=True)
class Impacts:
    """A regression that they do not move, and the errors beyond which a step is one."""

    weights: Tensor
    limits: Tensor

    @staticmethod
    def among(columns: Tensor, moved: Tensor) -> "Impacts | None":
        """None where there are none."""
        picks = thin(len(moved), _ROWS)
        columns, moved = columns[picks], moved[picks]
        kept = torch.ones_like(picks, dtype=torch.bool)
        for _ in range(_PASSES):
            weights = least_squares(columns[kept], moved[kept])
            usual = (moved - columns @ weights).abs().quantile(0.8, 0)
            impacts = Impacts(weights, (_RARE * usual).maximum(_GROSS * moved[kept].std(0)) + 1e-300)
            before, kept = kept, impacts.spare(columns, moved)
            if torch.equal(before, kept):
                break
        return None if kept.all() else impacts

    def spare(self, columns: Tensor, moved: Tensor) -> Tensor:
        """Which rows are ordinary."""
        return ((moved - columns @ self.weights).abs() <= self.limits).all(1)
