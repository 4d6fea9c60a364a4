"""A frozen policy and its memory, as one pure step."""

import copy

from torch import Tensor, nn

from neuralq.qfunctions.base import QFunction


class Feedback(nn.Module):
    """The controller as a pure function: (reading, what its memory kept) to (input, what it keeps).

    A reading is the measurement, followed by any set points and disturbances.
    It holds a frozen copy of the Q-function, on the CPU.
    """

    def __init__(self, q: QFunction) -> None:
        super().__init__()
        self.q = copy.deepcopy(q).to("cpu").eval().requires_grad_(False)

    def forward(self, y: Tensor, kept: Tensor, limited: bool = True) -> tuple[Tensor, Tensor]:
        x, domain = self.state(y, kept), self.q.domain
        u = self.act(x, limited)
        return u, domain.memory.keep(x, u, kept, domain.cost.is_angle)

    def act(self, x: Tensor, limited: bool = True) -> Tensor:
        if self.q.domain.agents:
            return self.q.action(x[..., None, :], limited)[..., 0, :]
        return self.q.domain.input_for(x, self.q.action(x, limited), limited)

    def state(self, y: Tensor, kept: Tensor) -> Tensor:
        return self.q.domain.memory.state(y, kept, self.q.domain.cost.is_angle)

    def at_rest(self, y: Tensor, u: Tensor | None = None) -> Tensor:
        """What is kept of a plant that has stood still at `y`, by default under the input that holds it."""
        domain = self.q.domain
        if not domain.memory.depth:
            return y[..., :0]
        return domain.memory.at_rest(y, domain.holding(y) if u is None else u, domain.cost.is_angle)

    def hurried(self) -> "Feedback":
        """For many small calls. The copy never changes, and nn.Module's lookup of its parts takes a third of each."""
        for module in self.modules():
            vars(module).update(module._parameters, **module._buffers, **module._modules)
        return self
