"""Shuffled minibatches of windows, from a recording of any length."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.data.windows import Steps, Windows
from neuralq.qfunctions.base import QFunction

_POOL_ROWS = 262_144
_STEPS_PER_POOL = 2_048
_LONGEST_WINDOW = 48
_BATCH_ROWS = 1_024
_HELD_OUT_RUNS, _HELD_OUT_SHARE = 400, 20


class Sampler:
    """Batch k depends only on the seed and k, so a run can go on from any step.

    A long recording is taken a pool of rows at a time. With `hold_out`, one row in twenty is kept back.
    Several Q-functions share their windows, and get their costs along a leading dimension.
    """

    def __init__(
        self,
        qs: Sequence[QFunction],
        data: Recording,
        size: int | None,
        *,
        beta: float | None,
        seed: int,
        hold_out: bool,
    ) -> None:
        self.qs, self.data, self.beta, self.seed, self.hold_out = qs, data, beta, seed, hold_out
        self.length, self.stride = window_shape(qs[0], beta)
        self.size = size = size or min(max(_BATCH_ROWS // self.length, 64), 256)
        self._group = max(1, min(32, 200_000 // (size * self.length * len(qs) * math.prod(data.agents))))
        self._pool: tuple[int, Steps, Tensor] | None = None
        self._cut: tuple[int, Windows] | None = None

    def __getitem__(self, step: int) -> Windows:
        group, place = divmod(step, self._group)
        if self._cut is None or self._cut[0] != group:
            steps, firsts = self._pooled(group * self._group // _STEPS_PER_POOL if len(self.data) > _POOL_ROWS else 0)
            draws = np.random.default_rng([self.seed, group]).integers(len(firsts), size=self._group * self.size)
            self._cut = (
                group,
                steps.windows(firsts[torch.from_numpy(draws)], self.length, self.beta, self.stride),
            )
        return self._cut[1][place * self.size : (place + 1) * self.size]

    def _pooled(self, phase: int) -> tuple[Steps, Tensor]:
        if self._pool is None or self._pool[0] != phase:
            steps = self.qs[0].domain.excerpt(self.data, _POOL_ROWS, phase)
            if len(self.qs) > 1:
                rates = {id(q.domain): q.domain for q in self.qs}
                each = {key: domain.steps(steps.rows).rates for key, domain in rates.items()}
                steps.rates = torch.stack([each[id(q.domain)] for q in self.qs])
            kept = ~is_held_out(steps.rows.number[steps.firsts], len(self.data)) | (not self.hold_out)
            self._pool = phase, steps, steps.firsts[kept] if kept.any() else steps.firsts
        return self._pool[1:]


def is_held_out(number: Tensor, total: int) -> Tensor:
    run = min(max(total // _HELD_OUT_RUNS, 8), 256)
    return number // run % _HELD_OUT_SHARE == _HELD_OUT_SHARE // 2


def window_length(q: QFunction, beta: float | None = None) -> int:
    """As long as the state takes to move visibly, or as the resolvent with this β remembers."""
    if beta is not None:
        return min(math.ceil(4 / (beta * q.domain.period)), 16 * _LONGEST_WINDOW)
    return min(max(round(q.domain.pace / 2), 3 if q.domain.pace > 2.5 else 2), _LONGEST_WINDOW)


def window_shape(q: QFunction, beta: float | None = None) -> tuple[int, int]:
    """Steps, and rows in a step. A smooth input that is sampled fast needs only some of its rows."""
    domain = q.domain
    if domain.signals.hold:
        return window_length(q, beta), 1
    stride = max(1, int(domain.pace / 6))
    return (6 if beta is None else math.ceil(window_length(q, beta) / stride)), stride
