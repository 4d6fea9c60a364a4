"""Keeping a run safe: regular checkpoints, and a clean stop on Ctrl-C."""

import signal
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import torch

from neuralq.data.recording import Recording
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.runs import checkpoint
from neuralq.runs.monitors import TensorBoard
from neuralq.solvers.progress import Progress, State

_CONTENT = "state to resume from"
_SECONDS_BETWEEN_SAVES = 2.0


class Checkpoints:
    """A callback that saves the solver's state. Attach it after the monitors, whose events must not lag behind it."""

    def __init__(self, path: Path, data: Recording | None) -> None:
        self.path, self.fingerprint = path, _fingerprint(data) if data else []
        self.boards: Sequence[TensorBoard] = ()
        self.interrupted, self.due = False, 0.0

    def restore(self) -> State | None:
        if not self.path.exists():
            return None
        try:
            fingerprint, state = checkpoint.read(self.path, _CONTENT)
        except InputError as error:
            raise InputError(f"{error} Or remove it, and resume to start afresh.") from None
        if (fingerprint or []) != self.fingerprint[: len(fingerprint or [0])]:  # format 1 lacks the last entry
            raise InputError(f"The data have changed since {self.path.parent} began. Restore them, or start a new run.")
        return state

    def __call__(self, progress: Progress) -> None:
        began = time.monotonic()
        if progress.state and (self.interrupted or began >= self.due or progress.done == 1):
            for board in self.boards:
                board.flush()
            checkpoint.write(self.path, _CONTENT, self.fingerprint, progress.state())
            # Saving takes at most a twentieth of the time.
            self.due = began + max(_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - began))
        if self.interrupted and not progress.result:
            raise KeyboardInterrupt

    @contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C waits for the next report, and a second does not."""

        def note(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        before = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _fingerprint(data: Recording) -> list[int]:
    rows = data.excerpt()
    excerpt = [zlib.crc32(each.contiguous().numpy().data) for each in (rows.time, rows.states, rows.inputs)]
    return [len(data), *excerpt, sum(data.from_all_ranks(list(map(_checksum, data.chunks())))) % 2**64]


def _checksum(rows: Rows) -> int:
    """A sum over the rows, so that it is the same however they are shared among ranks."""
    columns = [each.double().movedim(-min(2, each.dim()), 0).reshape(len(rows), -1) for each in rows.tensors().values()]
    return int(pd.util.hash_pandas_object(pd.DataFrame(torch.cat(columns, 1).numpy()), index=False).to_numpy().sum())
