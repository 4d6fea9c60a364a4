"""Any module can be the basis. This one is frozen, so Newton's method applies; a trainable one gets minibatches."""

import torch

import neuralq as nq
from neuralq.plants.builtin import Cubic
from neuralq.reference import cubic_costate


class Waves(torch.nn.Module):
    """Fourier features of the scaled state."""

    def __init__(self, count=6):
        super().__init__()
        self.register_buffer("frequencies", 0.5 * torch.arange(1, count + 1, dtype=torch.float64))

    def forward(self, z):
        return torch.cat([torch.sin(z * self.frequencies), torch.cos(z * self.frequencies)], -1)


data = nq.simulate(Cubic(), nq.Sinusoids([1, 3.14, 2.72]), duration=50, period=0.02)
q = nq.LinearQ(nq.Problem("x**2/2 + u**2/2", discount=0.1), data, Waves())
nq.fit(q, data)

nq.save(q, "runs/waves.safetensors")
q = nq.load("runs/waves.safetensors", basis=Waves())  # a checkpoint holds weights, never code

x = torch.linspace(-1, 1, 21, dtype=torch.float64)[:, None]
error = (q.policy(x).detach().numpy() + cubic_costate(0.1)(x.numpy())).std()
print(f"policy error {error:.1e}")
