"""How long a step of a Gymnasium environment lasts, and how many make an episode, under whatever wraps it."""

import math
import re
from contextlib import ExitStack
from typing import Any
from unittest import mock

_LONGEST = 1000  # steps, for an episode whose limit is not stated


def timing_of(env: Any, action: Any) -> tuple[float, int, int]:
    """The period, the steps in an episode, and the steps that were spent to find out."""
    if hasattr(env.unwrapped, "env_fns"):  # copies of one environment, which may live in other processes
        if hasattr(env.unwrapped, "envs"):
            return timing_of(env.unwrapped.envs[0], action)
        with env.unwrapped.env_fns[0]() as single:
            return timing_of(single, action)
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    tried = not hasattr(env, "num_envs") and any(map(_may_repeat, layers[:-1]))
    repeats = _repeats(layers, action) if tried else [1] * len(layers)
    periods, lengths = [], []
    for layer, count in zip(layers, repeats, strict=True):
        if period := getattr(layer, "dt", None):
            periods.append(float(period) * count)
        if limit := getattr(layer, "_max_episode_steps", None):
            lengths.append(math.ceil(limit / count))
    stated = getattr(env.spec, "max_episode_steps", None) or getattr(env.unwrapped, "max_episode_steps", None)
    # A wrapper that merely hands on the innermost dt does not know of the repeats between.
    return max(periods, default=1.0), min(lengths, default=math.ceil((stated or _LONGEST) / repeats[-1])), int(tried)


def _may_repeat(wrapper: Any) -> bool:
    return not wrapper.step.__module__.startswith("gymnasium.") or bool(
        re.search("Skip|Repeat", type(wrapper).__name__)
    )


def _repeats(layers: list[Any], action: Any) -> list[int]:
    """How often each layer steps in one step of the outermost."""
    layers[0].reset(seed=0)
    with ExitStack() as patches:
        spies = [patches.enter_context(mock.patch.object(each, "step", wraps=each.step)) for each in layers]
        layers[0].step(action)
    return [max(1, spy.call_count) for spy in spies]
