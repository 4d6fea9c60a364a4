"""Set points, loads, limits and robustness, against exact answers and the true plant."""

import control
import numpy as np
import pytest
import scipy.linalg
from loops import MASS, PERIOD, TRACK, UNSTABLE, Lags, Rig, Valve, unstable_log

import neuralq as nq

FAR = pytest.mark.filterwarnings("ignore:The set point")
LAG = Rig([[-1]], [2], [[1]], noise=0, whole=True)


@pytest.fixture(scope="module")
def tuned():
    return nq.fit(TRACK, Lags().record())


def least_pi_error(rig, gain=1.0):
    """A PI's summed error after a unit load is at least one over its integral gain. Here its peak is at most 1.6."""
    z = np.exp(1j * np.geomspace(1e-3, np.pi, 400))
    plant = (
        gain * (rig.C @ np.linalg.inv(z[:, None, None] * np.eye(len(rig.A)) - rig.A) @ rig.B)[:, 0, 0] / z**rig.delay
    )
    kp, ki = np.meshgrid(np.linspace(0.1, 2, 60) / gain, np.geomspace(0.002, 0.12, 200) / gain)
    robust = np.abs(1 + plant * (kp[..., None] + ki[..., None] / (1 - 1 / z))).min(-1) >= 1 / 1.6
    return 1 / ki[robust].max()


@pytest.mark.parametrize("options", [{}, {"rehearse": False}, {"make_q": nq.LinearQ}], ids=str)
def test_a_cost_of_your_own_gives_the_riccati_answer(options):
    problem = nq.Problem("(y - setpoint(y))**2 + 0.05*rate(u)**2", track=["y"], discount=0.2)
    u, y = LAG.follow(nq.fit(problem, LAG.record(), **options).q, 0.3, 40)
    (a,), (b,), fade = LAG.A[0], LAG.B[0], np.exp(-0.2 * PERIOD)
    # The state is the error and the last input's departure from its rest. Both ends of a row count half.
    A, B = fade**0.5 * np.array([[a, b], [0, 1]]), fade**0.5 * np.array([[b], [1]])
    R = 0.05 / PERIOD**2 * (1 + fade) / 2
    P = scipy.linalg.solve_discrete_are(A, B, np.diag([1, 0]), R)
    gain = B.T @ P @ A / (R + B.T @ P @ B)
    last = np.r_[0, u[:-1, 0]]
    np.testing.assert_allclose(u[:, 0] - last, -np.c_[y - 0.3, last - 0.15] @ gain[0], atol=2e-5)


def test_without_set_points_a_loose_rate_leaves_the_regulator_as_it_was():
    keys, data = {"cost": "(y - 0.3)**2 + 0.1*u**2", "discount": 0.2}, LAG.record()
    plain, rated = (LAG.follow(nq.fit(nq.Problem(**keys, rates=each), data).q, 0, 40) for each in ({}, {"u": 1e3}))
    np.testing.assert_allclose(rated[1], plain[1], atol=0.004)


def test_with_no_cost_it_beats_the_best_pi_at_the_same_robustness(tuned):
    errors = np.abs(Lags().follow(tuned.q, 0, load=1.0)[1])
    assert errors.sum() < 0.6 * least_pi_error(Lags())
    assert errors[-1] < 1e-6 * errors.max()
    assert tuned.margins["peak_sensitivity"] == pytest.approx(Lags().peak(tuned.q), rel=0.03)
    assert 1.5 < tuned.margins["peak_sensitivity"] <= 1.6


@pytest.mark.parametrize("cost", [None, "(y - setpoint(y))**2 + 1e-4*rate(u)**2"])
@pytest.mark.parametrize("peak", [1.25, 1.9])
def test_a_peak_that_is_asked_for_is_met_and_used(cost, peak):
    q = nq.fit(nq.Problem(cost, track=["y"], peak_sensitivity=peak), Lags().record()).q
    assert 0.9 * peak < Lags().peak(q) < 1.02 * peak


def test_an_unstable_plant_gets_the_most_robust_loop_and_is_told_so():
    result = nq.fit(TRACK, unstable_log())
    # A pole p behind a delay L keeps the complementary peak above exp(pL), and so this one within 1 of that.
    assert UNSTABLE.peak(result.q) == pytest.approx(result.margins["peak_sensitivity"], rel=0.05)
    assert 1.6 < result.margins["peak_sensitivity"] < 1 + np.exp(0.35)
    assert "out of reach" in result.notes[-1]
    assert abs(UNSTABLE.follow(result.q, 0.1, 1500, load=0.1)[1][-1, 0] - 0.1) < 1e-5


