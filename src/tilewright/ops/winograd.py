"""Convolution of images and of sequences by Winograd's minimal filtering.

For a 3x3 window, a tile of m x m outputs takes (m + 2)² products for each channel, where the direct form
takes 9m². Floats get a guard and a direct fallback, and narrow integers are exact.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import te
from tilewright.ir.index import ceil_div, known
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term, shifted
from tilewright.ops.paired import Balanced, inverse_of, paired_total, unit_of
from tilewright.ops.winograd_matrices import Filtering, filtering, interpolation
from tilewright.ops.winograd_tiles import (
    Pair,
    WinogradTiling,
    direct_fallback,
    inspect_tile,
    transformed_products,
    transformed_weights,
)

_LOUDEST_PAIRED = 256  # a tile's largest input, over its mean one

_INTEGER_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "int16": (-255, 255)}  # the last is a difference of bytes


def winograd_weights(weights: Tensor, *, tile: int, strides: Pair = (1, 1), even: bool = False) -> Tensor:
    """(outputs, channels, taps, taps) to (side, side, outputs, channels), rounded only once.

    With `even`, all the points come out about as large as the taps: see `evened`.
    """
    axes = filterings(tile, (known(weights.shape[2]), known(weights.shape[3])), strides)
    return transformed_weights(weights, [evened(f)[0] if even else f for f in axes], weights.dtype)


def winograd_conv(x: Tensor, kernel: Tensor, weights: Tensor, units: Tensor, **geometry: Any) -> Tensor:
    """`weights` come from `winograd_weights`, and `units` say how much each of their channels counts.

    `kernel` is the model's own weights. `geometry` is as for `tilings`.
    """
    direct, tiling = tilings(x, kernel, **geometry)
    (unsafe,) = te.compute_many((tiling.count,), lambda t: inspect_tile(tiling, units, t)[:1], "unsafe")
    products = transformed_products(tiling, weights, x.dtype)
    return tiling.output_transform(products, direct_fallback(direct, kernel, labelled(Role.GUARD, unsafe)))


def paired_winograd_conv(x: Tensor, kernel: Tensor, *weights: Tensor, **geometry: Any) -> Tensor:
    """With the products summed in pairs. All of a tile's points are scaled alike, as its largest input is."""
    (direct, tiling), b = tilings(x, kernel, **geometry), Balanced(*weights)
    gain = math.prod(math.hypot(*map(float, f.b_t[0])) for f in (tiling.down, tiling.across))

    def measure(t: Term) -> tuple[Term, Term]:
        is_unsafe, peak, mean = inspect_tile(tiling, b.term_units, t)
        unit = unit_of(peak * 2.0 ** math.floor(math.log2(gain)))
        stands_out = mean * min(_LOUDEST_PAIRED, known(tiling.x.shape[1])) < peak
        return is_unsafe | stands_out, te.select(peak == 0, 0, unit)

    unsafe, units = te.compute_many((tiling.count,), measure, "unsafe")
    transformed = tiling.input_transform(
        b.term_units.shape[0], lambda x, t, c: x * (b.term_units[c] * inverse_of(units[t]))
    )
    total = paired_total(transformed, b)
    products = te.compute(
        (*transformed.shape[:3], b.scaled.shape[2]),
        lambda i, j, t, k: total(i, j, t, k) * b.column_units[i, j, k] * units[t],
        "products",
        "abtk",
    )
    finish = direct_fallback(direct, kernel, labelled(Role.GUARD, unsafe))
    return tiling.output_transform(labelled(Role.PAIRED_PRODUCTS, products), finish)


