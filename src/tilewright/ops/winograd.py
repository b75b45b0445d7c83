"""Convolution of images and of sequences by Winograd's minimal filtering.

For a 3x3 window, a tile of m x m outputs takes (m + 2)² products for each channel, where the direct form
takes 9m². The rounding error is a few times larger, and a NaN or an infinity spreads over its whole tile.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import te
from tilewright.ir.index import Size, ceil_div, known
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.filtering import Filtering, filtering, transform
from tilewright.ops.paired import RUN, Balanced, exponent_of, inverse_of, paired_total

Pair: TypeAlias = tuple[int, int]


def winograd_weights(weights: Tensor, *, tile: int, strides: Pair = (1, 1), even: bool = False) -> Tensor:
    """(outputs, channels, taps, taps) to (side, side, outputs, channels), rounded only once.

    With `even`, all the points come out about as large as the taps: see `evened`.
    """
    axes = filterings(tile, (known(weights.shape[2]), known(weights.shape[3])), strides)
    return transformed_weights(weights, [evened(f)[0] if even else f for f in axes], "float64", weights.dtype)


def winograd_conv(
    x: Tensor,
    weights: Tensor,
    *,
    pads: Sequence[Pair],
    tile: int,
    taps: Pair = (3, 3),
    strides: Pair = (1, 1),
) -> Tensor:
    """`weights` come from `winograd_weights`."""
    return transformed_conv(Tiling(x, pads, *filterings(tile, taps, strides)), weights, x.dtype, lambda x: x)


def paired_winograd_conv(
    x: Tensor, *weights: Tensor, pads: Sequence[Pair], tile: int, taps: Pair, strides: Pair
) -> Tensor:
    """With the products summed in pairs. All of a tile's points are scaled alike, as its largest input is."""
    tiling, b = Tiling(x, pads, *filterings(tile, taps, strides)), Balanced(*weights)
    down, across, channels = tiling.down, tiling.across, known(b.term_units.shape[0])
    gain = math.prod(math.hypot(*map(float, f.b_t[0])) for f in (down, across))
    gain = 2.0 ** math.floor(math.log2(gain))

    def exponent(t: Term) -> Term:
        sizes = {"run": channels // RUN, "i": down.side, "j": across.side, "c": RUN}
        run, i, j, c = over = [te.reduce_axis(n, name) for name, n in sizes.items()]
        return exponent_of(tiling.pixel(t, run * RUN + c, i, j) * (b.term_units[run * RUN + c] * gain), over)

    exponents = te.compute((tiling.count,), exponent, "exponents")
    spectrum = tiling.spectrum(channels, lambda x, t, c: x * (b.term_units[c] * inverse_of(exponents[t])))
    total = paired_total(spectrum, lambda row: exponents[row[-1]], b)
    products = te.compute((*spectrum.shape[:3], b.scaled.shape[2]), total, "products", "abtk")
    return tiling.image(products, lambda x: x)


def space_to_phases(x: Tensor, *, stride: int) -> Tensor:
    """A smaller image whose channels run over the phases down, the phases across, and the channels of `x`."""
    batch, channels, *sizes = x.shape

    def element(n: Term, c: Term, i: Term, j: Term) -> Term:
        phase = c // channels
        return x.padded([n, c % channels, i * stride + phase // stride, j * stride + phase % stride], 0)

    return te.compute((batch, channels * stride**2, *(ceil_div(n, stride) for n in sizes)), element, "phases")


def filterings(tile: int, taps: Pair, strides: Pair) -> tuple[Filtering, Filtering]:
    """Along an axis with one tap there is nothing to save, so a tile is one pixel."""
    down, across = (filtering(tile if n > 1 else 1, n, stride) for n, stride in zip(taps, strides))
    return down, across


def evened(f: Filtering) -> tuple[Filtering, list[float]]:
    """With each row of g divided by a power of two near its length, and those powers."""
    units = [2.0 ** round(math.log2(math.hypot(*map(float, row)))) for row in f.g]
    return f._replace(g=[[x / type(x)(unit) for x in row] for row, unit in zip(f.g, units)]), units


def transformed_weights(weights: Tensor, axes: Sequence[Filtering], working: str, dtype: str) -> Tensor:
    down, across = axes

    def column(a: Term, j: Term, k: Term, c: Term) -> Term:
        return te.mux(a, transform(down.g, [weights[k, c, i, j].astype(working) for i in range(down.taps)]))

    def point(a: Term, b: Term, k: Term, c: Term) -> Term:
        points = transform(across.g, [half[a, j, k, c] for j in range(across.taps)])
        return te.mux(b, [x.astype(dtype) for x in points])

    half = te.compute((down.side, across.taps, *weights.shape[:2]), column)
    return te.compute((down.side, across.side, *weights.shape[:2]), point, "weights")


@dataclass(frozen=True)
class Tiling:
    """A convolution's output cut into tiles. Each transform is two stages, one for each spatial axis.

    An `x` with one spatial axis counts as an image of one row.
    """

    x: Tensor
    pads: Sequence[Pair]
    down: Filtering
    across: Filtering
    fill: int = 0

    @property
    def sizes(self) -> list[Size]:
        axes = zip((1, *self.x.shape[2:])[-2:], self.pads, (self.down, self.across))
        return [(n + sum(pad) - f.taps) // f.stride + 1 for n, pad, f in axes]

    @property
    def grid(self) -> list[Size]:
        return [ceil_div(n, f.tile) for n, f in zip(self.sizes, (self.down, self.across))]

    @property
    def count(self) -> Size:
        return self.x.shape[0] * self.grid[0] * self.grid[1]

    def pixel(self, t: Term, c: Term, i: Term | int, j: Term) -> Term:
        """One of a tile's inputs."""
        rows, columns = self.grid
        top = t // columns % rows * (self.down.tile * self.down.stride) - self.pads[0][0]
        left = t % columns * (self.across.tile * self.across.stride) - self.pads[1][0]
        return self.x.padded([t // (rows * columns), c, *(top + i, left + j)[4 - self.x.rank :]], self.fill)

    def spectrum(self, channels: Size, prepare: Callable[[Term, Term, Term], Term]) -> Tensor:
        """(point down, point across, tile, channel), of prepare(pixel, tile, channel)."""

        def column(a: Term, j: Term, t: Term, c: Term) -> Term:
            pixels = [prepare(self.pixel(t, c, i, j), t, c) for i in range(self.down.side)]
            return te.mux(a, transform(self.down.b_t, pixels))

        def point(a: Term, b: Term, t: Term, c: Term) -> Term:
            return te.mux(
                b, transform(self.across.b_t, [columns[a, j, t, c] for j in range(self.across.side)])
            )

        columns = te.compute((self.down.side, self.across.side, self.count, channels), column, "columns")
        return te.compute(columns.shape, point, "spectrum")

    def image(self, products: Tensor, finish: Callable[[Term], Term]) -> Tensor:
        height, width, grid = self.down.tile, self.across.tile, self.grid

        def row(i: Term, b: Term, t: Term, k: Term) -> Term:
            return te.mux(i, transform(self.down.a_t, [products[a, b, t, k] for a in range(self.down.side)]))

        def pixel(n: Term, k: Term, *at: Term) -> Term:
            y, x = (te.const(0, "int64"), *at)[-2:]
            t = (n * grid[0] + y // height) * grid[1] + x // width
            points = [rows[y % height, b, t, k] for b in range(self.across.side)]
            return finish(te.mux(x % width, transform(self.across.a_t, points)))

        rows, skipped = te.compute((height, *products.shape[1:]), row, "rows"), 4 - self.x.rank
        shape = (self.x.shape[0], products.shape[3], *self.sizes[skipped:])
        return te.compute(shape, pixel, "conv", ["n", "k", *"yx"[skipped:]])


def transformed_conv(tiling: Tiling, weights: Tensor, sums: str, finish: Callable[[Term], Term]) -> Tensor:
    """`sums` is the type of the products."""
    c = te.reduce_axis(channels := tiling.x.shape[1], "c")
    spectrum = tiling.spectrum(channels, lambda pixel, t, c: pixel.astype(weights.dtype))
    products = te.compute(
        (*spectrum.shape[:3], weights.shape[2]),
        lambda a, b, t, k: te.sum(
            spectrum[a, b, t, c].astype(sums) * weights[a, b, k, c].astype(sums), over=c
        ),
        "products",
    )
    return tiling.image(products, finish)
