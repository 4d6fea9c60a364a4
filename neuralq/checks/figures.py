"""Figures that describe a Q-function on a recording. They decide nothing."""

import copy
import math

import numpy as np
import scipy.special
import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.data.recursion import recur
from neuralq.data.regression import fold_of, thin
from neuralq.data.rows import Rows
from neuralq.data.windows import Steps
from neuralq.losses.residual import residual
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.sampler import is_held_out, window_length


def region(domain: Domain, data: Recording) -> dict[str, list[float]]:
    is_angle = domain.cost.is_angle.cpu()
    turned = domain.cost.near_goal(data.excerpt().states.to(domain.low)).flatten(0, -2).cpu()
    lows, highs = turned.amin(0).where(is_angle, data.low), turned.amax(0).where(is_angle, data.high)
    return {
        name: [low, high] for name, low, high in zip(data.signals.states, lows.tolist(), highs.tolist(), strict=True)
    }


def logged_cost(domain: Domain, rows: Rows, places: Tensor, last_cost: float = 0.0) -> float:
    """The mean cost that followed these rows. Past an end that is not terminal, it goes on at the log's mean rate.

    `last_cost` is that of a step which ends an episode, where the domain's cost leaves it out.
    """
    steps = domain.steps(rows.to(domain.low.device), as_paid=True)
    exposure, remaining = domain.problem.discount * domain.period, rows.remaining()
    rates = steps.rates.double().cpu().reshape(-1, len(rows)).mean(0) * (remaining > 0)
    if last_cost and rows.terminal is not None:
        rates = rates.masked_fill(rows.terminal.roll(-1), last_cost / domain.period)
    fade = math.exp(-exposure)
    onward = recur(rates.new_tensor([[fade]]), rates.flip(0)[:, None], remaining.flip(0) == 0)[:, 0].flip(0)[places]
    if exposure:
        goes_on = 1 if rows.terminal is None else ~rows.terminal[places + remaining[places]]
        onward = onward + goes_on * fade ** remaining[places].double() * rates[remaining > 0].mean() / (1 - fade)
    return float(onward.mean()) * domain.period


@torch.no_grad()
def held_out_error(q: QFunction, data: Recording, left_out: Tensor | None = None) -> float:
    """The Bellman error on the rows that minibatches leave out; or on each fold, under theta changed by `left_out`."""
    steps = q.domain.excerpt(data)
    numbers = steps.rows.number[steps.firsts]
    if left_out is None or not isinstance(q, LinearQ):
        held = steps.firsts[is_held_out(numbers, len(data))]
        return bellman_error(q, steps, held if len(held) else steps.firsts)
    twin, folds, squares = copy.deepcopy(q, {id(q.domain): q.domain}), fold_of(numbers, len(data)) % len(left_out), []
    for fold in folds.unique().tolist():
        twin.theta.copy_(q.theta + left_out[fold] / q.units[1])
        squares.append(bellman_error(twin, steps, steps.firsts[folds == fold], 800) ** 2)
    return math.sqrt(sum(squares) / len(squares))


@torch.no_grad()
def bellman_error(q: QFunction, steps: Steps, firsts: Tensor, rows: int = 8192) -> float:
    length = window_length(q)
    windows = steps.windows(firsts[thin(len(firsts), max(4, rows // (length * math.prod(q.domain.agents))))], length)
    return float(residual(q, windows).square().mean().sqrt() / q.domain.cost_scale)


def interval(gains: np.ndarray, about: np.ndarray | None = None) -> np.ndarray:
    """A 95 % interval for the optimal gain, from its estimate and its siblings. It can lie `about` another gain."""
    central, siblings = gains[0], gains[1:]
    margin = scipy.special.stdtrit(len(siblings) - 1, 0.975) * np.sqrt(np.mean((siblings - central) ** 2, 0))
    if about is not None:
        central, margin = about, margin + np.abs(about - central)
    return np.stack([central - margin, central + margin])
