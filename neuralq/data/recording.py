"""A recording: named signals, streamed in chunks so that it need not fit in memory."""

import copy
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch

from neuralq.data import ranks
from neuralq.data.cleaning import Block, clean
from neuralq.data.clock import in_seconds
from neuralq.data.rows import Rows
from neuralq.errors import InputError

CHUNK_ROWS = 65_536
EXCERPT_ROWS = 65_536
_ROWS_IN_MEMORY = 400_000
_EXCERPT_NUMBERS = 600_000
_EXCERPT_RUN = 1_024
_ON_ONE_CLOCK = "Log every signal at the same times, or export them at one interval."
_PARTIAL_RUN = 8_192  # where a memory stands in for the state, it needs longer runs to settle


@dataclass(frozen=True)
class Signals:
    """What a recording's columns mean.

    Attributes:
        states: the names of the measured signals.
        inputs: the names of the inputs.
        hold: each input was held until the next row; otherwise the rows sample a smooth input.
        partial: the measured signals are outputs, not the full state.
        disturbances: signals that drive the plant and are measured, but are not ours to command. In a recording's
            rows they follow the inputs.
        ports: where the plant was a python-control system, its own label for each name.
    """

    states: Sequence[str]
    inputs: Sequence[str]
    hold: bool = True
    partial: bool = False
    disturbances: Sequence[str] = field(default_factory=list)
    ports: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def driving(self) -> list[str]:
        return [*self.inputs, *self.disturbances]

    @property
    def held(self) -> Sequence[str]:
        return self.inputs if self.hold else []

    def __post_init__(self) -> None:
        for key in ("states", "inputs", "disturbances"):  # so that equal names compare equal
            object.__setattr__(self, key, list(getattr(self, key)))
        names = [*self.states, *self.driving]
        if not self.states or not self.inputs:
            raise InputError("A recording needs at least one measured signal and one input. Name them.")
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"The name {name!r} is given to two signals. Give each its own.")


