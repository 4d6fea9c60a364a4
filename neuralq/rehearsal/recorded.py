"""Steps of the surrogate as a recording, from which any loss and solver learn as they would from a log."""

from dataclasses import replace

import torch
from torch import Tensor

from neuralq.control.feedback import Feedback
from neuralq.data.recording import Recording
from neuralq.data.rows import Rows
from neuralq.plants.rollout import roll_out
from neuralq.qfunctions.domain import Domain
from neuralq.surrogates.fitting import Identified

_ROWS = 24_000
_MARGIN = 0.05  # of the data's range: how far beyond it the surrogate is believed


@torch.no_grad()
def rehearsal(found: Identified, domain: Domain, guide: Feedback | None, log: Recording | None, seed: int) -> Recording:
    """Short runs under random inputs, with no noise, from logged states and from where `guide` takes them.

    Its rows hold the controller's whole state. With a `log`, they follow that log's own rows.
    """
    model, generator, n = found.surrogate, torch.Generator().manual_seed(seed), found.surrogate.n
    memory, inputs, is_angle = domain.memory, domain.inputs, model.is_angle
    length = min(max(round(model.pace), 4), 24) // 2 * 2
    picks = torch.randint(len(model.starts), (_ROWS // length,), generator=generator)
    x, kept = model.starts[picks], memory.recall(found.rows, found.places[picks], is_angle)
    seen: list[Tensor] = []

    def random_inputs() -> Tensor:
        if inputs.finite:
            return inputs.choices[torch.randint(len(inputs.choices), (len(x),), generator=generator)]
        draws = 2 * torch.rand(len(x), len(inputs.scale), generator=generator, dtype=x.dtype) - 1
        return (model.centre[-draws.shape[1] :] + 2 * model.spread[-draws.shape[1] :] * draws).clamp(
            inputs.lower, inputs.upper
        )

    def advance(x: Tensor, u: Tensor) -> Tensor:
        return model.advance(x, u, model.lean[0])

    if guide is not None:  # half of the runs begin on the way to the goal, where the log may seldom have been
        steps = min(round(20 * model.pace), 500)
        stops = torch.randint(steps, (len(x), 1), generator=generator) * (torch.arange(len(x)) % 2)[:, None]
        clock = iter(range(steps))

        def guided(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            state = memory.state(x[:, :n], kept, is_angle)
            u, goes_on = guide.act(state), next(clock) < stops
            seen.append(goes_on)
            return u, torch.where(goes_on, memory.keep(state, u, kept, is_angle), kept)

        path, _, kept = roll_out(guided, lambda x, u: torch.where(seen.pop(), advance(x, u), x), x, kept, steps)
        x = path[-1]
    steady = random_inputs()

    def law(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """A constant input is a smooth one too."""
        seen.append(memory.state(x[:, :n], kept, is_angle))
        u = random_inputs() if domain.signals.hold else steady
        return u, memory.keep(seen[-1], u, kept, is_angle)

    path, u, _ = roll_out(law, advance, x, kept, length + 1)
    y, reach = model.offsets(path[:-1, :, :n]) + model.centre[:n], _MARGIN * (model.high - model.low)
    believed = ((y >= model.low - reach) & (y <= model.high + reach)).all(-1).cummin(0).values.T.flatten()
    place = torch.arange(length + 1).repeat(len(x))
    states, u = (each.transpose(0, 1).flatten(0, 1) for each in (torch.stack(seen), u))
    parts = [Rows(domain.period * place.double(), states, u, place == 0, place)[believed]]
    if log is not None:
        parts.append(replace(memory.over(log.excerpt(), is_angle), costs=None, terminal=None))
    return Recording(domain.signals, [[rows] for rows in parts])
