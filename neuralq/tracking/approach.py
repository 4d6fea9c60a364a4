"""How a loop comes to a target: its lag behind a moving one, braking within the limits, and not overshooting."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.memory.tracking import shaped
from neuralq.problem import box_qp
from neuralq.tracking.increments import Increments
from neuralq.tracking.tuning import Tuner, Tuning, holding

_RESERVE = 0.8  # of the input's range and rate; the rest is for loads and the model's errors
_SPARE = 0.02  # the overshoot that limits may add, as a share of the step
_GRAZING = 0.003  # the overshoot of a guard
_BOLDER = 1.25  # a guard acts seldom, so its loop may be this much less robust, and twice as noisy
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

    def steps(self, output: int, sizes: Tensor, reaches: Tensor, box: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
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

    def reach(self, output: int, box: Tensor, rows: int) -> float:
        """The largest at which steps far beyond the limits overshoot hardly more than small ones."""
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
        calm = (path.amax(0) <= max(1, float(free.max())) + _SPARE).view(len(reaches), -1)
        # A step that an unstable plant cannot stand at any pace says nothing.
        suits = (calm | ~calm[-1]).all(1)
        return float(reaches[int(suits.long().argmax())])


def guard(tuner: Tuner, found: Tuning, output: int, rows: int) -> Law:
    """The quickest loop on one output, with the main loop's observer, that does not overshoot."""
    model, exposure = found.model, max(tuner.demands.exposure, 0.02 * tuner.bandwidth(found))
    speeds = torch.linspace(tuner.slowest, math.log(10), 20, dtype=torch.float64)
    gains, curvatures, beyond = [], [], []
    for foresight in (0.1, 0.2, 0.4, 0.8, 1.6, 3.2):
        goal = holding(output, model.n, model.m, foresight / tuner.bandwidth(found))
        optimum = goal.optimum(model, tuner.weights(goal, speeds), exposure, 1.0)
        gains.append(goal.gains(model, optimum))
        curvatures.append(optimum.curvature)
        scores = tuner.score(model, goal, gains[-1], found.observer)
        bold, loud = scores.excess / (_BOLDER * found.bounds.excess), scores.noise / (2 * found.bounds.noise)
        beyond.append(bold.maximum(loud**0.25)[:, 0])
    law = Law(model, torch.cat(gains), torch.cat(curvatures))
    ones = law.gains.new_ones(len(law.gains))
    path, _ = law.steps(output, ones, ones * math.inf, None, min(2 * rows, _LONGEST))
    beyond_all = torch.cat(beyond).maximum(1 + 10 * (path.amax(0) - 1 - _GRAZING)).nan_to_num(math.inf)
    lags = (1 - path).abs().sum(0).masked_fill(beyond_all > max(1, float(beyond_all.min())), math.inf)
    best = int(lags.nan_to_num(math.inf).argmin())
    return Law(model, law.gains[best, None], law.curvature[best, None])
