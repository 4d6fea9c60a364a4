"""Logs with a row for each reading: a time, a tag and a value."""

import itertools
import re
from dataclasses import replace

import pandas as pd

from neuralq.data.readers.columns import as_text
from neuralq.data.readers.survey import Kind, kind_of, time_columns
from neuralq.data.readers.table import Table

_VALUE = re.compile(r"(?i)^_?(value|val|wert|reading)\b")


def widened(table: Table) -> Table:
    """With a column for each tag, if it has tags. Otherwise as it is."""
    if (first := next(table.frames, None)) is None:
        return table
    table = replace(table, frames=itertools.chain([first], table.frames))
    kinds = {place: kind_of(first[place]) for place in range(len(table.header)) if place in first}
    clock = time_columns(table.header, first, table.decimal, in_order=False)
    texts = [place for place, kind in kinds.items() if kind is Kind.TEXT]
    signals = [place for place, kind in kinds.items() if kind is Kind.SIGNAL and place not in clock]
    values = [place for place in kinds if _VALUE.match(str(table.header[place]))] or signals
    if not clock or len(values) != 1 or not set(texts) - set(values):
        return table
    rows = pd.concat(table.frames)
    tag = max(set(texts) - set(values), key=lambda place: len(rows.drop_duplicates([*clock, place])))
    if len(rows.drop_duplicates([*clock, tag])) < 1.5 * len(rows.drop_duplicates(clock)):
        return replace(table, frames=iter([rows]))
    rows = rows.dropna(subset=[*clock, tag])
    names = as_text(rows[tag])
    rows[tag] = names.groupby(names.str.casefold()).transform("first")
    # A time that comes again, as in a second run, makes a row of its own.
    again = rows.groupby([*clock, tag]).cumcount()
    rows = rows.assign(row=rows.groupby([again, *clock], sort=False).ngroup())
    wide = rows.pivot(index="row", columns=tag, values=values[0])[rows[tag].unique()]
    others = rows.drop(columns=[tag, *values]).groupby("row").first()
    shared = [place for place in kinds if place in clock or (place in others and _is_shared(rows, place))]
    frame = pd.concat([others[shared], wide], axis=1, ignore_index=True)
    header = [*(table.header[place] for place in shared), *wide.columns]
    lines = rows.drop_duplicates("row").index
    return Table(header, iter([frame]), lambda row: f"at the time of {table.place(lines[row])}", table.decimal)


def _is_shared(rows: pd.DataFrame, place: int) -> bool:
    """Whether a column says the same for every tag, as a trajectory's label does."""
    return bool((rows.groupby("row")[place].nunique() <= 1).all())
