"""Charts as plain geometry, and quantities as text.

A place is in percent of the plot, so text keeps its size on any screen.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.expr import FLOATS

_DIGITS = ((1, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))  # that get a tick, by how many decades an axis spans


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: tuple[float, ...]
    is_log: bool = False

    @staticmethod
    def linear(title: str, high: float, whole: bool = False) -> "Axis":
        """From 0. An axis of `whole` numbers ends at `high`, and another at a round number above it."""
        high = high or 1
        power = 10 ** math.floor(math.log10(high / 5))
        step = next(n * power for n in (1, 2, 5, 10) if n * power * 5 >= high)
        if whole:
            step = max(step, 1)
        count = math.floor(high / step) if whole else math.ceil(high / step)
        return Axis(title, 0, high if whole else count * step, tuple(n * step for n in range(count + 1)))

    @staticmethod
    def log(title: str, values: Sequence[float]) -> "Axis":
        low, high = min(values) / 1.3, max(values) * 1.3
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        digits = _DIGITS[min(int(math.log10(high / low)), 3)]
        ticks = [n * 10.0**power for power in powers for n in digits]
        return Axis(title, low, high, tuple(x for x in ticks if low <= x <= high), is_log=True)

    def place(self, value: float) -> float:
        low, x, high = (math.log(n) if self.is_log else n for n in (self.low, value, self.high))
        return round(100 * (x - low) / (high - low), 3)


@dataclass(frozen=True)
class Mark:
    """A dot at (x, y) if it has a radius, and otherwise a box that starts there."""

    x: float
    y: float
    colour: str
    tip: str
    width: float = 0
    height: float = 0
    radius: float = 0  # in pixels
    kernel: int | None = None  # that it links to


@dataclass(frozen=True)
class Polyline:
    points: Sequence[tuple[float, float]]
    style: str


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    marks: Sequence[Mark] = ()
    lines: Sequence[Polyline] = ()
    legend: Sequence[tuple[str, str]] = ()  # a colour or a line's style, and what it means


def stairs(points: Iterable[tuple[float, float]], end: float) -> list[tuple[float, float]]:
    """A line that holds each height until the next point, and the last one until `end`."""
    found: list[tuple[float, float]] = []
    for x, y in points:
        if not found or y != found[-1][1]:
            found += [(x, found[-1][1]), (x, y)] if found else [(x, y)]
    return [*found, (end, found[-1][1])] if found else []


# Quantities as people read them.


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def percent(share: float) -> str:
    """With a decimal below 10%."""
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def duration(seconds: float) -> str:
    return _scaled(seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "µs")))


def volume(nbytes: float) -> str:
    return _scaled(nbytes, ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")))


def operation_unit(arithmetics: Iterable[str]) -> str:
    """For kernels that sum products in these types or instructions. Integer operations are not FLOPs."""
    return "FLOP" if all(name in ("", *FLOATS) for name in arithmetics) else "OP"


def work(operations: float, unit: str) -> str:
    return _scaled(operations, ((1e9, f"G{unit}"), (1e6, f"M{unit}"), (1e3, f"k{unit}"), (1, unit)))


def _scaled(value: float, units: tuple[tuple[float, str], ...]) -> str:
    scale, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    return f"{figure(value / scale)}\N{NO-BREAK SPACE}{unit}"
