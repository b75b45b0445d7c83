"""Pools over any number of spatial axes: sliding, adaptive and global ones, and their gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import value_of
from tilewright.ir.index import Size, ceil_div, maximum, minimum, product, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import Pads, PerAxis, check_floats, of_tensors, per_axis
from tilewright.ops.reductions import Point, best_position, p_norm, row_major
from tilewright.ops.windows import Slide, Window, compute_image, image_shape, spatial_names, stored

_SMALL_WINDOW = 16


@of_tensors
def max_pool(
    x: Tensor,
    *,
    window: PerAxis,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> Tensor:
    """The greatest element of each window. Padding never wins."""
    pool = _PoolWindow(x, window, strides, pads, dilations, ceil_mode, layout)
    return pool.compute(lambda *at: te.max(pool.read(at, te.limits(x.dtype)[0]), pool.taps), "max_pool")


@of_tensors
def average_pool(
    x: Tensor,
    *,
    window: PerAxis,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str = "NCHW",
) -> Tensor:
    """`count_include_pad` counts the declared pads in the divisor, never the overhang of `ceil_mode`."""
    check_floats("average_pool", x)
    pool = _PoolWindow(x, window, strides, pads, dilations, ceil_mode, layout)

    def element(*at: Term) -> Term:
        return te.sum(pool.read(at, 0), pool.taps) / pool.divisor(at, count_include_pad, x.dtype)

    return pool.compute(element, "average_pool")


def lowest_where_empty(
    y: Tensor, *, sizes: Sequence[Size], axes: Sequence[int], window: Sequence[int], **geometry: Any
) -> Tensor:
    """A pool's result, with the lowest finite number for windows that miss the input along one of `axes`."""
    slides = Window.of(window, **geometry).slides

    def element(*at: Term) -> Term:
        value = y[at]
        for d in axes:
            empty = slides[d].taps_within(at[2 + d], 0, sizes[d]) <= 0
            value = te.select(empty, float(np.finfo(y.dtype).min), value)
        return value

    return te.compute(y.shape, element, "lowest_where_empty")


