"""python-control systems and Gymnasium environments, as they really behave."""

import control
import gymnasium
import numpy as np
import pytest
import scipy.linalg
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit
from problems import IV_B, IV_B_GAIN, IV_B_PROBLEM, PROBE, UNIT_COST, A, B, held_log, recording, relative

import neuralq as nq

NAMES = {"inputs": ["u"], "states": ["x1", "x2"]}
PLANT = control.ss(A, B, np.eye(2), 0, **NAMES)


@pytest.mark.parametrize("names", [{}, NAMES, NAMES | {"outputs": ["x1", "x2"]}])
def test_python_control_gives_the_plant_and_closes_the_loop(names, tmp_path):
    plant = control.ss(A, B, np.eye(2), 0, **names)
    data = nq.simulate(plant, PROBE, duration=20, period=0.02)
    assert data.signals.states == names.get("states", ["x0", "x1"])
    nq.save(nq.fit(IV_B_PROBLEM, data).q, tmp_path / "q")
    system = nq.to_control(nq.load(tmp_path / "q"))
    loop = control.interconnect([plant, system], inplist=[], outlist=plant.output_labels, check_unused=False)
    assert relative(scipy.linalg.expm(loop.A), scipy.linalg.expm(A - B @ IV_B_GAIN)) < 1e-4


def test_a_system_is_measured_at_its_outputs():
    plant = control.ss(A, B, [[2, 1]], 0, outputs=["level"])
    data = nq.simulate(plant, duration=5, start=[1, -1])
    rows = data.excerpt()
    assert (data.signals.states, data.signals.partial) == (["level"], True)
    exact = control.forced_response(plant.sample(0.05), rows.time.numpy(), rows.inputs.T.numpy(), [1, -1]).outputs
    assert relative(rows.states[:, 0], exact.ravel()) < 1e-6
    with pytest.raises(nq.InputError, match="D is not 0"):
        nq.simulate(control.tf([1, 2], [1, 1]), duration=5)


def test_a_sensor_that_saturates_does():
    plant = control.nlsys(lambda t, x, u, _: -x, lambda t, x, u, _: x.clip(0, 1), states=1, inputs=1, outputs=1)
    assert not nq.simulate(plant, duration=1, start=[-0.5]).excerpt().states.any()


@pytest.mark.parametrize(("denominator", "period"), [([1e-6, 2e-6, 1], 0.05), ([1, 100.01, 1], 5)])
def test_a_mode_far_faster_than_the_period_is_followed(denominator, period):
    plant = control.ss(control.tf(1, denominator))
    rows = nq.simulate(plant, duration=5 * period, period=period, start=[0, 0]).excerpt()
    exact = control.forced_response(plant.sample(period), rows.time.numpy(), rows.inputs.T.numpy()).outputs
    assert relative(rows.states[:, 0], exact.ravel()) < 1e-3


def test_a_nonlinear_system_gets_the_time():
    plant = control.nlsys(lambda t, x, u, _: [np.cos(t)], lambda t, x, u, _: x**3 + t, states=1, inputs=1, outputs=1)
    rows = nq.simulate(plant, duration=3, start=[0]).excerpt()
    assert relative(rows.states[:, 0], rows.time.sin() ** 3 + rows.time) < 1e-6


def test_a_discrete_plant_holds_the_input_for_the_controllers_period():
    q = nq.fit(UNIT_COST, recording(*held_log())).q
    exact = nq.evaluate(q, PLANT, episodes=4).costs
    for period in (0.05, 0.01):
        assert relative(nq.evaluate(q, PLANT.sample(period), episodes=4).costs, exact) < 1e-5
    with pytest.raises(nq.InputError, match=r"steps every 0\.1"):
        nq.evaluate(q, PLANT.sample(0.1))


def test_rounds_learn_on_a_discrete_plant_at_its_own_period():
    plant = PLANT.sample(0.2)
    exact = nq.fit(UNIT_COST, nq.simulate(PLANT, duration=50, period=0.2)).gain
    result = nq.fit_in_rounds(plant, np.int64(2000), UNIT_COST, seed=np.int64(1))
    assert result.q.domain.period == 0.2 and relative(result.gain, exact) < 1e-4


class Repeat(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps, total = self.steps + 1, 0.0
        for _ in range(3):
            observation, reward, *rest = self.env.step(action)
            total += reward
        return observation, total, *rest


@pytest.mark.parametrize(
    ("make", "period", "steps"),
    [
        (lambda: TimeLimit(PendulumEnv(), 77), 0.05, 77),
        (lambda: Repeat(TimeLimit(PendulumEnv(), 300)), 0.15, 100),
        (lambda: TimeLimit(Repeat(PendulumEnv()), 300), 0.15, 300),
        (lambda: gymnasium.make("CartPole-v1"), 1, 500),
    ],
)
def test_wrappers_set_the_period_and_the_length(make, period, steps):
    for gym in (nq.Gym(make()), nq.Gym(gymnasium.vector.SyncVectorEnv([make] * 2))):
        assert (gym.period, gym.episode_steps) == (pytest.approx(period), steps)


def test_finding_the_period_counts_against_the_budget():
    result = nq.fit_in_rounds(nq.Gym(env := Repeat(gymnasium.make("Pendulum-v1"))), 600)
    assert env.steps == result.samples <= 600


@pytest.mark.parametrize(
    ("space", "key", "inputs", "action"),
    [
        (gymnasium.spaces.Box(-2, 2, (1,), np.int64), "choices", {"u": [-2, -1, 0, 1, 2]}, 2),
        (gymnasium.spaces.Box(0, 65535, (1,), np.uint16), "limits", {"u": [0, 65535]}, 2),
        (gymnasium.spaces.Box(np.finfo("f").min, np.finfo("f").max, (1,)), "limits", {}, 1.75),
    ],
)
def test_boxes_of_integers_and_without_bounds(space, key, inputs, action):
    env = PendulumEnv()
    env.action_space, env.dt = space, None
    gym = nq.Gym(env)
    assert getattr(gym.problem(), key) == inputs and gym.action(np.array([1.75])) == action and gym.period == 1


def test_numpy_seeds_are_seeds():
    data, again = (nq.simulate(IV_B, duration=20, seed=kind(3)) for kind in (np.int64, int))
    assert data.excerpt().states.equal(again.excerpt().states)
    q = nq.fit(UNIT_COST, data, seed=np.int64(3)).q
    assert nq.evaluate(q, IV_B, episodes=2, seed=np.int64(3)).costs.equal(
        nq.evaluate(q, IV_B, episodes=2, seed=3).costs
    )
    gym = nq.Gym("Pendulum-v1")
    q = nq.fit_in_rounds(gym, 1000, seed=np.int32(3)).q
    assert nq.evaluate(q, gym, episodes=1, seed=np.int64(3)).costs.equal(nq.evaluate(q, gym, episodes=1, seed=3).costs)
