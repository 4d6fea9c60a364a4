"""An exported controller, compiled and called as the Python one is."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

import neuralq as nq

STRICT = ["-std=c99", "-pedantic", "-O2", "-Wall", "-Wextra", "-Werror"]


class Compiled:
    """`flag` is that of the last call. The exported test vectors must pass."""

    def __init__(self, q, folder, double=False):
        nq.export_c(q, folder, double=double)
        self.folder, self.dtype, self.m = Path(folder), float if double else np.float32, len(q.domain.signals.inputs)
        self.run("cc", *STRICT, "-Wdouble-promotion", "-fPIC", "-c", "controller.c")
        self.run("cc", "-shared", "controller.o", "-lm", "-o", "controller.so")
        self.run("cc", *STRICT, "controller.o", "controller_test.c", "-lm", "-o", "test")
        self.run("./test")
        self.library, self.state = ctypes.CDLL(str(self.folder / "controller.so")), ctypes.create_string_buffer(2**20)
        self.reset()

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    def reset(self):
        self.library.controller_reset(self.state)

    def __call__(self, y, applied=None, *, setpoint=None, disturbance=None):
        given = (y, setpoint, disturbance, applied, np.zeros(self.m))
        arrays = [None if each is None else np.array(each, self.dtype) for each in given]
        self.flag = self.library.controller_step(self.state, *(getattr(each, "ctypes", None) for each in arrays))
        return arrays[-1].astype(float)
