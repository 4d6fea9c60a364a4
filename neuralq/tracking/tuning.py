"""The weight on moves and the observer that reject a load fastest, at the robustness asked for."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from neuralq.data.regression import FOLDS
from neuralq.surrogates.riccati import Quadratic
from neuralq.surrogates.robustness import MOST_DOUBT, MOST_PEAK, largest_gain
from neuralq.tracking.increments import Increments, Observers
from neuralq.tracking.points import Point

_FASTEST = math.log(30)  # a speed far beyond π radians a row, where moves are as good as free
_COARSE, _FINE = 13, 7  # points on each axis of a search
_ERRORS = 0.12  # the share of the peak that two of its standard errors may add
_NEARLY = 1.05  # where the peak cannot be had, a loop within this factor of the lowest is as robust
_MIRRORED = 2.0  # the factor in a load's error that quick steps, and a quiet estimate, are worth
_HOPELESS = 3.0  # over the peak asked for
_LOUDER = 2.0  # likewise for the noise, beside the quietest loop
_WALKS = (0.2, 1.0, 5.0, 25.0)  # an offset in a reading is followed at one of these times the observer's speed
_FOLLOWED = 0.2  # of a spread: a step in a set point whose first move must be within the rate
_FINEST = 0.002  # of a spread: a step in a set point that is too small to deserve a kick, as is one within the noise


@dataclass(frozen=True)
class Goal:
    """`form` is the cost in (y, the last input, y's coming change, Δu), counted from rest at the set points."""

    tracked: list[int]
    form: Tensor

    def picks(self, model: Increments) -> Tensor:
        """The entries of the model's state on which the cost depends."""
        return model.with_motion(self.tracked or [*range(model.n + model.m)])

    def view(self, model: Increments) -> Tensor:
        """From those entries to the form's arguments, but for Δu."""
        n, m, picks = model.n, model.m, self.picks(model)
        identity = torch.eye(len(model.A), dtype=model.A.dtype)
        levels = model.unsettled(self.tracked) if self.tracked else identity[: n + m]
        return torch.cat([levels, (model.A - identity)[:n, picks]])

    def optimum(self, model: Increments, weights: Tensor, exposure: float, period: float) -> Quadratic:
        """With each of these further `weights` on the squared move."""
        view = torch.block_diag(self.view(model), torch.eye(model.m, dtype=weights.dtype))
        forms = (view.T @ self.form @ view).repeat(len(weights), 1, 1)
        forms[:, -model.m :, -model.m :] += weights[:, None, None] * torch.eye(model.m)
        return model.optimum(self.picks(model), forms, exposure, period)

    def gains(self, model: Increments, optimum: Quadratic) -> Tensor:
        """From the whole of the model's state to Δu."""
        gains = optimum.best.new_zeros(len(optimum.best), model.m, len(model.A))
        gains[..., self.picks(model)] = optimum.best[..., 1:].nan_to_num(0, 0, 0)
        return gains


@dataclass(frozen=True)
class Demands:
    """What a loop must meet, with signals in their spreads.

    Attributes:
        peak, insists: the sensitivity's, and whether the user asked for it.
        sensor: the deviation of each reading's noise.
        jitter, chatter: the most that this noise may cause in each input, and in its move.
        moves: the largest that the rates allow.
        charges_moves: whether the goal's own weight on moves is the user's, and so to be kept if it can be.
        slack: the factor by which the load's error may exceed the least, for a more robust loop.
        kicks: whether its first move after a step in the set point matters.
        eases: whether it takes such a step no faster than it watches, and so without large swings of the input.
    """

    peak: float
    insists: bool
    sensor: Tensor
    jitter: Tensor
    chatter: Tensor
    moves: Tensor
    exposure: float
    charges_moves: bool
    slack: float = 1.0
    kicks: bool = True
    eases: bool = False


@dataclass(frozen=True)
class Scores:
    """`[gains, observers]`. `excess` and `noise` are over their limits; `error` follows a step in the load."""

    peak: Tensor
    excess: Tensor
    noise: Tensor
    error: Tensor


@dataclass(frozen=True)
class Tuning:
    """The loop that was chosen. Speeds are logarithms of radians a row."""

    model: Increments
    speed: Tensor
    watch: Tensor
    weight: float
    optimum: Quadratic
    observer: Observers
    scores: Scores
    bounds: "Bounds"

    @property
    def merit(self) -> float:
        """For comparing loops that were scored on the same plants. Less is better."""
        return float(self.scores.error.clamp(1e-30, 1e30) * self.scores.excess.clamp(1, 1e9) ** 8)


class Tuner:
    """Designs on the lean model at `point`, and scores on the witness there and at `others`."""

    def __init__(self, point: Point, others: list[Point], goal: Goal, demands: Demands) -> None:
        self.point, self.goal, self.demands, self.surrogate = point, goal, demands, point.model
        self.n, self.m = point.model.n, len(point.model.signals.inputs)
        self.full = Increments.of(point.lean, self.m, point.model.rows)
        self.frequencies = point.jury.frequencies[1::2]
        self.circle = torch.exp(1j * self.frequencies)
        scale = point.jury.plant.spread[-self.m :] / point.jury.plant.spread[: self.n, None]
        self.plants = [each.jury.response[:, 1::2, :, : self.m] * scale for each in [point, *others]]
        self.slowest = math.log(min(max(4 * demands.exposure, 8 / self.surrogate.rows), 0.2))

    def tune(self, model: Increments) -> Tuning:
        """Over every speed, and then around the best."""
        for count in (_COARSE, 3 * _COARSE - 2):  # before the peak is given up, a narrow region is looked for
            speeds = torch.linspace(self.slowest, _FASTEST, count, dtype=torch.float64)
            walks = speeds.new_tensor(_WALKS if self.demands.charges_moves else _WALKS[:1])
            found = self.search(model, speeds, torch.cartesian_prod(speeds, walks))
            if not 1 < found.scores.excess < _HOPELESS:
                break
        found = self._refine(found, 1.5)
        if self._leaps and found.speed < found.watch[0, 0]:  # the first search can step over a narrow better region
            watch = torch.stack([found.speed, found.watch[:, 1]], 1)
            mirrored = self._refine(self._refine(replace(found, speed=found.watch[:, 0], watch=watch), 1.5), 0.6)
            alike = mirrored.scores.noise <= found.bounds.noise and mirrored.merit <= _MIRRORED * found.merit
            found = mirrored if alike else found
        if self.demands.slack == 1:
            return found
        bounds = replace(found.bounds, error=self.demands.slack * float(found.scores.error))
        return self._refine(replace(found, bounds=bounds), 1.5)

    def polish(self, found: Tuning) -> Tuning:
        return self._refine(self._refine(found, 0.6), 0.15)

    def search(self, model: Increments, speeds: Tensor, watches: Tensor, bounds: "Bounds | None" = None) -> Tuning:
        """Over pairs of a speed of control and a way of watching, which is a speed and a walk."""
        demands = self.demands
        if demands.charges_moves:  # an infinite speed adds no weight
            own = speeds.new_tensor([math.inf])
            speeds = torch.cat([own, speeds[speeds.isfinite()]]) if demands.insists or demands.slack > 1 else own
        weights, observers = self.weights(self.goal, speeds), self.observers(model, watches)
        optimum = self.goal.optimum(model, weights, demands.exposure, self.surrogate.period)
        scores = self.score(model, self.goal, gains := self.goal.gains(model, optimum), observers)
        rated = replace(scores, error=scores.error * self._handicap(gains, speeds, watches))
        bounds = bounds or Bounds.within(rated, demands)
        i, j = divmod(bounds.choose(rated), len(watches))
        return Tuning(
            model,
            speeds[i, None],
            watches[j, None],
            float(weights[i]),
            Quadratic(*(each[i, None] for each in vars(optimum).values())),
            observers[j],
            Scores(*(each[i, j] for each in vars(scores).values())),
            bounds,
        )

    def weights(self, goal: Goal, speeds: Tensor) -> Tensor:
        """On the move, for loops that cross over near these speeds."""
        return self._gain_at(speeds, self._charged(goal))

    def observers(self, model: Increments, watches: Tensor) -> Observers:
        speeds, walks = watches.T.contiguous()
        loads = 1 / self._gain_at(speeds, 1 / self.demands.sensor)
        return model.observers(loads, (walks * speeds.exp().clamp(max=1)).square(), self.demands.sensor)

    def laws(self, gains: Tensor, estimates: Tensor) -> Tensor:
        """`[observers, frequencies, m, ·]`: from (y, d) to u, for one matrix of gains."""
        driven, own = (gains.to(estimates.dtype) @ estimates).tensor_split([-self.m], -1)
        return _times(_inverse(torch.eye(self.m) - own), driven)

    def score(self, model: Increments, goal: Goal, gains: Tensor, observers: Observers) -> Scores:
        estimates = model.estimates(observers, self.circle)
        rows = [self._score(self.laws(each, estimates)[..., : self.n], goal) for each in gains]
        peak, excess, noise, error = (torch.stack(each).nan_to_num(1e30, 1e30) for each in zip(*rows, strict=True))
        # With nearly free moves or exact sensors, rounding can leave a Riccati equation at a root that is unstable.
        picks, most = goal.picks(model), math.exp(self.demands.exposure) + 1e-4
        steps = (model.A + model.B @ gains)[:, picks][:, :, picks], observers.transition
        unstable, blind = (
            torch.linalg.eigvals(each).abs().amax(-1) > limit for each, limit in zip(steps, (most, 1), strict=True)
        )
        return Scores(peak, excess.masked_fill(unstable[:, None] | blind, 1e30), noise, error)

    def _score(self, laws: Tensor, goal: Goal) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        demands, (misfit, band), speeds = self.demands, self.surrogate.misfit, self.frequencies
        peaks, excesses, noises, errors = [], [], [], []
        for plants, notches in zip(self.plants, self._notches, strict=True):
            sensitivity = _inverse(torch.eye(self.m) - _times(laws, plants[0]))
            fed, size = _times(sensitivity, laws), largest_gain(sensitivity)
            moved = torch.einsum("ofij,sfjk->ofsik", fed, plants[1:] - plants[0]).flatten(2, 3)
            moved = torch.view_as_real(moved * sensitivity if self.m == 1 else moved @ sensitivity)
            doubt = torch.linalg.vector_norm(moved, dim=(2, 3, 4)) * math.sqrt((FOLDS - 1) / (len(plants) - 1))
            doubt = doubt.hypot(torch.linalg.matrix_norm(_times(_times(fed.abs(), notches), sensitivity.abs())))
            if misfit:
                unknown = largest_gain(sensitivity - _times(sensitivity, sensitivity))
                doubt = doubt.hypot(misfit / 2 * (speeds / band).clamp(min=1) * unknown)
            peaks.append(size.amax(-1))
            likely = size.maximum((size + 2 * doubt) / (1 + _ERRORS)).amax(-1) / demands.peak
            known = (doubt / size.clamp(min=1)).amax(-1) <= 0.9 * MOST_DOUBT
            excesses.append(likely * torch.where(known & (peaks[-1] < MOST_PEAK), 1, 100))
            density = (_power(fed) * demands.sensor.square()).sum(-1) / math.pi
            sharp = density * _power(self.circle - 1)[:, None]
            jitter, chatter = (torch.trapezoid(each, speeds, dim=-2).sqrt() for each in (density, sharp))
            noises.append((jitter / demands.jitter).maximum(chatter / demands.chatter).amax(-1))
            errors.append(self._error(_times(plants[0], sensitivity), goal))
            if demands.charges_moves:  # the user's cost is for upsets at the outputs too
                errors.append(self._error(torch.eye(self.n) + _times(plants[0], fed), goal))
        worst = (torch.stack(each).amax(0) for each in (peaks, excesses, noises))
        return next(worst), next(worst), next(worst), torch.stack(errors).log().mean(0).exp()

    def _error(self, response: Tensor, goal: Goal) -> Tensor:
        """After a step, its spectrum's rises and falls add up to about the integral of |error|, slow tails too."""
        felt = response.abs() * self._charged(goal)[:, None]
        if goal.tracked:
            return (felt / (self.circle - 1).abs()[:, None, None]).diff(dim=1).abs().sum((1, 2, 3))
        return torch.trapezoid(felt.square().sum((-1, -2)), self.frequencies).sqrt()

    @property
    def _leaps(self) -> bool:
        """Whether its control is to be quicker than its observer."""
        return not (self.demands.charges_moves or self.demands.eases or self.demands.moves.isfinite().any())

    def _handicap(self, gains: Tensor, speeds: Tensor, watches: Tensor) -> Tensor:
        """What a load's error does not show. Swapping the two speeds gives nearly the same loop, but slower steps."""
        demands, tracked = self.demands, self.goal.tracked
        if demands.charges_moves:
            return 1 + speeds.isfinite()[:, None]
        pulls, lead = gains[..., tracked].abs(), speeds[:, None] - watches[:, 0]
        rough = pulls @ demands.sensor[tracked].clamp(min=_FINEST) * demands.kicks / demands.jitter
        handicap = rough.amax(-1, keepdim=True).clamp(min=1) ** 0.15
        if demands.moves.isfinite().any() and not demands.eases:  # as quick as the rates can follow
            hasty = (_FOLLOWED * pulls / demands.moves[:, None]).flatten(1).amax(-1, keepdim=True)
            return handicap * hasty.clamp(min=1) ** 2 * (-0.3 * speeds[:, None].clamp(max=0)).exp()
        return handicap * (lead if demands.eases else -lead).clamp(0, 3).exp()

    def _refine(self, found: Tuning, reach: float) -> Tuning:
        """Within `reach` steps of the first search."""
        offsets = torch.linspace(-reach, reach, _FINE, dtype=torch.float64) * (_FASTEST - self.slowest) / (_COARSE - 1)
        speeds, watching = ((each + offsets).clamp(min=self.slowest) for each in (found.speed, found.watch[0, 0]))
        return self.search(found.model, speeds, torch.cartesian_prod(watching, found.watch[:, 1]), found.bounds)

    def law(self, found: Tuning) -> Tensor:
        gains = self.goal.gains(found.model, found.optimum)[0]
        return self.laws(gains, found.model.estimates(found.observer, self.circle))[0]

    def bandwidth(self, found: Tuning) -> float:
        """The frequency at which the loop's gain first falls below one, or below half its largest."""
        size = largest_gain(self.law(found)[..., : self.n] @ self.plants[0][0]).nan_to_num(0)
        weak = (size < min(1, float(size.max()) / 2)) & (torch.arange(len(size)) > size.argmax())
        return float(self.frequencies[int(weak.long().argmax()) - 1])

    def _charged(self, goal: Goal) -> Tensor:
        return goal.form.diagonal()[: self.n].clamp(min=0).sqrt()

    def _gain_at(self, speeds: Tensor, outputs: Tensor) -> Tensor:
        """The squared response of weighted outputs to a move, made to fall with the frequency."""
        logs = self._logs
        sizes = (self._power * outputs.square()).sum(-1).flip(0).cummax(0).values.flip(0).clamp(min=1e-300).log()
        inside = np.interp(speeds.numpy(), logs.numpy(), sizes.numpy())
        return (torch.from_numpy(inside) - 4 * (speeds - logs[-1]).clamp(min=0)).exp()

    @cached_property
    def _notches(self) -> list[Tensor]:
        """How far each response dips below its surroundings. A zero may be the fit's own, and is not to be inverted."""
        sizes = [plants[0].abs() for plants in self.plants]
        return [each.cummax(0).values.minimum(each.flip(0).cummax(0).values.flip(0)) - each for each in sizes]

    @cached_property
    def _logs(self) -> Tensor:
        return torch.linspace(self.slowest - 1, 0, 48, dtype=torch.float64)

    @cached_property
    def _power(self) -> Tensor:
        return _power(self.full.response(torch.exp(1j * self._logs.exp()))[..., : self.m]).sum(-1)


@dataclass(frozen=True)
class Bounds:
    """The demands as far as a plant can meet them, on the scale of `Scores`. With an `error`, robustness is sought."""

    excess: float
    noise: float
    error: float | None = None

    @staticmethod
    def within(scores: Scores, demands: Demands) -> "Bounds":
        """Noise gives way only to a peak that was asked for, or where no loop is quiet."""
        excess, noise = scores.excess, scores.noise
        most = max(1, _LOUDER * float(noise[excess <= max(MOST_PEAK, float(excess.min()))].min()))
        if demands.insists and (excess <= 1).any():
            most = max(most, float(noise[excess <= 1].min()))
        least = float(excess[noise <= most].min())
        return Bounds(1 if least <= 1 or demands.insists else _NEARLY * least, most)

    def choose(self, scores: Scores) -> int:
        """The best within the bounds, or else the nearest to them."""
        beyond = (scores.excess / self.excess).maximum((scores.noise / self.noise) ** 0.25)
        merit = scores.error * scores.excess**0.2  # of loops with nearly the same error, the more robust wins
        if self.error is not None:
            beyond, merit = beyond.maximum(scores.error / self.error), scores.excess * scores.noise**0.1
        return int(merit.masked_fill(beyond > max(1, float(beyond.min())), math.inf).argmin())


def holding(output: int, n: int, m: int, foresight: float = 0.0) -> Goal:
    """To hold one output, as it will be in `foresight` rows at its present rate."""
    error = torch.zeros(2 * (n + m), dtype=torch.float64)
    error[output], error[n + m + output] = 1, foresight
    return Goal([output], torch.outer(error, error))


def _power(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()


def _times(left: Tensor, right: Tensor) -> Tensor:
    """For very many small matrices, where `@` is slow."""
    if left.shape[-1] > 4:
        return left @ right
    terms = (left[..., i, None] * right[..., None, i, :] for i in range(left.shape[-1]))
    return sum(terms, start=next(terms))


def _inverse(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] != 2:
        return 1 / matrices if matrices.shape[-1] == 1 else torch.linalg.inv_ex(matrices).inverse
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    return (torch.stack([d, -b, -c, a], -1) / (a * d - b * c)[..., None]).unflatten(-1, (2, 2))
