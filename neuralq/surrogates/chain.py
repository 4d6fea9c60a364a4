"""The surrogate of a finite Markov chain: a table of what followed each state and input."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recording import Recording, Signals
from neuralq.data.rows import overlapping
from neuralq.plants.plant import SampledPlant
from neuralq.surrogates.sums import steps_of

_MOST_STATES = 200


class Chain(SampledPlant, nn.Module):
    """`counts[input, state, next]`, over the rows of `levels` and of `choices`."""

    levels: Tensor
    choices: Tensor
    counts: Tensor

    def __init__(self, signals: Signals, period: float) -> None:
        nn.Module.__init__(self)
        self.signals, self.period = signals, period
        self.states, self.inputs = list(signals.states), list(signals.inputs)
        for name in Chain.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @classmethod
    def fitted(cls, data: Recording, choices: Tensor) -> "Chain":
        chain = cls(data.signals, data.period)
        chain.levels, chain.choices = data.excerpt().states.unique(dim=0), choices.clone()
        counts = choices.new_zeros(len(choices), len(chain.levels), len(chain.levels))
        for rows, _ in overlapping(data.chunks(), 1):
            places, (x, u) = steps_of(rows), chain.places(rows.states, rows.inputs)
            counts.index_put_((u[places], x[places], x[places + 1]), counts.new_ones(()), accumulate=True)
        chain.counts = sum(data.from_all_ranks([counts]), start=0 * counts)
        return chain

    @property
    def transitions(self) -> Tensor:
        """An input that was never tried at a state is taken to leave it as it is."""
        counts = self.counts + 1e-9 * torch.eye(len(self.levels))
        return counts / counts.sum(-1, keepdim=True)

    def places(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cdist(x, self.levels).argmin(1), torch.cdist(u, self.choices).argmin(1)

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return self.levels[torch.multinomial(self.counts.sum((0, 2)), count, True, generator=generator)]

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        state, choice = self.places(x.cpu(), u.cpu())
        return self.levels[torch.multinomial(self.transitions[choice, state], 1, generator=generator)[:, 0]].to(x)

    def describe(self) -> dict[str, Any]:
        return {"signals": asdict(self.signals), "period": self.period}


def is_finite_chain(data: Recording) -> bool:
    x = data.excerpt().states
    return not data.agents and torch.equal(x, x.round()) and len(x.unique(dim=0)) <= _MOST_STATES
