"""Measures the parts named on the command line, or all, and rewrites their tables in docs/performance.md."""

import os
import sys
from pathlib import Path

# One thread for every library, set before any of them loads.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
ROOT = Path(__file__).parents[1]
os.environ |= {
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "runs/bench/jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

import exact  # noqa: E402
import losses  # noqa: E402
import recordings  # noqa: E402
import safety  # noqa: E402
import speed  # noqa: E402
import tracking  # noqa: E402
import verdicts  # noqa: E402
import versus  # noqa: E402

PARTS = {
    "pendulum": versus.pendulum,
    "samples": versus.pendulum_samples,
    "cart-pole": versus.cart_pole,
    "larger": versus.larger,
    "exact": exact.run,
    "losses": losses.run,
    "bases": losses.bases,
    "trunks": losses.trunks,
    "swing-up": losses.swing_up,
    "verdicts": verdicts.run,
    "rigs": safety.flawed_rigs,
    "arm": safety.arm,
    "intervals": safety.intervals,
    "loops": tracking.loops,
    "uneven": tracking.uneven,
    "column": tracking.column,
    "tracked": safety.tracked_rigs,
    "disk": recordings.run,
    "speed": speed.run,
}

for name in sys.argv[1:] or PARTS:
    lines = []
    for line in PARTS[name]():
        print(line, flush=True)
        lines.append(line)
    if not lines:
        continue
    page = ROOT / "docs/performance.md"
    before, mark, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
    page.write_text(before + mark + "\n".join(lines) + "\n" + rest[rest.index("<!-- end -->") :], encoding="utf-8")
