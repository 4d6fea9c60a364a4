"""Opening a log file of any supported format as a stream of frames."""

import csv
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuralq.data.readers.columns import is_number, matches
from neuralq.data.readers.text import Column, encoding_of
from neuralq.errors import InputError, import_extra

_FRAME_ROWS = 65_536
_HEAD_LINES = 500
_SEPARATORS = [
    "\t",
    ";",
    ",",
    "|",
    " ",
    "  ",
]  # one space stands for any run; two keep names with a space whole
_COMMENT_MARK = re.compile(r"^\s*(#+|%+|//)\s*(?=[^\s,;])")


@dataclass(frozen=True)
class Table:
    """A file's column names, and its rows as frames whose columns are numbered from zero."""

    header: Sequence[object]
    frames: Iterator[pd.DataFrame]
    place: Callable[[int], str]  # where the user finds data row i
    decimal: str = "."


def open_table(path: Path, columns: Sequence[Column]) -> Table:
    """The table that holds `columns`. Their names tell the header from any title above it."""
    readers = {
        ".xlsx": _sheet,
        ".xls": _sheet,
        ".ods": _sheet,
        ".parquet": _parquet,
        ".npz": _npz,
        ".mat": _mat,
    }
    try:
        return readers.get(path.suffix.lower(), _text)(path, columns)
    except InputError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise InputError(f"{path} cannot be read: {error}. Save it again, as CSV if need be.") from error


def _text(path: Path, columns: Sequence[Column]) -> Table:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(1 << 18), path)

    def lines() -> Iterator[str]:
        with path.open(encoding=encoding, errors="replace") as file:
            yield from (line.lstrip("\ufeff").rstrip("\n") for line in file)

    head = list(itertools.islice(lines(), _HEAD_LINES))
    grids = {mark: [_split(line, mark) for line in head] for mark in _SEPARATORS}
    separator, header, first = _find_header(path, grids, columns)
    body = [cells for cells in grids[separator][first:] if any(cells)]
    width = max(len(header), *(len(cells) for cells in body))
    wanted = [place for column in columns for place in matches(header, column)] or range(width)
    decimal = _decimal_mark(path, [cells[i] for cells in body for i in wanted if i < len(cells)], separator)

    def place(row: int) -> str:
        filled = (i for i, line in enumerate(lines()) if i >= first and line.strip(" \t".replace(separator[0], "")))
        return f"line {next(itertools.islice(filled, row, None), first) + 1}"

    def frames() -> Iterator[pd.DataFrame]:
        named = max(i for i, cell in enumerate(header) if cell or i in wanted) + 1
        with pd.read_csv(
            path,
            sep=r"\s+" if separator[0] == " " else separator,
            decimal=decimal if separator != "," else ".",
            encoding=encoding,
            encoding_errors="replace",
            skiprows=first,
            names=range(width + 1),
            skipinitialspace=True,
            low_memory=False,
            chunksize=_FRAME_ROWS,
        ) as reader:
            for frame in reader:
                surplus = frame.iloc[:, named:].dropna(axis=1, how="all").map(is_number).any(axis=1).to_numpy()
                if surplus.any():
                    raise InputError(
                        f"{path}, {place(frame.index[surplus.argmax()])}: there are more cells than the header "
                        "has names. Name every column; with decimal commas, separate the cells by semicolons."
                    )
                yield frame

    return Table(header, frames(), place, decimal)


def _split(line: str, separator: str) -> list[str]:
    line = _COMMENT_MARK.sub("", line)
    if separator == "  ":
        return re.split(r"\s{2,}|\t", line.strip())
    line = line.strip().replace("\t", " ") if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(path: Path, grids: dict[str, Any], columns: Sequence[Column]) -> tuple[str, list[str], int]:
    """Among ways to see the first rows, the one with the columns: its key, header and first data row."""
    names = [column for column in columns if isinstance(column, str)]
    nearest: tuple[float, list[str]] = (0, [])
    candidates = []
    for key, grid in grids.items():
        for row, cells in enumerate(grid):
            found = sum(bool(matches(cells, name)) for name in names)
            if names and found == len(names):
                first = _first_data_row(grid, row + 1, [matches(cells, name)[0] for name in names])
                # Single spaces would cut a name such as "motor current" in two, and shift the columns.
                if first is not None and (key != " " or len(cells) == max(map(len, grid[first:]))):
                    candidates.append((first - row, key, cells, first))
                nearest = (found + 1, cells)
            elif len(cells) > 1 and any(cells) and not any(map(is_number, cells)):
                nearest = max(nearest, (found + 1 - 1 / (1 + len(cells)), cells), key=lambda each: each[0])
        if not names and (headless := _headless(grid, columns)):
            return key, *headless
    if candidates:
        return min(candidates, key=lambda each: each[0])[1:]
    missing = [repr(column) for column in columns if not matches(nearest[1], column)]
    if not any(any(map(is_number, cells)) for grid in grids.values() for cells in grid):
        raise InputError(f"{path} holds no rows of numbers. Check that it is the right file.")
    if not missing:
        raise InputError(f"{path}: the rows of numbers do not line up with the header. Save it as CSV.")
    if not nearest[1]:
        raise InputError(
            f"{path} has no header with {', '.join(missing)}. Give the columns by position, from 0, "
            "as in states = { angle = 1 }."
        )
    listed = ", ".join(repr(cell) for cell in nearest[1][:40] if cell)
    raise InputError(f"{path} has no column {', '.join(missing)}. Its columns are {listed}. Correct the name.")


