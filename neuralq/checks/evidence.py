"""What the checks saw, kept for the report."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from neuralq.control.feedback import Feedback
from neuralq.data.rows import Rows
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.robustness import Robustness

if TYPE_CHECKING:
    from neuralq.checks.check import Check


@dataclass(frozen=True)
class Scene:
    """A controller on the surrogate.

    Attributes:
        loops: at each operating point. The first `along` of them run across the range.
        level: the measurements, inputs and disturbances at the goal, or in the middle of that range.
        watched, tracked: the measurements that matter most; and those with set points.
    """

    feedback: Feedback
    loops: list[Robustness]
    along: int
    level: Tensor
    watched: list[int]
    tracked: list[int]


@dataclass(frozen=True)
class Evidence:
    """`rows` are an excerpt of the log, in `pace` of which the plant moves by half its spread."""

    rows: Rows
    pace: float
    checks: list["Check"]
    found: Identified | None
    scene: Scene | None
