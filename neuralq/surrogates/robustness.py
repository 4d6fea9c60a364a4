"""How safely a linear law closes the loop around a plant and its siblings."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from neuralq.data.regression import FOLDS
from neuralq.surrogates.drift import slowest_known, without_drift
from neuralq.surrogates.linear import LinearLaw, LinearPlant, Loop, frequencies, growth_of, sensitivity
from neuralq.surrogates.surrogate import Surrogate

# A loop is lost once 1 + L passes through zero, so its relative error must stay well below one: 2.5 standard errors.
MOST_DOUBT = 0.4
# At this peak, an error of an eighth in the plant's gain can lose the loop. No log vouches for a plant so closely.
MOST_PEAK = 8.0
# Siblings are few, so one or two may stray. With more, the loop is within about a standard error of running away.
MOST_LOST = 0.2
_RUNAWAY = 10.0  # e-folds over the log: five times the error with which it places an integrator
_BIAS = 4.0  # e-folds over the log, by which least squares overrates a decay (Kendall, 1954)
_RELIED = 0.03  # of an input's variance: less feedback than this is none
_ROUNDING = 1e-7  # in a growth per row; repeated poles at 1 are found only to the square root of the precision


@dataclass(frozen=True)
class Jury:
    """A plant and its siblings near an operating point, from a log of `rows` rows. `misfit` is the surrogate's.

    `states` counts the measurements if they are the whole state, and is zero otherwise. `feedback` is the log's.
    """

    plant: LinearPlant
    rows: int
    misfit: Tensor
    states: int
    feedback: Tensor

    @staticmethod
    def of(model: Surrogate, plant: LinearPlant) -> "Jury":
        return Jury(plant, model.rows, model.misfit, 0 if model.partial else model.n, model.feedback)

    @cached_property
    def frequencies(self) -> Tensor:
        return frequencies(self.rows, delays=not self.states)

    @cached_property
    def near(self) -> LinearPlant:
        """The siblings are drawn in to where they differ linearly. Beside a pole near 1, a whole step is not small."""
        plant, shrink = self.plant, 1 / math.sqrt(FOLDS - 1)
        return replace(plant, A=plant.A[0].lerp(plant.A, shrink), B=plant.B[0].lerp(plant.B, shrink))

    @cached_property
    def response(self) -> Tensor:
        """To the inputs alone."""
        return replace(self.near, surprise=self.near.surprise[:, :0]).response(torch.exp(1j * self.frequencies))

    def hear(self, law: LinearLaw) -> "Robustness":
        return Robustness(self, law)


@dataclass(frozen=True)
class Robustness:
    """Each figure is worked out when it is asked for."""

    jury: Jury
    law: LinearLaw

    @cached_property
    def loop(self) -> Loop:
        return Loop(self.jury.plant, self.law)

    @cached_property
    def near(self) -> Loop:
        return Loop(self.jury.near, self.law)

    @cached_property
    def sensitivity(self) -> Tensor:
        """`[models, frequencies, m, m]`."""
        law = self.law.response(torch.exp(1j * self.jury.frequencies))
        return sensitivity(self.jury.response, law, self.jury.plant.spread[-len(self.law.D) :]).nan_to_num(1e30)

    @cached_property
    def peak(self) -> float:
        return float(largest_gain(self.sensitivity[0]).max())

    @property
    def bandwidth(self) -> float:
        """The highest frequency, in radians a row, at which the loop takes out much of a disturbance."""
        felt = self.jury.frequencies[self.sensitivity[0].diagonal(dim1=-2, dim2=-1).abs().amin(-1) < 0.7]
        return float(felt[-1] if len(felt) else self.jury.frequencies[0])

    @cached_property
    def doubt(self) -> float:
        """The standard error of the sensitivity at its worst frequency; relative to it, where it is above one."""
        central = self.sensitivity[0]
        errors = largest_gain(self.sensitivity[1:] - central).square().mean(0).sqrt() * math.sqrt(FOLDS - 1)
        # An error that a smooth input leaves within its band may be a delay, whose phase grows beyond it.
        # It is a bound, so it counts as two standard errors.
        size, band = self.jury.misfit
        unmodelled = size / 2 * (self.jury.frequencies / band).clamp(min=1) * largest_gain(central - central @ central)
        return max(float((errors.hypot(unmodelled) / largest_gain(central).clamp(min=1)).max()), self._runaway_doubt())

    def _runaway_doubt(self) -> float:
        """The relative error of det(z - A) for the closed loop, at a z that stands for a plain runaway.

        Feedback in the log can hide that the plant is unstable without it, which the sensitivity does not show.
        Over outputs, the modes of the noise would swamp this.
        """
        n, rows = self.jury.states, self.jury.rows
        if not n or self.growth > self.growth_allowed:
            return 0.0
        # A short log that happens to understate an instability asks for a weak law, so chance's mistakes gather there.
        # Such a law must show that its slowest mode decays, by more than the fit's bias and at twice the usual errors.
        drops = self._drops_feedback
        folds = max(_RUNAWAY + self.growth * rows, -_BIAS) if drops else _RUNAWAY
        loops = torch.stack([self.near.matrix(model)[:n, :n] for model in range(len(self.jury.plant.A))])
        signs, sizes = torch.linalg.slogdet(math.exp(folds / rows) * torch.eye(n).double() - loops)
        errors = signs[1:] * signs[0] * (sizes[1:] - sizes[0]).exp() - 1
        return float(errors.square().mean().sqrt()) * math.sqrt(FOLDS - 1) * (1 + drops)

    @property
    def _drops_feedback(self) -> bool:
        """Whether it answers some measurement half as strongly as the log's own feedback did, or less.

        Slow steps in open loop look like feedback too, but like one that pushes the plant away.
        """
        plant, n = self.jury.plant, self.jury.states
        spread, alone = plant.spread, math.exp(_RUNAWAY / self.jury.rows) * torch.eye(n).double() - plant.A[0, :n, :n]
        if torch.det(alone - plant.B[0, :n] @ self.jury.feedback) <= torch.det(alone):
            return False
        own, logged = (
            each * spread[: self.jury.states] / spread[-len(each) :, None] for each in (self.law.D, self.jury.feedback)
        )
        strength = logged.square().sum(0)
        return bool(((strength > _RELIED) & ((own * logged).sum(0) <= strength / 2)).any())

    @cached_property
    def growth(self) -> float:
        return self.loop.growth()

    @cached_property
    def growth_allowed(self) -> float:
        """A drift or an integrator is a pole at 1, which a log places only to within its errors and its length."""
        if not _ROUNDING < self.growth < 3 / self.jury.rows:
            return _ROUNDING
        others = np.array([self.loop.growth(model) for model in range(1, len(self.jury.plant.A))])
        return max(_ROUNDING, min(3 / self.jury.rows, 3 * float(np.sqrt(np.mean((others - self.growth) ** 2)))))

    @cached_property
    def lost(self) -> float:
        """The share of siblings that grow faster than the log could miss.

        A slow mode that the law hardly feels is not in the sensitivity, yet the log may leave open whether it decays.
        """
        moved = np.array([self.near.growth(model) - self.growth for model in range(1, len(self.jury.plant.A))])
        return float(np.mean(self.growth + math.sqrt(FOLDS - 1) * moved > 3 / self.jury.rows))

    @property
    def is_sound(self) -> bool:
        stable = self.peak <= MOST_PEAK and self.doubt <= MOST_DOUBT and self.growth <= self.growth_allowed
        return stable and self.lost <= MOST_LOST

    def opened(self) -> np.ndarray:
        """`[m, frequencies]`: the loop at each input, with the others closed."""
        return (1 / self.sensitivity[0].diagonal(dim1=-2, dim2=-1) - 1).T.numpy()

    def margins(self, period: float) -> dict[str, float | None]:
        """With one input's loop opened at a time: a factor either way, degrees, and time. None if unbounded."""
        speeds, gain, phase, delay = self.jury.frequencies.numpy(), [], [], []
        for loop in self.opened():
            reals = np.append(
                _where_zero(loop.imag, loop.real),
                [loop[-1].real, *[loop[0].real] * int(abs(loop[0].imag) < -0.2 * loop[0].real)],
            )
            gain += [max(-each, -1 / each) for each in reals if each < -1e-9]
            size = np.log(np.abs(loop) + 1e-300)
            lags = (np.pi + _where_zero(size, np.unwrap(np.angle(loop)))) % math.tau
            phase += np.degrees(np.minimum(lags, math.tau - lags)).tolist()
            delay += (lags / _where_zero(size, speeds) * period).tolist()
        least = {
            name: float(min(each)) if each else None
            for name, each in [("gain", gain), ("phase", phase), ("delay", delay)]
        }
        return {"peak_sensitivity": self.peak, **least}


