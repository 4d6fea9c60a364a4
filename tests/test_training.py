"""Training as researchers do it: their own loops, modules, optimizers, loaders and TensorBoard."""

import copy
import itertools

import numpy as np
import pytest
import torch
from problems import SWING_UP, UNIT_COST, A, B, held_log, linear_policy, policy_error, recording, relative, swing_log
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn
from torch.utils.data import DataLoader

import neuralq as nq
from neuralq import reference
from neuralq.checks.course import Convoy
from neuralq.losses.smoothed import SmoothedResidual

GAIN, VALUE = reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, 0.05)[:2]
LOSSES = [nq.GalerkinLoss, nq.BellmanLoss, nq.BellLPLoss]


@pytest.fixture(scope="module")
def log():
    return recording(*held_log(rows=3000, shape=lambda u: u + u[::20].repeat(20, 0)))


def error(q, log):
    return policy_error(q, log, linear_policy(GAIN))


def descend(loss, batches, steps, rate=0.01):
    optimizer = torch.optim.Adam(loss.q.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for windows in itertools.islice(batches, steps):
        optimizer.zero_grad()
        loss(windows).backward()
        optimizer.step()
        schedule.step()


def learned(q, log, **settings):
    try:
        return nq.fit(q, log, **settings).q
    except nq.Rejected as rejection:  # a few steps show the mechanism, but make no controller
        return rejection.result.q


def noisy_trunk():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Dropout(0.1), nn.Linear(32, 32), nn.SiLU())


def test_bell_lp_trains_a_network_from_a_cold_start(log):
    q = nq.MLP(UNIT_COST, log)
    descend(nq.BellLPLoss(q), nq.minibatches(q, log), 1500)
    x = log.excerpt().states
    assert error(q, log) < 0.08
    assert relative(q.value(x), ((x.numpy() @ VALUE) * x.numpy()).sum(-1)) < 0.2


def test_bell_lp_is_convex_in_a_fixed_basis(log):
    q = nq.LinearQ(UNIT_COST, log, nq.Polynomial(4))
    loss, windows, random = nq.BellLPLoss(q, kappa=10), next(nq.minibatches(q, log)), torch.Generator().manual_seed(0)

    def at(weights):
        nn.utils.vector_to_parameters(weights, q.parameters())
        return loss(windows).item()

    for a, b in 1e-3 * torch.randn(20, 2, q.theta.numel() + q.value_weights.numel(), generator=random).double():
        assert at((a + b) / 2) < (at(a) + at(b)) / 2


class VanDerPol(nq.Plant):
    states, inputs, period, start = ("x1", "x2"), ("u",), 0.05, (2.0, 2.0)

    def __call__(self, x, u):
        place, speed = x.unbind(-1)
        return torch.stack([speed, (1 - place**2) * speed - place + u[..., 0]], -1)


def test_bell_lp_is_as_good_as_galerkin_on_a_basis_that_cannot_hold_j():
    data = nq.simulate(VanDerPol(), nq.RandomSteps(-4, 4), duration=2, trajectories=200)
    results = (
        nq.fit(nq.LinearQ(UNIT_COST, data, nq.Polynomial(4)), data, loss=each) for each in ("galerkin", "bell-lp")
    )
    galerkin, program = (nq.evaluate(each.q, VanDerPol()).costs.mean() for each in results)
    assert program < 1.05 * galerkin


@pytest.mark.parametrize(
    ("loss", "warm_start", "stages"),
    [
        ("bell-lp", None, ["bell-lp"]),
        ("bell-lp", True, ["galerkin", "bell-lp"]),
        ("bellman", None, ["galerkin", "bellman"]),
        ("bellman", False, ["bellman"]),
    ],
)
def test_the_warm_start_is_a_setting(log, loss, warm_start, stages):
    seen, solver = [], nq.Minibatch(steps=30, warm_start=warm_start)
    learned(nq.MLP(UNIT_COST, log), log, loss=loss, solver=solver, callbacks=[seen.append])
    assert [each.stage for each in seen] == [*stages, "verdict"]


