"""Learn a continuous-time Q-function, and with it a feedback controller, from recordings of a plant.

Names are imported on first use, so that importing the package, or asking it for help, costs nothing.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuralq._api import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    if find_spec(f"neuralq.{name}"):  # as in: from neuralq import reference
        return import_module(f"neuralq.{name}")
    try:
        return getattr(import_module("neuralq._api"), name)
    except AttributeError:
        raise AttributeError(f"neuralq has no attribute {name!r}") from None


def __dir__() -> list[str]:
    return import_module("neuralq._api").__all__
