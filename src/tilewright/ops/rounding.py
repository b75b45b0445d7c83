"""Products of floats that were rounded to bfloat16, or to narrow integers under a unit.

The unit is chosen so that no sum of products can overflow an int32.
If two vectors are each at most the root of 2^31 long, every partial sum of their products fits, by the
Cauchy-Schwarz inequality. So the unit follows from a vector's Euclidean length, and from its largest element.
"""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import te
from tilewright.ir.index import known
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted, shifted
from tilewright.ops.arguments import pointwise, replaced
from tilewright.ops.convolution import conv
from tilewright.ops.matrices import matmul
from tilewright.ops.quantisation import ROUNDER, widened

LARGEST = 32760  # of an element, with room for the errors of float32
LEAST_UNIT = 2.0**-126
_VECTOR = 16
_SAFE = 2.0**50  # and its inverse: between them, squares can be summed


def longest(terms: int) -> float:
    """For a vector of so many elements, each of which rounding may move by a half."""
    return math.sqrt(2**31) * (1 - terms * 2.0**-23 - 1e-4) - math.sqrt(terms) / 2


def int16_units(x: Tensor, *, axis: int, taps: int = 1) -> Tensor:
    """Of each vector along an axis, which is kept, if a sum may take `taps` such vectors.

    The unit is not finite if an element is not, so neither is any product that is scaled by it.
    """
    count = known(x.shape[axis])
    k, shape = te.reduce_axis(count, "k"), replaced(x.shape, axis, 1)
    per_length = math.sqrt(taps) / longest(count * taps)

    def merge(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
        return [te.maximum(a[0], b[0]), a[1] + b[1]]

    def measures(*at: Term) -> tuple[Term, ...]:
        element = x[replaced(at, axis, k)]
        return te.reduce(merge, [0, 0], [abs(element), element * element], [k])

    def unit(*at: Term) -> Term:
        peak = peaks[at]
        is_safe = (peak > 1 / _SAFE) & (peak < _SAFE)
        by_length = te.select(
            is_safe, te.sqrt(squares[at]) * per_length, peak * (math.sqrt(count) * per_length)
        )
        return te.maximum(te.maximum(by_length, peak * (1 / LARGEST)), LEAST_UNIT)

    peaks, squares = te.compute_many(shape, measures, "measures")
    return te.compute(shape, unit, "units")


def as_int16(x: Tensor, inverse_units: Tensor) -> Tensor:
    def rounded(x: Term, inverse: Term) -> Term:
        return reinterpreted(x * inverse + ROUNDER, "int32").astype("int16")

    return pointwise("as_int16", rounded, x, inverse_units)


def int16_rows(x: Tensor) -> Tensor:
    """Each row as int16, and after it the upper half of its unit.

    Being one result that is made a row at a time, it joins the kernel of a norm or a transpose before it.
    """
    count, exact = known(x.shape[-1]), int16_units(x, axis=x.rank - 1)

    def rounded_up(*at: Term) -> Term:
        return reinterpreted(exact[at] * (1 + 2**-7), "int32") & -(1 << 16)

    def element(*at: Term) -> Term:
        row = at[:-1]
        # Past the end any element will do, and whole vectors that wrap round stay whole through a view.
        real = x.padded(at, 0) if count % _VECTOR else x[(*row, at[-1] % count)]
        integer = reinterpreted(real * inverses[(*row, 0)] + ROUNDER, "int32")
        return te.select(at[-1] < count, integer, shifted("shr", units[(*row, 0)], 16)).astype("int16")

    units = te.compute(exact.shape, rounded_up, "halves")
    inverses = te.compute(exact.shape, lambda *at: 1 / reinterpreted(units[at], "float32"), "inverses")
    return te.compute((*x.shape[:-1], count // _VECTOR * _VECTOR + _VECTOR), element, "int16_rows")


def int16_matmul(rows: Tensor, weights: Tensor, steps: Tensor) -> Tensor:
    """In float32, of `int16_rows` and integer weights, whose columns have the units `steps`."""
    depth, columns = weights.shape
    k, last = te.reduce_axis(depth, "k"), rows.rank - 1

    def element(*at: Term) -> Term:
        j = at[-1]
        total = te.sum(rows[replaced(at, last, k)].astype("int32") * weights[k, j].astype("int32"), over=k)
        unit = reinterpreted(shifted("shl", rows[replaced(at, last, depth)].astype("int32"), 16), "float32")
        return total.astype("float32") * steps[j] * unit

    return te.compute((*rows.shape[:-1], columns), element, "matmul")


def bfloat16_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Summed in float32."""
    return widened(matmul, a, b, "float32")


def bfloat16_conv(x: Tensor, weights: Tensor, **geometry: Any) -> Tensor:
    """Summed in float32."""
    return widened(conv, x, weights, "float32", **geometry)


def byte_units(x: Tensor, *, axis: int, levels: int) -> Tensor:
    """As `int16_units`, where the largest element of a vector is so many `levels`."""
    k = te.reduce_axis(x.shape[axis], "k")

    def unit(*at: Term) -> Term:
        peak = te.max(abs(x[replaced(at, axis, k)]), over=k)
        return te.select(peak < math.inf, te.maximum(peak * (1 / levels), LEAST_UNIT), math.nan)

    return te.compute(replaced(x.shape, axis, 1), unit, "units")