def test_a_drifting_load_in_the_log_leaves_no_slow_tail():
    rig, random = Lags(), np.random.default_rng(3)
    u, drift = random.uniform(-1, 1, 300).repeat(10), 0.004 * random.normal(size=3000).cumsum()
    y, u, _ = rig.run(lambda y, row: u[row] - y, 3000, drift, noise=0.01 * random.normal(size=(3000, 1)))
    q = nq.fit(TRACK, nq.Recording.from_arrays(y, u, period=PERIOD, outputs=["y"])).q
    errors = np.abs(rig.follow(q, 0, load=1.0)[1])
    assert errors[-1] < 1e-4 * errors.max()


def test_it_takes_over_without_a_bump_and_a_set_point_stands(tuned):
    controller = tuned.q.controller()
    assert controller([0.2], applied=[0.7], setpoint=[0.2]) == pytest.approx([0.7], abs=1e-9)
    noisy = controller([0.204])
    assert controller([0.1])[0] > 0.8
    controller.reset()
    # Noise in the first reading does no more than it does later.
    assert controller([0.204], applied=[0.7], setpoint=[0.2]) == pytest.approx(noisy, abs=1e-9)
    controller.reset()
    assert controller([0.3]) == pytest.approx([0.3], abs=0.02)


def test_a_rounded_actuator_that_is_echoed_leaves_no_offset():
    q = nq.fit(nq.Problem("(y - setpoint(y))**2 + 30*rate(u)**2", track=["y"]), LAG.record()).q
    controller, last = q.controller(), [0.0]

    def act(y, row):
        last[:] = (controller(y, last, setpoint=0.33) * 20).round() / 20
        return last

    assert LAG.run(act, 3000)[2][-1500:].mean() == pytest.approx(0.33, abs=0.002)


def test_saturation_winds_nothing_up_and_no_hard_limit_is_broken():
    q = nq.fit(nq.Problem(track=["y"], limits={"u": (-0.5, 0.5)}, rates={"u": 1}), Lags().record()).q
    u, y = Lags().follow(q, np.repeat([0.55, 0.3, -0.4], 400), 1200)
    assert np.abs(u).max() == 0.5 and 0.0999 < np.abs(np.diff(u, axis=0)).max() <= 0.1
    assert np.abs(y[460:800] - 0.3).max() < 0.015 and y.min() > -0.44 and y[-1] == pytest.approx(-0.4, abs=1e-6)


@FAR
@pytest.mark.parametrize("speed", [1, 2])
def test_a_long_move_keeps_its_speed_limit_and_is_nearly_the_quickest(speed):
    q = nq.fit(nq.Problem(track=["y"], limits={"u": (-1, 1), "v": (-speed, speed)}), MASS.record()).q
    y = MASS.follow(q, 12.0)[1]
    assert 0.97 < np.abs(y[:, 1]).max() / speed < 1.02
    assert PERIOD * np.nonzero(np.abs(y[:, 0] - 12) > 0.01)[0][-1] < 1.15 * (12 / speed + speed)


@FAR
@pytest.mark.parametrize(("setpoint", "load"), [(np.minimum(np.arange(1500) / 50, 1), 0), (0, 0.6), (5, 0)])
def test_a_slow_actuator_does_not_make_it_swing(setpoint, load):
    q = nq.fit(nq.Problem(track=["y"], limits={"u": (-1, 1)}, rates={"u": 0.5}), MASS.record()).q
    assert np.ptp(MASS.follow(q, setpoint, 1500, load=load)[1][-200:, 0]) < 1e-4


def test_a_limit_on_the_tracked_signal_holds_through_a_step_beyond_it():
    data = Lags().record()
    free, kept = (
        nq.fit(nq.Problem("(y - setpoint(y))**2 + 0.1*rate(u)**2", track=["y"], limits=each), data).q
        for each in ({}, {"y": (-np.inf, 0.4)})
    )
    assert Lags().follow(free, 0.4)[1].max() > 0.41
    for setpoint in (0.4, 0.5):
        y = Lags().follow(kept, setpoint)[1]
        assert y.max() <= 0.4 and y[-1] > 0.39


