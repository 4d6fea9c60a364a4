"""Turning raw columns into trajectories: cut at gaps, never bridged, with a count of what is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuralq.data.glitches import bad_readings
from neuralq.data.rows import Rows
from neuralq.errors import InputError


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


def clean(blocks: Iterable[Block], source: str, notes: list[str]) -> Iterator[Rows]:
    """Clean one file's or one array's blocks, appending to `notes` what was left out or cut."""
    counts: Counter[str] = Counter()
    last_time, last_label, last_row, last_episode = np.nan, None, None, 0
    broken, longest, origin, total, ended, usual = True, None, None, 0, 0, 1.0
    for block in blocks:
        total += len(block.time)
        signals = np.concatenate([block.states, block.inputs], -1)
        whole = np.isfinite(block.time) & np.isfinite(signals).all(-1).reshape(-1, len(block.time)).all(0)
        for extra in (block.costs, block.ends):
            whole &= True if extra is None else np.isfinite(extra)
        ends = np.zeros(len(whole), dtype=bool) if block.ends is None else _flags(block.ends, source)
        episodes, ended = ended + np.cumsum(ends) - ends, ended + int(ends.sum())
        counts["rows with an empty or non-finite cell were left out"] += int((~whole).sum())
        glitches = bad_readings(block.states, block.inputs, whole, block.labels)
        counts["readings far outside their signal's range were left out"] += int(glitches.sum())
        whole &= ~glitches
        after_hole = np.concatenate([[broken], ~whole[:-1]])[whole]
        broken = not whole[-1]
        if not whole.any():
            continue
        time, signals, labels = block.time[whole], signals[..., whole, :], block.labels[whole]
        steps = np.diff(time, prepend=last_time)
        relabelled = np.concatenate([[labels[0] != last_label], labels[1:] != labels[:-1]])
        relabelled |= np.diff(episodes[whole], prepend=last_episode) > 0
        if longest is None and (steps[~relabelled] > 0).any():
            longest, usual = _longest_step(taken := steps[~relabelled & (steps > 0)]), float(np.median(taken))
        origin = time[0] if origin is None else origin
        gap = ~relabelled & (steps > (longest or np.inf))
        backward = ~relabelled & (steps < 0)
        repeated = ~relabelled & (steps == 0)
        before = np.roll(signals, 1, -2)
        before[..., 0, :] = np.nan if last_row is None else last_row
        conflict = repeated & (signals != before).any(-1).reshape(-1, len(time)).any(0)
        last_time, last_label, last_row, last_episode = time[-1], labels[-1], signals[..., -1, :], episodes[whole][-1]
        counts["gaps in time cut the trajectory"] += int(gap.sum())
        counts["steps back in time began a new trajectory"] += int(backward.sum())
        counts["repeated rows were left out"] += int((repeated & ~conflict).sum())
        counts[_CONFLICT] += int(conflict.sum())
        # Two different rows under one stamp cannot both be on time, so nothing is joined across them.
        starts = relabelled | gap | backward | after_hole | conflict
        keep = ~repeated | starts
        if keep.any():
            kept = torch.from_numpy(signals[..., keep, :])
            n = block.states.shape[-1]
            rows = Rows(
                time=torch.from_numpy(time[keep] - origin),
                states=kept[..., :n].contiguous(),
                inputs=kept[..., n:].contiguous(),
                starts=torch.from_numpy(starts[keep]),
                number=torch.arange(int(keep.sum())),
                costs=None if block.costs is None else torch.from_numpy(block.costs[whole][keep]),
            )
            yield rows if block.ends is None else _with_endings(rows, torch.from_numpy(ends[whole][keep]), usual)
    if counts[_CONFLICT] > 0.2 * total:
        raise InputError(
            f"{source}: {counts[_CONFLICT]:,} of {total:,} rows repeat the time of the row before with other "
            "values. If the clock is too coarse, give period in place of time; if trajectories are "
            "interleaved, sort the rows by trajectory."
        )
    notes.extend(f"{source}: {count:,} {what}." for what, count in counts.items() if count)


_CONFLICT = "time stamps repeated with other values cut the trajectory"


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


def _longest_step(steps: np.ndarray) -> float:
    """On a regular clock one lost row is a gap. On an irregular one, only an outlying step is."""
    low, middle, high = np.quantile(steps, [0.25, 0.5, 0.75], method="lower")
    regular = np.mean(np.abs(steps - middle) < 0.1 * middle) > 0.4
    return 1.6 * middle if regular else max(1.6 * middle, high + 3 * (high - low))
