"""The train command."""

import io
import itertools
import os
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import typer
from matplotlib.image import imsave

from neuralq.cli import build, report
from neuralq.cli.config import Config
from neuralq.cli.durability import Checkpoints
from neuralq.cli.evaluate import compare_with_idling, save_figure
from neuralq.cli.folder import RunFolder
from neuralq.control.steps import step_responses
from neuralq.data import ranks
from neuralq.data.recording import Recording
from neuralq.errors import InputError, Rejected
from neuralq.files import write_atomically
from neuralq.memory.history import History
from neuralq.pipeline.campaign import Rounds
from neuralq.pipeline.candidates import MakeQ
from neuralq.pipeline.fit import Entry, fit_each
from neuralq.pipeline.result import Result
from neuralq.pipeline.rounds import fit_in_rounds
from neuralq.plants.builtin import Agents
from neuralq.plants.environments import Simulated
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.reporting.page import write_report
from neuralq.runs.checkpoint import save
from neuralq.runs.figures import plot_steps
from neuralq.runs.monitors import ProgressBar, TensorBoard
from neuralq.solvers.choice import Method
from neuralq.solvers.progress import Callback, State

_RANK_TIMEOUT = timedelta(minutes=10)


def train(config: Config, folder: RunFolder, device_name: str, resume: bool) -> dict[str, Any]:
    """Learn, write the run folder, and return the summary."""
    with ExitStack() as cleanup:
        job = _Job(config, _join_ranks(device_name, config, cleanup))
        checkpoints, writes = Checkpoints(folder.state, job.data), ranks.rank() == 0
        if writes:
            cleanup.enter_context(folder.running(config, resume))
        state = ranks.gather([checkpoints.restore()] if writes else [])[0]
        members = [RunFolder(folder.path / f"{i + 1:0{len(str(job.count))}}") for i in range(job.count)]
        folders = members if config.sweep else [folder]
        callbacks: list[list[Callback]] = [[] for _ in folders]
        with ExitStack() as monitors, checkpoints.catching_interrupts():
            if writes:
                plant, step = None if config.sweep or config.in_rounds else job.plant, state["reported"] if state else 0
                checkpoints.boards = [TensorBoard(each.path, plant=plant, last_step=int(step)) for each in folders]
                callbacks = [[monitors.enter_context(closing(board))] for board in checkpoints.boards]
                callbacks[-1] += [monitors.enter_context(closing(ProgressBar())), checkpoints]
            results = job.learn(callbacks, state)
        summaries = [result.summary() for result in results]
        if writes:
            summaries = [_write(*each, job) for each in zip(results, folders, checkpoints.boards, strict=True)]
        summary = _sweep_summary(summaries, folders) if config.sweep else summaries[0]
        if writes:
            if config.sweep and results[0].surrogate is not None:
                save(results[0].surrogate, folder.surrogate)
            folder.write_summary(summary)
            folder.state.unlink(missing_ok=True)
            typer.echo(
                f"Results, figures and TensorBoard logs are in {folder.path}: tensorboard --logdir {folder.path}"
            )
    return summary


