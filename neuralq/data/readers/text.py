"""What a log and a config have in common, with no heavy imports: text encodings, and names for columns."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import charset_normalizer

from neuralq.errors import InputError

Column = str | int
Columns = Sequence[Column] | Mapping[str, Column]
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def encoding_of(sample: bytes, path: Path) -> str:
    # Rows of numbers give it no language to go by, and what is valid as UTF-8 seldom is by chance.
    fitting = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0)
    guess = min(fitting, key=lambda each: each.encoding == "cp1252", default=None)
    if guess is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return guess.encoding


def name_columns(columns: Columns, letter: str) -> dict[str, Column]:
    """Name to column. A column given by position alone is called x1, x2, and so on."""
    if isinstance(columns, Mapping):
        return dict(columns)
    columns = [columns] if isinstance(columns, str) else columns
    named = {(f"{letter}{i + 1}" if isinstance(column, int) else column): column for i, column in enumerate(columns)}
    if len(named) < len(columns):
        raise InputError(f"A column is listed twice in {list(columns)}. List each once.")
    return named
