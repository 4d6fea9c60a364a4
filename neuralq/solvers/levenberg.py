"""Levenberg-Marquardt on the smoothed Bellman error, for a linear basis or a small network."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from neuralq.data import ranks
from neuralq.data.recording import Recording
from neuralq.data.regression import thin
from neuralq.data.windows import Windows
from neuralq.errors import InputError
from neuralq.losses.eligibility import affine_weights
from neuralq.losses.linear_residual import LinearResidual
from neuralq.losses.residual import residual
from neuralq.memory.scaling import farthest_points
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.moments import chunk_rows
from neuralq.solvers.progress import Reporter
from neuralq.solvers.sampler import is_held_out

_MOST_PARAMETERS = 3_000
_WINDOWS = 1_500
_ENOUGH = 1e-9  # a network's mean squared residual, over the cost's variance
Normal = tuple[Tensor, Tensor, float]  # J'J, J'δ and δ'δ, for the residuals δ and their Jacobian J


def minimise_linear(q: LinearQ, data: Recording, beta: float | None, reporter: Reporter) -> None:
    """Each iteration is one pass over the data."""

    def normal() -> Normal:
        stream, weights = LinearResidual(q, convex=False, beta=beta), affine_weights(q)
        products = weights.new_zeros(len(weights), len(weights), dtype=torch.float64)
        for rows in q.domain.stream(data, chunk_rows(q)):
            matrix = stream(rows).matrix.double()
            matrix[:, 0] = matrix @ weights.double()
            products += matrix.T @ matrix
        products = (ranks.add_up(products) if data.shared else products) / (data.steps * q.domain.cost_scale**2)
        return products[1:, 1:], products[1:, 0], float(products[0, 0])

    _iterate(q, [q.value_weights, q.theta], normal, None, reporter, iterations=60)


def require_small(q: QFunction) -> None:
    count = sum(each.numel() for each in q.parameters() if each.requires_grad)
    if count > _MOST_PARAMETERS:
        raise InputError(
            f"Newton's method takes at most {_MOST_PARAMETERS:,} parameters, and this network has {count:,}. "
            'Use smaller layers, or solver = "minibatch".'
        )


def minimise_network(q: QFunction, data: Recording, reporter: Reporter, only_if_smooth: bool = False) -> None:
    """With `only_if_smooth`, the result is kept only if it fits held-out data far better than its start.

    Noise sets a floor under the error, and would bias the result.
    """
    twin = _Residual(copy.deepcopy(q).double())
    steps = twin.q.domain.excerpt(data)
    held = is_held_out(steps.rows.number[steps.firsts], len(data))
    # Windows spread evenly over the data, so that the states seldom visited are fitted too.
    kept, held_out = steps.firsts[~held], steps.windows(steps.firsts[held][thin(int(held.sum()), _WINDOWS)])
    kept = kept[thin(len(kept), 8 * _WINDOWS)]
    x, u = steps.rows.states[kept], steps.rows.inputs[kept]
    places = torch.cat([twin.q.domain.scaling(x), twin.q.domain.inputs.encode(u)], -1)
    windows = steps.windows(kept[farthest_points(places, _WINDOWS)])
    parameters = {name: each for name, each in twin.named_parameters() if each.requires_grad}

    def one(values: dict[str, Tensor], *window: Tensor) -> Tensor:
        return torch.func.functional_call(twin, values, (Windows(*(each[None] for each in window)),))[0]

    def normal() -> Normal:
        each_window = torch.vmap(torch.func.grad_and_value(one), (None, 0, 0, 0, 0, 0))
        gradients, delta = each_window(
            {name: each.detach() for name, each in parameters.items()}, *vars(windows).values()
        )
        jacobian = torch.cat([each.flatten(1) for each in gradients.values()], 1)
        return (
            jacobian.T @ jacobian / len(delta),
            jacobian.T @ delta / len(delta),
            float(delta.square().mean()),
        )

    def error(on: Windows = windows) -> float:
        return float(twin(on).square().mean())

    with torch.no_grad():
        before = error(held_out)
        for iterations, needed in [(15, 2), (485, 10)]:
            _iterate(twin.q, list(parameters.values()), normal, error, reporter, iterations)
            if only_if_smooth and not error(held_out) < before / needed:
                return
    q.load_state_dict(twin.q.state_dict())


@torch.no_grad()
def _iterate(
    q: QFunction,
    parameters: list[nn.Parameter],
    normal: Callable[[], Normal],
    error: Callable[[], float] | None,
    reporter: Reporter,
    iterations: int,
) -> None:
    """`error` is a cheaper way to δ'δ. A linear basis has none, and damps each weight by its own scale."""

    def assign(vector: Tensor) -> None:
        for parameter, part in zip(parameters, vector.split([each.numel() for each in parameters]), strict=True):
            parameter.copy_(part.view_as(parameter))

    (hessian, gradient, least), damping = normal(), 1e-4
    for iteration in range(iterations):
        start, diagonal = parameters_to_vector(parameters), hessian.diagonal()
        scale = torch.diag(diagonal.mean().expand_as(diagonal) if error else diagonal + 1e-12 * diagonal.max())
        while damping < 1e6:
            assign(start - torch.linalg.solve_ex(hessian + damping * scale, gradient).result)
            trial = None if error else normal()
            found = error() if error else trial[2] if trial else math.inf
            if found < least:
                break
            damping *= 4 if error else 100
        else:
            assign(start)
            return
        reporter("levenberg-marquardt", (iteration + 1) / iterations, q, {"loss/bellman": found / 2})
        if found > (1 - 1e-8) * least or (error and found < _ENOUGH):
            return
        (hessian, gradient, least), damping = trial or normal(), max(damping / (3 if error else 10), 1e-13)


class _Residual(nn.Module):
    def __init__(self, q: QFunction) -> None:
        super().__init__()
        self.q = q

    def forward(self, windows: Windows) -> Tensor:
        delta, weight = (
            residual(self.q, windows) / self.q.domain.cost_scale,
            self.q.weight(windows.states[..., 0, :]),
        )
        return delta if weight is None else weight.sqrt() * delta
