"""From a state in physical units to numbers of order one."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from neuralq.data.regression import centre_and_scale
from neuralq.memory.memory import Memory
from neuralq.problem.formula import wrap


class Scaling(nn.Module):
    """Standardises a state. Earlier measurements enter as differences, which are far less collinear."""

    centre: Tensor
    matrix: Tensor
    angles: Tensor
    angle_origin: Tensor
    circle_centre: Tensor
    circle_matrix: Tensor
    turns: Tensor
    phases: Tensor
    angle_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Scaling.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def calibrate(self, x: Tensor, memory: Memory, is_angle: Tensor, goal: Tensor) -> None:
        n, size = len(is_angle), x.shape[-1]
        matrix = torch.eye(size, dtype=x.dtype, device=x.device)
        earlier = torch.arange(n, n * (1 + memory.outputs))
        matrix[earlier - n, earlier] = -1
        matrix = matrix[:, torch.cat([~is_angle, is_angle.new_ones(size - n)])]
        self.centre = x.mean(0)
        self.matrix = matrix / centre_and_scale(x @ matrix)[1]
        self.angles = is_angle.nonzero()[:, 0]
        self.angle_origin = goal[self.angles]
        turned = x[:, self.angles] - self.angle_origin
        self.angle_scale = centre_and_scale(wrap(turned))[1]
        # A sine and a cosine of each angle are one call: sin(turns x + phases).
        self.turns = torch.eye(size).to(x)[self.angles].repeat(2, 1)
        self.phases = torch.cat([-self.angle_origin, math.pi / 2 - self.angle_origin])
        centre, scales = centre_and_scale((x @ self.turns.T + self.phases).sin())
        # One scale for both, so that the circle stays round.
        scales = scales.reshape(2, -1).amax(0).repeat(2)
        self.circle_centre = torch.cat([self.centre, centre])
        self.circle_matrix = torch.block_diag(self.matrix, torch.diag(1 / scales))

    def project(self, centre: Tensor, matrix: Tensor) -> None:
        """In place of `calibrate`, where only these combinations of the state matter."""
        self.centre, self.matrix = centre.clone(), matrix
        self.angles = self.angles.long()

    def forward(self, x: Tensor, periodic: bool = True) -> Tensor:
        """Angles come last: as sines, then cosines, or else as the turn from the goal."""
        if not self.angles.numel():
            return (x - self.centre) @ self.matrix
        if periodic:
            circle = nn.functional.linear(x, self.turns, self.phases).sin()
            return (torch.cat([x, circle], -1) - self.circle_centre) @ self.circle_matrix
        turned = wrap(x.index_select(-1, self.angles) - self.angle_origin)
        return torch.cat([(x - self.centre) @ self.matrix, turned / self.angle_scale], -1)

    def middle(self) -> Tensor:
        """The centre of the data, with each angle at its goal."""
        return self.centre.index_copy(0, self.angles, self.angle_origin)

    def axes(self) -> tuple[Tensor, Tensor]:
        """The inverse of the scaling that is not periodic: x = result[0] + z @ result[1]."""
        turns = torch.eye(len(self.centre)).to(self.centre)[:, self.angles] / self.angle_scale
        reach = torch.linalg.inv(torch.cat([self.matrix, turns], 1))
        return self.middle() - self(self.middle(), periodic=False) @ reach, reach


def farthest_points(z: Tensor, count: int) -> Tensor:
    """The places of up to `count` rows of `z`, each the farthest from those before it."""
    # Centring keeps small distances in float32, and NumPy's lower overhead counts in this short loop.
    points = (z - z.mean(0)).T.float().contiguous().cpu().numpy()
    distances = (points**2).sum(0)
    chosen = [int(distances.argmin())]
    distances[:] = float("inf")
    while True:
        gap = points - points[:, chosen[-1], None]
        gap *= gap
        np.minimum(distances, gap.sum(0), out=distances)
        far = int(distances.argmax())
        if len(chosen) == count or distances[far] < 1e-8:
            return torch.tensor(chosen, device=z.device)
        chosen.append(far)
