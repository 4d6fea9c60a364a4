"""One-step predictors of a recording. They examine the data, and check what was learned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.data.regression import least_squares, random_features, with_constant
from neuralq.data.rows import Rows
from neuralq.problem.formula import wrap
from neuralq.qfunctions.domain import Domain

_LAG_COLUMNS = 120


def state_change(domain: Domain, before: Tensor, after: Tensor) -> Tensor:
    """after - before, the short way round for angles and their history."""
    turning = domain.cost.is_angle.repeat(1 + domain.history.outputs)
    turning = torch.cat([turning, turning.new_zeros(before.shape[-1] - len(turning))])
    return torch.where(turning, wrap(after - before), after - before)


@dataclass(frozen=True)
class Regressors:
    """Columns for predicting a step: linear in the state and input, and `flexible` nonlinear ones."""

    domain: Domain
    flexible: int = 0

    def of_state(self, x: Tensor) -> Tensor:
        flat = self.domain.scaling(x, periodic=False)
        if not self.flexible:
            return with_constant(flat)
        z = self.domain.scaling(x)
        # The turn from the goal jumps where the circle closes, so it gives way to the sine and cosine.
        return with_constant(z, random_features(z, self.flexible))

    def of_input(self, x: Tensor, u: Tensor, next_u: Tensor) -> Tensor:
        v = self.domain.inputs.encode(u)
        columns = [v]
        if not self.domain.signals.hold:
            ahead = self.domain.inputs.encode(next_u)
            v = (v + ahead) / 2
            columns = [v, ahead - v]
        if self.flexible:
            z = self.domain.scaling(x)
            gains = torch.cat([z[:, :16], random_features(z, self.flexible // (4 * v.shape[-1]))], 1)
            columns.append((v[:, :, None] * gains[:, None]).flatten(1))
        return torch.cat(columns, 1)

    def __call__(self, x: Tensor, u: Tensor, next_u: Tensor) -> Tensor:
        return torch.cat([self.of_state(x), self.of_input(x, u, next_u)], 1)


@dataclass(frozen=True)
class Predictor:
    regressors: Regressors
    weights: Tensor

    def __call__(self, x: Tensor, u: Tensor, next_u: Tensor | None = None) -> Tensor:
        """The state a period later."""
        return x + self.regressors(x, u, u if next_u is None else next_u) @ self.weights


class PastInstruments:
    """Each row's state as strictly earlier rows predict it, and its input less the feedback on the rest.

    Sensor noise is independent of both, so with them as instruments (39) has no bias.
    """

    def __init__(self, domain: Domain, rows: Rows, firsts: Tensor, depth: int) -> None:
        self.domain, self.depth = domain, depth
        past, moved = (
            self._past(rows, firsts),
            state_change(domain, rows.states[firsts - 1], rows.states[firsts]),
        )
        self.motion = least_squares(past, moved, 1e-10)
        self.feedback = least_squares(moved - past @ self.motion, rows.inputs[firsts] - rows.inputs[firsts].mean(0))

    @staticmethod
    def depth_for(domain: Domain, rows: Rows) -> int:
        columns = rows.states.shape[-1] + domain.inputs.width
        room = int((rows.ages() + rows.remaining()).median()) // 8
        return max(1, min(8, _LAG_COLUMNS // columns, room, len(rows) // (30 * columns)))

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Rows with fewer than `depth` before them get values of no meaning."""
        places = torch.arange(len(rows), device=rows.time.device)
        x = rows.states[places - 1] + self._past(rows, places) @ self.motion
        return x, rows.inputs - state_change(self.domain, x, rows.states) @ self.feedback

    def _past(self, rows: Rows, places: Tensor) -> Tensor:
        back = (places[:, None] - torch.arange(1, self.depth + 1, device=places.device)).clamp(min=0)
        x, v = rows.states[back], self.domain.inputs.encode(rows.inputs)[back]
        moves = state_change(self.domain, x[:, 1:], x[:, :-1])
        return with_constant(self.domain.scaling(x[:, 0]), moves.flatten(1), v.flatten(1))
