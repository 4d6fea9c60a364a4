"""Linear plants, against the Riccati equation."""

import numpy as np
import pytest
import torch
from problems import (
    IV_B,
    IV_B_GAIN,
    IV_B_PROBLEM,
    PROBE,
    UNIT_COST,
    A,
    B,
    held_log,
    linear_policy,
    policy_error,
    recording,
    relative,
)

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Linear

LOSSES = ["galerkin", "bellman", "bell-lp", "bell-galerkin"]
SAMPLED_GAIN = reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, 0.05)[0]


@pytest.mark.parametrize("discount", [0.1, 0])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("solver", "tolerance"), [("newton", 1e-5), ("online", 1e-2), ("minibatch", 1e-2)])
def test_every_loss_and_solver_finds_the_riccati_solution(smooth_log, discount, loss, solver, tolerance):
    problem = nq.Problem(Q=np.eye(2) / 2, R=0.5, discount=discount)
    result = nq.fit(nq.LinearQ(problem, smooth_log), smooth_log, loss=loss, solver=solver)
    K, P = reference.riccati(A, B, problem.Q, problem.R, discount)
    x = smooth_log.excerpt().states
    assert relative(result.gain, K) < tolerance
    assert relative(result.q.value(x), ((x.numpy() @ P) * x.numpy()).sum(-1)) < 5 * tolerance


@pytest.mark.parametrize("loss", LOSSES[:3])
def test_a_network_comes_close_under_each_loss(smooth_log, loss):
    q = nq.fit(nq.MLP(IV_B_PROBLEM, smooth_log), smooth_log, loss=loss, solver="minibatch").q
    assert policy_error(q, smooth_log, linear_policy(IV_B_GAIN)) < 0.03


def test_h_is_the_hamiltonian_at_the_costate(smooth_q, rng):
    x, u = torch.tensor(rng.normal(size=(9, 2))), torch.tensor(rng.normal(size=(9, 1)))
    hamiltonian = (x.square().sum(-1) + u.square().sum(-1)) / 2 + (smooth_q.costate(x) * IV_B(x, u)).sum(-1)
    assert relative(smooth_q(x, u), hamiltonian) < 1e-6


def test_the_error_of_a_smooth_log_falls_with_the_fourth_power_of_the_period():
    logs = (
        nq.simulate(IV_B, PROBE, duration=40, period=period, start=[0, 0], tolerance=1e-10) for period in (0.16, 0.08)
    )
    coarse, fine = (
        relative(nq.fit(IV_B_PROBLEM, data).gain, reference.riccati(A, B, np.eye(2), 1, 0.1)[0]) for data in logs
    )
    assert 12 < coarse / fine < 22


def test_uneven_steps_keep_the_accuracy(smooth_log, rng):
    rows = smooth_log.excerpt()
    kept = np.cumsum(rng.integers(2, 7, 2000))
    data = nq.Recording.from_arrays(rows.states[kept], rows.inputs[kept], time=rows.time[kept], hold=False)
    assert not data.notes
    assert relative(nq.fit(IV_B_PROBLEM, data).gain, IV_B_GAIN) < 1e-4


def test_a_held_input_gives_the_best_controller_for_its_period():
    gain = nq.fit(UNIT_COST, recording(*held_log())).gain
    assert relative(gain, SAMPLED_GAIN) < 1e-3 < 0.02 < relative(gain, IV_B_GAIN)


@pytest.mark.parametrize("seed", range(8))
def test_an_unstable_plant_logged_under_feedback_never_gives_the_wrong_root(seed):
    random, n = np.random.default_rng(seed), 2 + seed % 7
    A, B = random.normal(size=(n, n)) + 0.5 * np.eye(n), random.normal(size=(n, 2))
    logged = reference.sampled_riccati(A, B, 5 * np.eye(n), np.eye(2), 0, 0.02)[0]
    data = recording(*held_log(A, B, period=0.02, feedback=logged, seed=seed), 0.02)
    setting = (A, B, np.eye(n), np.eye(2), 0.1)
    found = nq.fit(nq.Problem(Q=np.eye(n), R=np.eye(2), discount=0.1), data).gain
    best = reference.linear_cost(*setting, reference.sampled_riccati(*setting, 0.02)[0], 0.02)
    assert reference.linear_cost(*setting, found, 0.02) < best * (1 + 1e-4)


@pytest.mark.parametrize("feedback", [None, np.array([[0.5, 1.0]])])
def test_sensor_noise_leaves_no_bias(feedback):
    spread = held_log(rows=20_000, feedback=feedback)[0].std(0)
    data = recording(*held_log(rows=200_000, sensor=0.2 * spread, feedback=feedback))
    assert relative(nq.fit(UNIT_COST, data).gain, SAMPLED_GAIN) < 0.02


def test_process_noise_biases_the_squared_residual_but_not_the_default():
    data = nq.simulate(Linear(noise=0.5), nq.RandomSteps(-3, 3), duration=25, trajectories=400)
    assert relative(nq.fit(UNIT_COST, data).gain, SAMPLED_GAIN) < 0.08
    with pytest.raises(nq.Rejected) as rejection:
        nq.fit(nq.LinearQ(nq.Problem("x1**2 + x2**2 + 0.1*u**2", discount=0.1), data), data, loss="bellman")
    exact = reference.sampled_riccati(A, B, np.eye(2), 0.1, 0.1, 0.05)[0]
    assert relative(rejection.value.result.gain, exact) > 0.3


