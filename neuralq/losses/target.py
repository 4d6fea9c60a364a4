"""The copy of a Q-function that trails it, and gives J at a window's end."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from neuralq.qfunctions.base import QFunction


def copy_of(q: QFunction) -> QFunction:
    return copy.deepcopy(q, {id(q.domain): q.domain}).requires_grad_(False).eval()


@torch.no_grad()
def follow(target: QFunction, q: QFunction, share: float) -> None:
    """Move the weights, and any running statistics, this share of the way."""
    behind, ahead = list[Tensor](target.parameters()), list[Tensor](q.parameters())
    for own, other in zip(_buffers(target.own_module()), _buffers(q.own_module()), strict=True):
        if own.is_floating_point():
            behind.append(own)
            ahead.append(other)
        else:
            own.copy_(other)
    torch._foreach_lerp_(behind, ahead, share)


def _buffers(module: nn.Module | None) -> list[Tensor]:
    return [] if module is None else list(module.buffers())


class Updates:
    """Counts the changes to some weights, and gives them out only between an optimizer's steps.

    So a loss is one function for as long as the weights stand, and throughout a line search.
    """

    def __init__(self) -> None:
        self._weights: Tensor | None = None
        self._changes, self._in_step, self._is_held, self._watches = 0, False, False, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Updates, ()  # a copy needs hooks of its own

    @torch.no_grad()
    def since_last(self, module: nn.Module) -> int:
        if not self._watches:
            self._watch()
        weights = torch.cat([each.flatten() for each in module.parameters()])
        self._changes += self._weights is not None and not torch.equal(weights, self._weights.to(weights))
        self._weights = weights
        if self._is_held:
            return 0
        changes, self._changes, self._is_held = self._changes, 0, self._in_step
        return changes

    def _watch(self) -> None:
        self._watches, watcher = True, weakref.ref(self)

        def mark(in_step: bool) -> None:
            if updates := watcher():
                updates._in_step, updates._is_held = in_step, False

        for register, in_step in [(register_optimizer_step_pre_hook, True), (register_optimizer_step_post_hook, False)]:
            weakref.finalize(self, register(lambda *_, in_step=in_step: mark(in_step)).remove)