def _first_data_row(grid: list[list[str]], begin: int, places: Sequence[int]) -> int | None:
    """Skips units and rules under the header."""
    for row in range(begin, len(grid)):
        if sum(is_number(grid[row][i]) for i in places if i < len(grid[row])) > (len(places) > 2):
            return row
    return None


def _headless(grid: list[list[str]], columns: Sequence[Column]) -> tuple[list[str], int] | None:
    """For columns by position, or with none asked for: the first row of numbers, and any names above it."""
    for row, cells in enumerate(grid):
        if sum(map(is_number, cells)) >= max(2, len(columns) - 1) and all(matches(cells, c) for c in columns):
            above = [each for each in grid[:row] if sum(map(bool, each)) >= sum(map(bool, cells))]
            return (above[0] if above and not columns else [f"column {i}" for i in range(len(cells))]), row
    return None


def _decimal_mark(path: Path, cells: list[str], separator: str) -> str:
    commas = [cell for cell in cells if "," in cell and is_number(cell)]
    points = [cell for cell in cells if "." in cell and is_number(cell)]
    if len(commas) <= len(points):
        return "."
    if separator != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(
            f"{path}: the comma in {commas[0]!r} may mark decimals or thousands. Save it with decimal points."
        )
    return ","


def _sheet(path: Path, columns: Sequence[Column]) -> Table:
    import_extra("python_calamine", "tables")
    sheets = pd.read_excel(path, sheet_name=None, header=None, engine="calamine")
    grids = {
        name: [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.head(_HEAD_LINES).to_numpy()]
        for name, frame in sheets.items()
    }
    name, header, first = _find_header(path, grids, columns)
    twins = [other for other, grid in grids.items() if header in grid]
    if len(twins) > 1:
        raise InputError(f"{path}: the sheets {', '.join(twins)} all hold these columns. Save each as its own file.")
    decimal = _decimal_mark(path, [cell for cells in grids[name][first:] for cell in cells], ";")
    frame = sheets[name].iloc[first:].infer_objects()
    return Table(header, iter([frame]), lambda row: f"sheet {name!r}, row {first + row + 1}", decimal)


def _parquet(path: Path, columns: Sequence[Column]) -> Table:
    file = import_extra("pyarrow.parquet", "tables").ParquetFile(path)
    header = file.schema_arrow.names
    frames = (batch.to_pandas(ignore_metadata=True) for batch in file.iter_batches(_FRAME_ROWS))
    return Table(header, (frame.set_axis(range(len(header)), axis=1) for frame in frames), _row)


def _npz(path: Path, columns: Sequence[Column]) -> Table:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an NPZ archive. Write it with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:
        return _arrays(path, dict(archive), columns)


def _mat(path: Path, columns: Sequence[Column]) -> Table:
    import scipy.io

    if scipy.io.matlab.matfile_version(path)[0] == 2:
        raise InputError(f"{path} is a version 7.3 MAT file. In MATLAB, save it again with the option -v7.")
    variables = scipy.io.loadmat(path, simplify_cells=True)
    fields = {key: field for each in variables.values() if isinstance(each, dict) for key, field in each.items()}
    return _arrays(path, fields | variables, columns)


def _arrays(path: Path, arrays: dict[str, Any], columns: Sequence[Column]) -> Table:
    """Vectors are columns under their own names; a matrix x gives x[0], x[1], and so on."""
    series: dict[str, np.ndarray] = {}
    for name, value in arrays.items():
        array: Any = np.squeeze(value) if isinstance(value, np.ndarray) else np.empty(())
        if array.dtype.names:
            series |= {field: array[field] for field in array.dtype.names}
        elif array.ndim == 1:
            series[name] = array
        elif array.ndim == 2:
            by_column = array.T if array.shape[0] >= array.shape[1] else array
            series |= {f"{name}[{i}]": column for i, column in enumerate(by_column)}
    header = list(series)
    wanted = [header[i] for column in columns for i in matches(header, column)]
    if len({len(series[name]) for name in wanted}) > 1:
        lengths = ", ".join(f"{name} has {len(series[name])}" for name in wanted)
        raise InputError(f"{path}: the arrays differ in length ({lengths}). Give each one value for each time.")
    frame = pd.DataFrame({header.index(name): series[name] for name in wanted})
    return Table(header, iter([frame]), _row)


def _row(row: int) -> str:
    return f"row {row + 1}"
