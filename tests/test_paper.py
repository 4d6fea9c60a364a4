"""The paper's nonlinear, Markov and many-agent examples, and its on-line algorithms."""

import numpy as np
import pytest
import scipy.integrate
import torch
from problems import IV_B_GAIN, IV_B_PROBLEM, PROBE, ROOT, VamvoudakisLewis, policy_error, relative

import neuralq as nq
from neuralq import reference
from neuralq.cli import build
from neuralq.cli.config import read_config
from neuralq.plants.builtin import Cubic, MarkovChain

IV_A = nq.Problem("x**2/2 + u**2/2", discount=0.1)


def two_terms(data, problem=IV_A):
    return nq.LinearQ(problem, data, nq.Formulas(["x**2"], ["x/(1 + 2*x**2)"]), tied=True)


def five_terms(data):
    return nq.LinearQ(IV_B_PROBLEM, data, nq.Formulas(["x1**2", "x2**2", "x1*x2"], ["x1", "x2"]), tied=True)


@pytest.fixture(scope="module")
def cubic_log():
    return nq.simulate(Cubic(), PROBE, duration=100, period=0.02, start=[0])


@pytest.mark.parametrize(("amplitude", "theta"), [(0.2, (-0.058, 1.033)), (1.0, (-0.389, 1.308))])
def test_example_iv_a_with_two_terms(amplitude, theta):
    data = nq.simulate(Cubic(), nq.Sinusoids([1, np.pi, np.e], amplitude), duration=1000, start=[0], tolerance=1e-5)
    for solver, tolerance in [("newton", 0.003), ("online", 0.012), (nq.Online(gain="scalar"), 0.03)]:
        q = nq.fit(two_terms(data), data, solver=solver, beta=0.1).q
        np.testing.assert_allclose(q.theta.detach(), theta, atol=tolerance, err_msg=str(solver))


def test_the_costate_is_pontryagins(cubic_log):
    q = nq.fit(IV_A, cubic_log).q

    def canonical(t, y):
        x, p = y
        return np.stack([-(x**3) - p, 0.1 * p - x + 3 * x**2 * p])

    time = np.linspace(0, 15, 200)
    path = scipy.integrate.solve_bvp(canonical, lambda a, b: [a[0] - 1.1, b[1]], time, np.zeros((2, 200)), tol=1e-8)
    x, p = path.sol(time)
    assert relative(q.costate(torch.tensor(x)[:, None])[:, 0], p) < 5e-3
    assert relative(reference.cubic_costate(0.1)(x), p) < 1e-5


def test_levenberg_marquardt_finishes_a_network_under_total_cost():
    plant = VamvoudakisLewis()
    data = plant.log()
    q = nq.fit(nq.MLP(plant.problem, data), data).q
    x = data.excerpt().states
    assert policy_error(q, data, plant.policy) < 1e-3
    assert relative(q.value(x), x[:, 0] ** 2 / 2 + x[:, 1] ** 2) < 1e-3


def test_state_weighting_moves_the_accuracy_to_where_it_is_asked_for(cubic_log):
    def gain(weight):
        return nq.fit(nq.LinearQ(nq.Problem(IV_A.cost, discount=0.1, weight=weight), cubic_log), cubic_log).gain.item()

    exact = reference.cubic_costate(0.1)
    assert gain("exp(-100*x**2)") == pytest.approx(exact(0.01) / 0.01, rel=0.05)
    assert gain("x**2") < 0.7 * gain("exp(-100*x**2)")


@pytest.mark.parametrize("beta", [None, 0.5])
@pytest.mark.parametrize("gain", ["matrix", "scalar"])
def test_sdq_learns_the_gain_however_the_samples_are_grouped(smooth_log, beta, gain):
    rows = smooth_log.excerpt()
    x, u = rows.states.numpy(), rows.inputs.numpy()
    one, many = (nq.OnlineLearner(five_terms(smooth_log), beta=beta, solver=nq.Online(gain=gain)) for _ in range(2))
    for k in range(1000):
        one.update(x[k], u[k])
    for part in np.array_split(np.arange(1000), 7):
        many.update(x[part], u[part])
    torch.testing.assert_close(one.q.theta, many.q.theta, rtol=1e-7, atol=1e-9)
    early = nq.assess(many.q, smooth_log).bellman_error
    many.update(x[1000:], u[1000:])
    if gain == "matrix":
        assert relative(many.q.gain()[0], IV_B_GAIN) < 5e-3
    else:  # steepest descent is slow, but it does descend
        assert nq.assess(many.q, smooth_log).bellman_error < 0.8 * early


def test_the_scalar_gain_converges_where_a_slow_sinusoid_conditions_the_error():
    period, frequencies = 0.1, np.array([0.1, 2**0.5, 3**0.5])
    waves = np.exp(1j * np.outer(period * np.arange(30_000), frequencies))
    response = 1 / (1 + 1j * frequencies - frequencies**2)
    x, u = np.stack([waves @ response, waves @ (1j * frequencies * response)], 1).imag, waves.sum(1).imag
    data = nq.Recording.from_arrays(x, u, period=period, hold=False)
    assert relative(nq.fit(five_terms(data), data, solver=nq.Online(gain="scalar"), beta=0.1).gain, IV_B_GAIN) < 0.03


def test_a_finite_chain_agrees_with_value_iteration(rng):
    transitions, levels = rng.dirichlet(0.3 * np.ones(5), (3, 5)), np.arange(5.0)
    problem = nq.Problem("(x - 2)**2 + abs(sin(2*u))*x/4", discount=0.2, choices={"u": [0, 1, 2]})
    data = nq.simulate(MarkovChain(transitions), nq.RandomSteps(choices=[[0, 1, 2]]), duration=200, trajectories=1000)
    result = nq.fit(problem, data)
    rates = (levels - 2) ** 2 + np.abs(np.sin(2 * np.arange(3)))[:, None] * levels / 4
    costs = (rates + np.exp(-0.2) * np.einsum("uxy,uy->ux", transitions, rates)) / 2
    value, policy = reference.value_iteration(transitions, costs, np.exp(-0.2))
    x = torch.tensor(levels)[:, None]
    assert result.method["kind"] == "indicators"
    assert relative(result.q.value(x), value) < 0.02
    assert result.q.policy(x)[:, 0].tolist() == policy.tolist()


@pytest.fixture(scope="module")
def agents():
    config = read_config(ROOT / "configs/paper_c.toml")
    plant = build.environment(config)
    (problem,) = build.problems(config, plant)
    return config, plant, problem, build.recording(config, plant, problem, "cpu")


@pytest.mark.parametrize("online", [False, True])
def test_example_iv_c(agents, online):
    config, plant, problem, data = agents
    q = build.q_function(config, problem, data, 0) if online else problem
    result = nq.fit(q, data, solver="online" if online else None)
    gains, limit = result.gain[:, 0], reference.mean_field_gains(plant.a, plant.b, 0.1)
    assert (np.abs(gains[:4] / limit[:4] - 1) < [0.1, 0.25]).all()
    assert np.abs(gains[4]).max() < 0.15


def test_a_batch_of_agents_learns_what_each_would_alone(agents):
    _, _, problem, data = agents
    rows = data.excerpt()
    alone = nq.Recording.from_arrays(rows.states[1], rows.inputs[1], time=rows.time, states=["x", "z"], hold=False)
    (by_itself,) = nq.fit_many([nq.LinearQ(problem, alone)], alone)
    assert relative(nq.fit(problem, data).gain[1], by_itself.gain) < 1e-6