def max_pool_positions(x: Tensor, *, column_major: bool, **geometry: Any) -> Tensor:
    """Where each window's first maximum is among all of `x`. `column_major` reverses the spatial axes."""
    pool = _PoolWindow(x, layout="NCHW", **geometry)
    sizes, nowhere = pool.sizes, te.limits("int64")[1]

    def element(*at: Term) -> Term:
        best = pool.first_maximum(at, row_major(pool.window.source(at[2:], pool.taps), sizes), nowhere)
        place = best
        if column_major:
            point = [best // product(sizes[d + 1 :]) % n for d, n in enumerate(sizes)]
            place = row_major(point[::-1], sizes[::-1])
        return te.select(best == nowhere, -1, row_major(at[:2], x.shape) * product(sizes) + place)

    return pool.compute(element, "max_pool_positions")


def lp_pool(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    """The p-norm of each window."""
    pool = _PoolWindow(x, layout="NCHW", **geometry)
    return pool.compute(lambda *at: p_norm(pool.read(at, 0), p, pool.taps), "lp_pool")


def fold(
    columns: Tensor,
    *,
    sizes: Sequence[Size],
    window: Sequence[int],
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
) -> Tensor:
    """The images that are the sums of their windows, which are (batch, channels * taps, places)."""
    slides, count = Window.of(window, strides, pads, dilations), math.prod(window)
    places, steps = slides.places(sizes), slides.reach_axes()
    if columns.rank != 3 or columns.shape[1] % count != 0:
        raise ExpressionError(f"{columns.shape} is not (batch, a multiple of {count}, places).")
    batch, channels = columns.shape[0], columns.shape[1] // count
    if columns.shape[2] != product(places):
        raise ExpressionError(f"{columns.shape} does not have the {product(places)} places of the windows.")

    def element(n: Term, c: Term, *at: Term) -> Term:
        place, tap, lands = slides.reach(at, steps)
        for i, extent in zip(place, places):
            lands = lands & (i >= 0) & (i < extent)
        term = columns.padded([n, c * count + row_major(tap, window), row_major(place, places)], 0)
        return te.sum(te.select(lands, term, 0), steps)

    return compute_image((batch, channels, *sizes), "NCHW", element, "fold")


def _useful_taps(slide: Slide, n: Size) -> Size:
    """A window may be far larger than the image. A small one keeps its fixed size, to be unrolled."""
    reach = ceil_div(n + slide.before, slide.dilation)
    if not isinstance(reach, int) and isinstance(slide.taps, int) and slide.taps <= _SMALL_WINDOW:
        return slide.taps
    return size(minimum(slide.taps, maximum(reach, 1)))


class _PoolWindow:
    """A window over `x`. The `shape` of the result and each point `at` of it have channels first."""

    def __init__(
        self,
        x: Tensor,
        window: PerAxis,
        strides: PerAxis,
        pads: Pads,
        dilations: PerAxis,
        ceil_mode: bool,
        layout: str,
    ) -> None:
        self.x, self.layout = x, layout
        batch, channels, *self.sizes = image_shape(x, layout)
        self.window = Window.of(per_axis("window", window, len(self.sizes)), strides, pads, dilations)
        self.shape = (batch, channels, *self.window.places(self.sizes, ceil_mode))
        self.taps = tuple(
            te.reduce_axis(_useful_taps(slide, n), f"k{slide.name}")
            for slide, n in zip(self.window.slides, self.sizes)
        )

    def read(self, at: Sequence[Term], padding: float) -> Term:
        return self.x.padded(stored([*at[:2], *self.window.source(at[2:], self.taps)], self.layout), padding)

    def compute(self, element: Callable[..., Term], name: str) -> Tensor:
        return compute_image(self.shape, self.layout, element, name)

    def first_maximum(self, at: Sequence[Term], position: Term, nowhere: float) -> Term:
        """The least `position` of a window's greatest elements. The padding is `nowhere`, and loses ties."""
        inside = te.const(True, "bool")
        for i, n in zip(self.window.source(at[2:], self.taps), self.sizes):
            inside = inside & (i >= 0) & (i < n)
        value = self.read(at, te.limits(self.x.dtype)[0])
        return best_position(value, te.select(inside, position, nowhere), self.taps)

    def divisor(self, at: Sequence[Term], count_include_pad: bool, dtype: str) -> Term:
        """How many elements the mean of one window is over."""
        fixed, varying = 1.0, []
        for slide, place, n in zip(self.window.slides, at[2:], self.sizes):
            low, high = (-slide.before, n + slide.after) if count_include_pad else (0, n)
            counted = te.maximum(slide.taps_within(place, low, high), 1)  # only padding then gives 0
            if (number := value_of(counted.expr)) is None:
                varying.append(counted.astype(dtype))
            else:
                fixed *= number
        return math.prod(varying, start=te.const(fixed, dtype))


# Pools that are given the size of their result, and fit their windows to it. Global pools ask for 1.


@of_tensors
def global_max_pool(x: Tensor, *, layout: str = "NCHW") -> Tensor:
    """The greatest element of each channel. The spatial axes stay, with size 1."""
    return _greatest("global_max_pool", x, 1, layout)


@of_tensors
def global_average_pool(x: Tensor, *, layout: str = "NCHW") -> Tensor:
    """The mean of each channel. The spatial axes stay, with size 1."""
    return _mean("global_average_pool", x, 1, layout)


@of_tensors
def adaptive_max_pool(x: Tensor, *, size: PerAxis, layout: str = "NCHW") -> Tensor:
    """Along an axis of n elements, window i runs from floor(i * n / size) to ceil((i + 1) * n / size)."""
    _check_not_empty(x, layout)
    return _greatest("adaptive_max_pool", x, size, layout)


@of_tensors
def adaptive_average_pool(x: Tensor, *, size: PerAxis, layout: str = "NCHW") -> Tensor:
    """The mean of each of the windows that `adaptive_max_pool` takes."""
    _check_not_empty(x, layout)
    return _mean("adaptive_average_pool", x, size, layout)


def _check_not_empty(x: Tensor, layout: str) -> None:
    if 0 in image_shape(x, layout)[2:]:
        raise ExpressionError(f"an empty spatial axis of {x.shape} has no elements to pool.")


def _greatest(name: str, x: Tensor, size: PerAxis, layout: str) -> Tensor:
    return _pool(name, x, size, layout, te.limits(x.dtype)[0], lambda v, taps, _: te.max(v, taps))


def _mean(name: str, x: Tensor, size: PerAxis, layout: str) -> Tensor:
    check_floats(name, x)
    return _pool(name, x, size, layout, 0, lambda v, taps, area: te.sum(v, taps) / area.astype(x.dtype))


def _pool(
    name: str,
    x: Tensor,
    size: PerAxis,
    layout: str,
    neutral: float,
    formula: Callable[[Term, Point, Term], Term],
) -> Tensor:
    """A stage whose element is `formula(an element of the window, the taps in it, the window's area)`."""
    batch, channels, *sizes = image_shape(x, layout)
    counts = per_axis("size", size, len(sizes))
    names = spatial_names(len(sizes))
    taps = tuple(te.reduce_axis(_widest(n, m), f"k{axis}") for n, m, axis in zip(sizes, counts, names))

    def element(b: Term, c: Term, *at: Term) -> Term:
        source, inside, area = [b, c], te.const(True, "bool"), te.const(1, "int64")
        for i, t, n, m in zip(at, taps, sizes, counts):
            start = i * n // m if m > 1 else te.const(0, "int64")
            width = ((i + 1) * n + m - 1) // m - start if m > 1 else te.const(n, "int64")
            source.append(start + t)
            inside, area = inside & (t < width), area * width
        return formula(te.select(inside, x.padded(stored(source, layout), neutral), neutral), taps, area)

    return compute_image((batch, channels, *counts), layout, element, name)


def _widest(n: Size, count: int) -> Size:
    if isinstance(n, int):
        return max(-(-(i + 1) * n // count) - i * n // count for i in range(count))
    return ceil_div(n, count) + 1 if count > 1 else n


# Gradients of the pools, written as gathers: each element sums over the windows that cover it.


@of_tensors
def max_pool_grad(
    dy: Tensor,
    x: Tensor,
    *,
    window: PerAxis,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> Tensor:
    """Each element of `dy` goes to the first maximum of its window, in row-major order."""
    pool = _PoolWindow(x, window, strides, pads, dilations, ceil_mode, layout)
    _check_shape(dy, pool)
    extents, nowhere = [slide.taps for slide in pool.window.slides], te.limits("int32")[1]

    def number(tap: Sequence[Term]) -> Term:
        return row_major(tap, extents).astype("int32")

    winner = pool.compute(lambda *at: pool.first_maximum(at, number(pool.taps), nowhere), "winner")

    def share(place: Point, tap: Point) -> Term:
        return te.select(winner.padded(place, -1) == number(tap), dy.padded(place, 0), 0)

    return _gathered("max_pool_grad", pool, share)


@of_tensors
def average_pool_grad(
    dy: Tensor,
    x: Tensor,
    *,
    window: PerAxis,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str = "NCHW",
) -> Tensor:
    """Each element of `dy` is spread evenly over its window. Only the shape of `x` matters."""
    check_floats("average_pool_grad", dy)
    pool = _PoolWindow(x, window, strides, pads, dilations, ceil_mode, layout)
    _check_shape(dy, pool)

    def divided(*at: Term) -> Term:
        return dy[stored(at, layout)] / pool.divisor(at, count_include_pad, dy.dtype)

    share = pool.compute(divided, "share")
    return _gathered("average_pool_grad", pool, lambda place, _: share.padded(place, 0))


def _check_shape(dy: Tensor, pool: _PoolWindow) -> None:
    if dy.shape != (pooled := stored(pool.shape, pool.layout)):
        raise ExpressionError(
            f"dy has the shape {dy.shape}, but pooling {pool.x.shape} this way gives {pooled}. "
            "Pass the gradient of the pool's result, and the window, strides and pads of that pool."
        )


def _gathered(name: str, pool: _PoolWindow, share: Callable[[Point, Point], Term]) -> Tensor:
    """`share(a point of the pooled tensor, a tap)` is what that tap of that window gets, or 0 outside."""
    steps = pool.window.reach_axes()

    def element(n: Term, c: Term, *at: Term) -> Term:
        place, tap, lands = pool.window.reach(at, steps)
        return te.sum(te.select(lands, share(stored([n, c, *place], pool.layout), tap), 0), steps)

    return compute_image((*pool.shape[:2], *pool.sizes), pool.layout, element, name)
