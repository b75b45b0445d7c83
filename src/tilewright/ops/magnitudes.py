"""Norms and products whose terms are rescaled, so that only a result can overflow or underflow."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import te
from tilewright.ir.expr import itemsize
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted, shifted
from tilewright.ops.axes import Axes
from tilewright.ops.reductions import Point, reduced, sums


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


def _euclidean(size: Term, over: Point) -> Term:
    """After Blue: large and small terms are also summed at other scales, which are powers of two."""
    top = np.finfo(size.dtype).maxexp
    large, small, shift = 2.0 ** (top * 5 // 16), 2.0 ** -(top * 5 // 16), 2.0 ** (top * 11 // 16)
    terms = [size, te.select(size > large, size, 0) * (1 / shift), te.minimum(size, small) * shift]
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
        exponent = te.minimum(te.maximum(product[(*at, 1)], 2 * info.minexp), -2 * info.minexp)
        half = te.floor(exponent / 2)
        return product[(*at, 0)] * _power_of_two(half) * _power_of_two(exponent - half)

    return te.compute(product.shape[:-1], element, "composed")


def _decomposed(v: Term) -> tuple[Term, Term]:
    """v is mantissa * 2^exponent exactly, with a mantissa near 1 unless v is 0, subnormal or not finite."""
    info = np.finfo(v.dtype)
    biased = shifted("shr", reinterpreted(abs(v), _bits(v)), info.nmant).astype(v.dtype)
    exponent = te.minimum(te.maximum(biased - (info.maxexp - 1), info.minexp), -info.minexp)
    return v * _power_of_two(-exponent), exponent


def _power_of_two(exponent: Term) -> Term:
    info = np.finfo(exponent.dtype)
    biased = exponent.astype(_bits(exponent)) + (info.maxexp - 1)
    return reinterpreted(shifted("shl", biased, info.nmant), exponent.dtype)


def _bits(v: Term) -> str:
    return f"int{8 * itemsize(v.dtype)}"
