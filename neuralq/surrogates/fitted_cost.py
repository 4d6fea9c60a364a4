"""A cost that is known only by samples, as a function."""

import torch
from torch import Tensor, nn

from neuralq.data.motion import circular_mean
from neuralq.data.regression import centre_and_scale, least_squares, thin, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.problem.formula import wrap
from neuralq.surrogates.remainder import Waves, fit_remainder
from neuralq.surrogates.sums import steps_of

_FAINT = 1e-4  # of the cost's size: a bowl that gives a flat cost a goal, and a curvature in the input
_RIDGE = 1e-9


class FittedCost(nn.Module):
    """A quadratic in the state and the input, plus a smooth remainder in the state. It is level beyond the log.

    An angle enters by its sine and cosine, and by the square of its turn from where the cost is least.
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
        x, u, rates = rows.states[places], rows.inputs[places], (rows.costs[places] / rows.time.diff()[places])[:, None]
        self.centre, self.scale = centre_and_scale(self._points(x, u))
        z, m = (self._points(x, u) - self.centre) / self.scale, u.shape[1]
        self.low, self.high = z[:, :-m].amin(0), z[:, :-m].amax(0)
        self.faint, self.waves = _FAINT * rates.square().mean().sqrt().clamp(min=1e-300), Waves()
        linear = with_constant(z)
        i, j = torch.triu_indices(linear.shape[1], linear.shape[1])
        products = linear[:, i] * linear[:, j]
        self.origin = _cheapest_angles(x[:, is_angle], products, rates)
        columns = torch.cat([products, self._turns(x)], 1)
        weights = least_squares(columns, rates, _RIDGE)
        remainder = fit_remainder(
            z[:, :-m], columns, rates - columns @ weights, 1e-3 * rates.std(0) + 1e-3 * self.faint
        )
        self.smooth = rates[:0, 0]
        if remainder:
            self.waves, self.smooth = remainder.waves, remainder.weights[0, :, 0]
            weights = weights + remainder.change[0]
        form = linear.new_zeros(linear.shape[1], linear.shape[1]).index_put((i, j), weights[: len(i), 0])
        self.form, self.turning = (form + form.T) / 2, weights[len(i) :, 0]
        values, vectors = torch.linalg.eigh(self.form[-m:, -m:])
        self.form[-m:, -m:] = vectors * values.clamp(min=self.faint) @ vectors.T

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(x.shape[:-1], u.shape[:-1])
        points = (self._points(x.expand(*shape, -1), u.expand(*shape, -1)) - self.centre) / self.scale
        z, v = points.split([len(self.low), u.shape[-1]], -1)
        near = z.clamp(self.low, self.high)
        linear = with_constant(near, v)
        known = ((linear @ self.form) * linear).sum(-1) + self._turns(x) @ self.turning
        if len(self.waves):
            known = known + self.waves.weighed(near, self.smooth)
        return known + self.faint * z.square().sum(-1)

    def _points(self, x: Tensor, u: Tensor) -> Tensor:
        angles = x[..., self.is_angle]
        return torch.cat([x[..., ~self.is_angle], angles.sin(), angles.cos(), u], -1)

    def _turns(self, x: Tensor) -> Tensor:
        return wrap(x[..., self.is_angle] - self.origin).square()


def _cheapest_angles(angles: Tensor, others: Tensor, rates: Tensor) -> Tensor:
    """The origins whose squared turns best explain what the `others` leave of the rates, one angle at a time."""
    picks, origins = thin(len(angles), 2048), circular_mean(angles)
    angles, others, left = angles[picks], others[picks], unexplained(others[picks], rates[picks], _RIDGE)
    for i in range(angles.shape[1]):
        for reach in torch.pi / 16.0 ** torch.arange(3):
            trials = origins[i] + reach * torch.linspace(-1, 1, 33, dtype=angles.dtype)
            turns = unexplained(others, wrap(angles[:, i, None] - trials).square(), _RIDGE)
            origins[i] = trials[((left * turns).sum(0) / (turns.norm(dim=0) + 1e-6)).argmax()]
    return origins
