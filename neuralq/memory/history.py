"""A stand-in for the state where only outputs are measured: recent outputs and inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq import limits
from neuralq.data.rows import Rows, overlapping
from neuralq.errors import InputError
from neuralq.problem.formula import wrap


@dataclass(frozen=True)
class History:
    """x = (the measurement, `outputs` earlier measurements, `inputs` earlier inputs), newest first.

    An input delay of d rows takes d earlier inputs. For a log sampled far faster than the plant moves,
    each earlier value is the mean of `spacing` rows.
    """

    outputs: int = 0
    inputs: int = 0
    spacing: int = 1

    def __post_init__(self) -> None:
        if min(self.outputs, self.inputs, self.spacing - 1) < 0 or self.depth > limits.HISTORY_ROWS:
            raise InputError(f"{self} must span from 0 to {limits.HISTORY_ROWS} rows, with a spacing of 1 or more.")

    @property
    def depth(self) -> int:
        """How many earlier rows it needs."""
        return max(self.outputs, self.inputs) * self.spacing

    def names(self, outputs: Iterable[str], inputs: Iterable[str]) -> list[str]:
        earlier = [(outputs, self.outputs), (inputs, self.inputs)]
        return [
            *outputs,
            *(f"{name}[-{i + 1}]" for names, lags in earlier for i in range(lags) for name in names),
        ]

    def stack(self, y: Tensor, past_y: Tensor, past_u: Tensor, is_angle: Tensor) -> Tensor:
        """x from a measurement `[..., n]` and the rows before it, `[..., depth, ·]` with the newest first."""
        now = y[..., None, :]
        change = past_y[..., : self.outputs * self.spacing, :] - now
        earlier = now + torch.where(is_angle, wrap(change), change)
        parts = [(earlier, self.outputs), (past_u[..., : self.inputs * self.spacing, :], self.inputs)]
        means = [each.unflatten(-2, (lags, self.spacing)).mean(-2).flatten(-2) for each, lags in parts if lags]
        return torch.cat([y, *means], -1)

    def apply(self, rows: Rows, is_angle: Tensor, first: int = 0) -> Rows:
        """The rows from `first` on that have a whole history, with x in place of the measurement."""
        if not self.depth:
            return rows[first:]
        ages = rows.ages()
        kept = first + (ages[first:] >= self.depth).nonzero()[:, 0]
        back = kept[:, None] - torch.arange(1, self.depth + 1, device=kept.device)
        x = self.stack(rows.states[..., kept, :], rows.states[..., back, :], rows.inputs[..., back, :], is_angle)
        return replace(rows[kept], states=x, starts=ages[kept] == self.depth)

    def stream(self, chunks: Iterable[Rows], is_angle: Tensor) -> Iterator[Rows]:
        if not self.depth:
            yield from chunks
            return
        for rows, first in overlapping(chunks, self.depth + 1):
            yield self.apply(rows, is_angle, first)
