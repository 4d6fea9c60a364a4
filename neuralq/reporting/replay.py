"""How well the surrogate simulates stretches of the log that its weights were fitted without."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.motion import state_change
from neuralq.data.regression import FOLDS, fold_of
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.linear import growth_of
from neuralq.surrogates.sums import typical_length

_STRETCHES = 3  # in each fold
_LONGEST = 300  # rows
_GROWTH = 2.0  # e-folds: with no feedback, an unstable plant parts from any model


@dataclass(frozen=True)
class Replay:
    """`[rows, stretches, n]`. Each simulation starts from the log, and then sees only the logged inputs."""

    logged: Tensor
    simulated: Tensor

    @property
    def errors(self) -> tuple[Tensor, Tensor]:
        """The RMS error of the surrogate, and that of taking each signal to stay where it began."""
        own, still = (
            each.square().mean((0, 1)).sqrt() for each in (self.simulated - self.logged, self.logged - self.logged[0])
        )
        return own, still


def replay(found: Identified) -> Replay | None:
    """Each sibling is the jackknife's step to the fit without its fold, made longer. None if no stretch lies in one."""
    model, rows, places = found.surrogate, found.rows, found.places
    size = model.starts.shape[1]
    growth = growth_of(model.linearise(model.centre[:size], model.centre[size:], model.lean[:1]).A[0])
    most = min(10 * model.pace + 3 * model.dead_time(), _GROWTH / max(growth, 1e-9), _LONGEST)
    length = max(1, round(min(most, typical_length(rows) / 2, model.rows / (5 * FOLDS))))
    folds = fold_of(rows.number, model.rows)
    whole = (rows.remaining()[places] >= length) & (folds[places] == folds[(places + length).clamp(max=len(rows) - 1)])
    among = {fold: picks for fold in range(FOLDS) if len(picks := (whole & (folds[places] == fold)).nonzero()[:, 0])}
    if not among:
        return None
    picks = torch.stack(
        [each[(2 * torch.arange(_STRETCHES) + 1) * len(each) // (2 * _STRETCHES)] for each in among.values()]
    )
    weights = model.lean[0].lerp(model.lean[1:][list(among)], 1 / math.sqrt(FOLDS - 1))
    steps, path = places[picks] + torch.arange(length + 1)[:, None, None], [model.starts[picks]]
    for inputs in rows.inputs[steps[:-1]]:
        path.append(model.advance(path[-1], inputs, weights))
    simulated, logged = torch.stack(path)[..., : model.n].flatten(1, 2), rows.states[steps].flatten(1, 2)
    turned = state_change(logged[:-1], logged[1:], model.is_angle).cumsum(0)
    return Replay(torch.cat([logged[:1], logged[0] + turned]), simulated)
