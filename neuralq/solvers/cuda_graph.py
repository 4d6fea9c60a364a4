"""Replaying a training step as a CUDA graph. For a small network a step is otherwise nearly all dispatch."""

from collections.abc import Callable

import torch
from torch import Tensor

from neuralq.data.windows import Windows

Step = Callable[[Windows], dict[str, Tensor]]
_EAGER_STEPS = 3  # capture needs the optimizer's state and cuBLAS's workspace to exist


class Replay:
    """Captures a step after a few calls. The step must keep its shapes, and never read a value on the host.

    It keeps no reference to the step. In a cycle with the step's owner, it could be freed during another capture.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.graph, self.side = device, torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self.calls = 0

    def __call__(self, step: Step, windows: Windows) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls <= _EAGER_STEPS:
            self.side.wait_stream(main := torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self.side):
                terms = step(windows)
            main.wait_stream(self.side)
            return terms
        if self.calls == _EAGER_STEPS + 1:
            self.windows = Windows(*(each.clone() for each in vars(windows).values()))
            with torch.cuda.stream(self.side), torch.cuda.graph(self.graph, stream=self.side):  # on its own device
                self.terms = step(self.windows)
        for target, source in zip(vars(self.windows).values(), vars(windows).values(), strict=True):
            target.copy_(source)
        self.graph.replay()
        return self.terms
