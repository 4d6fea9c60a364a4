"""A chunk of a recording: the unit in which data stream through the learners."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """T consecutive rows, of any number of trajectories. Leading dimensions are agents on one clock.

    Attributes:
        time: `[T]`.
        states: `[..., T, n]`.
        inputs: `[..., T, m]`.
        starts: `[T]`, true where a row does not follow on from the one before it.
        number: `[T]`, each row's place in the whole recording.
        costs: `[T]`, the integral of the cost up to the next row, where only samples of it are known.
        terminal: `[T]`, true where the process has stopped, so that the value there is zero.
    """

    time: Tensor
    states: Tensor
    inputs: Tensor
    starts: Tensor
    number: Tensor
    costs: Tensor | None = None
    terminal: Tensor | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return self._map(lambda name, t: t[..., index, :] if name in _SIGNALS else t[index])

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def to(self, device: torch.device | str) -> "Rows":
        return self._map(lambda _, t: t.to(device))

    def agent(self, index: int) -> "Rows":
        """One agent's rows; all of them, where there are no agents."""
        return self._map(lambda name, t: t.reshape(-1, *t.shape[-2:])[index] if name in _SIGNALS else t)

    def select(self, keep: Tensor) -> "Rows":
        """The rows of a mask, with a new trajectory starting after each omission."""
        return replace(self, starts=self.starts | ~keep.roll(1))[keep]

    def ages(self) -> Tensor:
        """How many rows of its own trajectory precede each row here."""
        place = torch.arange(len(self), device=self.time.device)
        return place - torch.where(self.starts, place, 0).cummax(0).values

    @property
    def has_endings(self) -> bool:
        return self.terminal is not None and bool(self.terminal.any())

    def remaining(self) -> Tensor:
        """How many rows of its own trajectory follow each row here."""
        return replace(self, starts=self.starts.roll(-1).flip(0)).ages().flip(0)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        return parts[0]._map(
            lambda name, _: torch.cat([getattr(part, name) for part in parts], -2 if name in _SIGNALS else 0)
        )

    def _map(self, change: Callable[[str, Tensor], Tensor]) -> "Rows":
        changed: dict[str, Any] = {name: change(name, value) for name, value in self.tensors().items()}
        return Rows(**changed)


_SIGNALS = ("states", "inputs")


def overlapping(chunks: Iterable[Rows], carried: int) -> Iterator[tuple[Rows, int]]:
    """Each chunk behind the `carried` rows before it, with the place at which the new rows begin."""
    tail = None
    for chunk in chunks:
        rows = chunk if tail is None else Rows.join([tail, chunk])
        yield rows, len(rows) - len(chunk)
        tail = rows[max(0, len(rows) - carried) :]
