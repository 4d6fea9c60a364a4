"""The evaluate command."""

import io
import itertools
import json
from pathlib import Path
from typing import Any

import typer
from matplotlib.figure import Figure

from neuralq.cli import build, report
from neuralq.cli.config import Config
from neuralq.cli.folder import RunFolder
from neuralq.control import trials
from neuralq.control.steps import step_responses
from neuralq.errors import InputError
from neuralq.files import write_atomically
from neuralq.pipeline.fit import assess
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.runs.checkpoint import load
from neuralq.runs.figures import plot_steps, plot_trial


def evaluate(
    config: Config, folder: RunFolder, logs: list[str], plant: str | None, episodes: int, seed: int
) -> dict[str, Any]:
    q = load(folder.q)
    names = (folder.path / f"evaluation-{i}.json" for i in itertools.count(1))
    path = next(name for name in names if not name.exists())
    if logs and not config.log:
        raise InputError("--log needs a run that was trained on a [log], whose config names the columns.")
    source = build.plant(plant, {}) if plant else None if logs else build.environment(config)
    stepped = source if isinstance(source, Plant) else None
    if source is not None:
        summary = compare_with_idling(q, source, path.with_suffix(".png"), episodes, seed)
    else:
        if not logs:
            typer.echo("This is the training log, so nothing is held out. Give another with --log FILE.")
        result = assess(q, build.log(config, logs))
        typer.echo(report.describe(result))
        summary, stepped = result.summary(), result.surrogate
    if stepped is not None and isinstance(q.domain, MoveDomain):
        save_figure(plot_steps(step_responses(q, stepped, seed), q), figure := path.with_name(f"{path.stem}-steps.png"))
        typer.echo(f"Steps in the set points and loads, on the {'plant' if source else 'surrogate'}, are in {figure}.")
    write_atomically(path, json.dumps(summary, indent=2).encode())
    typer.echo(f"Written to {path}" + (f", with rollouts in {path.with_suffix('.png')}." if source else "."))
    return summary


def compare_with_idling(
    q: QFunction, source: Plant | Gym, figure: Path, episodes: int = 100, seed: int = 1000
) -> dict[str, Any]:
    trial, idle = (trials.evaluate(q, source, episodes=episodes, seed=seed, idle=each) for each in (False, True))
    save_figure(plot_trial(trial, q), figure)
    if isinstance(source, Gym):
        name, label, mine, other = "mean_return", "mean return", -trial.totals, -idle.totals
    else:
        name, label, mine, other = "closed_loop_cost", "closed-loop cost", trial.costs, idle.costs
    typer.echo(f"  {label:<22}{mine.mean():.4g}, against {other.mean():.4g} for doing nothing ({episodes} episodes)")
    figures = {name: mine.mean(), f"{name}_doing_nothing": other.mean()}
    return {key: float(value) for key, value in figures.items() if value.isfinite()}


def save_figure(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    write_atomically(path, image.getvalue())
