"""Finding a column among a table's names, and reading its cells as numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from neuralq.data.readers.text import Column

_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_STAMP = re.compile(r"(?<![^\W\dT])\d:\d|(^|\s)\d{1,4}[-/.](\d\d?|[A-Za-z]{3,9})[-/.](\d\d?|\d{4})$|^\d+ days?\b")
STATES = {"false": "0", "true": "1", "off": "0", "on": "1", "no": "0", "yes": "1"}
# What spreadsheets and historians write in place of a reading.
BLANKS = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "#value!", "#div/0!"}
BLANKS |= {"bad", "bad input", "no data", "i/o timeout", "comm fail", "scan off", "shutdown", "calc failed"}
BLANKS |= {"inf", "-inf", "-1.#ind", "1.#qnan", "#na", "#n/a n/a"}


class BadCell(Exception):
    """A cell that cannot be read. `row` counts from the first row of the frame."""

    def __init__(self, row: int, text: str, complaint: str) -> None:
        super().__init__(f"{text!r} {complaint}")
        self.row = row


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


def is_stamp(cell: object) -> bool:
    return bool(_STAMP.search(str(cell))) and sum(map(str.isalpha, str(cell))) < 26


def is_reading(cell: str) -> bool:
    return is_number(cell) or cell.lower() in STATES


def matches(header: Sequence[object], column: Column) -> list[int]:
    """Where a column stands: by position; by its exact name; whatever the case and spacing; or after a dot."""
    if isinstance(column, int):
        return [column] if 0 <= column < len(header) else []
    wanted, names = _plain(column), [str(cell).strip() for cell in header]
    return (
        [i for i, name in enumerate(names) if name == column]
        or [i for i, name in enumerate(names) if _plain(name) == wanted]
        or [i for i, name in enumerate(names) if _plain(name).endswith(f".{wanted}") and not is_number(name)]
    )


def numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """A column as floats, with NaN for an empty cell. `decimal` is the file's decimal mark."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(dtype=float, na_value=np.nan)
    written, other = as_text(cells), ",."[decimal == ","]
    text = written.str.lower().replace(STATES).str.replace("−", "-")
    grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{other}' ]\d{{3}})+([{decimal}]\d*)?")
    has_decimals = text.str.contains(decimal, regex=False)
    # Among numbers with decimals, a lone 1,234 may be a slip of the hand.
    if (grouped & has_decimals).any() or not has_decimals.any():
        text = text.mask(grouped, text.str.replace(f"[{other}' ]", "", regex=True))
    if decimal == ",":
        refuse(written, text.str.contains(r"\d\.\d"), "has a point, but the file has decimal commas. Use one mark")
    values = pd.to_numeric(text.str.replace(decimal, "."), errors="coerce")
    refuse(written, values.isna() & ~text.isin(BLANKS), "is not a number. Correct it or empty the cell")
    return values.to_numpy(dtype=float, na_value=np.nan)


def as_text(cells: pd.Series) -> pd.Series:
    return cells.astype("string").fillna("").str.strip()


def refuse(text: pd.Series, wrong: pd.Series, complaint: str) -> None:
    if wrong.any():
        row = int(wrong.to_numpy(dtype=bool).argmax())
        raise BadCell(row, text.iloc[row], complaint)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).lstrip("#%/").strip("\"'").casefold()
