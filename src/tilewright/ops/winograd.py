"""Convolution of images and of sequences by Winograd's minimal filtering.

For a 3x3 window, a tile of m x m outputs takes (m + 2)² products for each channel, where the direct form
takes 9m².
"""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import te
from tilewright.ir.index import ceil_div, known
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.filtering import Filtering, filtering
from tilewright.ops.paired import Balanced, inverse_of, paired_total, unit_of
from tilewright.ops.tile_guard import inspected, mending
from tilewright.ops.tiling import Pair, Tiling, transformed_products, transformed_weights

_LOUDEST_PAIRED = 256  # a tile's largest input, over its mean one


def winograd_weights(weights: Tensor, *, tile: int, strides: Pair = (1, 1), even: bool = False) -> Tensor:
    """(outputs, channels, taps, taps) to (side, side, outputs, channels), rounded only once.

    With `even`, all the points come out about as large as the taps: see `evened`.
    """
    axes = filterings(tile, (known(weights.shape[2]), known(weights.shape[3])), strides)
    return transformed_weights(weights, [evened(f)[0] if even else f for f in axes], "float64", weights.dtype)


def winograd_conv(x: Tensor, kernel: Tensor, weights: Tensor, units: Tensor, **geometry: Any) -> Tensor:
    """`weights` come from `winograd_weights`, and `units` say how much each of their channels counts.

    `kernel` is the model's own weights. `geometry` is as for `tilings`.
    """
    direct, tiling = tilings(x, kernel, **geometry)
    (unsafe,) = te.compute_many((tiling.count,), lambda t: inspected(tiling, units, t)[:1], "unsafe")
    return tiling.image(transformed_products(tiling, weights, x.dtype), mending(direct, kernel, unsafe))


def paired_winograd_conv(x: Tensor, kernel: Tensor, *weights: Tensor, **geometry: Any) -> Tensor:
    """With the products summed in pairs. All of a tile's points are scaled alike, as its largest input is."""
    (direct, tiling), b = tilings(x, kernel, **geometry), Balanced(*weights)
    gain = math.prod(math.hypot(*map(float, f.b_t[0])) for f in (tiling.down, tiling.across))

    def measure(t: Term) -> tuple[Term, Term]:
        is_unsafe, peak, mean = inspected(tiling, b.term_units, t)
        unit = unit_of(peak * 2.0 ** math.floor(math.log2(gain)))
        stands_out = mean * min(_LOUDEST_PAIRED, known(tiling.x.shape[1])) < peak
        return is_unsafe | stands_out, te.select(peak == 0, 0, unit)

    unsafe, units = te.compute_many((tiling.count,), measure, "unsafe")
    spectrum = tiling.spectrum(
        b.term_units.shape[0], lambda x, t, c: x * (b.term_units[c] * inverse_of(units[t]))
    )
    total = paired_total(spectrum, b)
    products = te.compute(
        (*spectrum.shape[:3], b.scaled.shape[2]),
        lambda i, j, t, k: total(i, j, t, k) * b.column_units[i, j, k] * units[t],
        "products",
        "abtk",
    )
    return tiling.image(products, mending(direct, kernel, unsafe))


def tilings(
    x: Tensor, kernel: Tensor, *, pads: Sequence[Pair], strides: Pair, tile: int, phases: bool
) -> tuple[Tiling, Tiling]:
    """The convolution as the model has it, and as it is transformed.

    With `phases`, a stride of 2 becomes 1 in a smaller image, whose channels run over the phases down, the
    phases across, and the channels of `x`.
    """
    taps = known(kernel.shape[2]), known(kernel.shape[3])
    direct = Tiling(x, pads, *filterings(tile, taps, strides))
    if not phases:
        return direct, direct
    batch, channels, *sizes = x.shape

    def element(n: Term, c: Term, i: Term, j: Term) -> Term:
        phase = c // channels
        return x.padded([n, c % channels, i * 2 + phase // 2, j * 2 + phase % 2], 0)

    image = te.compute((batch, channels * 4, *(ceil_div(n, 2) for n in sizes)), element, "phases")
    blind = blind_taps(pads, taps)
    down, across = ((n + sum(ends)) // 2 for n, ends in zip(taps, blind))
    starts = [(before + 1) // 2 for before, _ in pads]
    axes = zip(starts, (down, across), image.shape[2:], direct.sizes)
    halved = [(start, known(size + k - 1 - n - start)) for start, k, n, size in axes]
    return direct, Tiling(image, halved, *filterings(tile, (down, across), (1, 1)), blind=blind)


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
