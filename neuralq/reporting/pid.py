"""The best PID on a surrogate: the least error after a load, within a peak sensitivity."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.optimize
import torch

from neuralq.reporting.laws import LAGS, Recursion
from neuralq.surrogates.robustness import MOST_PEAK, Integrating, Jury

FILTER = 10  # the derivative time over its filter's
_JITTER = 0.2  # the most noise on the input, over its logged spread
_RATIOS = (1e-9, 0.02, 0.06, 0.2, 0.6)  # of the derivative time to the integral time
_CLASSES = 12
_DETUNINGS = (1, 1.3, 1.7, 2.2, 3, 5, 10)
_MOST_LOOPS = 4


@dataclass(frozen=True)
class PID:
    """From an output's error to an input. The derivative is of the measurement. Times are in rows."""

    output: int
    input: int
    gain: float
    integral: float
    derivative: float


def best_pids(juries: list[Jury], outputs: list[int], noise: torch.Tensor, peak: float) -> list[PID]:
    """One for each output, sound at all these operating points. Empty if none was found.

    Several loops are paired by their relative gains, tuned one by one, and detuned together.
    """
    middle = juries[len(juries) // 2]
    (n, m), outputs = middle.response.shape[-2:], outputs[: middle.response.shape[-1]]
    if len(outputs) > _MOST_LOOPS:
        return []
    slow = middle.response[0, len(middle.frequencies) // 8, outputs].numpy()
    pairs = scipy.optimize.linear_sum_assignment((slow * np.linalg.pinv(slow).T).real, maximize=True)[1]
    tuned = [
        _tuned(juries, output, int(pair), float(noise[output]), peak)
        for output, pair in zip(outputs, pairs, strict=True)
    ]
    loops, sound = [each for each in tuned if each], []
    if len(loops) < 2:
        return loops * (len(tuned) == 1)
    for factor in _DETUNINGS:
        gentler = [replace(each, gain=each.gain / factor) for each in loops]
        heard = Integrating(middle, recursion(gentler, n, m).linear())
        if heard.peak <= MOST_PEAK and heard.growth <= heard.growth_allowed:
            if heard.peak <= 1.02 * peak:
                return gentler
            sound.append((heard.peak, gentler))
    return min(sound, key=lambda each: each[0])[1] if sound else []


def recursion(loops: list[PID], n: int, m: int) -> Recursion:
    measured, wanted, own = (torch.zeros(size, dtype=torch.float64) for size in [(1 + LAGS, n, m)] * 2 + [(LAGS, m, m)])
    for loop in loops:
        fade = _fade(loop.derivative)
        on_error = loop.gain * np.convolve([1 + 1 / loop.integral, -1], [1, -fade])
        on_slope = loop.gain * loop.derivative * (1 - fade) * np.array([1, -2, 1])
        wanted[:, loop.output, loop.input] = torch.tensor(on_error)
        measured[:, loop.output, loop.input] = -torch.tensor(on_error + on_slope)
        own[:, loop.input, loop.input] = own.new_tensor([1 + fade, -fade])
    return Recursion(measured, wanted, own)


def _tuned(juries: list[Jury], output: int, pair: int, noise: float, peak: float) -> PID | None:
    """On a coarse grid, and then on finer ones about the best. If no PID has that peak, the most robust one."""
    middle = juries[len(juries) // 2]
    (n, m), difference = middle.response.shape[-2:], (1 - torch.exp(-1j * middle.frequencies)).numpy()[::2]
    plants = np.stack([each.response[0, ::2, output, pair].numpy() for each in juries]).astype(np.complex64)
    loudest, sizes = _JITTER * float(middle.plant.spread[pair - m]) / (noise + 1e-300), np.abs(plants) + 1e-30

    def ranked(gains: np.ndarray, integrals: np.ndarray, ratios: np.ndarray) -> list[PID]:
        """The best of those that wind round -1 alike, for the best few such classes. Only one class is stable."""
        integral, ratio = (each.ravel() for each in np.meshgrid(integrals, ratios))
        derivative = (integral * ratio)[:, None]
        fade = _fade(derivative)
        shapes = (
            1
            + 1 / (integral[:, None] * difference)
            + derivative * (1 - fade) * difference / (1 - fade + fade * difference)
        )
        loops = gains.astype(np.float32)[:, None, None, None] * (shapes[:, None].astype(np.complex64) * plants)
        nearness = np.abs(1 + loops)
        worst = (np.maximum(1, np.abs(loops)) / nearness).max((-1, -2))  # of the sensitivity and its complement
        excess = np.maximum(worst / peak, (np.abs(gains[:, None] * shapes[:, -1]) / loudest) ** 0.25)
        i, j = np.nonzero(worst < MOST_PEAK)
        # The rises and falls of a load step's spectrum add up to about the integral of |error|.
        spectra = sizes / nearness[i, j] / np.abs(difference)
        errors = np.maximum(np.abs(np.diff(spectra)).sum(-1).mean(-1), integral[j] / np.abs(gains[i]))
        order = np.lexsort([errors, np.maximum(excess[i, j], 1)])
        i, j = i[order], j[order]
        returns = 1 + loops[i, j]
        turns = np.angle(returns[..., 1:] * returns[..., :-1].conj()).sum(-1)
        turns += np.angle(returns[..., 0] * (1 + 1j))  # integrators start on an axis, so the cut lies off them
        kinds = np.c_[np.round(turns / math.pi - 0.25), np.sign(gains[i])]
        firsts = np.sort(np.unique(kinds, axis=0, return_index=True)[1])[:_CLASSES]
        return [
            PID(output, pair, float(gains[i[k]]), float(integral[j[k]]), float(derivative[j[k], 0])) for k in firsts
        ]

    def is_stable(loop: PID) -> bool:
        heard = Integrating(middle, recursion([loop], n, m).linear())
        return heard.growth <= heard.growth_allowed

    gains = np.geomspace(0.02 / sizes[:, len(difference) // 6].max(), 2 / np.median(sizes[:, -20:]), 26)
    integrals = np.geomspace(0.5, middle.rows / 3, 14)
    if not (coarse := next(filter(is_stable, ranked(np.r_[gains, -gains], integrals, np.array(_RATIOS))), None)):
        return None
    fine = coarse
    for factors in np.outer([1.5, 1, 0.4, 0.12], np.linspace(-1, 1, 7)):
        fine, *_ = ranked(
            fine.gain * (gains[1] / gains[0]) ** factors,
            fine.integral * (integrals[1] / integrals[0]) ** factors,
            np.r_[_RATIOS[0], np.minimum(max(fine.derivative / fine.integral, _RATIOS[1]) * 3**factors, 2)],
        ) or [fine]
    return fine if is_stable(fine) else coarse


def _fade(derivative: Any) -> Any:
    return derivative / (derivative + FILTER)
