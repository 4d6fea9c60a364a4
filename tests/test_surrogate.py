import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
from problems import (
    SWING_UP,
    UNIT_COST,
    A,
    B,
    VamvoudakisLewis,
    held_log,
    policy_error,
    recording,
    relative,
    swing_cost,
    swing_log,
)

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Linear, Pendulum

OUTPUT_COST = nq.Problem("y**2 + 0.1*u**2", discount=0.1)


def exact_gain(period=0.05):
    return reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, period)[0]


def test_a_nonlinear_surrogate_stands_in_for_its_plant(tmp_path):
    result = nq.fit(SWING_UP, swing_log())
    nq.save(result.surrogate, tmp_path / "surrogate.safetensors")
    model = nq.load_surrogate(tmp_path / "surrogate.safetensors")
    found, true = (
        nq.simulate(plant, nq.Sinusoids([0.01]), duration=1, start=[2.5, 1]).excerpt() for plant in (model, Pendulum())
    )
    assert relative(found.states, true.states) < 0.02


def test_the_swing_up_costs_what_was_predicted():
    result = nq.fit(SWING_UP, data := swing_log())
    x, total = data.excerpt().states[::10], 0
    for step in range(400):
        u = result.q.policy(x).detach()
        total += 0.05 * np.exp(-0.015 * step) * float(result.q.domain.cost(x, u).mean())
        for _ in range(5):
            x = x + 0.01 * Pendulum()(x + 0.005 * Pendulum()(x, u), u)
    assert result.predicted_cost == pytest.approx(total, rel=0.15)


@pytest.mark.parametrize("delay", [8, 100])
def test_a_lag_with_dead_time_is_controlled_near_its_optimum(delay):
    """From rest at y = 1 under u = 1, nothing can act for the dead time, and LQR is optimal after it."""
    x, u = held_log([[-1.0]], [[1.0]], rows=6000, delay=delay, shape=lambda u: np.repeat(u, 10, 0)[:6000], sensor=0.005)
    controller = nq.fit(OUTPUT_COST, recording(x, u, outputs=["y"])).q.controller()
    for _ in range(400):
        controller([1.0], applied=[1.0])
    y, waiting, cost, pole = 1.0, [1.0] * delay, 0.0, np.exp(-0.05)
    for step in range(delay + 300):
        waiting.append(float(controller([y], applied=None if step else [1.0])[0]))
        felt = waiting.pop(0)
        after = pole * y + (1 - pole) * felt
        cost += 0.05 * np.exp(-0.005 * (step - delay)) * ((y * y + after * after) / 2 + 0.1 * felt**2) * (step >= delay)
        y = after
    charge = 0.1 * np.exp(0.005 * delay)  # an input is paid for when it is sent
    assert cost < 1.1 * reference.sampled_riccati([[-1.0]], [[1.0]], [[1.0]], charge, 0.1, 0.05)[1][0, 0]


def test_a_log_at_two_kilohertz_gives_the_optimal_gain():
    data = recording(*held_log(period=0.0005, rows=40_000, excitation=3), 0.0005)
    assert relative(nq.fit(UNIT_COST, data).gain, exact_gain(0.0005)) < 1e-4


def test_heavy_sensor_noise_leaves_no_bias():
    random, flow = np.random.default_rng(0), scipy.linalg.expm(0.05 * np.block([[A, B], [np.zeros((1, 3))]]))[:2]
    u = random.normal(size=200_000)
    numerators, denominator = scipy.signal.ss2tf(flow[:, :2], flow[:, 2:], np.eye(2), np.zeros((2, 1)))
    x = np.stack([scipy.signal.lfilter(each, denominator, u) for each in numerators], 1)
    data = recording(x + 0.2 * x.std(0) * random.normal(size=x.shape), u)
    assert relative(nq.fit(UNIT_COST, data).gain, exact_gain()) < 2e-3


def test_the_residual_of_a_rehearsed_quadratic_vanishes_on_the_plant():
    result = nq.fit(UNIT_COST, recording(*held_log()), rehearse=True)
    assert result.method["source"] == "surrogate"
    assert nq.assess(result.q, recording(*held_log(seed=1))).bellman_error < 1e-6


def test_without_rehearsal_the_log_alone_teaches():
    result = nq.fit(UNIT_COST, recording(*held_log()), rehearse=False)
    assert result.method["source"] == "log" and relative(result.gain, exact_gain()) < 1e-3


def test_a_short_log_is_rehearsed_into_a_swing_up():
    result = nq.fit(nq.LinearQ(SWING_UP, data := swing_log(2000), nq.RBF()), data, rehearse=True)
    assert swing_cost(result.q) < 0.14


def test_naming_the_default_or_sweeping_one_changes_nothing():
    data = recording(*held_log(process=0.1, sensor=0.01))
    plain = nq.fit(UNIT_COST, data)
    for other in (nq.fit(UNIT_COST, data, loss="galerkin"), nq.fit_many([UNIT_COST], data)[0]):
        assert (other.gain == plain.gain).all() and other.checks == plain.checks


def test_a_biased_loss_gets_an_interval_that_covers_the_truth():
    data = recording(*held_log(rows=8000, process=0.2))
    lower, upper = nq.fit_many([nq.LinearQ(UNIT_COST, data)], data, loss="bellman")[0].gain_interval
    assert ((lower < exact_gain()) & (exact_gain() < upper)).all()


def test_the_default_finds_a_nonlinear_policy():
    plant = VamvoudakisLewis()
    assert policy_error(nq.fit(plant.problem, data := plant.log()).q, data, plant.policy) < 0.01


def test_totals_do_not_depend_on_the_discount():
    data = recording(*held_log())
    qs = (nq.fit(nq.Problem(UNIT_COST.cost, discount=discount), data).q for discount in (0.05, 1))
    patient, hasty = (nq.evaluate(q, Linear(), idle=True).totals for q in qs)
    assert torch.equal(patient, hasty) and patient.min() > 0