def test_a_spare_input_keeps_a_limit_while_the_set_point_is_held():
    rig = Rig(-np.eye(2), [[1, 1], [1, 0]], np.eye(2), whole=True)
    y = rig.follow(nq.fit(nq.Problem(track=["y"], limits={"v": (-np.inf, 0.1)}), rig.record()).q, 0.6)[1]
    assert y[-1, 0] == pytest.approx(0.6, abs=1e-4) and y[:, 1].max() < 0.103


def test_a_smooth_move_is_followed_without_lag(tuned):
    ramp = 0.002 * np.arange(250)
    assert np.abs(Lags().follow(tuned.q, ramp, 250)[1][150:, 0] - ramp[150:]).max() < ramp[1]


def test_two_set_points_are_held_apart_under_a_load():
    rig = Rig(-np.diag([1, 0.5]), [[1, 0.7], [0.4, -0.5]], np.eye(2), delay=2)
    y = rig.follow(nq.fit(nq.Problem(track=["v", "y"]), rig.record()).q, [0.2, -0.3], load=0.2)[1]
    np.testing.assert_allclose(y[-1], [-0.3, 0.2], atol=1e-6)


def test_a_measured_disturbance_is_answered_before_it_shows():
    rig, feed = Lags(fed=True), 0.5 * (np.arange(600) > 5)
    q = nq.fit(TRACK, rig.record()).q
    seen, unseen = (np.abs(rig.follow(q, 0, feed=feed, shown=each)[1]).sum() for each in (1, 0))
    assert seen < 0.25 * unseen


@pytest.mark.parametrize("feed", [np.full(3000, 21.7), np.random.default_rng(1).normal(size=3000)])
def test_a_disturbance_that_shows_no_effect_is_not_answered(feed):
    y, u, _ = Lags().log()
    result = nq.fit(TRACK, nq.Recording.from_arrays(y, u, period=PERIOD, outputs=["y"], disturbances={"feed": feed}))
    controller = result.q.controller()
    assert [controller(0, 0, setpoint=0, disturbance=each)[0] for each in (0, 50)] == pytest.approx([0, 0], abs=1e-9)
    assert "does not show what feed does" in result.notes[0]


def test_a_schedule_beats_any_fixed_pi_where_the_gain_changes_tenfold():
    rig = Valve()
    result, errors = nq.fit(nq.Problem(track=["y"], limits={"u": (-1, 1)}), rig.record()), []
    for level in rig.felt(np.linspace(-0.65, 0.65, 4)):
        error = np.abs(rig.follow(result.q, level, 1200, load=0.02 * (np.arange(1200) >= 600))[1] - level)[600:]
        assert error[0] < 1e-5 and error[-1] < 1e-5
        errors.append(error.sum() / 0.02)
    assert result.method["kind"] == "scheduled"
    assert np.mean(errors) < 0.4 * least_pi_error(rig, np.exp(1.65 * 0.65))


@pytest.mark.parametrize(
    "options",
    [
        {"rehearse": False},
        {"make_q": lambda problem, data: nq.LinearQ(problem, data, nq.Polynomial(4))},
        {"make_q": lambda problem, data: nq.LinearQ(problem, data, nq.RBF(100))},
        {"make_q": nq.MLP, "solver": nq.Minibatch(steps=1500)},
    ],
    ids=["log", "polynomial", "rbf", "mlp"],
)
def test_every_kind_leaves_no_offset(options):
    rig = Lags(delay=0)
    result = nq.fit(TRACK, rig.record(), **options)
    errors = np.abs(rig.follow(result.q, 0, load=0.3)[1])
    assert errors[-1] < 1e-5 * errors.max() and errors.sum() < 0.3 * least_pi_error(rig)
    assert result.method["source"] == ("log" if "rehearse" in options else "surrogate")


def test_units_do_not_matter(tuned):
    y, u, _ = Lags().log()
    data = nq.Recording.from_arrays(101325 - 5 * y, 1e-6 * u, period=60, outputs=["y"])
    plain, scaled = tuned.q.controller(), nq.fit(TRACK, data).q.controller()
    for reading in y[:30]:
        assert 1e6 * scaled(101325 - 5 * reading, 0, setpoint=101324) == pytest.approx(
            plain(reading, 0, setpoint=0.2), rel=1e-3, abs=1e-3
        )


def test_an_angle_goes_the_short_way_to_its_set_point():
    rig = Rig([[0, 1], [0, -1]], [0, 3], [[1, 0]], noise=0.001)
    y, u, _ = rig.log(dwell=20)
    data = nq.Recording.from_arrays((y + np.pi) % (2 * np.pi) - np.pi, u, period=PERIOD, outputs=["y"])
    q = nq.fit(nq.Problem(track=["y"], angles=["y"]), data).q
    assert rig.follow(q, np.repeat([3.0, -3.0], 300))[1][-1, 0] == pytest.approx(2 * np.pi - 3, abs=1e-4)


