"""Learning on the surrogate from few rows, and the parts of the surrogate that allow it."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from problems import SWING_UP, A, B, held_log, low_swings, recording, relative, stepped, swing, swing_cost

import neuralq as nq
from neuralq import reference
from neuralq.checks.judges import examine
from neuralq.rehearsal.choice import blank_table, log_teaches_better
from neuralq.rehearsal.lookahead import Lookahead
from neuralq.rehearsal.sweeps import fill
from neuralq.solvers.progress import Reporter
from neuralq.solvers.solver import Objective, Task
from neuralq.surrogates.endings import Endings
from neuralq.surrogates.fitted_cost import FittedCost
from neuralq.surrogates.remainder import fit_remainder

CHAIN = np.array([[-0.5, 1, 0], [0, -0.5, 1], [0, -1, -1]]), np.array([[0.0], [0], [1]])
CHAIN_COST = nq.Problem(Q=np.eye(3), R=[[0.1]], discount=0.5)


def test_a_table_agrees_with_the_riccati_equation():
    data = recording(*held_log(excitation=3))
    world = examine(nq.Problem("x1**2 + x2**2 + u**2", discount=0.5, limits={"u": (-2, 2)}), data).world
    fill(table := blank_table(world), world)
    gain, value = reference.sampled_riccati(A, B, np.eye(2), 1, 0.5, 0.05)[:2]
    x = data.excerpt().states
    assert relative(table.policy(x), -x.numpy() @ gain.T) < 0.06
    # Interpolation acts as a faint noise, which adds a constant to J.
    assert relative(table.value(x) - table.value(0 * x), (x.numpy() @ value * x.numpy()).sum(1)) < 0.03


def test_500_rows_that_never_reach_the_top_swing_the_pendulum_up(tmp_path):
    data = low_swings(0.7)
    assert data.excerpt().states[:, 0].cos().max() < np.cos(0.45)
    result = nq.fit(SWING_UP, data)
    assert (result.method["kind"], result.method["source"]) == ("table", "surrogate")
    assert swing_cost(result.q) < 0.125
    nq.save(result.q, tmp_path / "q.safetensors")
    x = data.excerpt().states
    assert torch.equal(nq.load(tmp_path).policy(x), result.q.policy(x))
    with pytest.raises(nq.InputError, match="filled by rehearsal"):
        nq.fit(result.q, data, rehearse=False)


def test_a_table_keeps_to_inputs_like_the_logged_ones():
    problem = nq.Problem(SWING_UP.cost, discount=0.3, angles=["angle"], limits={"torque": (-100, 100)})
    first, second = (nq.fit(problem, data := low_swings(0.2)).q for _ in range(2))
    for result in nq.fit_many([first, second], data):
        assert 2.5 < result.q.policy(data.excerpt().states).abs().max() < 3.01


@pytest.mark.parametrize("penalty", [1, 1e-7])
def test_a_penalty_for_falling_is_shunned_in_any_units(penalty):
    random = np.random.default_rng(0)
    u = random.choice([-2.0, 2.0], (60, 60, 1))
    x = stepped(swing, random.uniform(-0.1, 0.1, (60, 2)), u)
    falls = [np.arange(last + 1) == last for last in (abs(x[:, 1:, 0]) > 0.4).argmax(1)]
    states, inputs = ([run[: len(each)] for run, each in zip(signal, falls, strict=True)] for signal in (x, u))
    data = recording(states, inputs, rewards=[-penalty * each for each in falls], terminals=falls)
    controller, y = nq.fit(nq.Problem(discount=0.4, choices={"u": [-2, 2]}), data).q.controller(), x[:, 0]
    for _ in range(200):
        y = swing(y, controller(y))
    assert abs(y[:, 0]).max() < 0.4


def test_swings_near_the_bottom_are_refused():
    with pytest.raises(nq.Rejected, match="only covers angle"):
        nq.fit(SWING_UP, low_swings(2.2))


def test_sensor_noise_does_not_bias_a_rehearsed_network():
    data = recording(*held_log(*CHAIN, rows=3000, period=0.1, sensor=0.04), period=0.1)
    result = nq.fit(CHAIN_COST, data, make_q=nq.MLP)
    gain, x = reference.sampled_riccati(*CHAIN, np.eye(3), 0.1, 0.5, 0.1)[0], data.excerpt().states
    assert result.method["solver"] == "lookahead"
    learned = -np.linalg.lstsq(x, result.q.policy(x).detach())[0].T
    assert relative(learned, gain) < 0.1  # from the log alone, it is 0.27


def test_looking_ahead_resumes_bit_for_bit():
    data = recording(*held_log(*CHAIN, rows=300, period=0.1), period=0.1)
    solver, states = Lookahead(examine(CHAIN_COST, data).world, 120), []

    def keep(progress):
        states.append({name: each.clone() for name, each in progress.state().items()})

    whole, resumed = nq.MLP(CHAIN_COST, data), nq.MLP(CHAIN_COST, data, seed=1)
    solver.learn(whole, Task(data, Objective()), Reporter([keep]))
    solver.learn(resumed, Task(data, Objective(), resume=states[0]), Reporter())
    assert states[0]["step"] < 120
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.parametrize(
    ("rough", "kicks", "runs", "expected"),
    [(1, 0, 200, True), (1, 0, 8, False), (0, 0, 200, False), (0, 1, 200, False)],
)
def test_the_log_comes_first_only_if_it_is_long_and_the_surrogate_wrong(rough, kicks, runs, expected):
    random = np.random.default_rng(0)

    def step(x, u):
        """Teeth that are too fine for the surrogate, and grow with the state."""
        push = rough * (0.3 + 2 * x[:, :1] ** 2) * np.sin(90 * x[:, :1] + 70 * x[:, 1:]) + kicks * random.normal(
            size=u.shape
        )
        return x + 0.05 * np.c_[x[:, 1:], 4 * u + push - x[:, :1] - x[:, 1:]]

    u = random.uniform(-1, 1, (runs, 100, 1))
    data = recording(stepped(step, random.uniform(-2, 2, (runs, 2)), u), u)
    assert log_teaches_better(examine(nq.Problem("x1**2 + u**2", discount=1), data).world) == expected


def test_a_remainder_finds_a_smooth_function_and_doubts_it_beyond_the_rows():
    z = torch.randn(600, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).clamp(-2, 2)

    def truth(z):
        return 1 / (1 + (z[:, :1] + z[:, 1:2]).square() / 4)

    found = fit_remainder(z[:400], torch.ones_like(z[:400, :1]), truth(z[:400]), torch.zeros(1))
    near, far = (found.waves(each) @ found.weights + found.change for each in (z[400:], 3 * z[400:]))
    assert relative(near[0], truth(z[400:])) < 0.01
    assert far[1:].std(0).mean() > 20 * near[1:].std(0).mean()


def test_noise_leaves_no_remainder():
    z, errors = torch.randn(2, 2000, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert fit_remainder(z, torch.ones_like(z[:, :1]), errors, torch.zeros(2)) is None


def test_an_end_stop_does_not_bend_the_surrogate():
    def free(x, u):
        return np.stack([x[:, 0] + 0.05 * x[:, 1], x[:, 1] + 0.2 * u[:, 0]], 1)

    def stopped(x, u):
        return free(x, u) - np.c_[0 * u, x[:, 1:] * (x[:, :1] * x[:, 1:] > 0) * (abs(x[:, :1]) > 1) * 0.6]

    random = np.random.default_rng(0)
    u = random.uniform(-1, 1, (20, 100, 1))
    x = stepped(stopped, np.zeros((20, 2)), u)
    assert (abs(x[..., 0]) > 1).mean() > 0.02
    model = examine(nq.Problem("x1**2 + u**2", discount=1), recording(x, u)).surrogate
    y, v = random.uniform(-0.7, 0.7, (200, 2)), random.uniform(-1, 1, (200, 1))
    state = model.rest_state(torch.tensor(y), torch.tensor(v))
    assert relative(0.05 * model(state, torch.tensor(v))[:, :2], free(y, v) - y) < 0.02


def test_walls_and_rewards_are_learned():
    """The reward is for the state that a step reaches, and an episode ends beyond either of two limits."""
    random = np.random.default_rng(0)
    x = random.uniform(-1.2, 1.2, (1500, 2, 2))
    x[:, 0] *= 0.6
    u, ended = random.normal(size=(1500, 2, 1)), (abs(x[:, 1, 0]) > 1) | (x[:, 1, 1] > 0.8)

    def cost(x, u):
        return np.tanh(x[..., 0] * x[..., 1]) + x[..., 0] ** 2 + 0.1 * u[..., 0] ** 2

    costs = np.stack([0.05 * cost(x[:, 1], u[:, 0]), np.zeros(1500)], 1)
    rows = recording(x, u, costs=costs).excerpt()
    y, v, flat = random.uniform(-1.15, 1.15, (500, 2)), random.normal(size=(500, 1)), torch.tensor([False, False])
    assert relative(FittedCost(rows, flat)(torch.tensor(y), torch.tensor(v)), cost(y, v)) < 0.01
    rows = type(rows)(**rows.tensors() | {"terminal": torch.tensor(np.c_[0 * ended, ended].ravel() > 0)})
    goes_on = Endings(rows, flat)(torch.tensor(y)).numpy() > 0.5
    assert (goes_on == ((abs(y[:, 0]) < 1) & (y[:, 1] < 0.8))).mean() > 0.98


def test_rounds_find_a_reward_that_random_inputs_miss():
    gym = nq.Gym("MountainCarContinuous-v0")
    assert -nq.evaluate(nq.fit_in_rounds(gym, 3000).q, gym, episodes=10).totals.mean() > 90


def test_1000_samples_of_rewards_give_a_table_that_exports(tmp_path):
    gym = nq.Gym(gymnasium.make("Pendulum-v1"))
    q = nq.fit_in_rounds(gym, 1000).q
    trial = nq.evaluate(q, gym)
    assert trial.totals.mean() < 153  # dynamic programming on the true plant gives 143.8
    nq.export_onnx(q, tmp_path / "q.onnx")
    x = trial.rows.states[::50].float()
    (exported,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"measurement": x.numpy()})
    np.testing.assert_allclose(exported, q.policy(x).detach(), atol=1e-3)
