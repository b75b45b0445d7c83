"""Reading an image between its pixels, at positions that a tensor holds. Pixel i lies at position i."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size, maximum, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import Pads, PerAxis
from tilewright.ops.windows import Window

_FAR_OUTSIDE = 8  # beyond this point of a grid, no tap reaches even an image of two pixels


class _Tap(NamedTuple):
    """A pixel along one axis, and its share of a sample."""

    pixel: Term
    weight: Term


def cubic_weight(distance: Term, a: float) -> Term:
    """Keys's kernel, at a distance from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return te.select(distance < 1, near, a * (distance - 1) * (distance - 2) * (distance - 2))


def _taps_around(position: Term, mode: str = "linear") -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(te.round(position).astype("int64"), te.const(1, position.dtype))]
    below = te.floor(position)
    pixel, fraction = below.astype("int64"), position - below
    if mode == "linear":
        return [_Tap(pixel, 1 - fraction), _Tap(pixel + 1, fraction)]
    return [_Tap(pixel + step, cubic_weight(abs(fraction - step), -0.75)) for step in range(-1, 3)]


def _weighted_pixels(read: Callable[..., Term], taps: Sequence[Sequence[_Tap]]) -> list[Term]:
    """The terms of a sample, given the taps along each spatial axis.

    A pixel of no weight adds nothing, even if it is not finite.
    """
    terms = []
    for corner in itertools.product(*taps):
        weight = reduce(operator.mul, (tap.weight for tap in corner))
        terms.append(te.select(weight == 0, 0, read(*(tap.pixel for tap in corner))) * weight)
    return terms


def _sample(x: Tensor, n: Term, c: Term, taps: Sequence[Sequence[_Tap]]) -> Term:
    first, *others = _weighted_pixels(lambda *pixel: x.padded([n, c, *pixel], 0), taps)
    return sum(others, first)


def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    """`grid` is (batch, *places, spatial axes): positions from -1 to 1, the innermost axis's first.

    As in PyTorch and ONNX Runtime, NaN counts as -1, and so does an infinity that is to be reflected.
    """
    sizes = x.shape[2:]
    if not sizes or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(sizes)):
        raise ExpressionError(f"a grid of shape {grid.shape} does not fit an input of {x.shape}.")

    def along(normal: Term, n: Size) -> list[_Tap]:
        length = te.const(n, normal.dtype)
        if padding == "reflection":  # whole periods are dropped first, which is exact however far out
            normal = normal - 4 * te.round(normal / 4)
        normal = te.select(normal == normal, te.clamp(normal, -_FAR_OUTSIDE, _FAR_OUTSIDE), -1)
        position = (normal + 1) / 2 * (length - 1) if align_corners else ((normal + 1) * length - 1) / 2
        if padding == "border":  # from here on every tap is the edge, so one takes all the weight
            margin = 1 if mode == "cubic" else 0
            position = te.clamp(position, -margin, length - 1 + margin)
        taps = _taps_around(position, mode)
        return [_Tap(inside(pixel, n), weight.astype(x.dtype)) for pixel, weight in taps]

    def inside(pixel: Term, n: Size) -> Term:
        if padding == "reflection":
            period = maximum(2 * n - 2 if align_corners else 2 * n, 1)
            mirror = te.const(period if align_corners else period - 1, "int64")
            return te.minimum(pixel % period, mirror - pixel % period)
        return te.clamp(pixel, 0, n - 1) if padding == "border" else pixel

    def element(n: Term, c: Term, *at: Term) -> Term:
        taps = [along(grid[(n, *at, len(sizes) - 1 - d)], size) for d, size in enumerate(sizes)]
        if mode == "nearest":
            return x.padded([n, c, *(only.pixel for (only,) in taps)], 0)
        return _sample(x, n, c, taps)

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")