def test_a_set_point_far_from_zero_gets_its_steady_input():
    x, u = held_log()
    problem = nq.Problem("(x1 - 100000.2)**2 + (x2 + 50)**2 + (u - 300.2)**2", discount=0.1)
    result = nq.fit(problem, recording(x + np.array([1e5, -50]), u + 300))
    assert relative(result.gain, SAMPLED_GAIN) < 1e-3
    assert result.q.controller()([100000.2, -50]) == pytest.approx(300.2, abs=1e-6)


def test_a_cross_term_in_the_cost_is_honoured(smooth_log):
    gain = nq.fit(nq.Problem("x1**2 + x2**2 + (u + 2*x1)**2 - 7", discount=0.1), smooth_log).gain
    shift = np.array([[2.0, 0]])
    assert relative(gain, reference.riccati(A - B @ shift, B, np.eye(2), 1, 0.1)[0] + shift) < 1e-6


@pytest.mark.parametrize("delay", [0, 3])
def test_outputs_get_the_memory_and_delay_that_they_need(delay):
    x, u = held_log(delay=delay)
    result = nq.fit(nq.Problem("y**2 + 0.01*u**2", discount=0.1), recording(x[:, 0], u, outputs=["y"]))
    assert len(result.q.names) <= 3 + delay
    controller, state, waiting, cost = result.q.controller(), np.array([0.1, 0.0]), [0.1] * delay, 0
    step = reference._sampled(A, B, np.eye(2), 1, 0, 0.05)
    K = reference.sampled_riccati(A, B, np.diag([1.0, 0]), 0.01, 0.1, 0.05)[0]
    for _ in range(60):
        # The optimum acts on the state that the inputs already under way will bring about.
        ahead = state
        for each in waiting:
            ahead = step[0] @ ahead + step[1][:, 0] * each
        waiting.append(controller(state[:1])[0])
        cost = max(cost, abs(waiting[-1] + (K @ ahead)[0]))
        state = step[0] @ state + step[1][:, 0] * waiting.pop(0)
    assert cost < 1e-2


@pytest.mark.parametrize("loss", [nq.BellLPLoss, nq.BellGalerkinLoss])
def test_the_convex_losses_are_convex(smooth_log, loss):
    q = nq.LinearQ(IV_B_PROBLEM, smooth_log)
    windows, generator = next(nq.minibatches(q, smooth_log)), torch.Generator().manual_seed(0)

    def at(weights, loss=loss):
        torch.nn.utils.vector_to_parameters(weights, q.parameters())
        return float(loss(q, 10)(windows).detach() if loss is not nq.BellmanLoss else loss(q)(windows).detach())

    count = sum(each.numel() for each in q.parameters())
    for a, b in torch.randn(100, 2, count, dtype=torch.float64, generator=generator):
        assert at((a + b) / 2) <= (at(a) + at(b)) / 2 + 1e-12


def test_the_bias_of_the_penalty_falls_as_one_over_kappa(smooth_log):
    fits = (
        nq.fit(nq.LinearQ(IV_B_PROBLEM, smooth_log), smooth_log, loss="bell-lp", kappa=kappa) for kappa in (1e4, 1e5)
    )
    low, high = (relative(result.gain, IV_B_GAIN) for result in fits)
    assert low / high == pytest.approx(10, rel=0.2)


def test_a_two_level_input_is_enough():
    x, u = held_log(shape=np.sign)
    result = nq.fit(UNIT_COST, recording(x, u))
    assert relative(result.gain, SAMPLED_GAIN) < 1e-3
    assert result.method["source"] == "surrogate"


@pytest.mark.parametrize("resolution", [1e-6, 1e-3, 2e-2])
def test_a_quantised_output_gives_a_nearly_optimal_controller(resolution):
    x, u = held_log(rows=4000, excitation=3)
    problem, data = nq.Problem("x1**2 + 0.1*u**2", discount=0.1), recording(x, u)
    coarse = recording((x[:, 0] / resolution).round() * resolution, u, outputs=["x1"])
    plant = type("AtRest", (Linear,), {"start": (0.3, 0.0)})()
    found, best = (nq.evaluate(nq.fit(problem, each).q, plant).costs.mean() for each in (coarse, data))
    assert found < 1.05 * best


@pytest.mark.parametrize("basis", [None, nq.RBF()])
def test_limits_that_bind_leave_the_set_point_where_it_is(basis):
    x, u = held_log([[-1.0]], [[1.0]], rows=4000, period=0.02, shape=lambda u: np.repeat(np.tanh(u), 30, 0)[: len(u)])
    problem = nq.Problem("(x - 0.5)**2 + 0.01*(u - 0.5)**2", discount=0.3, limits={"u": (-1, 1)})
    data = recording(x, u, 0.02)
    controller = nq.fit(nq.LinearQ(problem, data, basis), data).q.controller()
    np.testing.assert_allclose(controller([[-0.4], [0.2], [0.5]])[:, 0], [1, 1, 0.5], atol=0.1)


def test_a_lone_glitch_is_left_out_and_reported():
    x, u = held_log()
    x[700, 0] = -999
    result = nq.fit(UNIT_COST, recording(x, u))
    assert relative(result.gain, SAMPLED_GAIN) < 1e-3
    assert "1 reading" in result.notes[0]
