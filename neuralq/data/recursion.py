"""Linear recursions over a whole log, with no loop over its rows."""

import torch
from torch import Tensor

_FORGOTTEN = 1e-18  # a power of the matrix below this adds nothing in float64


def recur(matrix: Tensor, drive: Tensor, fresh: Tensor) -> Tensor:
    """z[t] = z[t - 1] @ matrix + drive[t] for `drive[T, ..., n]`, begun anew at row 0 and where `fresh[T]`.

    Pairs of rows make a recursion of half the length, in the square of the matrix.
    """
    if len(drive) < 2 or not matrix.numel() or matrix.abs().max() < _FORGOTTEN:
        return drive
    goes_on = (~fresh).to(drive).view(-1, *[1] * (drive.dim() - 1))
    paired = len(drive) // 2 * 2
    pairs = torch.addcmul(drive[1::2], goes_on[1::2], drive[:paired:2] @ matrix)
    z = torch.empty_like(drive, memory_format=torch.contiguous_format)
    z[0], z[1::2] = drive[0], recur(matrix @ matrix, pairs, fresh[1::2] | fresh[:paired:2])
    z[2::2] = torch.addcmul(drive[2::2], goes_on[2::2], z[1:-1:2] @ matrix)
    return z
