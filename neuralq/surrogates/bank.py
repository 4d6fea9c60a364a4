"""What a surrogate knows of the past: lagged and smoothed copies of the measurements' changes and of the inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from neuralq.data.motion import state_change
from neuralq.data.recursion import recur
from neuralq.data.rows import Rows


class Tap(NamedTuple):
    """A signal `lag` rows ago, smoothed over about `span` rows. Signals count the measurements, then the inputs."""

    signal: int
    lag: int
    span: int = 1


class Bank:
    """Taps, with those that they need to go from one row to the next. A measurement is tapped by its latest change."""

    def __init__(self, taps: Iterable[Tap], n: int, m: int) -> None:
        self.n, self.m, taps = n, m, set(taps)
        for signal in range(n + m):
            reach = max((tap.lag + (tap.span == 1) for tap in taps if tap.signal == signal), default=0)
            taps |= {Tap(signal, lag) for lag in range(reach)}
        self.inputs = [Tap(n + i, 0) for i in range(m)]
        self.taps = sorted(taps - set(self.inputs))

    def __len__(self) -> int:
        return len(self.taps)

    def recursion(self) -> tuple[Tensor, Tensor]:
        """The matrices in: next taps = (taps, input) @ transition + (the measurements' change) @ intake."""
        place = {tap: i for i, tap in enumerate([*self.taps, *self.inputs])}
        transition = torch.zeros(len(place), len(self), dtype=torch.float64)
        intake = transition.new_zeros(self.n, len(self))
        for i, (signal, lag, span) in enumerate(self.taps):
            transition[i, i] = 1 - 1 / span
            if lag:
                transition[place[Tap(signal, lag - 1)], i] = 1 / span
            else:
                intake[signal, i] = 1 / span
        return transition, intake


def settling_rows(taps: Iterable[Tap]) -> int:
    """After this many rows, taps that began at rest have mostly forgotten it."""
    return max((tap.lag + 1 + 2 * (tap.span - 1) for tap in taps), default=0)


def read(taps: list[Tap], rows: Rows, places: Tensor, is_angle: Tensor) -> Tensor:
    """The taps `[places, taps]` at some rows of a log. Before a trajectory, the plant is taken to be at rest."""
    if not taps:
        return rows.states.new_zeros(len(places), 0)
    ages, spans = rows.ages(), sorted({tap.span for tap in taps} - {1})
    skipped = len(is_angle) * all(tap.signal >= len(is_angle) for tap in taps)
    y = rows.states[:, skipped:]
    changes = state_change(y.roll(1, 0), y, is_angle[skipped:]) * (ages > 0)[:, None]
    signals = torch.cat([changes, rows.inputs], 1)[..., None]
    if spans:
        shares = 1 / signals.new_tensor(spans)
        drive = signals * torch.where(ages[:, None, None] > 0, shares, 1)
        signals = torch.cat([signals, recur(torch.diag(1 - shares), drive, ages == 0)], -1)
    columns = torch.tensor([(tap.signal - skipped) * (1 + len(spans)) + [1, *spans].index(tap.span) for tap in taps])
    back = torch.tensor([tap.lag for tap in taps]).minimum(ages[places, None])
    return signals.flatten()[(places[:, None] - back) * signals[0].numel() + columns]
