"""What a regression's own columns leave, as a smooth function: a Gaussian process, in a basis of waves.

The marginal likelihood chooses its size for each target, and how fast it varies with each variable.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from neuralq.data.regression import FOLDS, centre_and_scale, least_squares, thin, unexplained

_WAVES = 128
_TUNING_ROWS, _TUNING_STEPS = 768, 16
_FIRST_FREQUENCY = 0.5  # radians for each standard deviation of a variable
_RATIOS = torch.logspace(-3, 10, 40, dtype=torch.float64)  # of its variance to the noise's
_WORTH = 0.9  # the most of a target's held-out error that it may leave
_OUTLYING = 3  # times the error that nine rows in ten stay below


class Waves(nn.Module):
    """cos((z - centre) @ frequencies + phases). There are none until they are fitted."""

    centre: Tensor
    frequencies: Tensor
    phases: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Waves.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def __len__(self) -> int:
        return len(self.phases)

    def forward(self, z: Tensor) -> Tensor:
        return self._in(z.dtype, z) if len(self) else z[..., :0]

    def weighed(self, z: Tensor, weights: Tensor) -> Tensor:
        """Single precision is several times as fast, and its rounding is far below the errors that were fitted."""
        return (self._in(torch.float32, z) @ weights.float()).to(z.dtype)

    def _in(self, dtype: torch.dtype, z: Tensor) -> Tensor:
        return nn.functional.linear(
            (z - self.centre).to(dtype), self.frequencies.T.to(dtype), self.phases.to(dtype)
        ).cos_()


@dataclass(frozen=True)
class Remainder:
    """Its weights, and the change that it makes to the columns' own.

    Both are `[1 + siblings, ·, targets]`: the estimate, and then draws from the posterior, which part where the rows
    end. `errors` is what is left at each row.
    """

    waves: Waves
    weights: Tensor
    change: Tensor
    errors: Tensor


def fit_remainder(z: Tensor, columns: Tensor, errors: Tensor, negligible: Tensor) -> Remainder | None:
    """Of the variables `z`. None where most errors are `negligible` already, or where it predicts no held-out rows."""
    wanting = errors.abs().median(0).values > negligible
    if not wanting.any() or len(z) < 2 * columns.shape[1] + 20:
        return None
    generator, (centre, scale) = torch.Generator().manual_seed(0), centre_and_scale(z)
    directions = torch.randn(z.shape[1], _WAVES, generator=generator, dtype=z.dtype) / scale[:, None]
    phases = math.tau * torch.rand(_WAVES, generator=generator, dtype=z.dtype)
    columns, sizes = columns / (sizes := columns.norm(dim=0).clamp(min=1e-300)), sizes
    trust, picks = _trust(errors[:, wanting]), thin(len(z), _TUNING_ROWS)
    rates = _tune(((z - centre)[picks], directions, phases), columns[picks], errors[picks][:, wanting], trust[picks])
    if rates is None:
        return None
    waves = Waves()
    waves.centre, waves.frequencies, waves.phases = centre, rates[:, None] * directions, phases
    features, left = waves(z), errors
    for _ in range(2):  # rows that no smooth function explains, such as an impact, must not bend it elsewhere
        trust = _trust(left[:, wanting])
        free, targets = (unexplained(trust * columns, trust * each) for each in (features, errors))
        posterior = _Posterior(free, targets)
        left = errors - features @ posterior.mean
        left = left - columns @ least_squares(trust * columns, trust * left)
    worthwhile = wanting & (posterior.held_out_share() < _WORTH)
    if not worthwhile.any():
        return None
    weights = torch.cat([posterior.mean[None], posterior.draws(FOLDS, generator)]) * worthwhile
    of_errors, of_features = (least_squares(trust * columns, trust * each) for each in (errors, features))
    change = of_errors * worthwhile - of_features @ weights
    return Remainder(waves, weights, change / sizes[:, None], left.where(worthwhile, errors))


class _Posterior:
    """Of the weights of some features, under the prior that makes each target likeliest."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.features, self.targets, rows = features, targets, len(targets)
        strengths, self.axes = torch.linalg.eigh(features.T @ features)
        strengths, shown = strengths.clamp(min=0)[:, None], self.axes.T @ (features.T @ targets)
        ratios, total = _RATIOS[:, None, None] * 2 / features.shape[1], targets.square().sum(0) + 1e-300
        left = (total - (shown.square() / (strengths + 1 / ratios)).sum(1)).clamp(min=1e-10 * total)
        losses = ((ratios * strengths).log1p().sum(1) + rows * (left / total).log()) / 2
        self.loss, best = losses.min(0)
        self.ridge, self.noise = 1 / ratios[best, 0, 0], left.gather(0, best[None])[0] / rows
        self.precision = strengths + self.ridge
        self.mean = self.axes @ (shown / self.precision)

    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        normal = torch.randn(count, *self.mean.shape, generator=generator, dtype=self.mean.dtype)
        return self.mean + self.axes @ (normal * (self.noise / self.precision).sqrt())

    def slope(self) -> Tensor:
        """The loss's gradient in the features."""
        errors = (self.targets - self.features @ self.mean) / self.noise
        return self.features @ (self.axes * (1 / self.precision).sum(1)) @ self.axes.T - errors @ self.mean.T

    def held_out_share(self) -> Tensor:
        """Of each target's square that is left, on the median run of rows. Drift passes for a function on its own."""
        gram, cross, shares = self.features.T @ self.features, self.features.T @ self.targets, []
        for features, targets in zip(self.features.tensor_split(5), self.targets.tensor_split(5), strict=True):
            strengths, axes = torch.linalg.eigh(gram - features.T @ features)
            weights = axes @ (axes.T @ (cross - features.T @ targets) / (strengths.clamp(min=0)[:, None] + self.ridge))
            shares.append((targets - features @ weights).square().sum(0) / (targets.square().sum(0) + 1e-300))
        return torch.stack(shares).median(0).values


