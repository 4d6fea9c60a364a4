"""Opening a log file of any supported format as a stream of frames."""

from pathlib import Path

import pandas as pd

from neuralq.data.readers import table
from neuralq.data.readers.arrays import open_mat, open_npz, open_tdms
from neuralq.data.readers.columns import matches
from neuralq.data.readers.delimited import open_text
from neuralq.data.readers.header import HEAD_LINES, decimal_mark, find_header
from neuralq.data.readers.table import MissingColumn, Request, Table
from neuralq.data.readers.tags import widened
from neuralq.errors import InputError, import_extra


def open_table(path: Path, request: Request) -> Table:
    """The table that holds the columns. They may be the tags of a log with a row for each reading."""
    readers = dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _sheet)
    readers |= {".parquet": _parquet, ".npz": open_npz, ".mat": open_mat, ".tdms": open_tdms}
    read = readers.get(path.suffix.lower(), open_text)
    try:
        try:
            found = read(path, request)
            _require(path, found, request)
            return found if request.columns else widened(found)
        except MissingColumn:
            plain = read(path, Request(decimal=request.decimal))
            if (found := widened(plain)).header is plain.header:
                raise
        _require(path, found, request)
        return found
    except InputError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise InputError(f"{path} cannot be read: {error}. Save it again, as CSV if need be.") from error


def _require(path: Path, found: Table, request: Request) -> None:
    for column in request.columns:
        if len(places := matches(found.header, column)) > 1:
            listed = ", ".join(repr(found.header[place]) for place in places)
            raise InputError(
                f"{path} has {len(places)} columns called {column!r}: {listed}. Give one in full, or its position."
            )
        if not places:
            listed = ", ".join(map(repr, found.header[:40]))
            raise MissingColumn(f"{path} has no column {column!r}. Its columns are {listed}. Correct the name.")


def _sheet(path: Path, request: Request) -> Table:
    import_extra("python_calamine", "tables")
    options = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
    sheets = pd.read_excel(path, sheet_name=None, engine="calamine", **options)
    grids = {
        name: [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.head(HEAD_LINES).to_numpy()]
        for name, frame in sorted(sheets.items(), key=lambda each: -len(each[1]))
    }
    name, header, first = find_header(path, grids, request.columns)
    twins = [other for other, grid in grids.items() if header in grid]
    if len(twins) > 1:
        raise InputError(f"{path}: the sheets {', '.join(twins)} all hold these columns. Save each as its own file.")
    frame = sheets[name].iloc[first:].reset_index(drop=True).infer_objects()
    # A number that the sheet holds as one has no mark.
    typed = ([cell if isinstance(cell, str) else "" for cell in row] for row in frame.head(HEAD_LINES).to_numpy())
    decimal = request.decimal or decimal_mark(path, typed, request.places(header), ";")
    return Table(header, iter([frame]), lambda row: f"sheet {name!r}, row {first + row + 1}", decimal)


def _parquet(path: Path, request: Request) -> Table:
    file = import_extra("pyarrow.parquet", "tables").ParquetFile(path)
    header = file.schema_arrow.names
    frames = (batch.to_pandas(ignore_metadata=True) for batch in file.iter_batches(table.FRAME_ROWS))
    return Table(header, (frame.set_axis(range(len(header)), axis=1) for frame in frames))