def test_a_set_point_or_a_limit_beyond_the_log_gets_a_clear_answer(tuned):
    controller = tuned.q.controller()
    assert controller.covers(0, setpoint=0.3) and not controller.covers(0, setpoint=5)
    with pytest.warns(UserWarning, match="outside the log"):
        controller(0, setpoint=5)
    assert (
        "does not reach its limit of 9"
        in nq.fit(nq.Problem(track="y", limits={"y": (-np.inf, 9)}), Lags().record()).notes[0]
    )
    for name in "yu":
        with pytest.raises(nq.Rejected, match=f"{name} must stay between 5 and 9"):
            nq.fit(nq.Problem(track="y", limits={name: (5, 9)}), Lags().record())


@pytest.mark.parametrize(("strength", "cause"), [(-1, "reversed"), (0.1, "less strongly")])
def test_a_changed_actuator_is_named(tuned, strength, cause):
    y, u, _ = Lags().log(seed=1)
    result = nq.assess(tuned.q, nq.Recording.from_arrays(y, u / strength, period=PERIOD, outputs=["y"]))
    assert cause in result.reasons[0]


def test_python_control_and_the_shortcut_take_the_same_steps(rng):
    rig = Lags(fed=True)
    q = nq.fit(nq.Problem(track=["y"], limits={"u": (-0.5, 0.5)}), rig.record()).q
    setpoints, feeds = np.r_[np.zeros(40), np.linspace(0, 0.1, 40), np.full(80, -0.3)], 0.1 * np.sin(np.arange(160) / 9)
    controller, system = q.controller(), nq.to_control(q)
    y, u, _ = rig.run(
        lambda y, row: controller(y, setpoint=setpoints[row], disturbance=feeds[row]),
        160,
        feed=feeds,
        noise=0.002 * rng.normal(size=(160, 1)),
    )
    assert system.input_labels == ["y", "y_setpoint", "feed"] and 0.02 < (np.abs(u[:, 0]) == 0.5).mean() < 0.5
    answer = control.input_output_response(system, PERIOD * np.arange(160), [y[:, 0], setpoints, feeds])
    np.testing.assert_allclose(answer.outputs.ravel(), u[:, 0], atol=1e-9)


def test_the_surrogates_response_is_that_of_its_matrices():
    """With several outputs, rounding errors in the matrices must not pass for their scale."""
    rig = Rig(
        -np.diag([0.6, 0.5, 0.9, 0.7]), np.tile(np.eye(2), (2, 1)), [[8, -9, 0, 0], [0, 0, 6, -14]], delay=3, noise=0.1
    )
    model = nq.fit(nq.Problem(track=["y", "v"]), rig.record(rows=1000, dwell=5)).surrogate
    u = model.centre[-2:]
    plant, z = model.linearise(model.rest_state(model.centre[:2], u), u, model.witness), np.exp(0.07j)
    exact = np.linalg.solve(z * np.eye(len(plant.A[0])) - plant.A[0].numpy(), plant.B[0].numpy())[:2]
    np.testing.assert_allclose(
        plant.response(model.centre.new_tensor([0.07]).mul(1j).exp())[0, 0, :, :2], exact, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda q: nq.Problem(track={"y": 1}), "track is"),
        (lambda q: nq.Problem(track="y", limits={"u": (None, 2)}), "limits is"),
        (lambda q: nq.Problem(track="y", rates={"u": -1}), "above 0"),
        (lambda q: nq.Problem("y**2"), "needs a discount"),
        (lambda q: nq.Problem("rate(2*u)", track="y"), "a signal's name"),
        (lambda q: nq.fit(nq.Problem(track="y", choices={"u": [0, 1]}), Lags().record()), "in place of choices"),
        (lambda q: nq.fit(q, Lags().record()), "cannot be trained"),
        (lambda q: q.controller()(0, setpoint=[1, 2]), "the set point of y"),
        (lambda q: q.controller()(0, setpoint=np.nan), "must be finite"),
        (lambda q: q.controller()(0, disturbance=1), "no disturbance"),
    ],
)
def test_bad_input_is_named(tuned, call, complaint):
    with pytest.raises(nq.InputError, match=complaint):
        call(tuned.q)
