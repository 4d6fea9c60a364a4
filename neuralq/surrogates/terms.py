"""The nonlinear part of a surrogate: a few products of simple functions."""

import itertools
import math
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.data.regression import centre_and_scale, thin, with_constant

_KINDS = 9  # of function for each variable: itself, sine, cosine, sign, stillness, size, and three soft hinges
_SIGN, _STILL, _SIZE = 3, 4, 5
_LEVELS = 10  # the sign of a signal with fewer steps than this in its spread is only its rounding
_STUCK = 1e-3  # of a speed's spread
FACTORS = 4  # in a term
_BEYOND = 0.1  # outside the data, terms stop changing this share of its range away


class Terms(nn.Module):
    """φ(x, u), for variables that are linear in (x, u): the measurements, their speeds and the inputs.

    A sign stands for dry friction. `moves` holds, for each variable, the measurement whose change is its own
    change; and `carried`, whether its next value adds that change to itself, or is that change alone.
    """

    projection: Tensor
    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    is_angle: Tensor
    knots: Tensor
    moves: Tensor
    carried: Tensor
    factors: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Terms.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def __len__(self) -> int:
        return len(self.factors)

    def forward(self, point: Tensor) -> Tensor:
        """At (x, u), as logged."""
        return self.of(point @ self.projection) if len(self) else point[..., :0]

    def of(self, variables: Tensor, signs: Tensor | None = None) -> Tensor:
        if not len(self):
            return variables[..., :0]
        # With the rows last, each simple function is one run of memory. Only those that are used are computed.
        count, flat = len(self.scale), variables.reshape(-1, len(self.scale))
        wanted, columns = _layout(tuple(map(tuple, self.factors.tolist())), count)
        signs = None if signs is None else signs.reshape(-1, count).T
        kinds = self._kinds(flat.T.contiguous(), signs, wanted)
        atoms = torch.cat([torch.ones_like(flat[:, :1].T), *kinds.values()])
        first, *others = (atoms.index_select(0, torch.from_numpy(each).to(flat.device)) for each in columns)
        for other in others:
            first *= other
        return first.T.reshape(*variables.shape[:-1], -1)

    def unrubbed(self, variables: Tensor) -> Tensor:
        """With no friction. The sign of an input is none: it makes a dead zone."""
        return self.of(variables, variables.sign() * (self.carried > 1)) if len(self) else variables[..., :0]

    def simulated(self, point: Tensor, change: Tensor, weights: Tensor, friction: bool) -> Tensor:
        """Given the rest of the `change`. Friction opposes the speed that would follow, and can only stop it."""
        variables, rubs = point @ self.projection, self._holds(_SIGN).sum(1)
        if not (friction and rubs.any()):
            return self.unrubbed(variables)
        terms = self.of(variables, torch.ones_like(variables))
        free = change + (terms * ~rubs.any(1)) @ weights
        speeds = variables * self.carried + free[..., self.moves]
        stopping = (terms @ (weights[..., self.moves] * (rubs % 2))).abs()
        signs = (speeds / stopping.clamp(min=1e-300)).clamp(-1, 1)
        return terms * (signs[..., None, :] ** rubs).prod(-1)

    @classmethod
    def over(cls, variables: Tensor, is_angle: Tensor) -> "Terms":
        """None as yet, with their simple functions scaled to these logged values."""
        terms = cls()
        terms.centre, terms.scale = centre_and_scale(variables)
        low, high = variables.amin(0), variables.amax(0)
        terms.low = (low - _BEYOND * (high - low)).masked_fill(is_angle, -math.inf)
        terms.high = (high + _BEYOND * (high - low)).masked_fill(is_angle, math.inf)
        terms.is_angle = is_angle
        sample = (variables[thin(len(variables), 8192)] - terms.centre) / terms.scale
        terms.knots = sample.quantile(variables.new_tensor([0.15, 0.5, 0.85]), 0)
        return terms

    def allowed(self, variables: Tensor, circles: Tensor) -> Tensor:
        """Which of the `atoms` mean something. An angle that goes all the way round has only its sine and cosine."""
        low, high = variables.amin(0), variables.amax(0)
        allowed = (high > low).repeat(_KINDS, 1)
        allowed[[0, *range(_SIGN, _KINDS)]] &= ~circles
        finest = variables.abs().masked_fill(variables.abs() < 1e-9 * self.scale, math.inf).amin(0)
        allowed[_SIGN : _SIZE + 1] &= (low < 0) & (high > 0) & ~self.is_angle & (self.scale > _LEVELS * finest)
        return torch.cat([allowed.new_zeros(1), allowed.flatten()])

    def still_atoms(self) -> Tensor:
        return (torch.arange(1 + _KINDS * len(self.scale)) - 1).div(len(self.scale), rounding_mode="floor") == _STILL

    def break_in_inputs(self) -> bool:
        """Whether any has a step or a corner in an input, as a dead zone does."""
        return bool(len(self) and ((self._holds(_SIGN) | self._holds(_SIZE)) & (self.carried > 1)).any())

    def involve(self, first: int) -> Tensor:
        """The terms that hold a function of any variable from this one on."""
        return ((self.factors > 0) & ((self.factors - 1) % len(self.scale) >= first)).any(1)

    def _holds(self, kind: int) -> Tensor:
        """`[terms, factors, variables]`."""
        places = torch.arange(len(self.scale), device=self.scale.device)
        return self.factors[..., None] == 1 + kind * len(self.scale) + places

    def atoms(self, variables: Tensor) -> Tensor:
        """A constant, and then each kind of function of each variable. `factors` holds places among these."""
        return with_constant(torch.cat([*self._kinds(variables.T, None, set(range(_KINDS))).values()]).T)

    def _kinds(self, variables: Tensor, signs: Tensor | None, wanted: set[int]) -> dict[int, Tensor]:
        """Those functions of `variables[·, rows]`.

        While something is stuck, friction cancels whatever pushes it. Stillness keeps such logged rows from hiding the
        input's effect. It has no place in a simulation, which gives the `signs`.
        """
        variables, scale = variables.clamp(self.low[:, None], self.high[:, None]), self.scale[:, None]
        z = (variables - self.centre[:, None]) / scale
        phase = torch.where(self.is_angle[:, None], variables, z)

        def sign() -> Tensor:
            return (variables / (_STUCK * scale)).clamp(-1, 1) if signs is None else signs

        def hinge(knot: int) -> Tensor:
            return nn.functional.softplus(z - self.knots[knot, :, None], beta=8)

        kinds = [lambda: z, phase.sin, phase.cos, sign, lambda: (1 - sign().abs()) * (signs is None)]
        kinds += [lambda: variables.abs() / scale, *(partial(hinge, knot) for knot in range(len(self.knots)))]
        return {kind: kinds[kind]() for kind in sorted(wanted)}


@lru_cache(maxsize=64)
def _layout(factors: tuple[tuple[int, ...], ...], count: int) -> tuple[set[int], list[np.ndarray]]:
    """The kinds of function that are used; and for each factor of the terms, its places among only those."""
    used = [[place - 1 for place in term if place] for term in factors]
    kinds = {place // count for term in used for place in term}
    order = {kind: 1 + i * count for i, kind in enumerate(sorted(kinds))}
    columns = itertools.zip_longest(*([order[at // count] + at % count for at in term] for term in used), fillvalue=0)
    return kinds, [np.array(each) for each in columns]
