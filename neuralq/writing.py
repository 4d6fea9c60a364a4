"""Arithmetic as text that can be typed in."""

from collections.abc import Iterable


def written_sum(weights: Iterable[float], names: Iterable[str], digits: int) -> str:
    """The constant's name is empty."""
    terms = (
        f"{weight:.{digits}g}{'*' * bool(name)}{name}" for weight, name in zip(weights, names, strict=True) if weight
    )
    return " + ".join(terms).replace("+ -", "- ") or "0"


def written_departure(name: str, level: float) -> str:
    return f"({name} - {level:.12g})".replace("- -", "+ ") if level else name
