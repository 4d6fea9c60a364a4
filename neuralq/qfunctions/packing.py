"""A Q-function as named tensors, and back. Its description is JSON, and names only classes of this package."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recording import Signals
from neuralq.errors import InputError
from neuralq.memory.circles import Circles
from neuralq.memory.history import History
from neuralq.memory.memory import Memory
from neuralq.memory.observer import Observer
from neuralq.memory.tracking import Tracking
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import RBF, Basis, Formulas, Indicators, Polynomial
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.qfunctions.move_domain import MoveDomain
from neuralq.qfunctions.quadratics import Quadratics
from neuralq.qfunctions.table import Table

_BASES: dict[str, type[Basis]] = {each.__name__: each for each in (Polynomial, RBF, Indicators, Formulas)}
_MEMORIES: dict[str, type[Memory]] = {"History": History, "Observer": Observer, "Tracking": Tracking}
_DESCRIPTION = "description"


def describe(q: QFunction) -> dict[str, Any]:
    """With `q.state_dict()`, all that `rebuild` needs."""
    return {"q": q.describe(), "domain": q.domain.describe()}


def pack(q: QFunction) -> dict[str, Tensor]:
    """The description as one more tensor, for a place that holds only tensors."""
    return q.state_dict() | {_DESCRIPTION: as_tensor(describe(q))}


def as_tensor(description: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(description), "utf-8"), dtype=torch.uint8)


def unpack(packed: Mapping[str, Tensor], module: nn.Module | None, cost: Callable[..., Tensor] | None) -> QFunction:
    tensors = dict(packed)
    return rebuild(json.loads(tensors.pop(_DESCRIPTION).numpy().tobytes()), tensors, module, cost)


def rebuild(
    description: dict[str, Any],
    tensors: Mapping[str, Tensor],
    module: nn.Module | None,
    cost: Callable[..., Tensor] | None,
) -> QFunction:
    settings = description["q"]
    added = {f"domain.{name}": tensors["domain.low"].new_zeros(()) for name in ("homing", "overrating")}
    tensors = {**added, **tensors}  # earlier files have neither
    domain = _domain(description["domain"], cost)
    adopt_buffers(domain, "domain.", tensors)
    basis = settings.get("basis", {})
    is_custom = basis.get("name") == "Custom" or (settings["name"] == "MLP" and settings["layers"] is None)
    if is_custom != (module is not None):
        argument = "trunk" if settings["name"] == "MLP" else "basis"
        raise InputError(
            f"This Q-function was made with a module of your own. Pass a new one: nq.load(path, {argument}=module)."
            if is_custom
            else "This Q-function has no module of your own. Call nq.load(path) alone."
        )
    q: QFunction
    if settings["name"] == "MLP":
        q = MLP(domain, trunk=module, layers=settings["layers"])
    elif settings["name"] == "Table":
        q = Table(domain, Circles([(i, j) for i, j in settings["pairs"]], settings["others"]), settings["nodes"])
    elif settings["name"] == "Quadratics" and isinstance(domain, MoveDomain):
        adopt_buffers(q := Quadratics(domain), "", tensors)
    else:
        q = LinearQ(domain, basis=module if is_custom else _BASES[basis.pop("name")](**basis), tied=settings["tied"])
        adopt_buffers(q.basis, "basis.", tensors)
        q.lay_out()
    try:
        names = {_plain(name): name for name in q.state_dict()}
        q.load_state_dict({names.get(_plain(name), name): each for name, each in tensors.items()}, assign=True)
    except RuntimeError as error:
        if not is_custom:
            raise
        raise InputError(f"The module passed does not match the one that was saved. {error}") from None
    return q


def _plain(name: str) -> str:
    """A tensor's name, whether or not its module was compiled."""
    return name.replace("_orig_mod.", "")


def _domain(description: dict[str, Any], cost: Callable[..., Tensor] | None) -> Domain:
    problem = description.pop("problem")
    if isinstance(problem["cost"], dict) != (cost is not None):
        raise InputError(
            "This Q-function's cost is a Python function. Pass it: nq.load(path, cost=function)."
            if cost is None
            else "This Q-function holds its own cost. Leave cost out."
        )
    signals, settings = Signals(**description.pop("signals")), description.pop("memory")
    memory = _MEMORIES[settings.pop("name")](**settings)
    problem = Problem(**problem | ({"cost": cost} if cost else {}))
    if isinstance(memory, Tracking):
        return MoveDomain(problem, signals, memory=memory, **description)
    return Domain(problem, signals, memory=memory, **description)


def adopt_buffers(module: nn.Module, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """Buffers take their shapes from data, so they are replaced, not filled. A user's module keeps its own."""
    for name, _ in list(module.named_buffers()):
        if not name.startswith("module."):
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, tensors[prefix + name])
