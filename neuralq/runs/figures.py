"""Figures of a Q-function and of its controller at work. None touches pyplot's global state."""

import math

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from torch import Tensor

from neuralq.control.steps import Step
from neuralq.control.trials import Trial
from neuralq.data.recording import Recording
from neuralq.qfunctions.base import QFunction
from neuralq.solvers.level import sample_states

_GRID = 90
_names_as_text = rc_context({"text.parse_math": False})  # or a name with two $ would be read as TeX


@torch.no_grad()
@_names_as_text
def plot(q: QFunction, data: Recording) -> Figure:
    """The value and the policy over the density of the data.

    With two states it is a map, pale where the data do not reach. With more, it shows the means over
    the data in the plane of the first two. Of many agents it shows the first.
    """
    x = sample_states(q, data, 20_000).clone()
    n, inputs = len(q.domain.low), q.domain.signals.inputs[:3]
    if not q.domain.memory.depth:
        x = q.domain.cost.near_goal(x)
    titles = ["value J", *(f"policy: {name}" for name in inputs)]
    figure = Figure(figsize=(4.8 * len(titles), 3.9), layout="constrained")
    axes = figure.subplots(1, len(titles))
    if x.shape[-1] == 1:
        _curves(q, x, axes)
    else:
        _maps(q, x, axes, differenced=n == 1 and q.domain.memory.outputs > 0)
    for each, title in zip(axes, titles, strict=True):
        each.set(title=title, xlabel=q.names[0])
    return figure


@_names_as_text
def plot_trial(trial: Trial, q: QFunction, episodes: int = 8) -> Figure:
    """The first few episodes of each signal against time."""
    rows, signals = trial.rows, q.domain.signals
    states = q.domain.cost.near_goal(rows.states.to(q.domain.low)).cpu()
    columns = [
        *zip(signals.states[:9], states.T, strict=False),
        *zip(signals.inputs[:3], rows.inputs.T, strict=False),
    ]
    across = 1 + (len(columns) > 4) + (len(columns) > 8)
    down = -(-len(columns) // across)
    figure = Figure(figsize=(6.4 + 3 * (across - 1), 1.7 * down + 0.6), layout="constrained")
    episode = rows.starts.cumsum(0)
    for place, (name, values) in enumerate(columns):
        axes = figure.add_subplot(down, across, place + 1, ylabel=name)
        for number in range(1, episodes + 1):
            axes.plot(rows.time[episode == number], values[episode == number], linewidth=1)
        if place >= len(columns) - across:
            axes.set_xlabel("time")
    return figure


@_names_as_text
def plot_steps(steps: list[Step], q: QFunction) -> Figure:
    """A column for each step: the tracked and limited signals, with their set points and limits, above the inputs."""
    signals, problem, steps = q.domain.signals, q.problem, steps[:6]
    watched = [name for name in signals.states if name in problem.track or name in problem.limits]
    names = [*(watched if problem.track else signals.states)[:5], *signals.inputs[:3]]
    figure = Figure(figsize=(4.2 * len(steps), 1.9 * len(names) + 0.6), layout="constrained")
    grid = figure.subplots(len(names), len(steps), sharex=True, squeeze=False)
    for column, step in zip(grid.T, steps, strict=True):
        table = dict(
            zip([*signals.states, *signals.inputs], torch.cat([step.measurements, step.inputs], 1).T, strict=True)
        )
        for axes, name in zip(column, names, strict=True):
            axes.plot(
                step.time, table[name], linewidth=1, drawstyle="steps-post" if name in signals.inputs else "default"
            )
            if name in problem.track:
                axes.plot(step.time, step.setpoints[:, problem.track.index(name)], "k--", linewidth=0.8)
            axes.set(ylabel=name, ylim=axes.get_ylim())
            for limit in filter(math.isfinite, problem.limits.get(name, ())):
                axes.axhline(limit, color="tab:red", linewidth=0.8)
        column[0].set_title(step.title, fontsize="medium")
        column[-1].set_xlabel("time")
    return figure


def _outputs(q: QFunction, x: Tensor) -> np.ndarray:
    """J, then each input, along the first dimension."""
    both = torch.cat([q.value(x)[..., None], q.policy(x)], -1)
    return both.reshape(-1, *both.shape[-2:])[0].T.cpu().numpy()


def _curves(q: QFunction, x: Tensor, axes: list[Axes]) -> None:
    grid = torch.linspace(float(x.min()), float(x.max()), 300).to(x)[:, None]
    for each, values in zip(axes, _outputs(q, grid), strict=False):
        density = each.twinx()
        density.hist(x[:, 0].cpu().numpy(), bins=50, color="0.5", alpha=0.25)
        density.set(yticks=[], ylabel="density of the data")
        each.plot(grid[:, 0].cpu(), values)


def _maps(q: QFunction, x: Tensor, axes: list[Axes], differenced: bool) -> None:
    across, up = x[:, 0].cpu().numpy(), (x[:, 0] - x[:, 1] if differenced else x[:, 1]).cpu().numpy()
    counts, *edges = np.histogram2d(across, up, bins=_GRID)
    mesh = np.meshgrid(*((each[1:] + each[:-1]) / 2 for each in edges), indexing="ij")
    if x.shape[-1] == 2:
        grid = torch.tensor(np.stack([mesh[0], mesh[0] - mesh[1] if differenced else mesh[1]], -1)).to(x).flatten(0, 1)
        maps = _outputs(q, grid).reshape(-1, _GRID, _GRID)
        covered = q.domain.covers(grid).reshape(_GRID, _GRID).cpu().numpy()
    else:
        sums = [np.histogram2d(across, up, bins=edges, weights=each)[0] for each in _outputs(q, x)]
        nearby = gaussian_filter(counts, 1)
        maps, covered = (
            np.stack([gaussian_filter(each, 1) / (nearby + 1e-12) for each in sums]),
            nearby > 0.02,
        )
        maps[:, ~covered] = np.nan
    density = gaussian_filter(counts, 3)
    ordered = np.sort(density.ravel())
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum(), np.array([0.1, 0.5]) * ordered.sum())])
    for number, (each, values) in enumerate(zip(axes, maps, strict=False)):
        low, high = np.nan_to_num(
            [values[covered].min(initial=np.inf), values[covered].max(initial=-np.inf)], posinf=0, neginf=0
        )
        colours = each.pcolormesh(*mesh, values, cmap="coolwarm" if number else "viridis", vmin=low, vmax=high)
        each.pcolormesh(*mesh, np.where(covered, np.nan, 0.0), cmap="Greys", vmin=0, vmax=1, alpha=0.75)
        each.contour(*mesh, density, levels=levels, colors="k" if number else "w", linewidths=0.8)
        each.set_ylabel(f"change of {q.names[0]}" if differenced else q.names[1])
        each.figure.colorbar(colours, ax=each)
    axes[0].figure.supxlabel("Contours hold 50 % and 90 % of the data.", fontsize="small")
