"""Turning raw columns into trajectories: cut at gaps, never bridged, with a count of what is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from neuralq.data.glitches import bad_readings
from neuralq.data.rows import Rows
from neuralq.errors import InputError


@dataclass(frozen=True)
class Block:
    """Consecutive raw rows. Missing numbers are NaN; a change of label begins a new trajectory."""

    time: np.ndarray
    states: np.ndarray
    inputs: np.ndarray
    labels: np.ndarray


def clean(blocks: Iterable[Block], source: str, notes: list[str]) -> Iterator[Rows]:
    """Clean one file's or one array's blocks, appending to `notes` what was left out or cut."""
    counts: Counter[str] = Counter()
    last_time, last_label, last_row = np.nan, None, None
    broken, longest, origin, total = True, None, None, 0
    for block in blocks:
        total += len(block.time)
        signals = np.concatenate([block.states, block.inputs], -1)
        whole = np.isfinite(block.time) & np.isfinite(signals).all(-1).reshape(-1, len(block.time)).all(0)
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
        if longest is None and (steps[~relabelled] > 0).any():
            longest = _longest_step(steps[~relabelled & (steps > 0)])
        origin = time[0] if origin is None else origin
        gap = ~relabelled & (steps > (longest or np.inf))
        backward = ~relabelled & (steps < 0)
        repeated = ~relabelled & (steps == 0)
        before = np.roll(signals, 1, -2)
        before[..., 0, :] = np.nan if last_row is None else last_row
        conflict = repeated & (signals != before).any(-1).reshape(-1, len(time)).any(0)
        last_time, last_label, last_row = time[-1], labels[-1], signals[..., -1, :]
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
            yield Rows(
                time=torch.from_numpy(time[keep] - origin),
                states=kept[..., :n].contiguous(),
                inputs=kept[..., n:].contiguous(),
                starts=torch.from_numpy(starts[keep]),
                number=torch.arange(int(keep.sum())),
            )
    if counts[_CONFLICT] > 0.2 * total:
        raise InputError(
            f"{source}: {counts[_CONFLICT]:,} of {total:,} rows repeat the time of the row before with other "
            "values. If the clock is too coarse, give period in place of time; if trajectories are "
            "interleaved, sort the rows by trajectory."
        )
    notes.extend(f"{source}: {count:,} {what}." for what, count in counts.items() if count)


_CONFLICT = "time stamps repeated with other values cut the trajectory"


def _longest_step(steps: np.ndarray) -> float:
    """On a regular clock one lost row is a gap. On an irregular one, only an outlying step is."""
    low, middle, high = np.quantile(steps, [0.25, 0.5, 0.75], method="lower")
    regular = np.mean(np.abs(steps - middle) < 0.1 * middle) > 0.4
    return 1.6 * middle if regular else max(1.6 * middle, high + 3 * (high - low))
