"""A problem of moves on a surrogate, with each signal counted in its logged spread."""

import math
from functools import cached_property

import torch
from torch import Tensor

from neuralq.data.motion import change
from neuralq.errors import InputError
from neuralq.problem.move_cost import MoveCost
from neuralq.surrogates import riccati
from neuralq.surrogates.fitting import Identified
from neuralq.surrogates.sums import steps_of
from neuralq.tracking.increments import Increments
from neuralq.tracking.points import Point, Points
from neuralq.tracking.tuning import Goal

_BACK_OFF = 2.0  # from a limit, in deviations of the sensor's noise
_TRACE = 1e-6  # of the charge on an input: a move must cost something of itself


class Setting:
    """`cost` must have been located.

    Attributes:
        y, u, d: the spreads of the measurements, the inputs and the disturbances.
        tracked, guarded, watched: the measurements that have set points; limits; and set points or else a cost.
        trace: what `goal` adds to the stated weight on each move.
    """

    def __init__(self, identified: Identified, cost: MoveCost) -> None:
        self.identified, self.cost, self.problem = identified, cost, cost.problem
        self.model = model = identified.surrogate
        self.n, self.m = n, m = model.n, len(model.signals.inputs)
        self.y, (self.u, self.d) = model.spread[:n], model.spread[-len(model.inputs) :].tensor_split([m])
        self.tracked = cost.tracked
        self.guarded = [i for i, name in enumerate(model.states) if name in self.problem.limits]
        form = self._form()
        self.trace = _TRACE * (form.diagonal()[n : n + m] + form.diagonal()[-m:])
        self.goal = Goal(self.tracked, form + torch.diag(torch.nn.functional.pad(self.trace, (2 * n + m, 0))))
        charged = form.diagonal()[:n] > 1e-9 * form.diagonal().max()
        self.watched = self.tracked or charged.nonzero()[:, 0].tolist() or [0]
        self.points = Points(identified, self.watched)

    @property
    def noise(self) -> Tensor:
        """The deviation of each reading's."""
        return self.model.scatter.norm(dim=0).hypot(self.model.sensor)

    @cached_property
    def sensor(self) -> Tensor:
        """The same in spreads, and never quite zero, as an observer needs."""
        model, rows = self.model, self.identified.rows
        motion = change(rows, steps_of(rows), 1, model.is_angle).square().mean(0).sqrt()
        return self.noise.hypot(1e-4 * motion + 1e-9 * self.y) / self.y

    @cached_property
    def box(self) -> Tensor:
        """The inputs' lowest, highest and largest move, in their own units."""
        return self.u.new_tensor(self.problem.box(self.model.signals.inputs, self.model.period))

    @cached_property
    def limits(self) -> Tensor:
        """Of each measurement, in its own units, drawn in so that noise does not carry it across."""
        limits = self.y.new_tensor(
            [self.problem.limits.get(name, (-math.inf, math.inf)) for name in self.model.states]
        ).T
        margin = (_BACK_OFF * self.noise).minimum((limits[1] - limits[0]) / 8)
        return limits + margin * limits.new_tensor([[1], [-1]])

    @cached_property
    def rest(self) -> Tensor:
        """The inputs that hold y still, as result[0] + y @ result[1:]. A drift hides this in the surrogate itself."""
        n, m, tracked, middle = self.n, self.m, self.tracked, self.points.middle
        if not tracked or len(self.points.along) > 1:
            return self.model.holding()[:, :m]
        slope = self.u.new_zeros(n, m)
        shifts = Increments.of(middle.lean, m, self.model.rows).unsettled(tracked)[n:, : len(tracked)]
        slope[tracked] = shifts.T * self.u / self.y[tracked, None]
        return torch.cat([(middle.level[n : n + m] - middle.level[:n] @ slope)[None], slope])

    @property
    def is_quadratic(self) -> bool:
        """Whether the cost is. Any other is taken for the quadratic that matches it near its least value."""
        return bool((self._form(1.0) - self._form()).norm() <= 1e-3 * self._form().norm())

    def response(self, point: Point, frequency: float) -> Tensor:
        """Of the lean model, from the inputs to the measurements in their own units."""
        return point.lean.response(torch.exp(1j * self.u.new_tensor([frequency])))[0, 0, :, : self.m]

    def _form(self, reach: float = 0.25) -> Tensor:
        cost, period, n, m = self.cost, self.model.period, self.n, self.m
        scales = torch.cat([self.y, self.u, self.y / period, self.u / period])
        places = torch.tensor([*range(n + m), *range(n + m + len(self.tracked), len(cost.base))])
        spreading = torch.eye(len(cost.base), dtype=scales.dtype)[places] * scales[:, None]
        nudges = scales.new_tensor([reach, reach / 5]).repeat_interleave(n + m)
        form = riccati.quadratic_form(lambda a: cost.stated(cost.base + a @ spreading), 0 * scales, nudges)[1:, 1:]
        values, vectors = torch.linalg.eigh(form)
        effort = form[n : n + m, n : n + m] + form[-m:, -m:]
        if self.problem.states_cost and not torch.linalg.eigvalsh(effort)[0] > 1e-14 * values[-1]:
            raise InputError(
                "The cost must be strictly convex in every input or its rate. Add a term such as "
                f"0.1*rate({self.model.inputs[0]})**2 for each input"
                + (", or leave the cost out." if self.tracked else ".")
            )
        return form if values[0] >= -1e-9 * values[-1] else vectors * values.clamp(min=1e-9 * values[-1]) @ vectors.T
