"""Monomials, of which the quadratic is exact for a linear plant."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.errors import InputError
from neuralq.qfunctions.bases.basis import Basis, require_size
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.riccati import quadratic_form
from neuralq.writing import written_departure

_MANY = 60  # features of a quadratic, beyond which its matrix is the quicker way to its value


class Polynomial(Basis):
    """Monomials up to `degree` for J, one degree less for F and two less for S.

    Degree 2 is exact for a linear plant with a quadratic cost (43), about any operating point. A
    `local` fit, the default for higher degrees, weights the states between the data's centre and the goal.
    """

    axes: Tensor
    factors: Tensor
    focus: Tensor
    reach: Tensor

    def __init__(self, degree: int = 2, local: bool | None = None) -> None:
        super().__init__()
        if not 2 <= degree <= 64:
            raise InputError(f"The degree is {degree}. Give one from 2 to 64.")
        self.degree, self.local = degree, degree > 2 if local is None else local
        self.is_quadratic = degree == 2
        self.register_buffer("focus", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("reach", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("axes", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("factors", torch.zeros(0, dtype=torch.long))

    def raw(self, x: Tensor, domain: Domain, count: int | None = None) -> Tensor:
        z = self._variables(x, domain)
        if count == z.shape[-1]:
            return z
        factors = (z.gather(-1, factor.expand(*z.shape[:-1], -1)) for factor in self.factors[:, :count])
        return math.prod(factors, start=next(factors))

    def leading(self, x: Tensor, domain: Domain, count: int) -> Tensor:
        raw = self.raw(x, domain, count)
        return raw @ self.mixing[:count, :count] if self.mixing.numel() else raw

    def shortcut(self, x: Tensor, domain: Domain, weights: Tensor) -> Tensor | None:
        if not self.is_quadratic or self.factors.shape[1] < _MANY or weights.dim() > 1:
            return None
        z = self._variables(x, domain)
        return ((z @ self._form(weights)) * z).sum(-1)

    def _variables(self, x: Tensor, domain: Domain) -> Tensor:
        return nn.functional.pad(domain.scaling(x, periodic=False) @ self.axes, (1, 0), value=1)

    def _form(self, weights: Tensor) -> Tensor:
        """For degree 2: a triangular matrix of a combination of the features, in those variables."""
        raw = weights @ self.mixing.T if self.mixing.numel() else weights
        size = len(self.axes) + 1
        places = (self.factors[0] * size + self.factors[1]).expand_as(raw)
        return raw.new_zeros(*raw.shape[:-1], size**2).scatter(-1, places, raw).unflatten(-1, (size, size))

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        n = len(self.axes)
        full, gain, curvature = (slice(0, math.comb(n + self.degree - less, n)) for less in range(3))
        return full, gain, curvature

    def require_room(self, n: int, m: int, rows: int) -> None:
        require_size(math.comb(n + self.degree, n) + m * math.comb(n + self.degree - 1, n))

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        z = domain.scaling(x, periodic=False)
        self.require_room(z.shape[-1], domain.inputs.width, len(x))
        variances, axes = torch.linalg.eigh(z.T @ z / len(z))
        # A direction in which the data do not vary says nothing, and is dropped.
        self.axes = axes * torch.where(variances > 1e-13, variances.rsqrt(), 0)
        goal = domain.scaling(domain.anchor, periodic=False)
        self.focus = goal / 2  # halfway from the data's centre to the goal
        self.reach = (1.5 * (z - self.focus).abs().median(0).values).clamp(min=1e-3)
        monomials = itertools.combinations_with_replacement(range(z.shape[-1] + 1), self.degree)
        self.factors = torch.tensor(list(monomials), device=x.device).T.contiguous()
        super().calibrate(x, domain)

    def weight(self, x: Tensor, domain: Domain) -> Tensor | None:
        """High powers would let the few farthest states decide the fit, so the weight falls with the distance."""
        if not self.local:
            return None
        distance = ((domain.scaling(x, periodic=False) - self.focus) / self.reach).square().mean(-1)
        return (1 + distance) ** -3

    @property
    def kind(self) -> str:
        return "quadratic" if self.is_quadratic else "polynomial"

    def is_positive(self, weights: Tensor) -> Tensor | None:
        if not self.is_quadratic:
            return None
        matrix = self._form(weights.to(self.axes.dtype))
        curvatures = torch.linalg.eigvalsh((matrix + matrix.mT)[..., 1:, 1:])
        return curvatures[..., 0] >= -1e-9 * curvatures[..., -1]

    def quadratic_weights(self, functions: Callable[[Tensor], Tensor], domain: Domain) -> Tensor:
        """The whitening goes, because it drops the directions in which a clean log happened not to vary."""
        identity = torch.eye(len(self.axes)).to(self.axes)
        self.axes, self.mixing = (
            identity,
            torch.eye(len(self.mixing)).to(identity) if self.mixing.numel() else self.mixing,
        )
        middle, reach = domain.scaling.axes()
        forms = quadratic_form(lambda z: functions(middle + z @ reach), 0 * identity[0], identity.diagonal() / 8)
        first, second = self.factors
        return forms[first, second] * (1 + (first != second))[:, None]

    def written(self, x: Tensor, domain: Domain, part: slice) -> tuple[list[str], Tensor, str]:
        # Rounded weights on a signal that is large beside its changes would lose them.
        levels = [
            float(f"{mean:.8g}") * (abs(mean) > 30 * size)
            for mean, size in zip(domain.scaling.centre.tolist(), x.std(0).tolist(), strict=True)
        ]
        labels, x = list(map(written_departure, domain.written(1)[0], levels)), x - x.new_tensor(levels)
        degrees = (itertools.combinations_with_replacement(range(len(labels)), k) for k in range(self.degree))
        monomials = list(itertools.chain.from_iterable(degrees))
        names = [
            "*".join(labels[i] + f"**{power}" * (power > 1) for i, power in Counter(each).items()) for each in monomials
        ]
        return names, torch.stack([x[:, list(each)].prod(-1) for each in monomials], -1), ""

    def describe(self) -> dict[str, Any]:
        return {"name": "Polynomial", "degree": self.degree, "local": self.local}
