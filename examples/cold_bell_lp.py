"""The Bell-LP loss trains a basis of your own from nothing, in a plain loop, to swing up a pendulum."""

import itertools

import torch
from torch import nn

import neuralq as nq
from neuralq.plants.builtin import Pendulum


class Gated(nn.Module):
    """Features of the scaled state, which here is the speed and the angle's sine and cosine."""

    def __init__(self, width=64):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.SiLU())
        self.second = nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.GLU())

    def forward(self, z):
        return self.second(self.first(z))


plant = Pendulum()
data = nq.simulate(plant, duration=10, trajectories=50)
cost = "wrap(angle)**2 + 0.1*speed**2 + 0.05*torque**2"
problem = nq.Problem(cost, discount=0.3, angles=["angle"], limits={"torque": (-2, 2)})

torch.manual_seed(0)
q = nq.MLP(problem, data, Gated())
loss, optimizer = nq.BellLPLoss(q), torch.optim.Adam(q.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2500)
for windows in itertools.islice(nq.minibatches(q, data), 2500):
    optimizer.zero_grad()
    loss(windows).backward()
    optimizer.step()
    schedule.step()

learned, idle = (nq.evaluate(q, plant, idle=idle).costs.mean() for idle in (False, True))
print(f"{nq.assess(q, data).verdict}: cost {learned:.2f}, against {idle:.2f} for doing nothing")
