"""A Q-function of two coordinates and one input, as a table that is filled by dynamic programming."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.memory.circles import Circles
from neuralq.problem.formula import wrap
from neuralq.problem.minimiser import Dependence
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain

NODES = 161  # along each coordinate


class Table(QFunction):
    """J, F and S at the nodes of a grid, and bilinear between them. Beyond the grid they are those at its edge.

    For an input that takes any value, H's free minimiser and its whole curvature take the place of F and S. The policy
    then needs one number a node, which lets it fit a microcontroller.

    Where one more swing is needed, J has a cliff. A smooth basis rings there, and its policy makes for the dips.

    Attributes:
        middle, reach: the grid runs from middle - reach to middle + reach, in the coordinates that `circles` folds to.
    """

    is_solved = True
    is_flexible = False
    middle: Tensor
    reach: Tensor
    is_angle: Tensor
    corners: Tensor

    def __init__(self, domain: Domain, circles: Circles, nodes: int = NODES) -> None:
        super().__init__(domain, None, None)
        self.circles, self.nodes, m = circles, nodes, domain.inputs.width
        self.sizes = [1, m, int(domain.learns_curvature)]
        self.heads = nn.Parameter(torch.zeros(nodes * nodes, sum(self.sizes), dtype=torch.float64))
        self.register_buffer("middle", torch.zeros(2, dtype=torch.float64))
        self.register_buffer("reach", torch.ones(2, dtype=torch.float64))
        self.register_buffer("is_angle", torch.zeros(2, dtype=torch.bool))
        self.register_buffer("corners", torch.tensor([0, 1, nodes, nodes + 1]))

    def place(self, y: Tensor) -> Tensor:
        """On the grid, from -1 to 1."""
        offsets = y - self.middle
        return torch.where(self.is_angle, wrap(offsets), offsets) / self.reach

    def grid(self) -> Tensor:
        """The nodes' coordinates, `[nodes, nodes, 2]`. The first changes along a row."""
        steps = torch.linspace(-1, 1, self.nodes).to(self.middle)
        return self.middle + self.reach * torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)

    def lay_over(self, low: Tensor, high: Tensor, is_angle: Tensor) -> None:
        self.middle, self.is_angle = (low + high) / 2, is_angle.clone()
        self.reach = ((high - low) / 2).clamp(max=torch.where(is_angle, math.pi, math.inf))

    def value_of(self, x: Tensor) -> Tensor:
        return self._heads(x)[..., 0]

    def dependence(self, x: Tensor) -> Dependence:
        return self.parts(x)[1]

    def action(self, x: Tensor, limited: bool = True) -> Tensor:
        inputs = self.domain.inputs
        return super().action(x, limited) if inputs.finite else inputs.decode(self._heads(x)[..., 1:2], limited)

    def parts(self, x: Tensor) -> tuple[Tensor, Dependence]:
        domain, (value, F, S) = self.domain, self._heads(x).split_with_sizes(self.sizes, -1)
        if not domain.inputs.finite:
            slope, curvature = domain.cost.input_terms(x, domain.inputs)
            F, S = -S * F - slope, S - curvature[..., 0]
        return value[..., 0], domain.dependence(x, F, S[..., None] if self.sizes[2] else None, convex=True)

    def describe(self) -> dict[str, Any]:
        return {"name": "Table", "nodes": self.nodes, "pairs": self.circles.pairs, "others": self.circles.others}

    def _heads(self, x: Tensor) -> Tensor:
        cells = self.nodes - 1
        # ONNX Runtime has no arctangent in double precision.
        position = (self.place(self.circles.fold(x, torch.float32)).clamp(-1, 1) + 1) * (cells / 2)
        cell = position.detach().nan_to_num().floor().clamp(max=cells - 1)
        share, first = position - cell, (cell[..., :1] + self.nodes * cell[..., 1:]).long()
        around = self.heads[first + self.corners]
        near, far = around[..., :2, :], around[..., 2:, :]
        between = near + share[..., 1:, None] * (far - near)
        return between[..., 0, :] + share[..., :1] * (between[..., 1, :] - between[..., 0, :])
