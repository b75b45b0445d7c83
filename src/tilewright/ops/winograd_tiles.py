"""The stages of Winograd's convolution, for floats and integers alike: tiles, transforms and products."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import te
from tilewright.ir.index import Size, ceil_div
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term
from tilewright.ops.winograd_matrices import Filtering, transform

Pair: TypeAlias = tuple[int, int]
Finish: TypeAlias = Callable[[Term, tuple[Term, ...]], Term]  # of a result, at (tile, down, across, channel)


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
class WinogradTiling:
    """A convolution's output cut into tiles. Each transform is two stages, one for each spatial axis.

    An `x` with one spatial axis counts as an image of one row.
    """

    x: Tensor
    pads: Sequence[Pair]
    down: Filtering
    across: Filtering
    fill: int = 0
    blind: Sequence[Pair] = ((0, 0), (0, 0))  # the taps at each end that see more than the model's window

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
        n, *at = self._place(t, i, j)
        return self.x.padded([n, c, *at], self.fill)

    def nearest_pixels(self, t: Term, c: Term) -> dict[Pair, Term]:
        """For padding they have the image's edge, which is in the same windows and needs no test."""
        n, *corner = self._place(t, 0, 0)
        axes = zip(corner, self.x.shape[2:], (self.down, self.across)[4 - self.x.rank :])
        lines = [[te.maximum(te.minimum(x + i, size - 1), 0) for i in range(f.side)] for x, size, f in axes]
        places = itertools.product(range(self.down.side), range(self.across.side))
        return {
            ij: self.x.padded([n, c, *at], self.fill) for ij, at in zip(places, itertools.product(*lines))
        }

    def _place(self, t: Term, i: Term | int, j: Term | int) -> list[Term]:
        rows, columns = self.grid
        top = t // columns % rows * (self.down.tile * self.down.stride) - self.pads[0][0]
        left = t % columns * (self.across.tile * self.across.stride) - self.pads[1][0]
        return [t // (rows * columns), *(top + i, left + j)[4 - self.x.rank :]]

    def input_transform(self, channels: Size, prepare: Callable[[Term, Term, Term], Term]) -> Tensor:
        """The transform of prepare(pixel, tile, channel), at (point down, point across, tile, channel)."""

        def column(a: Term, j: Term, t: Term, c: Term) -> Term:
            pixels = [prepare(self.pixel(t, c, i, j), t, c) for i in range(self.down.side)]
            return te.mux(a, transform(self.down.b_t, pixels))

        def point(a: Term, b: Term, t: Term, c: Term) -> Term:
            row = [columns[a, j, t, c] for j in range(self.across.side)]
            return te.mux(b, transform(self.across.b_t, row))

        shape = (self.down.side, self.across.side, self.count, channels)
        columns = labelled(Role.INPUT_COLUMNS, te.compute(shape, column, "columns"))
        return labelled(Role.TRANSFORMED_INPUT, te.compute(shape, point, "transformed"))

    def output_transform(self, products: Tensor, finish: Finish) -> Tensor:
        height, width, grid = self.down.tile, self.across.tile, self.grid

        def row(i: Term, b: Term, t: Term, k: Term) -> Term:
            return te.mux(i, transform(self.down.a_t, [products[a, b, t, k] for a in range(self.down.side)]))

        def pixel(n: Term, k: Term, *at: Term) -> Term:
            y, x = (te.const(0, "int64"), *at)[-2:]
            t = (n * grid[0] + y // height) * grid[1] + x // width
            points = [rows[y % height, b, t, k] for b in range(self.across.side)]
            value = te.mux(x % width, transform(self.across.a_t, points))
            return finish(value, (t, y % height, x % width, k))

        rows = labelled(Role.OUTPUT_ROWS, te.compute((height, *products.shape[1:]), row, "rows"))
        skipped = 4 - self.x.rank  # a sequence has no y
        shape = (self.x.shape[0], products.shape[3], *self.sizes[skipped:])
        return labelled(Role.WINOGRAD_OUTPUT, te.compute(shape, pixel, "conv", ["n", "k", *"yx"[skipped:]]))


def transformed_products(tiling: WinogradTiling, weights: Tensor, accumulator: str) -> Tensor:
    """A matrix product for each point of the transform, summed in the type `accumulator`."""
    channels = tiling.x.shape[1]
    c = te.reduce_axis(channels, "c")
    x = tiling.input_transform(channels, lambda pixel, t, c: pixel.astype(weights.dtype))

    def product(a: Term, b: Term, t: Term, k: Term) -> Term:
        return te.sum(x[a, b, t, c].astype(accumulator) * weights[a, b, k, c].astype(accumulator), over=c)

    return labelled(Role.PRODUCTS, te.compute((*x.shape[:3], weights.shape[2]), product, "products"))