@pytest.mark.parametrize("loss", ["galerkin", "bellman", "bell-lp"])
def test_a_trunk_with_batch_norm_and_dropout_learns_and_then_acts_row_by_row(log, loss):
    trunk = noisy_trunk()
    q = nq.fit(nq.MLP(UNIT_COST, log, trunk), log, loss=loss, solver=nq.Minibatch(steps=1500)).q
    x = log.excerpt().states[::300]
    assert error(q, log) < 0.15
    assert trunk.training and trunk[1].num_batches_tracked == (666 if loss == "bellman" else 1000)
    torch.testing.assert_close(q.policy(x), torch.stack([q.policy(row) for row in x]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("part", [slice(None), slice(2)])
@pytest.mark.parametrize("leave", [nn.Module.eval, lambda module: module.requires_grad_(False)])
def test_a_trunk_that_was_frozen_or_put_in_eval_is_left_so(log, leave, part):
    trunk = noisy_trunk()
    leave(trunk[part])
    before = copy.deepcopy(trunk)
    learned(nq.MLP(UNIT_COST, log, trunk), log, solver=nq.Minibatch(steps=20))
    assert [each.training for each in trunk.modules()] == [each.training for each in before.modules()]
    assert all(map(torch.equal, trunk.buffers(), before.buffers()))
    frozen = [(a, b) for a, b in zip(trunk.parameters(), before.parameters(), strict=True) if not b.requires_grad]
    assert all(torch.equal(a, b) and not a.requires_grad for a, b in frozen)


def test_the_target_follows_running_statistics(log):
    q = nq.MLP(UNIT_COST, log, noisy_trunk())
    loss = nq.GalerkinLoss(q)
    descend(loss, nq.minibatches(q, log), 150, rate=1e-5)
    assert relative(loss.target.trunk[1].running_var, q.trunk[1].running_var) < 0.1


@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_gives_one_value_for_one_batch(log, kind):
    q = nq.MLP(UNIT_COST, log)
    loss, batches = kind(q), nq.minibatches(q, log)
    descend(loss, batches, 20)
    windows = next(batches)
    first, _, again = loss(windows), loss(next(batches)), loss(windows)
    assert first == again


@pytest.mark.parametrize("kind", LOSSES[:2])
def test_lbfgs_in_a_plain_loop_on_one_batch(log, kind):
    q = nq.LinearQ(UNIT_COST, log)
    loss, windows = kind(q), next(nq.minibatches(q, log, 1000))
    optimizer = torch.optim.LBFGS(q.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(windows)).backward()
        return value

    for _ in range(80):
        optimizer.step(closure)
    assert error(q, log) < 0.02


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, "lbfgs"])
def test_lbfgs_in_minibatches(log, optimizer):
    assert error(nq.fit(nq.LinearQ(UNIT_COST, log), log, solver=nq.Minibatch(optimizer=optimizer)).q, log) < 0.01


def test_a_users_scheduler_sets_the_rate_and_resumes(log):
    def halving(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 70, 0.5)

    rates, states, solver = [], [], nq.Minibatch(steps=300, learning_rate=0.08, scheduler=halving)

    def watch(progress):
        if progress.state:
            rates.append(progress.scalars["optimizer/learning_rate"])
            states.append(copy.deepcopy(progress.state()))

    whole = learned(nq.LinearQ(UNIT_COST, log), log, solver=solver, callbacks=[watch])
    assert rates == [0.04, 0.02, 0.005]
    assert torch.equal(learned(nq.LinearQ(UNIT_COST, log), log, solver=solver, resume=states[0]).theta, whole.theta)


def test_windows_come_through_a_data_loader(log):
    q = nq.LinearQ(UNIT_COST, log)
    loader = DataLoader(nq.WindowDataset(q, log), batch_size=128, shuffle=True, generator=torch.Generator())
    descend(nq.GalerkinLoss(q), itertools.chain.from_iterable(itertools.repeat(loader)), 1000, rate=0.03)
    assert error(q, log) < 0.02
    loader = DataLoader(nq.minibatches(q, log), batch_size=None, num_workers=2)
    assert len({batch.states.sum().item() for _ in range(2) for batch in itertools.islice(loader, 4)}) == 8


@pytest.mark.parametrize(
    ("make", "settings", "tolerance"),
    [
        (nq.LinearQ, {}, 1e-3),
        (nq.LinearQ, {"loss": "bell-lp"}, 1e-2),
        (nq.LinearQ, {"loss": "bellman"}, 1e-3),
        (nq.LinearQ, {"solver": "online"}, 1e-2),
        (nq.LinearQ, {"solver": "online", "beta": 1.0}, 1e-2),
        (nq.LinearQ, {"solver": "online", "loss": "bell-lp"}, 1e-2),
        (nq.LinearQ, {"solver": "minibatch"}, 1e-2),
        (nq.LinearQ, {"rehearse": True}, 1e-3),
        (lambda *both: nq.LinearQ(*both, nq.RBF(60)), {}, 0.1),
        (nq.MLP, {"solver": nq.Minibatch(steps=800)}, 0.1),
    ],
)
def test_single_precision_from_the_start(log, make, settings, tolerance):
    q = nq.fit(make(UNIT_COST, log).float(), log, **settings).q
    assert {each.dtype for each in q.state_dict().values() if each.is_floating_point()} == {torch.float32}
    assert error(q, log) < tolerance


