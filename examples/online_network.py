"""A network learns from a running plant by SDQ(β): each sample is seen once, and none is kept."""

import numpy as np
import torch

import neuralq as nq
from neuralq.reference import cubic_costate

PERIOD = 0.05


def samples(count, random):
    """The paper's example IV-A, dx/dt = -x³ + u, under an input that dwells at random levels."""
    x, u = 0.0, 0.0
    for _ in range(count):
        u = random.uniform(-2, 2) if random.random() < 0.2 else u
        yield x, u
        for _ in range(10):
            x += PERIOD / 10 * (u - x**3)


random = np.random.default_rng(0)
x, u = np.array(list(samples(1000, random))).T
first = nq.Recording.from_arrays(x, u, period=PERIOD)  # gives the names and the scales
q = nq.MLP(nq.Problem("x**2/2 + u**2/2", discount=0.1), first)

learner, states = nq.OnlineLearner(q), torch.linspace(-1, 1, 41)[:, None]
for number, (x, u) in enumerate(samples(30_000, random), 1):
    learner.update(x, u)
    if number % 10_000 == 0:
        gap = q.policy(states).detach().numpy() + cubic_costate(0.1)(states.numpy())
        print(f"after {number:,} samples: policy error {np.sqrt(np.mean(gap**2)):.3f}")
