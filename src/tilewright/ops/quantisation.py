"""Between real numbers and the integers that stand for them, and exact products of those integers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright import te
from tilewright.ir.expr import Load, cast, const, itemsize, load
from tilewright.ir.index import Size
from tilewright.ir.node import Expr, rewriter
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted
from tilewright.ops.arguments import MayDifferError, pointwise, replaced
from tilewright.ops.convolution import conv
from tilewright.ops.matrices import matmul

# The float32 numbers around this are the whole numbers, and their low bits count from 0 here.
ROUNDER = 1.5 * 2**23


def quantise(x: Tensor, zero: Tensor) -> Tensor:
    """float32 rounded with ties to even, plus `zero`, and saturated to its type. NaN gives the least."""
    return pointwise("quantise", _saturated, x, zero)


def whole_steps(x: Tensor, zero: Tensor) -> Tensor:
    """`quantise(x, zero) - zero`, without leaving float32."""
    return pointwise("steps", lambda x, zero: _rounded(x, zero) - ROUNDER, x, zero)


def dequantise(q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    def real(q: Term, scale: Term, zero: Term) -> Term:
        return (q.astype("int32") - zero.astype("int32")).astype(scale.dtype) * scale

    return pointwise("dequantise", real, q, scale, zero)


def recentre(q: Tensor, zero: Tensor, *, dtype: str) -> Tensor:
    """`q - zero`, in a type that holds it."""
    return pointwise("recentre", lambda q, z: (q.astype("int32") - z.astype("int32")).astype(dtype), q, zero)


def spread_blocks(x: Tensor, *, axis: int, block: int, length: Size) -> Tensor:
    """Each element along an axis, `block` times."""
    shape = replaced(x.shape, axis, length)
    return te.compute(shape, lambda *at: x.padded(replaced(at, axis, at[axis] // block), 0), "spread")


def byte_range(x: Tensor) -> Tensor:
    """[scale, zero point] with which uint8 spans the values and 0. Threads share the rows."""
    ends = (x, x)
    for kept in dict.fromkeys((max(x.rank - 1, 0), 0)):
        ends = _extremes(*ends, kept)

    def pair(which: Term) -> Term:
        low, high = (end[()] for end in ends)
        scale = te.select(low == high, 1.0, (high - low) / 255)
        return te.select(which == 0, scale, _saturated(-low / scale, te.const(0, "uint8")).astype(x.dtype))

    return te.compute((2,), pair, "range")


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Narrow integers, summed in int32."""
    return widened(matmul, a, b, "int32")


def integer_conv(
    x: Tensor,
    weights: Tensor,
    *,
    fill: int = 0,
    by_rows: bool = False,
    full_range: bool = False,
    **geometry: Any,
) -> Tensor:
    """Narrow integers, summed in int32. The padding holds `fill`.

    A dot product takes its terms along the first axis of a sum: the channels, or `by_rows` a window's row.
    An int16 is the difference of two bytes, unless it has its `full_range`.
    """
    result = widened(conv, x, weights, "int32", fill, **geometry)
    if by_rows and result.stage and (sums := result.stage.reduction):
        result.stage = replace(result.stage, reduction=replace(sums, axes=(sums.axes[-1], *sums.axes[:-1])))
    return result


def _saturated(x: Term, zero: Term) -> Term:
    return (reinterpreted(_rounded(x, zero), "int32") + zero.astype("int32")).astype(zero.dtype)


def _rounded(x: Term, zero: Term) -> Term:
    """ROUNDER plus the nearest whole number that, with `zero` added, its type holds."""
    assert itemsize(zero.dtype) <= 2
    low, high = (end - zero.astype("float32") for end in te.limits(zero.dtype))
    x = te.select(low < x, x, low)
    return te.select(x < high, x, high) + ROUNDER


def _extremes(lows: Tensor, highs: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    over = [te.reduce_axis(n, f"r{d}") for d, n in enumerate(lows.shape[kept:])]

    def both(*at: Term) -> tuple[Term, ...]:
        terms = [lows[(*at, *over)], highs[(*at, *over)]]
        if not over:
            return te.minimum(terms[0], 0), te.maximum(terms[1], 0)
        return te.reduce(lambda a, b: [te.minimum(a[0], b[0]), te.maximum(a[1], b[1])], [0, 0], terms, over)

    low, high = te.compute_many(lows.shape[:kept], both, "extremes")
    return low, high


def widened(
    product: Callable[..., Tensor], a: Tensor, b: Tensor, wide: str, fill: int = 0, **attrs: Any
) -> Tensor:
    """The product's own formula, with each element widened after it is read."""
    narrow = {Tensor(x.name, x.shape, wide): (x, const(n, x.dtype)) for x, n in ((a, fill), (b, 0))}
    try:
        result = product(*narrow, **attrs)
    except MayDifferError as error:
        raise MayDifferError(narrow[error.tensor][0], error.axis, error.wanted) from None

    def widen(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and isinstance(expr.array, Tensor) and expr.array in narrow):
            return expr
        source, outside = narrow[expr.array]
        return cast(load(source, expr.indices, outside), wide)

    assert result.stage
    result.stage = result.stage.map(rewriter(widen))
    return result
