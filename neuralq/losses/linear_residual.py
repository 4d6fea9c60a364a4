"""The one residual for a linear basis, as rows of a matrix that multiplies the weights."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from neuralq.data.rows import Rows
from neuralq.losses.filter import ResolventFilter
from neuralq.qfunctions.linear import LinearQ


class Instruments(Protocol):
    """Stand-ins for each row's state and input that are free of that row's sensor noise."""

    depth: int

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]: ...


class Equations(NamedTuple):
    """A row for each step. Rows that cross a gap are zero."""

    matrix: Tensor
    instruments: Tensor
    number: Tensor


class LinearResidual:
    """Turns a stream of chunks into δ = matrix @ w, carrying what it needs from one chunk to the next.

    In the convex form (34), w = (theta, value_weights, 1) in physical units. Otherwise δ is linearised
    about the current policy, and w = (1, value_weights, theta) as the module holds them. With `beta`,
    the rows pass through the resolvent filter, which gives the smoothed error of section II-C.
    """

    def __init__(
        self, q: LinearQ, *, convex: bool, beta: float | None = None, instruments: Instruments | None = None
    ) -> None:
        self.q, self.convex, self.instruments = q, convex, instruments
        self.filter = None if beta is None else ResolventFilter(beta, hold=True)
        self.tail: Rows | None = None

    @torch.no_grad()
    def __call__(self, chunk: Rows) -> Equations:
        domain = self.q.domain
        rows = chunk if self.tail is None else Rows.join([self.tail, chunk])
        steps, lead = domain.steps(rows), self.instruments.depth if self.instruments else 0
        self.tail = rows[max(0, len(rows) - steps.panel - lead) :]
        begin = max(0, len(rows) - len(chunk) - steps.panel)
        end = max(begin, len(rows) - steps.panel)
        usable = (steps.reach > 0) & (rows.ages() >= lead) if lead else steps.reach > 0
        windows = steps.windows(torch.arange(begin, end, device=rows.time.device))
        kept = usable[begin:end, None]
        value_weights, rate_weights = windows.value_weights * kept, windows.rate_weights * kept

        def total(weights: Tensor, columns: Tensor, nodes: range) -> Tensor:
            # A step's rows are consecutive, so slices do what would otherwise be a large gather.
            result = weights[:, 0, None] * columns[..., begin:end, :]
            for k in nodes:
                result.addcmul_(weights[:, k, None], columns[..., begin + k : end + k, :])
            return result

        every, inner = range(1, steps.panel + 1), range(1, 1 if steps.hold else 3)
        cost = (windows.costs * kept).sum(-1, keepdim=True)
        x, u = rows.states.to(domain.low.dtype), rows.inputs.to(domain.low.dtype)
        if self.convex:
            features = self.q.features(x).double()
            instruments = self.q.regressors(features, domain.inputs.encode(u))
            value = total(value_weights + steps.discount * rate_weights, features[..., self.q.value_part], every)
            cost = cost - total(rate_weights, domain.cost(x, u)[..., None], inner)
            matrix = torch.cat([total(-rate_weights, instruments, inner), value, cost], -1)
            if self.instruments:
                x, u = self.instruments(rows)
                instruments = self.q.regressors(self.q.features(x).double(), domain.inputs.encode(u))
            instruments = instruments[..., begin:end, :] * kept
        else:
            value, advantage = self.q.linearise(x, u)
            matrix = total(value_weights, value, every) - total(rate_weights, advantage, inner)
            matrix[..., :1] += cost
            instruments = matrix
        if self.filter is not None:
            matrix = self.filter.beta * self.filter(matrix, rows.time[begin:end], starts=rows.starts[begin:end])
        if (weight := self.q.weight(x[..., begin:end, :])) is not None:
            root = weight.sqrt()[..., None]
            matrix, instruments = root * matrix, root * instruments
        return Equations(matrix, instruments, rows.number[begin:end])
