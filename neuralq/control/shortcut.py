"""The step of a linear controller of moves as one product, for as long as nothing bends it."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from neuralq.control.feedback import Feedback
from neuralq.qfunctions.move_domain import MoveDomain


class Shortcut:
    """It is read off the controller's own step. Further columns are figures that must lie within `bounds`."""

    def __init__(self, feedback: Feedback, domain: MoveDomain) -> None:
        memory, p, straight = domain.memory, len(domain.memory.tracked), copy.deepcopy(feedback)
        own = straight.q.domain.memory
        assert isinstance(own, type(memory))
        for name, value in [("reach", math.inf), ("lowest", -math.inf), ("highest", math.inf)]:
            getattr(own, name).fill_(value)
        points = torch.eye(1 + memory.reading + memory.width(memory.n, memory.m), dtype=domain.low.dtype)[:, 1:]
        reading, kept = points.tensor_split([memory.reading], 1)
        x, (u, after) = straight.state(reading, kept), straight.forward(reading, kept, limited=False)
        wanted, trend = reading[:, memory.n : memory.n + p], kept[:, kept.shape[1] - 3 * p :]
        now = reading[:, memory.tracked] + x[:, memory.filtered] @ memory.denoising
        still = torch.zeros_like(memory.reach)
        figures: list[tuple[Tensor, Tensor, Tensor]] = [
            (u, domain.box[0], domain.box[1]),
            (u - x[:, memory.last_input], -domain.box[2], domain.box[2]),
            (wanted, memory.lowest, memory.highest),
            (wanted - now, -memory.reach, memory.reach),
            (trend[:, :p], still, still),
            (trend[:, 2 * p :], still, still),
        ]
        columns, self.lowest, self.highest = (torch.cat(each, -1).numpy() for each in zip(*figures, strict=True))
        table = np.concatenate([after.numpy(), columns], 1)
        self.offset, self.matrix, self.width, self.m = table[0], table[1:] - table[0], after.shape[1], memory.m

    @staticmethod
    def of(feedback: Feedback) -> "Shortcut | None":
        domain = feedback.q.domain
        if not (isinstance(domain, MoveDomain) and feedback.q.is_solved and domain.low.dtype == torch.float64):
            return None
        bent = (
            domain.memory.turns
            or len(domain.schedule.knots) != 1
            or len(domain.guards.reach)
            or len(domain.tiers.table)
        )
        return None if bent else Shortcut(feedback, domain)

    def __call__(self, reading: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        row = np.concatenate([reading, kept], -1) @ self.matrix + self.offset
        figures = row[..., self.width :]
        if np.count_nonzero((figures < self.lowest) | (figures > self.highest)):
            return None
        return figures[..., : self.m], row[..., : self.width]
