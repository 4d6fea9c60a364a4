"""What every linear basis shares."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from neuralq import limits
from neuralq.data.regression import thin
from neuralq.errors import InputError
from neuralq.qfunctions.domain import Domain

_MOST_WHITENED = 600


class Basis(nn.Module):
    """Features `[..., size]`, the first of them constant. F and S may each use a slice of them.

    `mixing` makes the features orthonormal on the data. It is triangular, so leading slices keep their span.

    Attributes:
        scaled: whether it sees the scaled state and input, and its weights are of order one.
        is_quadratic: whether it holds a linear plant's Q-function exactly, and nothing more.
        is_flexible: whether it can follow a kinked J, and so lets J sink while it learns.
    """

    mixing: Tensor
    scaled = True
    is_quadratic = False
    is_flexible = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mixing", torch.zeros(0, dtype=torch.float64))

    def forward(self, x: Tensor, domain: Domain) -> Tensor:
        raw = self.raw(x, domain)
        return raw @ self.mixing if self.mixing.numel() else raw

    def leading(self, x: Tensor, domain: Domain, count: int) -> Tensor:
        """At least the first `count` features."""
        return self(x, domain)

    def shortcut(self, x: Tensor, domain: Domain, weights: Tensor) -> Tensor | None:
        """A combination of all the features, if there is a way to it without forming them."""
        return None

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        raise NotImplementedError

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        """The features of J and E, of F, and of S."""
        return slice(0, size), slice(0, size), slice(0, size)

    def require_room(self, n: int, m: int, rows: int) -> None:
        """Refuse at once, for n states and m inputs, a basis that is sure to be too large."""

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        if self.raw(x[:2], domain).shape[-1] <= _MOST_WHITENED:
            self.mixing = whitening(self.raw(x[thin(len(x), 4096)], domain), 1e-9)

    def weight(self, x: Tensor, domain: Domain) -> Tensor | None:
        """A weighting of states that the basis needs, beside the problem's."""
        return None

    def collocation(self, x: Tensor, domain: Domain, size: int) -> Tensor:
        """The states at which min H = λJ is imposed."""
        return x[thin(len(x), max(3 * size, 24 if domain.agents else 2000))]

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def penalty(self) -> Tensor | None:
        """For a spline, the matrix of its roughness in the weights."""
        return None

    def is_positive(self, weights: Tensor) -> Tensor | None:
        """Whether a combination of the features is convex, where the basis can tell exactly."""
        return None

    def quadratic_weights(self, functions: Callable[[Tensor], Tensor], domain: Domain) -> Tensor:
        """`[size, k]`: the weights that give k quadratic functions of the state, if it `is_quadratic`."""
        raise NotImplementedError

    def written(self, x: Tensor, domain: Domain, part: slice) -> tuple[list[str], Tensor, str]:
        """Names for the terms in a part of the features, a constant first; their values at x; and any footnote."""
        columns = nn.functional.pad(self(x, domain)[:, max(1, part.start) : part.stop], (1, 0), value=1)
        return ["", *(f"phi[{i}]" for i in range(1, columns.shape[-1]))], columns, "# phi is q.features(x)."

    def own_module(self) -> nn.Module | None:
        """The part that a checkpoint holds the weights of, but not the code."""
        return None

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError


def require_size(size: int) -> None:
    if size > limits.BASIS_FEATURES:
        raise InputError(
            f"This basis needs {size:,} weights or more; the limit is {limits.BASIS_FEATURES:,}. "
            "Use a lower degree or a smaller size, or the MLP."
        )


def whitening(features: Tensor, jitter: float, absolute: bool = False) -> Tensor:
    gram = features.T @ features / len(features)
    return inverse_factor(gram, jitter if absolute else jitter * gram.diagonal().clamp(min=1e-6))


def inverse_factor(matrix: Tensor, jitter: Tensor | float) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    factor = torch.linalg.cholesky(matrix + jitter * identity, upper=True)
    return torch.linalg.solve_triangular(factor, identity, upper=True).contiguous()
