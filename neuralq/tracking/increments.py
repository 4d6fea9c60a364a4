"""A linear plant in terms of changes, where every constant load is just another state of rest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from neuralq.surrogates import riccati
from neuralq.surrogates.drift import without_drift
from neuralq.surrogates.linear import LinearPlant, resolvent
from neuralq.surrogates.riccati import Quadratic

_UNMEASURED = 0.03  # the variance of a disturbance's unseen changes, over a load's


@dataclass(frozen=True)
class Observers:
    """A batch of filters z ← transition z + intake (Δy, Δd, Δu), for z = (the estimate of y less its reading, ζ).

    Only changes drive z, so it vanishes at every rest, whatever the model's errors.
    """

    transition: Tensor
    intake: Tensor
    error: Tensor  # the covariance of the prediction's

    def __getitem__(self, index: int) -> "Observers":
        return Observers(*(each[index, None] for each in vars(self).values()))


@dataclass(frozen=True)
class Increments:
    """s ← As + BΔu for s = (y, the last input, ζ), and s jumps by DΔd. Each signal counts in its logged spread.

    ζ is how the plant's state would move next if the input were held.
    """

    A: Tensor
    B: Tensor
    D: Tensor
    n: int

    @staticmethod
    def of(plant: LinearPlant, m: int, rows: int) -> "Increments":
        """Fitted to a log of this many rows. Its inputs after the first m are disturbances."""
        n, (A, B, C) = plant.n, without_drift(plant, rows)
        step = torch.block_diag(torch.eye(n + m, dtype=A.dtype), A)
        step[:n, n + m :] = C
        moved = torch.cat([C @ B[:, :m], torch.eye(m), A @ B[:, :m]])
        return Increments(step, moved, torch.nn.functional.pad(B[:, m:], (0, 0, n + m, 0)), n)

    @property
    def m(self) -> int:
        return self.B.shape[1]

    @property
    def order(self) -> int:
        return len(self.A) - self.n - self.m

    def with_motion(self, leading: list[int]) -> Tensor:
        """These entries of s, and then those of ζ."""
        return torch.tensor([*leading, *range(self.n + self.m, len(self.A))])

    @cached_property
    def seen(self) -> Tensor:
        """The entries of s that are estimated."""
        return self.with_motion([*range(self.n)])

    def optimum(self, picks: Tensor, forms: Tensor, exposure: float, period: float) -> Quadratic:
        """Over these entries of s, for a batch of costs that are forms in them and Δu."""
        A, B = self.A[picks][:, picks], self.B[picks]
        step = riccati.joint_step(A, B, 0 * A[0]).expand(len(forms), -1, -1)
        return riccati.held_optimum(step, torch.nn.functional.pad(forms, (1, 0, 1, 0)), exposure, period, self.m)

    def observers(self, loads: Tensor, walks: Tensor, sensor: Tensor) -> Observers:
        """Kalman's, for random walks of these variances in each input, and in each reading over its `sensor`'s."""
        n, A, B, D = self.n, self.A[self.seen][:, self.seen], self.B[self.seen], self.D[self.seen]
        identity = torch.eye(len(A), dtype=A.dtype)
        noise = torch.diag(sensor.square())
        process = loads[:, None, None] * (B @ B.T + _UNMEASURED * D @ D.T)
        process[:, :n, :n] += walks[:, None, None] * noise
        error = riccati.prediction_error(A.expand_as(process), identity[:n], process, noise)
        gain = torch.linalg.solve_ex(error[:, :n, :n] + noise, error[:, :n]).result.mT
        correction = identity - gain @ identity[:n]
        intake = torch.cat([-correction[..., :n], D.expand(len(loads), -1, -1), correction @ B], -1)
        return Observers((correction @ A).nan_to_num(0, 0, 0), intake.nan_to_num(0, 0, 0), error)

    def estimates(self, observers: Observers, points: Tensor) -> Tensor:
        """`[observers, points, s, ·]`: from (Δy, Δd, Δu) to the estimate of s."""
        n, m, z = self.n, self.m, points[:, None, None]
        found = points.new_zeros(len(observers.intake), len(points), len(self.A), observers.intake.shape[-1])
        for each, transition, intake in zip(found, observers.transition, observers.intake, strict=True):
            each[:, self.seen] = resolvent(transition, intake, points)
        found[..., :-m] *= z  # a reading counts at once, and an input a row later
        found[..., :n, :n] += torch.eye(n) * z / (z - 1)
        found[..., n : n + m, -m:] = torch.eye(m) / (z - 1)
        return found

    def under(self, other: "Increments", gains: Tensor, observer: Observers) -> Tensor:
        """The step of (s, z) under a loop that was designed on another model of the same signals."""
        n, m, intake = self.n, self.m, observer.intake[0]
        move = torch.cat([gains[:, : n + m], gains.new_zeros(m, self.order), gains[:, other.seen]], 1)
        step = torch.block_diag(self.A, observer.transition[0])
        step[len(self.A) :, : len(self.A)] = intake[:, :n] @ (self.A - torch.eye(len(self.A)))[:n]
        return step + torch.cat([self.B, intake[:, :n] @ self.B[:n] + intake[:, -m:]]) @ move

    def response(self, points: Tensor) -> Tensor:
        """`[points, n, ·]`: from (Δu, Δd) to y."""
        return resolvent(self.A, torch.cat([self.B, self.A @ self.D], 1), points)[:, : self.n]

    def unsettled(self, tracked: list[int]) -> Tensor:
        """From (the errors of `tracked`, ζ) to how far (y, u) lie from the nearest rest with no error."""
        n, m, p = self.n, self.m, len(tracked)
        motion = self.with_motion([])
        sums = torch.cat([(self.A - torch.eye(len(self.A)))[:, motion], self.B], 1)
        rows = self.with_motion(tracked)
        departures = sums[: n + m] @ torch.linalg.pinv(sums[rows], rtol=1e-10)
        departures[tracked] = torch.eye(p, len(rows), dtype=sums.dtype)
        return departures

    def reductions(self, costly: Tensor, uncertain: Tensor) -> Iterator["Increments"]:
        """Of growing order, in the directions of ζ that are both costly and uncertain (LQG balancing)."""
        kept, identity = self.n + self.m, torch.eye(self.n + self.m, dtype=self.A.dtype)
        shrink, expand = riccati.balance(costly, uncertain)
        order = 1
        while order <= len(shrink) and order < self.order:
            into, back = torch.block_diag(identity, shrink[:order]), torch.block_diag(identity, expand[:, :order])
            yield Increments(into @ self.A @ back, into @ self.B, into @ self.D, kept - self.m)
            order = math.ceil(1.2 * order)
        yield self
