"""Integrating a plant and its excitation, a batch of trajectories at a time."""

import math
from collections.abc import Callable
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
_MOST_SUBSTEPS = 128
_ESCAPED = (
    "The simulation ran off to infinity. Log an unstable plant under feedback, "
    "or in shorter trajectories with a smaller excitation."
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
    if isinstance(plant, SampledPlant) and period != plant.period:
        raise InputError(f"This plant steps every {plant.period}. Leave the period out.")
    if not (period > 0 and duration >= period and trajectories > 0):
        raise InputError("Give a positive period, a duration at least as long, and one trajectory or more.")
    generator = torch.Generator().manual_seed(seed)
    if trajectories * duration / period > limits.SIMULATED_ROWS:
        raise InputError(
            f"This would simulate over {limits.SIMULATED_ROWS:,} rows. Shorten it, or lengthen the period."
        )
    x = plant.initial(trajectories, generator) if start is None else torch.as_tensor(start, dtype=torch.float64)
    if start is not None and x.shape[-1:] != (len(plant.states),):
        raise InputError(f"The start has shape {tuple(x.shape)}, but the states are {', '.join(plant.states)}.")
    x = x.expand(trajectories, -1) if x.dim() == 1 else x
    x = (x if start is None else plant.whole_state(x)).to(device)
    system = System(plant, excitation, feedback, x, generator, tolerance)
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
        self.noise = torch.as_tensor(plant.noise).to(x).expand(self.n)
        xi = excitation.initial(len(x), generator).to(x) if excitation else x[:, :0]
        if excitation and excitation.output(xi).shape[-1] != len(plant.inputs):
            raise InputError(
                f"The excitation drives {excitation.output(xi).shape[-1]} inputs, but the plant has "
                f"{', '.join(plant.inputs)}. Give it frequencies or bounds for each."
            )
        self.start, self.substeps, self.taken = torch.cat([x, xi], -1), 1, 0

    @torch.no_grad()
    def run(self, steps: int, period: float, hold: bool) -> tuple[Tensor, Tensor]:
        """States and inputs, each `[trajectories, steps + 1, ·]`."""
        if hold:
            path, inputs = self._held(steps, period)
        elif isinstance(self.plant, SampledPlant) or (self.excitation and self.excitation.jumps):
            raise InputError("An input that jumps, or a plant in discrete time, needs hold = true.")
        else:
            path = self._smooth(period * torch.arange(steps + 1).to(self.start))
            inputs = self._input(path.flatten(0, 1)).unflatten(0, path.shape[:2])
        return path[..., : len(self.plant.states)].transpose(0, 1), inputs.transpose(0, 1)

    def _input(self, y: Tensor) -> Tensor:
        u = self.excitation.output(y[:, self.n :]) if self.excitation else y.new_zeros(len(y), len(self.plant.inputs))
        if self.feedback is not None:
            u = u + torch.as_tensor(self.feedback(y[:, : len(self.plant.states)])).to(y)
        return u.clamp(*self.bounds) if self.plant.limits else u

    def _field(self, y: Tensor, u: Tensor) -> Tensor:
        x = y[:, : self.n]
        dx = torch.zeros_like(x) if isinstance(self.plant, SampledPlant) else self.plant(x, u)
        return torch.cat([dx, self.excitation(y[:, self.n :])], -1) if self.excitation else dx

    def _smooth(self, times: Tensor) -> Tensor:
        def field(y: Tensor) -> Tensor:
            return self._field(y, self._input(y))

        if self.noise.any():
            return self._diffuse(field, self.start, times)
        # The default norm averages over the batch, which would let one trajectory's error hide.
        options = {"norm": lambda error: error.abs().max(), "max_num_steps": 20_000}
        try:
            return odeint(
                lambda _, y: field(y),
                self.start,
                times,
                rtol=self.tolerance,
                atol=self.tolerance / 10,
                options=options,
            )
        except AssertionError:  # how torchdiffeq reports a step that underflows
            raise InputError(_ESCAPED) from None

    def step(self, y: Tensor, u: Tensor, period: float) -> Tensor:
        """y = (x, ξ) after a period for which the input is held."""
        if isinstance(self.plant, SampledPlant) and not self.excitation:
            return self.plant.step(y, u, self.generator)
        span, check = y.new_tensor([0, period]), self.taken % _CHECK_EVERY == 0
        (after,) = self._advance(lambda y: self._field(y, u), y, span, check)
        self.taken += 1
        if isinstance(self.plant, SampledPlant):
            after[:, : self.n] = self.plant.step(y[:, : self.n], u, self.generator)
        if self.excitation and self.excitation.jumps:
            after[:, self.n :] = self.excitation.jump(after[:, self.n :], period, self.generator)
        return after

    def law(self, y: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        return self._input(y), kept

    def _held(self, steps: int, period: float) -> tuple[Tensor, Tensor]:
        path, inputs, _ = roll_out(self.law, lambda y, u: self.step(y, u, period), self.start, self.start, steps)
        return path, torch.cat([inputs, inputs[-1:]])

    def _advance(self, field: Field, y: Tensor, times: Tensor, check: bool) -> Tensor:
        """y at these even times by Runge-Kutta, in as many substeps as the tolerance was last found to need."""

        def integrate(substeps: int) -> Tensor:
            grid = torch.linspace(0, float(times[-1]), substeps * (len(times) - 1) + 1, dtype=y.dtype, device=y.device)
            return odeint(lambda _, y: field(y), y, grid, method="rk4")[substeps::substeps]

        if self.noise.any():
            return self._diffuse(field, y, times)[1:]
        path = integrate(self.substeps)
        while check and self.substeps < _MOST_SUBSTEPS and y.isfinite().all():
            coarse, path = path, integrate(2 * self.substeps)
            # Halving the step leaves a fifteenth of the difference as the error.
            if ((path - coarse).abs() <= 15 * len(times) * self.tolerance * path.abs().amax((0, 1)) + 1e-14).all():
                break
            self.substeps *= 2
        return path

    def _diffuse(self, field: Field, y: Tensor, times: Tensor) -> Tensor:
        import torchsde

        noise = torch.cat([self.noise, y.new_zeros(y.shape[-1] - self.n)]).expand_as(y)
        period = float(times[1] - times[0])
        entropy = int(torch.randint(2**31, (), generator=self.generator))
        motion = torchsde.BrownianInterval(
            0.0, float(times[-1]), y.shape, y.dtype, y.device, entropy=entropy, dt=period / 2
        )
        return torchsde.sdeint(_Diffusion(field, noise), y, times, bm=motion, method="heun", dt=period / 2)


class _Diffusion:
    noise_type, sde_type = "diagonal", "stratonovich"  # the same as Itô's, for noise that is constant

    def __init__(self, field: Field, noise: Tensor) -> None:
        self.field, self.noise = field, noise

    def f(self, time: Tensor, y: Tensor) -> Tensor:
        return self.field(y)

    def g(self, time: Tensor, y: Tensor) -> Tensor:
        return self.noise
