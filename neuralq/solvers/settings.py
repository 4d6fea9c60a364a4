"""How to learn. Whatever is left as None is derived from the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from neuralq.errors import InputError

LOSS_NAMES = ("galerkin", "bellman", "bell-lp", "bell-galerkin")


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """Descent on shuffled windows. Any loss but Galerkin's starts where Galerkin's leaves off.

    `optimizer` is a class of `torch.optim`, its name, or any function of (parameters, lr=...).
    """

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    optimizer: str | Callable[..., Any] = "Adam"

    def __post_init__(self) -> None:
        _require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)


@dataclass(frozen=True, kw_only=True)
class Newton:
    """Newton's method on moments of the data for a linear basis; Levenberg-Marquardt for a small network."""


@dataclass(frozen=True, kw_only=True)
class Online:
    """One pass through the data in constant memory, with an update every `block` samples.

    `gain` is the paper's scalar ε, which begins at `learning_rate` and falls as 1/t, or a matrix
    (approximate Newton-Raphson). The default block is 8 for the one and 32 for the other.
    """

    gain: Literal["matrix", "scalar"] = "matrix"
    learning_rate: float | None = None
    block: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", self.block or (32 if self.gain == "matrix" else 8))
        _require_positive(block=self.block, learning_rate=self.learning_rate)
        if self.gain not in ("matrix", "scalar"):
            raise InputError(f'The gain is {self.gain!r}. Give "matrix" or "scalar".')


Solver = Minibatch | Newton | Online
SOLVERS: dict[str, type[Solver]] = {"minibatch": Minibatch, "newton": Newton, "online": Online}


@dataclass(frozen=True)
class Objective:
    """A loss, with the smoothing rate β of (27) and the penalty κ of (35)."""

    loss: str = "galerkin"
    beta: float | None = None
    kappa: float | None = None

    def __post_init__(self) -> None:
        if self.loss not in LOSS_NAMES:
            raise InputError(f"The loss is {self.loss!r}. Give one of {', '.join(LOSS_NAMES)}.")
        _require_positive(beta=self.beta, kappa=self.kappa)
        if self.kappa is not None and not self.is_convex:
            raise InputError('kappa belongs to the losses "bell-lp" and "bell-galerkin". Choose one, or leave it out.')

    @property
    def is_convex(self) -> bool:
        return self.loss.startswith("bell-")


def _require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}. Give a positive number, or leave it out.")
