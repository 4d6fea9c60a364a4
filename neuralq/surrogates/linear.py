"""Linear systems: a plant near an operating point, and a loop closed around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearPlant:
    """x ← Ax + Bu + drift + Ee, in departures from `origin` = (x, u). The first n entries of x are measured.

    A, B and drift have a leading dimension of models. Below row n they differ only by `intake` times the rows above.

    Attributes:
        surprise: E. The noise e has a unit covariance.
        sensor: the deviation of a further noise in each reading.
        spread: the logged spread of each entry of (x, u).
    """

    A: Tensor
    B: Tensor
    drift: Tensor
    surprise: Tensor
    sensor: Tensor
    intake: Tensor
    origin: Tensor
    spread: Tensor

    @property
    def n(self) -> int:
        return self.intake.shape[1]

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        """For `x[models, runs, ·]`, not in departures."""
        rest, held = self.origin.tensor_split([x.shape[-1]])
        return rest + (x - rest) @ self.A.mT + (u - held) @ self.B.mT + self.drift[:, None]

    def response(self, points: Tensor) -> Tensor:
        """`[models, points, n, m + n]`: from the inputs and the noise to the measurements."""
        n, rows = self.n, torch.cat([self.A, self.B, self.surprise.expand(len(self.A), -1, -1)], -1)
        top = rows[:, :n]
        shared = rows[0, n:] - self.intake @ top[0]
        size = self.A.shape[-1]
        # The hidden entries, from y, from the next y, and from the inputs and the noise.
        drives = torch.cat([shared[:, :n], self.intake, shared[:, size:]], 1)
        hidden = resolvent(shared[:, n:size], drives, points, self.spread[n:size])
        now, following, driven = hidden.tensor_split([n, 2 * n], -1)
        z, own = points[:, None, None], torch.cat([now + points[:, None, None] * following, driven], -1)
        diagonal, responses = z * torch.eye(n), []
        for each in top.to(torch.complex128):  # one at a time, or a large plant's products would leave the cache
            whole = each[:, n:size] @ own + torch.cat([each[:, :n], each[:, size:]], 1)
            responses.append(torch.linalg.solve_ex(diagonal - whole[..., :n], whole[..., n:]).result)
        return torch.stack(responses)


@dataclass(frozen=True)
class LinearLaw:
    """A controller in departures from an operating point: u = Ck + Dy, and then k ← Ak + By. `scale` is k's."""

    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    scale: Tensor

    @staticmethod
    def near(
        step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], y: Tensor, kept: Tensor, nudges: Tensor
    ) -> "LinearLaw":
        """The secants of `step`, from (y, kept) to (u, kept), over ± `nudges`."""
        n = len(y)
        slopes = secants(lambda each: torch.cat(step(each[:, :n], each[:, n:]), -1), torch.cat([y, kept]), nudges)
        m = len(slopes) - len(kept)
        return LinearLaw(slopes[m:, n:], slopes[m:, :n], slopes[:m, n:], slopes[:m, :n], nudges[n:])

    def response(self, points: Tensor) -> Tensor:
        return self.D + self.C.to(torch.complex128) @ resolvent(self.A, self.B, points, self.scale)


@dataclass(frozen=True)
class Loop:
    """A law closed around each model of a plant. Its state is the plant's, and then the law's."""

    plant: LinearPlant
    law: LinearLaw

    @cached_property
    def input(self) -> Tensor:
        """The input, from the state."""
        hidden = self.law.D.new_zeros(len(self.law.D), self.plant.A.shape[-1] - self.plant.n)
        return torch.cat([self.law.D, hidden, self.law.C], 1)

    def matrix(self, model: int = 0) -> Tensor:
        A, B, law = self.plant.A[model], self.plant.B[model], self.law
        matrix = torch.block_diag(A, law.A)
        matrix[len(A) :, : self.plant.n] = law.B
        matrix[: len(A)] += B @ self.input
        return matrix

    def growth(self, model: int = 0) -> float:
        return growth_of(self.matrix(model))


def growth_of(matrix: Tensor) -> float:
    """Of the fastest mode, in each row. Negative where the loop is stable."""
    if not matrix.isfinite().all():
        return math.inf
    return math.log(np.abs(scipy.linalg.eigvals(matrix.numpy())).max() + 1e-300)


def sensitivity(plant: Tensor, law: Tensor, scale: Tensor) -> Tensor:
    """At the inputs, in units of their `scale`, from the responses of a plant and of a law."""
    m = law.shape[-2]
    return torch.linalg.inv_ex(torch.eye(m) - law @ plant[..., :m]).inverse * (scale / scale[:, None])


def frequencies(rows: int, delays: bool = True) -> Tensor:
    """In radians a row: from the slowest that a log of this length shows, and dense enough for any long `delays`."""
    slow = torch.logspace(math.log10(1 / rows), 0, 200, dtype=torch.float64)
    return torch.cat([slow, torch.linspace(0.05, math.pi, 200 if delays else 60, dtype=torch.float64)]).sort().values


def secants(function: Callable[[Tensor], Tensor], point: Tensor, nudges: Tensor) -> Tensor:
    """`[..., outputs, len(point)]`, by central differences of a function of `[rows, len(point)]`."""
    up, down = function(point + torch.cat([torch.diag(nudges), -torch.diag(nudges)])).chunk(2, -2)
    return (up - down).mT / (2 * nudges)


def resolvent(A: Tensor, B: Tensor, points: Tensor, sizes: Tensor | None = None) -> Tensor:
    """(zI - A)⁻¹B at each of the complex `points`, by one Schur form and back substitution.

    `sizes` are those of the states. LAPACK's own balancing would take rounding errors in A for a sign of scale.
    """
    if not len(A):
        return B.to(torch.complex128).expand(len(points), -1, -1)
    scale = np.ones(len(A)) if sizes is None else sizes.numpy()
    triangle, turn = scipy.linalg.schur(A.numpy() * scale / scale[:, None], "complex")
    solution = np.repeat((turn.conj().T @ (B.numpy() / scale[:, None]))[..., None], len(points), -1)
    flat, z = solution.reshape(len(A), -1), np.tile(points.numpy(), B.shape[1])
    for i in reversed(range(len(A))):
        flat[i] = (flat[i] + triangle[i, i + 1 :] @ flat[i + 1 :]) / (z - triangle[i, i])
    return torch.from_numpy((scale[:, None] * turn @ flat).reshape(solution.shape)).movedim(-1, 0)
