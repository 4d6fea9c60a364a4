"""Checkpoints: safetensors files with one JSON header. Opening one runs no code and imports nothing."""

import json
import zlib
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from neuralq.data.recording import Signals
from neuralq.errors import InputError
from neuralq.files import write_atomically
from neuralq.qfunctions import packing
from neuralq.qfunctions.base import QFunction, uncompiled
from neuralq.solvers.progress import prefixed, under
from neuralq.surrogates.chain import Chain
from neuralq.surrogates.surrogate import Surrogate

FORMAT_VERSION = 2
_SURROGATES: dict[str, type[Surrogate | Chain]] = {"Surrogate": Surrogate, "Chain": Chain}


def save(q: QFunction | Surrogate | Chain, path: str | PathLike[str]) -> None:
    """Save a Q-function with its cost, limits, scaling and names; or a surrogate. The write is atomic."""
    q = uncompiled(q)
    if isinstance(q, Surrogate | Chain):
        write(Path(path), "surrogate", {"name": type(q).__name__, **q.describe()}, q.state_dict())
    elif isinstance(q, QFunction):
        write(Path(path), "Q-function", packing.describe(q), q.state_dict())
    else:
        raise InputError(f"nq.save takes a Q-function, not a {type(q).__name__}. Call nq.save(result.q, path).")


def load_surrogate(path: str | PathLike[str]) -> Surrogate | Chain:
    """Open a saved surrogate, or the one in a run folder."""
    path = Path(path) / "surrogate.safetensors" if Path(path).is_dir() else Path(path)
    description, tensors = read(path, "surrogate")
    kind, signals = _SURROGATES[description.pop("name")], Signals(**description.pop("signals"))
    surrogate = kind(signals, **description)
    packing.adopt_buffers(surrogate, "", surrogate.state_dict() | tensors)  # an earlier file has no waves
    return surrogate


def load(
    path: str | PathLike[str],
    *,
    basis: nn.Module | None = None,
    trunk: nn.Module | None = None,
    cost: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> QFunction:
    """Open a saved Q-function, or the one in a run folder, on the CPU.

    If it was made with a `basis`, a `trunk` or a `cost` function of your own, pass that again. The
    saved weights are loaded into the module.
    """
    path = Path(path) / "q.safetensors" if Path(path).is_dir() else Path(path)
    description, tensors = read(path, "Q-function")
    try:
        return packing.rebuild(description, tensors, trunk if basis is None else basis, cost)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole Q-function ({error!r}). Restore it from a copy.") from error


def write(path: Path, content: str, description: Any, tensors: Mapping[str, Tensor]) -> None:
    copies = {name: each.detach().cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    header = {"version": FORMAT_VERSION, "content": content, "description": description}
    header["checksum"] = _checksum(description, copies)
    # One key, because safetensors writes several in a random order.
    write_atomically(path, safetensors.torch.save(copies, {"neuralq": json.dumps(header)}))


def read(path: Path, content: str) -> tuple[Any, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("neuralq", "{}"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. A rejected or unfinished run may have no {content}.") from None
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} is cut short, damaged or no checkpoint ({error}). Restore it from a copy.") from None
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise InputError(f"{path} is a safetensors file, but neuralq did not write it. Give one that it saved.")
    if header["version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header['version']}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade neuralq."
        )
    if header.get("content") != content:
        raise InputError(f"{path} holds a {header.get('content')}, not a {content}. Give the right file.")
    if header.get("checksum") != _checksum(header.get("description"), tensors):
        raise InputError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    if (header["version"], content) == (1, "Q-function"):
        _from_version_1(header["description"], tensors)
    elif header["version"] == 1:
        _progress_from_version_1(tensors)
    return header["description"], tensors


def _from_version_1(description: Any, tensors: dict[str, Tensor]) -> None:
    """There every memory was a history, and no curvature was steadied."""
    tensors["domain.steadying"] = tensors["domain.low"].new_zeros(0)
    description["domain"]["memory"] = {"name": "History", **description["domain"].pop("history")}


def _progress_from_version_1(state: dict[str, Tensor]) -> None:
    """There one candidate was learned at a time, and always from the log."""
    packed = [name for name in state if name.startswith("q.") and name.endswith(".description")]
    for name in packed:
        prefix, description = name.removesuffix("description"), json.loads(state[name].numpy().tobytes())
        tensors = under(prefix, state)
        _from_version_1(description, tensors)
        state |= prefixed(prefix, tensors | {"description": packing.as_tensor(description)})
    state |= {"reported": state["step"], "candidate": torch.tensor(0), "sources": torch.zeros(len(packed)).long()}


def _checksum(description: Any, tensors: Mapping[str, Tensor]) -> int:
    total = zlib.crc32(json.dumps(description).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total
