"""Turning raw columns into trajectories: cut at gaps, never bridged, with a count of what is left out."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuralq.data.clock import longest_step, unrounded
from neuralq.data.glitches import bad_readings
from neuralq.data.rows import Rows
from neuralq.errors import InputError

_CONFLICT = "time stamps repeated with other values cut the trajectory"


@dataclass(frozen=True)
class Block:
    """Consecutive raw rows. Missing numbers are NaN; a change of label begins a new trajectory.

    Attributes:
        costs: of the step from each row.
        ends: 1 where that step ends the process, and 0 elsewhere.
    """

    time: np.ndarray
    states: np.ndarray
    inputs: np.ndarray
    labels: np.ndarray
    costs: np.ndarray | None = None
    ends: np.ndarray | None = None

    def __getitem__(self, index: slice | np.ndarray) -> "Block":
        given = {name: each for name, each in vars(self).items() if each is not None}
        return Block(**{name: each[..., index, :] if each.ndim > 1 else each[index] for name, each in given.items()})

    @property
    def signals(self) -> np.ndarray:
        return np.concatenate([self.states, self.inputs], -1)

    def is_whole(self) -> np.ndarray:
        cells = np.isfinite(self.signals).all(-1).reshape(-1, len(self.time))
        others = [np.isfinite(each) for each in (self.time, self.costs, self.ends) if each is not None]
        return cells.all(0) & np.all(others, 0)


def clean(blocks: Iterable[Block], source: str, notes: list[str], held: Sequence[str]) -> Iterator[Rows]:
    """Clean one file's or one array's blocks, appending to `notes` what was left out or cut.

    `held` names the leading inputs, if they last from row to row.
    """
    cleaner = _Cleaner(source, held)
    for block in _oldest_first(iter(blocks)):
        if (rows := cleaner.clean(block)) is not None:
            yield rows
    if (conflicts := cleaner.counts[_CONFLICT]) > 0.2 * cleaner.total:
        raise InputError(
            f"{source}: {conflicts:,} of {cleaner.total:,} rows repeat the time of the row before with other "
            "values. If the clock is too coarse, give period in place of time; if trajectories are "
            "interleaved, sort the rows by trajectory."
        )
    notes.extend(f"{source}: {count:,} {what}." for what, count in cleaner.counts.items() if count)


def _oldest_first(blocks: Iterator[Block]) -> Iterable[Block]:
    if (first := next(blocks, None)) is None:
        return []
    steps, blocks = np.diff(first.time), itertools.chain([first], blocks)
    if (steps < 0).sum() > 3 * (steps > 0).sum():
        return [each[::-1] for each in blocks][::-1]
    return blocks


class _Cleaner:
    """What one block hands on to the next."""

    def __init__(self, source: str, held: Sequence[str]) -> None:
        self.source, self.held, self.counts = source, held, Counter[str]()
        self.total, self.ended, self.stride = 0, 0, 0
        self.longest, self.usual = np.inf, 1.0
        self.last: Block | None = None  # the last row that was kept
        self.last_place, self.last_episode, self.origin, self.shift = -np.inf, 0, 0.0, 0.0

    def clean(self, block: Block) -> Rows | None:
        ends = np.zeros(len(block.time), dtype=bool) if block.ends is None else _flags(block.ends, self.source)
        episodes, whole = self.ended + np.cumsum(ends) - ends, self._usable(block)
        places = self.total + np.flatnonzero(whole)
        self.total, self.ended = self.total + len(whole), self.ended + int(ends.sum())
        if not whole.any():
            return None
        block, episodes = block[whole], episodes[whole]
        if self.last is None:
            self.last, self.origin = replace(block[:1], time=np.array([np.nan])), block.time[0]
        relabelled = block.labels != np.concatenate([self.last.labels, block.labels[:-1]])
        relabelled |= np.diff(episodes, prepend=self.last_episode) > 0
        stamped = np.where(relabelled, np.nan, np.diff(block.time, prepend=self.last.time))
        time, steps = self._times(block, stamped, after_hole := np.diff(places, prepend=self.last_place) > self.stride)
        changed = np.diff(block.signals, axis=-2, prepend=self.last.signals).any(-1).reshape(-1, len(time)).any(0)
        # Two different rows under one stamp cannot both be on time, so nothing is joined across them.
        cuts = {
            "gaps in time cut the trajectory": steps > self.longest,
            "steps back in time began a new trajectory": steps < 0,
            _CONFLICT: (steps == 0) & changed,
        }
        self.counts.update({what: int(where.sum()) for what, where in cuts.items()})
        starts = relabelled | after_hole | np.any([*cuts.values()], 0)
        self.counts["repeated rows were left out"] += int(((steps == 0) & ~changed).sum())
        self.last, self.last_place, self.last_episode = block[-1:], int(places[-1]), episodes[-1]
        keep = (steps != 0) | starts
        return self._rows(replace(block, time=time)[keep], starts[keep]) if keep.any() else None

    def _usable(self, block: Block) -> np.ndarray:
        whole = block.is_whole()
        self.stride = self.stride or _stride(whole)
        if self.stride > 1:
            self._require_held(block, whole)
        why = f", as only one in {self.stride} is complete" if self.stride > 1 else ""
        self.counts[f"rows with an empty or non-finite cell were left out{why}"] += int((~whole).sum())
        glitches = bad_readings(block.states, block.inputs, whole, block.labels)
        self.counts["readings far outside their signal's range were left out"] += int(glitches.sum())
        return whole & ~glitches

    def _require_held(self, block: Block, whole: np.ndarray) -> None:
        latest = np.maximum.accumulate(np.where(whole, np.arange(len(whole)), 0))
        for name, values in zip(self.held, block.inputs.T, strict=False):
            if (np.abs(values - values[latest]) > 0).sum() > 0.1 * whole.sum():
                raise InputError(
                    f"{self.source}: only one row in {self.stride} is complete, and {name} changes between those. "
                    "Log every signal as often as the input changes, or leave the slower ones out."
                )

    def _times(self, block: Block, stamped: np.ndarray, after_hole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's time from the start, and the step into it."""
        measured = block.states.reshape(-1, *block.states.shape[-2:])[0]
        steps = np.where(after_hole, stamped, unrounded(np.where(after_hole, np.nan, stamped), measured))
        shifts = self.shift + np.nancumsum(steps - stamped)
        self.shift = shifts[-1]
        self.counts["rounded time stamps were spaced evenly"] += int((np.abs(steps - stamped) > 0).sum())
        if self.longest == np.inf and (steps > 0).any():
            self.longest, self.usual = longest_step(taken := steps[steps > 0]), float(np.median(taken))
        return block.time - self.origin + shifts, steps

    def _rows(self, block: Block, starts: np.ndarray) -> Rows:
        time, x, u = (torch.from_numpy(np.ascontiguousarray(each)) for each in (block.time, block.states, block.inputs))
        costs = None if block.costs is None else torch.from_numpy(block.costs)
        rows = Rows(time, x, u, torch.from_numpy(starts), torch.arange(len(time)), costs)
        return rows if block.ends is None else _with_endings(rows, torch.from_numpy(block.ends == 1), self.usual)


def _stride(whole: np.ndarray) -> int:
    """Where some signals are logged at a slower rate, the rows from one complete row to the next."""
    gaps = np.diff(np.flatnonzero(whole))
    usual = int(np.median(gaps)) if len(gaps) > 3 else 1
    return usual if usual > 1 and (gaps == usual).mean() > 0.8 else 1


def _flags(values: np.ndarray, source: str) -> np.ndarray:
    odd = values[(values != 0) & (values != 1) & np.isfinite(values)]
    if len(odd):
        raise InputError(f"{source}: terminals holds {odd[0]:g}. Give 1 or true where a step ends the episode, else 0.")
    return values == 1


def _with_endings(rows: Rows, ends: Tensor, period: float) -> Rows:
    """A terminal row after each step that ends the process. Its state was not logged, and is never used."""
    place = torch.arange(len(rows)).repeat_interleave(1 + ends.long())
    added, rows = place.diff(prepend=place[:1] - 1) == 0, rows[place]
    return replace(
        rows,
        time=rows.time + period * added.double(),
        starts=rows.starts & ~added,
        costs=None if rows.costs is None else rows.costs * ~added,
        terminal=added,
    )
