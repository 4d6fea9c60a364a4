"""How a loop comes to a target: its lag behind a moving one, and braking within the limits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.memory.tracking import shaped
from neuralq.problem import box_qp
from neuralq.tracking.increments import Increments

_RESERVE = 0.8  # of the input's range and rate; the rest is for loads and the model's errors
_LONGEST = 3000  # rows


@dataclass(frozen=True)
class Law:
    """A batch of Δu = gains @ s, and H's curvature in Δu. A set point is subtracted from the output that it is for."""

    model: Increments
    gains: Tensor
    curvature: Tensor

    def lead(self, tracked: list[int], bandwidth: float) -> Tensor:
        """The first two terms, in a set point's differences, of the inverse of the loop's answer to it."""
        model, gains, nudge = self.model, self.gains[0], 0.02 * bandwidth
        closed, identity = model.A + model.B @ gains, torch.eye(len(model.A), dtype=gains.dtype)

        def lag(difference: float) -> Tensor:
            answer = torch.linalg.solve(identity / (1 - difference) - closed, -model.B @ gains[:, tracked])[tracked]
            return (torch.linalg.pinv(answer) - torch.eye(len(tracked))) / difference

        near, far = lag(nudge), lag(2 * nudge)
        return torch.cat([(2 * near - far).T, ((far - near) / nudge).T])

    def weakest(self, picks: Tensor) -> float:
        """The share of its moves below which the loop, in these entries of s, no longer settles. 0 if there is none."""
        shares = 2 ** torch.arange(-10, 0, 0.5, dtype=self.gains.dtype)
        loops = (self.model.A + shares[:, None, None] * self.model.B @ self.gains)[:, picks][:, :, picks]
        poles = torch.linalg.eigvals(loops)
        swings = (poles.log().real > -0.02 * poles.angle().abs()) & (poles.angle().abs() > 1e-4)
        return float((shares * swings.any(1)).max())

    def steps(
        self, output: int, sizes: Tensor, reaches: Tensor, box: Tensor | None, rows: int
    ) -> tuple[Tensor, Tensor]:
        """The output over its step, and the inputs, `[rows, runs, ·]`. `box` holds the inputs' limits and rates."""
        model, n, m = self.model, self.model.n, self.model.m
        s, path = sizes.new_zeros(len(sizes), len(model.A)), []
        pull, onward, pushed = self.gains[..., output], model.A.T.contiguous(), model.B.T.contiguous()
        for _ in range(rows):
            now = s[:, output]
            move = (self.gains * s[:, None]).sum(-1) - pull * (now + shaped(sizes - now, reaches))[:, None]
            if box is not None:
                lower, upper = (box[:2, None] - s[:, n : n + m]).clamp(-box[2], box[2])
                move = box_qp.minimise(-(self.curvature * move[:, None]).sum(-1), self.curvature, lower, upper)
            path.append(s := (s @ onward + move @ pushed).clamp(-1e9, 1e9))
        states = torch.stack(path)
        return states[..., output] / sizes, states[..., n : n + m]

    def overshoot(self, output: int, rows: int) -> float:
        one = self.gains.new_ones(1)
        return float(self.steps(output, one, one * math.inf, None, min(rows, _LONGEST))[0].max()) - 1

    def reach(self, output: int, box: Tensor, rows: int, spare: float, beside_own: bool) -> float:
        """The largest at which steps far beyond the limits overshoot by a share `spare`, or by that beside its own."""
        one, rows = box.new_ones(1), min(rows, _LONGEST // 4)
        free, u = self.steps(output, one, one * math.inf, None, rows)
        box = _RESERVE * box
        demands = torch.stack([u.abs().amax((0, 1))] * 2 + [u.diff(dim=0, prepend=0 * u[:1]).abs().amax((0, 1))])
        rooms = box.abs() / demands
        linear = float(rooms[rooms > 0].min()) if (rooms > 0).any() else math.inf
        if not linear < math.inf:
            return math.inf
        sizes = linear * box.new_tensor([-30, -10, -3, 3, 10, 30])
        reaches = linear * torch.cat([one * math.inf, 2 ** torch.arange(3, -4.1, -0.5, dtype=box.dtype)])
        pairs = torch.cartesian_prod(reaches, sizes)
        path, _ = self.steps(output, pairs[:, 1], pairs[:, 0], box, 4 * rows)
        calm = (path.amax(0) <= max(1, float(free.max()) * beside_own) + spare).view(len(reaches), -1)
        # A step that an unstable plant cannot stand at any pace says nothing.
        suits = (calm | ~calm[-1]).all(1)
        return float(reaches[int(suits.long().argmax())])
