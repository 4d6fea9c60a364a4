"""Each rule of rejection, on a case that it must catch. Switching a rule off fails its case."""

import re

import numpy as np
import pytest
import torch
from loops import MASS, TRACK, Lags, Rig, unstable_log
from problems import SWING_UP, UNIT_COST, A, B, held_log, low_swings, recording, relative, swing_log

import neuralq as nq
from neuralq import reference
from neuralq.checks.judges import DATA_CHECKS, LOOP_CHECKS
from neuralq.plants.builtin import Linear

FALLING, CATCH = np.array([[0, 1], [9, 0.0]]), np.array([[25, 6.0]])
OUTPUT_COST = nq.Problem("y**2 + 0.1*u**2", discount=0.1)


def dwell(rows):
    return lambda u: np.repeat(u, rows, 0)[: len(u)]


def learned(problem, data):
    return nq.fit_many([problem], data)[0]


def given(gain, data, problem=UNIT_COST):
    """The verdict on the Q-function of this problem, with its policy moved to this gain."""
    q = nq.LinearQ(problem, data, nq.Formulas(["x1**2", "x1*x2", "x2**2"], ["x1", "x2"]), tied=True)
    with torch.no_grad():
        gains = []
        for unit in torch.eye(len(q.theta), dtype=q.theta.dtype):
            q.theta.copy_(unit)
            gains.append(q.gain()[0][0])
        q.theta.copy_(torch.linalg.pinv(torch.stack(gains, 1)) @ torch.tensor(gain, dtype=q.theta.dtype))
    assert q.gain()[0][0].tolist() == pytest.approx(gain)
    return nq.assess(q, data)


def in_degrees():
    rows = swing_log().excerpt()
    x, u = rows.states.reshape(25, -1, 2) * torch.tensor([57.296, 1]), rows.inputs.reshape(25, -1, 1)
    return learned(SWING_UP, recording(x, u, states=["angle", "speed"], inputs=["torque"]))


def late_input():
    x, u = held_log(FALLING, feedback=CATCH, shape=dwell(5), excitation=3, sensor=0.001)
    return learned(UNIT_COST, recording(x[1:], u[:-1]))


def filled_forward():
    x, u = held_log(FALLING, period=0.01, rows=8000, feedback=CATCH, shape=dwell(13), excitation=5, sensor=1e-4)
    return learned(UNIT_COST, recording(x, np.repeat(u[::5], 5, 0), 0.01))


def nan_weights():
    q = nq.fit(UNIT_COST, data := recording(*held_log())).q
    q.theta.data[0] = torch.nan
    return nq.assess(q, data)


def weak_actuator():
    return nq.assess(nq.fit(UNIT_COST, recording(*held_log())).q, recording(*held_log(B=B / 10)))


def falling_log(**options):
    return recording(*held_log(FALLING, feedback=CATCH, shape=dwell(10), **{"excitation": 5} | options))


def runs_away_when_saturated():
    problem = nq.Problem(UNIT_COST.cost, discount=0.1, limits={"u": (-0.5, 0.5)})
    return learned(problem, falling_log())


def swings_when_saturated():
    """A bold gain on a plant that pumps itself up at large speeds, where a limited input cannot damp it."""

    class Pumped(nq.Plant):
        states, inputs = ("x1", "x2"), ("u",)

        def __call__(self, x, u):
            a, b = x.unbind(-1)
            return torch.stack([b, 2 * (1 - a * a) * b - a + u[..., 0]], -1)

    data = nq.simulate(Pumped(), nq.RandomSteps(-3, 3), duration=10, trajectories=30)
    return given([0.5, 6], data, nq.Problem(UNIT_COST.cost, discount=0.1, limits={"u": (-0.1, 0.1)}))


def slowly_drifting():
    """The log is too short to show that a mode which the law ignores grows."""
    return given([0, 0.4], recording(*held_log([[0.2, 0], [0, -1]], rows=100, process=0.1, seed=17)))


def ignored_in_rounds():
    """With no surrogate to explore on, the reward is never found."""
    with pytest.raises(nq.Rejected) as rejection:
        nq.fit_in_rounds(nq.Gym("MountainCarContinuous-v0"), 3000, rehearse=False)
    return rejection.value.result


def tracking(rig, **keys):
    return learned(nq.Problem(track=["y"], **keys), rig.record())


def washed_out():
    return tracking(Rig([[0, 1], [-1, -1]], [0, 1], [[0, 1]]))


