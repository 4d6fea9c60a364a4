"""What all Q-functions share: H = λJ + A, built from a few heads and the exact minimiser."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.memory.history import History
from neuralq.problem.minimiser import Dependence
from neuralq.problem.problem import Problem
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.move_domain import domain_for

if TYPE_CHECKING:
    from neuralq.control.controller import Controller


class Terms(NamedTuple):
    """J(x); the advantage A(x, u) = H - min H; and the slack s(x) of the convex form (33), if asked for."""

    value: Tensor
    advantage: Tensor
    slack: Tensor | None


class QFunction(nn.Module):
    """H(x, u) = c(x, u) + dJ/dt (5), as λJ(x) + A(x, u), with λ the discount or 1/ϱ for total cost.

    Methods take batched tensors in physical units, with the signals in the recording's order. Where
    only outputs are measured, x also holds what the controller remembers: `q.names` lists its entries.
    With set points, rates, disturbances or limits on measured signals, u is the input's change since the last row.

    Attributes:
        is_quadratic: whether it is a linear plant's, and so solved as if the input had no limits.
        is_solved: whether its weights come from the surrogate, and cannot be trained.
        tied: whether J is min H / λ, with no weights of its own.
        learning_rate, least_steps: what minibatches need of it; the latter where no limit hides an error.
        is_flexible: as for a basis.
        is_rough: whether it cannot be right everywhere, so that its residual is best taken relative to J.
    """

    is_quadratic = False
    is_solved = False
    tied = False
    learning_rate, least_steps = 1e-2, 4000
    is_flexible = True
    is_rough = False

    def __init__(
        self,
        problem: Problem | Domain,
        data: Recording | None,
        history: History | None,
        scale_inputs: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(problem, Domain):
            self.domain = problem
        elif data is None:
            raise InputError(f"A Q-function takes its scales from data. Call {type(self).__name__}(problem, data).")
        else:
            self.domain = domain_for(problem, data, history, scale_inputs)

    @property
    def problem(self) -> Problem:
        return self.domain.problem

    @property
    def names(self) -> list[str]:
        return self.domain.names

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        """H(x, u)."""
        value, advantage, _ = self.terms(self._checked(x, self.names), self._checked(u, self.domain.signals.inputs))
        return _like(self.problem.value_rate * self.domain.levelled(value) + advantage, x)

    def value(self, x: Tensor) -> Tensor:
        """J(x) = min H / λ."""
        return _like(self.domain.levelled(self.value_of(self._checked(x, self.names))), x)

    def policy(self, x: Tensor) -> Tensor:
        """The input that minimises H(x, ·) over the input set (11)."""
        return _like(self.action(self._checked(x, self.names)), x)

    def costate(self, x: Tensor) -> Tensor:
        """∇J(x), the costate of Pontryagin's Minimum Principle."""
        if isinstance(x, Tensor) and torch.func.debug_unwrap(x) is not x:  # under vmap, jacrev and their like
            return torch.func.grad(lambda state: self.value(state).sum())(x)
        differentiable = torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            state = self._checked(x, self.names)
            state = state if differentiable else state.detach().clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self.value(state).sum(), state, create_graph=differentiable)
        return _like(gradient, x)

    def controller(self) -> "Controller":
        """A copy of the policy for a control loop: NumPy in and out, with its own memory."""
        from neuralq.control.controller import Controller

        return Controller(self)

    def is_finite(self) -> bool:
        """False once learning has diverged."""
        return all(each.isfinite().all() for each in self.parameters())

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def is_fixed_basis(self) -> bool:
        """Whether H is linear in all that is trained."""
        return False

    @property
    def is_small_and_smooth(self) -> bool:
        """Whether minibatches are worth finishing with Levenberg-Marquardt."""
        return False

    def gain(self) -> tuple[Tensor, Tensor] | None:
        """K and the offset in u = -Kx + offset, before any limits; None if the policy is not linear."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether the policy is, before any limits."""
        return self.gain() is not None

    def equation(self, digits: int = 8) -> str:
        """The controller as lines of arithmetic in the recording's names, to be worked out in order at each row."""
        raise InputError("This controller has no short equation. Export it as C, with nq.export_c or --c.")

    def own_module(self) -> nn.Module | None:
        """The part that a checkpoint holds the weights of, but not the code."""
        return None

    def terms(self, x: Tensor, u: Tensor, slack: bool = False) -> Terms:
        """What the Bellman residual is made of."""
        value, dependence = self.parts(x)
        return Terms(value, dependence.at(u) - dependence.least()[0], None)

    def action(self, x: Tensor, limited: bool = True) -> Tensor:
        return self.domain.policy(self.dependence, x, limited)

    def value_of(self, x: Tensor) -> Tensor:
        """J as it was learned, which is the one that agrees with A."""
        raise NotImplementedError

    def dependence(self, x: Tensor) -> Dependence:
        raise NotImplementedError

    def parts(self, x: Tensor) -> tuple[Tensor, Dependence]:
        """Both at once."""
        return self.value_of(x), self.dependence(x)

    def weight(self, x: Tensor) -> Tensor | None:
        """The state weighting of the losses (section V), if there is one."""
        return self.domain.cost.weight(x) / self.domain.mean_weight if self.problem.weight else None

    def features(self, x: Tensor) -> Tensor:
        """The functions of the state in which H is linear."""
        raise NotImplementedError

    def shift_value(self, amount: Tensor) -> None:
        """Add a constant to J, which leaves the policy as it is."""
        raise NotImplementedError

    def imitate(self, teacher: "QFunction", x: Tensor) -> bool:
        """Take the weights that come nearest to another's J and H at these states, if least squares can give them."""
        return False

    def close_slack(self, x: Tensor) -> None:
        """Make the slack as nearly zero at these states as it can be, leaving J and the policy as they are."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The constructor's settings, as JSON."""
        raise NotImplementedError

    def _checked(self, values: Any, names: Any) -> Tensor:
        like = self.domain.cost_scale
        tensor = torch.as_tensor(values, dtype=like.dtype, device=like.device)
        if tensor.shape[-1:] != (len(names),):
            raise InputError(
                f"Got a tensor of shape {tuple(tensor.shape)}, but its last dimension must hold {', '.join(names)}."
            )
        return tensor


def _like(result: Tensor, given: Any) -> Tensor:
    return result.to(given.dtype) if isinstance(given, Tensor) and given.is_floating_point() else result


def uncompiled(module: Any) -> Any:
    """What `torch.compile` wrapped."""
    return getattr(module, "_orig_mod", module)
