"""A starting config from a log's columns."""

import json
import keyword
import os
import re
from pathlib import Path

from neuralq.data.readers.tables import open_table
from neuralq.errors import InputError

_TIME = re.compile(r"^(t|time|timestamp|date_?time|date|seconds|secs?)(_|$)")
_INPUT = re.compile(r"^u\d*$|input|torque|force|thrust|volt|heater|valve|pwm|duty|command|cmd|action|control")
_IGNORED = re.compile(r"set_?point|reference|^ref|^(episode|trajectory|run|index|unnamed)")

_TEMPLATE = """\
# A starting point, guessed from the column names. Check each line, then: neuralq train {config}

[log]
files = [{log}]
{clock}
# The full state. If a part of it, such as a velocity, is not measured, write outputs in place of states.
states = {states}
# What the controller will set.
inputs = {inputs}
hold = true  # each input was held until the next row; false if the rows sample a smooth signal
{unused}
[problem]
# This steers to the middle of the log, and weighs each signal by its range there. Put in your own goal.
cost = "{cost}"
# A rate per unit of time: about one over the time that the controller should look ahead.
discount = {discount:.2g}
# angles = ["{first}"]
# limits = {limits}
"""


def starting_config(log: Path, config: Path) -> str:
    from neuralq.data.motion import steps_to_move
    from neuralq.data.readers.logs import read_log

    table = open_table(log, [])
    columns: dict[str, str | int] = {}
    for place, cell in enumerate(map(str, table.header)):
        name = re.sub(r"[^a-z0-9]+", "_", re.sub(r"\s*[(\[]\D.*", "", cell).lower()).strip("_")
        name = (
            name if name.isidentifier() and not keyword.iskeyword(name) and name not in columns else f"column_{place}"
        )
        if cell:
            columns[name] = place if cell == f"column {place}" else cell
    time = next((columns.pop(name) for name in list(columns) if _TIME.search(name)), None)
    unused = [columns.pop(name) for name in list(columns) if _IGNORED.search(name)]
    if len(columns) < 2:
        raise InputError(f"{log} has too few columns. A log needs at least one measured signal and one input.")
    inputs = {name: column for name, column in columns.items() if _INPUT.search(name)}
    inputs = inputs if 0 < len(inputs) < len(columns) else dict([list(columns.items())[-1]])
    states = {name: column for name, column in columns.items() if name not in inputs}
    data = read_log(log, states=states, inputs=inputs, time=time, period=1.0 if time is None else None)
    rows = data.excerpt()
    ranges = [(float(each.min()), float(each.max())) for each in (*rows.states.T, *rows.inputs.T)]
    terms = [
        f"{'0.1*' * (name in inputs)}(({name} - {(low + high) / 2:.4g})/{(high - low) / 2 or 1:.2g})**2".replace(
            "- -", "+ "
        )
        for name, (low, high) in zip([*states, *inputs], ranges, strict=True)
    ]
    limits = (
        f"{name} = [{low:.4g}, {high:.4g}]" for name, (low, high) in zip(inputs, ranges[len(states) :], strict=True)
    )
    return _TEMPLATE.format(
        config=config,
        log=_quoted(Path(os.path.relpath(log, config.parent)).as_posix()),
        clock="period = 1.0  # no time column was found, so time counts rows"
        if time is None
        else f"time = {_quoted(time)}",
        states=_table(states),
        inputs=_table(inputs),
        unused=f"# Not used: {', '.join(map(_quoted, unused))}\n" if unused else "",
        cost=" + ".join(terms),
        discount=0.05 / (steps_to_move(rows, data.low != data.low) * data.period),
        first=next(iter(states)),
        limits=f"{{ {', '.join(limits)} }}",
    )


def _quoted(value: str | int) -> str:
    return json.dumps(value, ensure_ascii=False)


def _table(columns: dict[str, str | int]) -> str:
    return f"{{ {', '.join(f'{name} = {_quoted(column)}' for name, column in columns.items())} }}"
