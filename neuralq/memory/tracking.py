"""The memory of a controller that follows set points and chooses its input's change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recursion import recur
from neuralq.data.rows import Rows
from neuralq.memory.memory import Memory
from neuralq.problem.formula import wrap
from neuralq.writing import written_sum

_SHORTEST = 40  # rows with one relabelled set point


def shaped(error: Tensor, reach: Tensor) -> Tensor:
    """The error, which beyond `reach` grows as its root: a limited input can then brake in time."""
    root = (reach / error.abs()).clamp(max=1).sqrt()
    return error * root * (2 - root)


class Tracking(Memory, nn.Module):
    """A reading is (y, the set points, the disturbances), and x = (reading, the last input, z, trend, aim).

    z filters the changes of the reading and of the input, so it is zero at every rest. `trend` is how the set points
    have moved. The aim stands in for them: it leads one that moves smoothly, and stays near y during a long move.

    Attributes:
        transition, intake: z ← z @ transition + (the reading's change, the input's) @ intake.
        origin: angles are taken within π of this.
        denoising: from z to each tracked signal's estimate, less its reading.
        noise: the most by which noise puts a tracked reading off.
        lead: from a set point's speed and acceleration in a row, to how far the aim is ahead.
        lowest, highest: the limits on each set point.
        wander: how far from y the set points lie with which a log is relabelled.
    """

    transition: Tensor
    intake: Tensor
    origin: Tensor
    denoising: Tensor
    noise: Tensor
    lead: Tensor
    reach: Tensor
    lowest: Tensor
    highest: Tensor
    wander: Tensor
    holds_input = True

    def __init__(
        self,
        n: int,
        m: int,
        tracked: Sequence[int],
        disturbances: Sequence[str],
        order: int = 0,
        depth: int = 1,
        stretch: int = 16,
        turns: bool = False,
    ) -> None:
        """The loop settles in `stretch` rows, and a relabelled set point stands for as many.

        `turns` is whether any measurement is an angle."""
        nn.Module.__init__(self)
        self.n, self.m, self.tracked, self.disturbances = n, m, list(tracked), list(disturbances)
        self.order, self._depth, self.stretch, self.turns = order, depth, stretch, turns
        p, k = len(tracked), len(disturbances)
        self.reading = n + p + k
        self.size = self.reading + m + order + 4 * p
        self.last_input = slice(self.reading, self.reading + m)
        self.filtered = slice(self.reading + m, self.reading + m + order)
        self.aims = slice(self.size - p, self.size)
        shapes = {"transition": (order, order), "intake": (self.reading + m, order), "origin": (n,)}
        shapes |= {"denoising": (order, p), "lead": (2 * p, p)}
        for name in Tracking.__annotations__:
            self.register_buffer(name, torch.zeros(shapes.get(name, (p,)), dtype=torch.float64))
        self.reach, self.lowest, self.highest = (self.reach + sign * math.inf for sign in (1, -1, 1))

    @property
    def depth(self) -> int:
        return self._depth

    def width(self, n: int, m: int) -> int:
        return self.aims.start + m

    def names(self, outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
        def each(word: str) -> list[str]:
            return [f"{word}({outputs[i]})" for i in self.tracked]

        remembered = [*(f"{name}[-1]" for name in inputs), *(f"memory[{i}]" for i in range(self.order))]
        trend = [name for word in ("step", "speed", "bend") for name in each(word)]
        return [*outputs, *each("setpoint"), *self.disturbances, *remembered, *trend, *each("aim")]

    def written(
        self, outputs: Sequence[str], inputs: Sequence[str], angles: Mapping[str, str], digits: int
    ) -> tuple[list[str], list[str]]:
        """With no angles, and no limits on the set points."""
        own, tracked = [f"_memory{i}" for i in range(self.order)], [outputs[i] for i in self.tracked]

        def each(*words: str) -> list[str]:
            return [f"_{name}_{word}" for word in words for name in tracked]

        def lasting(name: str) -> str:
            return f"clip({name}, 2*min({name}[-1], 0), 2*max({name}[-1], 0))"

        reading, inputs = [*outputs, *(f"{y}_setpoint" for y in tracked), *inputs[self.m :]], inputs[: self.m]
        terms = [f"{name}[-1]" for name in own] + [f"({name} - {name}[-1])" for name in reading]
        terms += [f"({name}[-1] - {name}[-2])" for name in inputs]
        columns = torch.cat([self.transition, self.intake]).T.tolist()
        lines = [f"{name} = {written_sum(column, terms, digits)}" for name, column in zip(own, columns, strict=True)]
        for y in tracked:
            lines += [f"_{y}_step = {y}_setpoint - {y}_setpoint[-1]", f"_{y}_speed = {lasting(f'_{y}_step')}"]
            lines += [f"_{y}_bend = _{y}_speed - _{y}_speed[-1]", f"_{y}_curve = {lasting(f'_{y}_bend')}"]
        for y, lead, denoising, reach in zip(tracked, self.lead.T, self.denoising.T, self.reach.tolist(), strict=True):
            aim = f"_{y}_aim = {y}_setpoint + ({written_sum(lead.tolist(), each('speed', 'curve'), digits)})"
            if reach < math.inf:
                lines.append(f"_{y}_error = {y}_setpoint - {y} - ({written_sum(denoising.tolist(), own, digits)})")
                aim += f" - _{y}_error*(1 - sqrt(1/max(abs(_{y}_error)/{reach:.{digits}g}, 1)))**2"
            lines.append(aim)
        return [*reading, *(f"{name}[-1]" for name in inputs), *own, *each("step", "speed", "bend", "aim")], lines

    def state(self, y: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        n, m, p, reading = self.n, self.m, len(self.tracked), self._turned(y, is_angle)
        last, u, before, z, trend = kept.split_with_sizes([self.reading, m, m, self.order, 3 * p], -1)
        change = self._short_way(reading - last, is_angle)
        z = z @ self.transition + torch.cat([change, u - before], -1) @ self.intake
        if not p:
            return torch.cat([reading, u, z], -1)
        step, (stepped, sped, bent) = change[..., n : n + p], trend.split_with_sizes([p] * 3, -1)
        speed = _lasting(step, stepped)
        bend = speed - sped
        wanted, now = reading[..., n : n + p], reading[..., self.tracked] + z @ self.denoising
        ahead = wanted + torch.cat([speed, _lasting(bend, bent)], -1) @ self.lead
        error = wanted.clamp(self.lowest, self.highest) - now
        near = torch.where(is_angle[self.tracked], wrap(error), error) if self.turns else error
        aim = ahead.clamp(self.lowest, self.highest) + (shaped(near, self.reach) - error)
        return torch.cat([reading, u, z, step, speed, bend, aim], -1)

    def keep(self, x: Tensor, u: Tensor, kept: Tensor, is_angle: Tensor) -> Tensor:
        return torch.cat([x[..., : self.reading], u, x[..., self.reading : self.aims.start]], -1)

    def at_rest(self, y: Tensor, u: Tensor, is_angle: Tensor) -> Tensor:
        """As much of a first error as noise could explain is taken for noise, which would otherwise cause a bump."""
        error = y[..., self.n : self.n + len(self.tracked)] - y[..., self.tracked]
        before = y + error.clamp(-self.noise, self.noise) @ torch.eye(self.reading).to(y)[self.tracked]
        return nn.functional.pad(torch.cat([before, u, u], -1), (0, self.order + 3 * len(self.tracked)))

    def follow(self, rows: Rows, is_angle: Tensor, carried: Any = None) -> tuple[Rows, Any]:
        """Set points do not move the plant, so any stretch of a log can be given its own. Inputs become moves."""
        last, age, wanted = carried or (None, 0, None)
        y, ages = self._turned(rows.states.to(self.origin), is_angle), rows.ages() + age * (rows.starts.cumsum(0) == 0)
        begins, place = (
            (ages >= self.depth) & ((ages - self.depth) % max(self.stretch, _SHORTEST) == 0),
            torch.arange(len(rows)),
        )
        draws = (rows.number[:, None].to(y) * (1 + torch.arange(len(self.tracked)).to(y)).sqrt() * 12.9898).sin()
        offered = y[:, self.tracked] + self.wander * (2 * (draws * 43758.5453 % 1) - 1)
        offered = torch.cat([offered[:1] if wanted is None else wanted[None], offered])
        wanted = offered[((place.to(ages) + 1) * begins).cummax(0).values]
        x, moves, kept = self.along(rows, wanted, is_angle, last)
        x[:, self.filtered.stop : self.aims.start], x[:, self.aims] = 0, wanted
        whole = replace(rows, states=x, inputs=moves, starts=begins)[ages >= self.depth]
        return whole, (kept, int(ages[-1]) + 1, wanted[-1])

    def along(
        self, rows: Rows, setpoints: Tensor, is_angle: Tensor, last: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """x and the move at each row of a log, and what is kept at its end. `last` is what the chunk before kept."""
        u, disturbances = rows.inputs.to(self.origin).tensor_split([self.m], 1)
        reading, fresh = torch.cat([rows.states.to(u), setpoints, disturbances], 1), rows.starts.clone()
        goes_on = last is not None and not fresh[0]
        fresh[0] = True
        before = torch.where(fresh[:, None], u, u.roll(1, 0))
        if last is not None and goes_on:
            before[0] = last[self.last_input]
        kept = self.at_rest(reading, u, is_angle)
        earlier = torch.cat([reading, u, before, kept[:, self.reading + 2 * self.m :]], 1).roll(1, 0)
        kept = torch.where(fresh[:, None], kept, earlier)
        if last is not None and goes_on:
            kept[0] = last
        x = self.state(reading, kept, is_angle)
        x[:, self.filtered] = recur(self.transition, x[:, self.filtered], fresh)
        return x, u - before, self.keep(x[-1], u[-1], kept[-1], is_angle)

    def is_like(self, other: Memory) -> bool:
        return (
            isinstance(other, Tracking)
            and super().is_like(other)
            and torch.equal(self.intake.cpu(), other.intake.cpu())
        )

    def describe(self) -> dict[str, Any]:
        names = ("n", "m", "tracked", "disturbances", "order", "depth", "stretch", "turns")
        return {"name": "Tracking"} | {name: getattr(self, name) for name in names}

    def _turned(self, reading: Tensor, is_angle: Tensor) -> Tensor:
        if not self.turns:
            return reading
        y, rest = reading[..., : self.n], reading[..., self.n :]
        return torch.cat([torch.where(is_angle, self.origin + wrap(y - self.origin), y), rest], -1)

    def _short_way(self, change: Tensor, is_angle: Tensor) -> Tensor:
        if not self.turns:
            return change
        turning = nn.functional.pad(torch.cat([is_angle, is_angle[self.tracked]]), (0, len(self.disturbances)))
        return torch.where(turning, wrap(change), change)


def _lasting(change: Tensor, before: Tensor) -> Tensor:
    """As much of a change as the one before bears out. A step gives nothing, and a smooth move all of it."""
    return change.clamp(2 * before.clamp(max=0), 2 * before.clamp(min=0))
