"""Seeds from the commit's hash, so that nothing can have been tuned to them; and running them on every core."""

import itertools
import multiprocessing
import os
import subprocess
from pathlib import Path

COMMIT = (
    os.environ.get("BENCH_COMMIT")
    or subprocess.check_output(["git", "rev-parse", "--short=8", "HEAD"], cwd=Path(__file__).parent, text=True).strip()
)
FIRST = 10_000 + int(COMMIT, 16) % 30_000


def fresh(count):
    return range(FIRST, FIRST + count)


def each(function, *axes, seeds):
    """For every combination of the axes, what the function gives on each seed."""
    cases = list(itertools.product(*axes))
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        found = pool.starmap(function, [(*case, seed) for case in cases for seed in seeds], 1)
    return [found[i : i + len(seeds)] for i in range(0, len(found), len(seeds))]
