"""A training loop of your own, with a loss and any torch optimizer."""

import itertools

import torch

import neuralq as nq
from neuralq.plants.builtin import Linear
from neuralq.reference import riccati

plant = Linear()
data = nq.simulate(plant, nq.Sinusoids([1, 3.14, 2.72]), duration=50, period=0.02)
problem = nq.Problem(Q=[[1, 0], [0, 1]], R=[[1]], discount=0.1)

q = nq.LinearQ(problem, data)
loss = nq.GalerkinLoss(q)
optimizer = torch.optim.Adam(q.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2500)
for windows in itertools.islice(nq.minibatches(q, data), 2500):
    optimizer.zero_grad()
    loss(windows).backward()
    optimizer.step()
    schedule.step()

print(q.equation(digits=3))
print("Riccati gain:", riccati(plant.A, plant.B, problem.Q, problem.R, problem.discount)[0].round(3))
