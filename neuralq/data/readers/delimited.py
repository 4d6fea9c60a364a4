"""Text files whose cells are set apart by a mark or by spaces."""

import csv
import importlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from neuralq.data.readers import table
from neuralq.data.readers.columns import BLANKS, as_text, is_number, is_reading, is_stamp, matches
from neuralq.data.readers.header import HEAD_LINES, Grid, decimal_mark, find_header
from neuralq.data.readers.table import Request, Table
from neuralq.data.readers.text import encoding_of
from neuralq.errors import InputError

_PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}  # modules that open them
_SEPARATORS = ["\t", ";", ",", "|", " "]  # a space stands for any run of them
_WIDE = r"\s{2,}|\t"  # where a name or a text has a space in it
_COMMENT_MARK = re.compile(r"^\s*(#+|%+|//) *(?=[^\s,;|])")
_SAMPLE_BYTES = 1 << 18
_SAMPLE_LINES = 100_000  # in which to look for a decimal mark
_SURPLUS = "there are more cells than the header has names. Name each column; with decimal commas, use semicolons."
_ASKEW = "the rows do not line up with the header. Save the file as CSV, with a name for each column."
_UNCLOSED = 'a " opens here, and takes in the rows under it. Close it or remove it.'


def open_text(path: Path, request: Request) -> Table:
    file = _File(path, request)
    return Table(file.header, file.frames(), file.place, file.decimal)


