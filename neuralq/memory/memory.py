"""What stands in for the state where only outputs are measured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from neuralq.data.rows import Rows


class Memory:
    """The state x is the measurement y, followed by functions of earlier measurements and inputs.

    Between calls a controller holds a flat tensor, `kept`, whose entries n to n + m are the last input.
    Training, checking and every export take the same pure step: `state`, then the policy, then `keep`.
    `follow` is that step over a whole log.
    """

    outputs = 0  # how many blocks of x, after the first, are earlier measurements
    holds_input = False  # whether it is made for inputs that are held, whatever the log's were

    @property
    def depth(self) -> int:
        """How many rows it needs before x stands for the state."""
        raise NotImplementedError

    def width(self, n: int, m: int) -> int:
        """The length of `kept`, for n measurements and m inputs."""
        raise NotImplementedError

    def names(self, outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def written(
        self, outputs: Sequence[str], inputs: Sequence[str], angles: Mapping[str, str], digits: int
    ) -> tuple[list[str], list[str]]:
        """x as expressions in this row's signals and earlier ones, and lines that define any further names.

        Any disturbances follow the inputs. `angles` gives each angle's own expression.
        """
        raise NotImplementedError

    def state(self, y: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        raise NotImplementedError

    def keep(self, x: Tensor, u: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        """What is held for the next call, once u has been chosen at x."""
        raise NotImplementedError

    def at_rest(self, y: Tensor, u: Tensor, is_angle: Tensor) -> Tensor:
        """`kept` for a plant that has stood still at y under u."""
        raise NotImplementedError

    def recall(self, rows: Rows, places: Tensor, is_angle: Tensor) -> Tensor:
        """`kept` on reaching these rows of a log, whose trajectories are taken to begin at rest."""
        raise NotImplementedError

    def follow(self, rows: Rows, is_angle: Tensor, carried: Any = None) -> tuple[Rows, Any]:
        """The rows that have `depth` before them, with x in place of y; and what the next chunk needs."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The class's name and the constructor's arguments, as JSON."""
        raise NotImplementedError

    def is_like(self, other: "Memory") -> bool:
        return self.describe() == other.describe()

    def extend(self, rows: Rows, is_angle: Tensor, carried: Any = None) -> tuple[Rows, Any]:
        """As `follow`, but rows that hold x already, as rehearsed ones do, pass as they are."""
        if self.depth and rows.states.shape[-1] == len(is_angle):
            return self.follow(rows, is_angle, carried)
        return rows, carried

    def stream(self, chunks: Iterable[Rows], is_angle: Tensor) -> Iterator[Rows]:
        carried = None
        for chunk in chunks:
            rows, carried = self.extend(chunk, is_angle, carried)
            yield rows

    def over(self, rows: Rows, is_angle: Tensor) -> Rows:
        return self.extend(rows, is_angle)[0]
