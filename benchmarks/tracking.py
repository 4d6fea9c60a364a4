"""Set points and loads: beside the best PI and PID, and beside identification with MPC."""

import time
import warnings

import numpy as np
import scipy.linalg
from processes import PID, Column, Cone, Lagging, Valve, batch
from seeds import FIRST as SEED

import neuralq as nq


def law_of(q):
    controller = q.controller()

    def make(wanted, start):
        controller.reset()
        return lambda y, row: controller([y], None if row else [start], setpoint=[wanted])[0]

    return make


def loops():
    rows, refused = [], 0
    for number, process in enumerate(Lagging(*each) for each in batch()):
        pi, pid = (PID.best(process.response(), derivative) for derivative in (False, True))
        (result,) = nq.fit_many([nq.Problem(track=["y"])], process.record(SEED + number, pi))
        refused += bool(result.reasons)
        if not result.reasons:
            scores = [process.score(law) for law in (law_of(result.q), pid, pi)]
            rows.append((scores, result.margins["peak_sensitivity"], result.seconds))
    scores, reported, seconds = (np.array(each) for each in zip(*rows, strict=True))
    yield "| Controller | Load error over the best PI's: median | Worst | Largest true peak | Largest offset |"
    yield "|---|---|---|---|---|"
    for name, (errors, offsets, peaks) in zip(["neuralq", "Best PID"], scores.transpose(1, 2, 0), strict=False):
        shares = errors / scores[:, 2, 0]
        yield f"| {name} | {np.median(shares):.2f} | {shares.max():.2f} | {peaks.max():.2f} | {offsets.max():.0e} |"
    yield ""
    yield (
        f"{len(rows)} of {len(rows) + refused} were accepted, in a median of {np.median(seconds):.2f} s. The reported "
        f"peak was within {np.abs(reported / scores[:, 0, 2] - 1).max():.0%} of the true one. The best PID had the "
        f"smaller error on {(scores[:, 1, 0] < scores[:, 0, 0]).sum()}."
    )


def uneven():
    yield "| Plant | Accepted | Load error over the best fixed PI's: median | Worst | Worst at any set point | Largest true peak | Largest offset | Median seconds |"  # noqa: E501
    yield "|---|---|---|---|---|---|---|---|"
    for process in (Valve(), Cone()):
        pi, rows = PID.best([process.response(start) for start in process.starts]), []
        fixed = np.array([process.score(pi, start, 2.0)[0] for start in process.starts])
        for seed in range(SEED, SEED + 8):
            (result,) = nq.fit_many([nq.Problem(track=["y"], limits={"u": process.limits})], process.record(seed))
            if not result.reasons:
                errors, offsets, peaks = np.transpose([process.score(law_of(result.q), u, 2.0) for u in process.starts])
                shares = errors.sum() / fixed.sum(), (errors / fixed).max()
                rows.append((*shares, peaks.max(), offsets.max(), result.seconds))
        total, local, peak, offset, seconds = np.transpose(rows)
        figures = f"{np.median(total):.2f} | {total.max():.2f} | {local.max():.2f} | {peak.max():.2f}"
        figures += f" | {offset.max():.0e}"
        yield f"| {type(process).__name__} | {len(rows)} of 8 | {figures} | {np.median(seconds):.1f} |"


