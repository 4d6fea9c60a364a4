"""Arithmetic as text that can be typed in."""

from collections.abc import Iterable, Sequence
from keyword import iskeyword


def written_sum(weights: Iterable[float], names: Iterable[str], digits: int) -> str:
    """The constant's name is empty."""
    terms = (
        f"{weight:.{digits}g}{'*' * bool(name)}{name}" for weight, name in zip(weights, names, strict=True) if weight
    )
    return " + ".join(terms).replace("+ -", "- ") or "0"


def written_departure(name: str, level: float) -> str:
    return f"({name} - {level:.12g})".replace("- -", "+ ") if level else name


def typable(names: Sequence[str], tracked: Sequence[str]) -> dict[str, str]:
    """What stands for each name in an equation, whose own names begin with an underscore."""
    taken = {"clip", "wrap", "min", "max", "abs", "sqrt", *(f"{name}_setpoint" for name in tracked)}
    return {
        name: name
        if name.isidentifier() and not (name in taken or iskeyword(name) or name[0] == "_")
        else f"_signal{i}"
        for i, name in enumerate(names, 1)
    }
