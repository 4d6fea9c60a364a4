"""Logs with a row for each reading: a time, a tag and a value."""

import itertools
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from neuralq.data.readers.columns import BadCell, as_text
from neuralq.data.readers.survey import Kind, kind_of, time_columns, words
from neuralq.data.readers.table import Table
from neuralq.data.readers.times import TimeColumn, joined

_VALUE = {"value", "val", "wert", "reading"}


def widened(table: Table) -> Table:
    """With a column for each tag, if it has tags. Otherwise as it is."""
    if (first := next(table.frames, None)) is None:
        return table
    table = replace(table, frames=itertools.chain([first], table.frames))
    kinds = {place: kind_of(first[place]) for place in range(len(table.header)) if place in first}
    clock = time_columns(table.header, first, table.decimal, in_order=False)
    texts = [place for place, kind in kinds.items() if kind is Kind.TEXT]
    signals = [place for place, kind in kinds.items() if kind is Kind.SIGNAL and place not in clock]
    values = [place for place in kinds if _VALUE & set(words(table.header[place])[-1:])] or signals
    if not clock or len(values) != 1 or not set(texts) - set(values):
        return table
    rows = pd.concat(table.frames)
    tag = max(set(texts) - set(values), key=lambda place: len(rows.drop_duplicates([*clock, place])))
    if len(rows.drop_duplicates([*clock, tag])) < 1.5 * len(rows.drop_duplicates(clock)):
        return replace(table, frames=iter([rows]))
    rows = rows.dropna(subset=[*clock, tag])
    names = as_text(rows[tag])
    rows[tag] = names.groupby(names.str.casefold()).transform("first")
    rows = rows.assign(row=_row_numbers(joined(rows, clock), rows[tag], table.decimal))
    wide = rows.pivot(index="row", columns=tag, values=values[0])[rows[tag].unique()]
    others = rows.drop(columns=[tag, *values]).groupby("row").first()
    shared = [place for place in kinds if place in clock or (place in others and _is_shared(rows, place))]
    frame = pd.concat([others[shared], wide], axis=1, ignore_index=True)
    header = [*(table.header[place] for place in shared), *wide.columns]
    lines = rows.drop_duplicates("row").sort_values("row").index
    return Table(header, iter([frame]), lambda row: f"at the time of {table.place(lines[row])}", table.decimal)


def _row_numbers(stamps: pd.Series, tags: pd.Series, decimal: str) -> pd.Series:
    """In the order of time, and of the runs where time starts again."""
    places, distinct = pd.factorize(stamps)
    time = pd.Series(places, stamps.index)
    with suppress(BadCell):  # reading the log names the line
        time = pd.Series(TimeColumn(decimal).seconds(pd.Series(distinct))[places], stamps.index)
    steps = time.groupby(tags).diff()
    way = 1 if (steps > 0).sum() >= (steps < 0).sum() else -1
    comes_again = time.groupby([tags, time]).cumcount().any()
    run = ((way * steps < 0) & comes_again).groupby(tags).cumsum()
    return time.groupby([run, way * time, time.groupby([tags, run, time]).cumcount()], dropna=False).ngroup()


def _is_shared(rows: pd.DataFrame, place: int) -> bool:
    """Whether a column says the same for every tag, as a trajectory's label does."""
    return bool((rows.groupby("row")[place].nunique() <= 1).all())
