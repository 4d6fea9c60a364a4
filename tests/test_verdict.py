import numpy as np
import pytest
import tclab
import torch
from problems import IV_B, ROOT, UNIT_COST, A, B, held_log, recording

import neuralq as nq
from neuralq import reference

REAL = ROOT.parent / "shared/data"
real = pytest.mark.skipif(not REAL.exists(), reason="the real recordings are not part of the project")


def reasons(problem, data):
    with pytest.raises(nq.Rejected) as rejection:
        nq.fit(problem, data)
    assert rejection.value.result.verdict == "rejected"
    return " ".join(rejection.value.result.reasons)


@pytest.mark.parametrize("sensor", [0, 0.01])
def test_pure_feedback_is_rejected(sensor):
    data = recording(*held_log(excitation=0, process=0.3, sensor=sensor, feedback=np.array([[1.0, 2]])))
    assert "function of the state" in reasons(UNIT_COST, data)


def test_bang_bang_feedback_alone_is_rejected():
    data = nq.simulate(
        type(IV_B)(noise=0.3),
        nq.RandomSteps(0, 0),
        duration=20,
        trajectories=20,
        feedback=lambda x: -(5 * x[:, 1:]).tanh(),
    )
    assert "feedback" in reasons(UNIT_COST, data)


def test_a_single_steady_sinusoid_is_rejected():
    rows = nq.simulate(IV_B, nq.Sinusoids([1.3]), duration=120, start=[0, 0]).excerpt()[1200:]
    data = recording(rows.states.numpy().round(6), rows.inputs.numpy().round(6), hold=False)
    assert "Record" in reasons(UNIT_COST, data)


def test_an_input_with_no_effect_is_rejected():
    assert "no effect" in reasons(UNIT_COST, recording(*held_log(B=0 * B, process=0.3)))


@pytest.mark.parametrize("missing", ["velocity", "delay"])
def test_a_missing_state_is_rejected(missing):
    x, u = held_log(delay=2 * (missing == "delay"), sensor=1e-4)
    data = recording(x if missing == "delay" else x[:, :1], u, states=["x1", "x2"] if missing == "delay" else ["x1"])
    assert "omit something" in reasons(nq.Problem("x1**2 + u**2", discount=0.1), data)


def test_a_goal_outside_the_data_is_rejected():
    x, u = held_log()
    assert "x1 = 3" in reasons(nq.Problem("(x1 - 3)**2 + u**2", discount=0.1), recording(x, u))
    assert "x1 = " in reasons(nq.Problem("wrap(x1 - pi)**2 + u**2", discount=0.1, angles=["x1"]), recording(x, u))


def test_an_unstable_mode_that_the_input_cannot_reach_is_rejected():
    plant = type(IV_B)([[0.5, 0], [0, -1]], [[0], [1]])
    assert "bounded" in reasons(UNIT_COST, nq.simulate(plant, duration=2, trajectories=40))


def test_a_slow_mode_that_the_discount_leaves_unstable_is_rejected():
    data = nq.simulate(type(IV_B)([[0.1]], [[0.1]]), duration=3, trajectories=20)
    assert "use a discount below" in reasons(nq.Problem("x**2 + u**2", discount=1), data)
    assert nq.fit(nq.Problem("x**2 + u**2", discount=0.05), data).gain > 1


def test_gain_intervals_cover_the_truth_at_about_their_rate():
    exact = reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, 0.05)[0]
    intervals = [
        nq.fit(UNIT_COST, recording(*held_log(rows=4000, process=0.1, seed=s))).gain_interval for s in range(30)
    ]
    lower, upper = np.stack(intervals, 1)
    assert np.mean((lower < exact) & (exact < upper)) >= 0.85
    assert np.mean(upper - lower) < 6 * np.std((upper + lower) / 2, axis=0).mean()


