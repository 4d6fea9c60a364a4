"""A memory that is a recurrent filter of outputs and inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recursion import recur
from neuralq.data.rows import Rows
from neuralq.memory.memory import Memory
from neuralq.problem.formula import wrap
from neuralq.writing import written_departure, written_sum


class Observer(Memory, nn.Module):
    """x = (y, z), with z ← z @ transition + ((y, u) - origin) @ intake at each row.

    A few entries of z can hold a long dead time, slow lags and a drift, and they average out sensor noise.
    `kept` is the last y, u and z. `rest` takes the place of `intake` in giving the z of a plant at rest.
    """

    transition: Tensor
    intake: Tensor
    origin: Tensor
    rest: Tensor
    holds_input = True

    def __init__(self, order: int, depth: int) -> None:
        nn.Module.__init__(self)
        self.order, self._depth = order, depth
        for name in Observer.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @classmethod
    def of(cls, transition: Tensor, intake: Tensor, origin: Tensor, rest: Tensor, depth: int) -> "Observer":
        observer = cls(len(transition), depth)
        observer.transition, observer.intake, observer.origin, observer.rest = transition, intake, origin, rest
        return observer

    @property
    def depth(self) -> int:
        return self._depth

    def width(self, n: int, m: int) -> int:
        return n + m + self.order

    def names(self, outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
        return [*outputs, *(f"memory[{i}]" for i in range(self.order))]

    def written(
        self, outputs: Sequence[str], inputs: Sequence[str], angles: Mapping[str, str], digits: int
    ) -> tuple[list[str], list[str]]:
        own = [f"_memory{i}" for i in range(self.order)]
        levels = zip([*outputs, *inputs], self.origin.tolist(), strict=True)
        seen = {name: written_departure(f"{name}[-1]", level) for name, level in levels}
        terms = [f"{name}[-1]" for name in own] + [
            f"wrap({each})" if name in angles else each for name, each in seen.items()
        ]
        columns = torch.cat([self.transition, self.intake]).T.tolist()
        lines = [f"{name} = {written_sum(each, terms, digits)}" for name, each in zip(own, columns, strict=True)]
        return [*(angles.get(name, name) for name in outputs), *own], lines

    def state(self, y: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        seen, z = kept[..., : -self.order], kept[..., -self.order :]
        return torch.cat([y, z @ self.transition + self._offsets(seen, is_angle) @ self.intake], -1)

    def keep(self, x: Tensor, u: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        return torch.cat([x[..., : -self.order], u, x[..., -self.order :]], -1)

    def at_rest(self, y: Tensor, u: Tensor, is_angle: Tensor) -> Tensor:
        seen = torch.cat([y, u], -1)
        return torch.cat([seen, self._offsets(seen, is_angle) @ self.rest], -1)

    def recall(self, rows: Rows, places: Tensor, is_angle: Tensor) -> Tensor:
        return self._kept(rows, is_angle, None)[0][places]

    def follow(self, rows: Rows, is_angle: Tensor, carried: tuple[Tensor, int] | None = None) -> tuple[Rows, Any]:
        last, age = carried or (None, 0)
        kept, x = self._kept(rows, is_angle, last)
        ages = rows.ages() + age * (rows.starts.cumsum(0) == 0)
        whole = replace(rows, states=x, starts=ages == self.depth)[ages >= self.depth]
        return whole, (self.keep(x[-1], rows.inputs[-1], kept[-1], is_angle), int(ages[-1]) + 1)

    def is_like(self, other: Memory) -> bool:
        return (
            isinstance(other, Observer)
            and super().is_like(other)
            and torch.equal(self.intake.cpu(), other.intake.cpu())
        )

    def describe(self) -> dict[str, Any]:
        return {"name": "Observer", "order": self.order, "depth": self.depth}

    def _kept(self, rows: Rows, is_angle: Tensor, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """`kept` and x at each row. `last` is what the chunk before left."""
        y, u = rows.states.to(self.origin.dtype), rows.inputs.to(self.origin.dtype)
        kept, fresh = self.at_rest(y, u, is_angle), rows.starts.clone()
        if last is not None and not fresh[0]:
            kept[0] = last
        fresh[0] = True
        follows = torch.cat([y, u, torch.zeros_like(kept[:, -self.order :])], -1).roll(1, 0)
        kept = torch.where(fresh[:, None], kept, follows)
        z = recur(self.transition, self.state(y, kept, is_angle)[:, -self.order :], fresh)
        kept[:, -self.order :] = torch.where(fresh[:, None], kept[:, -self.order :], z.roll(1, 0))
        return kept, torch.cat([y, z], -1)

    def _offsets(self, seen: Tensor, is_angle: Tensor) -> Tensor:
        offsets, n = seen - self.origin, is_angle.shape[0]
        return torch.cat([torch.where(is_angle, wrap(offsets[..., :n]), offsets[..., :n]), offsets[..., n:]], -1)
