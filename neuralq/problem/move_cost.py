"""The cost of a controller that chooses its input's change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from neuralq.errors import InputError
from neuralq.problem.cost import Cost, descend
from neuralq.problem.input_set import InputSet
from neuralq.problem.problem import Problem


class MoveCost(Cost):
    """c(x, Δu): the stated cost of `base + (x - origin) @ view`, less that of `base`, plus `weights` on Δu².

    The stated cost takes (y, u, the set points, the rates of y, the rates of u). With set points, the view counts the
    other signals from the rest that has no error, so that no charge on them can leave an offset. If none is stated,
    it is the sum of the squared errors, each over its signal's logged `spread`.
    """

    base: Tensor
    origin: Tensor
    view: Tensor
    weights: Tensor
    spread: Tensor

    def __init__(self, problem: Problem, states: Sequence[str], inputs: Sequence[str], period: float) -> None:
        super().__init__(problem, states, inputs, separable=True)
        self.period, self.arguments = period, problem.arguments(states, inputs)
        self.tracked = [self.states.index(name) for name in problem.track]
        self.sizes = [len(states), len(inputs), len(self.tracked), len(states), len(inputs)]
        for name in MoveCost.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        rates = torch.nn.functional.pad(u / self.period, (sum(self.sizes[:-1]), 0))
        return self.stated(self.seen(x) + rates) - self.stated(self.base) + u.square() @ self.weights

    def seen(self, x: Tensor) -> Tensor:
        return self.base + (x - self.origin) @ self.view

    def named(self, x: Tensor) -> tuple[list[str], Tensor]:
        count = sum(self.sizes[:-1])
        return self.arguments[:count], self.seen(x)[..., :count]

    def stated(self, arguments: Tensor) -> Tensor:
        y, u, wanted, _, rates = arguments.split(self.sizes, -1)
        if self.formula is not None:
            return self.formula(self.arguments, arguments)
        if callable(self.problem.cost):
            return self._called(y, u, *[wanted, rates] * bool(self.tracked))
        errors = y.index_add(-1, torch.tensor(self.tracked, dtype=torch.long, device=y.device), -wanted)
        if self.problem.Q is not None:
            return self._unwrapped(errors, u)
        return (errors / self.spread[: y.shape[-1]])[..., self.tracked].square().sum(-1)

    def incurred(self, signals: Tensor, before: Tensor, ends: Tensor, wanted: Tensor) -> Tensor:
        """The stated cost at rows of (y, u). With set points, the other signals count from where their run `ends`."""
        width, levels = signals.shape[-1], signals
        if self.tracked:
            levels = self.base[:width] + signals - ends
            levels[..., self.tracked] += ends[..., self.tracked] - wanted
        nominal = self.base[self.tracked].expand(*signals.shape[:-1], -1)
        return self.stated(torch.cat([levels, nominal, (signals - before) / self.period], -1)) - self.stated(self.base)

    def chosen(self) -> str:
        """As a formula, where none was stated. It is scaled to a weight of one on the first error."""
        names, scales = self.problem.track, self.spread[self.tracked]
        terms = [f"({name} - setpoint({name}))**2" for name in names] + [f"rate({name})**2" for name in self.inputs]
        weights = torch.cat([scales**-2, self.weights * self.period**2]) * scales[0] ** 2
        return " + ".join(f"{weight:.3g}*{term}" for weight, term in zip(weights, terms, strict=True)).removeprefix(
            "1*"
        )

    def locate(self, level: Tensor, spread: Tensor) -> None:
        """Find `base`: the cheapest rest, with the set points at their `level`. Both arguments are of (y, u)."""
        n, self.spread = len(self.states), spread
        still = torch.zeros_like(level)

        def resting(offsets: Tensor) -> Tensor:
            others = torch.cat([level[self.tracked], still]).expand(*offsets.shape[:-1], -1)
            return torch.cat([level + spread * offsets, others], -1)

        probes = self.stated(resting(torch.cat([torch.eye(len(level)), -torch.eye(len(level))]).to(level)))
        if not probes.isfinite().all():
            raise InputError("The cost is not finite on the data. Correct the cost.")
        size = (probes - self.stated(resting(still))).abs().max().clamp(min=1e-300)
        reach = torch.full_like(level, 1e3)
        offsets = descend(lambda each: self.stated(resting(each)) / size, -reach, reach)
        for i in self.tracked:
            aside = self.stated(resting(offsets + torch.eye(len(level))[i] * level.new_tensor([[-1], [1]])))
            rise = aside - self.stated(resting(offsets))
            if not (rise.min() > 1e-12 * size and abs(offsets[i]) < 1e-2):
                name = self.states[i]
                raise InputError(
                    f"{name} is tracked, but the cost is not least where it equals its set point. Charge for "
                    f"({name} - setpoint({name}))**2, or leave the cost out."
                )
        offsets[self.tracked] = 0
        self.base = resting(offsets)
        self.goal[:n] = self.base[:n]

    def calibrate(self, x: Tensor, u: Tensor, inputs: InputSet) -> None:
        self._check_input_terms(x[:: max(1, len(x) // 256)], inputs)
