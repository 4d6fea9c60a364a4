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
from neuralq.data.clock import in_seconds
from neuralq.data.readers.columns import BadCell, matches, numbers
from neuralq.data.readers.survey import words
from neuralq.data.readers.table import Request
from neuralq.data.readers.tables import open_table
from neuralq.data.readers.text import Column, Columns, name_columns
from neuralq.data.readers.times import TimeColumn, is_half, joined
from neuralq.data.recording import Recording, Signals, check_outcomes, check_source
from neuralq.data.rows import Rows
from neuralq.errors import InputError


def read_log(
    files: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    inputs: Columns,
    states: Columns | None = None,
    outputs: Columns | None = None,
    disturbances: Columns | None = None,
    time: Column | Sequence[Column] | None = None,
    period: float | None = None,
    hold: bool = True,
    trajectory: Column | None = None,
    rewards: Column | None = None,
    costs: Column | None = None,
    terminals: Column | None = None,
    decimal: str | None = None,
) -> Recording:
    """Read CSV, TSV, xlsx, Parquet, NPZ, MAT or TDMS files. Each file is its own trajectory.

    Args:
        files: paths or glob patterns. Under `torch.distributed` they are shared out among the ranks.
        inputs: the input columns: a list, or a table of name to column. An integer is a position, from 0.
        states: likewise, the full state.
        outputs: in place of `states`, where only a part of the state is measured.
        disturbances: likewise, signals that drive the plant and are measured, but are not ours to command.
        time: the column of times, as numbers or as date-times (which count in seconds); or a date and a time.
        period: in place of `time`, the time between rows.
        hold: a row's input was held until the next row. False: the rows sample a smooth input.
        trajectory: a column whose value changes where a new trajectory begins.
        rewards, costs: a column of either, for the step from each row. It serves where the problem has no cost.
        terminals: a column that is 1 or true where that step ends the process.
        decimal: "." or ",", where the numbers leave it open.
    """
    period = period and in_seconds(period)
    check_source(time, period, states, outputs)
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal is {decimal!r}. Give "." or ",".')
    check_outcomes(rewards, costs, terminals, hold)
    measured, driven = name_columns(states or outputs or [], "x"), name_columns(inputs, "u")
    upsets = name_columns(disturbances or [], "d")
    signals = Signals(list(measured), list(driven), hold, outputs is not None, list(upsets))
    outcomes = {"costs": costs if rewards is None else rewards, "ends": terminals}
    given = {name: column for name, column in outcomes.items() if column is not None}
    columns = [*measured.values(), *driven.values(), *upsets.values(), *given.values()]
    clock = [] if time is None else [time] if isinstance(time, str | int) else list(time)
    request = Request([*columns, *clock, *([] if trajectory is None else [trajectory])], trajectory, decimal)

    def with_outcomes(block: Block) -> Block:
        """They are read as further inputs."""
        driving, found = np.hsplit(block.inputs, [len(signals.driving)])
        named = dict(zip(given, found.T, strict=True))
        if rewards is not None:
            named["costs"] = -named["costs"]
        return replace(block, inputs=driving, **named)

    def rows_of(path: Path) -> Iterator[Rows]:
        blocks = _blocks(path, request, columns, len(measured), clock, period)
        return clean(map(with_outcomes, blocks), path.name, notes, signals.held)

    notes: list[str] = []
    return Recording(signals, map(rows_of, find_files(files)[ranks.rank() :: ranks.count()]), notes=notes, shared=True)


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
    path: Path, request: Request, signals: list[Column], n: int, clock: list[Column], period: float | None
) -> Iterator[Block]:
    """The first `n` of the signals are measured."""
    table = open_table(path, request)
    place = {column: matches(table.header, column)[0] for column in request.columns}
    if len(set(place.values())) < len(request.columns):
        raise InputError(f"{path}: one column is used for two things among {request.columns}. Give each its own.")
    read, last_label, times = 0, "", TimeColumn(table.decimal)
    filled, halves = np.zeros(len(signals), dtype=bool), list[int]()
    try:
        for frame in (each for each in table.frames if not each.empty):
            values = []
            for column in signals:
                values.append(numbers(frame[place[column]], table.decimal))
            if clock:
                column = clock[0]
                halves = halves or _with_other_half(table.header, frame, [place[each] for each in clock])
                stamps = times.seconds(joined(frame, halves))
            else:
                stamps = (read + np.arange(len(frame))) * float(period or 0)
            labels = np.zeros(len(frame))
            if request.label is not None:  # a label written once stands for the rows under it
                labels = frame[place[request.label]].astype(object).ffill().fillna(last_label).to_numpy()
                last_label = labels[-1]
            read += len(frame)
            matrix = np.stack(values, -1)
            filled |= np.isfinite(matrix).any(0)
            # With a clock, an empty row hides nothing: a lost sample shows as a gap in time.
            used = ~(np.isnan(matrix).all(-1) & np.isnan(stamps))
            if used.any():
                yield Block(stamps[used], matrix[used, :n], matrix[used, n:], labels[used])
    except BadCell as error:
        raise InputError(f"{path}, {table.place(read + error.row)}, column {column!r}: {error}.") from None
    if filled.any() and not filled.all():
        raise InputError(f"{path}: the column {signals[filled.argmin()]!r} is empty. Name another, or leave it out.")


def _with_other_half(header: Sequence[object], frame: pd.DataFrame, places: list[int]) -> list[int]:
    """A date before its time of day, even where only one of them was named."""
    halves = {is_half(frame[place]): place for place in places}
    if len(places) == 1 and None not in halves:
        beside = (each for each in (places[0] + 1, places[0] - 1) if each in frame and frame[each].notna().all())
        halves = {is_half(frame[place]): place for place in beside} | halves
        if "time" in halves and {"elapsed", "duration", "runtime"} & set(words(header[halves["time"]])):
            return places
    if {"date", "time"} <= halves.keys():
        return [halves["date"], halves["time"]]
    if len(places) > 1:
        raise BadCell(0, str(frame[places[0]].iloc[0]), "and the other column are not a date and a time of day")
    return places
