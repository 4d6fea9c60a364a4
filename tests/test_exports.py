"""C, ONNX, python-control and the printed equation are each the Python controller."""

import copy
import math
import re
from collections import defaultdict
from functools import cache

import control
import numpy as np
import onnxruntime
import pytest
import rigs
import torch
from compiled import Compiled
from fixtures.make import FOLDER, KINDS
from loops import PERIOD, TRACK, Lags, Rig
from problems import SWING_UP, UNIT_COST, A, B, held_log, recording, swing_log
from torch import nn

import neuralq as nq

pytestmark = pytest.mark.filterwarnings("ignore:The set point")
EXPORTED = [name for name in KINDS if name != "agents"]
PAIR = Rig(-np.diag([0.6, 0.9]), np.eye(2), [[1, -0.6], [0.5, 1]], delay=1)


def saved(name):
    return nq.load(FOLDER / f"{name}.safetensors")


def calls(q, rng, count=6):
    """A measurement, and the other arguments by name."""
    controller = q.controller()
    sizes = {"setpoint": controller.tracked, "disturbance": controller.disturbances, "applied": controller.inputs}
    for _ in range(count):
        y = rng.normal(size=len(controller.measurements)) * (4 if q.problem.angles else 0.1)
        yield y.astype("f"), {key: 0.05 * rng.normal(size=len(each)).astype("f") for key, each in sizes.items() if each}


@pytest.mark.parametrize("name", EXPORTED)
def test_c_takes_the_same_steps_and_outlasts_bad_readings(name, tmp_path, rng):
    q = saved(name)
    compiled, controller = Compiled(q, tmp_path), q.controller()
    for y, given in calls(q, rng, 12):
        given = {key: each for key, each in given.items() if rng.random() < 0.6}
        covered = controller.covers(y, setpoint=given.get("setpoint"))
        np.testing.assert_allclose(u := compiled(y, **given), controller(y, **given), rtol=1e-3, atol=2e-4)
        assert compiled.flag == 2 * (not covered) or "applied" in given or len(q.names) > 8
        for spoiled in ({"y": y * np.nan}, {"y": y + np.inf}, *({"y": y, key: np.nan * given[key]} for key in given)):
            assert (compiled(**spoiled) == u).all() and compiled.flag == 1
    compiled(np.full_like(y, 50))
    assert compiled.flag == 2


@pytest.mark.parametrize("name", EXPORTED)
def test_onnx_takes_the_same_steps_and_outlasts_bad_readings(name, tmp_path, rng):
    q, asks = saved(name), name not in ("mlp", "outputs", "scheduled")
    nq.export_onnx(q, tmp_path / "q.onnx", applied=asks, flags=asks)
    session, controller = onnxruntime.InferenceSession(tmp_path / "q.onnx"), q.controller()
    limits = q.problem.box(controller.inputs, 1)[:2]
    state = {each.name: np.zeros((2, each.shape[1]), "f") for each in session.get_inputs() if each.name == "state"}

    def run(y, given):
        """The second plant's sensor has failed for good."""
        given = {key: np.stack([each, each]) for key, each in given.items()}
        u, *others = session.run(None, {"measurement": np.stack([y, y + np.inf])} | given | state)
        state.update(zip(state, others, strict=False))
        assert np.isfinite(u).all() and (not asks or others[-1][1] == 1)
        return u[0], others[-1][0] if asks else None

    for y, given in calls(q, rng):
        given = {key: each for key, each in given.items() if asks or key != "applied"}
        u, flag = run(y, given)
        np.testing.assert_allclose(u, controller(y, **given), rtol=1e-3, atol=1e-4)
        held, bad = run(y * np.nan, given)
        assert not asks or (flag in (0, 2) and bad == 1)
        assert not (state or asks) or np.allclose(held, u if state else given["applied"].clip(*limits), atol=1e-6)


