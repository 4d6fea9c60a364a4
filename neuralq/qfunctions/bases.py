"""Linear bases: functions of the state on which J, E, F and S are linear."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neuralq import limits
from neuralq.data.regression import thin
from neuralq.errors import InputError
from neuralq.memory.scaling import farthest_points
from neuralq.problem.formula import Formula
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.own_module import call_own
from neuralq.surrogates.riccati import quadratic_form
from neuralq.writing import written_departure

_MOST_WHITENED = 600
_MANY = 60  # features of a quadratic, beyond which its matrix is the quicker way to its value


class Basis(nn.Module):
    """Features `[..., size]`, the first of them constant. F and S may each use a slice of them.

    `mixing` makes the features orthonormal on the data. It is triangular, so leading slices keep their span.

    Attributes:
        scaled: whether it sees the scaled state and input, and its weights are of order one.
        is_quadratic: whether it holds a linear plant's Q-function exactly, and nothing more.
        is_flexible: whether it can follow a kinked J, and so lets J sink while it learns.
    """

    mixing: Tensor
    scaled = True
    is_quadratic = False
    is_flexible = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mixing", torch.zeros(0, dtype=torch.float64))

    def forward(self, x: Tensor, domain: Domain) -> Tensor:
        raw = self.raw(x, domain)
        return raw @ self.mixing if self.mixing.numel() else raw

    def leading(self, x: Tensor, domain: Domain, count: int) -> Tensor:
        """At least the first `count` features."""
        return self(x, domain)

    def shortcut(self, x: Tensor, domain: Domain, weights: Tensor) -> Tensor | None:
        """A combination of all the features, if there is a way to it without forming them."""
        return None

    def raw(self, x: Tensor, domain: Domain) -> Tensor:
        raise NotImplementedError

    def parts(self, size: int) -> tuple[slice, slice, slice]:
        """The features of J and E, of F, and of S."""
        return slice(0, size), slice(0, size), slice(0, size)

    def require_room(self, n: int, m: int, rows: int) -> None:
        """Refuse at once, for n states and m inputs, a basis that is sure to be too large."""

    def calibrate(self, x: Tensor, domain: Domain) -> None:
        if self.raw(x[:2], domain).shape[-1] <= _MOST_WHITENED:
            self.mixing = _whitening(self.raw(x[thin(len(x), 4096)], domain), 1e-9)

    def weight(self, x: Tensor, domain: Domain) -> Tensor | None:
        """A weighting of states that the basis needs, beside the problem's."""
        return None

    def collocation(self, x: Tensor, domain: Domain, size: int) -> Tensor:
        """The states at which min H = λJ is imposed."""
        return x[thin(len(x), max(3 * size, 24 if domain.agents else 2000))]

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def penalty(self) -> Tensor | None:
        """For a spline, the matrix of its roughness in the weights."""
        return None

    def is_positive(self, weights: Tensor) -> Tensor | None:
        """Whether a combination of the features is convex, where the basis can tell exactly."""
        return None

    def quadratic_weights(self, functions: Callable[[Tensor], Tensor], domain: Domain) -> Tensor:
        """`[size, k]`: the weights that give k quadratic functions of the state, if it `is_quadratic`."""
        raise NotImplementedError

    def written(self, x: Tensor, domain: Domain, part: slice) -> tuple[list[str], Tensor, str]:
        """Names for the terms in a part of the features, a constant first; their values at x; and any footnote."""
        columns = nn.functional.pad(self(x, domain)[:, max(1, part.start) : part.stop], (1, 0), value=1)
        return ["", *(f"phi[{i}]" for i in range(1, columns.shape[-1]))], columns, "# phi is q.features(x)."

    def own_module(self) -> nn.Module | None:
        """The part that a checkpoint holds the weights of, but not the code."""
        return None

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError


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
        native = torch.block_diag(kernel.new_full((1, 1), 100), _inverse_factor(kernel, 1e-10))
        whitening = _whitening(self.raw(x[thin(len(x), 1024)], domain) @ native, 1e-9, absolute=True)
        self.mixing, self.roughness = native @ whitening, whitening.T @ whitening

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


def require_size(size: int) -> None:
    if size > limits.BASIS_FEATURES:
        raise InputError(
            f"This basis needs {size:,} weights or more; the limit is {limits.BASIS_FEATURES:,}. "
            "Use a lower degree or a smaller size, or the MLP."
        )


def _whitening(features: Tensor, jitter: float, absolute: bool = False) -> Tensor:
    gram = features.T @ features / len(features)
    return _inverse_factor(gram, jitter if absolute else jitter * gram.diagonal().clamp(min=1e-6))


def _inverse_factor(matrix: Tensor, jitter: Tensor | float) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    factor = torch.linalg.cholesky(matrix + jitter * identity, upper=True)
    return torch.linalg.solve_triangular(factor, identity, upper=True).contiguous()
