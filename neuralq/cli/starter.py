"""A starting config from a log's columns."""

import json
import math
import os
from pathlib import Path
from typing import Any

from neuralq.cli.roles import Roles, Signal, guess_roles
from neuralq.data.motion import steps_to_move
from neuralq.data.readers.logs import read_log
from neuralq.data.recording import Recording

Ranges = dict[str, tuple[float, float]]


def starting_config(log: Path, config: Path) -> str:
    roles = guess_roles(log)
    is_partial = bool(roles.tracked) or (len(roles.measured) == 1 and not roles.inputs[0].is_switch)
    clock = {"time": roles.time if len(roles.time) > 1 else roles.time[0]} if roles.time else {}
    arguments: dict[str, Any] = {
        **(clock or {"period": roles.period or 1.0}),
        "outputs" if is_partial else "states": {each.name: each.column for each in roles.measured},
        "inputs": {each.name: each.column for each in roles.inputs},
        **({} if roles.trajectory is None else {"trajectory": roles.trajectory}),
    }
    data = read_log(log, **arguments)
    remarks = {
        "period": "The time between rows."
        if roles.period
        else "No time could be read, so this counts rows. Correct it.",
        "states": "The full state. If a part of it, such as a velocity, is not measured, write outputs for states.",
        "outputs": "What is measured.",
        "inputs": "What the controller will set.",
    }
    lines = [f"# A starting point, guessed from the columns. Check each line, then: neuralq train {_toml(str(config))}"]
    lines += ["", "[log]", f"files = {_toml([Path(os.path.relpath(log, config.parent)).as_posix()])}"]
    for key, value in arguments.items():
        lines += [*[f"# {remarks.get(key)}"] * (key in remarks), f"{key} = {_toml(value)}"]
    lines.append("hold = true  # each input was held until the next row; false if the rows sample a smooth signal")
    if roles.unused:
        lines.append(f"# Not used: {_toml(roles.unused)[1:-1]}. List any that drives the plant under disturbances.")
    return "\n".join([*lines, "", "[problem]", *_problem(roles, data), ""])


def _problem(roles: Roles, data: Recording) -> list[str]:
    rows, signals = data.excerpt(), roles.measured + roles.inputs
    columns = zip(signals, (*rows.states.T, *rows.inputs.T), strict=True)
    ranges = {signal.name: (float(each.min()), float(each.max())) for signal, each in columns}
    if roles.tracked:
        goal = ["# These follow the set points that you give the controller."]
        goal += [f"track = {_toml([each.name for each in roles.tracked])}"]
    else:
        terms = (_term(each.name, *ranges[each.name], 0.1 if each in roles.inputs else 1) for each in signals)
        goal = [
            "# This steers to the middle of the log, and weighs each signal by its range there. Put in your own goal.",
            f"cost = {_toml(' + '.join(terms))}",
            "# A rate per unit of time: about one over the time that the controller should look ahead.",
            f"discount = {0.05 / (steps_to_move(rows, data.low != data.low) * data.period):.2g}",
            f"# angles = {_toml([roles.measured[0].name])}",
        ]
    return [*goal, _input_set(roles.inputs, ranges)]


def _input_set(inputs: list[Signal], ranges: Ranges) -> str:
    if all(each.is_switch for each in inputs):
        return f"choices = {_toml({each.name: [0, 1] for each in inputs})}"
    if all(each.is_percent for each in inputs):
        return f"limits = {_toml({each.name: [0, 100] for each in inputs})}"
    limits = {each.name: [_rounded(end, *ranges[each.name]) for end in ranges[each.name]] for each in inputs}
    return f"# limits = {_toml(limits)}"


def _term(name: str, low: float, high: float, weight: float) -> str:
    middle = _rounded((low + high) / 2, low, high)
    departure = f"({name} {'+' if middle < 0 else '-'} {abs(middle):.15g})"
    return f"{f'{weight}*' * (weight != 1)}({departure}/{(high - low) / 2 or 1:.2g})**2"


def _rounded(value: float, low: float, high: float) -> float:
    """To a thousandth of the range or finer, however far that lies from zero."""
    return round(value, 3 - math.floor(math.log10(high - low or 1)))


def _toml(value: Any) -> str:
    """On one line, which tomli_w does not offer."""
    if isinstance(value, dict):
        pairs = (f"{key if key.isascii() else _toml(key)} = {_toml(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)
