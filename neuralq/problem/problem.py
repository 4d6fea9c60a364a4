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
            input; with `choices`, any function. Left out, with no `Q`, the recording's own costs serve,
            or with `track` one is chosen. A formula may hold `setpoint(y)`, `rate(u)` and `rate(y)`.
        Q, R: in place of `cost`, c = x'Qx + u'Ru.
        discount: γ, per unit of the recording's time. 0 is total cost (36). With `track` it may be left out.
        angles: the states that are angles, in radians.
        track: the measured signals that follow set points given at run time, with no offset under a constant load.
        limits: name to (lowest, highest). Hard on an input; on a measured signal, kept whenever the plant allows.
        rates: input name to its largest change per unit of time.
        peak_sensitivity: the most by which the loop may magnify a disturbance. A chosen cost aims at 1.6.
        choices: input name to the finitely many values that it may take.
        weight: a formula in the state that weights the losses (section V of the paper).
        rho: ϱ in (36). Under total cost H = J/ϱ + c + dJ/dt; it changes neither J nor the policy.
    """

    cost: str | Callable[..., Any] | None = None
    _: KW_ONLY
    discount: float = math.nan
    Q: Any = None
    R: Any = None
    angles: Sequence[str] = ()
    track: Sequence[str] = ()
    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)
    rates: Mapping[str, float] = field(default_factory=dict)
    peak_sensitivity: float | None = None
    choices: Mapping[str, Sequence[float]] = field(default_factory=dict)
    weight: str | None = None
    rho: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "discount", math.nan if self.discount is None else float(self.discount))
        if math.isnan(self.discount) and not self.track:
            raise InputError("The problem needs a discount: a rate per unit of time, or 0 for total cost.")
        if self.discount < 0 or self.discount == math.inf:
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
        for key, (plain, example) in _FORMS.items():
            try:
                object.__setattr__(self, key, plain(getattr(self, key)))
            except (TypeError, ValueError, AttributeError):
                raise InputError(f"{key} is {getattr(self, key)!r}. Give it like {example}.") from None
        self._check_input_set()
        self._check_tracking()

    @property
    def knows_cost(self) -> bool:
        """False where the cost is known only by the samples in a recording."""
        return self.states_cost or bool(self.track)

    @property
    def states_cost(self) -> bool:
        return self.cost is not None or self.Q is not None

    def acts_by_moves(self, states: Sequence[str], disturbances: Sequence[str]) -> bool:
        """Whether the controller must remember its input and estimate the loads, and so chooses the input's change."""
        by_cost = isinstance(self.cost, str) and Formula(self.cost).uses_memory
        guarded = any(name in states for name in self.limits)
        return bool(self.track or self.rates or self.peak_sensitivity or disturbances or guarded or by_cost)

    def box(self, inputs: Sequence[str], period: float) -> list[list[float]]:
        """Each input's lowest, highest and largest move in a row."""
        lowest, highest = zip(*(self.limits.get(name, (-math.inf, math.inf)) for name in inputs), strict=True)
        # Moves that are a rounding short of the rate can never be taken for more than it.
        return [[*lowest], [*highest], [self.rates.get(name, math.inf) * period * (1 - 1e-9) for name in inputs]]

    def arguments(self, states: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """The names that a formula for the cost may use."""
        setpoints, rates = (
            (f"setpoint({name})" for name in self.track),
            (f"rate({name})" for name in [*states, *inputs]),
        )
        return [*states, *inputs, *setpoints, *rates]

    @property
    def value_rate(self) -> float:
        """λ in min H = λJ: the discount (6), or 1/ϱ for total cost (36)."""
        return self.discount or 1 / self.rho

    def check_names(self, states: Sequence[str], inputs: Sequence[str], disturbances: Sequence[str] = ()) -> None:
        """Refuse a problem that does not fit these signals."""
        if isinstance(self.cost, str) and (used := sorted(Formula(self.cost).names & set(disturbances))):
            raise InputError(f"The cost uses {used[0]}, which is a disturbance. Charge only for what can be changed.")
        if isinstance(self.cost, str):
            Formula(self.cost).require(self.arguments(states, inputs))
        if self.weight is not None:
            Formula(self.weight).require(states)
        for key, kind, known in [
            ("angles", "states", states),
            ("track", "measured signals", states),
            ("limits", "inputs and measured signals", [*inputs, *states]),
            ("rates", "inputs", inputs),
            ("choices", "inputs", inputs),
        ]:
            for name in getattr(self, key):
                if name not in known:
                    raise InputError(f"{key} names {name!r}, but the {kind} are {', '.join(known)}. Correct it.")
        if len(self.track) > len(inputs):
            raise InputError(
                f"track names {len(self.track)} signals, but {', '.join(inputs)} can hold only {len(inputs)} at "
                "set points of their own. Track fewer, and keep the others in range with limits."
            )
        if self.acts_by_moves(states, disturbances) and (self.choices or not self.knows_cost):
            raise InputError(
                "Set points, rates, disturbances, peak_sensitivity and limits on measured signals need "
                + ("inputs that can take any value. Give limits in place of choices." if self.choices else "")
                + ("" if self.choices else "a cost that is known. Give a cost, or name what to track.")
            )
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

    def _check_tracking(self) -> None:
        if len(set(self.track)) < len(self.track):
            raise InputError(f"track is {self.track}. Name each signal once.")
        for name, rate in self.rates.items():
            if not rate > 0:
                raise InputError(f"The rate of {name} is {rate}. Give its largest change per unit of time, above 0.")
        if self.peak_sensitivity is not None and not 1 < self.peak_sensitivity < math.inf:
            raise InputError(
                f"peak_sensitivity is {self.peak_sensitivity}, but every loop has one above 1. "
                "Give 1.2 for a very robust loop, up to about 2 for a bold one."
            )


def _names(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        raise TypeError
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _lists(table: Any) -> dict[str, list[float]]:
    return {name: [float(value) for value in values] for name, values in (table or {}).items()}


_FORMS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "angles": (_names, '["angle"]'),
    "track": (_names, '["T"], and the set points to the controller'),
    "limits": (_lists, '{"u": (0, 100), "T": (-math.inf, 300)}'),
    "choices": (_lists, '{"u": [0, 1]}'),
    "rates": (lambda table: {name: float(rate) for name, rate in (table or {}).items()}, '{"u": 2.0}'),
    "peak_sensitivity": (lambda peak: None if peak is None else float(peak), "1.6"),
}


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
