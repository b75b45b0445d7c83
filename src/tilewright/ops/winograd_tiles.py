"""The stages of Winograd's convolution, with their roles: the transforms, the products and the guard."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import te
from tilewright.ir.index import Size, ceil_div, known
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term
from tilewright.ops.paired import larger
from tilewright.ops.winograd_matrices import Filtering, transform

Pair: TypeAlias = tuple[int, int]
Finish: TypeAlias = Callable[[Term, tuple[Term, ...]], Term]  # of a result, at (tile, down, across, channel)

_MOST_ERROR = 768  # of an output, in roundings of its window's terms
_LOUDEST = 48  # a tile over its quietest window, however accurate the transforms are
_HEADROOM = 2.0**60  # more than the transforms and the weights can make of an input


def transformed_weights(weights: Tensor, axes: Sequence[Filtering], dtype: str) -> Tensor:
    """Summed in float64, as one matrix product, which the interpreter is quick at."""
    down, across = axes

    def coefficient(a: Term, b: Term, i: Term, j: Term) -> Term:
        return entry(down, a, i) * entry(across, b, j)

    def entry(f: Filtering, point: Term, tap: Term) -> Term:
        return te.mux(point * f.taps + tap, [te.const(float(x), "float64") for row in f.g for x in row])

    def point(a: Term, b: Term, k: Term, c: Term) -> Term:
        i, j = over = te.reduce_axis(down.taps, "i"), te.reduce_axis(across.taps, "j")
        return te.sum(g[a, b, i, j] * weights[k, c, i, j].astype("float64"), over).astype(dtype)

    g = te.compute((down.side, across.side, down.taps, across.taps), coefficient)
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


# The guard, for floats. Every output takes some rounding error from every input of its tile, even from those
# outside its window. So a tile is unsafe if it is not finite, or is far louder than one of its windows, and
# an unsafe tile is computed directly.


def inspect_tile(tiling: WinogradTiling, units: Tensor, t: Term) -> tuple[Term, Term, Term]:
    """Whether a tile is unsafe, and the largest and the mean size of its inputs.

    The rounding error follows their root mean square, which is at most the geometric mean of those two.
    Every window holds one of a few cells of pixels, so the quietest cell stands for the quietest window.
    """
    down, across, channels = tiling.down, tiling.across, known(tiling.x.shape[1])
    c = te.reduce_axis(channels, "c")
    sizes = {at: abs(pixel) for at, pixel in tiling.nearest_pixels(t, c).items()}
    spans = itertools.product(_cells(down, tiling.blind[0]), _cells(across, tiling.blind[1]))
    cells = [list(itertools.product(rows, columns)) for rows, columns in spans]
    groups = [*cells, [at for at in sizes if not any(at in cell for cell in cells)]]
    members = [[sizes[at] for at in group] for group in groups if group]
    parts = [_in_a_tree(operator.add, group) for group in members]
    largest = _in_a_tree(larger, [_in_a_tree(larger, group) for group in members])
    whole = _in_a_tree(operator.add, parts) * _HEADROOM  # which overflows wherever a transform could
    peak, total, *sums = te.reduce(
        lambda a, b: [larger(a[0], b[0]), *map(operator.add, a[1:], b[1:])],
        [0] * (2 + len(cells)),
        [term * abs(units[c]) for term in (largest, whole, *parts[: len(cells)])],
        c,
    )
    quietest = _in_a_tree(_smaller, [x * (1 / len(cell)) for x, cell in zip(sums, cells)])
    scale = sum(map(len, groups)) * channels * _HEADROOM  # of the total, over the mean
    loudest = min(_MOST_ERROR / (down.error_gain * across.error_gain), _LOUDEST)
    is_even = te.sqrt(peak) * te.sqrt(total) <= quietest * (loudest * math.sqrt(scale) / channels)
    # A window of one or two terms may meet a small weight, and then has nothing to dwarf the error.
    is_dense = peak * 1.125 <= _in_a_tree(_smaller, sums)
    return ~(is_even & is_dense & (total < math.inf)), peak, total * (1 / scale)


def _cells(f: Filtering, blind: Pair) -> list[range]:
    """Runs of a tile's inputs. Each window holds one of them whole, and no input is in them all."""
    first, length = blind[0], f.taps - sum(blind)
    step = 2 if f.tile > 2 and length > f.stride else 1
    starts = [(n * f.stride, min(n + step - 1, f.tile - 1) * f.stride) for n in range(0, f.tile, step)]
    cells = [range(first + last, first + length + start) for start, last in starts]
    if len(cells) > 1:
        middle = (cells[0].start + cells[-1].stop) // 2
        cells[0] = range(cells[0].start, min(cells[0].stop, middle))
        cells[-1] = range(max(cells[-1].start, middle), cells[-1].stop)
    return cells


def _smaller(a: Term, b: Term) -> Term:
    return te.select(a < b, a, b)


def _in_a_tree(merge: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    half = len(terms) // 2
    return merge(_in_a_tree(merge, terms[:half]), _in_a_tree(merge, terms[half:])) if half else terms[0]


def direct_fallback(tiling: WinogradTiling, kernel: Tensor, unsafe: Tensor) -> Finish:
    """Takes the outputs of unsafe tiles from the direct form."""
    down, across, (outputs, channels, *_) = tiling.down, tiling.across, kernel.shape
    shape = (tiling.count, down.side, across.side, channels)
    patch = labelled(Role.PATCH, te.compute(shape, lambda t, i, j, c: tiling.pixel(t, c, i, j), "patch"))

    def element(t: Term, i: Term, j: Term, k: Term) -> Term:
        a, b, c = over = [te.reduce_axis(*axis) for axis in zip((down.taps, across.taps, channels), "abc")]
        return te.sum(patch[t, i * down.stride + a, j * across.stride + b, c] * kernel[k, c, a, b], over)

    direct = te.compute((tiling.count, down.tile, across.tile, outputs), element, "direct")
    te.only_where(labelled(Role.FALLBACK, direct), lambda t, *_: unsafe[t])
    return lambda value, at: te.select(unsafe[at[0]], direct[at], value)
