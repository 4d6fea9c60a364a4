"""What fitting to outputs and fitting to states have in common: the surrogate's layout, its tables, and its terms."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuralq.data.motion import change, middle, spread, state_change, steps_to_move
from neuralq.data.recording import Recording
from neuralq.data.regression import centre_and_scale, least_squares, thin, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.surrogates.bank import Bank, Tap, read
from neuralq.surrogates.holding import LAGS, Foresight
from neuralq.surrogates.instruments import PastInstruments
from neuralq.surrogates.probing import Probing, probe, smooth
from neuralq.surrogates.sums import Equations, Sums, add_up, steps_of
from neuralq.surrogates.surrogate import Surrogate, circling
from neuralq.surrogates.term_choice import Regression, choose_terms
from neuralq.surrogates.terms import FACTORS, Terms

_MOST_WAY = 0.6 * math.tau  # round a circle: so much of a sine shows the rest
_STARTS = 2_048
_SAMPLE = 16_384  # rows on which the form is chosen
_SLIGHT = 0.3  # of the variance that the inputs explain; terms must then explain a hundredth of that
_LEAST_EVIDENCE = 100  # independent rows that any log is taken to be worth


@dataclass(frozen=True)
class Tables:
    """The lean model's regression at the rows `steps` of the excerpt.

    Attributes:
        past, earlier: its linear columns: a constant and the measurements'; and those of earlier inputs.
        driven, terms: all its columns that hold an input; and its other nonlinear ones.
        change, errors: how the measurements moved next, and what it left unexplained.
    """

    steps: Tensor
    past: Tensor
    earlier: Tensor
    driven: Tensor
    terms: Tensor
    change: Tensor
    errors: Tensor

    @property
    def evidence(self) -> float:
        return evidence(self.errors, self.steps)

    def is_exact(self, share: float) -> bool:
        """Whether at most this share of the motion is left unexplained."""
        return bool((self.errors.square().mean(0) <= share * self.change.var(0)).all())


@dataclass(frozen=True)
class Identified:
    """A surrogate, with what its fit showed on the excerpt `logged`.

    Attributes:
        rows: the same, smoothed if the surrogate's starts had to be.
        places: the rows of `surrogate.starts`.
        instruments: for measured states with sensor noise.
    """

    surrogate: Surrogate
    probing: Probing
    tables: Tables
    logged: Rows
    rows: Rows
    places: Tensor
    instruments: PastInstruments | None = None


class Fitter:
    """Columns are a constant, the measurements, the bank's taps, the inputs, and the terms.

    To the bank, each term is one more input. With a `span` above 1, every table is smoothed over it.
    """

    def __init__(self, data: Recording, is_angle: Tensor, crossed: Tensor) -> None:
        self.data, self.is_angle, self.span = data, is_angle, 1
        rows = data.excerpt().agent(0)
        self.n, self.m = len(is_angle), rows.inputs.shape[1]
        if len(steps_of(rows)) < 2 * (self.n + self.m) + 10:
            raise InputError(f"The recording has only {len(steps_of(rows))} usable steps. Record a longer one.")
        self.held = Foresight(rows, is_angle, data.signals.hold)
        self.rows = rows = self.held(rows)
        self.model = model = Surrogate(data.signals, data.period, steps_to_move(rows, is_angle), len(data))
        self.middle = middle(rows.states, is_angle)
        self.spread = spread(rows, is_angle)
        turned = rows.states.where(~is_angle, self.middle + state_change(self.middle, rows.states, is_angle))
        model.is_angle, model.low, model.high = is_angle, turned.amin(0), turned.amax(0)
        model.circles = circling(model.low, model.high, is_angle) | (crossed & (model.high - model.low > _MOST_WAY))
        model.sensor, model.misfit = torch.zeros_like(self.middle), self.middle.new_tensor([0, math.pi])
        # A smooth input's mean over a row is right only to second order, which is no nonlinearity.
        self.negligible = 1e-7 if data.signals.hold else 1e-4
        self.variables: list[Tap] = []  # of the terms, after the measurements
        self.lay_out([])
        self.probing = probe(rows, is_angle, model.offsets(rows.states), model.pace, len(data.signals.inputs))

    def lay_out(self, taps: list[Tap]) -> None:
        model, n = self.model, self.n
        self.bank = bank = Bank([*taps, *self.variables], n, self.m + len(model.terms))
        self.linear_taps = [*bank.taps, *bank.inputs[: self.m]]
        model.transition, model.intake = bank.recursion()
        model.surprise = model.intake.clone()
        places = self.sample(0)
        tapped = read(self.linear_taps, self._with_terms(self.rows), places[thin(len(places), 4096)], self.is_angle)
        means, spreads = centre_and_scale(tapped)
        model.centre, model.spread = torch.cat([self.middle, means]), torch.cat([self.spread, spreads])
        places = torch.tensor([*range(n), *(place - 1 for place in map(self._place, self.variables))])
        model.terms.projection = torch.eye(len(model.centre), dtype=means.dtype)[:, places].contiguous()

    def choose_terms(self, steps: Tensor, linear: list[int], variables: list[Tap], modest: bool = False) -> None:
        """Beside the columns `linear`. The last of the `variables` are the inputs. `lay_out` must follow."""
        model, rows, n = self.model, self.rows, self.n
        columns, moved = self.table(rows, steps)
        columns = columns[:, linear] / columns[:, linear].square().mean(0).sqrt().clamp(min=1e-300)
        self.variables, values = variables, self._variables(rows, variables)
        model.terms = terms = Terms.over(values, pad(self.is_angle, (0, len(variables))))
        # Along a smooth path, functions of the outputs can mimic the input. Only a few simple ones are then believed.
        left = unexplained(columns, moved)
        worth, factors = (
            (_LEAST_EVIDENCE / 2, 1) if modest else (evidence(left, steps), 2 if model.partial else FACTORS)
        )
        negligible = self.negligible * moved.var(0)
        if model.partial and not modest:
            # Terms beside many taps leave the steady gain in doubt, which a slight nonlinearity is not worth.
            blind = unexplained(columns[:, self.signals()[linear] < n], moved).var(0)
            negligible = negligible + _SLIGHT * (blind - left.var(0))
        regression = Regression(
            columns, moved, negligible, worth, factors, lambda each: smooth(each, rows, self.span)[steps]
        )
        choose_terms(terms, values, pad(model.circles, (0, len(variables))), regression, left)
        signals = torch.tensor([*range(n), *(tap.signal for tap in variables)])
        # An input's sign is its own, whatever the plant does next.
        terms.moves, terms.carried = (
            signals % n,
            torch.where(signals >= n, 1e30, (torch.arange(len(signals)) < n).double()),
        )

    def add_up(self, equations: Equations, width: int, settling: int, carried: int) -> Sums:
        return add_up(
            self.data, lambda rows, places: equations(self.held(rows), places), width, settling, carried + LAGS
        )

    def sample(self, settling: int) -> Tensor:
        steps = steps_of(self.rows, settling)
        return steps[thin(len(steps), _SAMPLE)]

    def columns_of(self, taps: set[Tap] | list[Tap]) -> list[int]:
        """Those of a linear model with these taps."""
        return [*range(1 + self.n), *sorted(map(self._place, taps))]

    def term_columns(self, taps: list[Tap]) -> list[int]:
        """Those of the terms, and of these taps of them."""
        first = 1 + len(self.model.centre)
        return [*map(self._place, taps), *range(first, first + len(self.model.terms))]

    def signals(self) -> Tensor:
        """For each column, the bank's signal that it holds, or -1."""
        return torch.tensor([-1] * (1 + self.n) + [tap.signal for tap in [*self.bank.taps, *self.bank.inputs]])

    def state(self, rows: Rows, places: Tensor) -> Tensor:
        return torch.cat([rows.states[places], read(self.bank.taps, self._with_terms(rows), places, self.is_angle)], 1)

    def table(self, rows: Rows, places: Tensor) -> tuple[Tensor, Tensor]:
        """The columns at these rows, and the change over a period from each: zero at a trajectory's end."""
        taken = places if self.span == 1 else torch.arange(len(rows))
        onward = (rows.remaining()[taken] > 0).long()
        moved = change(rows, taken, onward, self.is_angle)
        if not self.data.signals.partial:  # on an uneven clock, each step counts with its own length
            moved = moved / ((rows.time[taken + onward] - rows.time[taken]) / self.data.period + 1 - onward)[:, None]
        columns = self.model.columns(self.state(rows, taken), rows.inputs[taken])
        if self.span == 1:
            return columns, moved
        return smooth(columns, rows, self.span)[places], smooth(moved, rows, self.span)[places]

    def tables(self, steps: Tensor, columns: Tensor, moved: Tensor, errors: Tensor) -> Tables:
        signals, n, m, terms = self.signals(), self.n, self.m, self.model.terms
        used, is_term = self.model.lean[0, : len(signals)].any(1), signals >= n + m
        pushes = torch.cat([torch.arange(n + m) >= n, terms.involve(len(terms.scale) - m), torch.tensor([False])])[
            signals
        ]
        earlier = pushes & ~is_term & (torch.arange(len(signals)) <= n + len(self.bank))
        groups = [~pushes & ~is_term, earlier, pushes, is_term & ~pushes]
        past, earlier, driven, others = (columns[:, used & each] for each in groups)
        return Tables(steps, past, earlier, driven, others, moved, errors)

    def conclude(self, tables: Tables, noise: Tensor, started: Rows, settling: int) -> Identified:
        """Give the surrogate its noise, from these errors; and its starts, from these rows."""
        model, n, places = self.model, self.n, steps_of(started, settling)
        places = places[thin(len(places), _STARTS)]
        model.starts = self.state(started, places)
        seen = with_constant(model.offsets(started.states[places]) / model.spread[:n])
        model.feedback = least_squares(seen, started.inputs[places])[1:].T / model.spread[:n]
        if not model.is_linear:  # it errs most at the edges of the data, which is no noise that the goal will see
            usual = 3 * noise.abs().quantile(0.68, 0)
            noise = noise.clamp(-usual, usual)
        values, vectors = torch.linalg.eigh((noise / model.spread[:n]).T.cov().view(n, n))
        model.scatter = (vectors * values.clamp(min=0).sqrt()).T * model.spread[:n]
        return Identified(model, self.probing, tables, self.rows, started, places)

    def _place(self, tap: Tap) -> int:
        return 1 + self.n + self.linear_taps.index(tap)

    def _variables(self, rows: Rows, taps: list[Tap]) -> Tensor:
        return torch.cat([rows.states, read(taps, rows, torch.arange(len(rows)), self.is_angle)], 1)

    def _with_terms(self, rows: Rows) -> Rows:
        if all(tap.signal < self.n + self.m for tap in self.bank.taps):
            return rows
        terms = self.model.terms.of(self._variables(rows, self.variables))
        return replace(rows, inputs=torch.cat([rows.inputs, terms], 1))


def evidence(errors: Tensor, steps: Tensor) -> float:
    """How many independent rows a table is worth. Errors that last for many rows are few pieces of evidence."""
    most = float(lasting(errors, steps).max().clamp(0, 1))
    return max(min(_LEAST_EVIDENCE, len(steps)), len(steps) * (1 - most) / (1 + most))


def lasting(errors: Tensor, steps: Tensor) -> Tensor:
    """For each measurement, the correlation of an error with that in the next row."""
    follows = (steps.diff() == 1).nonzero()[:, 0]
    return ((errors[follows] * errors[follows + 1]).mean(0) / errors.var(0)).nan_to_num(0)