def tilings(
    x: Tensor, kernel: Tensor, *, pads: Sequence[Pair], strides: Pair, tile: int, phases: bool
) -> tuple[WinogradTiling, WinogradTiling]:
    """The convolution as the model has it, and as it is transformed.

    With `phases`, a stride of 2 becomes 1 in a smaller image, whose channels run over the phases down, the
    phases across, and the channels of `x`.
    """
    taps = known(kernel.shape[2]), known(kernel.shape[3])
    direct = WinogradTiling(x, pads, *filterings(tile, taps, strides))
    if not phases:
        return direct, direct
    batch, channels, *sizes = x.shape

    def element(n: Term, c: Term, i: Term, j: Term) -> Term:
        phase = c // channels
        return x.padded([n, c % channels, i * 2 + phase // 2, j * 2 + phase % 2], 0)

    shape = (batch, channels * 4, *(ceil_div(n, 2) for n in sizes))
    image = labelled(Role.PHASES, te.compute(shape, element, "phases"))
    blind = blind_taps(pads, taps)
    down, across = ((n + sum(ends)) // 2 for n, ends in zip(taps, blind))
    starts = [(before + 1) // 2 for before, _ in pads]
    axes = zip(starts, (down, across), image.shape[2:], direct.sizes)
    halved = [(start, known(size + k - 1 - n - start)) for start, k, n, size in axes]
    return direct, WinogradTiling(image, halved, *filterings(tile, (down, across), (1, 1)), blind=blind)


def blind_taps(pads: Sequence[Pair], taps: Sequence[int]) -> list[Pair]:
    """The taps of 0 before and after a window that make it start at an even pixel, with an even length."""
    return [(before % 2, (before + n) % 2) for (before, _), n in zip(pads, taps)]


def filterings(tile: int, taps: Sequence[int], strides: Pair) -> tuple[Filtering, Filtering]:
    """Along an axis with one tap there is nothing to save, so a tile is one pixel."""
    down, across = (filtering(tile if n > 1 else 1, n, stride) for n, stride in zip(taps, strides))
    return down, across


def evened(f: Filtering) -> tuple[Filtering, list[float]]:
    """With each row of g divided by a power of two near its length, and those powers."""
    units = [2.0 ** round(math.log2(math.hypot(*map(float, row)))) for row in f.g]
    return f._replace(g=[[x / type(x)(unit) for x in row] for row, unit in zip(f.g, units)]), units


# Winograd's 3x3 convolution on narrow integers, with exactly the sums of the direct form.
#
# The transforms have whole coefficients once the weights' is scaled up, so their results fit 16 bits. The
# sums are then a multiple of the true ones. They may wrap, since the odd part of that multiple has an inverse
# modulo 2^32, and only its power of two costs range.


def exact_tiles(dtype: str, weights: NDArray[Any]) -> list[int]:
    """The tile sizes at which no input of that type can overflow anything."""
    (low, high), flat = _RANGES[dtype], weights.reshape(len(weights), -1).astype(np.int64)
    ups, downs = flat.clip(0, None).sum(1), flat.clip(None, 0).sum(1)
    largest_sum = max((high * ups + low * downs).max(), -(low * ups + high * downs).min())

    def fits(tile: int) -> bool:
        whole, scale = _whole_matrices(tile)
        growth = max(sum(map(abs, row)) for row in whole.g) ** 2
        return bool(growth * int(np.abs(flat).max()) < 2**15 and largest_sum < 2 ** (31 - _twos(scale**2)))

    return list(filter(fits, _INTEGER_POINTS))


def integer_winograd_weights(weights: Tensor, *, tile: int) -> Tensor:
    return transformed_weights(weights, [_whole_matrices(tile)[0]] * 2, "int16")


def integer_winograd_conv(
    x: Tensor, weights: Tensor, *, pads: Sequence[tuple[int, int]], tile: int, fill: int
) -> Tensor:
    """As `integer_conv`, on weights from `integer_winograd_weights`, at one of `exact_tiles`."""
    whole, scale = _whole_matrices(tile)
    twos = _twos(scale**2)
    inverse = int(np.int64(pow(scale**2 >> twos, -1, 2**32)).astype(np.int32))

    tiling = WinogradTiling(x, pads, whole, whole, fill)
    products = transformed_products(tiling, weights, "int32")
    return tiling.output_transform(products, lambda sums, _: shifted("shr", sums * inverse, twos))


def _whole_matrices(tile: int) -> tuple[Filtering, int]:
    """The three transforms, and how many times too large they make the result along each axis."""
    b_t, g, a_t, _ = interpolation(_INTEGER_POINTS[tile], 3)
    scale = math.lcm(*(x.denominator for row in g for x in row))
    # The point at infinity needs no scale to be whole, so its share is left to the wider sums.
    g = [*([x * scale for x in row] for row in g[:-1]), g[-1]]
    return Filtering(b_t, g, [[*row[:-1], row[-1] * Fraction(scale)] for row in a_t]), scale


def _twos(n: int) -> int:
    return (n & -n).bit_length() - 1
