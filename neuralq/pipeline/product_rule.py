"""The quadratic Q-function of a linear plant, where the data do not pin down every product of signals.

Galerkin's equations treat each product as a feature of its own. A two-level input, a long history or a
short noisy log leaves some of them open. For a linear plant, though, the step of a product follows from the
steps of its factors, which the same data do identify. So the moments are taken over steps of the survey's
linear predictor, at well-spread states and inputs. This amounts to identifying a linear model.
"""

from dataclasses import replace

import torch
from torch import Tensor

from neuralq.checks.predictor import Predictor, state_change
from neuralq.checks.survey import Survey
from neuralq.data.recording import Recording
from neuralq.data.regression import FOLDS
from neuralq.data.rows import Rows
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers import newton
from neuralq.solvers.fixed_point import FixedPoint
from neuralq.solvers.level import anchor
from neuralq.solvers.moments import Moments
from neuralq.solvers.progress import Reporter

NOTE = "The data leave some products of signals open, so these were inferred from a linear model of the log."
_SHRINK = 1e-3  # the folds' models differ by this share of their jackknife errors, so that the response is linear


@torch.no_grad()
def solve(q: LinearQ, data: Recording, survey: Survey) -> newton.Solution:
    domain, predictor = q.domain, survey.predictor
    generator, count = torch.Generator().manual_seed(0), max(3 * q.theta.numel(), 256)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(survey.x)

    # Mixtures of logged states keep any linear relation among them, and break every quadratic one.
    offsets = state_change(domain, domain.anchor, survey.x)
    picks = torch.randint(len(offsets), (count, 8), generator=generator)
    size = 0.1 if domain.problem.angles else 0.35
    x = domain.anchor + offsets.mean(0) + size * ((offsets - offsets.mean(0))[picks] * normal(count, 8, 1)).sum(1)
    u = domain.inputs.centre + size * domain.inputs.scale * normal(count, domain.inputs.width)
    moments = Moments(q)
    for fold, left_out in enumerate(survey.left_out_weights(FOLDS)):
        weights = predictor.weights - _SHRINK * (FOLDS - 1) * (left_out - predictor.weights)
        moments.add(_steps(replace(predictor, weights=weights), x, u, fold), FOLDS * 3)
    solution = newton.galerkin(moments, FixedPoint(q, x), Reporter())
    anchor(q, data)
    return replace(solution, magnification=1 / _SHRINK)


def _steps(predictor: Predictor, x: Tensor, u: Tensor, number: int) -> Rows:
    """A trajectory of one panel from each state, under a constant input."""
    domain, path = predictor.regressors.domain, [x]
    for _ in range(1 if domain.signals.hold else 2):
        path.append(predictor(path[-1], u))
    place = torch.arange(len(path), device=x.device).repeat(len(x))
    states, inputs = torch.stack(path, 1).flatten(0, 1), u.repeat_interleave(len(path), 0)
    return Rows(domain.period * place.double(), states, inputs, place == 0, torch.full_like(place, number))
