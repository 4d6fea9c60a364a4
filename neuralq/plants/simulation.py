"""Integrating a plant and its excitation, a batch of trajectories at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchdiffeq import odeint

from neuralq import limits
from neuralq.data.recording import Recording
from neuralq.data.rows import Rows
from neuralq.errors import InputError
from neuralq.plants.excitation import Excitation, RandomSteps
from neuralq.plants.plant import Plant, SampledPlant
from neuralq.plants.python_control import as_plant
from neuralq.plants.rollout import roll_out

Field = Callable[[Tensor], Tensor]
_CHECK_EVERY = 25
_MANY_SUBSTEPS, _MOST_SUBSTEPS, _GROSS = 128, 4096, 3e-5
_SHARE_OF_NOISE = 1e-5  # an error that is lost in what the noise does in a period
_ESCAPED = (
    "The simulation ran off to infinity. Log an unstable plant under feedback, "
    "or in shorter trajectories with a smaller excitation. A very stiff plant needs a shorter period."
)


def simulate(
    plant: Plant,
    excitation: Excitation | None = None,
    *,
    duration: float,
    period: float | None = None,
    trajectories: int = 1,
    start: Any = None,
    feedback: Field | None = None,
    hold: bool | None = None,
    seed: int = 0,
    tolerance: float = 1e-8,
    device: str | torch.device = "cpu",
) -> Recording:
    """Record a plant under u = feedback(x) + excitation (15), clipped to the plant's limits.

    Args:
        plant: a `Plant`, or a python-control system.
        excitation: by default, a uniform random input within the plant's limits, or within ±1.
        duration, period: of each trajectory, and between its rows.
        start: the first state, or one for each trajectory. By default the plant draws them.
        hold: hold the input from row to row. By default, only if the excitation jumps.
        tolerance: the relative error allowed in each step of the integration.
    """
    plant = as_plant(plant)
    if excitation is None:
        excitation = RandomSteps(*plant.usual_inputs())
    if hold is None:
        hold = excitation.jumps or isinstance(plant, SampledPlant)
    period = plant.period if period is None else period
    if not (period > 0 and duration >= period and trajectories > 0):
        raise InputError("Give a positive period, a duration at least as long, and one trajectory or more.")
    generator = torch.Generator().manual_seed(int(seed))
    if trajectories * duration / period > limits.SIMULATED_ROWS:
        raise InputError(
            f"This would simulate over {limits.SIMULATED_ROWS:,} rows. Shorten it, or lengthen the period."
        )
    row = 8 * (3 * len(plant.states) + 3 * len(plant.inputs) + 3)  # bytes, with the copies on the way
    limits.require_memory(row * trajectories * duration / period, "This simulation", "Shorten it")
    if start is None:
        x = plant.initial(trajectories, generator)
    else:
        x = torch.as_tensor(start, dtype=torch.float64)
        x = plant.starting_at(x.expand(trajectories, -1) if x.dim() == 1 else torch.atleast_2d(x))
    system = System(plant, excitation, feedback, x.to(device), generator, tolerance)
    states, inputs = system.run(round(duration / period), period, hold)
    if not states.isfinite().all():
        raise InputError(_ESCAPED)
    # Nothing here needs cleaning, and a state that is seldom visited is no bad reading.
    place = torch.arange(states.shape[1]).repeat(len(states))
    rows = Rows(period * place.double(), states.flatten(0, 1).cpu(), inputs.flatten(0, 1).cpu(), place == 0, place)
    return Recording(plant.named(hold), [[rows]])


def input_bounds(plant: Plant) -> Tensor:
    """`[2, m]`: the lowest and highest of each input."""
    return torch.tensor([plant.limits.get(name, (-math.inf, math.inf)) for name in plant.inputs], dtype=torch.float64).T


class System:
    """A plant, its excitation and its feedback, as one autonomous process (x, ξ)."""

    def __init__(
        self,
        plant: Plant,
        excitation: Excitation | None,
        feedback: Field | None,
        x: Tensor,
        generator: torch.Generator,
        tolerance: float = 1e-8,
    ) -> None:
        self.plant, self.excitation, self.feedback = plant, excitation, feedback
        self.generator, self.tolerance = generator, tolerance
        self.bounds, self.n = input_bounds(plant).to(x), x.shape[-1]
        xi = excitation.initial(len(x), generator).to(x) if excitation else x[:, :0]
        if excitation and excitation.output(xi).shape[-1] != len(plant.inputs):
            raise InputError(
                f"The excitation drives {excitation.output(xi).shape[-1]} inputs, but the plant has "
                f"{', '.join(plant.inputs)}. Give it frequencies or bounds for each."
            )
        self.start, self.substeps, self.taken = torch.cat([x, xi], -1), 1, 0
        self.most = _MOST_SUBSTEPS
        noise = torch.as_tensor(plant.noise, dtype=x.dtype).to(x).expand(self.n)
        self.noise = torch.cat([noise, x.new_zeros(xi.shape[-1])]) if noise.any() else noise[:0]

    @torch.no_grad()
    def run(self, steps: int, period: float, hold: bool) -> tuple[Tensor, Tensor]:
        """States and inputs, each `[trajectories, steps + 1, ·]`."""
        if hold:
            path, inputs = self._held(steps, period)
        elif isinstance(self.plant, SampledPlant) or (self.excitation and self.excitation.jumps):
            raise InputError("An input that jumps, or a plant in discrete time, needs hold = true.")
        else:
            path = self._smooth(steps, period)
            inputs = self._input(path.flatten(0, 1)).unflatten(0, path.shape[:2])
        return self.plant.measure(path[..., : self.n]).transpose(0, 1), inputs.transpose(0, 1)

    def _input(self, y: Tensor) -> Tensor:
        u = self.excitation.output(y[:, self.n :]) if self.excitation else y.new_zeros(len(y), len(self.plant.inputs))
        if self.feedback is not None:
            u = u + torch.as_tensor(self.feedback(self.plant.measure(y[:, : self.n]))).to(y)
        return u.clamp(*self.bounds) if self.plant.limits else u

    def _field(self, y: Tensor, u: Tensor) -> Tensor:
        x = y[:, : self.n]
        dx = torch.zeros_like(x) if isinstance(self.plant, SampledPlant) else self.plant(x, u)
        return torch.cat([dx, self.excitation(y[:, self.n :])], -1) if self.excitation else dx

    def _smooth(self, steps: int, period: float) -> Tensor:
        def field(y: Tensor) -> Tensor:
            return self._field(y, self._input(y))

        if len(self.noise):
            path = [self.start]
            for _ in range(steps):
                path.append(self._advance(field, path[-1], period))
            return torch.stack(path)
        # The default norm averages over the batch, which would let one trajectory's error hide.
        options = {"norm": lambda error: error.abs().max(), "max_num_steps": 20_000}
        try:
            return odeint(
                lambda _, y: field(y),
                self.start,
                period * torch.arange(steps + 1).to(self.start),
                rtol=self.tolerance,
                atol=self.tolerance / 10,
                options=options,
            )
        except AssertionError:  # how torchdiffeq reports a step that underflows
            raise InputError(_ESCAPED) from None

    def step(self, y: Tensor, u: Tensor, period: float) -> Tensor:
        """y = (x, ξ) after a period for which the input is held."""
        flows = self.excitation or not isinstance(self.plant, SampledPlant)
        after = self._advance(lambda y: self._field(y, u), y, period) if flows else y
        if isinstance(self.plant, SampledPlant):
            x = y[:, : self.n]
            for _ in range(self.plant.steps_in(period)):
                x = self.plant.step(x, u, self.generator)
            after = torch.cat([x, after[:, self.n :]], 1)
        if self.excitation and self.excitation.jumps:
            after[:, self.n :] = self.excitation.jump(after[:, self.n :], period, self.generator)
        return after

    def law(self, y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        return self._input(y), kept

    def _held(self, steps: int, period: float) -> tuple[Tensor, Tensor]:
        path, inputs, _ = roll_out(self.law, lambda y, u: self.step(y, u, period), self.start, self.start, steps)
        return path, torch.cat([inputs, inputs[-1:]])

    def _advance(self, field: Field, y: Tensor, period: float) -> Tensor:
        """y a period later by Runge-Kutta, in as many substeps as the tolerance was last found to need.

        Noise is a force that is drawn afresh for each substep. So it meets the same control of the error, and as
        the substeps shorten it becomes the diffusion (Wong and Zakai).
        """
        pieces, is_noisy = self.substeps, len(self.noise) > 0
        if is_noisy:
            draws = torch.randn(pieces, *y.shape, generator=self.generator, dtype=y.dtype).to(y)
            forces = draws * self.noise * math.sqrt(pieces / period)

        def integrate(substeps: int) -> Tensor:
            grid = torch.linspace(0, period, substeps + 1, dtype=y.dtype, device=y.device)
            if not is_noisy:
                return odeint(lambda _, y: field(y), y, grid, method="rk4")[-1]
            end = y
            for force in forces:
                end = odeint(partial(_forced, field, force), end, grid[: substeps // pieces + 1], method="rk4")[-1]
            return end

        after, is_due = integrate(pieces), self.taken % _CHECK_EVERY == 0
        while is_due and self.substeps < self.most and y.isfinite().all():
            coarse, after = after, integrate(2 * self.substeps)
            # Friction and other jumps never meet the tolerance, so at last only a gross error counts.
            tolerance = self.tolerance if self.substeps < _MANY_SUBSTEPS else max(self.tolerance, _GROSS)
            allowed = 2 * tolerance * after.abs().amax(0) + 1e-15
            if is_noisy:
                allowed = allowed + _SHARE_OF_NOISE * self.noise.abs() * math.sqrt(period)
            if ((after - coarse).abs() <= 15 * allowed).all():  # halving the step leaves a fifteenth as the error
                break
            self.substeps *= 2
        if self.substeps == _MOST_SUBSTEPS:  # they were no help, as on the way to infinity
            self.substeps = self.most = _MANY_SUBSTEPS
        if is_noisy and self.substeps > pieces:
            return self._advance(field, y, period)
        self.taken += 1
        return after


def _forced(field: Field, force: Tensor, time: Tensor, y: Tensor) -> Tensor:
    return field(y) + force
