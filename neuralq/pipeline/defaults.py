"""What to learn with where the user does not say: chosen from the data, never from a task's name."""

import math

import torch

from neuralq.checks.survey import Survey
from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares, thin
from neuralq.errors import InputError
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import RBF, Indicators, Polynomial
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.solvers.settings import SOLVERS, Minibatch, Newton, Objective, Online, Solver

_RBF_DIMENSIONS = 3
_QUARTIC_DIMENSIONS = 4
_TABLE_STATES = 200


def choose_q(survey: Survey, data: Recording, seed: int) -> QFunction:
    """A table for a finite chain; quadratic where that is exact; RBF in few dimensions; otherwise the MLP."""
    domain, x = survey.domain, survey.x
    if domain.inputs.finite and torch.equal(x, x.round()) and len(x.unique(dim=0)) <= _TABLE_STATES:
        return LinearQ(domain, data, Indicators())
    if domain.agents or (_suits_polynomials(domain) and _cost_is_quadratic(survey) and survey.is_linear):
        return LinearQ(domain, data)
    if len(domain.names) <= _RBF_DIMENSIONS and domain.inputs.width <= 3:
        has_rivals = _suits_polynomials(domain) and domain.problem.knows_cost
        return LinearQ(domain, data, RBF(300 if has_rivals and len(domain.names) > 1 else None))
    return MLP(domain, seed=seed)


def rivals(q: QFunction, data: Recording) -> list[QFunction]:
    """Polynomials worth trying beside a flexible choice. On a mildly nonlinear plant they are less noisy."""
    domain = q.domain
    if kind_of(q) not in ("rbf", "mlp") or not (_suits_polynomials(domain) and domain.problem.knows_cost):
        return []
    degrees = [2, 4] if len(domain.names) <= _QUARTIC_DIMENSIONS else [2]
    return [LinearQ(domain, data, Polynomial(degree, local=True)) for degree in degrees]


def suits_product_rule(q: QFunction, survey: Survey) -> bool:
    """Whether `q` is the quadratic of a linear plant with a known quadratic cost."""
    domain = q.domain
    plain = kind_of(q) == "quadratic" and not getattr(q, "tied", False) and not domain.agents
    return (
        plain
        and domain.problem.knows_cost
        and _suits_polynomials(domain)
        and _cost_is_quadratic(survey)
        and survey.is_linear
    )


def _suits_polynomials(domain: Domain) -> bool:
    circles = ((domain.high - domain.low > 1.8 * math.pi) & domain.cost.is_angle).any()
    return not (circles or domain.inputs.finite)


def choose_method(
    q: QFunction, loss: str | None, solver: str | Solver | None, beta: float | None, kappa: float | None
) -> tuple[Objective, Solver]:
    if solver is None:
        fixed = isinstance(q, LinearQ) and not any(each.requires_grad for each in q.basis.parameters())
        solver = Newton() if fixed else Minibatch()
    elif isinstance(solver, str):
        if solver not in SOLVERS:
            raise InputError(f"The solver is {solver!r}. Give one of {', '.join(SOLVERS)}.")
        solver = SOLVERS[solver]()
    network_newton = isinstance(solver, Newton) and not isinstance(q, LinearQ)
    if loss is None:
        scalar = isinstance(solver, Online) and solver.gain == "scalar"
        smoothed = beta is not None and not isinstance(solver, Minibatch)
        loss = "bellman" if network_newton or scalar or smoothed or getattr(q, "tied", False) else "galerkin"
    if network_newton and loss != "bellman":
        raise InputError('For a network, Newton\'s method takes the loss "bellman". Or use solver = "minibatch".')
    return Objective(loss, beta, kappa), solver


def kind_of(q: QFunction) -> str:
    if not isinstance(q, LinearQ):
        return type(q).__name__.lower()
    return "quadratic" if q.is_quadratic else type(q.basis).__name__.lower()


def _cost_is_quadratic(survey: Survey) -> bool:
    """In the measured state and the input together. A cost known by samples must not end episodes either."""
    domain, rows = survey.domain, survey.rows
    if rows.terminal is not None and rows.terminal.any():
        return False
    picks = survey.firsts[thin(len(survey.firsts), 4096)]
    x, u = rows.states[picks], rows.inputs[picks]
    if rows.costs is not None and not domain.problem.knows_cost:
        z = torch.cat([torch.ones_like(x[:, :1]), domain.scaling(x, periodic=False), domain.inputs.encode(u)], 1)
        i, j = torch.triu_indices(z.shape[1], z.shape[1])
        columns, cost = z[:, i] * z[:, j], rows.costs[picks]
        return bool((cost - columns @ least_squares(columns, cost)).std() < 1e-3 * cost.std())
    # A quadratic has no third difference along any line.
    x = domain.cost.near_goal(x[:, : len(domain.low)])
    shift = len(x) // 2
    along = [domain.cost(x.lerp(x.roll(shift, 0), k / 3), u.lerp(u.roll(shift, 0), k / 3)) for k in range(4)]
    return bool((along[3] - 3 * along[2] + 3 * along[1] - along[0]).abs().max() < 1e-6 * domain.cost_scale)
