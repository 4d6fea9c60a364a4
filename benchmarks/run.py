"""Measures the parts named on the command line, or the quick ones, and rewrites their tables in docs/performance.md."""

import os
import sys
from pathlib import Path

# One thread for every library, set before any of them loads.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.environ["MUJOCO_GL"] = "disable"
ROOT = Path(__file__).parents[1]
os.environ |= {
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "runs/bench/jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

import deployment  # noqa: E402
import exact  # noqa: E402
import learners  # noqa: E402
import losses  # noqa: E402
import recordings  # noqa: E402
import safety  # noqa: E402
import seeds  # noqa: E402
import sindy_mpc  # noqa: E402
import speed  # noqa: E402
import thrift  # noqa: E402
import tracking  # noqa: E402
import verdicts  # noqa: E402
import versus  # noqa: E402

PARTS = {
    "pendulum": versus.pendulum,
    "logs": thrift.logs,
    "rounds": thrift.rounds,
    "mujoco": thrift.mujoco,
    "sindy": sindy_mpc.run,
    "loops": tracking.loops,
    "column": tracking.column,
    "disk": recordings.run,
    "speed": speed.run,
}
SLOW_PARTS = {
    "sac": versus.sac,
    "dm-control": thrift.dm_control,
    "reacher": thrift.reacher,
    "exact": exact.run,
    "losses": losses.run,
    "bases": losses.bases,
    "trunks": losses.trunks,
    "swing-up": losses.swing_up,
    "verdicts": verdicts.run,
    "short-logs": verdicts.short_logs,
    "rigs": safety.flawed_rigs,
    "arm": safety.arm,
    "intervals": safety.intervals,
    "uneven": tracking.uneven,
    "tracked": safety.tracked_rigs,
    "learners": learners.run,
    "c": deployment.in_c,
    "margins": deployment.margins,
    "advice": deployment.advice,
}

for name in [part for asked in sys.argv[1:] for part in (SLOW_PARTS if asked == "slow" else [asked])] or PARTS:
    lines = []
    for line in (PARTS | SLOW_PARTS)[name]():
        print(line, flush=True)
        lines.append(line)
    if not lines:
        continue
    lines.append(f"\nMeasured at commit {seeds.COMMIT}, with seeds from {seeds.FIRST}.")
    page = ROOT / "docs/performance.md"
    before, mark, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
    page.write_text(before + mark + "\n".join(lines) + "\n" + rest[rest.index("<!-- end -->") :], encoding="utf-8")
