"""A time column as seconds: numbers, durations, times of day, or dates in one order for the whole file."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from neuralq.data.readers.columns import BLANKS, BadCell, as_text, is_stamp, numbers, refuse

_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d),?"
_ORDERS = [r"\3-\2-\1", r"\3-\1-\2", r"\1-\2-\3"]  # the day first, the month, and a year of two digits
_PLAINER = {
    r":(\d)\b": r":0\1",
    r"(:\d\d),(\d)": r"\1.\2",
    r"(:\d\d):(\d{3})\b": r"\1.\2",
    r"(\d[-./]\d+[-./]\d+)[-_,](\d+:)": r"\1 \2",
    r"(?i)([ap])\. ?m\.": r"\1M",
    r" [A-Z]{3,5}$": "",  # a zone; where the clocks change, the jump in time cuts the trajectory
    r"^[^\W\d]+[.,]* (\d+[./-]\d+[./-])": r"\1",  # a weekday
    r"^(\d+:[\d:.]+(?: ?[AaPp][Mm])?),? (.+[./-].+)$": r"\2 \1",  # the time before the date
}
_HALF_DAY = r"(?i) ?[AP]M$"
_DURATION = r"-?(\d+ days?,?( |$))?(\+?\d+:\d\d:\d\d(\.\d+)?)?"


class UnclearClock(BadCell):
    """Stamps that can be read in two ways."""


class TimeColumn:
    """Reads one frame after another. Date-times count from the first."""

    def __init__(self, decimal: str) -> None:
        self.decimal = decimal
        self.origins: dict[str, Any] = dict.fromkeys(_ORDERS)  # for each order that is still possible

    def seconds(self, cells: pd.Series) -> np.ndarray:
        if not are_stamps(cells):
            values = numbers(cells, self.decimal)
            if not 19_000_101e6 < np.nanmax(values, initial=0) < 21_000_101e6:
                return values
            digits = pd.Series(values).map("{:.3f}".format)  # a date and a time, written with no marks
            cells = pd.to_datetime(digits, format="%Y%m%d%H%M%S.%f", errors="coerce")
            if cells.isna().sum() > np.isnan(values).sum():
                return values
        if cells.dtype.kind in "mM":
            return self._elapsed(_ORDERS[0], cells)
        text = as_text(cells)
        sample = text[:: len(text) // 499 + 1]
        for pattern, plain in _PLAINER.items():
            if sample.str.replace(pattern, plain, regex=True).ne(sample).any():
                text = text.str.replace(pattern, plain, regex=True)
        text = text.mask(text.str.lower().isin(BLANKS))
        has_dates = text.str.match(_DATE).any()
        readings = {order: _parsed(text, order) for order in list(self.origins)[: None if has_dates else 1]}
        unread = {order: stamps.isna() & text.notna() for order, stamps in readings.items()}
        refuse(text, min(unread.values(), key=pd.Series.sum), "is not a date and time. Correct it or empty the cell")
        times = {order: self._elapsed(order, stamps) for order, stamps in readings.items() if not unread[order].any()}
        best = min(times.values(), key=_unevenness)
        if has_dates:
            self.origins = {key: self.origins[key] for key in times if np.array_equal(times[key], best, equal_nan=True)}
        return best

    def _elapsed(self, order: str, stamps: pd.Series) -> np.ndarray:
        if self.origins[order] is None and stamps.notna().any():
            self.origins[order] = stamps.dropna().iloc[0]
        if self.origins[order] is None:
            return np.full(len(stamps), np.nan)
        return (stamps - self.origins[order]).dt.total_seconds().to_numpy()


def are_stamps(cells: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return False
    first = cells.dropna().head(20)
    return cells.dtype.kind in "mM" or 2 * sum(map(is_stamp, first)) > len(first)


def is_half(cells: pd.Series) -> str | None:
    """Whether a column holds only the "date", or only the "time" of day."""
    if not are_stamps(cells):
        return None
    text = _dates(cells.dropna().head(200))
    if not text.str.contains(":").any():
        return "date"
    return "time" if text.str.fullmatch(r"(?i)[\d:.,]+ ?([AP]M)?").all() else None


def joined(frame: pd.DataFrame, places: list[int]) -> pd.Series:
    """The time column, or a date and a time of day as one. A date stands for any empty cells under it."""
    if len(places) == 1:
        return frame[places[0]]
    dates, times = frame[places[0]].ffill(), frame[places[1]]
    return (_dates(dates) + " " + as_text(times)).mask(dates.isna() | times.isna())


def _dates(cells: pd.Series) -> pd.Series:
    """A spreadsheet holds a date as its midnight."""
    return as_text(cells).str.replace(" 00:00:00", "")


def _parsed(text: pd.Series, order: str) -> pd.Series:
    """With NaT where a cell does not fit."""
    known = text.dropna().head(20)
    if len(known) and known.str.contains(_HALF_DAY).all():  # pandas reads these a hundred times more slowly
        plain = text.str.replace(_HALF_DAY, "", regex=True).str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
        hours = text.str.contains(r"(?i)PM$").astype("Int64") - text.str.contains(r"(?:^| )12:").astype("Int64")
        return _parsed(plain, order) + pd.to_timedelta(12 * hours.astype(float), "h")
    if known.str.fullmatch(r"\d+:\d\d").all():
        raise UnclearClock(
            int(text.notna().argmax()),
            known.iloc[0],
            "could be hours and minutes, or minutes and seconds. Give period, with the oldest row first",
        )
    if known.str.fullmatch(r"\d+:\d\d(\.\d+)?").all():  # a spreadsheet's minutes and seconds
        text, known = "0:" + text, "0:" + known
    if known.str.fullmatch(_DURATION).all():
        return pd.to_timedelta(text.where(text.str.fullmatch(_DURATION)), errors="coerce")
    if known.str.match(_DATE).any():
        text = text.where(text.str.match(_DATE)).str.replace(_DATE, order, regex=True)
        text = text.str.replace(r"^(\d\d)-", r"20\1-", regex=True)
        text = text.where(text.str.match(r"\d{4}-(0?[1-9]|1[0-2])-\d\d?(?!\d)"))  # or the parser would swap them back
    read = partial(pd.to_datetime, utc=True, errors="coerce")
    if (known := text.dropna().head(20)).str.fullmatch(r"\d{4}[-/][-\d T:.+/Z]*").all():
        return read(text, format="ISO8601")
    stamps = read(text, format=guess_datetime_format(known.iloc[0]) or "mixed").dt.as_unit("us")
    return stamps.fillna(read(text[stamps.isna()], format="mixed"))  # as where only some have a fraction


def _unevenness(time: np.ndarray) -> float:
    """Read in the wrong order, dates leap by months."""
    steps = np.abs(np.diff(time[np.isfinite(time)]))
    return float(np.abs(steps / np.median(steps[steps > 0]) - 1).mean()) if steps.any() else 0.0
