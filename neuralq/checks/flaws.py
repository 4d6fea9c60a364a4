"""Flaws in how a log was written. A surrogate would take each for the plant's dynamics, so they are sought first."""

import math

import torch
from torch import Tensor

from neuralq.checks.check import Check
from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.screening import Screen, misfit

_TELLING = 2.0  # an input that was held leaves no such factor between the errors of its rows


def check_flaws(data: Recording, is_angle: Tensor) -> list[Check]:
    rows, signals = data.excerpt(), data.signals
    screen = Screen.over(rows, is_angle, signals.partial)
    places = screen.places(rows)
    columns, moved = screen.table(rows, places)
    if len(places) < 5 * columns.shape[1]:
        return []
    checks = [_radians(data, rows, i, is_angle) for i in is_angle.nonzero()[:, 0].tolist()]
    if signals.hold:
        checks += [_fresh(rows, places, columns, moved, i, name) for i, name in enumerate(signals.inputs)]
    if signals.hold and not any(check.failed for check in checks):  # an input that is filled forward is late too
        reach = max(tap.lag for tap in screen.taps if tap.signal >= len(is_angle))
        checks.append(_on_time(rows, places, columns, moved, reach, len(signals.inputs)))
    return checks


def _beyond_chance(rows: int) -> float:
    """The factor by which a column must cut the unexplained variance to matter."""
    return 1.02 + 50 / rows


def _radians(data: Recording, rows: Rows, i: int, is_angle: Tensor) -> Check:
    """What a plant does repeats after each turn of an angle."""
    name, angle = data.signals.states[i], rows.states[:, i]
    gain = 1.0
    if angle.max() - angle.min() > 1.05 * math.tau:
        screen = Screen.over(rows, is_angle & (torch.arange(len(is_angle)) != i), data.signals.partial)
        places = screen.places(rows)
        columns, moved = screen.table(rows, places)
        others = columns[:, torch.arange(columns.shape[1]) != 1 + i]
        calm = moved[:, i].abs() * screen.scale[i] < 180

        def error(unit: float) -> float:
            turned = unit * angle[places, None]
            return misfit(torch.cat([others, turned.sin(), turned.cos()], 1)[calm], moved[calm])

        gain = math.exp((error(1.0) - error(math.pi / 180)) * len(is_angle))
    return Check.at_most(
        "angles in radians",
        gain,
        _beyond_chance(len(rows)),
        f"{name} is listed in angles, but the plant does not repeat itself every 2π of it, so it seems to be in "
        "degrees. Convert it to radians; or, if a turn does change the plant, take it out of angles.",
    )


def _on_time(rows: Rows, places: Tensor, columns: Tensor, moved: Tensor, reach: int, commanded: int) -> Check:
    """Whether the input in the next row explains a step. Feedback makes it seem to, but with the opposite sign."""
    m, spread = rows.inputs.shape[1], rows.inputs.std(0)[:, None]
    ahead = (rows.inputs[places + 1] - rows.inputs.mean(0))[:, :commanded]
    both, surprise = torch.cat([columns, ahead], 1), unexplained(columns, ahead).var(0)
    errors, floor = unexplained(columns, moved).var(0), 1e-12 * moved.var(0) + 1e-300
    taps = (
        least_squares(columns, moved)[-m * (1 + reach) :].view(-1, m, moved.shape[1]) * spread / (errors + floor).sqrt()
    )[:, :commanded]
    weights = least_squares(both, moved)[-m - commanded :] / (errors + floor).sqrt()
    now, later = weights[:commanded] * spread[:commanded], weights[m:] * spread[:commanded]
    if reach:
        # An input's effect on outputs builds up. If it first goes the wrong way, feedback looks like a late input.
        alike = all((later * effect.sum(0)).sum() > 0 for effect in (taps[-4:], taps))
        # A smooth input is no evidence, nor one that is only a copy of the next measurement.
        own = unexplained(torch.cat([columns, moved], 1), ahead).var(0)
        leads = bool(
            alike
            and later.norm() > now.norm() / 4
            and (surprise > 1e-3 * ahead.var(0)).all()
            and (own > 1e-3 * surprise).all()
        )
    else:
        alike = bool((later * taps[0]).sum() > 0 or taps.norm() < 0.2 * later.norm())
        own = unexplained(columns[:, :-m], columns[:, -m:][:, :commanded]).var(0)
        leads = bool(alike and later.norm() > 3 * now.norm() and own.min() > 0.1 * surprise.min())
    return Check.at_most(
        "input on time",
        float((errors / (unexplained(both, moved).var(0) + floor)).max()) if leads else 1.0,
        _beyond_chance(len(places)),
        "The input column is a row late: each step of the plant answers to the input in the row after it. A row must "
        "hold the input applied from that moment on, so shift the input column up by one row.",
    )


def _fresh(rows: Rows, places: Tensor, columns: Tensor, moved: Tensor, i: int, name: str) -> Check:
    """An input that changes only every few rows may have been held, or may have moved unseen in between."""
    changed = (rows.inputs[:, i].diff(prepend=rows.inputs[:1, i]) != 0) | rows.starts
    gaps, gain = changed.nonzero()[:, 0].diff(), 1.0
    every = int(gaps.median()) if len(gaps) > 2 * columns.shape[1] else 1
    if every > 1 and (gaps % every == 0).double().mean() > 0.8:
        index = torch.arange(len(rows))
        last, fresh = torch.where(changed, index, 0).cummax(0).values[places], changed[places]
        if min(fresh.sum(), (~fresh).sum()) > 2 * columns.shape[1]:
            # Unseen, it either leaves the rows between unexplained, or follows the measurements since it was logged.
            since = rows.states[places] - rows.states[last]
            recent = with_constant(
                columns, *(rows.states[(places - k).clamp(min=0)] - rows.states[places] for k in (1, 2))
            )
            n = moved.shape[1]
            noisier = misfit(columns[~fresh], moved[~fresh]) - misfit(columns[fresh], moved[fresh])
            follows = misfit(recent, moved) - misfit(torch.cat([recent, since], 1), moved)
            gain = math.exp(max(noisier, follows * n))
    return Check.at_most(
        "input in every row",
        gain,
        _TELLING,
        f"The input {name} changes only every {every} rows, but the plant moves as if it had changed in between: it "
        "seems to have been logged more slowly than it was applied, and filled forward. Log it in every row.",
    )
