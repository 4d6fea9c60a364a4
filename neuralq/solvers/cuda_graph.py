"""Replaying a training step as a CUDA graph. For a small network a step is otherwise nearly all dispatch."""

from collections.abc import Callable

import torch
from torch import Tensor

from neuralq.data.windows import Windows

Step = Callable[[Windows], dict[str, Tensor]]
_EAGER_STEPS = 3  # capture needs the optimizer's state and cuBLAS's workspace to exist


def graphed(step: Step) -> Step:
    """`step`, captured after a few calls. It must keep its shapes, and never read a value on the host."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    calls = 0
    captured: tuple[Windows, dict[str, Tensor]] | None = None

    def replay(windows: Windows) -> dict[str, Tensor]:
        nonlocal calls, captured
        calls += 1
        if calls <= _EAGER_STEPS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                terms = step(windows)
            torch.cuda.current_stream().wait_stream(side)
            return terms
        if captured is None:
            fixed = Windows(*(each.clone() for each in vars(windows).values()))
            with torch.cuda.graph(graph):
                captured = fixed, step(fixed)
        for target, source in zip(vars(captured[0]).values(), vars(windows).values(), strict=True):
            target.copy_(source)
        graph.replay()
        return captured[1]

    return replay
