"""Reading log files into a recording."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from neuralq.data import ranks
from neuralq.data.cleaning import Block, clean
from neuralq.data.readers.columns import BadCell, are_dates, matches, nanoseconds, numbers
from neuralq.data.readers.tables import Table, open_table
from neuralq.data.readers.text import Column, Columns, name_columns
from neuralq.data.recording import Recording, Signals, check_outcomes, check_source
from neuralq.errors import InputError


def read_log(
    files: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    inputs: Columns,
    states: Columns | None = None,
    outputs: Columns | None = None,
    disturbances: Columns | None = None,
    time: Column | None = None,
    period: float | None = None,
    hold: bool = True,
    trajectory: Column | None = None,
    rewards: Column | None = None,
    costs: Column | None = None,
    terminals: Column | None = None,
) -> Recording:
    """Read CSV, TSV, xlsx, Parquet, NPZ or MAT files. Each file is its own trajectory.

    Args:
        files: paths or glob patterns. Under `torch.distributed` they are shared out among the ranks.
        inputs: the input columns: a list, or a table of name to column. An integer is a position, from 0.
        states: likewise, the full state.
        outputs: in place of `states`, where only a part of the state is measured.
        disturbances: likewise, signals that drive the plant and are measured, but are not ours to command.
        time: the column of times, as numbers or as date-times (which count in seconds).
        period: in place of `time`, the time between rows.
        hold: a row's input was held until the next row. False: the rows sample a smooth input.
        trajectory: a column whose value changes where a new trajectory begins.
        rewards, costs: a column of either, for the step from each row. It serves where the problem has no cost.
        terminals: a column that is 1 or true where that step ends the process.
    """
    check_source(time, period, states, outputs)
    check_outcomes(rewards, costs, terminals, hold)
    measured, driven = name_columns(states or outputs or [], "x"), name_columns(inputs, "u")
    upsets = name_columns(disturbances or [], "d")
    signals = Signals(list(measured), list(driven), hold, outputs is not None, list(upsets))
    columns = [*measured.values(), *driven.values(), *upsets.values()]
    outcomes = {"costs": costs if rewards is None else rewards, "ends": terminals}
    given = {name: column for name, column in outcomes.items() if column is not None}

    def with_outcomes(block: Block) -> Block:
        """They are read as further inputs."""
        driving, found = np.hsplit(block.inputs, [len(signals.driving)])
        named = dict(zip(given, found.T, strict=True))
        if rewards is not None:
            named["costs"] = -named["costs"]
        return replace(block, inputs=driving, **named)

    notes: list[str] = []
    parts = (
        clean(
            map(with_outcomes, _blocks(path, [*columns, *given.values()], len(measured), time, period, trajectory)),
            path.name,
            notes,
        )
        for path in find_files(files)[ranks.rank() :: ranks.count()]
    )
    return Recording(signals, parts, notes=notes, shared=True)


def find_files(files: str | PathLike[str] | Sequence[str | PathLike[str]]) -> list[Path]:
    paths = []
    for pattern in map(str, [files] if isinstance(files, str | PathLike) else files):
        # A name such as "run [1].csv" is a file before it is a pattern.
        found = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern, recursive=True))
        if not any(Path(name).is_file() for name in found):
            raise InputError(f"No file matches {pattern}. Correct the path; in a config it is relative to the config.")
        paths += [Path(name) for name in found if Path(name).is_file()]
    return list(dict.fromkeys(paths))


def _blocks(
    path: Path, signals: list[Column], n: int, time: Column | None, period: float | None, label: Column | None
) -> Iterator[Block]:
    columns = [*signals, *(column for column in (time, label) if column is not None)]
    table = open_table(path, columns)
    place = {column: _place(path, table, column) for column in columns}
    if len(set(place.values())) < len(columns):
        raise InputError(f"{path}: one column is used for two things among {columns}. Give each its own.")
    read, origin, last_label = 0, None, ""
    try:
        for frame in table.frames:
            if frame.empty:
                continue
            values = []
            for column in signals:
                values.append(numbers(frame[place[column]], table.decimal))
            if time is None:
                stamps = (read + np.arange(len(frame))) * float(period or 0)
            elif are_dates(frame[place[column := time]]):
                ticks = nanoseconds(frame[place[time]])
                origin = ticks.dropna().iloc[0] if origin is None else origin
                stamps = (ticks - origin).to_numpy(dtype=float, na_value=np.nan) / 1e9
            else:
                stamps = numbers(frame[place[time]], table.decimal)
            labels = np.zeros(len(frame))
            if label is not None:  # a label written once stands for the rows under it
                labels = frame[place[label]].astype(object).ffill().fillna(last_label).to_numpy()
                last_label = labels[-1]
            read += len(frame)
            matrix = np.stack(values, -1)
            # With a clock, an empty row hides nothing: a lost sample shows as a gap in time.
            used = ~(np.isnan(matrix).all(-1) & np.isnan(stamps))
            if used.any():
                yield Block(stamps[used], matrix[used, :n], matrix[used, n:], labels[used])
    except BadCell as error:
        raise InputError(f"{path}, {table.place(read + error.row)}, column {column!r}: {error}.") from None
    except pd.errors.ParserError as error:
        raise InputError(f"{path}: {str(error).split('error: ')[-1].strip()}. Correct that line.") from None


def _place(path: Path, table: Table, column: Column) -> int:
    found = matches(table.header, column)
    if len(found) == 1:
        return found[0]
    complaint = f"{len(found)} columns called" if found else "no column"
    listed = ", ".join(map(repr, table.header[:40]))
    raise InputError(f"{path} has {complaint} {column!r}. Its columns are {listed}. Give its name or position.")
