"""The exact minimiser of b'v + v'Cv/2 over a box, for batches of small problems.

Everything is elementwise, so that it runs under vmap and in a CUDA graph, and exports to ONNX.
"""

import torch
from torch import Tensor


def quadratic(slope: Tensor, curvature: Tensor, v: Tensor) -> Tensor:
    """b'v + v'Cv/2."""
    if v.shape[-1] == 1:
        return (torch.addcmul(slope, curvature.squeeze(-1), v, value=0.5) * v).squeeze(-1)
    return ((slope + 0.5 * _times(curvature, v)) * v).sum(-1)


def convexify(curvature: Tensor, floor: Tensor) -> Tensor:
    """Add to the diagonal what it takes to lift each Cholesky pivot to `floor`."""
    if curvature.shape[-1] == 1:
        return torch.maximum(curvature, floor)
    rest, shifts = curvature, []
    for _ in range(curvature.shape[-1]):
        column = rest[..., 1:, :1]
        # A small pivot beside a large column would wreck the rows below it.
        needed = torch.maximum(floor, column.abs().sum(-2, keepdim=True))
        pivot = torch.where(rest[..., :1, :1] >= floor, rest[..., :1, :1], needed)
        shifts.append((pivot - rest[..., :1, :1])[..., 0])
        rest = rest[..., 1:, 1:] - column * column.mT / pivot
    return curvature + torch.cat(shifts, -1)[..., None] * _identity(curvature)


def minimise(slope: Tensor, curvature: Tensor, lower: Tensor | None, upper: Tensor | None) -> Tensor:
    """The minimiser for a positive definite C. Bounds may be infinite, or None."""
    size = slope.shape[-1]
    free = -slope / curvature.squeeze(-1) if size == 1 else _solve(curvature, -slope)
    if lower is None or upper is None:
        return free
    clipped = free.clamp(lower, upper)
    if size == 1:
        return clipped
    if size > 2:
        return _pivot(slope, curvature, lower, upper, free)

    # In the plane, one violated bound is active at the optimum, and two exact line searches find it.
    def best(i: int, other: Tensor) -> Tensor:
        step = -(slope[..., i] + curvature[..., i, 1 - i] * other) / curvature[..., i, i]
        return step.clamp(lower[..., i], upper[..., i])

    second = best(1, clipped[..., 0])
    return torch.stack([best(0, second), second], -1)


def _pivot(slope: Tensor, curvature: Tensor, lower: Tensor, upper: Tensor, v: Tensor) -> Tensor:
    """Principal pivoting: all violators at first, then Murty's least index, which cannot cycle."""
    size = slope.shape[-1]
    traced = torch.compiler.is_exporting() or torch._C._functorch.is_batchedtensor(v) or v.is_cuda
    identity = _identity(curvature)
    at_lower, at_upper = v < lower, v > upper
    for iteration in range(3 * size if traced else 50 * size):
        fixed = at_lower | at_upper
        bound = torch.where(at_lower, lower, upper)
        v = _solve(torch.where(fixed[..., None], identity, curvature), torch.where(fixed, bound, -slope))
        gradient = slope + _times(curvature, v)
        wrong_lower = (at_lower & (gradient < 0)) | (~fixed & (v < lower))
        wrong_upper = (at_upper & (gradient > 0)) | (~fixed & (v > upper))
        wrong = wrong_lower | wrong_upper
        if not traced and not wrong.any():
            break
        if iteration >= size:
            wrong = wrong & (wrong.long().cumsum(-1) == 1)
        at_lower, at_upper = at_lower ^ (wrong & wrong_lower), at_upper ^ (wrong & wrong_upper)
    return v.clamp(lower, upper)


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """Gauss-Jordan elimination, which needs no row exchanges on these matrices."""
    for i, unit in enumerate(_identity(matrix).unbind()):
        multipliers = (matrix[..., i] - unit) / matrix[..., i, i, None]
        right = right - multipliers * right[..., i, None]
        matrix = matrix - multipliers[..., None] * matrix[..., i, None, :]
    return right


def _times(matrix: Tensor, v: Tensor) -> Tensor:
    return v @ matrix if matrix.dim() == 2 else (matrix * v[..., None, :]).sum(-1)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