class _Job:
    """A config's objects. All that can be refused is refused here, before a folder is made."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, self.source = config, device, build.environment(config)
        self.problems, self.method = build.problems(config, self.source), build.method(config)
        self.seeds = range(config.train.seed, config.train.seed + (config.sweep.seeds if config.sweep else 1))
        self.count = len(self.problems) * len(self.seeds)
        self.plant = self.source if isinstance(self.source, Plant) and not isinstance(self.source, Agents) else None
        self.data: Recording | None = None
        if config.log:
            self.data = build.log(config)
        elif isinstance(self.source, Plant) and not config.in_rounds:
            self.data = build.recording(config, self.source, self.problems[0], device)
        if self.data and (basis := build.basis(config.q)):  # before a surrogate is fitted in vain
            signals, history = self.data.signals, History(**config.q.history.given() if config.q.history else {})
            basis.require_room(len(history.names(signals.states, signals.inputs)), len(signals.inputs), len(self.data))

    def learn(self, callbacks: list[list[Callback]], state: State | None) -> list[Result]:
        if self.data is None:
            try:
                return [self._in_rounds(callbacks[0], state)]
            except Rejected as rejection:
                return [rejection.result]
        pairs = itertools.product(self.problems, self.seeds)
        entries = [
            Entry(problem, self._maker(seed), seed, each)
            for (problem, seed), each in zip(pairs, callbacks, strict=True)
        ]
        return fit_each(entries, self.data, Method(**self.method), self.device, state)

    def _maker(self, seed: int) -> MakeQ | None:
        return partial(build.q_function, self.config, seed=seed) if self.config.q.given() else None

    def _in_rounds(self, callbacks: list[Callback], state: State | None) -> Result:
        config, section = self.config, self.config.gym or self.config.plant
        assert section is not None and self.source is not None
        environment = (
            self.source if isinstance(self.source, Gym) else Simulated(self.source, getattr(section, "period", None))
        )
        duration = getattr(section, "duration", None)
        amplitude = config.excitation.amplitude if config.excitation else None
        rounds = Rounds(
            samples=section.samples,
            count=section.rounds,
            length=duration and max(1, round(duration / environment.period)),
            amplitude=amplitude or 1.0,
        )
        return fit_in_rounds(
            environment,
            rounds,
            self.problems[0],
            make_q=self._maker(self.seeds[0]),
            device=self.device,
            callbacks=callbacks,
            resume=state,
            **self.method,
        )


def _write(result: Result, folder: RunFolder, board: TensorBoard, job: _Job) -> dict[str, Any]:
    """The summary comes last: its presence marks a finished run."""
    summary, alone = result.summary(), not job.config.sweep
    if not result.reasons:
        save(result.q, folder.q)
    page, *others = write_report(result, folder.report, labels=job.config.labels())
    if not alone:
        folder.write_summary(summary | {"cost": result.q.problem.cost, "R": result.q.problem.R})
        typer.echo(f"{folder.path.name}: {result.verdict}. {' '.join(result.reasons)}")
        return summary
    typer.echo(report.describe(result))
    typer.echo(
        "".join([f"The report is {page}.", *(f" It says how to play {each} into the plant." for each in others)])
    )
    if result.surrogate is not None:
        save(result.surrogate, folder.surrogate)
    if isinstance(result.q.domain, MoveDomain):
        if not result.reasons and result.surrogate is not None:
            steps = step_responses(result.q, job.plant or result.surrogate)
            save_figure(plot_steps(steps, result.q), folder.path / "steps.png")
    elif board.picture is not None and result.bellman_error is not None:
        imsave(image := io.BytesIO(), board.picture, format="png")
        write_atomically(folder.path / "value_and_policy.png", image.getvalue())
    if job.plant and not result.reasons:
        summary |= compare_with_idling(result.q, job.plant, folder.path / "closed_loop.png")
    return summary


def _sweep_summary(summaries: list[dict[str, Any]], folders: list[RunFolder]) -> dict[str, Any]:
    named = {folder.path.name: summary for folder, summary in zip(folders, summaries, strict=True)}
    accepted = [name for name, summary in named.items() if not summary["reasons"]]
    return {
        "verdict": "accepted" if accepted else "rejected",
        "reasons": [] if accepted else summaries[0]["reasons"],
        "samples": summaries[0]["samples"],
        "seconds": max(summary["seconds"] for summary in summaries),
        "accepted": accepted,
    }


def _join_ranks(device_name: str, config: Config, cleanup: ExitStack) -> torch.device:
    """Under torchrun, join the other processes and take this one's own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return build.device(device_name)
    if not config.log:
        raise InputError("Several ranks share out the files of a [log]. Run a [plant] or [gym] in one process.")
    device = build.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device_name == "cuda" else device_name)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_RANK_TIMEOUT
    )
    cleanup.callback(torch.distributed.destroy_process_group)
    return device
