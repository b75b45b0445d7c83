"""Pools over regions of interest: boxes (x1, y1, x2, y2), each cut into a grid of bins.

How much a bin holds depends on its box, so each pool takes the most that any bin does, and masks the rest.
"""

from collections.abc import Sequence
from functools import reduce

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.sampling import Tap, taps_around, weighted_pixels


def aligned_bins(boxes: Tensor, *, bins: Sequence[int], scale: float, half_pixel: bool) -> Tensor:
    """(box, y or x, the first bin's start or each bin's length), in pixels of the image."""

    def element(box: Term, axis: Term, field: Term) -> Term:
        start, stop = (boxes[box, end - axis] * scale - 0.5 * half_pixel for end in (1, 3))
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
        taps: list[list[Tap]] = []
        total, taken, near = te.const(1, x.dtype), te.const(True, "bool"), te.const(True, "bool")
        for axis, (place, step, n) in enumerate(zip((i, j), steps, x.shape[1:3])):
            start, length, edge = spans[box, axis, 0], spans[box, axis, 1], te.const(n, x.dtype)
            count = te.maximum(te.ceil(length), 0) if adaptive else te.const(samples, x.dtype)
            position = start + place.astype(x.dtype) * length + (step.astype(x.dtype) + 0.5) * length / count
            taps.append(taps_around(te.minimum(te.maximum(position, 0), edge - 1)))
            total, taken = total * count, taken & (step.astype(x.dtype) < count)
            near = near & (position >= -1) & (position <= edge)
        first, *others = weighted_pixels(lambda *pixel: x[(images[box], *pixel, c)], taps)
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
            te.minimum(te.maximum((start + offset).astype("int64"), 0), size)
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
