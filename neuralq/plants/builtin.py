"""Plants that come with the package: the paper's examples, and three to swing up or fly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralq.data.recording import Recording, numbered
from neuralq.errors import InputError
from neuralq.plants.plant import Plant, SampledPlant


class Linear(Plant):
    """dx/dt = Ax + Bu, with process noise if given. The default is the paper's example IV-B."""

    def __init__(self, A: Any = ((0, 1), (-1, -1)), B: Any = ((0,), (1,)), noise: Any = 0.0) -> None:
        self.A, self.B = (torch.tensor(np.array(np.asarray(each), dtype=float, ndmin=2)) for each in (A, B))
        if self.A.shape != (len(self.B), len(self.B)):
            raise InputError(f"A is {tuple(self.A.shape)} and B is {tuple(self.B.shape)}. They need (n, n) and (n, m).")
        self.states, self.inputs, self.noise = (
            numbered("x", len(self.A)),
            numbered("u", self.B.shape[1]),
            noise,
        )

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.addmm(u @ self.B.T.to(u), x, self.A.T.to(x))


class Cubic(Plant):
    """dx/dt = -x³ + u: the paper's example IV-A (41)."""

    states, inputs = ("x",), ("u",)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x**3


class Agents(Plant):
    """dx_i/dt = a_i x_i + b_i u_i (45). The default is the paper's five agents in example IV-C."""

    def __init__(
        self,
        a: Sequence[float] = (-0.1, -0.09, -0.03, -0.1, -0.09),
        b: Sequence[float] = (1.0, 0.66, 1.11, -0.75, 0.013),
    ) -> None:
        if len(a) != len(b):
            raise InputError(f"There are {len(a)} values of a and {len(b)} of b. Give one of each for each agent.")
        self.a, self.b = (torch.tensor(np.array(np.asarray(each), dtype=float)) for each in (a, b))
        self.states, self.inputs = numbered("x", len(a)), numbered("u", len(a))

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return self.a.to(x) * x + self.b.to(u) * u

    def views(self, data: Recording) -> Recording:
        """A recording of the whole population, as each agent sees it: its own x and u, and the mass z."""
        xs, us = [], []
        for rows in data.chunks():
            x = rows.states.T
            xs.append(torch.stack([x, x.mean(0).expand_as(x)], -1))
            us.append(rows.inputs.T[..., None])
        time = torch.cat([rows.time for rows in data.chunks()])
        x, u = torch.cat(xs, 1), torch.cat(us, 1)
        return Recording.from_arrays(x, u, time=time, states=["x", "z"], hold=data.signals.hold, agents=True)


class MarkovChain(SampledPlant):
    """A controlled finite chain: `transitions[u][x][next]`, with states and inputs numbered from zero."""

    states, inputs, period = ("x",), ("u",), 1.0

    def __init__(self, transitions: Any) -> None:
        self.transitions = P = torch.tensor(np.array(transitions, dtype=float))
        if P.dim() != 3 or P.shape[1] != P.shape[2] or P.min() < 0 or (P.sum(-1) - 1).abs().max() > 1e-9:
            raise InputError("transitions must be [inputs][states][states], with each row a probability distribution.")

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(self.transitions.shape[1], (count, 1), generator=generator).double()

    def step(self, x: Tensor, u: Tensor, generator: torch.Generator) -> Tensor:
        rows = self.transitions[u[:, 0].round().long().cpu(), x[:, 0].long().cpu()]
        return torch.multinomial(rows, 1, generator=generator).to(x)


class Pendulum(Plant):
    """A rod of 1 kg and 1 m with a motor too weak to lift it. The angle is zero upright."""

    states, inputs, start = ("angle", "speed"), ("torque",), (math.pi, 1.0)
    limits = {"torque": (-2.0, 2.0)}  # noqa: RUF012
    angles = ("angle",)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        angle, speed = x.unbind(-1)
        return torch.stack([speed, torch.add(15 * angle.sin(), u[..., 0], alpha=3)], -1)


class CartPole(Plant):
    """A cart of 1 kg, and a pole of 0.1 kg and 1 m whose angle is zero upright. No friction, no track ends."""

    states, inputs = ("position", "angle", "speed", "spin"), ("force",)
    period, start = 0.04, (1.0, math.pi, 1.0, 1.0)
    limits = {"force": (-10.0, 10.0)}  # noqa: RUF012
    angles = ("angle",)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        _, angle, speed, spin = x.unbind(-1)
        sin, cos, mass, pole, half_length = angle.sin(), angle.cos(), 1.1, 0.1, 0.5
        push = (u[..., 0] + pole * half_length * spin**2 * sin) / mass
        turning = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole * cos**2 / mass))
        return torch.stack([speed, spin, push - pole * half_length * turning * cos / mass, turning], -1)


class Quadrotor(Plant):
    """A planar quadrotor of 0.5 kg. Each rotor gives 0 to 5 N, and hovers at 2.4525 N."""

    states, inputs = ("x", "z", "tilt", "vx", "vz", "spin"), ("left", "right")
    start = (1.0, 1.0, math.pi / 3, 1.0, 1.0, 1.0)
    limits = {"left": (0.0, 5.0), "right": (0.0, 5.0)}  # noqa: RUF012

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        (_, _, tilt, vx, vz, spin), (left, right) = x.unbind(-1), u.unbind(-1)
        mass, arm, inertia = 0.5, 0.15, 0.02
        lift = (left + right) / mass
        return torch.stack(
            [vx, vz, spin, -lift * tilt.sin(), lift * tilt.cos() - 9.81, (right - left) * arm / inertia], -1
        )


BUILT_IN: dict[str, type[Plant]] = {
    "pendulum": Pendulum,
    "cartpole": CartPole,
    "quadrotor": Quadrotor,
    "linear": Linear,
    "cubic": Cubic,
    "agents": Agents,
    "chain": MarkovChain,
}