class _File:
    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.open = path, importlib.import_module(_PACKED.get(path.suffix.lower(), "io")).open
        with self.open(path, "rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        if len(sample) == _SAMPLE_BYTES:  # a line's end lies between characters
            sample = sample[: (max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1) // 2 * 2]
        self.encoding = encoding_of(sample, path)
        head = list(itertools.islice(self.lines(), HEAD_LINES))
        grids = {mark: [_split(line, mark) for line in head] for mark in _SEPARATORS}
        grids[" "], spaces = _aligned(head, grids[" "])
        key, self.header, self.first = find_header(path, grids, request.columns)
        self.separator, self.is_spaced = spaces if key == " " else key, key == " "
        body = [cells for cells in grids[key][self.first :] if any(cells)]
        self._line_up(body)
        self.width = max(len(self.header), *map(len, body))
        self.wanted = request.places(self.header)
        self.label = [] if request.label is None else matches(self.header, request.label)
        self.last_due = self._last_due(body) if self.is_spaced else None
        later = (_split(line, key) for line in itertools.islice(self.lines(), HEAD_LINES, _SAMPLE_LINES))
        self.decimal = request.decimal or decimal_mark(path, itertools.chain(body, later), self.wanted, key)

    def lines(self) -> Iterator[str]:
        with self.open(self.path, "rt", encoding=self.encoding, errors="replace") as file:
            yield from (line.lstrip("\ufeff").rstrip("\n") for line in file)

    def place(self, row: int) -> str:
        blank = " \t".replace("" if self.is_spaced else self.separator, "")
        filled = (i for i, line in enumerate(self.lines()) if i >= self.first and line.strip(blank))
        return f"line {next(itertools.islice(filled, row, None), self.first) + 1}"

    def frames(self) -> Iterator[pd.DataFrame]:
        try:
            yield from self._checked_frames()
        except pd.errors.ParserError as error:
            if not (found := re.search(r"in line (\d+)|starting at row (\d+)", str(error))):
                raise InputError(f"{self.path} cannot be read: {error}") from None
            line = self.first + (int(found[1]) if found[1] else int(found[2]) + 1)
            raise InputError(f"{self.path}, line {line}: {_SURPLUS if found[1] else _UNCLOSED}") from None
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each kind of packing has its own
            raise InputError(f"{self.path} is cut short or damaged: {error}. Restore it from a copy.") from None

    def _line_up(self, body: Grid) -> None:
        """Where the header and the rows differ in length, it may be open which name belongs to which column."""
        is_numbered = not self.is_spaced and _counts_rows(body)
        if max(map(len, body)) < len(self.header):
            if re.fullmatch(r"#+|%+|//", first := self.header[0]):
                if is_numbered:
                    raise self._refusal(-1, f"{first} may mark a comment or name a column. Remove or rename it.")
                self.header = self.header[1:]
            elif "" in self.header[1:-1] and self.header[-1]:
                raise self._refusal(0, _ASKEW)
        elif is_numbered and all(any(each[len(self.header) :]) for each in body):
            raise self._refusal(0, _SURPLUS)

    def _checked_frames(self) -> Iterator[pd.DataFrame]:
        short = None
        with (
            self.open(self.path, "rt", encoding=self.encoding, errors="replace") as file,
            self._reader(file) as reader,
        ):
            for frame in reader:
                self._refuse_surplus(frame)
                self._refuse_swallowed(frame)
                for row in self._short(frame):
                    short, frame = row if short is None else short, frame.drop(index=row)
                # Only the last row may be short, as where the logger was stopped.
                if short is not None and (frame.index > short).any():
                    raise self._refusal(
                        short,
                        "a cell is missing, and with spaces between the cells there is no telling which. "
                        "Write NaN in its place, or save the file as CSV.",
                    )
                yield frame

    def _reader(self, file: IO[str]) -> Any:
        for _ in range(self.first):  # pandas would pair up the quotes in a title
            file.readline()
        return pd.read_csv(
            file,
            sep=self.separator,
            decimal=self.decimal if self.separator != "," else ".",
            names=range(self.width + 1),
            dtype=self._kept_as_text(),
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            chunksize=table.FRAME_ROWS,
            **{"engine": "python"} if self.separator == _WIDE else {"low_memory": False},
        )

    def _kept_as_text(self) -> Any:
        return str if self.decimal == "," and self.separator in (",", _WIDE) else dict.fromkeys(self.label, str)

    def _last_due(self, body: Grid) -> int:
        """The last column that every row must fill. Only a note may be left off."""
        full = [cells for cells in body if len(cells) == len(self.header)]
        if not full:
            raise self._refusal(0, _ASKEW)
        is_due = [any(is_reading(cell) or is_stamp(cell) for cell in column) for column in zip(*full, strict=True)]
        return max([i for i, due in enumerate(is_due) if due] + self.wanted)

    def _short(self, frame: pd.DataFrame) -> pd.Index:
        if self.last_due is None:
            return frame.index[:0]
        cells = frame[self.last_due]
        is_noted = self.last_due < len(self.header) - 1 and not pd.api.types.is_numeric_dtype(cells)
        if is_noted:  # a note may have slid into its place
            text = as_text(cells)
            cells = cells.where(text.map(is_reading) | text.map(is_stamp) | text.str.lower().isin(BLANKS))
        return frame.index[cells.isna()]

    def _refuse_surplus(self, frame: pd.DataFrame) -> None:
        named = max(i for i, cell in enumerate(self.header) if cell or i in self.wanted) + 1
        surplus = frame.iloc[:, named:].dropna(axis=1, how="all")
        # Among spaces, a word too many shifts the cells as a number would.
        is_over = surplus.notna() if self.last_due == named - 1 else surplus.map(is_number)
        if (rows := is_over.any(axis=1).to_numpy()).any():
            raise self._refusal(frame.index[rows.argmax()], _SURPLUS)

    def _refuse_swallowed(self, frame: pd.DataFrame) -> None:
        """A note may run over several lines, but not over a row of data."""
        for _, cells in frame.select_dtypes(exclude=["number", "bool"]).items():
            notes = cells[as_text(cells).str.contains("\n", regex=False)]
            for row, note in notes.items():
                lines = [_split(line, " " if self.is_spaced else self.separator) for line in note.split("\n")[1:]]
                if any(len(each) >= len(self.header) - 1 and any(map(is_number, each)) for each in lines):
                    raise self._refusal(row, _UNCLOSED)

    def _refusal(self, row: Any, complaint: str) -> InputError:
        return InputError(f"{self.path}, {self.place(row) if row >= 0 else f'line {self.first}'}: {complaint}")


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.strip().replace("\t", " ")
    line = _COMMENT_MARK.sub("", line) if separator != " " or not re.match(r"(#+|%+|//) ", line) else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _aligned(head: list[str], narrow: Grid) -> tuple[Grid, str]:
    """The cells between spaces, and how pandas should part them. Single spaces would cut "motor current" in two."""
    wide = [re.split(_WIDE, line.strip()) for line in head]
    lower = range(len(head) // 2, len(head))
    is_wide = 2 * sum(len(wide[i]) > 1 for i in lower) > len(lower)
    width = max((len(narrow[i]) for i in lower), default=0)
    cells = [cell for i in lower for cell in wide[i]]
    is_named = any(len(row) == width and not any(map(is_number, row)) for row in narrow)
    is_dated = not is_named and any(re.search(r"\d \d+:\d\d", cell) for cell in cells)
    if is_wide and (is_dated or any(re.search(r"[^\W\d] \w", cell) for cell in cells)):
        return wide, _WIDE
    # In a row of names, whichever parting gives one name to each column.
    fits = [len(mine) != width and len(other) == width for mine, other in zip(narrow, wide, strict=True)]
    return [other if fit else mine for mine, other, fit in zip(narrow, wide, fits, strict=True)], r"\s+"


def _counts_rows(body: Grid) -> bool:
    numbers = [int(cells[0]) for cells in body if cells[0].isdigit()]
    return len(numbers) == len(body) and bool((np.diff(numbers) == 1).all())
