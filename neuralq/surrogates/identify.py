"""Fitting a surrogate to a log. Its form is chosen on an excerpt, and its weights on every row."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from neuralq.data.recording import Recording
from neuralq.surrogates.fitting import Fitter, Identified
from neuralq.surrogates.from_outputs import from_outputs
from neuralq.surrogates.from_states import from_states
from neuralq.threads import threads_for

_known: WeakKeyDictionary[Recording, dict[tuple[bool, ...], Identified]] = WeakKeyDictionary()


def identify(data: Recording, is_angle: Tensor, crossed: Tensor | None = None) -> Identified:
    """A recording is fitted once, however many problems and Q-functions ask.

    `crossed` marks the angles that the log has on both sides of their goal, and all the way round the back.
    """
    crossed = torch.zeros_like(is_angle) if crossed is None or data.signals.partial else crossed
    fitted, key = _known.setdefault(data, {}), (*is_angle.tolist(), *crossed.tolist())
    if key not in fitted:
        with torch.no_grad(), threads_for(0):
            fitted[key] = (from_outputs if data.signals.partial else from_states)(
                Fitter(data, is_angle.cpu(), crossed.cpu())
            )
    return fitted[key]