class Predictive:
    """A step-response model by least squares, cut to 12 states, with the output's offset held over 30 steps."""

    horizon = 30

    def __init__(self, y, u, taps=80, order=12):
        past = np.hstack([u[taps - lag : len(u) - lag] for lag in range(1, taps + 1)])
        pulses = np.linalg.solve(past.T @ past + 1e-3 * np.eye(2 * taps), past.T @ y[taps:]).reshape(taps, 2, 2).mT
        hankel = np.block([[pulses[i + j] for j in range(taps // 2)] for i in range(taps // 2)])
        left, sizes, right = scipy.linalg.svd(hankel)
        seen, reached = left[:, :order] * sizes[:order] ** 0.5, sizes[:order, None] ** 0.5 * right[:order]
        self.A, self.B, self.C = np.linalg.lstsq(seen[:-2], seen[2:])[0], reached[:, :2], seen[:2]
        self.x, self.u = np.zeros(order), np.zeros(2)

    def __call__(self, y, setpoint):
        self.u = self.solve(y - self.C @ self.x - setpoint)
        self.x = self.A @ self.x + self.B @ self.u
        return self.u


class DoMPC(Predictive):
    def __init__(self, y, u):
        import casadi
        import do_mpc

        super().__init__(y, u)
        model = do_mpc.model.Model("discrete")
        x, last, offset = (model.set_variable("_x", name, (size, 1)) for name, size in [("x", 12), ("u", 2), ("e", 2)])
        move = model.set_variable("_u", "move", (2, 1))
        for name, value in [("x", self.A @ x + self.B @ (last + move)), ("u", last + move), ("e", offset)]:
            model.set_rhs(name, value)
        model.setup()
        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon, mpc.settings.t_step = self.horizon, 1
        mpc.settings.supress_ipopt_output()
        error = casadi.sumsqr(self.C @ x + offset)
        mpc.set_objective(mterm=error, lterm=error + casadi.sumsqr(move))
        mpc.set_rterm(move=0)
        for side, sign in [("lower", -1), ("upper", 1)]:
            mpc.bounds[side, "_x", "u"], mpc.bounds[side, "_u", "move"] = sign * 0.5, sign * 0.05
        mpc.setup()
        mpc.set_initial_guess()

    def solve(self, offset):
        return self.u + self.mpc.make_step(np.r_[self.x, self.u, offset][:, None])[:, 0]


class OSQP(Predictive):
    """The same problem, condensed by hand."""

    def __init__(self, y, u):
        import osqp
        from scipy.sparse import csc_matrix

        super().__init__(y, u)
        count = self.horizon
        powers = [self.C @ np.linalg.matrix_power(self.A, k) for k in range(count + 1)]
        forced = np.block([[powers[i - j] @ self.B * (j <= i) for j in range(count)] for i in range(count)])
        self.sums, self.free = np.kron(np.tri(count), np.eye(2)), np.vstack(powers[1:])
        self.moved = forced @ self.sums
        self.solver, curvature = osqp.OSQP(), csc_matrix(self.moved.T @ self.moved + np.eye(2 * count))
        rows, self.room = csc_matrix(np.vstack([np.eye(2 * count), self.sums])), np.repeat([0.05, 0.5], 2 * count)
        self.solver.setup(curvature, np.zeros(2 * count), rows, -self.room, self.room, verbose=False, eps_abs=1e-5)

    def solve(self, offset):
        errors = self.free @ self.x + self.moved[:, :2] @ self.u + np.tile(offset, self.horizon)
        used = np.r_[np.zeros(2 * self.horizon), np.tile(self.u, self.horizon)]
        self.solver.update(q=self.moved.T @ errors, l=-self.room - used, u=self.room - used)
        return self.u + self.solver.solve().x[:2].clip(-0.05, 0.05)


def column():
    plant, wanted, upset = Column(), np.array([1.0, 0.0]), np.outer(np.arange(120) >= 60, [0.3, 0.4])

    def score(law, seed):
        seconds = []

        def act(y, row):
            began = time.perf_counter()
            u = law(y, setpoint=wanted)
            seconds.append(time.perf_counter() - began)
            return u

        _, u, y = plant.run(act, np.zeros(120), seed + 100, upset)
        return np.abs(y - wanted).sum(), np.abs(u).max(), np.abs(np.diff(u, axis=0)).max(), np.mean(seconds)

    makers = {
        "neuralq": lambda y, u, data: nq.fit(plant.problem, data).q.controller(),
        "Identification and do-mpc": lambda y, u, data: DoMPC(y, u),
        "Identification and OSQP": lambda y, u, data: OSQP(y, u),
    }
    yield "| Controller | Summed error: median | Worst | Largest input | Largest move | Mean microseconds a step |"
    yield "|---|---|---|---|---|---|"
    seeds, feed, shares = range(SEED, SEED + 8), 0.34 * (np.arange(150) >= 10), []
    for name, make in makers.items():
        with warnings.catch_warnings(action="ignore"):
            errors, sizes, moves, seconds = np.transpose([score(make(*plant.record(seed)), seed) for seed in seeds])
        figures = f"{sizes.max():.2f} | {moves.max():.3f} | {1e6 * seconds.mean():,.0f}"
        yield f"| {name} | {np.median(errors):.1f} | {errors.max():.1f} | {figures} |"
    for seed in seeds:
        q = nq.fit(plant.problem, plant.record(seed, fed=True)[2]).q

        def error(shown, q=q, seed=seed):
            law = q.controller()
            y = plant.run(lambda y, row: law(y, setpoint=[0, 0], disturbance=shown[row]), feed, seed + 100)[2]
            return np.abs(y).sum()

        shares.append(error(feed) / error(0 * feed))
    yield ""
    yield f"A measured step in the feed leaves {min(shares):.2f} to {max(shares):.2f} of the error when unseen."
