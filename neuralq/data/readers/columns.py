"""Finding the wanted columns in a table's first rows, and reading their cells as numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from neuralq.data.readers.text import Column

_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_BLANKS = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat"}


class BadCell(Exception):
    """A cell that is no number. `row` counts from the first row of the block."""

    def __init__(self, row: int, text: str, complaint: str) -> None:
        super().__init__(f"{text!r} {complaint}")
        self.row = row


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


def matches(header: Sequence[object], column: Column) -> list[int]:
    """Where a column stands: by position, by its exact name, or else whatever the case and spacing."""
    if isinstance(column, int):
        return [column] if 0 <= column < len(header) else []
    exact = [i for i, cell in enumerate(header) if str(cell).strip() == column]
    return exact or [i for i, cell in enumerate(header) if _plain(str(cell)) == _plain(column)]


def numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """A column as floats, with NaN for an empty cell. `decimal` is the file's decimal mark."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(dtype=float, na_value=np.nan)
    text = _text(cells).str.replace(r"(?i)^false$", "0", regex=True).str.replace(r"(?i)^true$", "1", regex=True)
    if decimal == ",":
        _refuse(
            text,
            text.str.contains(".", regex=False),
            "has a point, but the file has decimal commas. Use one mark",
        )
    values = pd.to_numeric(text.str.replace("−", "-").str.replace(decimal, "."), errors="coerce")
    _refuse(text, values.isna() & ~text.str.lower().isin(_BLANKS), "is not a number. Correct it or empty the cell")
    return values.to_numpy(dtype=float, na_value=np.nan)


def are_dates(cells: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return False
    return bool(_text(cells.dropna().head(20)).str.contains(r"\d:\d|\d[-/]\d+[-/]\d").any())


def nanoseconds(cells: pd.Series) -> pd.Series:
    """Date-times, times of day or durations as nullable integers."""
    if pd.api.types.is_timedelta64_dtype(cells):
        cells = cells + pd.Timestamp(0)
    if not pd.api.types.is_datetime64_any_dtype(cells):
        text = _text(cells).str.replace(r"(?<=:\d\d),", ".", regex=True)
        blank = text.str.lower().isin(_BLANKS)
        # Minutes and seconds, as spreadsheets show them, would be read as hours and minutes.
        _refuse(text, text.str.fullmatch(r"\d+:\d\d\.\d+"), "has no hours. Save the time in seconds")
        iso = text[~blank].str.match(r"\d{4}-").all()
        cells = pd.to_datetime(text.mask(blank), utc=True, errors="coerce", format="ISO8601" if iso else "mixed")
        _refuse(text, cells.isna() & ~blank, "is not a date and time. Correct it or empty the cell")
    return cells.dt.as_unit("ns").astype("int64").astype("Int64").mask(cells.isna())


def _text(cells: pd.Series) -> pd.Series:
    return cells.astype("string").fillna("").str.strip()


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).strip("\"'").casefold()


def _refuse(text: pd.Series, wrong: pd.Series, complaint: str) -> None:
    if wrong.any():
        row = int(wrong.to_numpy(dtype=bool).argmax())
        raise BadCell(row, text.iloc[row], complaint)
