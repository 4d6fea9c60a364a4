"""Running a user's module. It trains only inside a loss, so that a policy never depends on its batch or on chance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neuralq.errors import InputError

_MODE = ContextVar("mode", default=(False, False))


@contextmanager
def training(mode: bool, dropout: bool = True) -> Iterator[None]:
    """Lets dropout and running statistics work, in those parts that the user neither froze nor put in `eval()`."""
    token = _MODE.set((mode, dropout))
    try:
        yield
    finally:
        _MODE.reset(token)


def call_own(module: nn.Module, z: Tensor) -> Tensor:
    """The module may expect one batch dimension and float32. In a loss, z is `[windows, rows, n]`."""
    floats = (each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point())
    in_loss, dropout = _MODE.get()
    paused = [each for each in (_frozen(module) if in_loss else module.modules()) if each.training]
    for each in paused:
        each.training = False
    try:
        with _SharedDropout(z.shape[-2], dropout) if in_loss else nullcontext():
            out = module(z.reshape(-1, z.shape[-1]).to(next(floats, z).dtype))
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"{type(module).__name__} failed on a tensor [rows, {z.shape[-1]}]: {error}. It is given the scaled "
            "state with any history, and each angle as a sine and a cosine."
        ) from error
    finally:
        for each in paused:
            each.training = True
    if out.dim() != 2:
        raise InputError(f"{type(module).__name__} returned shape {tuple(out.shape)}. Return [rows, features].")
    return out.reshape(*z.shape[:-1], -1)


def _frozen(module: nn.Module) -> list[nn.Module]:
    """The parts that have weights and train none of them, with all that is in them."""
    if {each.requires_grad for each in module.parameters()} == {False}:
        return list(module.modules())
    return [each for child in module.children() for each in _frozen(child)]


class _SharedDropout(TorchFunctionMode):
    """One mask for all the rows of a window. Otherwise the change of mask would pass for the change of J."""

    def __init__(self, rows: int, works: bool) -> None:
        super().__init__()
        self.rows, self.works = rows, works

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.dropout and not self.works:
            return args[0]
        if function is not nn.functional.dropout or len(args[0]) % self.rows:
            return function(*args, **kwargs or {})
        windows = args[0].unflatten(0, (-1, self.rows))
        mask = function(windows.new_ones(windows[:, :1].shape), *args[1:], **kwargs)
        masked = (windows * mask).flatten(0, 1)
        return args[0].copy_(masked) if kwargs["inplace"] else masked
