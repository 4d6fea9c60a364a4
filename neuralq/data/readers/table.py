"""What every format is opened as."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from neuralq.data.readers.columns import matches
from neuralq.data.readers.text import Column
from neuralq.errors import InputError

FRAME_ROWS = 65_536


@dataclass(frozen=True)
class Request:
    """The columns that are wanted, which tell the header from any title above it; with none, all of them.

    Attributes:
        label: the one among them that is kept as text.
        decimal: the decimal mark, where the user gave it.
    """

    columns: Sequence[Column] = field(default_factory=list)
    label: Column | None = None
    decimal: str | None = None

    def places(self, header: Sequence[object]) -> list[int]:
        return [place for column in self.columns for place in matches(header, column)]


@dataclass(frozen=True)
class Table:
    """A file's column names, and its rows as frames whose columns are numbered from zero."""

    header: Sequence[object]
    frames: Iterator[pd.DataFrame]
    place: Callable[[int], str] = lambda row: f"row {row + 1}"  # where the user finds data row i
    decimal: str = "."


class MissingColumn(InputError):
    """No header has the names that were asked for."""
