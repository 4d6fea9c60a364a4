"""A memory of recent outputs and inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from neuralq import limits
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.memory.memory import Memory
from neuralq.problem.formula import wrap

_RECALLED = 1 << 20  # earlier rows at a time
_COPIES = 6  # of the states that learning holds at once


@dataclass(frozen=True)
class History(Memory):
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
        return max(self.outputs, self.inputs) * self.spacing

    def width(self, n: int, m: int) -> int:
        return self.depth * (n + m)

    def names(self, outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
        earlier = [(outputs, self.outputs), (inputs, self.inputs)]
        return [
            *outputs,
            *(f"{name}[-{i + 1}]" for names, lags in earlier for i in range(lags) for name in names),
        ]

    def written(
        self, outputs: Sequence[str], inputs: Sequence[str], angles: Mapping[str, str], digits: int
    ) -> tuple[list[str], list[str]]:
        def earlier(name: str, lag: int) -> str:
            rows = [f"{name}[-{lag * self.spacing + 1 + i}]" for i in range(self.spacing)]
            rows = [f"({angles[name]} + wrap({each} - {name}))" for each in rows] if name in angles else rows
            return f"(({' + '.join(rows)})/{self.spacing})" if self.spacing > 1 else rows[0]

        blocks = [(outputs, self.outputs), (inputs, self.inputs)]
        past = [earlier(name, lag) for names, lags in blocks for lag in range(lags) for name in names]
        return [*(angles.get(name, name) for name in outputs), *past], []

    def state(self, y: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        if not self.depth:
            return y
        past, now, n = kept.unflatten(-1, (self.depth, -1)), y[..., None, :], y.shape[-1]
        change = past[..., : self.outputs * self.spacing, :n] - now
        earlier = now + torch.where(is_angle, wrap(change), change)
        parts = [(earlier, self.outputs), (past[..., : self.inputs * self.spacing, n:], self.inputs)]
        means = [each.unflatten(-2, (lags, self.spacing)).mean(-2).flatten(-2) for each, lags in parts if lags]
        return torch.cat([y, *means], -1)

    def keep(self, x: Tensor, u: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        if not self.depth:
            return kept
        n = is_angle.shape[0]
        return torch.cat([x[..., :n], u, kept[..., : -n - u.shape[-1]]], -1)

    def at_rest(self, y: Tensor, u: Tensor, is_angle: Tensor) -> Tensor:
        return torch.cat([y, u], -1).tile(self.depth)

    def recall(self, rows: Rows, places: Tensor, is_angle: Tensor) -> Tensor:
        back = torch.arange(1, self.depth + 1, device=places.device).minimum(rows.ages()[places, None])
        return torch.cat([rows.states, rows.inputs], -1)[..., places[:, None] - back, :].flatten(-2)

    def follow(self, rows: Rows, is_angle: Tensor, carried: Rows | None = None) -> tuple[Rows, Rows]:
        first, rows = (0, rows) if carried is None else (len(carried), Rows.join([carried, rows]))
        ages = rows.ages()
        places = first + (ages[first:] >= self.depth).nonzero()[:, 0]
        y, width = rows.states[..., places, :], rows.states.shape[-1] * (1 + self.outputs) + self.inputs
        limits.require_memory(_COPIES * y[..., :1].nbytes * width, str(self), "Keep fewer values, with a wider spacing")
        # In pieces, since with a spacing far more is recalled than is kept.
        pieces = places.split(_RECALLED // (1 + self.depth))
        x = torch.cat(
            [self.state(rows.states[..., each, :], self.recall(rows, each, is_angle), is_angle) for each in pieces], -2
        )
        whole = replace(rows[places], states=x, starts=ages[places] == self.depth)
        return whole, rows[max(0, len(rows) - self.depth - 1) :]

    def describe(self) -> dict[str, Any]:
        return {"name": "History", **asdict(self)}
