"""A guess at what each of a log's columns is for, from its name and its first rows."""

import keyword
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from neuralq.data.readers.columns import BadCell, matches, numbers
from neuralq.data.readers.survey import Kind, is_counter, is_fine, kind_of, time_columns, words
from neuralq.data.readers.table import Request, Table
from neuralq.data.readers.tables import open_table
from neuralq.data.readers.text import Column
from neuralq.data.readers.times import TimeColumn, UnclearClock
from neuralq.errors import InputError

_SETPOINT = r"sp|sv|setp|setpt|setpoint|set point|target|ref|reference|desired|soll(wert)?"
_PROCESS_VALUE = r"pv|process (value|variable)|ist(wert)?"
_OUTPUT = r"op|mv|co(?! ?2)|(controller|pid) out(put)?|manipulated"  # of a controller
_BESIDE_PV = r"cv|out|output"  # a controller's output too, where another column is the process value
_INPUT = r"u|input|torque|force|thrust|volt(age|s)?|heater|valve|pwm|duty|command|cmd|action|control|stell\w*"
_TRAJECTORY = r"^(episode|trajectory|run|trial|batch)( (id|no|nr|number))?$"
_PERIOD = r"ts|dt|period|sampl(e|ing) (time|period|interval)"
_BOOKKEEPING = r"index$|^unnamed|reward|nanosec|nsecs?"
_CODE = r"status|quality|mode|done|terminal|terminated|truncated"  # where it has few values


@dataclass(eq=False)
class Signal:
    """`name` suits a formula, and `column` finds it in the file."""

    name: str
    column: Column
    title: str
    values: np.ndarray
    is_switch: bool

    def is_called(self, pattern: str) -> bool:
        return _is_called(self.title, pattern)

    @property
    def is_percent(self) -> bool:
        """Whether it runs from 0 to 100."""
        is_named = "%" in self.title or self.is_called(_OUTPUT)
        return is_named and np.nanmin(self.values, initial=0) >= 0 and 5 < np.nanmax(self.values, initial=0) <= 100


@dataclass
class Roles:
    time: list[Column] = field(default_factory=list)
    period: float | None = None
    trajectory: Column | None = None
    measured: list[Signal] = field(default_factory=list)
    inputs: list[Signal] = field(default_factory=list)
    tracked: list[Signal] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def guess_roles(log: Path) -> Roles:
    table = open_table(log, Request())
    frame = next(table.frames, pd.DataFrame())
    places, roles = [place for place in range(len(table.header)) if place in frame], Roles()
    clock = time_columns(table.header, frame, table.decimal)
    roles.time = [_column(table, place) for place in clock if len(clock) > 1 or _is_clear(frame[place], table)]
    signals, others = list[Signal](), list(clock)
    for place in (place for place in places if place not in clock):
        kind, title, values = kind_of(frame[place]), str(table.header[place]), np.zeros(0)
        with suppress(BadCell):  # reading the log names the line
            values = numbers(frame[place], table.decimal)
        if _is_called(title, _TRAJECTORY) and 1 < frame[place].nunique() < len(frame) / 3:
            roles.trajectory, others = _column(table, place), [*others, place]
        elif _is_called(title, _PERIOD) and len(np.unique(values[values > 0])) == 1:
            roles.period, others = float(np.nanmax(values)), [*others, place]
        elif kind in (Kind.SIGNAL, Kind.SWITCH) and not _is_bookkeeping(title, values):
            name = _name(title, place, [each.name for each in signals])
            signals.append(Signal(name, _column(table, place), title, values, kind is Kind.SWITCH))
    _share_out(log, signals, roles)
    used = [each.title for each in roles.measured + roles.inputs] + [str(table.header[i]) for i in others]
    roles.unused = [title for title in map(str, table.header) if title and title not in used]
    return roles


def _is_bookkeeping(title: str, values: np.ndarray) -> bool:
    is_code = _is_called(title, _CODE) and len(np.unique(values)) < 10
    return is_code or is_counter(values) or _is_called(title, _BOOKKEEPING)


def _share_out(log: Path, signals: list[Signal], roles: Roles) -> None:
    def called(pattern: str) -> list[Signal]:
        return [each for each in signals if each.is_called(pattern)]

    setpoints = called(_SETPOINT)
    idle = setpoints + called("err|error") * bool(setpoints)
    signals = [each for each in signals if each not in idle and len(np.unique(each.values)) != 1]
    # A spare column with many empty or bad cells would cost the others their rows.
    needed = called(f"{_PROCESS_VALUE}|{_OUTPUT}|{_INPUT}")
    filled = {each: np.isfinite(each.values).sum() for each in signals}
    usual = min((filled[each] for each in needed), default=max(filled.values(), default=0))
    sound = [each for each in signals if each in needed or 2 * filled[each] > usual]
    signals = sound if len(sound) > 1 else signals
    if len(signals) < 2:
        raise InputError(f"{log} has too few columns that vary. A log needs a measured signal and an input.")
    process_values = called(_PROCESS_VALUE)
    # A loop's SP, PV and OP often share a name, such as "heater".
    signals = [each for each in signals if each not in process_values]
    inputs = called(_OUTPUT) or (called(_BESIDE_PV) if process_values else []) or called(_INPUT)
    roles.inputs = inputs if 0 < len(inputs) < len(signals) + len(process_values) else signals[-1:]
    roles.measured = process_values + [each for each in signals if each not in roles.inputs]
    followers = [min(roles.measured, key=lambda each: _distance(each, setpoint)) for setpoint in setpoints]
    tracked = list(dict.fromkeys(process_values or followers))[: len(roles.inputs)]
    if not roles.inputs:
        raise InputError(f"{log} has no column that looks like an input. A log needs one.")
    if tracked and not any(each.is_switch for each in roles.inputs):
        # The other columns of a historian's export may belong to other loops.
        roles.tracked, roles.measured = tracked, tracked if process_values else roles.measured


def _distance(signal: Signal, setpoint: Signal) -> tuple[int, float]:
    """By the words that their names share, and then by their values."""
    shared = len(set(words(signal.title)) & set(words(setpoint.title)))
    if len(signal.values) != len(setpoint.values):
        return -shared, np.inf
    return -shared, float(np.nanmean(np.abs(signal.values - setpoint.values)) / np.nanstd(signal.values))


def _is_called(title: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern}) ?\d*\b", " ".join(words(title))))


def _is_clear(cells: pd.Series, table: Table) -> bool:
    try:
        TimeColumn(table.decimal).seconds(cells.dropna().head(20))
    except BadCell as error:
        return not isinstance(error, UnclearClock)
    return is_fine(cells)


def _column(table: Table, place: int) -> Column:
    title = str(table.header[place])
    return title if title and title != f"column {place}" and matches(table.header, title) == [place] else place


def _name(title: str, place: int, taken: Collection[str]) -> str:
    name = title if title.isidentifier() else "_".join(words(title))
    is_free = name.isidentifier() and not keyword.iskeyword(name) and name not in [*taken, "pi"]
    return name if is_free else f"column_{place}"
