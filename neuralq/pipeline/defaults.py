"""Which kinds of Q-function suit a log, where the user does not say: chosen from the data, never from a task's name."""

import copy

import torch

from neuralq.checks.judges import Judge
from neuralq.data.regression import thin, unexplained
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import RBF, Indicators, Polynomial
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.surrogates.chain import is_finite_chain
from neuralq.surrogates.surrogate import circling

_RBF_DIMENSIONS = 3  # beyond this, a few hundred centres no longer cover the data
_QUARTIC_DIMENSIONS = 4


def main_kind(judge: Judge, domain: Domain, seed: int) -> QFunction:
    """A table for a finite chain; quadratic where that is exact; RBF in few dimensions; otherwise the MLP."""
    data = judge.data
    if domain.inputs.finite and is_finite_chain(data):
        return LinearQ(domain, data, Indicators())
    if domain.agents or is_linear_quadratic(judge):
        return LinearQ(domain, data)
    if len(domain.names) <= _RBF_DIMENSIONS and domain.inputs.width <= 3:
        return LinearQ(domain, data, RBF(300 if _suits_polynomials(domain) and len(domain.names) > 1 else None))
    return MLP(domain, seed=seed)


def polynomials(judge: Judge, domain: Domain) -> list[QFunction]:
    """Those worth trying beside a flexible kind. On a mildly nonlinear plant they are less noisy."""
    if not _suits_polynomials(domain) or domain.agents or is_linear_quadratic(judge):
        return []
    degrees = [2, 4] if len(domain.names) <= _QUARTIC_DIMENSIONS else [2]
    return [LinearQ(copy.deepcopy(domain), judge.data, Polynomial(degree, local=True)) for degree in degrees]


def is_linear_quadratic(judge: Judge) -> bool:
    domain = judge.domain
    if domain.agents or domain.inputs.finite or circling(domain.low, domain.high, domain.cost.is_angle).any():
        return False
    quadratic = judge.designer.is_quadratic if judge.designer else _samples_are_quadratic(judge)
    return quadratic and judge.identified.surrogate.is_linear


def _suits_polynomials(domain: Domain) -> bool:
    circles = circling(domain.low, domain.high, domain.cost.is_angle).any()
    return domain.problem.knows_cost and not (circles or domain.inputs.finite)


def _samples_are_quadratic(judge: Judge) -> bool:
    """In the measured state and the input together. A cost known by samples must not end episodes either."""
    domain = judge.domain
    steps = domain.excerpt(judge.data)
    if steps.rows.has_endings:
        return False
    picks = steps.firsts[thin(len(steps.firsts), 4096)]
    x, u, cost = steps.rows.states[picks], steps.rows.inputs[picks], steps.rates[picks]
    z = torch.cat([torch.ones_like(x[:, :1]), domain.scaling(x, periodic=False), domain.inputs.encode(u)], 1)
    i, j = torch.triu_indices(z.shape[1], z.shape[1])
    return len(i) < len(picks) and bool(unexplained(z[:, i] * z[:, j], cost[:, None]).std() < 1e-3 * cost.std())
