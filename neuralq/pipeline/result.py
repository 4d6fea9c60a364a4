"""What learning returns."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch

from neuralq.checks.check import Finding, in_order
from neuralq.checks.evidence import Evidence
from neuralq.checks.figures import interval, logged_cost, region
from neuralq.checks.judges import DATA_CHECKS, LOOP_CHECKS, Judge
from neuralq.data.regression import thin
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.surrogates.chain import Chain
from neuralq.surrogates.sums import steps_of
from neuralq.surrogates.surrogate import Surrogate

_UNCHECKED = "The closed loop could not be checked: too few samples were left for a trial on the plant. Allow more."
_HOMING = (
    "Only survival is rewarded, so of the ways to survive it was taught to prefer those near the middle of the data. "
    "J includes that charge."
)


@dataclass
class Result:
    """A Q-function and the verdict on it. A figure that does not apply is None.

    Attributes:
        reasons: why it was rejected, and what to record next. Empty when accepted.
        notes: what was left out of the data, and anything else to know.
        samples: the rows used; in rounds, every step taken.
        seconds: from data in hand to the verdict.
        method: its `kind`, `loss` and `solver`; and its `source`, which is "log", "surrogate" or "both".
        settings: the seed, and those settings of the loss and the solver that are not left to the data.
        checks: each a `name`, an `outcome` ("passed", "failed" or "not run"), a `value` and a `limit`.
        margins: `peak_sensitivity`, `gain`, `phase` and `delay`, at the worst operating point.
        surrogate: the plant that was fitted to the log.
        bellman_error: the RMS residual on held-out windows, over the standard deviation of the cost.
        predicted_cost, logged_cost: the mean cost to go from logged states, under the controller and as logged.
        predictor_cost: the predicted cost, where it comes from runs on the surrogate.
        policy_spread: the RMS change in the policy over the surrogate's siblings, over the logged input's spread.
        gain, offset: K and the offset in u = -Kx + offset, where the policy is linear.
        gain_interval: the lower and upper ends of a 95 % interval for each entry of the optimal K.
        region: the range of each measured signal in the data.
        evidence: what the checks saw, for `write_report`.
    """

    q: QFunction = field(repr=False)
    samples: int
    seconds: float = 0.0
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    method: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str | float] = field(default_factory=dict, repr=False)
    checks: list[dict[str, Any]] = field(default_factory=list)
    margins: dict[str, float | None] = field(default_factory=dict)
    surrogate: Surrogate | Chain | None = field(default=None, repr=False)
    bellman_error: float | None = None
    predicted_cost: float | None = None
    logged_cost: float | None = None
    predictor_cost: float | None = None
    policy_spread: float | None = None
    gain: np.ndarray | None = None
    offset: np.ndarray | None = None
    gain_interval: np.ndarray | None = None
    region: dict[str, list[float]] = field(default_factory=dict)
    evidence: Evidence | None = field(default=None, repr=False)

    @staticmethod
    @torch.no_grad()
    def of(q: QFunction, judge: Judge, finding: Finding, learned_here: bool = True) -> "Result":
        """A gain that was learned from this log lies within its interval."""
        data, checks = judge.data, [*judge.checks, *finding.checks]
        result = Result(q, len(data), notes=list(data.notes), surrogate=judge.surrogate, margins=finding.margins)
        result.checks = [check.entry() for check in in_order(DATA_CHECKS + LOOP_CHECKS, checks)]
        result.evidence = Evidence(data.excerpt(), judge.domain.pace, checks, judge.found, finding.scene)
        result.reasons = list(dict.fromkeys(check.reason for check in checks if check.failed))
        if not result.reasons and not finding.passed:
            result.reasons.append(_UNCHECKED)
        if q.domain.homing:
            result.notes.append(_HOMING)
        result.region, result.policy_spread = region(judge.domain, data), finding.policy_spread
        result.predicted_cost, result.predictor_cost = finding.cost, finding.cost if judge.surrogate else None
        if isinstance(judge.domain, MoveDomain):  # the log holds no set points, and a gain on moves is no K
            return result
        places = steps_of(data.excerpt())
        result.logged_cost = logged_cost(judge.domain, data.excerpt(), places[thin(len(places), 4096)])
        if gain := q.gain():
            result.gain, result.offset = (each.cpu().numpy() for each in gain)
            if finding.supported_gains is not None:
                result.gain_interval = interval(finding.supported_gains.numpy(), result.gain if learned_here else None)
        return result

    @property
    def verdict(self) -> str:
        return "rejected" if self.reasons else "accepted"

    def summary(self) -> dict[str, Any]:
        """The verdict and the figures, as strict JSON: a figure that is not finite is left out."""
        summary: dict[str, Any] = {"verdict": self.verdict}
        for name in (each.name for each in fields(self) if each.repr):
            value = getattr(self, name)
            if isinstance(value, np.ndarray):
                value = value.tolist() if np.isfinite(value).all() else None
            if value is not None and (not isinstance(value, float) or math.isfinite(value)):
                summary[name] = value
        signals = self.q.domain.signals
        names = {"track": list(self.q.problem.track), "disturbances": list(signals.disturbances)}
        return (
            summary | {"states": self.q.names, "inputs": list(signals.inputs)} | {k: v for k, v in names.items() if v}
        )
