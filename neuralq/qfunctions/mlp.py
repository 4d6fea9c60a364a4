"""The neural Q-function."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neuralq import limits
from neuralq.data.recording import Recording
from neuralq.errors import InputError
from neuralq.memory.history import History
from neuralq.problem.minimiser import Dependence
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction, Terms
from neuralq.qfunctions.domain import Domain
from neuralq.qfunctions.own_module import call_own


class MLP(QFunction):
    """A network with heads J, F, S and a slack, so that H = c + E + u'F + u'Su/2 stays quadratic in u.

    E follows from the others. This is the family (25) in coordinates that stay well conditioned as the
    discount goes to zero. The network is float32; the scaling around it is float64.

    Args:
        problem, data: what is to be minimised, and the recording from which scales are taken.
        trunk: any module from the scaled state `[rows, n]` to features `[rows, d]`, in place of the layers.
        layers: the widths of the hidden layers. A smooth problem, with a smooth input and no limits,
            gets a small SiLU network by default, and any other a larger one with LayerNorm.
        history: for `outputs`, in place of the memory that is chosen.
        seed: of the initial weights.
    """

    def __init__(
        self,
        problem: Problem | Domain,
        data: Recording | None = None,
        trunk: nn.Module | None = None,
        *,
        layers: Sequence[int] | None = None,
        history: History | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(problem, data, history)
        domain = self.domain
        if domain.agents:
            raise InputError("Many agents learn with a linear basis. Use LinearQ.")
        self.smooth = not (domain.signals.hold or domain.inputs.limited or domain.inputs.finite)
        self.layers = None if trunk is not None else list(layers or self._default_layers())
        self.is_rough = not self.smooth
        self.m = domain.inputs.width
        self.sizes = [1, 1, self.m, self.m**2 * domain.learns_curvature]
        z = domain.scaling(domain.scaling.centre.expand(2, -1))
        # The weights are drawn on the CPU, so that a seed means the same on any device.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(int(seed))
            self.trunk = _layers(z.shape[-1], self.layers or [], self.smooth) if trunk is None else trunk
            sample = call_own(self.trunk.to(z.device), z)
            self.head = nn.Linear(sample.shape[-1], sum(self.sizes), dtype=sample.dtype)
            self.head.weight.mul_(0.1)
            self.head.bias.zero_()
        self.head.to(z.device)

    @property
    def is_small_and_smooth(self) -> bool:
        return self.smooth and sum(each.numel() for each in self.parameters()) <= 1200

    def features(self, x: Tensor) -> Tensor:
        z = self.domain.scaling(x)
        return call_own(self.trunk, z) if self.layers is None else self.trunk(z.to(self.head.weight.dtype))

    def value_of(self, x: Tensor) -> Tensor:
        return self._value(self.head(self.features(x)))

    def dependence(self, x: Tensor) -> Dependence:
        return self._dependence(x, self.head(self.features(x)))

    def parts(self, x: Tensor) -> tuple[Tensor, Dependence]:
        heads = self.head(self.features(x))
        return self._value(heads), self._dependence(x, heads)

    def terms(self, x: Tensor, u: Tensor, slack: bool = False) -> Terms:
        heads = self.head(self.features(x))
        dependence = self._dependence(x, heads)
        advantage = dependence.at(u) - dependence.least()[0]
        return Terms(
            self._value(heads),
            advantage,
            self.domain.cost_scale * heads[..., 1].to(x.dtype) if slack else None,
        )

    @torch.no_grad()
    def shift_value(self, amount: Tensor) -> None:
        self.head.bias[0] += amount / self.domain.value_scale

    @torch.no_grad()
    def close_slack(self, x: Tensor) -> None:
        self.head.weight[1] = self.head.bias[1] = 0

    def own_module(self) -> nn.Module | None:
        return self.trunk if self.layers is None else None

    def describe(self) -> dict[str, Any]:
        return {"name": "MLP", "layers": self.layers}

    def _default_layers(self) -> list[int]:
        if self.smooth and self.domain.size <= 4:
            return [24, 24]
        return [64] * (2 if self.domain.size <= 3 else 3)

    def _value(self, heads: Tensor) -> Tensor:
        return torch.addcmul(self.domain.floor, heads[..., 0].to(self.domain.floor.dtype), self.domain.value_scale)

    def _dependence(self, x: Tensor, heads: Tensor) -> Dependence:
        domain = self.domain
        _, _, F, raw = heads.split_with_sizes(self.sizes, -1)
        S = None
        if domain.learns_curvature:  # positive definite by construction
            if self.m == 1:
                S = nn.functional.softplus(raw).unsqueeze(-1)
            else:
                identity = torch.eye(self.m, dtype=raw.dtype, device=raw.device)
                factor = raw.unflatten(-1, (self.m, self.m)) + 0.8 * identity
                S = (factor[..., None, :] * factor[..., None, :, :]).sum(-1) + 1e-4 * identity
            S = S.to(x.dtype) * domain.curvature_scale
        dependence = domain.dependence(x, F.to(x.dtype) * domain.cost_scale, S, convex=True)
        return domain.steadied(dependence, lambda: self._value(heads))


def _layers(size: int, widths: Sequence[int], smooth: bool) -> nn.Sequential:
    if len(widths) > limits.LAYERS or not all(0 < width <= limits.LAYER_WIDTH for width in widths):
        raise InputError(f"Give at most {limits.LAYERS} layers, each from 1 to {limits.LAYER_WIDTH:,} wide.")
    weights = sum(before * after for before, after in itertools.pairwise([size, *widths]))
    limits.require_memory(40 * weights, f"Training a network of {weights:,} weights", "Use fewer or narrower layers")
    modules: list[nn.Module] = []
    for before, after in itertools.pairwise([size, *widths]):
        modules += [nn.Linear(before, after), *[nn.LayerNorm(after)] * (not smooth), nn.SiLU()]
    return nn.Sequential(*modules)
