"""How much a policy would change on other data like these: a jackknife over the folds of the moments."""

import math
from dataclasses import dataclass

import scipy.special
import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares
from neuralq.losses.linear_residual import Instruments
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import Basis
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers import newton
from neuralq.solvers.level import sample_states
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter
from neuralq.solvers.settings import Objective

_NETWORK_FEATURES = 24


@dataclass(frozen=True)
class Resampling:
    """Weights of `witness`, a linear Q-function that is, or that mirrors, the one learned.

    Attributes:
        left_out: `[folds, ..., d]`, the change in theta when each fold is left out.
        draws: the same, enlarged to the size of the sampling error, and with J's response for a quadratic.
    """

    witness: LinearQ
    theta: Tensor
    left_out: Tensor
    draws: Tensor

    def uncertainty(self, q: QFunction, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The policy's RMS change in scaled inputs, its cost per unit time, and whether it swamps a linear policy."""
        features, scale = self.witness.features(x), self.witness.domain.inputs.scale
        central = self.witness.respond(x, features, self.theta)
        best, least = central.policy(), central.least()[0]
        policies = [self.witness.respond(x, features, self.theta + draw).policy() for draw in self.draws]
        spread = ((torch.stack(policies) - best) / scale).square().mean((0, -2, -1)).sqrt()
        regret = (torch.stack([central.at(u) for u in policies]) - least).mean((0, -1))
        if not self.witness.is_quadratic:
            return spread, regret, torch.zeros_like(spread, dtype=torch.bool)
        # Another solver may have stopped short of the witness's answer, which is exact.
        regret = regret + (central.at(q.dependence(x).policy()) - least).mean(-1)
        return spread, regret, ~(spread <= 0.4 * (best / scale).var(-2).mean(-1).sqrt() + 1e-6)

    def gain_margin(self) -> Tensor | None:
        """Half the width of a 95 % interval for each entry of the gain."""
        gains = [self.witness.gain(self.theta + draw) for draw in [0 * self.theta, *self.draws]]
        if any(each is None for each in gains):
            return None
        central, *others = (each[0] for each in gains if each)
        return (
            scipy.special.stdtrit(len(self.draws) - 1, 0.975) * (torch.stack(others) - central).square().mean(0).sqrt()
        )


@torch.no_grad()
def resample(
    q: QFunction, data: Recording, solution: newton.Solution | None, instruments: Instruments | None
) -> Resampling:
    x = sample_states(q, data)
    if solution is None and isinstance(q, LinearQ) and (q.is_quadratic or q.domain.agents or q.gain()):
        witness = LinearQ(q.domain, data)
        solution = newton.solve(witness, data, Objective(), Reporter(), instruments)
    if solution is not None:
        moments, weights = solution.moments, solution.weights
    else:
        witness = LinearQ(q.domain, data, _Mirror(q))
        moments = Moments(witness, instruments=instruments).add_all(data)
        weights = least_squares(witness.features(x), q.value_of(x))
    witness, extended = moments.q, torch.cat([weights, torch.ones_like(weights[..., :1])], -1)[..., None]
    grams, crosses = moments.normal_equations(moments.folds)
    crosses = crosses @ extended
    gram, cross = grams.sum(0), crosses.sum(0)
    penalty = moments.penalty(gram)
    theta = torch.linalg.solve_ex(gram + penalty, cross).result
    # Each fold shrinks towards its own random prior, so that what the data leave open shows as variation.
    priors = torch.randn(crosses.shape, dtype=cross.dtype, generator=torch.Generator().manual_seed(0)).to(cross)
    priors = moments.penalty(gram, 0.0) @ priors * q.domain.cost_scale * witness.is_quadratic
    folds = zip(grams, crosses, priors, strict=True)
    left_out = torch.stack(
        [torch.linalg.solve_ex(gram + penalty - a, cross - b + prior).result for a, b, prior in folds]
    )
    left_out, theta = (left_out - theta)[..., 0] * (solution.magnification if solution else 1), theta[..., 0]
    draws = math.sqrt(len(left_out) - 1) * (left_out - left_out.mean(0))
    if solution is not None and witness.is_quadratic:
        points, generator = solution.points, solution.generator
        v = points.least(theta)[1]
        pushes = points.sensitivity(v) @ draws.movedim(0, -1)
        moves = torch.linalg.solve_ex(points.jacobian(generator, v, 1e-9 * q.domain.rate), pushes).result
        moves[..., 0, :] = 0
        draws = draws + (generator[..., :-1] @ moves).movedim(-1, 0)
    return Resampling(witness, theta, left_out, draws)


class _Mirror(Basis):
    """A Q-function's value and the main directions of its features, as a fixed basis."""

    def __init__(self, q: QFunction) -> None:
        super().__init__()
        self.q = q
        self.directions = torch.zeros(0)

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        value = self.q.value_of(x) / domain.value_scale
        features = self.q.features(x).to(x.dtype) @ self.directions
        return torch.cat([torch.ones_like(value)[..., None], value[..., None], features], -1)

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        return slice(0, size), slice(0, size), slice(0, 1)

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        features = self.q.features(x[:: max(1, len(x) // 2048)]).to(x.dtype)
        centred = features - features.mean(0)
        self.directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -_NETWORK_FEATURES:]
        super().calibrate(x, domain)
