"""Saving and loading: the same controller comes out as went in."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures.make import FOLDER, KINDS, observe, respond
from problems import SWING_UP, UNIT_COST, held_log, recording, relative

import neuralq as nq
from neuralq.plants.builtin import Pendulum
from neuralq.runs import checkpoint


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:The set point")
def test_a_released_checkpoint_opens_to_the_same_outputs(name):
    q, expected = (
        nq.load(FOLDER / f"{name}.safetensors"),
        json.loads((FOLDER / "outputs.json").read_text())[name],
    )
    for key, values in observe(q).items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:The set point")
def test_saving_again_changes_nothing(name, tmp_path):
    q = nq.load(FOLDER / f"{name}.safetensors")
    nq.save(q, tmp_path / "q.safetensors")
    assert observe(nq.load(tmp_path)) == observe(q)


def test_a_module_and_a_cost_of_your_own_are_passed_on_loading(tmp_path):
    def module():
        return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh())

    def cost(x, u):
        return x.square().sum(-1) + (1 + x[:, 0] ** 2) * u[:, 0] ** 2

    data, path = recording(*held_log()), tmp_path / "q.safetensors"
    for make, argument in [(nq.LinearQ, "basis"), (nq.MLP, "trunk")]:
        (result,) = nq.fit_many(
            [make(nq.Problem(cost, discount=0.5), data, module())], data, solver=nq.Minibatch(steps=30)
        )
        nq.save(result.q, path)
        assert observe(nq.load(path, cost=cost, **{argument: module()})) == observe(result.q)
        with pytest.raises(nq.InputError, match=f"{argument}=module"):
            nq.load(path, cost=cost)
        with pytest.raises(nq.InputError, match="cost=function"):
            nq.load(path, **{argument: module()})
        with pytest.raises(nq.InputError, match="does not match"):
            nq.load(path, cost=cost, **{argument: torch.nn.Linear(2, 3)})


def test_a_truncated_altered_foreign_or_newer_file_is_refused(tmp_path):
    whole, path = (FOLDER / "mlp.safetensors").read_bytes(), tmp_path / "q.safetensors"
    cases = {
        "cut short": whole[:-100],
        "checksum": whole[:-1] + bytes([whole[-1] ^ 1]),
        "did not write": safetensors.torch.save({"weight": torch.ones(3)}),
        "Upgrade": whole.replace(b'version\\": 1', b'version\\": 9'),
    }
    for complaint, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(nq.InputError, match=complaint):
            nq.load(path)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, smooth_q):
    def full(_):
        raise OSError(28, "No space left on device")

    nq.save(smooth_q, path := tmp_path / "q.safetensors")
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(nq.InputError, match="No space"):
        nq.save(nq.load(FOLDER / "mlp.safetensors"), path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("name", ["quadratic", "mlp", "rbf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_q_function_behaves_as_a_module(name, dtype, tmp_path):
    q = nq.load(FOLDER / f"{name}.safetensors")
    x = q.domain.scaling.centre + 0.05 * torch.randn(4, 5, len(q.names), dtype=torch.float64)
    assert q.policy(x.to(dtype)).dtype == dtype
    converted = copy.deepcopy(q).to(dtype)
    converted.load_state_dict(q.state_dict())
    nq.save(converted, tmp_path / "q.safetensors")
    assert {each.dtype for each in nq.load(tmp_path).parameters()} == {dtype}
    assert relative(converted.value(x.to(dtype)), q.value(x)) < 1e-3
    assert relative(converted.controller()(x[0]), q.policy(x[0])) < 1e-2


def test_the_controller_keeps_a_history_for_each_plant(rng):
    q = nq.load(FOLDER / "outputs.safetensors")
    y, batch, single = 0.1 * rng.normal(size=(6, 3, 1)), q.controller(), q.controller()
    together = np.stack([batch(each) for each in y])
    np.testing.assert_allclose([single(each[1]) for each in y], together[:, 1])
    x = torch.tensor([[0.02, y[-1, 1, 0], 0.3]], dtype=torch.float64)
    np.testing.assert_allclose(single([0.02], applied=[0.3]), q.policy(x)[0].detach())
    with pytest.raises(nq.InputError, match="finite"):
        single([np.nan])
    with pytest.raises(nq.InputError, match="reset"):
        batch(y[0, :2])
    single.reset()
    assert single.covers([0.0]) and not single.covers([5.0])


def test_learning_leaves_global_state_alone():
    data = recording(*held_log())
    before = torch.get_rng_state(), torch.get_num_threads()
    nq.fit_many([nq.MLP(UNIT_COST, data)], data, solver=nq.Minibatch(steps=5))
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()


def test_importing_changes_no_global_state():
    script = """
import sys, neuralq
assert "torch" not in sys.modules
import torch, numpy, matplotlib
def state():
    settings = numpy.geterr(), list(dict.items(matplotlib.rcParams))
    return torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(), settings
before = state()
from neuralq import *
assert fit and state() == before and "matplotlib.pyplot" not in sys.modules and "neuralq.reference" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_released_surrogate_opens_to_the_same_motion():
    expected = json.loads((FOLDER / "outputs.json").read_text())["surrogate"]
    np.testing.assert_allclose(respond(nq.load_surrogate(FOLDER / "surrogate.safetensors")), expected, atol=1e-6)


def unfinished(name):
    return checkpoint.read(FOLDER / f"unfinished_{name}.safetensors", "state to resume from")[1]


def test_a_run_that_version_1_left_unfinished_goes_on():
    data, shares = recording(*held_log()), []
    q, solver = nq.MLP(UNIT_COST, data, layers=[8]), nq.Minibatch(steps=600)
    nq.fit(q, data, solver=solver, resume=unfinished("minibatch"), callbacks=[lambda at: shares.append(at.done)])
    assert min(shares) >= 0.5
    x = data.excerpt().states
    whole = nq.fit(nq.MLP(UNIT_COST, data, layers=[8]), data, solver=solver).q
    assert relative(q.policy(x), whole.policy(x)) < 0.05


def test_rounds_that_version_1_left_unfinished_go_on():
    shares = []
    result = nq.fit_in_rounds(
        Pendulum(), 2000, SWING_UP, resume=unfinished("rounds"), callbacks=[lambda at: shares.append(at.done)]
    )
    assert min(shares) >= 0.2 and result.samples <= 2000
