"""Line charts as coordinates for the page's SVG. A dozen matplotlib axes would take longer than many a fit."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

WIDTH, HEIGHT = 290, 120  # of the plotted area
_POINTS = 250


@dataclass
class Chart:
    """Each curve has a style, which is a class of the page. Only those that `fit` decide the range."""

    title: str
    x: np.ndarray
    label: str
    log_x: bool = False
    log_y: bool = False
    curves: list[tuple[str, np.ndarray, bool]] = field(default_factory=list)

    def add(self, style: str, values: Any, fit: bool = True) -> "Chart":
        """`values` are a level, one for each x, or the two edges of a band."""
        array = np.atleast_2d(np.asarray(values, dtype=float))
        self.curves.append((style, np.broadcast_to(array, (len(array), len(self.x))), fit))
        return self

    def drawn(self) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            x = np.log10(self.x) if self.log_x else self.x
            curves = [(style, np.log10(each) if self.log_y else each, fit) for style, each, fit in self.curves]
        shown = np.concatenate([each[np.isfinite(each)] for _, each, fit in curves if fit])
        low, high = (shown.min(), shown.max()) if len(shown) else (0, 0)
        room = 0.06 * (high - low) or 0.1 * abs(high) or 1
        across, up = _Axis(x[0], x[-1], WIDTH, self.log_x), _Axis(high + room, low - room, HEIGHT, self.log_y)
        picks = (
            np.unique(np.linspace(0, len(x) - 1, _POINTS).round().astype(int)) if len(x) > 2 * _POINTS else slice(None)
        )
        paths = [(style, _path(across(x[picks]), up(each[:, picks]))) for style, each, _ in curves]
        return {"title": self.title, "label": self.label, "paths": paths, "across": across.ticks(), "up": up.ticks()}


@dataclass(frozen=True)
class _Axis:
    first: float
    last: float
    size: int
    is_log: bool

    def __call__(self, values: Any) -> np.ndarray:
        return np.clip((values - self.first) / (self.last - self.first), -9, 9) * self.size

    def ticks(self) -> list[tuple[float, str]]:
        low, high = sorted((self.first, self.last))
        places: Any = MaxNLocator(5, steps=[1, 2, 5, 10], integer=self.is_log and high - low > 2).tick_values(low, high)
        if self.is_log and high - low <= 2:
            places = np.log10(np.outer(10.0 ** np.arange(math.floor(low), high), [1, 2, 5]).ravel())
        places = [each * (abs(each) > 1e-9 * (high - low)) + 0 for each in places if low <= each <= high]
        return [(round(float(self(each)), 1), f"{10**each if self.is_log else each:.8g}") for each in places]


def _path(x: np.ndarray, edges: np.ndarray) -> str:
    """A value that is not a number breaks the line."""
    x, y = (np.r_[x, x[::-1]], np.r_[edges[0], edges[1, ::-1]]) if len(edges) > 1 else (x, edges[0])
    begins = np.r_[True, np.isnan(y[:-1])]
    points = zip(begins.tolist(), x.tolist(), y.tolist(), strict=True)
    return "".join(f"{'M' if is_first else ' '}{a:.1f},{b:.1f}" for is_first, a, b in points if not math.isnan(b))
