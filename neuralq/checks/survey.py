"""What a recording shows before any learning: linearity, noise, excitation, and a missing state."""

import math
from functools import cached_property

import scipy.special
import torch
from torch import Tensor

from neuralq.checks.predictor import PastInstruments, Predictor, Regressors, state_change
from neuralq.data.motion import change, spread
from neuralq.data.recording import Recording
from neuralq.data.regression import HeldOut, least_squares, ridge_solve, thin
from neuralq.errors import InputError
from neuralq.losses.filter import ResolventFilter
from neuralq.memory.history_choice import coming_inputs
from neuralq.qfunctions.domain import Domain

_ROWS = 16_384
_BLOCKS = 20  # runs of rows that count as independent in a test of significance
_EXACT = 1e-20


class Survey:
    """Regressions of each step of the measured signals, in units of their spread. Each is run when asked for."""

    def __init__(self, domain: Domain, data: Recording) -> None:
        steps = domain.excerpt(data)
        self.domain, self.rows = domain, steps.rows.agent(0)
        self.depth = PastInstruments.depth_for(domain, self.rows)
        ready = steps.firsts[self.rows.ages()[steps.firsts] >= self.depth]
        self.has_past = len(ready) > len(steps.firsts) / 3
        firsts = ready if self.has_past else steps.firsts
        self.firsts = firsts = firsts[thin(len(firsts), _ROWS)]
        if len(firsts) < 10:
            raise InputError(f"The recording has only {len(steps.firsts)} usable steps. Record a longer one.")
        self.x, self.u, self.next_u = (
            self.rows.states[firsts],
            self.rows.inputs[firsts],
            self.rows.inputs[firsts + 1],
        )
        periods = self.rows.time.diff()[firsts, None] / domain.period
        self.moved = state_change(domain, self.x, self.rows.states[firsts + 1]) / periods
        self.spread = spread(self.rows, domain.cost.is_angle)
        self.target = self.moved[:, : len(self.spread)] / self.spread
        self.flexible = Regressors(domain, max(4, min(96, len(firsts) // 30)))

    @cached_property
    def is_linear(self) -> bool:
        """Whether nothing nonlinear predicts notably better, one step ahead or several."""
        linear = Regressors(self.domain)(self.x, self.u, self.next_u)
        if self._residual(linear, linear).square().mean() < _EXACT:
            return True
        columns = torch.cat([linear, self._flexible_columns], 1)
        if _flexibility_helps(
            columns[thin(len(columns), 4096)], self.target[thin(len(columns), 4096)], linear.shape[1]
        ):
            return False
        horizon = max(2, round(2 * self.domain.pace))
        far = (self.rows.remaining()[self.firsts] > horizon).nonzero()[:, 0]
        if len(far) < len(self.firsts) / 4 + 10:
            return True
        far = far[thin(len(far), 4096)]
        coming = coming_inputs(self.rows, self.firsts[far], horizon)
        target = change(self.rows, self.firsts[far], horizon, self.domain.cost.is_angle) / self.spread
        return not _flexibility_helps(torch.cat([coming, columns[far]], 1), target, coming.shape[1] + linear.shape[1])

    @cached_property
    def instruments(self) -> PastInstruments | None:
        """Present where sensor noise shows: an error in one step is undone in the next."""
        if not self.has_past or self.domain.signals.partial or self.domain.agents or self.domain.inputs.indicators:
            return None
        follows = (self.firsts.diff() == 1).nonzero()[:, 0]
        residual = self._residual(self._columns, self._columns)
        variance = residual.square().mean(0)
        correlation = (residual[follows] * residual[follows + 1]).mean(0) / variance
        noisy = (variance > _EXACT) & (correlation < -max(0.05, 3 / math.sqrt(len(follows) + 1)))
        # A smooth fit leaves some error, and only noise that is large beside the motion biases it.
        if not self.is_linear:
            noisy &= -correlation * variance * self.domain.pace > 0.002
        return PastInstruments(self.domain, self.rows, self.firsts, self.depth) if noisy.any() else None

    @cached_property
    def predictor(self) -> Predictor:
        tests = self._tests
        return Predictor(self._regressors, ridge_solve(tests.T @ self._columns, tests.T @ self.moved, self._ridge))

    def left_out_weights(self, folds: int) -> list[Tensor]:
        """The predictor's weights with each run of rows left out in turn."""
        parts = list(zip(*(each.tensor_split(folds) for each in (self._tests, self._columns, self.moved)), strict=True))
        gram, cross = self._tests.T @ self._columns, self._tests.T @ self.moved
        return [ridge_solve(gram - a.T @ b, cross - a.T @ moved, self._ridge) for a, b, moved in parts]

    @cached_property
    def step_error(self) -> float:
        """The predictor's mean squared error."""
        return float(self._residual(self._columns, self._tests).square().mean())

    def inputs_tied_to_state(self) -> list[str]:
        """The inputs that are a function of the state and the other inputs, or that never vary."""
        v = (self.u - self.u.mean(0)) / self.domain.inputs.scale
        state, tied = Regressors(self.domain).of_state(self.x), []
        columns = torch.cat([state, v], 1)
        gram = columns.T @ columns
        for i, name in enumerate(self.domain.signals.inputs):
            others = torch.arange(len(gram), device=gram.device) != state.shape[1] + i
            weights = ridge_solve(gram[others][:, others], gram[others][:, state.shape[1] + i], 1e-14)
            free = v[:, i] - columns[:, others] @ weights
            size = float(v[:, i].square().mean())
            if size < _EXACT or free.square().mean() < 1e-9 * size or self._follows_neighbours(free):
                tied.append(name)
        return tied

    def shows_effect(self) -> bool:
        """Whether any input, present or past, explains more of the motion than chance would."""
        # A history holds earlier inputs, which must not explain the motion in their own place.
        outputs = len(self.spread) * (1 + self.domain.history.outputs)
        blind = torch.cat([self.x[:, :outputs], self.domain.scaling.centre[outputs:].expand(len(self.x), -1)], 1)
        state = self._regressors.of_state(blind)
        tests = state if self.instruments is None else self._tests[:, : state.shape[1]]
        drives = torch.cat([self._tests[:, state.shape[1] :], self._past_inputs], 1)
        drives = drives - state @ ridge_solve(tests.T @ state, tests.T @ drives, self._ridge)
        residual = self._residual(state, tests)
        # A short log has too few independent parts for a test, but an almost perfect fit needs none.
        left, size = self._residual(self._columns, self._tests).square().mean(0), residual.square().mean(0)
        if self.is_linear and ((left < 1e-4 * size) & (size > 1e-10 * self.target.square().mean(0) + _EXACT)).any():
            return True
        explained = (drives.T @ residual).square() / (drives.square().sum(0)[:, None] + _EXACT) / len(drives)
        return bool(
            (_is_significant(drives, residual) & (explained > 1e-10 * self.target.square().mean(0) + _EXACT)).any()
        )

    def unmeasured_share(self) -> float:
        """The effect of earlier inputs that bypasses the measured state, beside that of the present input.

        Noise and outside disturbances do not depend on earlier inputs, so they do not count.
        """
        if not self.has_past or self.step_error < _EXACT:
            return 0.0
        columns, tests = self._columns, self._tests
        past = self._past_inputs - tests @ least_squares(tests, self._past_inputs, self._ridge)
        residual = self._residual(columns, tests)
        # An input that the state gives away leaves only rounding errors here.
        past = past * (past.square().mean(0) > 1e-8)
        hidden = residual.square().mean(0) - HeldOut(past, residual).errors(ridge=1e-6).mean(0)
        hidden = hidden.clamp(min=0) * _is_significant(past, residual).any(0)
        width = self._regressors.of_state(self.x[:1]).shape[1]
        weights = ridge_solve(tests.T @ columns, tests.T @ self.target, self._ridge)
        direct = tests[:, width:] @ weights[width:]
        direct = direct - tests[:, :width] @ least_squares(tests[:, :width], direct, self._ridge)
        # A small effect that persists moves the state as far as a large one that averages out.
        span = min(math.ceil(self.domain.pace), len(direct) // 10)
        hidden = (hidden * _persistence(past @ least_squares(past, residual, 1e-6), span)).sum()
        return float(hidden / (hidden + (direct.square().mean(0) * _persistence(direct, span)).sum() + _EXACT))

    @cached_property
    def _regressors(self) -> Regressors:
        return Regressors(self.domain) if self.is_linear else self.flexible

    @property
    def _ridge(self) -> float:
        return 1e-13 if self.is_linear else 1e-7

    @cached_property
    def _flexible_columns(self) -> Tensor:
        return self.flexible(self.x, self.u, self.next_u)

    @cached_property
    def _columns(self) -> Tensor:
        return self._regressors(self.x, self.u, self.next_u) if self.is_linear else self._flexible_columns

    @cached_property
    def _tests(self) -> Tensor:
        """The columns, or their instruments where there is sensor noise."""
        if self.instruments is None:
            return self._columns
        x, u = self.instruments(self.rows)
        return self._regressors(x[self.firsts], u[self.firsts], u[self.firsts + 1])

    @cached_property
    def _past_inputs(self) -> Tensor:
        """Strictly earlier inputs, averaged over a row and over times short and long beside the motion."""
        domain, rows = self.domain, self.rows
        v = domain.inputs.encode(rows.inputs)
        rates = [1 / (span * domain.period) for span in (0.2, 1 + domain.pace / 2, 1 + 3 * domain.pace)]
        means = [rate * ResolventFilter(rate, hold=True)(v, rows.time, starts=rows.starts) for rate in rates]
        return torch.cat(means, 1)[self.firsts]

    def _residual(self, columns: Tensor, tests: Tensor) -> Tensor:
        ridge = self._ridge if "is_linear" in vars(self) else 1e-14
        return self.target - columns @ ridge_solve(tests.T @ columns, tests.T @ self.target, ridge)

    def _follows_neighbours(self, free: Tensor) -> bool:
        """Nonlinear feedback: at nearly the same state, but another time, the input is nearly the same."""
        if self.is_linear and self.step_error < 1e-12:  # then its nonlinearity is excitation enough
            return False
        picks = thin(len(free), 128)
        z = self.domain.scaling(self.x).float()
        apart = (self.firsts[picks, None] - self.firsts).abs() > 4 * self.domain.pace
        nearest = torch.cdist(z[picks], z).masked_fill(~apart, math.inf).argmin(1)
        return bool((free[picks] - free[nearest]).square().mean() / 2 < 0.03 * free.square().mean())


def _flexibility_helps(columns: Tensor, target: Tensor, linear: int) -> bool:
    regression = HeldOut(columns, target)
    plain, flexible = regression.errors(slice(linear)), regression.errors(ridge=1e-5)
    plain, flexible = plain.median(0).values, flexible.median(0).values
    return bool(((flexible < 0.8 * plain) & (plain - flexible > 5e-4 * target.var(0))).any())


def _is_significant(columns: Tensor, residual: Tensor) -> Tensor:
    """For each pair: a correlation that holds up across runs of rows, at 1 in 1,000 for all pairs together."""
    runs = zip(columns.tensor_split(_BLOCKS), residual.tensor_split(_BLOCKS), strict=True)
    scores = torch.stack([a.T @ b for a, b in runs])
    threshold = -scipy.special.stdtrit(_BLOCKS - 1, 0.0005 / scores[0].numel())
    return scores.mean(0).abs() > threshold * scores.std(0) / math.sqrt(_BLOCKS)


def _persistence(signals: Tensor, span: int) -> Tensor:
    """The share of each signal's power that survives averaging over `span` rows."""
    return signals.unfold(0, span, span).mean(-1).square().mean(0) / (signals.square().mean(0) + _EXACT)
