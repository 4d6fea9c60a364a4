"""How a log enters a surrogate: as sums over each fold, streamed once and added up over the ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.data.regression import FOLDS, fold_of, ridge_solve
from neuralq.data.rows import Rows, overlapping

_CHUNK_NUMBERS = 8_000_000


@dataclass(frozen=True)
class Sums:
    """gram @ weights = cross, with a leading dimension of folds."""

    gram: Tensor
    cross: Tensor

    @staticmethod
    def of(columns: Tensor, targets: Tensor) -> "Sums":
        """Of tables `[..., rows, ·]` that are at hand."""
        folds = fold_of(torch.arange(columns.shape[-2]), columns.shape[-2])
        parts = [(columns[..., folds == fold, :], targets[..., folds == fold, :]) for fold in range(FOLDS)]
        return Sums(torch.stack([a.mT @ a for a, _ in parts]).cpu(), torch.stack([a.mT @ b for a, b in parts]).cpu())

    def solve(self, kept: Tensor | None = None, prior: Tensor | None = None, centre: Tensor | None = None) -> Tensor:
        """`[1 + folds, ..., columns, ·]`: the estimate, and its siblings by the jackknife.

        Weights that are not `kept` are zero. `prior[0]` pulls each weight to zero with that precision, and `prior[1]`
        is its standard deviation: siblings are drawn from it, so that what the log leaves open shows as variation.
        With `centre`, the equations are those of a step from it.
        """
        gram, cross = (torch.cat([each.sum(0, keepdim=True), each.sum(0) - each]) for each in (self.gram, self.cross))
        if centre is not None:
            cross = cross + gram @ centre
        weights = torch.zeros_like(cross)
        kept = torch.arange(cross.shape[-2]) if kept is None else kept
        gram, cross = gram[..., kept, :][..., kept], cross[..., kept, :]
        if prior is not None:
            draws = torch.randn(cross.shape, dtype=cross.dtype, generator=torch.Generator().manual_seed(0))
            draws[0] = 0
            gram = gram + torch.diag(prior[0, kept])
            cross = cross + prior[:, kept].prod(0)[:, None] * draws / math.sqrt(FOLDS - 1)
        found = ridge_solve(gram, cross, 1e-13)
        found[1:] = found[0] + math.sqrt(FOLDS - 1) * (found[1:] - found[1:].mean(0))
        weights[..., kept, :] = found
        return weights


Equations = Callable[[Rows, Tensor], tuple[Tensor, Tensor, Tensor]]  # tests, columns and targets at some rows


def add_up(data: Recording, equations: Equations, width: int, settling: int, carried: int) -> Sums:
    """Over each step that has `settling` rows before it. Each chunk comes behind `carried` rows of the one before."""
    gram = cross = None
    size = min(max(_CHUNK_NUMBERS // width, 2 * carried), 65_536)
    for rows, first in overlapping(data.chunks(size), carried + 1):
        places = steps_of(rows, settling)
        places = places[places >= first - 1]
        tests, columns, targets = equations(rows.agent(0), places)
        if gram is None or cross is None:
            gram, cross = (tests.new_zeros(FOLDS, tests.shape[-1], each.shape[-1]) for each in (columns, targets))
        folds, lengths = fold_of(rows.number[places], len(data)).unique_consecutive(return_counts=True)
        runs = (each.split(lengths.tolist()) for each in (tests, columns, targets))
        for fold, *parts in zip(folds.tolist(), *runs, strict=False):
            left, right, target = (each.flatten(0, -2) for each in parts)
            gram[fold].addmm_(left.T, right)
            cross[fold].addmm_(left.T, target)
    shares = data.from_all_ranks([] if gram is None else [(gram, cross)])
    return Sums(*(sum(each[1:], start=each[0]) for each in zip(*shares, strict=True)))


def steps_of(rows: Rows, settling: int = 0) -> Tensor:
    """The rows that have one after them, and `settling` before them. A terminal row's state may be unknown."""
    steps = (rows.remaining() > 0) & (rows.ages() >= settling)
    return (steps if rows.terminal is None else steps & ~rows.terminal.roll(-1)).nonzero()[:, 0]


def typical_length(rows: Rows) -> int:
    """Of the trajectory that a row lies in."""
    return int((rows.ages() + rows.remaining()).median()) + 1
