"""Radial basis functions."""

from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.regression import thin
from neuralq.errors import InputError
from neuralq.memory.scaling import farthest_points
from neuralq.qfunctions.bases.basis import Basis, inverse_factor, require_size, whitening
from neuralq.qfunctions.domain import Domain


class RBF(Basis):
    """Wide Matérn-5/2 functions on `size` centres that are spread evenly over the data.

    With a penalty on `roughness` they act as smoothing splines, which carry trends across regions
    that the data seldom visit. They suit up to about four dimensions. By default there are 300, and
    up to 600 for a long recording.
    """

    centres: Tensor
    roughness: Tensor
    is_flexible = True
    _WIDTH = 2.0  # in standard deviations of the data
    _ROWS, _ROWS_EACH = 16_384, 6  # among which centres are chosen, and the fewest for each

    def __init__(self, size: int | None = None) -> None:
        super().__init__()
        if size is not None and size < 2:
            raise InputError(f"An RBF basis of size {size} is too small. Leave the size out, or give 2 or more.")
        require_size(size or 0)
        self.size = size
        self.register_buffer("centres", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("roughness", torch.zeros(0, dtype=torch.float64))

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        return nn.functional.pad(self._kernel(domain.scaling(x)), (1, 0), value=1)

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        return slice(0, size), slice(0, size), slice(0, max(1, size // 4))

    def require_room(self, n: int, m: int, rows: int) -> None:
        require_size((1 + m) * min(self.size or 0, min(rows, self._ROWS) // self._ROWS_EACH))

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        self.require_room(domain.size, domain.inputs.width, len(x))
        z = domain.scaling(x[thin(len(x), self._ROWS)])
        size = self.size or round(min(max(300 * (len(x) / (1500 * domain.pace)) ** 0.5, 300), 600))
        size = self.size or min(size, 40**domain.size)
        self.centres = z[farthest_points(z, min(size, max(2, len(z) // self._ROWS_EACH)))]
        kernel = self._kernel(self.centres)
        # In these coordinates the squared norm of the weights is the roughness.
        native = torch.block_diag(kernel.new_full((1, 1), 100), inverse_factor(kernel, 1e-10))
        whitened = whitening(self.raw(x[thin(len(x), 1024)], domain) @ native, 1e-9, absolute=True)
        self.mixing, self.roughness = native @ whitened, whitened.T @ whitened

    def collocation(self, x: Tensor, domain: Domain, size: int) -> Tensor:
        x = x[thin(len(x), self._ROWS)]
        return x[farthest_points(domain.scaling(x), 3 * size)]

    def penalty(self) -> Tensor:
        return self.roughness

    def describe(self) -> dict[str, Any]:
        return {"name": "RBF", "size": self.size}

    def _kernel(self, z: Tensor) -> Tensor:
        z, centres = z / self._WIDTH, self.centres / self._WIDTH
        squares = nn.functional.linear(-2 * z, centres, centres.square().sum(-1)).add_(z.square().sum(-1, keepdim=True))
        distance = squares.clamp_min_(1e-30).sqrt()
        return distance.add(squares, alpha=1 / 3).add_(1) * distance.neg().exp_()