class Recording:
    """Trajectories of a plant. Make one with `nq.read_log`, `nq.simulate` or `Recording.from_arrays`.

    Attributes:
        signals: the names and meaning of the columns.
        period: the typical time between rows.
        low, high: the range of each measured signal.
        agents: the leading dimensions of the states, where many agents learn at once.
        notes: sentences on what was left out while cleaning.
    """

    def __init__(
        self,
        signals: Signals,
        parts: Iterable[Iterable[Rows]],
        *,
        notes: Iterable[str] = (),
        shared: bool = False,
    ) -> None:
        """`parts` are files or arrays. With `shared`, part i of rank r is part r + i·ranks of the whole."""
        self.signals, self.shared = signals, shared and ranks.count() > 1
        self._stored: list[tuple[int, Rows | tuple[int, int]]] = []
        self._spool: IO[bytes] | None = None
        self._held = 0
        self._excerpt: Rows | None = None
        lengths, facts = [], []
        for part, chunks in enumerate(parts):
            lengths.append(0)
            for rows in chunks:
                self._store(part, replace(rows, number=lengths[-1] + torch.arange(len(rows))))
                lengths[-1] += len(rows)
                facts.append(_facts(rows))
        self.notes = self.from_all_ranks(list(notes))
        self._number_parts(lengths)
        self._summarise(self.from_all_ranks(facts))

    @classmethod
    def from_arrays(
        cls,
        x: Any,
        u: Any,
        *,
        time: Any = None,
        period: float | None = None,
        states: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        inputs: Sequence[str] | None = None,
        disturbances: Mapping[str, Any] | Sequence[str] = (),
        hold: bool = True,
        agents: bool = False,
        rewards: Any = None,
        costs: Any = None,
        terminals: Any = None,
    ) -> "Recording":
        """A recording of NumPy arrays or tensors `x[T, n]` and `u[T, m]`, with a `time[T]` or a `period`.

        Several trajectories are lists of such arrays, or arrays `[K, T, ·]`. With `agents`, that first
        dimension counts agents on one clock instead, and each learns its own Q-function.
        Signals are called x1, x2, ... and u1, u2, ... (x or u if single) unless named. `disturbances` is a table
        of name to values `[T]`; or the names of the last columns of `u`.

        `rewards[T]` or `costs[T]` are those of the step from each row, and serve where the problem has no cost.
        `terminals[T]` is true where that step ends the process, so that nothing more is earned or paid.
        """
        period = period and in_seconds(period)
        check_source(time, period, states, outputs)
        check_outcomes(rewards, costs, terminals, hold and not agents)
        several = not agents and (x.ndim == 3 if hasattr(x, "ndim") else np.ndim(x[0]) == 2)
        xs, us = ([_matrix(each) for each in (array if several else [array])] for array in (x, u))
        disturbances = [disturbances] if isinstance(disturbances, str) else disturbances
        if not all(isinstance(name, str) for name in disturbances):
            raise InputError('Give each disturbance a name, as in disturbances={"feed": values}.')
        for name, values in disturbances.items() if isinstance(disturbances, Mapping) else ():
            us = _with_column(us, list(values) if several else [values], name)
        own_clocks = several and time is not None and np.ndim(time[0]) == 1
        times = time if own_clocks else [time] * len(xs)
        if not len(xs) == len(us) == len(times):
            raise InputError(f"There are {len(xs)} trajectories of x, {len(us)} of u and {len(times)} of time.")
        signals = Signals(
            list(states or outputs or numbered("x", xs[0].shape[-1])),
            list(inputs or numbered("u", us[0].shape[-1] - len(disturbances))),
            hold,
            outputs is not None,
            list(disturbances),
        )
        stamps = []
        for each_x, each_u, each_time in zip(xs, us, times, strict=True):
            rows = each_x.shape[:-1]
            stamps.append(
                np.arange(rows[-1]) * float(period or 0) if time is None else _matrix(in_seconds(each_time)).ravel()
            )
            wanted = ((*rows, len(signals.states)), (*rows, len(signals.driving)), rows[-1:])
            if (each_x.shape, each_u.shape, stamps[-1].shape) != wanted or not rows[-1]:
                raise InputError(
                    f"x, u and time have shapes {each_x.shape}, {each_u.shape} and {stamps[-1].shape}, but need "
                    f"{wanted[0]}, {wanted[1]} and {wanted[2]}: a row for each time, a column for each signal."
                )
        labels = np.repeat(np.arange(len(xs)), [len(each) for each in stamps])

        def column(values: Any, name: str, sign: int = 1) -> np.ndarray | None:
            if values is None:
                return None
            parts = [_matrix(each) for each in (values if several else [values])]
            if [each.shape for each in parts] != [(len(each), 1) for each in stamps]:
                raise InputError(f"{name} needs one value for each row of x, that of the step from that row.")
            return sign * np.concatenate(parts)[:, 0]

        outcomes = column(costs, "costs") if rewards is None else column(rewards, "rewards", -1)
        signal_columns = np.concatenate(stamps), np.concatenate(xs, -2), np.concatenate(us, -2)
        block = Block(*signal_columns, labels, outcomes, column(terminals, "terminals"))
        notes: list[str] = []
        return cls(signals, [clean([block], "The arrays", notes, signals.held)], notes=notes)

    def __add__(self, other: "Recording") -> "Recording":
        """The trajectories of both, which must be of the same signals."""
        if not isinstance(other, Recording):
            return NotImplemented
        if (self.signals, self.agents, self.shared) != (other.signals, other.agents, other.shared):
            raise InputError(f"One recording has {self.signals} and the other {other.signals}. Name them alike.")
        if (self.signals.hold or self.signals.partial) and not math.isclose(self.period, other.period, rel_tol=0.01):
            raise InputError(
                f"One recording has a period of {self.period:.4g} and the other {other.period:.4g}. "
                "A controller runs at one period: join those that share it."
            )
        mine, theirs = self.excerpt(), other.excerpt()
        if (mine.costs is None) != (theirs.costs is None):
            raise InputError("One recording has rewards or costs and the other has none. Give them to both or neither.")

        def alike(rows: Rows) -> Rows:
            lacks = rows.terminal is None and not (mine.terminal is None and theirs.terminal is None)
            return replace(rows, terminal=torch.zeros_like(rows.starts)) if lacks else rows

        parts = [map(alike, each.chunks()) for each in (self, other)]
        joined = Recording(self.signals, parts, shared=self.shared)
        joined.notes = self.notes + other.notes
        return joined

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Recording({len(self):,} rows of {self.signals}, period {self.period:.4g})"

    def chunks(self, size: int = CHUNK_ROWS) -> Iterator[Rows]:
        """This process's rows, in order, at most `size` at a time."""
        waiting: list[Rows] = []
        for part, stored in self._stored:
            rows = stored if isinstance(stored, Rows) else self._read_back(*stored)
            rows = replace(rows, number=rows.number + self._first_numbers[part])
            for begin in range(0, len(rows), size):
                piece = rows[begin : begin + size]
                if sum(map(len, waiting)) + len(piece) > size:
                    yield Rows.join(waiting)
                    waiting = []
                waiting.append(piece)
        if waiting:
            yield Rows.join(waiting) if len(waiting) > 1 else waiting[0]

    def excerpt(self, size: int = EXCERPT_ROWS, phase: int = 0) -> Rows:
        """About `size` rows at most, in runs spread evenly over the recording. Phases take turns."""
        usual = (size, phase) == (EXCERPT_ROWS, 0)
        if usual and self._excerpt is not None:
            return self._excerpt
        if usual and not self.signals.partial:  # with many signals, fewer rows give the scales and the form as well
            size = min(size, max(_EXCERPT_NUMBERS // (len(self.low) + len(self.signals.driving)), _PARTIAL_RUN))
        stride, run = math.ceil(len(self) / size), _PARTIAL_RUN if self.signals.partial else _EXCERPT_RUN
        pieces = [rows.select((rows.number // run - phase) % stride == 0) for rows in self.chunks()]
        rows = Rows.join(self.from_all_ranks(pieces))
        rows = rows[rows.number.argsort()] if self.shared else rows
        follows = rows.number.diff(prepend=rows.number[:1]) == 1
        rows = replace(rows, starts=rows.starts | ~follows)
        if usual:
            self._excerpt = rows
        return rows

    def revised(self, change: Callable[[Iterator[Rows]], Iterable[Rows]]) -> "Recording":
        """A copy whose chunks have passed through `change`, which keeps every row and its number."""
        revised = copy.copy(self)
        revised._stored, revised._spool, revised._held, revised._excerpt = [], None, 0, None
        revised._first_numbers, revised.notes, facts = [0], list(self.notes), []
        for rows in change(self.chunks()):
            revised._store(0, rows)
            facts.append(_facts(rows))
        revised._summarise(self.from_all_ranks(facts))
        return revised

    def from_all_ranks(self, share: list[Any]) -> list[Any]:
        return ranks.gather(share) if self.shared else share

    def _store(self, part: int, rows: Rows) -> None:
        self._held += len(rows)
        if self._held <= _ROWS_IN_MEMORY or len(rows) > CHUNK_ROWS:  # a larger piece is in memory already
            self._stored.append((part, rows))
            return
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        place = self._spool.tell()
        self._stored.append((part, (place, self._spool.write(safetensors.torch.save(rows.tensors())))))

    def _read_back(self, place: int, size: int) -> Rows:
        assert self._spool is not None
        self._spool.seek(place)
        return Rows(**safetensors.torch.load(self._spool.read(size)))

    def _number_parts(self, lengths: list[int]) -> None:
        first, stride = (ranks.rank(), ranks.count()) if self.shared else (0, 1)
        ordered = sorted(self.from_all_ranks([(first + i * stride, n) for i, n in enumerate(lengths)]))
        ends = np.cumsum([0] + [length for _, length in ordered]).tolist()
        self._first_numbers, self._length = ends[first::stride], ends[-1]

    def _summarise(self, facts: list[dict[str, Any]]) -> None:
        stepping = sorted((each["period"], each["steps"]) for each in facts if each["steps"])
        if not stepping:
            raise InputError(
                " ".join(["The recording has no two consecutive usable rows.", *self.notes, _ON_ONE_CLOCK])
            )
        counted = np.cumsum([steps for _, steps in stepping])
        shortest, middle, longest = (stepping[np.searchsorted(counted, s * counted[-1])][0] for s in (0.05, 0.5, 0.95))
        if self.signals.hold and longest > 1.5 * shortest:
            raise InputError(
                f"Parts of the recording are sampled every {shortest:.4g} and others every {longest:.4g}. "
                "A controller for held inputs runs at one period: use the parts that share it."
            )
        self.period = float(f"{middle:.10g}")
        self.steps = int(counted[-1])
        self.low = torch.stack([each["low"] for each in facts]).amin(0)
        self.high = torch.stack([each["high"] for each in facts]).amax(0)
        self.agents: tuple[int, ...] = facts[0]["agents"]


def check_source(time: Any, period: float | None, states: Any, outputs: Any) -> None:
    """The choices that arrays and logs have in common."""
    if (time is None) == (period is None):
        raise InputError("Give either time or period, and not both.")
    if period is not None and not (hasattr(period, "__float__") and 0 < period < math.inf):
        raise InputError(f"The period is {period!r}. Give the time between rows, as a positive number.")
    if states is not None and outputs is not None:
        raise InputError("Give either states (the full state) or outputs (a part of it), and not both.")


def check_outcomes(rewards: Any, costs: Any, terminals: Any, in_steps: bool) -> None:
    if rewards is not None and costs is not None:
        raise InputError("Give either rewards or costs, and not both.")
    if not in_steps and any(each is not None for each in (rewards, costs, terminals)):
        raise InputError("Rewards, costs and terminals belong to the steps of one plant, whose input is held.")


def numbered(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{i + 1}" for i in range(count)]


def _facts(rows: Rows) -> dict[str, Any]:
    steps = rows.time.diff()[~rows.starts[1:]]
    flat = rows.states.flatten(0, -2)
    return {
        "period": float(steps.median()),
        "steps": int((~rows.starts).sum()) if len(steps) else 0,
        "low": flat.amin(0),
        "high": flat.amax(0),
        "agents": tuple(rows.states.shape[:-2]),
    }


def _with_column(tables: list[np.ndarray], columns: list[Any], name: str) -> list[np.ndarray]:
    try:
        return [np.concatenate([table, _matrix(each)], -1) for table, each in zip(tables, columns, strict=True)]
    except ValueError:
        raise InputError(f"The disturbance {name} needs one number for each row of u.") from None


def _matrix(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    try:
        array = np.asarray(values).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The arrays must hold numbers, and time may hold date-times: {error}.") from None
    return array[:, None] if array.ndim == 1 else array
