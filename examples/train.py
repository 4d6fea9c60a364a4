"""Swing up a pendulum from a recording of random torques, and watch it learn in TensorBoard."""

import neuralq as nq
from neuralq.plants.builtin import Pendulum

plant = Pendulum()
data = nq.simulate(plant, duration=10, trajectories=25)
cost = "wrap(angle)**2 + 0.1*speed**2 + 0.001*torque**2"
problem = nq.Problem(cost, discount=0.3, angles=["angle"], limits={"torque": (-2, 2)})

q = nq.MLP(problem, data)
nq.fit(q, data, callbacks=[nq.ProgressBar(), nq.TensorBoard("runs/swing", plant=plant)])
nq.save(q, "runs/swing/q.safetensors")

learned, idle = (nq.evaluate(q, plant, idle=idle).costs.mean() for idle in (False, True))
print(f"cost {learned:.2f}, against {idle:.2f} for doing nothing. See: tensorboard --logdir runs")
