"""Windows for a training loop of your own, with or without a `DataLoader`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from neuralq.data.recording import Recording
from neuralq.data.windows import Windows
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.sampler import Sampler, window_shape


def minibatches(
    q: QFunction, data: Recording, size: int | None = None, *, beta: float | None = None, seed: int = 0
) -> "Minibatches":
    """Endless shuffled minibatches, from a recording of any length. For a `DataLoader`, give `batch_size=None`."""
    return Minibatches(Sampler([q], data, size, beta=beta, seed=seed, hold_out=False))


class Minibatches(IterableDataset[Windows]):
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.taken = sampler, 0

    def __iter__(self) -> "Minibatches":
        return self

    def __next__(self) -> Windows:
        worker, self.taken = get_worker_info(), self.taken + 1
        if worker is None:
            return self.sampler[self.taken - 1]
        # Each pass gives the workers fresh copies, so their seeds are all that tells them apart.
        return self.sampler[(worker.seed % 2**20 << 30) + self.taken]


class WindowDataset(Dataset[dict[str, Tensor]]):
    """Every window of a recording, held in memory. A loss takes the batches that a `DataLoader` makes of them."""

    def __init__(self, q: QFunction, data: Recording, *, beta: float | None = None) -> None:
        self.steps, self.beta = q.domain.excerpt(data, len(data)), beta
        self.length, self.stride = window_shape(q, beta)

    def __len__(self) -> int:
        return len(self.steps.firsts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        windows = self.steps.windows(self.steps.firsts[torch.as_tensor(indices)], self.length, self.beta, self.stride)
        parts = (each.unbind(windows.states.dim() - 3) for each in vars(windows).values())
        return [dict(zip(vars(windows), window, strict=True)) for window in zip(*parts, strict=True)]
