"""Least squares, and the one way in which a recording is cut into folds."""

import torch
from torch import Tensor

FOLDS = 10
_RUNS_PER_FOLD = 3


def fold_of(number: Tensor, total: int) -> Tensor:
    """Folds are long runs of rows, because neighbouring rows are not independent.

    They take turns in a shifting order, or evenly spaced steps of an input could all fall in one.
    """
    run = number * (FOLDS * _RUNS_PER_FOLD) // total
    return (run + (run // FOLDS) ** 2) % FOLDS


def standardise(columns: Tensor) -> Tensor:
    centre, scale = centre_and_scale(columns)
    return (columns - centre) / scale


def centre_and_scale(columns: Tensor) -> tuple[Tensor, Tensor]:
    """A constant column gets its own size as its scale, so that its rounding errors are not magnified."""
    centre = columns.mean(0)
    spread = (columns - centre).square().mean(0).sqrt()
    size = torch.where(centre != 0, centre.abs(), 1)
    return centre, torch.where(spread > 1e-11 * centre.abs(), spread, size)


def thin(count: int, most: int) -> Tensor:
    """At most `most` of `count` places, in order. An even stride could lock onto a periodic signal."""
    if count <= most:
        return torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most].sort().values


def with_constant(*columns: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(columns[0][..., :1]), *columns], -1)


def ridge_solve(gram: Tensor, cross: Tensor, ridge: float = 1e-12) -> Tensor:
    lifted = gram + torch.diag_embed(ridge * gram.diagonal(dim1=-2, dim2=-1).abs() + 1e-30)
    return torch.linalg.solve_ex(lifted, cross).result


def least_squares(features: Tensor, targets: Tensor, ridge: float = 1e-12) -> Tensor:
    return ridge_solve(features.mT @ features, features.mT @ targets, ridge)


def unexplained(features: Tensor, targets: Tensor, ridge: float = 1e-13) -> Tensor:
    return targets - features @ least_squares(features, targets, ridge)


class HeldOut:
    """Cross-validated errors of regressions on any subset of some features, from one pass."""

    def __init__(self, features: Tensor, targets: Tensor, folds: int = 5) -> None:
        self.features, self.targets = features.tensor_split(folds), targets.tensor_split(folds)
        self.gram = torch.stack([each.T @ each for each in self.features])
        self.cross = torch.stack([each.T @ y for each, y in zip(self.features, self.targets, strict=True)])

    def errors(self, columns: Tensor | slice = slice(None), ridge: float = 1e-12) -> Tensor:
        """Mean squared error `[folds, targets]`."""
        gram, cross = self.gram[:, columns][:, :, columns], self.cross[:, columns]
        weights = torch.zeros_like(self.cross)
        weights[:, columns] = ridge_solve(gram.sum(0) - gram, cross.sum(0) - cross, ridge)
        held = zip(self.features, self.targets, weights, strict=True)
        return torch.stack([(y - each @ w).square().mean(0) for each, y, w in held])