def test_the_predicted_and_logged_costs_are_right():
    x, u = held_log(rows=20_000)
    result = nq.fit(nq.Problem("x1**2 + x2**2 + u**2", discount=0.5), recording(x, u))
    P = reference.sampled_riccati(A, B, np.eye(2), 1, 0.5, 0.05)[1]
    assert result.predicted_cost == pytest.approx(((x @ P) * x).sum(1).mean(), rel=0.15)
    assert result.logged_cost == pytest.approx(((x**2).sum(1) + u[:, 0] ** 2).mean() / 0.5, rel=0.05)


def test_another_log_shows_whether_the_plant_has_changed():
    q = nq.fit(UNIT_COST, recording(*held_log())).q
    same, reversed_motor = (nq.assess(q, recording(*held_log(B=sign * B, seed=1))) for sign in (1, -3))
    assert same.bellman_error < 1e-8 and not same.reasons
    assert reversed_motor.bellman_error > 1 and (reversed_motor.gain > reversed_motor.gain_interval[1]).all()


def disk(goal):
    data = nq.read_log(REAL / "unbalanced_disk.csv", period=0.025, outputs=["th"], inputs=["u"])
    return nq.Problem(f"(th - {goal})**2 + 0.01*u**2", discount=1, limits={"u": (-3, 3)}), data


@real
def test_the_real_disk():
    controller = nq.fit(*disk(0.5)).q.controller()
    angle, speed, cost = np.linspace(-1, 1, 21), np.zeros(21), 0
    for step in range(200):
        u = controller(angle[:, None])[:, 0]
        cost += 0.025 * np.exp(-0.025 * step) * ((angle - 0.5) ** 2 + 0.01 * u**2).mean()
        for _ in range(25):
            speed += 1e-3 * (
                -(11.339847**2) * np.sin(angle) - 1.332834 * speed - 6.06273 * np.tanh(speed / 1e-3) + 28.136158 * u
            )
            angle = angle + 1e-3 * speed
    assert cost <= 0.091
    assert "only covers th" in reasons(*disk(torch.pi))


@real
@pytest.mark.parametrize("number", [1, 2])
def test_the_real_rotary_pendulum_gets_a_controller_that_stabilises_its_other_log(number):
    mine, other = (
        nq.read_log(
            REAL / f"rotary_pendulum_{each}.csv", period=0.002, outputs=["theta", "alpha"], inputs={"u": "plant_input"}
        )
        for each in (number, 3 - number)
    )
    problem = nq.Problem("theta**2 + 10*alpha**2 + 0.02*u**2", discount=0.5, limits={"u": (-10, 10)})
    assert nq.assess(nq.fit(problem, mine).q, other).verdict == "accepted"


@real
def test_the_real_heaters_hold_their_set_points():
    outputs = {f"T{i}": f"Temperature {i} (degC)" for i in (1, 2)}
    inputs = {f"Q{i}": f"Heater {i} (%)" for i in (1, 2)}
    data = nq.read_log(REAL / "tclab_two_heaters.txt", time="Time (sec)", outputs=outputs, inputs=inputs)
    cost = "(T1 - 40)**2 + (T2 - 35)**2 + 0.001*(Q1**2 + Q2**2)"
    controller = nq.fit(nq.Problem(cost, discount=0.01, limits=dict.fromkeys(inputs, (0, 100))), data).q.controller()
    lab, temperatures = tclab.TCLabModel(synced=False), []
    for second in range(1200):
        lab.update(second)
        temperatures.append([lab.T1, lab.T2])
        first, other = controller(temperatures[-1])
        lab.Q1(first), lab.Q2(other)
    assert np.abs(np.array(temperatures[600:]) - [40, 35]).max() < 2


@real
@pytest.mark.parametrize("name", ["energy_shaping", "ilqr"])
def test_the_real_pendulum_under_feedback_is_rejected(name):
    data = nq.read_log(REAL / f"pendulum_{name}.csv", time="time", states=["position", "velocity"], inputs=["torque"])
    cost = "wrap(position - pi)**2 + 0.1*velocity**2 + 0.1*torque**2"
    assert "feedback" in reasons(nq.Problem(cost, discount=0.5, angles=["position"], limits={"torque": (-1, 1)}), data)
