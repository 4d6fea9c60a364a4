"""What an engineer takes to the machine: the C code, the reported margins, and the advised excitation."""

import copy
import sys
import tempfile
import time
from pathlib import Path

import control
import numpy as np
import rigs
import tasks
from compiled import Compiled
from processes import PID, Lagging, batch
from seeds import FIRST, each, fresh

import neuralq as nq

CLOCK = """
#define main check
#include "controller_test.c"
#undef main
#include <time.h>
int main(void) {
    static controller_state state;
    controller_real input[CONTROLLER_INPUTS];
    clock_t began = clock();
    for (int k = 0; k < 100000; k++) {
        const controller_real *v = vectors[k % VECTORS];
        if (k % RUN == 0) controller_reset(&state);
        controller_step(&state, v, v + SETPOINT, v + DISTURBANCE, v + APPLIED, input);
    }
    printf("%f", 10.0 * (double)(clock() - began) / CLOCKS_PER_SEC);
}
"""
CORTEX = [
    sys.executable,
    "-m",
    "ziglang",
    "cc",
    "-target",
    "thumb-linux-musleabihf",
    "-mcpu=cortex_m4+vfp4d16sp",
    "-Os",
]


def problems(rig):
    return {"cost": rig.problem, "track": nq.Problem(track=rig.outputs[: len(rig.inputs)], limits=rig.problem.limits)}


def _compiled_row(name, result, trajectory):
    """`trajectory` gives a controller's signals in closed loop, `[rows, ·]`."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        nq.write_report(result, Path(folder, "report.html"))
        seconds, compiled = time.perf_counter() - began, Compiled(result.q, folder)
        Path(folder, "clock.c").write_text(CLOCK)
        compiled.run("cc", "-O2", "clock.c", "controller.o", "-lm", "-o", "clock")
        compiled.run(*CORTEX, "-c", "controller.c", "-o", "cortex.o")
        sizes = [int(compiled.run("size", each).split()[9]) / 1000 for each in ("controller.o", "cortex.o")]
        inside = "double" if "double controller_work" in Path(folder, "controller.h").read_text() else "single"
        mine, exact = (trajectory(each) for each in (compiled, result.q.controller()))
        figures = f"{sizes[0]:.1f} | {sizes[1]:.1f} | {float(compiled.run('./clock')):.2f}"
        gap = (np.abs(mine - exact) / np.ptp(exact, axis=0)).max()
        return f"| {name} | {result.q.kind} | {inside} | {figures} | {gap:.0e} | {seconds:.2f} |"


def in_c():
    yield "| Controller | Kind | Precision inside | kB, x86-64 | kB, Cortex-M4 | µs a step | Gap over the range | Seconds for the report |"  # noqa: E501
    yield "|---|---|---|---|---|---|---|---|"
    for rig in (Rig(FIRST) for Rig in rigs.RIGS):
        results = nq.fit_many([*problems(rig).values()], rig.record(rig.GOOD[0]))
        rig.noise, rig.resolution = np.hypot(rig.noise, rig.resolution / 12**0.5), 1e-12

        def knocked(controller, rig=rig):
            return np.concatenate(copy.deepcopy(rig).run(lambda y, _: controller(y[0]), 1000, knock=rig.knock)[1:3], -1)

        for name, result in zip(problems(rig), results, strict=True):
            name = f"{type(rig).__name__}, {name}"
            yield f"| {name} | refused |" if result.reasons else _compiled_row(name, result, knocked)
    for task, episodes, length, options in [
        ("pendulum", 100, 200, {}),
        ("pendulum", 100, 200, {"rehearse": False}),
        ("cart-pole", 10, 50, {}),
    ]:
        plant = tasks.LOGGED[task]
        data = nq.Recording.from_arrays(*plant.log(episodes, length, FIRST), period=plant.period, **plant.names)

        def swung(controller, plant=plant):
            x, rows = plant.starts()[:1], []
            for _ in range(200):
                rows.append(np.r_[x[0], u := controller(x[0])])
                x = plant.step(x, u[None])
            return np.array(rows)

        yield _compiled_row(task.capitalize(), nq.fit(plant.problem, data, **options), swung)


def _true_margins(q, plant):
    """By python-control, with one input's loop opened at a time. `plant` gives its response at points of the circle."""
    period, angles = q.domain.period, np.r_[np.geomspace(1e-4, 0.05, 300), np.linspace(0.051, np.pi - 1e-6, 900)]
    response = plant(np.exp(1j * angles))
    law = np.moveaxis(nq.to_control(q, linear=True)(np.exp(1j * angles), squeeze=False), -1, 0)[
        ..., : response.shape[1]
    ]
    sensitivity, found = np.linalg.inv(np.eye(law.shape[1]) - law @ response), []
    for loop in 1 / np.diagonal(sensitivity, axis1=1, axis2=2).T - 1:
        data = control.frd(loop, angles / period, smooth=True)
        gains, phases, _, _, crossovers, _ = control.stability_margins(data, returnall=True)
        gains, delays = np.r_[gains, -1 / loop[-1].real], np.radians(phases % 360) / crossovers
        gains = np.maximum(gains, 1 / gains)[gains > 0]
        found.append([each.min(initial=np.inf) for each in (gains, np.abs(phases), delays)])
    return np.r_[np.linalg.norm(sensitivity, 2, axis=(1, 2)).max(), np.min(found, 0)]


