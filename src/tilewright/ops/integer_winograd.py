"""Winograd's 3x3 convolution on narrow integers, with exactly the sums of the direct form.

The transforms have whole coefficients once the weights' is scaled up, so their results fit 16 bits. The
sums are then a multiple of the true ones. They may wrap, since the odd part of that multiple has an inverse
modulo 2^32, and only its power of two costs range.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.stage import Tensor
from tilewright.ir.term import shifted
from tilewright.ops.filtering import Filtering, interpolation
from tilewright.ops.tiling import Tiling, transformed_products, transformed_weights

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "int16": (-255, 255)}  # the last is a difference of bytes


def exact_tiles(dtype: str, weights: NDArray[Any]) -> list[int]:
    """The tile sizes at which no input of that type can overflow anything."""
    (low, high), flat = _RANGES[dtype], weights.reshape(len(weights), -1).astype(np.int64)
    ups, downs = flat.clip(0, None).sum(1), flat.clip(None, 0).sum(1)
    largest_sum = max((high * ups + low * downs).max(), -(low * ups + high * downs).min())

    def fits(tile: int) -> bool:
        whole, scale = _whole_matrices(tile)
        growth = max(sum(map(abs, row)) for row in whole.g) ** 2
        return bool(growth * int(np.abs(flat).max()) < 2**15 and largest_sum < 2 ** (31 - _twos(scale**2)))

    return list(filter(fits, _POINTS))


def integer_winograd_weights(weights: Tensor, *, tile: int) -> Tensor:
    return transformed_weights(weights, [_whole_matrices(tile)[0]] * 2, "int16", "int16")


def integer_winograd_conv(
    x: Tensor, weights: Tensor, *, pads: Sequence[tuple[int, int]], tile: int, fill: int
) -> Tensor:
    """As `integer_conv`, on weights from `integer_winograd_weights`, at one of `exact_tiles`."""
    whole, scale = _whole_matrices(tile)
    twos = _twos(scale**2)
    inverse = int(np.int64(pow(scale**2 >> twos, -1, 2**32)).astype(np.int32))

    tiling = Tiling(x, pads, whole, whole, fill)
    products = transformed_products(tiling, weights, "int32")
    return tiling.image(products, lambda sums, _: shifted("shr", sums * inverse, twos))


def _whole_matrices(tile: int) -> tuple[Filtering, int]:
    """The three transforms, and how many times too large they make the result along each axis."""
    b_t, g, a_t, _ = interpolation(_POINTS[tile], 3)
    scale = math.lcm(*(x.denominator for row in g for x in row))
    # The point at infinity needs no scale to be whole, so its share is left to the wider sums.
    g = [*([x * scale for x in row] for row in g[:-1]), g[-1]]
    return Filtering(b_t, g, [[*row[:-1], row[-1] * Fraction(scale)] for row in a_t]), scale


def _twos(n: int) -> int:
    return (n & -n).bit_length() - 1
