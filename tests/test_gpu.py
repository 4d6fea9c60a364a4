import os
import subprocess
import sys

import gpu_paths
import pytest
import torch
from problems import SWING_UP, UNIT_COST, held_log, recording, relative, swing_cost, swing_log

import neuralq as nq

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("path", gpu_paths.PATHS)
def test_a_device_gives_the_answer_of_the_cpu(path):
    if torch.cuda.is_available():
        path("cuda")
    elif "PRETEND_GPU" in os.environ:
        subprocess.run([sys.executable, gpu_paths.__file__, path.__name__], check=True)
    else:
        pytest.skip("needs a GPU, or a stand-in for one")


@needs_gpu
@pytest.mark.parametrize("rehearse", [None, False])
@pytest.mark.parametrize("outputs", [False, True])
def test_a_gpu_gives_the_same_gain_and_checks(outputs, rehearse):
    x, u = held_log(rows=4000, sensor=1e-4, excitation=3)
    data = recording(x[:, 0], u, outputs=["y"]) if outputs else recording(x, u)
    problem = nq.Problem("y**2 + 0.1*u**2", discount=0.1) if outputs else UNIT_COST
    cpu, cuda = (nq.fit(problem, data, rehearse=rehearse, device=device) for device in ("cpu", "cuda"))
    assert next(cuda.q.parameters()).is_cuda
    assert relative(cuda.gain, cpu.gain) < 1e-3
    assert cuda.predicted_cost == pytest.approx(cpu.predicted_cost, rel=1e-3)
    assert nq.assess(cuda.q, data).verdict == "accepted"


@needs_gpu
@pytest.mark.parametrize("rehearse", [True, False])
@pytest.mark.parametrize("make_q", [None, nq.MLP])
def test_a_gpu_learns_the_swing_up(make_q, rehearse, tmp_path):
    result = nq.fit(SWING_UP, swing_log(), make_q=make_q, rehearse=rehearse, device="cuda")
    nq.save(result.q, tmp_path / "q.safetensors")
    assert swing_cost(nq.load(tmp_path / "q.safetensors")) < 0.14
