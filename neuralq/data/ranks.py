"""The little that learning on several machines needs. In one process each call does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from neuralq.errors import LostRank


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def add_up(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if count() > 1:
        with _collective():
            dist.all_reduce(tensor)
    return tensor


def gather(share: list[Any]) -> list[Any]:
    """Every rank's list, joined in the order of the ranks."""
    if count() == 1:
        return share
    shares: list[Any] = [None] * count()
    with _collective():
        dist.all_gather_object(shares, share)
    return [item for each in shares for item in each]


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank(
            f"Rank {rank()} lost contact with another rank, which has stopped or hangs. "
            "Read that rank's output, then start the job again with --resume."
        ) from error