def test_every_function_of_a_formula_exports(tmp_path, rng):
    names = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "exp", "abs", "sign", "wrap"]
    terms = [f"{name}(x1/3)" for name in names] + [f"{name}(2 + x2)" for name in ("log", "log10", "sqrt")]
    terms += ["atan2(x1, 1 + x2)", "min(x1, x2)", "max(x1, 0.1)", "(2 + x1)**1.5", "2**x2", "x1**3"]
    problem = nq.Problem("x1**2 + cosh(x2)*(1 + u**2)", discount=0.1)
    q = nq.LinearQ(problem, recording(*held_log()), nq.Formulas(["x1**2"], terms), tied=True)
    q.theta.data[:-1] = torch.tensor(rng.normal(size=len(q.theta) - 1))
    nq.export_onnx(q, tmp_path / "q.onnx")
    y = 0.2 * rng.normal(size=(30, 2)).astype("f")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"measurement": y})
    compiled = Compiled(q, tmp_path)
    for u in (exported, [compiled(each) for each in y]):
        np.testing.assert_allclose(u, q.controller()(y), atol=1e-5)


def test_a_trunk_of_your_own_exports_or_names_what_cannot(tmp_path, rng):
    activations = [nn.BatchNorm1d(8), nn.GELU(), nn.ELU(), nn.LeakyReLU(), nn.Softplus(), nn.Dropout(), nn.ReLU()]
    trunk = nn.Sequential(nn.Linear(2, 8), *(each for one in activations for each in (one, nn.Linear(8, 8)))).double()
    q, y = nq.MLP(UNIT_COST, data := recording(*held_log()), trunk), rng.normal(size=(9, 2)).astype("f")
    nq.export_onnx(q, tmp_path / "q.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"measurement": y})
    compiled = Compiled(q, tmp_path, double=True)
    np.testing.assert_allclose(exported, q.controller()(y), rtol=1e-5)
    np.testing.assert_allclose([compiled(each) for each in y], q.controller()(y), rtol=1e-9)
    with pytest.raises(nq.InputError, match=r"softmax.*ONNX"):
        nq.export_c(nq.MLP(UNIT_COST, data, nn.Softmax(1)), tmp_path)


@pytest.mark.parametrize(("Kind", "tracks"), [(rigs.Drum, False), (rigs.Drum, True), (rigs.Drive, False)])
def test_c_follows_the_python_loop_on_a_rig(Kind, tracks, tmp_path):
    rig = Kind(0)
    q = nq.fit(nq.Problem(track=["y"], limits=rig.problem.limits) if tracks else rig.problem, rig.record("dither")).q
    rig.resolution = 1e-12  # or a reading that is rounded the other way parts any two runs

    def trajectory(controller):
        return copy.deepcopy(rig).run(lambda y, _: controller(y[0]), 1000, knock=rig.knock)[1:3]

    for mine, exact in zip(trajectory(Compiled(q, tmp_path)), trajectory(q.controller()), strict=True):
        assert np.abs(mine - exact).max() < 1e-3 * np.ptp(exact)


@pytest.mark.parametrize("tracks", [False, True])
def test_single_precision_holds_a_pressure_to_its_last_digits(tracks, tmp_path):
    rig, (y, u, _) = Lags(), Lags().log()
    data = recording(101325 + 10 * y, 5e4 + u, PERIOD, outputs=["p"])
    cost = {"track": ["p"]} if tracks else {"cost": "(p - 101326)**2 + 10*(u - 50000.1)**2", "discount": 0.1}
    q = nq.fit(nq.Problem(**cost, limits={"u": (49999, 50001)}), data).q

    def trajectory(controller):
        given = {"setpoint": [101328.0]} if tracks else {}
        return 10 * rig.run(lambda y, _: controller(np.float32(101325 + 10 * y), **given) - 5e4, 600, load=0.2)[2]

    exact = trajectory(q.controller())
    assert np.abs(trajectory(Compiled(q, tmp_path)) - exact).max() < 1e-3 * np.ptp(10 * y)
    assert "typedef float controller_work" in (tmp_path / "controller.h").read_text()


@pytest.mark.parametrize("rehearse", [None, False])
def test_the_default_table_and_rbf_fit_in_64_kb_and_swing_up(rehearse, tmp_path):
    q = nq.fit(SWING_UP, swing_log(), rehearse=rehearse).q
    compiled, x = Compiled(q, tmp_path), swing_log().excerpt().states[::20].float().numpy()
    assert np.abs([compiled(each) for each in x] - q.controller()(x)).max() < 4e-3
    assert int(compiled.run("size", "controller.o").split()[9]) < 64_000


def test_c_keeps_to_limits_that_single_precision_cannot_hold(tmp_path):
    compiled = Compiled(saved("quadratic"), tmp_path)
    assert -0.1 <= compiled([9, 9])[0] < -0.0999999 and 0.1999999 < compiled([-9, -9])[0] <= 0.2
    compiled.reset()
    assert compiled([np.nan, 0], applied=[0.125])[0] == 0.125


def test_names_stay_in_comments_and_a_users_file_is_kept(tmp_path):
    data = recording(*held_log(), states=["a */ oops /*", "θ??/\n#error"])
    q = nq.fit(nq.Problem(Q=np.eye(2), R=1, discount=0.1), data).q
    assert Compiled(q, tmp_path)([1, 0]) == pytest.approx(q.controller()([1, 0]), rel=1e-5)
    (tmp_path / "controller.c").write_text("mine")
    with pytest.raises(nq.InputError, match="did not write it"):
        nq.export_c(q, tmp_path)
    assert (tmp_path / "controller.c").read_text() == "mine"


def lagging(memory=None, level=0.0):
    y, u, _ = Lags().log()
    problem = nq.Problem(f"(y - {level})**2 + 0.1*u**2", discount=0.1)
    data = recording(level + y, u, PERIOD, outputs=["y"])
    return nq.fit(nq.LinearQ(problem, data, history=memory), data, rehearse=True).q


@cache
def tracker():
    return nq.fit(TRACK, Lags().record())


def typed_in(text, calls):
    """The inputs of each row. Every value that is asked of rows before the first is that of the first."""
    code, past = re.sub(r"(\w+)\[(-\d+)\]", r"past['\1'][\2]", text), defaultdict(lambda: [0.0] * 99)
    functions = {"clip": np.clip, "sqrt": math.sqrt, "wrap": lambda a: (a + math.pi) % math.tau - math.pi}
    for names in calls:
        exec(code, functions | {"past": past}, names)
        for name, value in names.items():
            past[name].append(value)
        yield names


EQUATIONS = {
    **{name: lambda name=name: saved(name) for name in ("quadratic", "polynomial", "formulas", "outputs", "observer")},
    "means of rows": lambda: lagging(nq.History(2, 3, 5)),
    "large level": lambda: lagging(nq.History(2, 6), 101325.0),
    "tracker": lambda: nq.fit(nq.Problem(track=["y"], limits={"u": (-0.3, 0.3)}), Lags(fed=True).record()).q,
    "rate": lambda: nq.fit(nq.Problem(track=["y"], rates={"u": 0.4}, limits={"u": (-0.2, np.inf)}), Lags().record()).q,
    "like names": lambda: nq.fit(TRACK, recording(*held_log(sensor=0.01), states=["y", "y_speed"])).q,
    "two inputs": lambda: (
        nq.fit(nq.Problem(track=["y", "v"], limits={"u1": (-0.1, 0.1), "u2": (-1, 1)}), PAIR.record()).q
    ),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_equation_typed_in_as_printed_is_the_controller(name):
    q = EQUATIONS[name]()
    controller, level = q.controller(), 101325 * (name == "large level")
    names = [*controller.measurements, *(f"{each}_setpoint" for each in controller.tracked), *controller.disturbances]
    rows = level + 0.2 * np.sin(np.arange(-600, 100).clip(0)[:, None] / (3 + 7 * np.arange(len(names))))
    last, errors, sizes = (
        np.zeros(len(controller.inputs)),
        [],
        np.cumsum([len(controller.measurements), len(controller.tracked)]),
    )
    for row, values in zip(
        rows, typed_in(q.equation(), (dict(zip(names, each, strict=True)) for each in rows)), strict=True
    ):
        y, *others = (each if len(each) else None for each in np.split(row, sizes))
        u = controller(y, last, setpoint=others[0], disturbance=others[1])
        errors.append(u - (last := np.array([values[each] for each in controller.inputs])))
    assert np.abs(errors[-100:]).max() < 1e-5 and np.abs(last).max() > 1e-3


def test_a_name_that_is_no_variable_gets_one():
    q = nq.fit(nq.Problem(Q=np.eye(2), R=1, discount=0.1), recording(*held_log(), states=["T-1", "TIC.PV"])).q
    (values,) = typed_in(q.equation(), [{"_signal1": 1, "_signal2": 2}])
    assert values["u"] == pytest.approx(q.controller()([1, 2])[0]) and "# _signal1 is 'T-1'." in q.equation()
    assert nq.to_control(q).input_labels == ["T-1", "TIC_PV"]


def test_a_first_reading_that_is_bad_gives_one_of_the_choices(tmp_path):
    x, u = held_log(shape=np.sign)
    problem = nq.Problem("y**2 + 0.1*u**2", discount=0.1, choices={"u": [-1, 1]})
    q = nq.LinearQ(problem, recording(x[:, 0], u, outputs=["y"]), history=nq.History(1, 1))
    assert abs(Compiled(q, tmp_path)([np.nan])[0]) == 1


def test_a_controller_that_no_equation_holds_prints_none():
    for name in ("learned_tracker", "tracker", "mlp"):
        with pytest.raises(nq.InputError, match="Export it as C"):
            saved(name).equation()


def test_python_control_finds_the_reported_margins_on_the_true_plant():
    rig, result = Lags(), tracker()
    system = nq.to_control(result.q)
    assert isinstance(system, control.StateSpace) and system.input_labels == ["y", "y_setpoint"]
    plant = control.ss(rig.A, rig.B, rig.C, 0, PERIOD) * control.tf(1, [1, *[0] * rig.delay], PERIOD)
    speeds = np.geomspace(0.01, 30, 1000)
    loop = control.frd(-system[0, 0] * plant, speeds, smooth=True)
    gain, phase, distance, _, crossover, _ = control.stability_margins(loop)
    expected = {"peak_sensitivity": 1 / distance, "gain": gain, "phase": phase, "delay": np.radians(phase) / crossover}
    assert result.margins == pytest.approx(expected, rel=0.03)


def test_the_linear_part_of_a_limited_controller_is_its_gain():
    q = saved("quadratic")
    assert not isinstance(nq.to_control(q), control.StateSpace)
    np.testing.assert_allclose(nq.to_control(q, linear=True).D, -q.gain()[0], rtol=1e-8)
    scheduled = saved("scheduled")
    low, high = (abs(nq.to_control(scheduled, linear=True, at=[y])(np.exp(0.05j))[0, 0]) for y in (-0.3, 0.8))
    assert low > 2 * high


def test_a_state_space_keeps_a_goal_that_is_not_zero():
    q = nq.fit(nq.Problem("(x1 - 0.3)**2 + 0.01*(u - 0.3)**2", discount=0.1), recording(*held_log(excitation=3))).q
    names = {"inputs": ["u"], "outputs": ["x1", "x2"]}
    plant, system = control.ss(A, B, np.eye(2), 0, **names).sample(0.05), nq.to_control(q)
    loop = control.interconnect([plant, system], inplist=[], outlist=["x1", "x2"], check_unused=False)
    assert isinstance(system, control.StateSpace)
    assert control.input_output_response(loop, 0.05 * np.arange(300)).outputs[0, -1] == pytest.approx(0.3, rel=1e-3)
