"""The statement of an optimal control problem."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from neuralq import limits as size_limits
from neuralq.errors import InputError
from neuralq.problem.formula import Formula


@dataclass(frozen=True)
class Problem:
    """Minimise J(x) = ∫ exp(-γt) c(x(t), u(t)) dt over the input u, for the discount rate γ (2).

    Args:
        cost: c, as a formula in the recording's names or as a function of batched tensors `(x, u)`.
            It is any function of the state plus terms linear and strictly convex quadratic in the
            input; with `choices`, any function. Left out, with no `Q`, the recording's own costs serve.
        Q, R: in place of `cost`, c = x'Qx + u'Ru.
        discount: γ, per unit of the recording's time. 0 is total cost (36).
        angles: the states that are angles, in radians.
        limits: input name to (lowest, highest).
        choices: input name to the finitely many values that it may take.
        weight: a formula in the state that weights the losses (section V of the paper).
        rho: ϱ in (36). Under total cost H = J/ϱ + c + dJ/dt; it changes neither J nor the policy.
    """

    cost: str | Callable[..., Any] | None = None
    _: KW_ONLY
    discount: float
    Q: Any = None
    R: Any = None
    angles: Sequence[str] = ()
    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)
    choices: Mapping[str, Sequence[float]] = field(default_factory=dict)
    weight: str | None = None
    rho: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.discount < math.inf:
            raise InputError(f"The discount is {self.discount}. Give a rate per unit of time, or 0 for total cost.")
        if not 0 < self.rho < math.inf:
            raise InputError(f"rho is {self.rho}. Give a positive time.")
        if (self.Q is None) != (self.R is None) or (self.Q is not None and self.cost is not None):
            raise InputError("Give the cost in one way: either cost, or both Q and R.")
        for text in (self.cost, self.weight):
            if isinstance(text, str):
                Formula(text)
        if self.Q is not None:
            object.__setattr__(self, "Q", _square("Q", self.Q))
            object.__setattr__(self, "R", _square("R", self.R))
        # Plain lists and floats, so that a problem is saved as JSON.
        object.__setattr__(self, "discount", float(self.discount))
        object.__setattr__(self, "angles", [self.angles] if isinstance(self.angles, str) else list(self.angles))
        for key in ("limits", "choices"):
            table = {name: [float(value) for value in values] for name, values in getattr(self, key).items()}
            object.__setattr__(self, key, table)
        self._check_input_set()

    @property
    def knows_cost(self) -> bool:
        """False where the cost is known only by the samples in a recording."""
        return self.cost is not None or self.Q is not None

    @property
    def value_rate(self) -> float:
        """λ in min H = λJ: the discount (6), or 1/ϱ for total cost (36)."""
        return self.discount or 1 / self.rho

    def check_names(self, states: Sequence[str], inputs: Sequence[str]) -> None:
        """Refuse a problem that does not fit these signals."""
        if isinstance(self.cost, str):
            Formula(self.cost).require([*states, *inputs])
        if self.weight is not None:
            Formula(self.weight).require(states)
        for key, kind, known in [
            ("angles", "states", states),
            ("limits", "inputs", inputs),
            ("choices", "inputs", inputs),
        ]:
            for name in getattr(self, key):
                if name not in known:
                    raise InputError(f"{key} names {name!r}, but the {kind} are {', '.join(known)}. Correct it.")
        if self.choices and len(self.choices) != len(inputs):
            raise InputError(f"choices must list the values of every input: {', '.join(inputs)}.")
        for key, matrix, names in [("Q", self.Q, states), ("R", self.R, inputs)]:
            if matrix is not None and len(matrix) != len(names):
                raise InputError(
                    f"{key} is {len(matrix)} x {len(matrix)}, but {', '.join(names)} need {len(names)} x {len(names)}."
                )

    def _check_input_set(self) -> None:
        if self.limits and self.choices:
            raise InputError("Give either limits or choices for the inputs, not both.")
        for name, bounds in self.limits.items():
            if len(bounds) != 2 or not bounds[0] < bounds[1]:
                raise InputError(f"The limits of {name} are {bounds}. Give [lowest, highest], the lowest first.")
        for name, values in self.choices.items():
            if len(set(values)) < max(2, len(values)) or not all(map(math.isfinite, values)):
                raise InputError(f"The choices of {name} are {values}. Give two or more different finite values.")
        if math.prod(map(len, self.choices.values())) > size_limits.CHOICES:
            raise InputError(f"The choices make over {size_limits.CHOICES:,} combinations. Use limits instead.")


def _square(name: str, values: Any) -> list[list[float]]:
    try:
        matrix = np.atleast_2d(np.asarray(values, dtype=float))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a matrix of numbers, with rows of equal length.") from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size or not np.isfinite(matrix).all():
        raise InputError(f"{name} has shape {matrix.shape}. Give a square matrix of finite numbers.")
    if np.linalg.eigvalsh(matrix + matrix.T)[0] < -1e-9 * np.abs(matrix).max():
        raise InputError(f"{name} has a negative eigenvalue, so the cost has no least value. Correct {name}.")
    return matrix.tolist()
