"""The Q-function that is linear in its parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares
from neuralq.errors import InputError
from neuralq.memory.history import History
from neuralq.problem.minimiser import BoxDependence, Dependence
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction, Terms
from neuralq.qfunctions.bases import Basis, Custom, Polynomial, require_size
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.riccati import Quadratic


class LinearQ(QFunction):
    """H = c(x, u) + E(x) + u'F(x) + u'S(x)u/2 (25), (31), with E, F and S linear in `theta`.

    S is present for held inputs only. J is a combination of the basis with its own `value_weights`: the
    free G = λJ of the convex form (33). With `tied`, J is min H / λ instead, as in (26).

    For a recording of many agents the weights have its leading dimensions, and x is `[agents, rows, n]`.

    Args:
        problem, data: what is to be minimised, and the recording from which scales are taken.
        basis: `Polynomial`, `RBF`, `Indicators`, `Formulas`, or any module from the scaled state
            `[rows, n]` to features `[rows, d]`. The default is quadratic.
        history: for `outputs`, in place of the memory that is chosen.
    """

    pairs: Tensor
    pair_place: Tensor
    learning_rate, least_steps = 2e-2, 2000

    def __init__(
        self,
        problem: Problem | Domain,
        data: Recording | None = None,
        basis: nn.Module | None = None,
        *,
        tied: bool = False,
        history: History | None = None,
    ) -> None:
        basis = Polynomial(2) if basis is None else basis if isinstance(basis, Basis) else Custom(basis)
        super().__init__(problem, data, history, scale_inputs=basis.scaled)
        self.basis, self.tied = basis, tied
        self.is_quadratic, self.is_flexible = basis.is_quadratic, basis.is_flexible
        self.value_weights, self.theta = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.zeros(0))
        if data is not None:
            x = self.domain.excerpt(data).rows.states.flatten(0, -2)
            with torch.no_grad():
                basis.calibrate(x, self.domain)
            self.lay_out()

    def lay_out(self) -> None:
        """Size the weights to the calibrated basis, and set them to zero."""
        domain = self.domain
        with torch.no_grad():
            size = self.features(domain.scaling.centre.expand(2, -1)).shape[-1]
        self.value_part, self.gain_part, self.curvature_part = self.basis.parts(size)
        # A tied basis is exactly the user's terms, so it has no constant.
        self.level_part = slice(int(self.tied and not self.basis.scaled), self.value_part.stop)
        m = domain.inputs.width
        pairs = torch.triu_indices(m, m, device=domain.low.device)
        place = torch.zeros(m, m, dtype=torch.long, device=pairs.device)
        place[pairs[0], pairs[1]] = place[pairs[1], pairs[0]] = torch.arange(pairs.shape[1], device=pairs.device)
        self.register_buffer("pairs", pairs, persistent=False)
        self.register_buffer("pair_place", place, persistent=False)
        parts = [self.level_part, self.gain_part, self.curvature_part]
        self.heads = [1, m, pairs.shape[1] * domain.learns_curvature]
        self.sizes = [heads * (part.stop - part.start) for heads, part in zip(self.heads, parts, strict=True)]
        require_size(sum(self.sizes))
        self.value_weights = nn.Parameter(
            domain.low.new_zeros(*domain.agents, 0 if self.tied else self.value_part.stop)
        )
        self.theta = nn.Parameter(domain.low.new_zeros(*domain.agents, sum(self.sizes)))

    @property
    def kind(self) -> str:
        return self.basis.kind

    @property
    def is_fixed_basis(self) -> bool:
        return not any(each.requires_grad for each in self.basis.parameters())

    @property
    def units(self) -> tuple[Tensor | float, Tensor | float]:
        """What the weights of J and of H are multiplied by, so that they are of order one."""
        return (self.domain.value_scale, self.domain.cost_scale) if self.basis.scaled else (1.0, 1.0)

    def features(self, x: Tensor) -> Tensor:
        return self.basis(x, self.domain)

    def weight(self, x: Tensor) -> Tensor | None:
        given, own = super().weight(x), self.basis.weight(x, self.domain)
        return own if given is None else given if own is None else given * own

    def regressors(self, features: Tensor, v: Tensor) -> Tensor:
        """ψ(x, u) in H = c + θ·ψ (31), for the encoded input v."""
        features = features.expand(*v.shape[:-1], -1)
        columns = [
            features[..., self.level_part],
            (v[..., None] * features[..., None, self.gain_part]).flatten(-2),
        ]
        if self.domain.learns_curvature:
            i, j = self.pairs
            products = v[..., i] * v[..., j] / (1 + (i == j))
            columns.append((products[..., None] * features[..., None, self.curvature_part]).flatten(-2))
        return torch.cat(columns, -1)

    def respond(self, x: Tensor, features: Tensor, theta: Tensor) -> Dependence:
        """H's dependence on the input, for weights `theta` in physical units."""
        _, gain, curvature = theta.split(self.sizes, -1)
        F = features[..., self.gain_part] @ gain.unflatten(-1, (self.heads[1], -1)).mT
        if not self.domain.learns_curvature:
            return self.domain.dependence(x, F, None)
        used = features[..., self.curvature_part]
        if used.shape[-1] == 1 and used.dim() > 1:  # a constant S is factored once, not once for each row
            used = used[..., :1, :]
        S = used @ curvature.unflatten(-1, (self.heads[2], -1)).mT
        return self.domain.dependence(x, F, S[..., self.pair_place] if self.heads[2] > 1 else S[..., None])

    def level(self, features: Tensor, theta: Tensor) -> Tensor:
        """E(x), for weights `theta` in physical units."""
        return _combine(features[..., self.level_part], theta[..., : self.sizes[0]])

    def dependence(self, x: Tensor) -> Dependence:
        count = self.value_part.stop if len(self.domain.steadying) else self.gain_part.stop
        return self._dependence(x, self.basis.leading(x, self.domain, count))

    def _dependence(self, x: Tensor, features: Tensor) -> Dependence:
        return self.domain.steadied(
            self.respond(x, features, self.units[1] * self.theta), lambda: self._value(features)
        )

    def _value(self, features: Tensor) -> Tensor:
        return self.units[0] * _combine(features[..., self.value_part], self.value_weights)

    def value_of(self, x: Tensor) -> Tensor:
        if self.tied:
            return self.terms(x, self.domain.inputs.centre.expand(*x.shape[:-1], -1)).value
        value = self.basis.shortcut(x, self.domain, self.value_weights)
        return self._value(self.features(x)) if value is None else self.units[0] * value

    def terms(self, x: Tensor, u: Tensor, slack: bool = False) -> Terms:
        if not (self.tied or slack) and (value := self.basis.shortcut(x, self.domain, self.value_weights)) is not None:
            dependence = self.dependence(x)
            return Terms(self.units[0] * value, dependence.at(u) - dependence.least()[0], None)
        features, theta = self.features(x), self.units[1] * self.theta
        dependence = self._dependence(x, features)
        least, _ = dependence.least()
        advantage = dependence.at(u) - least
        if self.tied or slack:
            least = least + self.level(features, theta) + self.domain.cost(x, self.domain.inputs.centre)
        if self.tied:
            return Terms(least / self.problem.value_rate, advantage, None)
        value = self._value(features)
        return Terms(value, advantage, least - self.problem.discount * value if slack else None)

    def linearise(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """J and A as rows that multiply (1, value_weights, theta). Exact while the policy stays as it is."""
        features = self.features(x)
        cost, (value_unit, unit) = self.domain.cost, self.units
        best = self.respond(x, features, unit * self.theta).policy()
        at_u, at_best = (
            torch.cat(
                [cost(x, each)[..., None], unit * self.regressors(features, self.domain.inputs.encode(each))],
                -1,
            )
            for each in (u, best)
        )
        if self.tied:
            return at_best / self.problem.value_rate, at_u - at_best
        value = nn.functional.pad(value_unit * features[..., self.value_part], (1, self.theta.shape[-1]))
        advantage = at_u - at_best
        gap = torch.zeros_like(features[..., self.value_part])
        return value, torch.cat([advantage[..., :1], gap, advantage[..., 1:]], -1)

    @torch.no_grad()
    def assign(self, value_weights: Tensor, theta: Tensor) -> None:
        """Set the weights, given in physical units."""
        self.value_weights.copy_(value_weights / self.units[0])
        self.theta.copy_(theta / self.units[1])

    @torch.no_grad()
    def adopt(self, optimum: Quadratic, origin: Tensor) -> None:
        """Set the weights of a quadratic basis to give this J and A, with no slack. `origin` is (x, u)."""
        domain, inputs, m = self.domain, self.domain.inputs, self.domain.inputs.width
        value, best, curvature, origin = (each.to(self.theta) for each in (*vars(optimum).values(), origin))
        known = domain.cost.input_terms(origin[:-m], inputs)[1]
        curvature = 2 * curvature * inputs.scale * inputs.scale[:, None] if domain.learns_curvature else known

        def heads(x: Tensor) -> Tensor:
            """J, E and F."""
            point = nn.functional.pad(x - origin[:-m], (1, 0), value=1)
            J, v = ((point @ value) * point).sum(-1), inputs.encode(origin[-m:] + point @ best.T)
            slope = -v @ curvature
            E = self.problem.discount * J - domain.cost(x, inputs.centre) - (slope * v).sum(-1) / 2
            return torch.cat([J[..., None], E[..., None], slope - domain.cost.input_terms(x, inputs)[0]], -1)

        weights = self.basis.quadratic_weights(heads, domain)
        S = (curvature - known)[self.pairs[0], self.pairs[1]][: self.sizes[2]]
        self.assign(weights[:, 0], torch.cat([weights[:, 1], weights[self.gain_part, 2:].T.flatten(), S]))

    @torch.no_grad()
    def imitate(self, teacher: QFunction, x: Tensor) -> bool:
        if self.tied or not self.is_fixed_basis:
            return False
        inputs, features, wanted = self.domain.inputs, self.features(x), teacher.dependence(x)
        assert isinstance(wanted, BoxDependence)
        slope, curvature = self.domain.cost.input_terms(x, inputs)
        S = (wanted.curvature - curvature).expand(len(x), -1, -1)[:, self.pairs[0], self.pairs[1]]
        targets = [teacher.value_of(x)[:, None], wanted.slope - slope, S]
        parts = [self.value_part, self.gain_part, self.curvature_part]
        J, F, S = (least_squares(features[:, part], each, 1e-10) for part, each in zip(parts, targets, strict=True))
        self.assign(J[:, 0], torch.cat([J.new_zeros(self.sizes[0]), F.T.flatten(), S.T.flatten()]))
        self.close_slack(x)
        return True

    @torch.no_grad()
    def shift_value(self, amount: Tensor) -> None:
        if not self.tied:
            constant = self.features(self.domain.scaling.centre[None])[0, 0]
            self.value_weights[..., 0] += amount / (self.units[0] * constant)

    @torch.no_grad()
    def close_slack(self, x: Tensor) -> None:
        slack = self.terms(x, self.domain.inputs.centre.expand(len(x), -1), slack=True).slack
        if slack is not None:
            correction = least_squares(self.features(x)[:, self.level_part], slack[..., None])
            self.theta[..., : self.sizes[0]] -= correction[..., 0] / self.units[1]

    @torch.no_grad()
    def gain(self) -> tuple[Tensor, Tensor] | None:
        if self.domain.inputs.finite:
            return None
        origin, n = self.domain.scaling.middle(), len(self.domain.low)
        steps = torch.ones_like(origin)
        steps[:n] = ((self.domain.high - self.domain.low) / 4).where(self.domain.high > self.domain.low, 1)
        # The last points check that the policy is linear.
        checks = torch.linspace(-1.9, 1.7, 5 * len(origin)).to(origin).reshape(-1, 5).T.cos().mul(7).sin()
        moves = torch.cat([0 * origin[None], torch.diag(steps), checks * steps])
        x = origin + moves
        u = self.dependence(x).policy(False)
        K = (u[..., :1, :] - u[..., 1 : len(steps) + 1, :]).mT / steps
        if not (u - u[..., :1, :] + moves @ K.mT).abs().max() <= 1e3 * torch.finfo(u.dtype).eps ** 0.75 * u.abs().max():
            return None
        return K, u[..., 0, :] + K @ origin

    def equation(self, digits: int = 8) -> str:
        from neuralq.qfunctions.equation import policy_equation

        if self.domain.agents:
            raise InputError("Each agent has its own policy. Read q.gain() instead.")
        return (
            super().equation() if self.domain.actions != self.domain.signals.inputs else policy_equation(self, digits)
        )

    def own_module(self) -> nn.Module | None:
        return self.basis.own_module()

    def describe(self) -> dict[str, Any]:
        return {"name": "LinearQ", "tied": self.tied, "basis": self.basis.describe()}


def _combine(features: Tensor, weights: Tensor) -> Tensor:
    return features @ weights if weights.dim() == 1 else (features @ weights[..., None]).squeeze(-1)
