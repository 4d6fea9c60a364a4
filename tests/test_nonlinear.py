import gymnasium
import numpy as np
import pytest
import torch
from problems import SWING_UP, UNIT_COST, held_log, recording, relative, swing_cost, swing_log

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Linear, Pendulum


@pytest.fixture(scope="module")
def log():
    return swing_log()


@pytest.mark.parametrize("make_q", [None, nq.MLP])
def test_the_pendulum_swings_up_at_the_cost_that_j_promises(log, make_q):
    q = nq.fit(SWING_UP, log, make_q=make_q).q
    assert swing_cost(q) < 0.16
    trial = nq.evaluate(q, Pendulum(), episodes=200)
    assert q.value(trial.rows.states[trial.rows.starts]).mean().item() == pytest.approx(
        trial.costs.mean().item(), rel=0.1
    )


def test_a_few_choices_swing_it_up_from_a_log_of_any_torques(log):
    problem = nq.Problem(SWING_UP.cost, discount=0.3, angles=["angle"], choices={"torque": [-2, 0, 2]})
    q = nq.fit(problem, log).q
    assert set(q.policy(log.excerpt().states).unique().tolist()) <= {-2, 0, 2}
    assert swing_cost(q) < 0.17


@pytest.mark.parametrize(
    ("make_q", "solver", "tolerance"), [(None, None, 1e-2), (nq.MLP, nq.Minibatch(steps=60), 1e-2)]
)
def test_units_and_wrapping_change_nothing(log, make_q, solver, tolerance):
    rows = log.excerpt()
    x, u = rows.states.reshape(25, -1, 2), rows.inputs.reshape(25, -1, 1)
    scaled = torch.stack([torch.atan2(x[..., 0].sin(), x[..., 0].cos()), 1e3 * x[..., 1] + 77], -1)
    other = nq.Recording.from_arrays(scaled, 1e-2 * u, period=50, states=["angle", "speed"], inputs=["torque"])
    cost = "1e4*(wrap(angle)**2 + 0.1*((speed - 77)/1e3)**2 + 0.001*(100*torque)**2)"
    problem = nq.Problem(cost, discount=3e-4, angles=["angle"], limits={"torque": (-0.02, 0.02)})

    def learned(problem, data):
        try:
            return nq.fit(problem, data, make_q=make_q, solver=solver).q
        except nq.Rejected as rejection:  # a few steps show the invariance, but make no controller
            return rejection.result.q

    plain, changed = learned(SWING_UP, log), learned(problem, other)
    assert relative(100 * changed.policy(scaled), plain.policy(x)) < tolerance
    assert relative(changed.value(scaled) / 1e7, plain.value(x)) < tolerance


class Counting(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def test_rounds_learn_from_rewards_within_the_budget():
    env = Counting(gymnasium.make("Pendulum-v1"))
    result = nq.fit_in_rounds(nq.Gym(env), 3000)
    assert 2800 < env.steps == result.samples <= 3000
    controller, returns = result.q.controller(), []
    for seed in range(1000, 1020):
        (observation, _), total, done = env.reset(seed=seed), 0, False
        while not done:
            observation, reward, _, done, _ = env.step(controller(observation))
            total += reward
        returns.append(total)
    assert np.mean(returns) > -185
    np.testing.assert_allclose(-nq.evaluate(result.q, nq.Gym(env), episodes=20).totals, returns, rtol=1e-3)


class Corridor(gymnasium.Env):
    """Every step gives the same reward, and the episode ends at either wall."""

    observation_space = gymnasium.spaces.Box(-2, 2, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.9, 0.9, 1)
        return self.x, {}

    def step(self, action):
        self.x = 1.1 * self.x + 0.15 * action
        return self.x, self.reward, bool(abs(self.x[0]) > 1), False, {}


@pytest.mark.parametrize("make_q", [None, nq.MLP])
@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_termination_is_shunned_or_sought_by_the_sign_of_the_reward(reward, make_q):
    gym = nq.Gym(gymnasium.wrappers.TimeLimit(Corridor(reward), 60))
    q = nq.fit_in_rounds(gym, nq.Rounds(samples=1500, count=3), make_q=make_q).q
    lengths = nq.evaluate(q, gym, episodes=20).totals.abs()
    if reward > 0:
        assert lengths.min() == 60
        # Staying is worth a reward for ever. Were truncation taken for termination, it would be worth half of that.
        assert 0.7 < q.value(torch.zeros(1, 1)).item() * np.expm1(-q.problem.discount) < 1.1
    else:
        assert lengths.mean() < 4.5


def test_rounds_on_a_plant_find_the_riccati_gain():
    plant = Linear([[0, 1], [2, 0]], [[0], [1]])
    exact = reference.sampled_riccati(plant.A, plant.B, np.eye(2), 1, 0.1, 0.05)[0]
    assert relative(nq.fit_in_rounds(plant, 600, UNIT_COST).gain, exact) < 2e-3


def test_a_batch_of_learners_learns_what_each_would_alone():
    data, solver = recording(*held_log()), nq.Minibatch(steps=40)

    def networks():
        problems = [nq.Problem(f"x1**2 + x2**2 + {weight}*u**2", discount=0.5) for weight in (0.1, 2)]
        return [nq.MLP(problem, data, seed=seed) for seed, problem in enumerate(problems)]

    together, x = nq.fit_many(networks(), data, solver=solver), data.excerpt().states
    for result, q in zip(together, networks(), strict=True):
        (alone,) = nq.fit_many([q], data, solver=solver)
        assert relative(result.q.policy(x), alone.q.policy(x)) < 1e-3
    assert relative(together[0].q.policy(x), together[1].q.policy(x)) > 1
