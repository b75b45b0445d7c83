"""Sums of products by Winograd's inner product, for CPUs whose adders work beside their multipliers.

a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, and the last two terms are summed once for each row and
for each column. Of every 16 products, 10 are paired in this way and 6 are left alone, which keeps both kinds
of unit busy. Adding a to b loses the smaller one's bits, so both are first scaled to about 1 by powers of
two. The rounding error then follows a row's largest term, so a row is summed directly if that term stands
out from the others, or is not finite.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import te
from tilewright.ir.index import Size, known, product
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term, fma, reinterpreted
from tilewright.ops.arguments import Pads, PerAxis
from tilewright.ops.reductions import row_major
from tilewright.ops.windows import Window, compute_image

RUN, PAIRS = 16, 5  # in a run of terms, term t is paired with t + PAIRS
_EXPONENT, _TWO_TO_127 = 0x7F800000, 0x7F000000  # as a float32's bits
_MOST_OVER_MEAN = 256  # times the mean, for a row's largest term
_CHAINS = 4  # of a row's direct sum, to hide the latency of adding


class Balanced(NamedTuple):
    """Weights (..., column, term...) that are `scaled` * `column_units` * `term_units`.

    The last axis is whole runs. `crossed` is each column's sum of b0 b1.
    """

    scaled: Tensor
    column_units: Tensor
    term_units: Tensor
    crossed: Tensor


def scaled_weights(weights: Tensor, column_units: Tensor, term_units: Tensor) -> Tensor:
    def element(j: Term, *at: Term) -> Term:
        column, term = (te.select(unit == 0, 1, unit) for unit in (column_units[j], term_units[at]))
        return weights[(j, *at)] / column / term

    return te.compute(weights.shape, element, "weights")


def crossed_weights(scaled: Tensor) -> Tensor:
    def element(j: Term) -> Term:
        over, (b0, b1, _) = _steps(scaled.shape[1:], PAIRS)
        product = scaled[(j, *b0)].astype("float64") * scaled[(j, *b1)].astype("float64")
        return te.sum(product, over).astype(scaled.dtype)

    return te.compute(scaled.shape[:1], element, "crossed")


def paired_matmul(a: Tensor, *weights: Tensor) -> Tensor:
    """`a` times a matrix, whose transpose is `Balanced`."""
    rows, b = a.shape[:-1], Balanced(*weights)
    total = _scaled_total(product(rows), lambda m, run, t: a.padded([*_digits(m, rows), run * RUN + t], 0), b)
    shape = (*rows, b.scaled.shape[0])
    result = te.compute(shape, lambda *at: total(row_major(at[:-1], rows), at[-1]), "matmul")
    return labelled(Role.PAIRED_PRODUCTS, result)


def paired_conv(x: Tensor, *weights: Tensor, strides: PerAxis, pads: Pads, dilations: PerAxis) -> Tensor:
    """The `Balanced` weights have a run for each block of channels and each tap."""
    b = Balanced(*weights)
    window = Window.of(b.term_units.shape[1:-1], strides, pads, dilations)
    rows = (x.shape[0], *window.places(x.shape[2:]))

    def source(m: Term, block: Term, *at: Term) -> Term:
        n, *place = _digits(m, rows)
        return x.padded([n, block * RUN + at[-1], *window.source(place, at[:-1])], 0)

    total = _scaled_total(product(rows), source, b)
    shape = (rows[0], b.scaled.shape[0], *rows[1:])
    result = compute_image(shape, "NCHW", lambda n, k, *at: total(row_major([n, *at], rows), k), "conv", "k")
    return labelled(Role.PAIRED_PRODUCTS, result)


def paired_total(scaled: Tensor, b: Balanced) -> Callable[..., Term]:
    """The formula at (..., row, column) of the product of `scaled`, (..., row, term...), with `b.scaled`."""
    terms = b.term_units.shape

    def cross(*row: Term) -> Term:
        over, (a0, a1, _) = _steps(terms, RUN // 2)
        return te.sum(scaled[(*row, *a0)] * te.select(over[-1] < PAIRS, scaled[(*row, *a1)], 0), over)

    crossed = labelled(Role.CROSS_TERMS, te.compute(scaled.shape[: -len(terms)], cross, "crossed"))

    def total(*at: Term) -> Term:
        row, column, (over, parts) = at[:-1], (*at[:-2], at[-1]), _steps(terms, RUN - 2 * PAIRS)
        a0, a1, a2 = (scaled[(*row, *part)] for part in parts)
        b0, b1, b2 = (b.scaled[(*column, *part)] for part in parts)
        sums = te.sum(te.select(over[-1] < PAIRS, (a0 + b1) * (a1 + b0), 0) + a2 * b2, over)
        return sums - b.crossed[column] - crossed[row]

    return total


def unit_of(peak: Term) -> Term:
    """The greatest power of two that a size reaches, if that has an inverse."""
    bounded = te.minimum(te.maximum(peak, 2.0**-126), 2.0**126)
    return reinterpreted(reinterpreted(bounded, "int32") & _EXPONENT, "float32")


def inverse_of(unit: Term) -> Term:
    return reinterpreted(_TWO_TO_127 - reinterpreted(unit, "int32"), "float32")


def larger(a: Term, b: Term) -> Term:
    """In one instruction, which may drop a NaN."""
    return te.select(b < a, a, b)


def _scaled_total(rows: Size, source: Callable[..., Term], b: Balanced) -> Callable[..., Term]:
    """The formula at (row, column) of the product of source(row, term...) with the weights."""
    terms = b.term_units.shape

    def term(m: Term, *at: Term) -> Term:
        return source(m, *at) * b.term_units[at]

    def measure(m: Term) -> tuple[Term, Term]:
        over = [te.reduce_axis(n, "t") for n in terms]
        size = abs(term(m, *over))
        peak, total = te.reduce(lambda x, y: [larger(x[0], y[0]), x[1] + y[1]], [0, 0], [size, size], over)
        # A row of one or two terms may have exact sums.
        share = min(_MOST_OVER_MEAN / known(product(terms)), 0.45)
        is_even = (peak <= total * share) & (total < math.inf)
        # A direct sum leaves room below for the terms that the peak dwarfs.
        return ~is_even, te.select(total == 0, 0, unit_of(te.select(is_even, peak, peak * 2.0**-64)))

    def direct(m: Term, j: Term) -> Term:
        *outer, step = over = [te.reduce_axis(n, "t") for n in (*terms[:-1], terms[-1] // _CHAINS)]
        places = [(*outer, step * _CHAINS + chain) for chain in range(_CHAINS)]
        products = [scaled[(m, *at)] * b.scaled[(j, *at)] for at in places]
        first, *rest = te.reduce(lambda x, y: [*map(operator.add, x, y)], [0] * _CHAINS, products, over)
        return sum(rest, first)

    unsafe, units = te.compute_many((rows,), measure, "unsafe")
    scaled = te.compute((rows, *terms), lambda *at: term(*at) * inverse_of(units[at[0]]), "scaled")
    exact = te.compute((rows, b.scaled.shape[0]), direct, "direct")
    labelled(Role.GUARD, unsafe)
    te.only_where(labelled(Role.FALLBACK, exact), lambda m, j: unsafe[m])
    paired = paired_total(labelled(Role.SCALED_INPUT, scaled), b)

    def total(m: Term, j: Term) -> Term:
        sums = te.select(unsafe[m], exact[m, j], paired(m, j))
        return fma(sums * b.column_units[j], units[m], 0)  # which takes the sign off a row of zeros

    return total


def _steps(terms: Sequence[Size], count: int) -> tuple[list[Term], list[list[Term]]]:
    """Axes over `count` steps in each run, and the three terms that a step takes."""
    *outer, run = (te.reduce_axis(n, "run") for n in (*terms[:-1], terms[-1] // RUN))
    t = te.reduce_axis(count, "t")
    return [*outer, run, t], [[*outer, run * RUN + t + part * PAIRS] for part in range(3)]


def _digits(number: Term, sizes: Sequence[Size]) -> list[Term]:
    digits = []
    for n in sizes[:0:-1]:
        number, digit = number // n, number % n
        digits.append(digit)
    return [number, *digits[::-1]]
