"""Simple controllers to set beside the learned one, as difference equations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.motion import change
from neuralq.data.regression import least_squares, standardise, thin
from neuralq.surrogates.fitting import Identified, lasting
from neuralq.surrogates.linear import LinearLaw
from neuralq.surrogates.sums import steps_of

LAGS = 2  # enough for a PID with a filter
_REVEALED = 0.1  # of the input's changes: the most that a law may leave unexplained in a typical row
_RELIED = 0.1  # of an input's variance
_WHITE = 0.1  # the correlation of a row with the next
_MOST_SIGNALS = 12


@dataclass(frozen=True)
class Recursion:
    """u = Σ (y[-j] @ measured[j] + r[-j] @ wanted[j] + u[-1 - j] @ own[j]), in departures from a rest.

    The set points r are as many as the measurements. Earlier inputs are those applied, so nothing winds up.
    """

    measured: Tensor
    wanted: Tensor
    own: Tensor

    def step(self, y: Tensor, r: Tensor, pending: Tensor, lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
        """`pending[LAGS, runs, m]` is what the past adds to this input and the next."""
        shares = y @ self.measured + r @ self.wanted
        u = (shares[0] + pending[0]).clamp(lowest, highest)
        return u, shares[1:] + u @ self.own + torch.cat([pending[1:], 0 * pending[:1]])

    def linear(self) -> LinearLaw:
        n, m = self.measured.shape[1:]
        own, C = self.own.mT.flatten(0, 1), torch.eye(m, LAGS * m, dtype=self.own.dtype)
        A, D = own @ C + torch.diag(own.new_ones((LAGS - 1) * m), m), self.measured[0].T
        return LinearLaw(A, self.measured[1:].mT.reshape(-1, n) + own @ D, C, D, own.new_ones(LAGS * m))


def logged_law(found: Identified) -> Recursion | None:
    """The feedback under which the log was taken, if it shows.

    Set points and added steps change in few rows. In all the others, the input's change follows from the law alone.
    """
    model, rows = found.surrogate, found.logged
    n, m = model.n, len(model.signals.inputs)
    places = steps_of(rows, LAGS)
    places, scale = (
        places[thin(len(places), 3000)],
        torch.cat([model.spread[:n], model.spread[-len(model.inputs) :][:m]]),
    )
    moves = [
        torch.cat([change(rows, places - lag, 1, model.is_angle), rows.inputs.diff(dim=0)[places - lag, :m]], 1) / scale
        for lag in range(1 + LAGS)
    ]
    lively = moves[0][:, :n].any(1)  # a coarse sensor often stands still
    target, laws = moves[0][lively, n:], rows.states.new_zeros(1 + LAGS, n + m, m)
    for lags in range(1 + LAGS) if len(target) > 50 * (n + m) and n + m <= _MOST_SIGNALS else ():
        columns = torch.cat(moves[: 1 + lags], 1)[lively]
        is_measured = torch.arange(columns.shape[1]) % (n + m) < n
        columns[:, n : n + m] = 0
        weights, left = zip(*(_typical_fit(columns, each) for each in target.T), strict=True)
        blind = [_typical_fit(columns * ~is_measured, each)[1] for each in target.T]
        if all(mine < _REVEALED * other for mine, other in zip(left, blind, strict=True)):
            laws[: 1 + lags] = torch.stack(weights, 1).view(1 + lags, n + m, m) * scale[n:] / scale[:, None]
            return Recursion(laws[:, :n], -laws[:, :n], laws[1:, n:])
    fed = model.offsets(rows.states) @ model.feedback[:m].T
    # An excitation that dwells moves the state, which then seems to cause it.
    is_white = lasting(standardise(rows.inputs[:, :m] - fed), torch.arange(len(rows))).abs().max() < _WHITE
    if model.partial or not is_white or (fed.var(0) / scale[n:].square()).max() < _RELIED:
        return None
    laws[0, :n] = model.feedback[:m].T
    return Recursion(laws[:, :n], -laws[:, :n], laws[1:, n:])


def _typical_fit(columns: Tensor, target: Tensor) -> tuple[Tensor, float]:
    """The weights that fit the better half of the rows, each made as large as any other; and the median error."""
    sizes = torch.cat([columns, target[:, None]], 1).norm(dim=1, keepdim=True).clamp(min=1e-300)
    a, b, trust = columns / sizes, target[:, None] / sizes, torch.ones_like(sizes)
    for number in range(20):
        weights = least_squares(a * trust, b * trust, 1e-10)
        errors = (b - a @ weights).abs().clamp(min=1e-7)
        trust = errors.rsqrt() if number < 12 else (errors <= errors.median()).double()
    return weights[:, 0], float((target - columns @ weights[:, 0]).abs().median())
