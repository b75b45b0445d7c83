"""Sums of products by Winograd's inner product, for CPUs whose adders work beside their multipliers.

a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, and the last two terms are summed once for each row and
for each column. Of every 16 products, 10 are paired in this way and 6 are left alone, which keeps both kinds
of unit busy. Adding a to b loses the smaller one's bits, so both are first scaled to about 1 by powers of
two. An infinity in a row makes NaN of all its results.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import te
from tilewright.ir.index import Size, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted
from tilewright.ops.arguments import Pads, PerAxis
from tilewright.ops.images import compute_image
from tilewright.ops.reductions import row_major
from tilewright.ops.windows import Window

RUN, PAIRS = 16, 5  # in a run of terms, term t is paired with t + PAIRS
_EXPONENT, _TWO_TO_126, _TWO_TO_127 = 0x7F800000, 0x7E800000, 0x7F000000  # as a float32's bits


class Balanced(NamedTuple):
    """Weights (..., column, run..., term) that are `scaled` * `column_units` * `term_units`.

    `crossed` is each column's sum of b0 b1.
    """

    scaled: Tensor
    column_units: Tensor
    term_units: Tensor
    crossed: Tensor


def scaled_weights(weights: Tensor, column_units: Tensor, term_units: Tensor) -> Tensor:
    rank = column_units.rank

    def element(*at: Term) -> Term:
        units = column_units[at[:rank]], term_units[at[rank:]]
        return weights[at] / te.select(units[0] > 0, units[0], 1) / te.select(units[1] != 0, units[1], 1)

    return te.compute(weights.shape, element, "weights")


def crossed_weights(scaled: Tensor, *, rank: int) -> Tensor:
    run, t = _runs(scaled.shape[rank:]), te.reduce_axis(PAIRS, "t")

    def element(*at: Term) -> Term:
        b0, b1 = (scaled[(*at, *run, t + skip)].astype("float64") for skip in (0, PAIRS))
        return te.sum(b0 * b1, (*run, t)).astype(scaled.dtype)

    return te.compute(scaled.shape[:rank], element, "crossed")


def paired_matmul(a: Tensor, *weights: Tensor) -> Tensor:
    """`a` times a matrix, whose transpose is `Balanced`."""
    rows, b = a.shape[:-1], Balanced(*weights)
    total = paired_sums(product(rows), lambda m, run, t: a.padded([*_digits(m, rows), run * RUN + t], 0), b)
    return te.compute(
        (*rows, b.scaled.shape[0]), lambda *at: total(row_major(at[:-1], rows), at[-1]), "matmul"
    )


def paired_conv(x: Tensor, *weights: Tensor, strides: PerAxis, pads: Pads, dilations: PerAxis) -> Tensor:
    """The `Balanced` weights have a run for each block of channels and each tap."""
    b = Balanced(*weights)
    window = Window.of(b.term_units.shape[1:-1], strides, pads, dilations)
    rows = (x.shape[0], *window.places(x.shape[2:]))

    def source(m: Term, block: Term, *at: Term) -> Term:
        n, *place = _digits(m, rows)
        return x.padded([n, block * RUN + at[-1], *window.source(place, at[:-1])], 0)

    total = paired_sums(product(rows), source, b)
    shape = (rows[0], b.scaled.shape[0], *rows[1:])
    return compute_image(shape, "NCHW", lambda n, k, *at: total(row_major([n, *at], rows), k), "conv", "k")


def paired_sums(rows: Size, source: Callable[..., Term], b: Balanced) -> Callable[..., Term]:
    """The formula at (..., row, column) of the product of source(..., row, run..., term) with the weights."""
    terms, rank = b.term_units.shape, b.column_units.rank
    shape = (*b.column_units.shape[:-1], rows)

    def term(*at: Term) -> Term:
        return source(*at) * b.term_units[at[rank:]]

    def exponent(*row: Term) -> Term:
        over = (*_runs(terms), te.reduce_axis(RUN, "t"))
        return te.minimum(te.max(reinterpreted(term(*row, *over), "int32") & _EXPONENT, over), _TWO_TO_126)

    def scale(*at: Term) -> Term:
        return term(*at) * reinterpreted(_TWO_TO_127 - exponents[at[:rank]], "float32")

    def cross(*row: Term) -> Term:
        run, t = _runs(terms), te.reduce_axis(RUN // 2, "t")
        a0, a1 = (scaled[(*row, *run, t + skip)] for skip in (0, PAIRS))
        return te.sum(a0 * te.select(t < PAIRS, a1, 0), (*run, t))

    exponents = te.compute(shape, exponent, "exponents")
    scaled = te.compute((*shape, *terms), scale, "scaled")
    crossed = te.compute(shape, cross, "crossed")

    def total(*at: Term) -> Term:
        row, column = at[:-1], (*at[:-2], at[-1])
        run, t = _runs(terms), te.reduce_axis(RUN - 2 * PAIRS, "t")
        (a0, a1, a2), (b0, b1, b2) = (
            [x[(*where, *run, t + part * PAIRS)] for part in range(3)]
            for x, where in ((scaled, row), (b.scaled, column))
        )
        # Adding -0.0 changes nothing, so it is left out of the code, where adding 0.0 would not be.
        sums = te.sum(te.select(t < PAIRS, (a0 + b1) * (a1 + b0), -0.0) + a2 * b2, (*run, t))
        row_unit = reinterpreted(exponents[row], "float32")
        return (sums - b.crossed[column] - crossed[row]) * row_unit * b.column_units[column]

    return total


def _runs(terms: Sequence[Size]) -> list[Term]:
    return [te.reduce_axis(n, "run") for n in terms[:-1]]


def _digits(number: Term, sizes: Sequence[Size]) -> list[Term]:
    digits = []
    for n in sizes[:0:-1]:
        number, digit = number // n, number % n
        digits.append(digit)
    return [number, *digits[::-1]]
