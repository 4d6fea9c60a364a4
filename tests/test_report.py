"""The report says what is so of the true plant, and its advice works."""

import html
import re
from functools import cache

import numpy as np
import pytest
import rigs
from fixtures.make import agents, choices
from loops import PERIOD, TRACK, Lags, Valve
from problems import UNIT_COST, held_log, recording
from processes import PID, Lagging

import neuralq as nq
from neuralq.reporting.answers import answers
from neuralq.reporting.laws import logged_law
from neuralq.reporting.pid import best_pids, recursion
from neuralq.reporting.replay import replay

PROCESS, SLUGGISH = Lagging([1], [[1, 1]] * 4, 0), PID(0.8, 0.04)


@cache
def under_a_pi():
    return nq.fit(TRACK, PROCESS.record(0, SLUGGISH))


def page_of(result, folder, **options):
    return nq.write_report(result, folder / "report.html", **options)[0].read_text(encoding="utf-8")


def cells(page, after):
    """Those of the first row that follows this text."""
    return re.findall(r"<td[^>]*>(.*?)</td>", page.partition(after)[2].partition("</td></tr>")[0] + "</td>")


def test_the_page_has_its_parts_in_order_and_needs_no_network(tmp_path):
    result = under_a_pi()
    page = page_of(result, tmp_path)
    assert [each[0] for each in re.findall("<h2>(.*?)</h2>", page)] == list("12345") and "Accepted." in page
    assert not re.search(r"http:|https:|src=|<script|<link|@import|\bnan\b", page)
    assert [each.name for each in tmp_path.iterdir()] == ["report.html"]
    shown = [float(each.rstrip("×°")) for each in cells(page, "Delay</th>")[1:5]]
    assert shown == pytest.approx(list(result.margins.values()), rel=5e-3)
    assert all(f"<td>{check['name']}</td>" in page for check in result.checks if check["outcome"] == "passed")


def test_the_printed_pid_is_robust_and_nearly_the_best_on_the_true_process(tmp_path):
    gain, integral, derivative = map(float, cells(page_of(under_a_pi(), tmp_path), "time Td</th>")[2:])
    typed_in = PID(gain, gain * PROCESS.period / integral, gain * derivative / PROCESS.period)
    (error, _, peak), (least, *_) = map(PROCESS.score, (typed_in, PID.best(PROCESS.response(), derivative=True)))
    assert peak < 1.7 and error < 1.25 * least


def test_a_pid_is_found_for_a_plant_that_is_unstable():
    data = recording(*held_log([[0, 1], [9, 0]], feedback=np.array([[25, 6.0]]), excitation=5))
    evidence = nq.fit(UNIT_COST, data).evidence
    (pid,) = best_pids([evidence.scene.loops[0].jury], [0], np.zeros(2), 1.6)
    integral, derivative = 0.05 * pid.integral, 0.05 * pid.derivative
    assert np.roots([1, pid.gain * derivative, pid.gain - 9, pid.gain / integral]).real.max() < 0


def test_the_logged_controller_is_read_off_the_log_only_where_there_was_one():
    law = logged_law(under_a_pi().evidence.found)
    assert law.measured.flatten().tolist() == pytest.approx([-0.41, 0.4, 0], abs=2e-3)
    assert law.own.flatten().tolist() == pytest.approx([1, 0], abs=5e-3)
    white = nq.fit_many([UNIT_COST], recording(*held_log(feedback=np.array([[6, 3.0]]), process=1)))[0].evidence
    assert logged_law(white.found).measured[0].flatten().tolist() == pytest.approx([-6, -3], rel=0.05)
    for problem, data in [
        (TRACK, Lags().record()),
        (UNIT_COST, recording(*held_log(shape=lambda u: u.repeat(9, 0)[: len(u)]))),
    ]:
        assert logged_law(nq.fit(problem, data).evidence.found) is None


def test_the_predicted_steps_are_those_of_the_true_plant():
    rig = Lags(noise=0.02)
    result = nq.fit(TRACK, rig.record())
    scene = result.evidence.scene
    (pid,) = best_pids([scene.loops[0].jury], [0], np.zeros(1), 1.6)
    setpoint, load = answers(scene, result.surrogate, [recursion([pid], 1, 1)])
    typed_in, rows = PID(pid.gain, pid.gain / pid.integral, pid.gain * pid.derivative)(0, 0), len(load.signals)
    for answer, controller, true in [
        (setpoint, 0, rig.follow(result.q, setpoint.size, rows)[1]),
        (load, 0, rig.follow(result.q, 0, rows, load=load.size)[1]),
        (load, 1, rig.run(typed_in, rows, load=load.size)[2]),
    ]:
        predicted = (answer.signals[:, 0, controller, 0] - answer.rest[0]).numpy()
        assert np.abs(predicted - true[:, 0]).max() < 0.12 * np.abs(true).max()


