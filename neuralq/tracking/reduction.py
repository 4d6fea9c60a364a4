"""Cutting a tuned loop's model to few states, so that its controller is small and any basis can hold its Q-function."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from neuralq.surrogates.linear import growth_of
from neuralq.tracking.increments import Increments
from neuralq.tracking.tuning import Tuner, Tuning

_FADING = 0.2  # of the bandwidth
_OVER, _LOOKS = 30, 60  # a step is over in this many times the inverse bandwidth, and is looked at this often
_WORSE = (1.03, 1.03, 1.3, 1.06)  # the factors by which the cut may raise each of a loop's scores
_STRAYS = 0.06  # of its answer to the disturbances
_OVERSHOOT, _LEFT = 0.01, 1e-3  # shares of a step in a set point that the cut may add, and leave
_COMPACT = 1.25  # the factor in the error that a much smaller model is worth, once it has been tuned for itself


def tune_compactly(tuner: Tuner) -> Tuning:
    """Tune on the whole model, find the fewest states that act alike, and tune those finely."""
    whole = tuner.tune(tuner.full)
    cuts = _Cuts(tuner, whole)
    sound = []
    for model in cuts.models:
        if scores := cuts.hear(model):
            if max(scores) <= 1:
                break
            sound.append((max(scores), model))
    if model is tuner.full and sound:
        least = min(worst for worst, _ in sound)
        rival = tuner.polish(tuner.tune(next(each for worst, each in sound if worst <= 1.1 * least)))
        if rival.merit <= _COMPACT * whole.merit and cuts.steps_well(rival):
            return rival
    return tuner.polish(replace(whole, model=model))


class _Cuts:
    """Fading puts the modes that are far slower than the loop last, since its integral action covers them."""

    def __init__(self, tuner: Tuner, whole: Tuning) -> None:
        self.tuner, self.whole, self.bandwidth, full = tuner, whole, tuner.bandwidth(whole), tuner.full
        self.weight, fading = whole.speed.new_tensor([whole.weight]), _FADING * self.bandwidth
        costly = tuner.goal.optimum(full, self.weight, 2 * fading, 1.0).value[0, -full.order :, -full.order :]
        uncertain = tuner.observers(replace(full, A=full.A * math.exp(-fading)), whole.watch).error
        self.models = full.reductions(costly, uncertain[0, tuner.n :, tuner.n :])
        self.answers, loop = self._answers(whole), self._loop(whole)
        self.most, self.step = max(growth_of(loop), 0) + 1 / tuner.surrogate.rows, self._step(loop)

    def hear(self, model: Increments) -> list[float]:
        """With the same tuning on this model: each score over what is allowed. Empty if the loop is not sound."""
        tuner, goal = self.tuner, self.tuner.goal
        optimum = goal.optimum(model, self.weight, tuner.demands.exposure, 1.0)
        cut = replace(self.whole, model=model, optimum=optimum, observer=tuner.observers(model, self.whole.watch))
        if (self._answers(cut) - self.answers).norm() > _STRAYS * self.answers.norm() or not self.steps_well(cut):
            return []
        scores = tuner.score(model, goal, goal.gains(model, optimum), cut.observer)
        pairs = zip(vars(scores).values(), vars(self.whole.scores).values(), _WORSE, strict=True)
        return [float(mine / (factor * before + 1e-300)) for mine, before, factor in pairs]

    def steps_well(self, cut: Tuning) -> bool:
        """On the whole model. A signal that is foreseen badly leaves an overshoot, or an error that lasts."""
        loop = self._loop(cut)
        if not growth_of(loop) < self.most:
            return False
        overshoot, left = self._step(loop)
        return overshoot <= self.step[0] + _OVERSHOOT and left <= 2 * self.step[1] + _LEFT

    def _answers(self, found: Tuning) -> Tensor:
        return self.tuner.law(found)[self.tuner.frequencies <= self.bandwidth, :, self.tuner.n :]

    def _loop(self, found: Tuning) -> Tensor:
        return self.tuner.full.under(found.model, self.tuner.goal.gains(found.model, found.optimum)[0], found.observer)

    def _step(self, loop: Tensor) -> tuple[float, float]:
        """The overshoot after a step in each set point, and what is left of it."""
        tracked, onward = self.tuner.goal.tracked, loop.matrix_power(math.ceil(_OVER / _LOOKS / self.bandwidth))
        states, overshoot = torch.eye(len(loop), dtype=loop.dtype)[:, tracked], 0.0
        for _ in range(_LOOKS * bool(tracked)):
            states = onward @ states
            overshoot = max(overshoot, -float(states[tracked].diagonal().min()))
        return overshoot, float(states[tracked].norm())