def limited_square():
    y, u, _ = Lags().log()
    data = recording(np.c_[y, np.roll(u[:, 0], 1) ** 2], u, outputs=["y", "heat"])
    return learned(nq.Problem(track=["y"], limits={"heat": (-np.inf, 0.3)}), data)


def tampered(problem, rig, change):
    q = nq.fit(problem, data := rig.record()).q
    change(q.domain)
    return nq.assess(q, data)


CASES = {
    "inputs can hold the set points": washed_out,
    "inputs move the limited signals": limited_square,
    "peak as asked": lambda: learned(nq.Problem(track=["y"], peak_sensitivity=1.1), unstable_log()),
    "leaves no offset": lambda: tampered(TRACK, Lags(), lambda domain: domain.memory.highest.fill_(0.1)),
    "keeps its limits": lambda: tampered(
        nq.Problem(track=["y"], limits={"u": (-1, 1), "v": (-0.2, 0.2)}),
        MASS,
        lambda domain: domain.guards.highest.mul_(3),
    ),
    "angles in radians": in_degrees,
    "input on time": late_input,
    "input in every row": filled_forward,
    "goal in the data": lambda: learned(nq.Problem("(x1 - 3)**2 + u**2", discount=0.1), recording(*held_log())),
    "input varies freely": lambda: learned(UNIT_COST, recording(*held_log(excitation=0, process=0.3, feedback=CATCH))),
    "state is whole": lambda: learned(UNIT_COST, recording(*held_log(delay=2, sensor=1e-4))),
    "input has an effect": lambda: learned(UNIT_COST, recording(*held_log(B=0 * B, process=0.3))),
    "finite weights": nan_weights,
    "input acts as learned": weak_actuator,
    "loop is known": lambda: given([11, 3], falling_log(rows=300, process=1)),
    "stable": lambda: given([8, 6], falling_log()),
    "slow modes decay": slowly_drifting,
    "margin of stability": lambda: given([9.9, 3], falling_log()),
    "way is known": lambda: nq.assess(nq.fit(SWING_UP, swing_log(1000)).q, low_swings(0.1, runs=2, rows=30, noise=0.1)),
    "stays in bounds": runs_away_when_saturated,
    "comes to rest": swings_when_saturated,
    "beats doing nothing": lambda: given([3, 3], recording(*held_log())),
    "beats the log": lambda: given([100, 15], falling_log(excitation=2, process=0.3, rows=10_000)),
    "near the best": lambda: given([100, 15], falling_log()),
    "beats doing nothing on the plant": ignored_in_rounds,
}


@pytest.mark.parametrize("rule", DATA_CHECKS + LOOP_CHECKS)
def test_a_rule_catches_its_case(rule, tmp_path):
    result = CASES[rule]()
    page = nq.write_report(result, tmp_path / "report.html")[0].read_text(encoding="utf-8")
    assert re.search(f'class="failed"><td>{rule}</td><td>\\w', page) and "Rejected." in page
    assert result.verdict == "rejected"
    assert rule in [check["name"] for check in result.checks if check["outcome"] == "failed"]


def test_a_good_log_passes_every_rule_that_applies():
    result = nq.fit(UNIT_COST, falling_log(process=0.05))
    passed = {check["name"] for check in result.checks if check["outcome"] == "passed"}
    assert passed >= set(LOOP_CHECKS[:-1]) - {
        "peak as asked",
        "leaves no offset",
        "keeps its limits",
        "way is known",
    } and "failed" not in [check["outcome"] for check in result.checks]


def test_feedback_that_hides_an_unstable_plant_misleads_no_more_than_chance_must():
    """The dither is so faint that a tenth of these logs make the plant look stable. Limits are 2.5 standard errors."""
    plant, problem = np.array([[0, 1], [1, -0.3]]), nq.Problem("x1**2 + x2**2 + 0.15*u**2", discount=0.4)
    options = {"rows": 500, "feedback": np.array([[2, 1.0]]), "excitation": 0.1, "process": 0.3}
    results = (learned(problem, recording(*held_log(plant, 3 * B, seed=seed, **options))) for seed in range(200))
    growth = np.array([np.linalg.eigvals(plant - 3 * B @ each.gain).real.max() for each in results if not each.reasons])
    assert (growth > 0).sum() == 0 and (growth < 0).sum() > 40


