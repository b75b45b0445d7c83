"""Quantities as people read them."""

from collections.abc import Iterable

import numpy as np

from tilewright.ir.expr import FLOATS


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return (
        f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")
    )


def duration(seconds: float) -> str:
    return _scaled(seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "µs")))


def volume(nbytes: float) -> str:
    return _scaled(nbytes, ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")))


def operation_unit(arithmetics: Iterable[str]) -> str:
    """For kernels that sum products in these types or instructions. Those on integers are no FLOPs."""
    return "FLOP" if all(name in ("", *FLOATS) for name in arithmetics) else "OP"


def work(operations: float, unit: str) -> str:
    return _scaled(operations, ((1e9, f"G{unit}"), (1e6, f"M{unit}"), (1e3, f"k{unit}"), (1, unit)))


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _scaled(value: float, units: tuple[tuple[float, str], ...]) -> str:
    scale, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    return f"{figure(value / scale)}\N{NO-BREAK SPACE}{unit}"
