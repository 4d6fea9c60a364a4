"""Is an accepted controller safe on the rig itself, and are the figures that come with it true?"""

import sys

import exact
import numpy as np
import rigs
import scipy.linalg
from seeds import fresh

import neuralq as nq
from neuralq import reference
from neuralq.plants.builtin import Linear

SEEDS = fresh(8)


def trial(rig, kind):
    """The outcome, the seconds that it took, and the predicted cost over the true one."""
    (result,) = nq.fit_many([rig.problem], rig.record(kind))
    if result.reasons:
        print(type(rig).__name__, kind, result.reasons[0], file=sys.stderr)
        return "refused", result.seconds, np.nan
    controller = result.q.controller()
    share = result.predicted_cost / rig.true_cost(controller)
    return "safe" if rig.is_safe(controller) else "unsafe", result.seconds, share


def flawed_rigs(chosen=rigs.RIGS):
    yield "| Rig | Log | Good | Safe | Refused | Unsafe | Predicted over true cost | Median seconds |"
    yield "|---|---|---|---|---|---|---|---|"
    for Rig in chosen:
        for kind in Rig.GOOD + Rig.POOR:
            outcomes, seconds, shares = zip(*(trial(Rig(seed), kind) for seed in SEEDS), strict=True)
            counts = " | ".join(str(outcomes.count(each)) for each in ("safe", "refused", "unsafe"))
            span = "" if np.isnan(shares).all() else f"{np.nanmin(shares):.2f} to {np.nanmax(shares):.2f}"
            good = "yes" if kind in Rig.GOOD else ""
            yield f"| {Rig.__name__} | {kind} | {good} | {counts} | {span} | {np.median(seconds):.1f} |"


class AtGoal:
    def __init__(self, q, rig):
        self.controller, self.setpoint = q.controller(), rig.output(rig.at_goal()[0])[0, : len(rig.inputs)]
        self.reset = self.controller.reset

    def __call__(self, y):
        return self.controller(y, setpoint=self.setpoint)


def tracked_rigs():
    yield "| Logs | Safe | Refused | Unsafe | Median seconds | Longest |"
    yield "|---|---|---|---|---|---|"
    for quality in ("GOOD", "POOR"):
        outcomes, seconds = [], []
        logs = ((Rig(seed), kind) for Rig in rigs.RIGS for kind in getattr(Rig, quality) for seed in SEEDS[:4])
        for rig, kind in logs:
            problem = nq.Problem(track=rig.outputs[: len(rig.inputs)], limits=rig.problem.limits)
            (result,) = nq.fit_many([problem], rig.record(kind))
            outcomes.append("refused" if result.reasons else "safe" if rig.is_safe(AtGoal(result.q, rig)) else "unsafe")
            seconds.append(result.seconds)
            if outcomes[-1] != "safe":
                print(type(rig).__name__, kind, outcomes[-1], *result.reasons[:1], file=sys.stderr)
        counts = " | ".join(str(outcomes.count(each)) for each in ("safe", "refused", "unsafe"))
        yield f"| {quality.title()} | {counts} | {np.median(seconds):.1f} | {max(seconds):.0f} |"


class LeastSquaresLQR:
    def __init__(self, rig):
        x, u = rig.readings[:, 0], rig.applied[:, 0]
        model = np.linalg.lstsq(np.c_[x, u][:-1], x[1:], rcond=None)[0].T * np.exp(-rig.discount * rig.period / 2)
        A, B, R = model[:, :4], model[:, 4:], 0.1 * np.eye(2)
        P = scipy.linalg.solve_discrete_are(A, B, np.diag([10, 10, 0.1, 0.1]), R)
        self.gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)

    def reset(self):
        pass

    def __call__(self, y, applied=None):
        return -y @ self.gain.T


def arm():
    yield "| Log | Accepted and safe | Cost over that of least squares and LQR: median | Worst | Median seconds |"
    yield "|---|---|---|---|---|"
    for kind in rigs.Arm.GOOD:
        shares, seconds = [], []
        for rig in map(rigs.Arm, SEEDS[:5]):
            (result,) = nq.fit_many([rig.problem], rig.record(kind))
            seconds.append(result.seconds)
            if not result.reasons and rig.is_safe(result.q.controller()):
                shares.append(rig.true_cost(result.q.controller()) / rig.true_cost(LeastSquaresLQR(rig)))
        costs = f"{np.median(shares):.3f} | {max(shares):.3f}" if shares else " | "
        yield f"| {kind} | {len(shares)} of {len(seconds)} | {costs} | {np.median(seconds):.1f} |"


def intervals():
    """Rejected fits count too: what is asked is whether the interval tells the truth."""
    A, B = Linear().A.numpy(), Linear().B.numpy()
    gain = reference.sampled_riccati(A, B, exact.IV_B.Q, exact.IV_B.R, 0.1, 0.05)[0]

    def coverage(count, seed, **options):
        hits = []
        for i in range(count):
            noise = {"process": 0.2} if i % 2 else {"process": 0.05, "sensor": 0.1}
            data = exact.held_log(A, B, 0.05, 4000, seed + i, **noise)
            (result,) = nq.fit_many([nq.LinearQ(exact.IV_B, data) if options else exact.IV_B], data, **options)
            if result.gain_interval is not None:
                hits += ((result.gain_interval[0] <= gain) & (gain <= result.gain_interval[1])).ravel().tolist()
        return f"{np.mean(hits):.0%} of {len(hits)}" if hits else "none given"

    yield f"| Solver | {' | '.join(exact.LOSSES)} |\n|---|---|---|---|---|"
    yield f"| The default | {coverage(200, 5000)} | | | |"
    for solver, count in [("newton", 50), ("online", 15), ("minibatch", 15)]:
        yield f"| {solver} | {' | '.join(coverage(count, 6000, loss=loss, solver=solver) for loss in exact.LOSSES)} |"
