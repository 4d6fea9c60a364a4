"""A finite chain's table."""

from typing import Any

import torch
from torch import Tensor

from neuralq.errors import InputError
from neuralq.qfunctions.bases.basis import Basis, require_size
from neuralq.qfunctions.domain import Domain


class Indicators(Basis):
    """One feature for each distinct state in the data: the table of a finite Markov chain (section III)."""

    states: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("states", torch.zeros(0, dtype=torch.float64))

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        nearest = (domain.scaling(x)[..., None, :] - domain.scaling(self.states)).square().sum(-1).argmin(-1)
        places = torch.arange(len(self.states), device=x.device)
        return ((nearest[..., None] == places) | (places == 0)).to(x.dtype)

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        if domain.memory.holds_input:
            raise InputError("Indicators need a finite state, which an observer's is not. Choose another basis.")
        self.states = x.unique(dim=0)
        require_size(len(self.states))
        super().calibrate(x, domain)

    def collocation(self, x: Tensor, domain: Domain, size: int) -> Tensor:
        return self.states

    def describe(self) -> dict[str, Any]:
        return {"name": "Indicators"}
