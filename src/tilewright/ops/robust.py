"""Forms of some public operators that also hold at the ends of a type's range, and at a large mean.

Models use these. The public formulas must stay as they are, because users' records of tensor expressions
are kept under their text. A model's records are kept under an operator's name, so the names are the same.
"""

import math
from collections.abc import Sequence

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops import reductions
from tilewright.ops.arguments import checked_axes, pointwise, without
from tilewright.ops.reductions import Point, count, p_norm, reduced

_SATURATED = 40  # from here on, exp(v) + 1 is exp(v) in every float type


def sigmoid(x: Tensor) -> Tensor:
    """exp(-v) would overflow while the result is still above 0."""

    def formula(v: Term) -> Term:
        rising = te.exp(te.minimum(v, _SATURATED))
        return rising / (1 + rising)

    return pointwise("sigmoid", formula, x)


def reduce_l2(x: Tensor, *, axes: Sequence[int], keepdims: bool) -> Tensor:
    return reduced("l2", x, axes, keepdims, lambda at, r: p_norm(x[at], 2, r))


def reduce_mean(x: Tensor, *, axes: Sequence[int], keepdims: bool) -> Tensor:
    """The high and low 32 bits of each 64-bit integer are summed apart, so that no sum overflows."""
    if x.dtype not in ("int64", "uint64"):
        return reductions.reduce_mean(x, axes=axes, keepdims=keepdims)
    half, n = 2**32, count(x, axes, x.dtype)

    def element(at: Point, r: Point) -> Term:
        high, low = reductions.sums([x[at] // half, x[at] % half], r)
        rest = high % n * half + low
        below = high // n * half + rest // n
        return te.select((below < 0) & (rest % n != 0), below + 1, below)

    return reduced("mean", x, axes, keepdims, element)


def layer_norm(x: Tensor, *, axes: Sequence[int], epsilon: float) -> Tensor:
    """The pass for the variance also sums the mean's rounding error, which is all that a flat row has."""
    row = sorted(checked_axes(axes, x.rank))
    rough, n = reductions.reduce_mean(x, axes=row), count(x, row, x.dtype)
    over = {d: te.reduce_axis(x.shape[d], f"r{d}") for d in row}

    def moments(*at: Term) -> tuple[Term, Term]:
        kept = iter(at)
        centred = x[tuple(over[d] if d in over else next(kept) for d in range(x.rank))] - rough[at]
        steps = tuple(over.values()) or (te.reduce_axis(1, "r"),)
        error, square = (total / n for total in reductions.sums([centred, centred * centred], steps))
        variance = te.select(square < math.inf, te.maximum(square - error * error, 0), square)
        return rough[at] + error, 1 / te.sqrt(variance + epsilon)

    mean, inverse = te.compute_many(rough.shape, moments, "variance")
    return te.compute(
        x.shape, lambda *at: (x[at] - mean[without(at, row)]) * inverse[without(at, row)], "layer_norm"
    )
