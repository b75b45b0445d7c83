"""Random numbers with no state: each is a hash of a key and of its own position.

The hash is the output function of SplitMix64, applied to the key plus a multiple of the golden ratio.
"""

import math

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term, shifted
from tilewright.ops.procedures import Steps, updated
from tilewright.ops.reductions import row_major

_GOLDEN = 0x9E3779B97F4A7C15
_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}  # of a fraction that the type can hold


def derive_key(key: Tensor, *, counters: tuple[Size, ...]) -> Tensor:
    """A uint64 scalar that is unrelated for each value of `key` and of the counters."""
    value = key[()].astype("uint64")
    for counter in counters:
        value = _hash(_hash(value, 0), counter)
    return te.compute((), lambda: value, "derive_key")


def uniform(key: Tensor, *, shape: tuple[Size, ...], dtype: str, low: float = 0, high: float = 1) -> Tensor:
    """From `low` up to `high`, which only rounding can reach."""

    def element(*at: Term) -> Term:
        return (low + (high - low) * _fraction(key, row_major(at, shape), dtype)).astype(dtype)

    return te.compute(shape, element, "uniform")


def normal(key: Tensor, *, shape: tuple[Size, ...], dtype: str, mean: float, scale: float) -> Tensor:
    """By the Box-Muller transform."""

    def element(*at: Term) -> Term:
        u, v = (_fraction(key, 2 * row_major(at, shape) + n, _computed_in(dtype)) for n in range(2))
        return (mean + scale * te.sqrt(-2 * te.log(1 - u)) * te.cos(math.tau * v)).astype(dtype)

    return te.compute(shape, element, "normal")


def search_rows(totals: Tensor, fractions: Tensor) -> Tensor:
    """For each fraction, the first of its row's running totals that is above that part of the last one."""
    n = totals.shape[1]

    def steps(p: Steps, out: Tensor, row: Term, sample: Term) -> None:
        low, high = p.variable(0, "low"), p.variable(n - 1, "high")
        wanted = p.variable(fractions[row, sample] * totals[row, n - 1], "wanted")
        with p.as_long_as(low < high):
            middle = p.variable((low + high) // 2, "middle")
            above = totals[row, middle] > wanted
            p.set(high, te.select(above, middle, high))
            p.set(low, te.select(above, low, middle + 1))
        p.set(out[row, sample], low)

    return updated(fractions.shape, lambda *at: 0, fractions.shape, steps, 32, "search_rows")


def _hash(key: Term, counter: Operand) -> Term:
    x = key + (te.const(counter, "uint64") + 1) * _GOLDEN
    x = (x ^ shifted("shr", x, 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ shifted("shr", x, 27)) * 0x94D049BB133111EB
    return x ^ shifted("shr", x, 31)


def _fraction(key: Tensor, position: Term, dtype: str) -> Term:
    """In [0, 1), and exact in `dtype`."""
    bits = shifted("shr", _hash(key[()], position), 64 - _BITS[dtype])
    whole = bits.astype("int64" if dtype == "float64" else "int32")
    return whole.astype(_computed_in(dtype)) / (1 << _BITS[dtype])


def _computed_in(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32"
