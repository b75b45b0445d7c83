"""Pools that slide a window over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import value_of
from tilewright.ir.index import Size, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import Pads, PerAxis, check_floats, of_tensors, per_axis
from tilewright.ops.images import compute_image, image_shape, stored
from tilewright.ops.magnitudes import p_norm
from tilewright.ops.reductions import best_position, row_major
from tilewright.ops.reshaping import reshape
from tilewright.ops.windows import Window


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
    pool = Pool.of(x, window, strides, pads, dilations, ceil_mode, layout)
    taps = pool.window.tap_axes()

    def element(*at: Term) -> Term:
        return te.max(pool.read(at, taps, te.limits(x.dtype)[0]), taps)

    return compute_image(pool.shape, layout, element, "max_pool")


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
    pool = Pool.of(x, window, strides, pads, dilations, ceil_mode, layout)
    taps = pool.window.tap_axes()

    def element(*at: Term) -> Term:
        return te.sum(pool.read(at, taps, 0), taps) / pool.divisor(at, count_include_pad, x.dtype)

    return compute_image(pool.shape, layout, element, "average_pool")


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
    pool = Pool.of(x, layout="NCHW", **geometry)
    taps, sizes, nowhere = pool.window.tap_axes(), pool.sizes, te.limits("int64")[1]

    def element(*at: Term) -> Term:
        source, inside = pool.window.source(at[2:], taps), te.const(True, "bool")
        for i, n in zip(source, sizes):
            inside = inside & (i >= 0) & (i < n)
        value = pool.read(at, taps, te.limits(x.dtype)[0])
        best = best_position(value, te.select(inside, row_major(source, sizes), nowhere), taps)
        place = best
        if column_major:
            point = [best // product(sizes[d + 1 :]) % n for d, n in enumerate(sizes)]
            place = row_major(point[::-1], sizes[::-1])
        return te.select(best == nowhere, -1, row_major(at[:2], x.shape) * product(sizes) + place)

    return compute_image(pool.shape, "NCHW", element, "max_pool_positions")


def lp_pool(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    """The p-norm of each window."""
    pool = Pool.of(x, layout="NCHW", **geometry)
    taps = pool.window.tap_axes()
    return compute_image(pool.shape, "NCHW", lambda *at: p_norm(pool.read(at, taps, 0), p, taps), "lp_pool")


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
    blocks = reshape(columns, shape=(batch, channels, *window, *places))

    def element(n: Term, c: Term, *at: Term) -> Term:
        place, tap, lands = slides.reach(at, steps)
        return te.sum(te.select(lands, blocks.padded([n, c, *tap, *place], 0), 0), steps)

    return compute_image((batch, channels, *sizes), "NCHW", element, "fold")


@dataclass(frozen=True)
class Pool:
    """A window over `x`. The `shape` of the result and each point `at` of it have channels first."""

    x: Tensor
    layout: str
    window: Window
    sizes: Sequence[Size]  # the spatial ones of x
    shape: Sequence[Size]

    @staticmethod
    def of(
        x: Tensor,
        window: PerAxis,
        strides: PerAxis,
        pads: Pads,
        dilations: PerAxis,
        ceil_mode: bool,
        layout: str,
    ) -> Pool:
        batch, channels, *sizes = image_shape(x, layout)
        slides = Window.of(per_axis("window", window, len(sizes)), strides, pads, dilations)
        return Pool(x, layout, slides, sizes, (batch, channels, *slides.places(sizes, ceil_mode)))

    def read(self, at: Sequence[Term], tap: Sequence[Term], padding: float) -> Term:
        return self.x.padded(stored([*at[:2], *self.window.source(at[2:], tap)], self.layout), padding)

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
        divisor = te.const(fixed, dtype)
        for factor in varying:
            divisor = divisor * factor
        return divisor
