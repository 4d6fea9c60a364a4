"""Angles that a log holds as a cosine and a sine."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

_ROUND = 0.05  # the most by which a cosine and a sine may stray from their circle, in RMS


@dataclass(frozen=True)
class Circles:
    """Pairs of signals that are an angle's cosine and sine. The angles follow the other signals."""

    pairs: list[tuple[int, int]]
    others: list[int]

    @staticmethod
    def none(count: int) -> "Circles":
        return Circles([], list(range(count)))

    @staticmethod
    def among(y: Tensor) -> "Circles":
        pairs, others = list[tuple[int, int]](), list(range(y.shape[1]))
        for i, j in itertools.combinations(others, 2):
            stray = (y[:, [i, j]].norm(dim=1) - 1).square().mean().sqrt()
            if i in others and j in others and stray < _ROUND * y[:, [i, j]].std(0).min():
                pairs, others = [*pairs, (i, j)], [each for each in others if each not in (i, j)]
        return Circles(pairs, others)

    def names(self, names: list[str]) -> list[str]:
        return [names[i] for i in self.others] + [f"angle({names[i]}, {names[j]})" for i, j in self.pairs]

    def fold(self, y: Tensor, precision: torch.dtype = torch.float64) -> Tensor:
        """`precision` is that of the arctangent."""
        if not self.pairs:
            return y
        angles = (y[..., j : j + 1].to(precision).atan2(y[..., i : i + 1].to(precision)).to(y) for i, j in self.pairs)
        return torch.cat([y[..., self.others], *angles], -1)

    def unfold(self, x: Tensor) -> Tensor:
        if not self.pairs:
            return x
        angles = x[..., len(self.others) :]
        order = torch.tensor([*self.others, *(i for i, _ in self.pairs), *(j for _, j in self.pairs)]).argsort()
        return torch.cat([x[..., : len(self.others)], angles.cos(), angles.sin()], -1)[..., order]
