"""What learning returns."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from neuralq.qfunctions.base import QFunction


@dataclass
class Result:
    """A Q-function and the verdict on it. A figure that does not apply is None.

    Attributes:
        reasons: why it was rejected, and what to record next. Empty when accepted.
        notes: what was left out of the data, and anything else to know.
        samples: the rows used; in rounds, every step taken.
        seconds: from data in hand to the verdict.
        bellman_error: the RMS residual on held-out windows, over the standard deviation of the cost.
        predicted_cost, logged_cost: the mean cost to go from logged states, under the policy and as logged.
        predictor_cost: the policy's cost from those states on a one-step predictor of the data.
        policy_spread: the RMS change in the policy over resampled data, over the logged input's spread.
        gain, offset: K and the offset in u = -Kx + offset, where the policy is linear.
        gain_interval: the lower and upper ends of a 95 % interval for each entry of K.
        region: the range of each measured signal in the data.
    """

    q: QFunction = field(repr=False)
    samples: int
    seconds: float = 0.0
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    method: dict[str, str] = field(default_factory=dict)
    bellman_error: float | None = None
    predicted_cost: float | None = None
    logged_cost: float | None = None
    predictor_cost: float | None = None
    policy_spread: float | None = None
    gain: np.ndarray | None = None
    offset: np.ndarray | None = None
    gain_interval: np.ndarray | None = None
    region: dict[str, list[float]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        return "rejected" if self.reasons else "accepted"

    def summary(self) -> dict[str, Any]:
        """All but the Q-function, as strict JSON: a figure that is not finite is left out."""
        summary: dict[str, Any] = {"verdict": self.verdict}
        for name in (each.name for each in fields(self) if each.name != "q"):
            value = getattr(self, name)
            if isinstance(value, np.ndarray):
                value = value.tolist() if np.isfinite(value).all() else None
            if value is not None and (not isinstance(value, float) or math.isfinite(value)):
                summary[name] = value
        return summary | {"states": self.q.names, "inputs": list(self.q.domain.signals.inputs)}
