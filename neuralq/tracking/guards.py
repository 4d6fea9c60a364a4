"""What shapes the choice of a move at run time: a schedule, gentler tiers, and guards on measured signals."""

import torch
from torch import Tensor, nn

from neuralq.memory.tracking import shaped
from neuralq.problem import box_qp

_STIFF = 1e4  # of H's own curvature: a guard gives way only to the input's limits


class Schedule(nn.Module):
    """Shares among local designs, which pass from one to the next as an entry of x passes the `knots`."""

    knots: Tensor
    reading: Tensor  # picks that entry

    def __init__(self) -> None:
        super().__init__()
        for name in Schedule.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def blend(self, x: Tensor, local: Tensor) -> Tensor:
        """Of `local[..., knots, ·]`."""
        if self.knots.shape[0] < 2:
            return local[..., 0, :]
        passed = ((x @ self.reading - self.knots[:-1]) / (self.knots[1:] - self.knots[:-1])).clamp(0, 1)
        shares = nn.functional.pad(passed, (1, 0), value=1) - nn.functional.pad(passed, (0, 1))
        return (shares[..., None] * local).sum(-2)


class Tiers(nn.Module):
    """Ever gentler loops, for states from which a bold one would outrun the input's rate and swing for good.

    `table[x, knots, tiers, ·]` gives, from x less its origin: H's slope under a tier, and then figures whose norm is
    above one where the tier before it must give way. That norm is the root of a J, so it falls as the loop runs.
    """

    table: Tensor
    curvatures: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Tiers.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def soften(
        self, x: Tensor, origin: Tensor, schedule: Schedule, slope: Tensor, curvature: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self.table.shape[0]:
            return slope, curvature
        m, count = slope.shape[-1], self.table.shape[2]
        local = ((x - origin) @ self.table.flatten(1)).unflatten(-1, self.table.shape[1:])
        depths = local[..., m:].square().sum(-1, keepdim=True).sqrt()
        figures = schedule.blend(x, torch.cat([local[..., :m], depths], -1).flatten(-2)).unflatten(-1, (count, m + 1))
        curvatures = schedule.blend(x, self.curvatures.flatten(1)).unflatten(-1, self.curvatures.shape[1:])
        share = torch.ones_like(slope[..., :1])
        for i in range(count):
            share = share * (2 * figures[..., i, m:] - 1).clamp(0, 1)
            slope = slope + share * (figures[..., i, :m] - slope)
            curvature = curvature + share[..., None] * (curvatures[..., i, :, :] - curvature)
        return slope, curvature


class Guards(nn.Module):
    """Each limited signal has a loop of its own, which would bring it to a limit with no overshoot.

    A move may go no farther that way than that loop's would. `table[x, knots, signals, ·]` gives, from (1, x): the
    estimate of the signal, that loop's answer to the plant's motion, its gain on the distance, and its direction.
    """

    table: Tensor
    lowest: Tensor
    highest: Tensor
    reach: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Guards.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def keep(
        self, x: Tensor, schedule: Schedule, slope: Tensor, curvature: Tensor, lower: Tensor, upper: Tensor
    ) -> Tensor:
        """The move in a box that minimises this quadratic, within every guard that the box allows."""
        move = box_qp.minimise(slope, curvature, lower, upper)
        if not self.reach.shape[0]:
            return move
        local = nn.functional.pad(x, (1, 0), value=1) @ self.table.flatten(1)
        loops = schedule.blend(x, local.unflatten(-1, (self.table.shape[1], -1))).unflatten(-1, self.table.shape[2:])
        for i in range(self.reach.shape[0]):
            now, drag, gain, direction = loops[..., i, :].split_with_sizes([1, 1, 1, move.shape[-1]], -1)
            least, most = (drag + gain * shaped(limit[i] - now, self.reach[i]) for limit in (self.lowest, self.highest))
            push = (direction * move).sum(-1, keepdim=True)
            allowed, along = push.clamp(least, most), direction[..., None] * direction[..., None, :]
            stiffness = _STIFF * (along * curvature).sum((-1, -2)) / along.square().sum((-1, -2)).clamp(min=1e-300)
            stiffness = stiffness[..., None] * (push != allowed)
            slope, curvature = slope - stiffness * allowed * direction, curvature + stiffness[..., None] * along
            move = box_qp.minimise(slope, curvature, lower, upper)
        return move
