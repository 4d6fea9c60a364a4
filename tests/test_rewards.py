"""Rewards and terminals in place of a formula: offline, with discrete actions, and from vector environments."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from problems import UNIT_COST, A, B, held_log, recording, relative

import neuralq as nq
from neuralq import reference


def random_steps(name, count, seed=0):
    """Observations, actions, rewards and terminals, an array for each episode."""
    env, episodes = gymnasium.make(name), []
    env.action_space.seed(seed)
    while sum(map(len, episodes)) < count:
        (observation, _), rows, done = env.reset(seed=seed + len(episodes)), [], False
        while not done:
            after, reward, terminal, cut, _ = env.step(action := env.action_space.sample())
            rows.append((observation, np.ravel(action), reward, terminal))
            observation, done = after, terminal or cut
        episodes.append(rows)
    return [[np.array([row[i] for row in rows]) for rows in episodes] for i in range(4)]


def test_costs_of_steps_give_the_riccati_gain():
    x, u = held_log()
    rates = (x**2).sum(1)
    costs = 0.025 * (rates + u[:, 0] ** 2 + np.exp(-0.005) * (np.roll(rates, -1) + u[:, 0] ** 2))
    exact = reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, 0.05)[0]
    for outcome in ({"costs": costs}, {"rewards": -costs}):
        gain = nq.fit(nq.Problem(discount=0.1), recording(x, u, **outcome)).gain
        assert relative(gain, exact) < 1e-3  # the trapezoid rule's error
        assert relative(gain, nq.fit(UNIT_COST, recording(x, u), rehearse=False).gain) < 1e-7


def test_a_pendulum_swings_up_from_logged_rewards():
    x, u, rewards, _ = random_steps("Pendulum-v1", 5000)
    data = nq.Recording.from_arrays(x, u, period=0.05, rewards=rewards)
    result = nq.fit(nq.Problem(discount=0.3, limits={"u": (-2, 2)}), data, rehearse=False)
    assert nq.evaluate(result.q, nq.Gym("Pendulum-v1"), episodes=20).totals.mean() < 185


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (False, True), ("false", "true"), ("FALSE", "TRUE")])
def test_terminals_in_a_file_end_episodes_as_those_in_arrays_do(tmp_path, no, yes):
    x, u, rewards, terminals = random_steps("CartPole-v1", 200)
    table = pd.DataFrame(np.concatenate(x).astype(float), columns=[*"abcd"])
    table = table.assign(
        u=np.concatenate(u), r=np.concatenate(rewards), done=np.where(np.concatenate(terminals), yes, no)
    )
    (tmp_path / "log.csv").write_text(table.to_csv(index=False) + ",,,,,,\n")  # as a spreadsheet leaves it
    read = nq.read_log(tmp_path / "log.csv", states=[*"abcd"], inputs="u", period=1, rewards="r", terminals="done")
    found, given = (
        read.excerpt(),
        nq.Recording.from_arrays(x, u, period=1, rewards=rewards, terminals=terminals).excerpt(),
    )
    for name in ("states", "inputs", "starts", "costs", "terminal"):
        torch.testing.assert_close(getattr(found, name), getattr(given, name))
    assert (found.terminal.sum(), -found.costs.sum()) == (len(x), len(table))


def test_a_terminal_stops_the_value():
    """A walk down from 4 that pays 1 a step, and ends with the step from 0."""
    x = np.tile(np.arange(4.0, -1, -1), 200)
    u = np.random.default_rng(0).integers(2, size=len(x)).astype(float)
    data = nq.Recording.from_arrays(x, u, period=1, costs=1 + u, terminals=x == 0)
    (result,) = nq.fit_many([nq.LinearQ(nq.Problem(discount=0.1, choices={"u": [0, 1]}), data, nq.Indicators())], data)
    assert relative(result.q.value(torch.arange(5.0)[:, None]), np.exp(-0.1 * np.arange(5)).cumsum()) < 1e-5


def test_recordings_join_as_separate_trajectories():
    (x, u), (y, v) = held_log(rows=40), held_log(rows=60, seed=1)
    joined, whole = (recording(x, u) + recording(y, v)).excerpt(), recording([x, y], [u, v]).excerpt()
    assert all(torch.equal(getattr(joined, name), getattr(whole, name)) for name in ("states", "inputs", "starts"))
    for other, cause in [({"period": 0.1}, "period"), ({"states": ["a", "b"]}, "alike"), ({"costs": v}, "rewards")]:
        with pytest.raises(nq.InputError, match=cause):
            recording(x, u) + recording(y, v, **other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rewards": np.ones(9)}, "one value for each row"),
        ({"rewards": np.ones(10), "costs": np.ones(10)}, "not both"),
        ({"terminals": np.arange(10)}, "terminals holds 2"),
        ({"costs": np.ones(10), "hold": False}, "held"),
    ],
)
def test_bad_outcomes_are_refused(options, cause):
    with pytest.raises(nq.InputError, match=cause):
        recording(*held_log(rows=10), **options)


def test_discrete_actions_balance_a_pole():
    gym = nq.Gym("CartPole-v1")
    result = nq.fit_in_rounds(gym, 5000)
    assert result.samples <= 5000
    assert -nq.evaluate(result.q, gym, episodes=10).totals.mean() > 475
    assert gym.env.action_space.contains(gym.action(result.q.controller()(gym.env.reset(seed=0)[0])))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_environment_records_only_true_steps(mode):
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    random, single = np.random.default_rng(0), gymnasium.make("CartPole-v1").unwrapped

    def actor(x):
        return random.integers(2, size=(len(x), 1))

    actor.reset = int
    rows = nq.Gym(envs).run(actor, 300, 100, seed=0)
    assert rows.terminal.sum() > 5
    for k in (rows.remaining() > 0).nonzero()[:, 0]:
        single.reset()
        single.state = rows.states[k].numpy()
        after, _, terminal, *_ = single.step(int(rows.inputs[k]))
        np.testing.assert_allclose(rows.states[k + 1], after, atol=1e-5)
        assert rows.terminal[k + 1] == terminal


def test_rounds_learn_from_a_vector_environment():
    result = nq.fit_in_rounds(nq.Gym(gymnasium.make_vec("Pendulum-v1", 4)), 4000)
    assert 3600 < result.samples <= 4000
    assert nq.evaluate(result.q, nq.Gym(gymnasium.make_vec("Pendulum-v1", 8)), episodes=20).totals.mean() < 185
