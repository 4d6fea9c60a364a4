"""Keeping small work on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SMALL = 50_000_000


@contextmanager
def threads_for(multiplications: float) -> Iterator[None]:
    """For a loop of steps of this size. Threads gain it nothing, and on a busy machine slow it twentyfold."""
    before = torch.get_num_threads()
    if multiplications < _SMALL:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
