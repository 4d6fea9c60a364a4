"""How fast a recorded plant moves."""

import torch
from torch import Tensor

from neuralq.data.regression import centre_and_scale, thin
from neuralq.data.rows import Rows
from neuralq.problem.formula import wrap


def state_change(before: Tensor, after: Tensor, is_angle: Tensor) -> Tensor:
    """after - before, the short way round for angles."""
    moved = after - before
    return torch.where(is_angle, wrap(moved), moved) if is_angle.any() else moved


def change(rows: Rows, firsts: Tensor, steps: int | Tensor, is_angle: Tensor) -> Tensor:
    """How the measured signals move in `steps` steps from the rows `firsts`."""
    n = len(is_angle)
    return state_change(rows.states[..., firsts, :n], rows.states[..., firsts + steps, :n], is_angle)


def circular_mean(angles: Tensor) -> Tensor:
    return angles.sin().mean(0).atan2(angles.cos().mean(0))


def middle(y: Tensor, is_angle: Tensor) -> Tensor:
    return y.mean(0).masked_scatter(is_angle, circular_mean(y[:, is_angle]))


def spread(rows: Rows, is_angle: Tensor) -> Tensor:
    """The scale of each measured signal; for an angle, about its circular mean."""
    y = rows.states[..., : len(is_angle)].flatten(0, -2)
    return centre_and_scale(state_change(middle(y, is_angle), y, is_angle) if is_angle.any() else y)[1]


def steps_to_move(rows: Rows, is_angle: Tensor, distance: float = 0.5) -> float:
    """In how many steps the signals move by `distance` standard deviations, sensor noise aside."""
    scale, remaining = spread(rows, is_angle), rows.remaining()
    most = max(64, 4096 * len(rows) // rows.states[..., 0].numel())
    moved, steps = [], 1
    while steps == 1 or (remaining >= steps).sum() > len(rows) / 4:
        firsts = (remaining >= steps).nonzero()[:, 0]
        firsts = firsts[thin(len(firsts), most)]
        moved.append(float((change(rows, firsts, steps, is_angle) / scale).square().mean()))
        if len(moved) > 1:
            # Noise adds the same to every lag, while smooth motion grows fourfold from one step to two.
            noise = min(max((4 * moved[0] - moved[1]) / 3, 0), max(2 * moved[0] - moved[1], 0), 0.25)
            if moved[0] - noise > distance**2:
                return max(1.0, distance / (moved[0] - noise) ** 0.5)
            if moved[-1] - noise > distance**2:
                low, high = (max(each - noise, 0) ** 0.5 for each in moved[-2:])
                return steps / 2 * (1 + (distance - low) / (high - low))
        steps *= 2
    return float(steps)
