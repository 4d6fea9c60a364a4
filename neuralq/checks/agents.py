"""Many agents on one clock: a small linear surrogate for each, fitted and checked as one batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuralq.checks.check import Check, Finding
from neuralq.data.recording import Recording
from neuralq.data.regression import least_squares, thin, with_constant
from neuralq.qfunctions.base import QFunction
from neuralq.surrogates import riccati
from neuralq.surrogates.holding import as_held
from neuralq.surrogates.robustness import MOST_DOUBT
from neuralq.surrogates.sums import Sums, steps_of


@dataclass(frozen=True)
class Population:
    """For each agent: the doubt on its gain, beside the gain; its loop's growth in a row; and the gains supported."""

    doubt: Tensor
    growth: Tensor
    gains: Tensor
    rows: int

    @staticmethod
    @torch.no_grad()
    def under(q: QFunction, data: Recording) -> "Population":
        domain = q.domain
        rows = as_held(domain.excerpt(data).rows, data.signals.hold)
        places, m = steps_of(rows), len(domain.signals.inputs)
        x, u = rows.states[..., places, :], rows.inputs[..., places, :]
        centre, size = torch.cat([domain.scaling.centre, domain.inputs.centre]), x.shape[-1]
        columns, moved = with_constant(torch.cat([x, u], -1) - centre), rows.states[..., places + 1, :] - x
        drift, A, B = Sums.of(columns, moved).solve().mT.split([1, size, m], -1)
        A = A + torch.eye(size)
        spread = torch.cat([x.flatten(0, -2).std(0), domain.inputs.scale])
        rate = riccati.quadratic_form(
            lambda point: domain.cost(point[..., :size], point[..., size:]), centre, spread / 4
        )
        exposure = domain.problem.discount * domain.period
        gains = -riccati.held_optimum(
            riccati.joint_step(A, B, drift[..., 0]), rate.cpu(), exposure, domain.period, m
        ).best[..., 1:]
        some = x[..., thin(x.shape[-2], 256), :]
        own = -least_squares(with_constant(some - centre[:size]), q.dependence(some).policy(False))[..., 1:, :].mT.cpu()
        scale = (spread[:size] / spread[size:, None]).cpu()
        errors = ((gains[1:] - own) * scale).square().sum((-1, -2)).mean(0).sqrt()
        loops = (A[0] - B[0] @ own).nan_to_num(2, 2, 2)
        growth = torch.linalg.eigvals(loops).abs().amax(-1).log()
        return Population(
            (errors / (gains[0] * scale).norm(dim=(-1, -2))).nan_to_num(math.inf), growth, gains, len(rows)
        )

    @property
    def unstable(self) -> Tensor:
        """A mode that the log is too short to tell from a pole at 1 is let pass."""
        return ~(self.growth <= 3 / self.rows)

    @property
    def unidentified(self) -> Tensor:
        return (self.doubt > MOST_DOUBT) | self.unstable

    def finding(self, cost: float, period: float) -> Finding:
        """Agents with no policy do nothing, which must leave their plants stable too."""
        checks = [
            Check.at_most(
                "loop is known",
                float(self.doubt.min()),
                MOST_DOUBT,
                "No agent's policy is identified by the data. Record for longer, with a larger input for each.",
            ),
            Check.at_most(
                "stable",
                float(self.growth.max()) / period,
                3 / (self.rows * period),
                f"The closed loop of {int(self.unstable.sum())} of the agents is unstable. Record for longer, with "
                "a larger input, or use a smaller discount.",
            ),
        ]
        return Finding(checks, cost=cost, policy_spread=float(self.doubt.median()), supported_gains=self.gains)
