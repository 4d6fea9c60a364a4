"""A cost that is known only by samples, as a function."""

import torch
from torch import Tensor, nn

from neuralq.data.motion import circular_mean
from neuralq.data.regression import centre_and_scale, least_squares, standardise, thin, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.problem.formula import wrap
from neuralq.surrogates.remainder import Waves, fit_remainder, smooth_variables
from neuralq.surrogates.sums import steps_of

_FAINT = 1e-4  # of the cost's variation
_CLEARLY = 0.5  # the most of the error that a richer form may leave
_RIDGE = 1e-9


class FittedCost(nn.Module):
    """A quadratic in the state and the input, plus a smooth remainder in the state. It is level beyond the log.

    An angle enters by its sine and cosine, and by the square of its turn from where the cost is least.

    Attributes:
        faint: the size of a bowl that gives a flat cost a goal, and a curvature in the input. It is like the errors'.
    """

    is_angle: Tensor
    origin: Tensor
    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    form: Tensor
    turning: Tensor
    smooth: Tensor
    faint: Tensor

    def __init__(self, rows: Rows, is_angle: Tensor) -> None:
        super().__init__()
        assert rows.costs is not None
        for name in FittedCost.__annotations__:
            self.register_buffer(name, is_angle)
        places = steps_of(rows)
        places = places[thin(len(places), 16_384)]
        u, rates = rows.inputs[places], (rows.costs[places] / rows.time.diff()[places])[:, None]
        usual = rows.costs.abs().mean() / rows.time.diff()[places].mean()  # the steps that end an episode count too
        m, size = u.shape[1], rates.std().maximum(1e-3 * usual).where(usual > 0, 1)
        # A step is often charged for the state that it reaches. To charge that a row later changes no policy.
        forms = [(rows.states[places], False), (rows.states[places + 1], False), (rows.states[places], True)]
        misfits = [self._misfit(x, u, rates, couples) + _FAINT**2 * size for x, couples in forms]
        x, couples = forms[int((torch.stack(misfits) / rates.new_tensor([1, _CLEARLY, _CLEARLY**2])).argmin())]
        self.centre, self.scale = centre_and_scale(smooth_variables(x, u, self.is_angle))
        z = (smooth_variables(x, u, self.is_angle) - self.centre) / self.scale
        (i, j), self.low, self.high = _pairs(z.shape[1], m, couples), z[:, :-m].amin(0), z[:, :-m].amax(0)
        products = with_constant(z)[:, i] * with_constant(z)[:, j]
        self.origin, turns = _turns_that_count(x[:, is_angle], products, rates)
        columns = torch.cat([products, self._turns(x) * turns], 1)
        weights = least_squares(columns, rates, _RIDGE)
        errors, self.waves, self.smooth = rates - columns @ weights, Waves(), rates[:0, 0]
        if remainder := fit_remainder(z[:, :-m], columns, errors, 10 * _FAINT * size):
            self.waves, self.smooth = remainder.waves, remainder.weights[0, :, 0]
            weights, errors = weights + remainder.change[0], remainder.errors
        form = z.new_zeros(1 + z.shape[1], 1 + z.shape[1]).index_put((i, j), weights[: len(i), 0])
        self.form, self.turning = (form + form.T) / 2, weights[len(i) :, 0] * turns
        self.faint = errors.abs().median().clamp(_FAINT * size, 30 * _FAINT * size)
        values, vectors = torch.linalg.eigh(self.form[-m:, -m:])
        self.form[-m:, -m:] = vectors * values.clamp(min=self.faint) @ vectors.T

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        z, v = ((smooth_variables(x, u, self.is_angle) - self.centre) / self.scale).split(
            [len(self.low), u.shape[-1]], -1
        )
        near = z.clamp(self.low, self.high)
        linear = with_constant(near, v)
        known = ((linear @ self.form) * linear).sum(-1) + self._turns(x) @ self.turning
        if len(self.waves):
            known = known + self.waves(near) @ self.smooth
        return known + self.faint * z.square().sum(-1)

    def _misfit(self, x: Tensor, u: Tensor, rates: Tensor, couples: bool) -> Tensor:
        linear = with_constant(standardise(smooth_variables(x, u, self.is_angle)))
        i, j = _pairs(linear.shape[1] - 1, u.shape[1], couples)
        return unexplained(linear[:, i] * linear[:, j], rates, _RIDGE).std()

    def _turns(self, x: Tensor) -> Tensor:
        return wrap(x[..., self.is_angle] - self.origin).square()


def _pairs(size: int, m: int, couples: bool) -> tuple[Tensor, Tensor]:
    """The places in (1, z) of each product's factors. Only if it `couples` is an input multiplied by a state."""
    i, j = torch.triu_indices(1 + size, 1 + size)
    kept = (i == 0) | (i > size - m) | (j <= size - m) | couples
    return i[kept], j[kept]


def _turns_that_count(angles: Tensor, others: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """The origins whose squared turns best explain what the `others` leave of the rates, and which clearly do."""
    picks, origins = thin(len(angles), 2048), circular_mean(angles)
    angles, others, left = angles[picks], others[picks], unexplained(others[picks], rates[picks], _RIDGE)
    shares = torch.zeros_like(origins)
    for i in range(angles.shape[1]):
        for reach in torch.pi / 16.0 ** torch.arange(3):
            trials = origins[i] + reach * torch.linspace(-1, 1, 33, dtype=angles.dtype)
            turns = unexplained(others, wrap(angles[:, i, None] - trials).square(), _RIDGE)
            shares[i], best = ((left * turns).sum(0) / (turns.norm(dim=0) + 1e-6) / (left.norm() + 1e-300)).max(0)
            origins[i] = trials[best]
    return origins, shares > (0.8 / max(1, len(shares))) ** 0.5
