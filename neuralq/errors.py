"""How neuralq says no."""

import importlib
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Something the user gave cannot be used. The message holds the cause and the fix."""


class Rejected(RuntimeError):
    """The data support no controller. `result` holds the reasons, and whatever was learned."""

    def __init__(self, result: Any) -> None:
        super().__init__(" ".join(result.reasons))
        self.result = result


class LostRank(RuntimeError):
    """Another process of the job stopped, or did not answer in time."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs the package {module}. Install neuralq with its "{extra}" extra: '
            f'pip install ".[{extra}]" in a clone.'
        ) from error
