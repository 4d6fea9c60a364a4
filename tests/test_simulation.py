import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import torch
from problems import IV_B, PROBE, A, B, relative

import neuralq as nq
from neuralq.plants.builtin import CartPole, Linear, Pendulum, Quadrotor


def test_a_smooth_run_under_feedback_and_pulses_matches_scipy():
    rows = nq.simulate(
        IV_B, PROBE + nq.Pulses(4, 0.5, 6), duration=10, start=[1, 0], feedback=lambda x: -x[:, 1:]
    ).excerpt()
    sharpness = np.log(2) / (1 - np.cos(np.pi / 8))

    def drive(t, x):
        return (
            np.sin(t)
            + np.sin(np.pi * t)
            + np.sin(np.e * t)
            + 6 * np.exp(-sharpness * (1 + np.cos(np.pi * t / 2)))
            - x[1]
        )

    exact = scipy.integrate.solve_ivp(
        lambda t, x: A @ x + B[:, 0] * drive(t, x),
        (0, 10.1),
        [1, 0],
        t_eval=rows.time,
        rtol=1e-11,
        atol=1e-12,
    )
    assert relative(rows.states, exact.y.T) < 1e-6
    assert relative(rows.inputs[:, 0], drive(exact.t, exact.y)) < 1e-5


def test_a_held_input_drives_a_stiff_plant_accurately():
    plant = Linear([[-200, 1], [0, -1]], [[100], [1]])
    rows = nq.simulate(plant, duration=3).excerpt()
    flow = scipy.linalg.expm(0.05 * np.block([[plant.A.numpy(), plant.B.numpy()], [np.zeros((1, 3))]]))[:2]
    assert relative(rows.states[1:], torch.cat([rows.states, rows.inputs], 1)[:-1].numpy() @ flow.T) < 1e-5


@pytest.mark.parametrize("hold", [False, True])
def test_a_diffusion_reaches_its_stationary_variance(hold):
    data = nq.simulate(Linear([[-1.0]], [[0.0]], noise=0.6), PROBE, duration=5, trajectories=600, start=[0], hold=hold)
    assert float(data.excerpt().states.reshape(600, -1)[:, 50:].var()) == pytest.approx(0.18, rel=0.1)


def test_a_plant_that_escapes_is_a_clear_error():
    class Explosive(nq.Plant):
        states, inputs = ["x"], ["u"]

        def __call__(self, x, u):
            return x**2 + 1

    for excitation in (PROBE, None):
        with pytest.raises(nq.InputError, match="infinity"):
            nq.simulate(Explosive(), excitation, duration=5)


def test_the_mechanical_plants_conserve_energy_and_hover():
    still = nq.RandomSteps(0, 0)
    angle, speed = nq.simulate(Pendulum(), still, duration=3).excerpt().states.T
    assert (speed**2 / 2 + 15 * angle.cos()).std() < 1e-3
    _, angle, speed, spin = nq.simulate(CartPole(), still, duration=3).excerpt().states.T
    assert (0.55 * speed**2 + 0.05 * speed * spin * angle.cos() + spin**2 / 60 + 0.49 * angle.cos()).std() < 1e-4
    assert Quadrotor()(torch.zeros(1, 6), torch.full((1, 2), 2.4525)).abs().max() < 1e-6


@pytest.mark.parametrize("probe", [None, PROBE])
def test_faint_noise_keeps_the_control_of_the_error(probe):
    clean, noisy = (
        nq.simulate(Linear([[-100, 1], [0, -1]], [[100], [1]], noise=noise), probe, duration=3, start=[1, 1]).excerpt()
        for noise in (0, 1e-9)
    )
    step = scipy.linalg.expm(0.05 * np.array([[-100, 1, 100], [0, -1, 1], [0, 0, 0]]))[:2]
    expected = clean.states[1:] if probe else torch.cat([noisy.states, noisy.inputs], 1)[:-1].numpy() @ step.T
    assert relative(noisy.states[1:], expected) < 1e-5


def test_a_stiff_diffusion_has_its_variance():
    rows = nq.simulate(Linear([[-100.0]], [[0.0]], noise=2), duration=1, trajectories=2000, start=[0]).excerpt()
    assert float(rows.states[~rows.starts].var()) == pytest.approx(2**2 / 200, rel=0.03)
