"""One loss, or many alike as one batch: the thing that an optimizer steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from neuralq.data.windows import Windows
from neuralq.losses.objectives import Loss
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.linear import LinearQ


class Single:
    def __init__(self, loss: Loss) -> None:
        self.loss, self.can_replay = loss, not callable(loss.q.problem.cost)
        self.parameters: list[Tensor] = [each for each in loss.q.parameters() if each.requires_grad]

    def terms(self, windows: Windows, trains: bool) -> dict[str, Tensor]:
        with self.loss.mode(trains):
            return self.loss.evaluate(windows)

    def follow(self, updates: int) -> None:
        self.loss.follow(updates)

    def tensors(self) -> dict[str, Tensor]:
        """All that training changes."""
        return {name: value for name, value in self.loss.state_dict().items() if ".domain." not in name}

    def write_back(self) -> None:
        """Bring the Q-functions up to date."""


class Population:
    """Losses that differ only in their tensors, which gain a leading dimension under `torch.vmap`."""

    def __init__(self, losses: Sequence[Loss]) -> None:
        self.losses, self.first = losses, _Terms(losses[0])
        self.can_replay = not callable(losses[0].q.problem.cost)
        self.stacked, self.constants = stacked([_Terms(loss) for loss in losses])
        self.parameters = [each for each in self.stacked.values() if each.requires_grad]

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        if (loss := self.losses[0]).target is not None:
            names = [name for name in self.stacked if name.startswith("loss.target.")]
            followed = [self.stacked[name.replace(".target.", ".q.", 1)] for name in names]
            torch._foreach_lerp_([self.stacked[name] for name in names], followed, loss.share(updates))

    def terms(self, windows: Windows, trains: bool) -> dict[str, Tensor]:
        def member(tensors: dict[str, Tensor], costs: Tensor) -> dict[str, Tensor]:
            own = Windows(**vars(windows) | {"costs": costs})
            return torch.func.functional_call(self.first, tensors, (own,), tie_weights=False)

        with self.losses[0].mode(trains):
            return torch.vmap(member, randomness="different")(self.stacked | self.constants, windows.costs)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.stacked.items()}

    @torch.no_grad()
    def write_back(self) -> None:
        for i, loss in enumerate(self.losses):
            for name, parameter in loss.q.named_parameters(prefix="loss.q"):
                parameter.copy_(self.stacked[name][i])


class _Terms(nn.Module):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, windows: Windows) -> dict[str, Tensor]:
        return self.loss.evaluate(windows)


def stacked(modules: Sequence[nn.Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Along a new first dimension: their parameters, and those buffers in which they differ."""
    members = [dict(each.named_parameters()) for each in modules]
    parameters = {
        name: torch.stack([member[name].detach() for member in members]).requires_grad_(value.requires_grad)
        for name, value in members[0].items()
    }
    buffers = [dict(each.named_buffers()) for each in modules]
    differing = {
        name: torch.stack([member[name] for member in buffers])
        for name, value in buffers[0].items()
        if not all(member[name] is value or torch.equal(member[name], value) for member in buffers)
    }
    return parameters, differing


def are_alike(qs: Sequence[QFunction]) -> bool:
    """Whether they differ in their tensors alone. A cost that is separable enters training only through those."""

    def shape(q: QFunction) -> object:
        domain, problem = q.domain.describe(), q.domain.describe()["problem"]
        if q.domain.cost.separable and not isinstance(q, LinearQ) and not q.domain.inputs.finite:
            problem |= dict.fromkeys(["cost", "Q", "R"])
        return q.describe(), domain | {"problem": problem}, [each.shape for each in q.state_dict().values()]

    if any(not q.is_fixed_basis and (module := q.own_module()) is not None and list(module.buffers()) for q in qs):
        return False  # vmap cannot keep running statistics
    first, memory = shape(qs[0]), qs[0].domain.memory  # the windows hold one memory's states
    return len(qs) > 1 and all(shape(q) == first and q.domain.memory.is_like(memory) for q in qs)
