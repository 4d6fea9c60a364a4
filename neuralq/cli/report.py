"""A result, in words for the terminal."""

import textwrap

import numpy as np

from neuralq.pipeline.result import Result
from neuralq.qfunctions.linear import LinearQ

_SOURCES = {
    "log": "from the log alone",
    "surrogate": "on a surrogate of the plant",
    "both": "from the log and a surrogate",
}


def describe(result: Result) -> str:
    lines = [f"Rejected: {reason}" for reason in result.reasons]
    if not result.reasons and result.method:
        method = result.method
        lines.append(
            f"Accepted: {method['kind']} Q-function, {method['loss']} loss, {method['solver']} solver, "
            f"learned {_SOURCES[method['source']]}; {result.samples:,} samples in {result.seconds:.2f} s."
        )
    elif not result.reasons:
        lines.append("Accepted: the controller passes every check on this log.")
    if not result.reasons:
        lines += (f"  {name:<22}{text}" for name, text in _figures(result))
    lines += (f"Note: {note}" for note in result.notes)
    return "\n".join(
        line if line.startswith(" ") else textwrap.fill(line, 100, subsequent_indent="  ") for line in lines
    )


def _figures(result: Result) -> list[tuple[str, str]]:
    q = result.q
    rows: list[tuple[str, str]] = []
    if isinstance(q, LinearQ) and q.theta.numel() <= 60 and not q.domain.agents:
        rows += (("policy", line) for line in q.equation(4).splitlines() if len(line) < 160)
    if result.gain is not None and result.gain.size <= 24:
        margins = 0 * result.gain if result.gain_interval is None else np.diff(result.gain_interval, axis=0)[0] / 2
        for gains, halves in zip(*(each.reshape(-1, len(q.names)) for each in (result.gain, margins)), strict=True):
            entries = (f"{k:.5g}" + (f" ± {half:.1g}" if half else "") for k, half in zip(gains, halves, strict=True))
            rows.append(("gain (95 % interval)" if result.gain_interval is not None else "gain", ", ".join(entries)))
    if q.domain.memory.depth:
        rows.append(("state", ", ".join(q.names if len(q.names) <= 8 else [*q.names[:4], "...", q.names[-1]])))
    if margins := result.margins:
        units = {
            "peak_sensitivity": "peak sensitivity {:.3g}",
            "gain": "gain x{:.3g}",
            "phase": "phase {:.0f} degrees",
            "delay": "delay {:.3g}",
        }
        rows.append(
            ("margins", ", ".join(units[name].format(value) for name, value in margins.items() if value is not None))
        )
    if result.bellman_error is not None:
        rows.append(("Bellman error", f"{result.bellman_error:.2g} of the cost's spread"))
    rows.append(("predicted cost", f"{result.predicted_cost:.4g}, against {result.logged_cost:.4g} as logged"))
    if result.policy_spread is not None:
        rows.append(("policy variation", f"{result.policy_spread:.2g} of the input's spread, over the siblings"))
    region = [f"{name} {low:.4g} to {high:.4g}" for name, (low, high) in result.region.items()]
    return [*rows, ("data cover", ", ".join(region[:6]) + ", ..." * (len(region) > 6))]
