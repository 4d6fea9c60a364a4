"""Bases that the user writes: as formulas, or as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.errors import InputError
from neuralq.problem.formula import Formula
from neuralq.qfunctions.bases.basis import Basis, require_size
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.own_module import call_own


class Formulas(Basis):
    """A basis written out, as in (25): E = Σ θ·state_terms and F = Σ θ·input_terms, in physical units."""

    scaled = False

    def __init__(self, state_terms: Sequence[str], input_terms: Sequence[str]) -> None:
        super().__init__()
        if not state_terms or not input_terms:
            raise InputError("A basis of formulas needs at least one of state_terms and one of input_terms.")
        require_size(len(state_terms) + len(input_terms))
        self.state_terms, self.input_terms = list(state_terms), list(input_terms)
        self.formulas = [Formula(text) for text in ["1", *state_terms, *input_terms]]

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        names, measured = domain.cost.named(x)
        return torch.stack([formula(names, measured) for formula in self.formulas], -1)

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        split = 1 + len(self.state_terms)
        return slice(0, split), slice(split, size), slice(0, 1)

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        for formula in self.formulas:
            formula.require(domain.cost.named(x[:1])[0])
        if not self.raw(x, domain).isfinite().all():
            raise InputError("A term of the basis is not finite on the data. Correct it.")

    def written(self, x: Tensor, domain: Domain, part: slice) -> tuple[list[str], Tensor, str]:
        names = [text if text.isidentifier() else f"({text})" for text in self.input_terms]
        return ["", *names], super().written(x, domain, part)[1], ""

    def describe(self) -> dict[str, Any]:
        return {"name": "Formulas", "state_terms": self.state_terms, "input_terms": self.input_terms}


class Custom(Basis):
    """Any module from the scaled state `[rows, n]` to features `[rows, d]`, frozen or trained."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        return nn.functional.pad(call_own(self.module, domain.scaling(x)).to(x.dtype), (1, 0), value=1)

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        return slice(0, size), slice(0, size), slice(0, 1)

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        # Whitening would not survive the training of the module.
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            super().calibrate(x, domain)

    def own_module(self) -> nn.Module:
        return self.module

    def describe(self) -> dict[str, Any]:
        return {"name": "Custom"}
