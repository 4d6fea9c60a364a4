"""A surrogate from measured states.

The user's word that the state is whole is what pins a plant down under a poor input, so the model keeps to it. Only
the witness may see a short delay, and only if the input can show one.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from neuralq.data.regression import centre_and_scale, least_squares, standardise, unexplained
from neuralq.data.rows import Rows
from neuralq.surrogates.bank import Tap
from neuralq.surrogates.fitting import Fitter, Identified
from neuralq.surrogates.impacts import Impacts
from neuralq.surrogates.instruments import PastInstruments
from neuralq.surrogates.polish import ErrorMemory, Likelihood
from neuralq.surrogates.remainder import fit_remainder
from neuralq.surrogates.sums import steps_of, typical_length
from neuralq.surrogates.surrogate import Surrogate

_POLISHED_WEIGHTS = 400  # beyond this, instruments take the place of maximum likelihood
_POLISH_NUMBERS = 3_000_000  # derivatives in each of its iterations
_EXCERPT_BIAS = 0.01  # in the log likelihood of a row
_NEGLIGIBLE = 2e-3  # of the motion: an error that is not worth a remainder
_EVEN = 0.6  # the least ratio of the errors in quiet rows to those in lively ones, for noise
_FORGOTTEN = 4_096  # rows in which a predictor forgets its start, at the edge of a chunk


def from_states(fitter: Fitter) -> Identified:
    model, rows, n, m = fitter.model, fitter.rows, fitter.n, fitter.m
    inputs = [Tap(n + i, 0) for i in range(m)]
    lags = [
        Tap(n + i, lag) for i in range(m) for lag in (1, 2) if fitter.probing.surprises[i] and typical_length(rows) > 12
    ]
    fitter.lay_out(lags)
    settling, linear = 2 * bool(lags), fitter.columns_of(inputs)
    steps = fitter.sample(settling)
    impacts = _choose_terms(fitter, steps, inputs, lags)
    lean = torch.tensor([*linear, *fitter.term_columns([])])
    columns, moved = fitter.table(rows, torch.arange(len(rows)))
    ordinary = impacts.spare(columns[:, lean], moved) if impacts else torch.ones_like(rows.starts)
    steps = steps[ordinary[steps]]
    errors = (moved - columns @ least_squares(columns[steps], moved[steps])) * ordinary[:, None]
    errors = errors * (errors[steps].square().mean(0) > fitter.negligible * moved[steps].var(0))
    noisy = _is_undone(errors, rows, settling) and (model.is_linear or _is_even(errors[steps], moved[steps]))
    instruments = PastInstruments(rows, fitter.is_angle) if noisy and typical_length(rows) > 4 else None

    def equations(rows: Rows, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        columns, moved = fitter.table(rows, places)
        tests = columns
        if instruments is not None:
            y, u = (each[places] for each in instruments(rows))
            tests = model.columns(torch.cat([y, fitter.state(rows, places)[:, n:]], 1), u)
        return tests * impacts.spare(columns[:, lean], moved)[:, None] if impacts else tests, columns, moved

    depth = max(settling, instruments.depth if instruments else 0)
    sums = fitter.add_up(equations, 2 * columns.shape[1], depth, depth)
    model.plain, model.lean, model.witness = sums.solve(torch.tensor(linear))[:1], sums.solve(lean), sums.solve()
    model.sensed, memory = torch.full_like(model.sensor, noisy), None
    if n * (columns.shape[1] + 2 * n) <= _POLISHED_WEIGHTS and (noisy or _drifts(fitter, errors, rows, settling)):
        settling = max(settling, min(round(8 * model.pace), typical_length(rows) // 4))
        memory, steps = _polish(fitter, lean, settling), fitter.sample(settling)
        w, errors = memory.errors(model.lean[0], columns, moved, rows.starts)
        model.sensed = (-model.lean[0, columns.shape[1] :][:n].diagonal()).clamp(0, 1)
    else:
        errors = moved - columns @ model.lean[0]
    columns, moved, errors, remainder = columns[steps], moved[steps], errors[steps], None
    if not model.is_linear:
        # Least squares on the columns would bring back the bias of sensor noise.
        left = unexplained(columns[:, lean], errors) if noisy else errors
        variables = model.smooth_variables(rows.states[steps], rows.inputs[steps])
        remainder = fit_remainder(variables, columns[:, lean], left, _NEGLIGIBLE * moved.std(0))
    if remainder:
        shrunk, errors = (
            (remainder.errors.std(0) / (left.std(0) + 1e-300)).clamp(max=1),
            errors - left + remainder.errors,
        )
        for weights in (model.lean, model.witness):
            weights[1:] = weights[0] + shrunk * (weights[1:] - weights[0])
            weights[:, lean] += remainder.change
    found = fitter.conclude(fitter.tables(steps, columns, moved, errors), errors, rows, 0)
    if memory is not None:
        _remember_errors(model, memory, w[found.places])
    if remainder:
        model.waves, model.plain = remainder.waves, torch.cat([model.plain, 0 * remainder.weights[:1]], 1)
        model.lean, model.witness = (torch.cat([each, remainder.weights], 1) for each in (model.lean, model.witness))
    return replace(found, instruments=instruments)


def _choose_terms(fitter: Fitter, steps: Tensor, inputs: list[Tap], lags: list[Tap]) -> Impacts | None:
    """Rows that a linear model takes for impacts are left out at first, and come back if the terms explain them."""
    linear, (columns, moved) = fitter.columns_of(inputs), fitter.table(fitter.rows, steps)
    impacts = Impacts.among(columns[:, linear], moved)
    fitter.choose_terms(steps[impacts.spare(columns[:, linear], moved)] if impacts else steps, linear, inputs)
    fitter.lay_out(lags)
    if fitter.model.is_linear:
        return impacts
    return Impacts.among(fitter.table(fitter.rows, steps)[0][:, [*linear, *fitter.term_columns([])]], moved)


def _polish(fitter: Fitter, lean: Tensor, settling: int) -> ErrorMemory:
    """Maximum likelihood: iterated on an excerpt, and then one Newton step on every row, for the witness too."""
    model, n, size = fitter.model, fitter.n, fitter.model.lean.shape[1]
    count = min(max(_POLISH_NUMBERS // (n * n * (size + n)), 4096), 32_768)
    rows = fitter.held(fitter.data.excerpt(count))
    (columns, moved), places = fitter.table(rows, torch.arange(len(rows))), steps_of(rows, settling)
    likelihood = Likelihood(columns[:, lean], moved, rows.starts, places, 1e-6 * centre_and_scale(moved[places])[1])
    memory, start = ErrorMemory.over([1.0], n), least_squares(columns[places][:, lean], moved[places])
    best = likelihood.maximise(memory, start)
    if _drifts(fitter, memory.errors(best, columns[:, lean], moved, rows.starts)[1], rows, settling):
        memory = ErrorMemory.over([1.0, max(100.0, 20 * model.pace)], n)
        best = likelihood.maximise(memory, best)
    own = torch.cat([lean, size + torch.arange(len(memory))])
    weights, white = (
        best.new_zeros(size + len(memory), n).index_copy(0, own, best),
        likelihood.assess(memory, best).white,
    )

    def equations(rows: Rows, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        columns, moved = fitter.table(rows, torch.arange(len(rows)))
        w, errors = memory.errors(weights, columns, moved, rows.starts)
        slopes = white.T @ memory.slopes(weights, torch.cat([columns, w], 1), rows.starts)[places]
        return slopes, slopes, (errors[places] @ white)[..., None]

    sums = fitter.add_up(equations, weights.numel() * len(memory), settling, _FORGOTTEN)
    kept = (n * own[:, None] + torch.arange(n)).flatten()
    model.lean, model.witness = (
        sums.solve(each, centre=weights.view(-1, 1)).view(-1, *weights.shape) for each in (kept, None)
    )
    # The best predictor of an integrator lies on the edge of stability, where a Newton step is no guide.
    # The excerpt's short pieces favour a predictor that forgets sooner, so they have less say in a longer log.
    slack = best.numel() + _EXCERPT_BIAS * len(places) * (1 - len(rows) / len(fitter.data))
    if likelihood.assess(memory, model.lean[0, own]).cost > likelihood.assess(memory, best).cost + slack:
        model.lean, model.witness = (each + weights - model.lean[0] for each in (model.lean, model.witness))
    model.plain = model.lean[:1] if model.is_linear else torch.cat([model.plain, 0 * model.lean[:1, size:]], 1)
    return memory


def _remember_errors(model: Surrogate, memory: ErrorMemory, starts: Tensor) -> None:
    """Make the errors' memory a part of the surrogate's state, between its taps and the input."""
    size, extra, zeros = model.starts.shape[1], len(memory), memory.transition.new_zeros

    def inserted(whole: Tensor, part: Tensor, place: int, dim: int = 0) -> Tensor:
        before, after = whole.tensor_split([place], dim)
        return torch.cat([before, part, after], dim)

    for name in ("lean", "witness", "plain"):
        own, remembered = getattr(model, name).tensor_split([-extra], 1)
        setattr(model, name, inserted(own, remembered, 1 + size, 1))
    wide, taps = torch.nn.functional.pad(model.transition, (0, extra)), size - model.n
    model.transition = inserted(wide, torch.cat([zeros(extra, taps), memory.transition], 1), taps)
    model.intake = torch.cat([model.intake, zeros(model.n, extra)], 1)
    model.surprise = torch.cat([model.surprise, memory.intake], 1)
    model.centre = inserted(model.centre, zeros(extra), size)
    model.spread = inserted(model.spread, centre_and_scale(starts)[1], size)
    model.terms.projection = inserted(model.terms.projection, zeros(extra, len(model.terms.scale)), size)
    model.starts = torch.cat([model.starts, starts], 1)


def _is_undone(errors: Tensor, rows: Rows, settling: int) -> bool:
    """Whether an error tends to be undone in the next step, as sensor noise is."""
    steps = steps_of(rows, settling)
    follows = steps[rows.remaining()[steps] > 1]
    bound = max(0.05, 3 / math.sqrt(len(follows) + 1))
    return bool(((errors[follows] * errors[follows + 1]).mean(0) < -bound * errors[steps].square().mean(0)).any())


def _is_even(errors: Tensor, moved: Tensor) -> bool:
    """Whether errors are nearly as large where the plant moves little. Those of a wrong model are not."""
    order = standardise(moved - errors).norm(dim=1).argsort()
    quiet, lively = (errors[each].abs().mean(0) for each in order.tensor_split(2))
    return bool((quiet > _EVEN * lively).any())


def _drifts(fitter: Fitter, errors: Tensor, rows: Rows, settling: int) -> bool:
    """Whether errors that are summed over a while go on as they were. Under a smooth input, any misfit does that."""
    steps, lag = steps_of(rows, settling), max(8, round(4 * fitter.model.pace))
    far, sums = steps[rows.remaining()[steps] > 2 * lag], errors.cumsum(0)
    if len(far) < len(steps) / 2 or not fitter.probing.surprises.all():
        return False
    first, second = sums[far + lag] - sums[far], sums[far + 2 * lag] - sums[far + lag]
    bound = max(0.2, 3 * math.sqrt(lag / len(far)))
    return bool(((first * second).mean(0) > bound * first.square().mean(0)).any())