@pytest.mark.parametrize("make", [nq.LinearQ, nq.MLP, lambda *both: nq.LinearQ(*both, nq.RBF(40))])
def test_the_costate_composes_with_torch_func(log, make):
    q, x = make(UNIT_COST, log).double(), log.excerpt().states[5::500]
    descend(nq.GalerkinLoss(q), nq.minibatches(q, log), 20)
    torch.testing.assert_close(torch.vmap(q.costate)(x), q.costate(x))
    slopes = torch.stack([(q.costate(x + step) - q.costate(x - step)) / 2e-5 for step in 1e-5 * torch.eye(2)], -1)
    assert relative(torch.vmap(torch.func.jacrev(q.costate))(x), slopes) < 1e-3


def test_a_compiled_q_function_or_trunk_is_saved_as_the_plain_one(log, tmp_path):
    q, x = nq.MLP(UNIT_COST, log, torch.compile(noisy_trunk(), backend="eager")), log.excerpt().states[:9]
    nq.save(torch.compile(q, backend="eager"), tmp_path / "q")
    fresh = noisy_trunk().apply(lambda module: getattr(module, "reset_parameters", int)())
    torch.testing.assert_close(nq.load(tmp_path / "q", trunk=fresh).value(x), q.value(x))


def test_tensorboard_shows_the_settings_the_stages_and_every_fit(log, tmp_path):
    for steps in (300, 150):
        solver, board = nq.Minibatch(steps=steps, learning_rate=0.03), nq.TensorBoard(tmp_path)
        learned(nq.LinearQ(UNIT_COST, log), log, loss="bellman", solver=solver, callbacks=[board])
    first, second = (EventAccumulator(str(each)).Reload() for each in (tmp_path, tmp_path / "fit2"))
    for run, warm, own in [(first, [100, 200], [300]), (second, [100], [150])]:
        assert [[each.step for each in run.Scalars(f"stage/{name}")] for name in ("galerkin", "bellman")] == [warm, own]
        assert all(each.value > 0 for each in run.Scalars("optimizer/gradient_norm"))
        assert len(run.Scalars("result/seconds")) == 1
        content = run.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        settings = metadata.parse_session_start_info_plugin_data(content).hparams
        assert (settings["loss"].string_value, settings["steps"].number_value) == ("bellman", own[0])
    assert first.Scalars("optimizer/learning_rate")[0].value == pytest.approx(0.015, rel=0.02)


@pytest.mark.parametrize("hold", [True, False])
def test_the_eligibility_vector_carries_the_gradient_across_chunks(hold):
    x, u = held_log(rows=90)
    data = recording([x[:33], x[33:]], [u[:33], u[33:]], hold=hold)
    q, rows, overlap = nq.MLP(UNIT_COST, data, layers=[6]).double(), data.excerpt(), 1 if hold else 2

    def gradient(*chunks):
        residual = SmoothedResidual(q, beta=0.7)
        outputs = [residual(rows[chunk])[0] for chunk in chunks]
        slopes = [torch.autograd.grad(each.square().sum(), residual.trained) for each in outputs]
        return sum(map(nn.utils.parameters_to_vector, slopes))

    chunks = [slice(start, start + 10 + overlap) for start in range(0, 88, 10)]
    assert relative(gradient(*chunks), gradient(slice(None))) < 1e-10


@pytest.mark.parametrize("loss", ["bellman", "galerkin"])
def test_a_network_learns_on_line_in_constant_memory(loss):
    x, u = held_log(rows=30_000, shape=lambda u: u + u[::20].repeat(20, 0))
    first = recording(x[:2000], u[:2000])
    learner, sizes = nq.OnlineLearner(nq.MLP(UNIT_COST, first), loss), set()
    with torch.no_grad():
        for part in np.array_split(np.arange(len(x)), 77):
            learner.update(x[part], u[part])
            sizes.add(len(learner.rule.tail))
    assert len(sizes) == 1
    assert error(learner.q, first) < 0.2


@pytest.mark.parametrize("outputs", [False, True])
def test_checks_in_a_batch_are_those_of_each_alone(outputs, monkeypatch):
    x, u = held_log(rows=1500, sensor=0.002, excitation=3)
    data = recording(x[:, 0], u, outputs=["y"]) if outputs else swing_log(2000)
    problem = nq.Problem("y**2 + 0.1*u**2", discount=0.5, limits={"u": (-1, 1)}) if outputs else SWING_UP
    history, batches, run = nq.History(1, 1) if outputs else None, [], Convoy._run
    monkeypatch.setattr(Convoy, "_run", lambda self, *starts: batches.append(len(self.qs)) or run(self, *starts))
    qs = [nq.MLP(problem, data, layers=[16], history=history, seed=seed).double() for seed in range(3)]
    results = nq.fit_many(qs, data, solver=nq.Minibatch(steps=200))
    assert batches == [3] and len({each.predicted_cost for each in results}) == 3
    for result in results:
        alone = nq.assess(result.q, data)
        assert result.predicted_cost == pytest.approx(alone.predicted_cost, rel=1e-6)
        assert [each["outcome"] for each in result.checks] == [each["outcome"] for each in alone.checks]
