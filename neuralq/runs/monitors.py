"""Callbacks that show how learning goes: a progress bar and TensorBoard."""

import itertools
import math
import time
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import rich.progress
from rich.console import Console

from neuralq.checks.figures import held_out_error
from neuralq.control.trials import evaluate
from neuralq.data.recording import Recording
from neuralq.plants.plant import Plant
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ
from neuralq.solvers.progress import Progress

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_MOST_CURVES = 24


class ProgressBar:
    """A bar on standard error, which goes away at the verdict."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self.bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task("", total=1)

    def __call__(self, progress: Progress) -> None:
        self.bar.start()
        self.bar.update(self.task, description=progress.stage, completed=progress.done)
        if progress.result:
            self.close()

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()


class TensorBoard:
    """Writes events under `folder`. With a `plant`, the closed-loop cost is among them.

    A folder that holds events already gets a subfolder for each further fit: fit2, fit3 and so on. To go on with
    the run that is there, give `last_step`. Its events after that step are hidden, so that it shows one curve.
    """

    def __init__(
        self, folder: str | PathLike[str], *, plant: Plant | None = None, last_step: int | None = None
    ) -> None:
        self.folder, self.plant, self.last_step = folder, plant, last_step
        self._writer: SummaryWriter | None = None
        self._last = ("", -1.0)
        self.picture: np.ndarray | None = None  # the last of `value_and_policy`

    @property
    def writer(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None and self.last_step is None:
            self._writer = SummaryWriter(str(_unused(Path(self.folder))), purge_step=1)
        elif self._writer is None:
            # Files are read in the order of their names. Within one second that is not the order of their making.
            if any(Path(self.folder).glob(f"events.out.tfevents.{int(time.time())}.*")):
                time.sleep(1)
            self._writer = SummaryWriter(str(self.folder), purge_step=(self.last_step or 0) + 1)
        return self._writer

    def __call__(self, progress: Progress) -> None:
        scalars = dict(progress.scalars)

        def due(times: int) -> bool:
            return progress.stage != self._last[0] or int(progress.done * times) > int(self._last[1] * times)

        if progress.q.is_finite() and progress.data and due(50 if isinstance(progress.q, LinearQ) else 20):
            q = progress.q
            scalars |= _weights(q) | {"bellman/held_out": held_out_error(q, progress.data)}
            if self.plant and due(5) and (progress.state or progress.result):  # it would outlast a quick solver
                scalars["closed_loop/cost"] = _closed_loop_cost(q, self.plant)
            if progress.result or (due(2) and progress.done >= 0.5 and progress.state):
                self._draw(q, progress.data, progress.step)
        if not progress.result:
            scalars[f"stage/{progress.stage}"] = progress.done
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, progress.step)
        self._last = (progress.stage, progress.done)
        if progress.result:
            self._conclude(progress)
            self.close()
            self.last_step = None

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _draw(self, q: QFunction, data: Recording, step: int) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        from neuralq.runs.figures import plot

        pixels, size = FigureCanvasAgg(plot(q, data)).print_to_buffer()
        self.picture = np.frombuffer(pixels, np.uint8).reshape(size[1], size[0], 4)[..., :3]
        self.writer.add_image("value_and_policy", self.picture, step, dataformats="HWC")

    def _conclude(self, progress: Progress) -> None:
        from torch.utils.tensorboard.summary import hparams

        result = progress.result
        assert result is not None
        self.writer.add_text("verdict", "\n\n".join([result.verdict, *result.reasons, *result.notes]), progress.step)
        names = ["bellman_error", "predicted_cost", "logged_cost", "policy_spread", "seconds"]
        figures = {f"result/{name}": value for name in names if (value := getattr(result, name)) is not None}
        facts = {"discount": result.q.problem.discount, "samples": result.samples, "verdict": result.verdict}
        # `add_hparams` would begin another event file.
        for summary in hparams({**result.method, **result.settings, **facts}, figures):
            self.writer._get_file_writer().add_summary(summary, progress.step)
        for tag, value in figures.items():
            self.writer.add_scalar(tag, value, progress.step)


def _unused(folder: Path) -> Path:
    folders = itertools.chain([folder], (folder / f"fit{number}" for number in itertools.count(2)))
    return next(each for each in folders if not any(each.glob("events.out.tfevents.*")))


def _weights(q: QFunction) -> dict[str, float]:
    norm = {"parameters/norm": math.sqrt(sum(float(each.detach().square().sum()) for each in q.parameters()))}
    if not isinstance(q, LinearQ):
        return norm
    if gain := q.gain():
        K = gain[0].reshape(-1, *gain[0].shape[-2:])
        tags = [
            f"gain/{f'agent{agent + 1}/' if q.domain.agents else ''}{u}/{x}"
            for agent in range(min(len(K), _MOST_CURVES))
            for u in q.domain.signals.inputs
            for x in q.names
        ]
        return norm | dict(zip(tags[:_MOST_CURVES], K.flatten()[:_MOST_CURVES].tolist(), strict=False))
    few = q.theta.numel() <= _MOST_CURVES
    return norm | (
        {f"parameters/theta{i + 1}": each for i, each in enumerate(q.theta.flatten().tolist())} if few else {}
    )


def _closed_loop_cost(q: QFunction, plant: Plant) -> float:
    return float(evaluate(q, plant, episodes=32).costs.mean())