class Integrating(Robustness):
    """Of a law with integral action, to which a drift is a load like any other. The drift's own mode does not count."""

    @cached_property
    def _undrifted(self) -> float:
        plant, law = self.jury.plant, self.law
        A, B, C = without_drift(plant, self.jury.rows)
        B, C = B / plant.spread[-B.shape[1] :], C * plant.spread[: plant.n, None]
        return growth_of(torch.cat([torch.cat([A + B @ law.D @ C, B @ law.C], 1), torch.cat([law.B @ C, law.A], 1)]))

    @property
    def _is_clear(self) -> bool:
        return self._undrifted < -slowest_known(self.jury.rows) / 4

    @cached_property
    def growth(self) -> float:
        return self._undrifted if self._is_clear else super().growth

    @cached_property
    def lost(self) -> float:
        return 0.0 if self._is_clear else super().lost


def largest_gain(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] != 2:
        return matrices[..., 0, 0].abs() if matrices.shape[-1] == 1 else torch.linalg.matrix_norm(matrices, 2)
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    total, area = (matrices * matrices.conj()).real.sum((-2, -1)), 2 * (a * d - b * c).abs()
    return ((total + area).sqrt() + (total - area).clamp(min=0).sqrt()) / 2


def _where_zero(crossing: np.ndarray, values: np.ndarray) -> np.ndarray:
    before = np.nonzero(crossing[:-1] * crossing[1:] < 0)[0]
    share = crossing[before] / (crossing[before] - crossing[before + 1])
    return values[before] + share * (values[before + 1] - values[before])
