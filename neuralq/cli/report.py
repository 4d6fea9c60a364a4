"""A result, in words for the terminal."""

import textwrap

import numpy as np

from neuralq.pipeline.result import Result
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.move_domain import MoveDomain

_SOURCES = {
    "log": "from the log alone",
    "surrogate": "on a surrogate of the plant",
    "both": "from the log and a surrogate",
}
_MARGINS = {
    "peak_sensitivity": "peak sensitivity {:.3g}",
    "gain": "gain x{:.3g}",
    "phase": "phase {:.0f} degrees",
    "delay": "delay {:.3g}",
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
    if (
        isinstance(q, LinearQ)
        and q.theta.numel() <= 60
        and not q.domain.agents
        and not isinstance(q.domain, MoveDomain)
    ):
        lines = q.equation(4).splitlines()
        rows += [("policy", line) for line in lines] * (len(lines) <= 8 and max(map(len, lines)) < 160)
    if result.gain is not None and result.gain.size <= 24:
        margins = 0 * result.gain if result.gain_interval is None else np.diff(result.gain_interval, axis=0)[0] / 2
        for gains, halves in zip(*(each.reshape(-1, len(q.names)) for each in (result.gain, margins)), strict=True):
            entries = (f"{k:.5g}" + (f" ± {half:.1g}" if half else "") for k, half in zip(gains, halves, strict=True))
            rows.append(("gain (95 % interval)" if result.gain_interval is not None else "gain", ", ".join(entries)))
    if isinstance(q.domain, MoveDomain):
        return [*rows, *_of_moves(q.domain), *_margins(result), _cover(result)]
    if q.domain.memory.depth:
        rows.append(("state", ", ".join(q.names if len(q.names) <= 8 else [*q.names[:4], "...", q.names[-1]])))
    rows += _margins(result)
    if result.bellman_error is not None:
        rows.append(("Bellman error", f"{result.bellman_error:.2g} of the cost's spread"))
    rows.append(("predicted cost", f"{result.predicted_cost:.4g}, against {result.logged_cost:.4g} as logged"))
    if result.policy_spread is not None:
        rows.append(("policy variation", f"{result.policy_spread:.2g} of the input's spread, over the siblings"))
    return [*rows, _cover(result)]


def _of_moves(domain: MoveDomain) -> list[tuple[str, str]]:
    problem, knots, rows = domain.problem, domain.schedule.knots, []
    if problem.track:
        rows.append(("tracks", ", ".join(problem.track)))
    if len(knots) > 1:
        name = domain.names[int(domain.schedule.reading.argmax())].removesuffix("[-1]")
        rows.append(("scheduled by", f"{name}, from {float(knots[0]):.4g} to {float(knots[-1]):.4g}"))
    elif not problem.states_cost:
        rows.append(("chosen cost", domain.cost.chosen()))
    return [*rows, ("bandwidth", f"{float(domain.frequency) / domain.period:.3g} radians per unit of time")]


def _margins(result: Result) -> list[tuple[str, str]]:
    texts = [_MARGINS[name].format(value) for name, value in result.margins.items() if value is not None]
    return [("margins", ", ".join(texts))] if texts else []


def _cover(result: Result) -> tuple[str, str]:
    region = [f"{name} {low:.4g} to {high:.4g}" for name, (low, high) in result.region.items()]
    return "data cover", ", ".join(region[:6]) + ", ..." * (len(region) > 6)