def _trust(errors: Tensor) -> Tensor:
    sizes = errors.abs() / (_OUTLYING * errors.abs().quantile(0.9, 0) + 1e-300)
    return 1 / (1 + sizes.amax(1, keepdim=True).square()).sqrt()


def _tune(waves: tuple[Tensor, Tensor, Tensor], columns: Tensor, errors: Tensor, trust: Tensor) -> Tensor | None:
    """How fast the waves vary with each variable, by steps that grow while the gradient keeps its sign."""
    z, directions, phases = waves
    basis, strengths, _ = torch.linalg.svd(trust * columns, full_matrices=False)
    basis = basis[:, strengths > 1e-7 * strengths[0]]

    def freed(table: Tensor) -> Tensor:
        return table - basis @ (basis.T @ table)

    logs, targets = torch.full_like(z[0], math.log(_FIRST_FREQUENCY)), freed(trust * errors)
    strides, signs, best = torch.full_like(logs, 0.4), torch.zeros_like(logs), (math.inf, logs)
    for step in range(_TUNING_STEPS):
        frequencies = logs.exp()[:, None] * directions
        angles = torch.addmm(phases, z, frequencies)
        posterior = _Posterior(freed(trust * angles.cos()), targets)
        if not step and posterior.loss.min() > -3:  # nothing but noise
            return None
        best = min(best, (float(posterior.loss.sum()), logs), key=lambda each: each[0])
        before, signs = signs, ((z.T @ (posterior.slope() * trust * angles.sin())) * frequencies).sum(1).sign()
        strides = strides * torch.where(before * signs < 0, 0.5, 1.1)
        logs = (logs + strides * signs).clamp(-6, 2.5)
    return best[1].exp()


def smooth_variables(y: Tensor, u: Tensor, is_angle: Tensor) -> Tensor:
    """Those of waves: the measurements, with each angle as a sine and a cosine, and the input."""
    angles = y[..., is_angle]
    return torch.cat([y[..., ~is_angle], angles.sin(), angles.cos(), u], -1)