def _margin_errors(result, plant):
    reported, true = np.array([each or np.inf for each in result.margins.values()]), _true_margins(result.q, plant)
    print(reported, true, file=sys.stderr, flush=True)
    with np.errstate(invalid="ignore"):
        return np.where(reported == true, 0, np.abs(reported / true - 1))


def _rig_margins(Rig, seed):
    rig = Rig(seed)
    results = nq.fit_many([*problems(rig).values()], rig.record(rig.GOOD[0]))
    A, B, C = rig.linearised()

    def plant(z):
        return C @ np.linalg.inv(z[:, None, None] * np.eye(len(A)) - A) @ B / z[:, None, None] ** rig.lags

    return [_margin_errors(each, plant) for each in results if not each.reasons and each.q.is_linear]


def _batch_margins(seed):
    process = Lagging(*batch()[(seed - FIRST) * len(batch()) // 20])
    result = nq.fit(nq.Problem(track=["y"]), process.record(seed, PID.best(process.response())))
    return [_margin_errors(result, lambda z: process.response(circle=z)[:, None, None])]


def margins():
    yield "| Plant | Loops | Peak sensitivity | Gain | Phase | Delay | Loops with all four within 15 % |"
    yield "|---|---|---|---|---|---|---|"
    found = [*each(_batch_margins, seeds=fresh(20)), *each(_rig_margins, rigs.RIGS, seeds=fresh(2))]
    for name, runs in zip(["The batch", *(Rig.__name__ for Rig in rigs.RIGS)], found, strict=True):
        errors = np.array([loop for run in runs for loop in run]).reshape(-1, 4)
        cells = " | ".join(f"{np.median(column):.0%}; {column.max():.0%}" if len(column) else "" for column in errors.T)
        yield f"| {name} | {len(errors)} | {cells} | {(errors.max(1) <= 0.15).sum()} |"


def _advised(log, seed):
    """None if the poor log was accepted. Otherwise the next run's outcome, and its rows."""
    (Rig, kind), rig = log, log[0](seed)
    (first,) = nq.fit_many([rig.problem], rig.record(kind))
    if not first.reasons:
        return None
    with tempfile.TemporaryDirectory() as folder:
        _, *tables = nq.write_report(first, Path(folder, "report.html"))
        added = np.loadtxt(*tables, delimiter=",", skiprows=1)[:, 1:]
    (second,) = nq.fit_many([rig.problem], rig.record(kind, added))
    outcome = "refused" if second.reasons else "safe" if rig.is_safe(second.q.controller()) else "unsafe"
    print(Rig.__name__, kind, added.max(0), len(added), outcome, *second.reasons[:1], file=sys.stderr, flush=True)
    return outcome, len(added)


def advice():
    yield "| Rig | Poor log | Rejected | Then safe | Refused | Unsafe | Rows advised |\n|---|---|---|---|---|---|---|"
    logs = [(Rig, kind) for Rig in rigs.RIGS for kind in Rig.POOR]
    for (Rig, kind), runs in zip(logs, each(_advised, logs, seeds=fresh(5)), strict=True):
        if runs := list(filter(None, runs)):
            outcomes, rows = zip(*runs, strict=True)
            counts = " | ".join(str(outcomes.count(each)) for each in ("safe", "refused", "unsafe"))
            yield f"| {Rig.__name__} | {kind} | {len(runs)} | {counts} | {np.median(rows):,.0f} |"
