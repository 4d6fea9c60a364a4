"""What a check is, and what a set of them finds."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from neuralq.checks.evidence import Scene


@dataclass(frozen=True)
class Check:
    """A figure against its limit. `reason` is the cause of a failure, and what to do about it."""

    name: str
    outcome: str = "not run"
    value: float | None = None
    limit: float | None = None
    reason: str = ""

    @staticmethod
    def at_most(name: str, value: float, limit: float, reason: str) -> "Check":
        """A value that is not a number fails."""
        return Check(name, "passed" if value <= limit else "failed", float(value), float(limit), reason)

    @staticmethod
    def at_least(name: str, value: float, limit: float, reason: str) -> "Check":
        return Check(name, "passed" if value >= limit else "failed", float(value), float(limit), reason)

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    def entry(self) -> dict[str, Any]:
        """As strict JSON."""
        figures = {"value": self.value, "limit": self.limit}
        finite = {key: each if each is not None and math.isfinite(each) else None for key, each in figures.items()}
        return {"name": self.name, "outcome": self.outcome, **finite}


@dataclass
class Finding:
    """The checks on one controller, with the figures that they gave. `cost` is from logged states."""

    checks: list[Check] = field(default_factory=list)
    margins: dict[str, float | None] = field(default_factory=dict)
    cost: float | None = None
    policy_spread: float | None = None
    supported_gains: Tensor | None = None  # the optimal gain on the surrogate, and then on each sibling
    scene: Scene | None = None

    @property
    def passed(self) -> bool:
        """It fails closed: with no check on the closed loop, nothing has passed."""
        return self.cost is not None and not any(check.failed for check in self.checks)


def worst_of(checks: list[Check]) -> list[Check]:
    """One of each name, for checks whose value must stay below a limit."""
    worst = {check.name: check for check in sorted(checks, key=lambda check: (check.failed, check.value or 0))}
    return [worst[name] for name in dict.fromkeys(check.name for check in checks)]


def in_order(names: tuple[str, ...], checks: list[Check]) -> list[Check]:
    """One check for each name: the worst of that name, or one that was not run."""
    found = {check.name: check for check in sorted(checks, key=lambda check: check.failed)}
    return [found.get(name, Check(name)) for name in names]
