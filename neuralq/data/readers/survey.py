"""What a log's columns hold, judged from their first rows."""

import enum
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from neuralq.data.readers.columns import BLANKS, STATES, BadCell, as_text, is_number, numbers
from neuralq.data.readers.times import are_stamps, is_half

_TIME = {"t", "time", "timestamp", "datetime", "stamp", "elapsed", "zeit", "temps", "tiempo", "tempo", "tijd", "tout"}
_TIME |= {
    "seconds",
    "second",
    "secs",
    "sec",
    "s",
    "millis",
    "ms",
    "micros",
    "us",
    "ns",
    "minutes",
    "min",
    "hours",
    "epoch",
}
_SAMPLE = 2000


class Kind(enum.Enum):
    EMPTY, TEXT, STAMP, SWITCH, SIGNAL = range(5)


def kind_of(cells: pd.Series) -> Kind:
    text = as_text(cells.dropna().head(_SAMPLE)).str.lower()
    text = text[~text.isin(BLANKS)]
    if len(text) < max(2, min(len(cells), _SAMPLE) / 100):
        return Kind.EMPTY
    if are_stamps(cells):
        return Kind.STAMP
    if text.isin(STATES).all():
        return Kind.SWITCH
    return Kind.SIGNAL if text.map(is_number).mean() > 0.5 else Kind.TEXT


def words(name: object) -> list[str]:
    """Those of a column's name in plain lower case, without its unit."""
    bare = re.sub(r"(?<=.)\s*[(\[]\D.*", "", str(name))
    parted = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare).casefold())
    return re.findall(r"[^\W_]+", "".join(each for each in parted if not unicodedata.combining(each)))


def time_columns(header: Sequence[object], frame: pd.DataFrame, decimal: str, in_order: bool = True) -> list[int]:
    """The place of the time, or those of a date and a time of day; or none."""
    kinds = {place: kind_of(frame[place]) for place in range(len(header)) if place in frame}
    halves = {is_half(frame[place]): place for place in reversed(kinds) if kinds[place] is Kind.STAMP}
    if None not in halves and len(halves) == 2:
        return [halves["date"], halves["time"]]
    # Stamps come before numbers that are named like time, and those before any that merely rise evenly.
    ranks = {
        place: (0 if half != "date" and (is_fine(frame[place]) or not in_order) else 3, 0.0)
        for half, place in halves.items()
    }
    for place in (place for place, kind in kinds.items() if kind is Kind.SIGNAL):
        with suppress(BadCell):
            values = numbers(frame[place].dropna(), decimal)
            steps = np.diff(values[np.isfinite(values)])
            if not len(steps := steps[steps != 0]):
                continue
            unevenness = float(np.abs(np.abs(steps) / np.median(np.abs(steps)) - 1).clip(0, 1).mean())
            named = _TIME & set(words(header[place]))
            is_named = named and (named != {"t"} or unevenness < 0.2 or header[place] == "t")  # T may be a temperature
            if is_named and max((steps > 0).mean(), (steps < 0).mean()) > 0.8:
                ranks[place] = (1 if is_fine(frame[place]) or not in_order else 2, unevenness)
            elif in_order and is_counter(values) and steps[0] != 1:
                ranks[place] = (4, 0.0)
    return [min(ranks, key=ranks.__getitem__)] if ranks else []


def is_fine(cells: pd.Series) -> bool:
    """Whether most rows have a time of their own."""
    return bool(cells.ne(cells.shift()).mean() > 0.5)


def is_counter(values: np.ndarray) -> bool:
    """Whether it rises by the same amount in nearly every row."""
    steps = np.diff(values[np.isfinite(values)])
    usual = np.median(steps) if len(steps) else 0
    return bool(usual and (np.abs(steps - usual) < 0.02 * abs(usual)).mean() > 0.9)
