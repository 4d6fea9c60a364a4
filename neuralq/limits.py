"""Size limits, far above anything real. Each is checked before anything is allocated."""

from neuralq.errors import InputError

CONFIG_BYTES = 1_000_000
FORMULA_CHARACTERS = 20_000
FORMULA_DEPTH = 150
# Columns of a linear basis's regression. Its moments take memory in the square of this.
BASIS_FEATURES = 8_000
LAYER_WIDTH = 4_096
LAYERS = 16
CHOICES = 4_096
HISTORY_ROWS = 4_096
SIMULATED_ROWS = 100_000_000
LEARNERS = 4_096


def require_memory(size: float, what: str, fix: str) -> None:
    """Refuse work that needs `size` bytes, if the system would not grant them. Asking touches none of them."""
    import numpy as np

    try:
        np.empty(int(size), np.uint8)
    except MemoryError:
        raise InputError(
            f"{what} needs about {size / 1e9:.2g} GB of memory, which is more than there is. {fix}."
        ) from None
