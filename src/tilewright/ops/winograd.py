"""3x3 convolution at stride 1 by Winograd's minimal filtering, F(m x m, 3 x 3).

A tile of m x m outputs takes (m + 2)² products for each channel, where the direct form takes 9m².
The rounding error is a few times larger, and a NaN or an infinity spreads over its whole tile.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeAlias

from tilewright import te
from tilewright.ir.index import ceil_div
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term

Matrix: TypeAlias = list[list[Fraction]]

# Each tile size interpolates at 0, at plus and minus these, and at infinity.
_POINTS = {2: (1.0,), 4: (0.625, 1.5), 6: (1.0, 2.0, 0.5)}
TILES = tuple(_POINTS)


def winograd_weights(weights: Tensor, *, tile: int) -> Tensor:
    """(outputs, channels, 3, 3) to (tile + 2, tile + 2, outputs, channels), rounded only once."""
    return transformed_weights(weights, interpolation(_POINTS[tile])[1], "float64", weights.dtype)


def winograd_conv(x: Tensor, weights: Tensor, *, pads: Sequence[tuple[int, int]], tile: int) -> Tensor:
    """`weights` come from `winograd_weights`."""
    b_t, _, a_t = interpolation(_POINTS[tile])
    return transformed_conv(x, weights, pads, b_t, a_t, 0, x.dtype, lambda sums: sums)


def transformed_weights(weights: Tensor, g: Matrix, working: str, dtype: str) -> Tensor:
    side = len(g)
    half = te.compute(
        (side, 3, *weights.shape[:2]),
        lambda a, j, k, c: te.mux(a, _transform(g, [weights[k, c, i, j].astype(working) for i in range(3)])),
    )
    return te.compute(
        (side, side, *weights.shape[:2]),
        lambda a, b, k, c: te.mux(
            b, [x.astype(dtype) for x in _transform(g, [half[a, j, k, c] for j in range(3)])]
        ),
        "weights",
    )


def transformed_conv(
    x: Tensor,
    weights: Tensor,
    pads: Sequence[tuple[int, int]],
    b_t: Matrix,
    a_t: Matrix,
    fill: int,
    sums: str,
    finish: Callable[[Term], Term],
) -> Tensor:
    """Each transform is two stages, one for each spatial axis. `sums` is the type of the products."""
    tile = len(a_t)
    (batch, channels, *sizes), side, outputs = x.shape, tile + 2, weights.shape[2]
    height, width = (n + sum(pad) - 2 for n, pad in zip(sizes, pads))
    down, across = ceil_div(height, tile), ceil_div(width, tile)
    tiles = batch * down * across

    def column(a: Term, j: Term, t: Term, c: Term) -> Term:
        top, left = t // across % down * tile - pads[0][0], t % across * tile - pads[1][0]
        pixels = [x.padded([t // (down * across), c, top + i, left + j], fill) for i in range(side)]
        return te.mux(a, _transform(b_t, [pixel.astype(weights.dtype) for pixel in pixels]))

    columns = te.compute((side, side, tiles, channels), column, "columns")
    spectrum = te.compute(
        columns.shape,
        lambda a, b, t, c: te.mux(b, _transform(b_t, [columns[a, j, t, c] for j in range(side)])),
        "spectrum",
    )
    c = te.reduce_axis(channels, "c")
    products = te.compute(
        (side, side, tiles, outputs),
        lambda a, b, t, k: te.sum(
            spectrum[a, b, t, c].astype(sums) * weights[a, b, k, c].astype(sums), over=c
        ),
        "products",
    )
    rows = te.compute(
        (tile, side, tiles, outputs),
        lambda i, b, t, k: te.mux(i, _transform(a_t, [products[a, b, t, k] for a in range(side)])),
        "rows",
    )

    def pixel(n: Term, k: Term, y: Term, x: Term) -> Term:
        t = (n * down + y // tile) * across + x // tile
        return finish(te.mux(x % tile, _transform(a_t, [rows[y % tile, b, t, k] for b in range(side)])))

    return te.compute((batch, outputs, height, width), pixel, "conv")


@functools.cache
def interpolation(positive: tuple[float, ...]) -> tuple[Matrix, Matrix, Matrix]:
    """The input, weight and output transforms, from Lagrange interpolation."""
    points = [Fraction(0), *(sign * Fraction(p) for p in positive for sign in (1, -1))]
    tile = len(points) - 1

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            coefficients = [
                low - root * high for low, high in zip([Fraction(0), *coefficients], coefficients)
            ]
        return coefficients

    others = [[q for q in points if q != p] for p in points]
    b_t = [*map(with_roots, others), with_roots(points)]
    g = [[p**k / math.prod(p - q for q in rest) for k in range(3)] for p, rest in zip(points, others)]
    a_t = [[*(p**i for p in points), Fraction(i == tile - 1)] for i in range(tile)]
    return b_t, [*g, [Fraction(0), Fraction(0), Fraction(1)]], a_t


def _transform(matrix: Matrix, inputs: Sequence[Term]) -> list[Term]:
    """matrix x inputs with no zeros, written so that the points p and -p share their work."""
    if len(matrix) < len(inputs):  # the points are columns: share the sum and the difference of each pair
        pairs = range(1, len(inputs) - 1, 2)
        return [
            _combine(
                [(row[0], inputs[0]), (row[-1], inputs[-1])]
                + [(row[p], inputs[p] - inputs[p + 1] if i % 2 else inputs[p] + inputs[p + 1]) for p in pairs]
            )
            for i, row in enumerate(matrix)
        ]
    results = [_combine(list(zip(matrix[0], inputs)))]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2]):  # the points are rows: share even and odd parts
        even, odd = (
            _combine([((p + s * q) / 2, x) for p, q, x in zip(plus, minus, inputs)]) for s in (1, -1)
        )
        results += [even + odd, even - odd]
    return [*results, _combine(list(zip(matrix[-1], inputs)))]


def _combine(terms: Sequence[tuple[Fraction, Term]]) -> Term:
    """Starting from a term whose weight is 1 makes each of the others a single multiply-add."""
    (weight, x), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    number = float if "float" in x.dtype else int
    result = x * number(weight)
    for weight, x in rest:
        result = result + x * number(weight) if weight > 0 else result - x * number(-weight)
    return result