@pytest.mark.parametrize("rates", [{}, {"u": 5}])
def test_with_no_set_point_the_steps_are_from_where_the_true_loop_rests(rates):
    rig = Lags()
    result = nq.fit(nq.Problem("(y - 0.4)**2 + u**2", discount=0.1, rates=rates), rig.record())
    returning, load = answers(result.evidence.scene, result.surrogate, [])
    rest = rig.follow(result.q, 0)[1][-1, 0]
    assert 0.1 < rest < 0.3 and load.wanted[0] == pytest.approx(rest, abs=0.005)
    assert (
        returning.signals[-1, 0, 0, 0] == pytest.approx(rest, abs=0.005)
        and load.signals[:, 0, 0, 0].min() > rest - 0.005
    )


def test_the_advice_leans_away_from_a_limit(tmp_path):
    y, problem = Lags().log()[0], nq.Problem(track=["y"], limits={"u": (0, 100)})
    _, table = nq.write_report(nq.fit_many([problem], recording(y, 0 * y + 2, outputs=["y"]))[0], tmp_path / "a.html")
    applied = 2 + np.loadtxt(table, delimiter=",", skiprows=1)[:, 1]
    assert 0 <= applied.min() < 1 and applied.max() > 19


def test_the_replay_errs_by_the_noise_and_shows_a_log_that_no_model_explains():
    error, still = replay(nq.fit(TRACK, Lags(noise=0.01).record()).evidence.found).errors
    assert 0.009 < error < 0.012 and still > 0.2
    error, still = replay(nq.fit_many([UNIT_COST], recording(*held_log(process=1)))[0].evidence.found).errors
    assert (error > 0.4 * still).all()


def test_a_nonlinear_plant_has_margins_at_each_operating_point(tmp_path):
    page = page_of(nq.fit(nq.Problem(track=["y"], limits={"u": (-1, 1)}), Valve().record()), tmp_path)
    levels = [float(each) for each in re.findall(r"<td>y = (\S+),", page)]
    assert len(levels) >= 9 and levels[0] < -0.2 and levels[8] > 0.5 and "The best PID on" in page


def test_names_stay_text(tmp_path):
    names = ['<script>alert("$x$")</script>', "{{ 7 * 7 }} & %s"]
    result = nq.fit(nq.Problem(Q=np.eye(2), R=1, discount=0.1), recording(*held_log(), states=names, inputs=['"><b>']))
    page = page_of(result, tmp_path, labels={'"><b>': "<i>"})
    assert not re.search("<script|<b>|<i>", page) and all(name in html.unescape(page) for name in names)


@pytest.mark.parametrize("kind", [agents, choices])
def test_a_problem_with_no_loop_to_open_still_gets_its_report(kind, tmp_path):
    (result,) = nq.fit_many([(made := kind())[0]], made[1])
    assert "no linear loop to open" in page_of(result, tmp_path)


@pytest.mark.parametrize("Kind", [rigs.Drum, rigs.Drive])
def test_the_advised_excitation_makes_the_next_run_safe(Kind, tmp_path):
    rig = Kind(0)
    (first,) = nq.fit_many([rig.problem], rig.record("no dither"))
    page, table = nq.write_report(first, tmp_path / "report.html")
    time, added = np.loadtxt(table, delimiter=",", skiprows=1, unpack=True)
    amplitude = float(cells(page.read_text(encoding="utf-8"), "Length</th>")[1].removeprefix("within ±"))
    assert np.allclose(np.diff(time), rig.period) and 0.9 * amplitude < np.abs(added).max() <= amplitude
    assert rig.is_safe(nq.fit(rig.problem, rig.record("no dither", added[:, None])).q.controller())


def test_the_advice_keeps_to_a_rate_and_is_withheld_where_data_would_not_help(tmp_path):
    y = Lags().log()[0]
    problem = nq.Problem(track=["y"], rates={"u": 0.2}, limits={"u": (-1, 1)})
    _, table = nq.write_report(nq.fit_many([problem], recording(y, -y, PERIOD, outputs=["y"]))[0], tmp_path / "a.html")
    assert 0.009 < np.abs(np.diff(np.loadtxt(table, delimiter=",", skiprows=1)[:, 1])).max() < 0.01001
    (late,) = nq.fit_many([UNIT_COST], recording((log := held_log())[0][1:], log[1][:-1]))
    assert late.reasons and len(nq.write_report(late, tmp_path / "b.html")) == 1