def test_a_short_log_does_not_talk_the_controller_out_of_the_feedback_that_held_the_plant():
    """Chance and the fit's bias make some of these logs ask for a gain that leaves the plant hardly any stiffness."""
    plant, problem = np.array([[0, 1], [1.2, -0.3]]), nq.Problem("x1**2 + x2**2 + 0.15*u**2", discount=0.4)
    options = {"rows": 180, "feedback": np.array([[2, 1.0]]), "excitation": 1, "process": 0.3}
    results = (learned(problem, recording(*held_log(plant, 3 * B, seed=seed, **options))) for seed in range(100))
    stiffness = np.array([3 * each.gain[0, 0] - 1.2 for each in results if not each.reasons])
    assert (stiffness < 1).sum() == 0 and len(stiffness) > 60


def test_margins_are_those_of_the_true_loop():
    result = nq.fit(UNIT_COST, falling_log())
    flow = torch.linalg.matrix_exp(0.05 * torch.tensor(np.block([[FALLING, B], [np.zeros((1, 3))]]))).numpy()[:2]
    angles = np.linspace(1e-4, np.pi, 20_000)
    response = np.linalg.solve(np.exp(1j * angles)[:, None, None] * np.eye(2) - flow[:, :2], flow[None, :, 2:])
    loop = (result.gain @ response).ravel()
    crossing = np.abs(np.abs(loop) - 1).argmin()
    lag = np.pi + np.angle(loop[crossing])
    assert result.margins["peak_sensitivity"] == pytest.approx(np.abs(1 / (1 + loop)).max(), rel=0.01)
    assert result.margins["gain"] == pytest.approx(abs(loop[0]), rel=0.01)
    assert result.margins["phase"] == pytest.approx(np.degrees(lag), rel=0.01)
    assert result.margins["delay"] == pytest.approx(0.05 * lag / angles[crossing], rel=0.01)


@pytest.mark.parametrize(("strength", "cause"), [(-1, "reversed"), (10, "more strongly")])
def test_a_changed_actuator_is_named_from_outputs_too(strength, cause):
    def log(seed, strength):
        x, u = held_log(B=strength * B, seed=seed, sensor=0.01, excitation=3)
        return recording(x[:, 0], u, outputs=["y"])

    q = nq.fit(OUTPUT_COST, log(0, 1)).q
    assert not nq.assess(q, log(1, 1)).reasons
    assert cause in nq.assess(q, log(1, strength)).reasons[0]


def test_a_rejected_fit_leaves_the_callers_weights():
    problem = nq.Problem("x**2 + u**2", discount=1)
    data = nq.simulate(Linear([[0.1]], [[0.1]]), duration=3, trajectories=20)
    q = nq.LinearQ(problem, data)
    before = q.theta.clone()
    with pytest.raises(nq.Rejected) as rejection:
        nq.fit(q, data)
    assert torch.equal(q.theta, before) and not torch.equal(rejection.value.result.q.theta, before)


def test_rounds_on_a_plant_that_ignores_its_input_are_rejected():
    with pytest.raises(nq.Rejected, match="no effect"):
        nq.fit_in_rounds(Linear(B=[[0], [0]]), 600, UNIT_COST)


def clipped():
    x, _ = held_log(shape=lambda u: (3 * u).clip(-1, 1), sensor=0.001)
    return recording(x, held_log(excitation=3)[1])


def sentinels(column, rows):
    table = np.c_[held_log()]
    table[rows, column] = -999
    return recording(table[:, :2], table[:, 2])


def unlabelled_resets():
    rows = nq.simulate(Linear(), duration=2.5, trajectories=60).excerpt()
    return recording(rows.states, rows.inputs)


MENDABLE = {
    "clipped command": clipped,
    "sentinel input": lambda: sentinels(2, [700]),
    "sentinel first": lambda: sentinels(0, [0]),
    "sentinels running": lambda: sentinels(0, [5, 6, 7]),
    "sentinels throughout": lambda: sentinels(1, np.random.default_rng(0).choice(2000, 30)),
    "resets": unlabelled_resets,
}


@pytest.mark.parametrize("flaw", MENDABLE)
def test_a_mended_log_gives_the_clean_gain(flaw):
    limits = {"u": (-1, 1)} if flaw == "clipped command" else {}
    result = nq.fit(nq.Problem(UNIT_COST.cost, discount=0.1, limits=limits), MENDABLE[flaw]())
    assert relative(result.gain, reference.sampled_riccati(A, B, np.eye(2), 1, 0.1, 0.05)[0]) < 0.02
    assert result.notes
