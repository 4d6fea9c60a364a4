"""Where the Bellman residual vanishes at every state and input of a linear plant with a quadratic cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import scipy.linalg
import torch
from torch import Tensor

_DOUBLINGS = 40  # a horizon of 10¹² rows


@dataclass(frozen=True)
class Quadratic:
    """J = (1, x)' value (1, x) and A = (u - best (1, x))' curvature (u - best (1, x)), in departures from an origin."""

    value: Tensor
    best: Tensor
    curvature: Tensor


def quadratic_form(function: Callable[[Tensor], Tensor], point: Tensor, nudges: Tensor) -> Tensor:
    """M in function(point + d) = (1, d)' M (1, d), by central differences, which are exact on a quadratic.

    Any dimensions of the function's value follow the two of M.
    """
    steps = torch.diag(nudges)
    middle, up, down = function(point[None]), function(point + steps), function(point - steps)
    same, opposed = steps[:, None] + steps, steps[:, None] - steps
    second = function(point + same) + function(point - same) - function(point + opposed) - function(point - opposed)
    nudges = nudges.view(-1, *[1] * (middle.dim() - 1))
    slope, curvature = (up - down) / (4 * nudges), second / (8 * nudges * nudges[:, None])
    return torch.cat([torch.cat([middle, slope])[None], torch.cat([slope[:, None], curvature], 1)])


def joint_step(A: Tensor, B: Tensor, drift: Tensor) -> Tensor:
    """One row's step of (1, x, u) under a held input."""
    size = A.shape[-1]
    step = torch.eye(1 + size + B.shape[-1], dtype=A.dtype).repeat(*A.shape[:-2], 1, 1)
    step[..., 1 : 1 + size, :] = torch.cat([drift[..., None], A, B], -1)
    return step


def generator(step: Tensor) -> Tensor | None:
    """The logarithm of a step: the flow, in time of a row, that passes through it. None if no real one does."""
    poles = torch.linalg.eigvals(step)
    if (poles.abs() < 1e-6).any() or (poles.angle().abs() > 0.9 * math.pi).any():
        return None
    root, halvings = step.numpy(), 0
    while abs(root - (identity := torch.eye(len(step)).numpy())).sum(1).max() > 0.1 and halvings < 30:
        root, halvings = scipy.linalg.sqrtm(root).real, halvings + 1
    ratio = torch.linalg.solve(torch.from_numpy(root + identity), torch.from_numpy(root - identity))
    return 2 ** (halvings + 1) * sum(ratio.matrix_power(power) / power for power in range(1, 12, 2))


def held_optimum(
    step: Tensor, rate: Tensor, exposure: float, period: float, inputs: int, middle: Tensor | None = None
) -> Quadratic:
    """For a held input. `rate` is the cost's form in (1, x, u), and `exposure` the discount in a row.

    As in the residual, a row's cost is taken by the trapezoid rule; given the step to its `middle`, by Simpson's.
    """
    fade, size = math.exp(-exposure), step.shape[-1] - inputs
    cost = (rate + fade * step.mT @ rate @ step) / 2
    if middle is not None:
        cost = (cost + 2 * fade**0.5 * middle.mT @ rate @ middle) / 3
    free, root = _without_cross_terms(step[..., :size, :], cost), fade**0.5
    value = _double(root * free[0], fade * free[1], free[2], skipped=1)
    whole = cost + fade * step[..., :size, :].mT @ value @ step[..., :size, :]
    curvature = whole[..., size:, size:]
    return Quadratic(period * value, -torch.linalg.solve_ex(curvature, whole[..., size:, :size]).result, curvature)


def smooth_optimum(flow: Tensor, rate: Tensor, exposure: float, period: float, inputs: int) -> Quadratic:
    """For an input that may change at any time, from the `generator` of the step. Cayley's transform samples it."""
    size = flow.shape[-1] - inputs
    A, G, H = _without_cross_terms(flow[..., :size, :], rate)
    identity = torch.eye(size, dtype=flow.dtype)
    shift = 1 + 2 * float(torch.linalg.eigvals(A).abs().max())
    inverse = torch.linalg.inv(A - (shift + exposure / 2) * identity)
    mixed = torch.linalg.inv(torch.linalg.inv(inverse).mT + H @ inverse @ G)
    value = _double(
        identity + 2 * shift * mixed.mT, 2 * shift * inverse @ G @ mixed, 2 * shift * mixed @ H @ inverse, 1
    )
    curvature = rate[size:, size:]
    best = -torch.linalg.solve(curvature, rate[size:, :size] + flow[..., :size, size:].mT @ value)
    return Quadratic(period * value, best, curvature)


def prediction_error(A: Tensor, C: Tensor, process: Tensor, sensor: Tensor) -> Tensor:
    """The covariance of a Kalman predictor's error: the same equation, transposed."""
    return _double(A.mT, C.mT @ torch.linalg.solve(sensor, C), process)


def balance(costly: Tensor, uncertain: Tensor) -> tuple[Tensor, Tensor]:
    """Into and out of coordinates in which both matrices are one diagonal, largest first and none negligible."""

    def root(matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0))
        return vectors * values.clamp(min=0).sqrt()

    left, right = root(costly), root(uncertain)
    U, weights, V = torch.linalg.svd(left.T @ right)
    most = int((weights > 1e-9 * weights[0]).sum())
    return (left @ U[:, :most] / weights[:most].sqrt()).T, right @ V[:most].T / weights[:most].sqrt()


def _without_cross_terms(moves: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A, BR⁻¹B' and Q, once the input that costs least at each state is taken as zero."""
    size = moves.shape[-2]
    B, R = moves[..., size:], cost[..., size:, size:]
    cheapest = torch.linalg.solve_ex(R, cost[..., size:, :size]).result
    reach = B @ torch.linalg.solve_ex(R, B.mT).result
    return moves[..., :size] - B @ cheapest, reach, cost[..., :size, :size] - cost[..., :size, size:] @ cheapest


def _double(A: Tensor, G: Tensor, H: Tensor, skipped: int = 0) -> Tensor:
    """The limit of H ← Q + A'H(I + GH)⁻¹A. Each pass doubles the horizon, so it ends at the optimum and no other root.

    The first `skipped` entries are constants, whose own cost may add up for ever.
    """
    identity = torch.eye(A.shape[-1], dtype=A.dtype)
    H, G = H.expand_as(A), G.expand_as(A)
    for _ in range(_DOUBLINGS):
        solved = torch.linalg.solve_ex(identity + G @ H, torch.cat([A, G], -1)).result
        onward, reached = solved.chunk(2, -1)
        added = A.mT @ H @ onward
        A, G, H = A @ onward, G + A @ reached @ A.mT, H + (added + added.mT) / 2
        size, change = (each[..., skipped:, :].abs().flatten(-2).amax(-1) for each in (H, added))
        if not (change > 1e-13 * size).any():
            break
    return H