def affine_grid(theta: Tensor, *, sizes: Sequence[Size], align_corners: bool) -> Tensor:
    """The grid for `grid_sample` that maps each place by its image's matrix, (rank, rank + 1)."""

    def element(n: Term, *at: Term) -> Term:
        *place, row = at
        total = theta[n, row, len(sizes)]
        for column, (i, size) in enumerate(zip(place[::-1], sizes[::-1])):
            x, length = i.astype(theta.dtype), te.const(size, theta.dtype)
            normal = 2 * x / te.maximum(length - 1, 1) - 1 if align_corners else (2 * x + 1) / length - 1
            total = total + theta[n, row, column] * normal
        return total

    return te.compute((theta.shape[0], *sizes, len(sizes)), element, "affine_grid")


def deformed_columns(
    x: Tensor,
    offsets: Tensor,
    mask: Tensor | None = None,
    *,
    window: Sequence[int],
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    groups: int,
) -> Tensor:
    """What each tap of a deformed window reads, as (batch, channels * taps, *places).

    Each of `groups` runs of channels has its own offsets, and its own factors in `mask`.
    """
    (batch, channels, *sizes), count = x.shape, math.prod(window)
    slides = Window.of(window, strides, pads, dilations)
    places = slides.places(sizes)
    if groups < 1 or channels % groups != 0:
        raise ExpressionError(f"the channels of {x.shape} do not form {groups} groups of offsets.")
    for name, tensor, each in (("offsets", offsets, len(sizes)), ("mask", mask, 1)):
        wanted = (batch, groups * count * each, *places)
        if tensor is not None and tensor.shape != wanted:
            raise ExpressionError(f"the {name} must have the shape {wanted}, not {tensor.shape}.")

    def element(n: Term, row: Term, *at: Term) -> Term:
        c, tap = row // count, row % count
        steps = [tap // product(window[d + 1 :]) % k for d, k in enumerate(window)]
        which = c // (channels // groups) * count + tap
        positions = [
            pixel.astype(x.dtype) + offsets[(n, which * len(sizes) + d, *at)]
            for d, pixel in enumerate(slides.source(at, steps))
        ]
        # Any position outside reads only zeros, but an infinite one would give them the weight NaN.
        near = [te.clamp(p, -1, te.const(size, x.dtype)) for p, size in zip(positions, sizes)]
        value = _sample(x, n, c, [_taps_around(position) for position in near])
        return value if mask is None else value * mask[(n, which, *at)]

    return te.compute((batch, channels * count, *places), element, "deformed_columns")


# Pools over regions of interest: boxes (x1, y1, x2, y2), each cut into a grid of bins.
#
# How much a bin holds depends on its box, so each pool takes the most that any bin does, and masks the rest.


def aligned_bins(boxes: Tensor, *, bins: Sequence[int], scale: float, half_pixel: bool) -> Tensor:
    """(box, y or x, the first bin's start or each bin's length), in pixels of the image."""

    def element(box: Term, axis: Term, field: Term) -> Term:
        offset = 0.5 if half_pixel else 0.0
        start, stop = (boxes[box, end - axis] * scale - offset for end in (1, 3))
        length = stop - start if half_pixel else te.maximum(stop - start, 1)
        count = te.mux(axis, [te.const(n, boxes.dtype) for n in bins])
        return te.select(field == 0, start, length / count)

    return te.compute((boxes.shape[0], 2, 2), element, "aligned_bins")


def most_samples(spans: Tensor) -> Tensor:
    """A scalar: the longest side of any of `aligned_bins`, rounded up."""
    box, axis = te.reduce_axis(spans.shape[0], "box"), te.reduce_axis(2, "axis")
    longest = te.max(te.ceil(spans[box, axis, 1]).astype("int64"), [box, axis])
    return te.compute((), lambda: te.maximum(longest, 1), "most_samples")


def roi_align(
    x: Tensor, spans: Tensor, images: Tensor, *, bins: Sequence[int], samples: Size, adaptive: bool, mode: str
) -> Tensor:
    """Each bin's mean of `samples` squared points or, if `adaptive`, of one for each pixel of its sides.

    `x` and the result have their channels last, so that a sample's arithmetic serves a vector of them.
    As ONNX has it, the mode "max" takes the greatest weighted pixel, and not the greatest sample.
    """
    steps = [te.reduce_axis(samples, name) for name in ("sy", "sx")]

    def element(box: Term, i: Term, j: Term, c: Term) -> Term:
        taps: list[list[_Tap]] = []
        total, taken, near = te.const(1, x.dtype), te.const(True, "bool"), te.const(True, "bool")
        for axis, (place, step, n) in enumerate(zip((i, j), steps, x.shape[1:3])):
            start, length, edge = spans[box, axis, 0], spans[box, axis, 1], te.const(n, x.dtype)
            count = te.maximum(te.ceil(length), 0) if adaptive else te.const(samples, x.dtype)
            position = start + place.astype(x.dtype) * length + (step.astype(x.dtype) + 0.5) * length / count
            taps.append(_taps_around(te.clamp(position, 0, edge - 1)))
            total, taken = total * count, taken & (step.astype(x.dtype) < count)
            near = near & (position >= -1) & (position <= edge)
        first, *others = _weighted_pixels(lambda *pixel: x[(images[box], *pixel, c)], taps)
        if mode == "avg":
            return te.sum(te.select(taken & near, sum(others, first), 0), steps) / te.maximum(total, 1)
        value = te.select(near, reduce(te.maximum, others, first), 0)
        return te.select(total > 0, te.max(te.select(taken, value, te.limits(x.dtype)[0]), steps), 0)

    return te.compute((spans.shape[0], *bins, x.shape[3]), element, "roi_align")


def whole_bins(boxes: Tensor, *, axis: int, bins: int, scale: float, size: Size) -> Tensor:
    """(box, bin, first pixel or count of pixels) along y (0) or x (1). Column 0 names the image."""

    def rounded(v: Term) -> Term:
        """With ties away from zero."""
        away = te.select(v < 0, te.floor(v), te.ceil(v))
        return te.select(abs(v - te.round(v)) == 0.5, away, te.round(v))

    def element(box: Term, place: Term, field: Term) -> Term:
        start, last = (rounded(boxes[box, end - axis] * scale) for end in (2, 4))
        length, i = te.maximum(last - start + 1, 1) / bins, place.astype(boxes.dtype)
        first, stop = (
            te.clamp((start + offset).astype("int64"), 0, size)
            for offset in (te.floor(i * length), te.ceil((i + 1) * length))
        )
        return te.select(field == 0, first, stop - first)

    return te.compute((boxes.shape[0], bins, 2), element, "whole_bins")


def most_pixels(spans: Tensor) -> Tensor:
    """A scalar: the greatest count in `whole_bins`."""
    box, place = te.reduce_axis(spans.shape[0], "box"), te.reduce_axis(spans.shape[1], "bin")
    return te.compute((), lambda: te.maximum(te.max(spans[box, place, 1], [box, place]), 1), "most_pixels")


def roi_max_pool(
    x: Tensor, rows: Tensor, columns: Tensor, images: Tensor, *, window: Sequence[Size]
) -> Tensor:
    """The greatest pixel of each of `whole_bins`, or 0 for an empty one."""
    dy, dx = (te.reduce_axis(n, name) for n, name in zip(window, ("dy", "dx")))

    def element(box: Term, c: Term, i: Term, j: Term) -> Term:
        height, width = rows[box, i, 1], columns[box, j, 1]
        pixel = x[images[box], c, rows[box, i, 0] + dy, columns[box, j, 0] + dx]
        greatest = te.max(te.select((dy < height) & (dx < width), pixel, te.limits(x.dtype)[0]), [dy, dx])
        return te.select((height > 0) & (width > 0), greatest, 0)

    return te.compute((rows.shape[0], x.shape[1], rows.shape[1], columns.shape[1]), element, "roi_max_pool")
