"""Reductions and scans. A reduction is one stage that also finishes the result, unless it says otherwise."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS, itemsize
from tilewright.ir.index import Size, maximum, product, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted, shifted
from tilewright.ops.arguments import (
    Axes,
    checked_axes,
    checked_axis,
    of_tensors,
    pointwise,
    replaced,
    without,
)
from tilewright.ops.elementwise import log1p
from tilewright.ops.procedures import Steps, updated

Point = tuple[Term, ...]


def reduced(
    name: str, x: Tensor, axes: Axes, keepdims: bool, formula: Callable[[Point, Point], Term]
) -> Tensor:
    """A stage whose element is `formula(a point of x, the reduction axes in that point)`."""
    dropped = sorted(checked_axes(axes, x.rank))
    over = {d: te.reduce_axis(x.shape[d], f"r{d}") for d in dropped}
    shape = [1 if d in over else n for d, n in enumerate(x.shape)] if keepdims else without(x.shape, dropped)

    def element(*at: Term) -> Term:
        kept = iter(without(at, dropped) if keepdims else at)
        point = tuple(over[d] if d in over else next(kept) for d in range(x.rank))
        # Over no axes each element is reduced alone.
        return formula(point, tuple(over.values()) or (te.reduce_axis(1, "r"),))

    return te.compute(shape, element, name)


def count(x: Tensor, axes: Axes, dtype: str) -> Term:
    """How many elements each reduction takes."""
    return te.const(product(x.shape[d] for d in checked_axes(axes, x.rank)), dtype)


def sums(terms: Sequence[Term], over: Point) -> tuple[Term, ...]:
    """Several sums in one pass."""
    return te.reduce(lambda a, b: [u + v for u, v in zip(a, b)], [0] * len(terms), terms, over)


@of_tensors
def reduce_sum(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("sum", x, axes, keepdims, lambda at, r: te.sum(x[at], r))


@of_tensors
def reduce_prod(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("prod", x, axes, keepdims, lambda at, r: te.prod(x[at], r))


@of_tensors
def reduce_max(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("max", x, axes, keepdims, lambda at, r: te.max(_ordered(x[at]), r).astype(x.dtype))


@of_tensors
def reduce_min(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    def element(at: Point, r: Point) -> Term:
        least = te.min(_ordered(x[at]), r)
        return least != 0 if x.dtype == "bool" else least

    return reduced("min", x, axes, keepdims, element)


@of_tensors
def reduce_mean(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean of integers rounds towards zero."""

    def element(at: Point, r: Point) -> Term:
        if x.dtype in FLOATS:
            return te.sum(x[at], r) / count(x, axes, x.dtype)
        wide = "uint64" if x.dtype == "uint64" else "int64"
        total, n = te.sum(x[at].astype(wide), r), count(x, axes, wide)
        return te.select(total < 0, -(-total // n), total // n).astype(x.dtype)

    return reduced("mean", x, axes, keepdims, element)


@of_tensors
def reduce_sum_square(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("sum_square", x, axes, keepdims, lambda at, r: te.sum(x[at] * x[at], r))


@of_tensors
def reduce_l1(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("l1", x, axes, keepdims, lambda at, r: te.sum(abs(x[at]), r))


@of_tensors
def reduce_l2(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("l2", x, axes, keepdims, lambda at, r: te.sqrt(te.sum(x[at] * x[at], r)))


@of_tensors
def reduce_log_sum(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("log_sum", x, axes, keepdims, lambda at, r: te.log(te.sum(x[at], r)))


@of_tensors
def reduce_log_sum_exp(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """Shifted by a maximum that is found first, so that exp cannot overflow."""
    dropped = checked_axes(axes, x.rank)
    peak = reduce_max(x, axes=axes)
    # An infinite maximum must not be subtracted from itself.
    shift = pointwise("shift", lambda v: te.select(abs(v) < te.limits(x.dtype)[1], v, 0), peak)

    def element(at: Point, r: Point) -> Term:
        offset = shift[without(at, dropped)]
        return te.log(te.sum(te.exp(x[at] - offset), r)) + offset

    return reduced("log_sum_exp", x, axes, keepdims, element)


@of_tensors
def argmax(x: Tensor, *, axes: Axes = None, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or last) position of the greatest value, counted row-major over the axes."""
    return _position("argmax", x, axes, keepdims, last)


@of_tensors
def argmin(x: Tensor, *, axes: Axes = None, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or last) position of the least value, counted row-major over the axes."""
    return _position("argmin", x, axes, keepdims, last)


def best_position(
    value: Term, position: Term, over: Point, greatest: bool = True, last: bool = False
) -> Term:
    """The position of the greatest or the least value. As in NumPy, NaN beats every number."""

    def beats(a: Term, b: Term) -> Term:
        ahead = a > b if greatest else a < b
        return ahead | ((a != a) & (b == b)) if a.dtype in FLOATS else ahead

    def merge(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
        # Positions settle ties, so the order of merging does not matter.
        first = beats(a[0], b[0]) | (~beats(b[0], a[0]) & (a[1] > b[1] if last else a[1] < b[1]))
        return [te.select(first, a[0], b[0]), te.select(first, a[1], b[1])]

    value = _ordered(value)
    identity = [te.limits(value.dtype)[0 if greatest else 1], -1 if last else te.limits(position.dtype)[1]]
    return te.reduce(merge, identity, [value, position], over)[1]


def row_major(point: Sequence[Term], shape: Sequence[Size]) -> Term:
    """How many elements come before a point."""
    flat = te.const(0, "int64")
    for i, n in zip(point, shape):
        flat = flat if n == 1 else flat * n + i
    return flat


def _position(name: str, x: Tensor, axes: Axes, keepdims: bool, last: bool) -> Tensor:
    sizes = [x.shape[axis] for axis in sorted(checked_axes(axes, x.rank))]
    if 0 in sizes:
        raise ExpressionError(f"{name} has no answer over an empty axis of {x.shape}.")

    def element(at: Point, r: Point) -> Term:
        return best_position(x[at], row_major(r, sizes), r, name == "argmax", last)

    return reduced(name, x, axes, keepdims, element)


def _ordered(v: Term) -> Term:
    return v.astype("uint8") if v.dtype == "bool" else v


# Scans: running totals along an axis.


def _log_add_exp(a: Term, b: Term) -> Term:
    high = te.maximum(a, b)
    return te.select(abs(high) == math.inf, high, high + log1p(te.exp(te.minimum(a, b) - high)))


_MERGES: dict[str, tuple[Callable[[Term, Term], Term], float]] = {
    "sum": (lambda a, b: a + b, 0),
    "product": (lambda a, b: a * b, 1),
    "log_sum_exp": (_log_add_exp, -math.inf),
}


def scan(
    x: Tensor, *, axis: int, kind: str = "sum", exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Each element merged with all before it, in order. An `exclusive` total leaves the element out."""
    axis = checked_axis(axis, x.rank)
    (merge, identity), n, direction = _MERGES[kind], x.shape[axis], -1 if reverse else 1

    def start(*at: Term) -> Term:
        return x.padded(replaced(at, axis, at[axis] - direction) if exclusive else at, identity)

    def steps(p: Steps, out: Tensor, *line: Term) -> None:
        with p.loop(size(maximum(n - 1, 0))) as step:
            i = n - 2 - step if reverse else step + 1
            here, last = (out[(*line[:axis], at, *line[axis:])] for at in (i, i - direction))
            p.set(here, merge(last, here))

    return updated(x.shape, start, without(x.shape, [axis]), steps, n, "scan")


# Norms and products whose terms are rescaled, so that only a result can overflow or underflow.


def reduce_lp(x: Tensor, *, p: int, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduced("lp", x, axes, keepdims, lambda at, r: p_norm(x[at], p, r))


def p_norm(value: Term, p: int, over: Point) -> Term:
    if p <= 2:
        return te.sum(abs(value), over) if p == 1 else _euclidean(abs(value), over)

    def merge(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
        """Of a peak, and a sum of powers that is relative to it."""
        high, low = te.maximum(a[0], b[0]), te.minimum(a[0], b[0])
        share = te.select(low == high, 1, low / high) ** p
        return [high, te.select(a[0] < b[0], b[1] + a[1] * share, a[1] + b[1] * share)]

    peak, total = te.reduce(merge, [0, 0], [abs(value), te.const(1, value.dtype)], over)
    return peak * te.power(total, 1 / p)


def _euclidean(value: Term, over: Point) -> Term:
    """Blue's algorithm: large and small terms are also summed at other scales, which are powers of two."""
    top = np.finfo(value.dtype).maxexp
    large, small, shift = 2.0 ** (top * 5 // 16), 2.0 ** -(top * 5 // 16), 2.0 ** (top * 11 // 16)
    terms = [value, te.select(value > large, value, 0) * (1 / shift), te.minimum(value, small) * shift]
    plain, lowered, raised = sums([term * term for term in terms], over)
    underflowed = te.select(plain < small * small, te.sqrt(raised) * (1 / shift), te.sqrt(plain))
    return te.select(plain == math.inf, te.sqrt(lowered) * shift, underflowed)


def times(product: Tensor, factor: Tensor) -> Tensor:
    """A running product, whose last axis is (mantissa, exponent of 2), with one more factor."""

    def element(*at: Term) -> Term:
        mantissa, exponent = _decomposed(factor[at[:-1]])
        mantissa, carry = _decomposed(product[(*at[:-1], 0)] * mantissa)
        return te.select(at[-1] == 0, mantissa, product[(*at[:-1], 1)] + exponent + carry)

    return te.compute(product.shape, element, "times")


def composed(product: Tensor) -> Tensor:
    """The number that a running product stands for."""
    info = np.finfo(product.dtype)

    def element(*at: Term) -> Term:
        exponent = te.clamp(product[(*at, 1)], 2 * info.minexp, -2 * info.minexp)
        half = te.floor(exponent / 2)
        return product[(*at, 0)] * _power_of_two(half) * _power_of_two(exponent - half)

    return te.compute(product.shape[:-1], element, "composed")


def _decomposed(v: Term) -> tuple[Term, Term]:
    """v is mantissa * 2^exponent exactly, with a mantissa near 1 unless v is 0, subnormal or not finite."""
    info = np.finfo(v.dtype)
    biased = shifted("shr", reinterpreted(abs(v), _bits(v)), info.nmant).astype(v.dtype)
    exponent = te.clamp(biased - (info.maxexp - 1), info.minexp, -info.minexp)
    return v * _power_of_two(-exponent), exponent


def _power_of_two(exponent: Term) -> Term:
    info = np.finfo(exponent.dtype)
    biased = exponent.astype(_bits(exponent)) + (info.maxexp - 1)
    return reinterpreted(shifted("shl", biased, info.nmant), exponent.dtype)


def _bits(v: Term) -> str:
    return f"int{8 * itemsize(v.dtype)}"
