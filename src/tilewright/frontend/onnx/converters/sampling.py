"""Operators that read an image between its pixels: Resize, GridSample and the RoI pools.

A resize goes one axis at a time. Its scales and tables are values, which fold where sizes are known.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.onnx.converters.elementwise import on_reals
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.graph.sizes import term
from tilewright.ir.expr import FLOATS, INTEGERS, itemsize, value_of
from tilewright.ir.index import Size, size
from tilewright.ops import resizing, sampling
from tilewright.ops.arguments import checked_axes

_EXACT_DIGITS = 2**8  # a scale that is a ratio of numbers this small multiplies any image's size exactly

_MOST_SAMPLES = 2**12  # along one side of a bin: a box of absurd size must fail, and not run for ever


@dataclass(frozen=True)
class _Stretch:
    """`scale` and the two ends of the `region`, if there is one, are scalars.

    A scale that comes from sizes is exactly `ratio`, top over bottom.
    """

    axis: int
    old: Size
    new: Size
    scale: Value
    ratio: tuple[Size, Size] | None = None
    region: tuple[Value, ...] = ()

    @property
    def factor(self) -> float | None:
        return None if self.scale.data is None else float(self.scale.data)

    @property
    def idle(self) -> bool:
        ends = [None if end.data is None else float(end.data) for end in self.region]
        return self.factor == 1 and self.new == self.old and ends in ([], [0, 1])


def resize(node: OnnxNode) -> Value:
    if node.opset < 11:
        return upsample(node)
    x, region = node.input(), node.optional(1)
    mode = node.choice("mode", "nearest", "linear", "cubic")
    rounding = node.choice("nearest_mode", *resizing.ROUNDINGS)
    transform = node.choice("coordinate_transformation_mode", *resizing.TRANSFORMS)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    axes = checked_axes(node.integers("axes", range(len(x.shape))), len(x.shape))
    node.ignore("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value")  # each has its modes
    has_scales, has_sizes = (v is not None and 0 not in v.shape for v in map(node.optional, (2, 3)))
    if has_scales == has_sizes:
        raise ModelError("it needs either scales or sizes.")
    stretches = _by_scales(node, axes, node.input(2)) if has_scales else _by_sizes(node, axes, policy)
    if transform == "tf_crop_and_resize":
        if region is None or region.shape != (2 * len(axes),):
            raise ModelError(f"cropping needs a region of {2 * len(axes)} numbers.")
        ends = _elements(node, region)
        stretches = [replace(s, region=tuple(ends[i :: len(axes)])) for i, s in enumerate(stretches)]
    stretches = [stretch for stretch in stretches if not stretch.idle]
    if mode == "nearest":
        y = _nearest(node, stretches, transform, rounding)
    else:
        cubic = node.number("cubic_coeff_a", -0.75) if mode == "cubic" else None
        y = _filtered(node, stretches, transform, cubic)
    for stretch in stretches:
        if stretch.region:
            inside = _table(node, resizing.within, stretch, transform)
            inside = node.apply(ops.expand_dims, inside, axes=tuple(range(1, len(x.shape) - stretch.axis)))
            fill = Value.of(np.array(node.number("extrapolation_value", 0)))
            y = node.apply(ops.where, inside, y, node.apply(ops.cast, fill, dtype=x.dtype))
    return y


def upsample(node: OnnxNode) -> Value:
    """Also the first Resize, whose positions are asymmetric and round towards the larger image."""
    if node.opset >= 9:
        scales = node.input(1)
    else:
        scales = Value.of(np.array(node.attribute("scales", AttributeProto.FLOATS), "float32"))
    stretches = [s for s in _by_scales(node, range(len(node.input().shape)), scales) if not s.idle]
    if node.choice("mode", "nearest", "linear") == "linear":
        return _filtered(node, stretches, "asymmetric", None)
    return _nearest(node, stretches, "asymmetric", "outwards")


def _elements(node: OnnxNode, values: Value) -> list[Value]:
    """Each of a few numbers as a scalar. It is a constant if it can be, even where the others are not."""
    dtype, flat = _arithmetic(node), node.apply(ops.reshape, values, shape=-1)
    numbers = [value_of(term.expr) for term in node.graph.scalars(flat)]
    return [
        node.apply(ops.cast, node.apply(ops.take, flat, axis=0, position=i), dtype=dtype)
        if number is None
        else Value.of(np.array(number, dtype))
        for i, number in enumerate(numbers)
    ]


def _arithmetic(node: OnnxNode) -> str:
    """The type of scales and weights. It holds the input's numbers, as far as any float does."""
    dtype = node.input().dtype
    filtered = node.choice("mode", "nearest", "linear", "cubic") != "nearest"
    is_wide = dtype == "float64" or (dtype in INTEGERS and itemsize(dtype) >= 4)
    return "float64" if filtered and is_wide else "float32"


def _real(node: OnnxNode, n: Size, dtype: str) -> Value:
    return node.apply(ops.cast, node.graph.from_sizes([n], ()), dtype=dtype)


def _whole(node: OnnxNode, x: Value, name: str) -> Size:
    return node.graph.size_from(node.apply(ops.cast, x, dtype="int64"), name)


def _by_scales(node: OnnxNode, axes: Sequence[int], given: Value) -> list[_Stretch]:
    shape, scales = node.input().shape, _elements(node, given)
    if len(scales) != len(axes) or not all(s.data is None or 0 < s.data < math.inf for s in scales):
        raise ModelError(f"it needs {len(axes)} positive scales.")

    def scaled(old: Size, scale: Value) -> Size:
        if scale.data is None:
            node.graph.require(node.graph.scalars(scale)[0] > 0, "a scale is not positive.")
        elif max(ratio := float(scale.data).as_integer_ratio()) <= _EXACT_DIGITS:
            return size(old * ratio[0] // ratio[1])
        # The product is in float32, as the scale is: 10 * 0.7 is meant to be 7.
        narrow = node.apply(ops.cast, scale, dtype="float32")
        return _whole(node, node.apply(ops.mul, _real(node, old, "float32"), narrow), "resized")

    return [_Stretch(d, shape[d], scaled(shape[d], scale), scale) for d, scale in zip(axes, scales)]


def _by_sizes(node: OnnxNode, axes: Sequence[int], policy: str) -> list[_Stretch]:
    shape, dtype = node.input().shape, _arithmetic(node)
    news = node.graph.extents(node.sizes(3), "a size is negative.")
    olds = [shape[axis] for axis in axes]
    failure = f"cannot resize the axes {list(axes)} of {shape} to {news}."
    if len(news) != len(axes):
        raise ModelError(failure)

    for new, old in zip(news, olds):
        node.graph.require((term(new) == 0) | (term(old) > 0), failure)

    def stretch(axis: int, new: Size, top: Size, bottom: Size) -> _Stretch:
        if top == bottom:
            top = bottom = 1
        elif bottom != 0 and isinstance(times := size(top // bottom), int) and times * bottom == top:
            top, bottom = times, 1
        scale = node.apply(ops.div, _real(node, top, dtype), _real(node, bottom, dtype))
        return _Stretch(axis, shape[axis], new, scale, (top, bottom))

    if policy == "stretch":
        return list(map(stretch, axes, news, news, olds))
    top, bottom = _common_ratio(node, news, olds, least=policy == "not_larger")
    if top == bottom:
        return [stretch(axis, shape[axis], 1, 1) for axis in axes]
    rounded = [node.graph.size_of((2 * term(old) * top + bottom) // (2 * bottom), "resized") for old in olds]
    return [stretch(axis, new, top, bottom) for axis, new in zip(axes, rounded)]


def _common_ratio(
    node: OnnxNode, news: Sequence[Size], olds: Sequence[Size], least: bool
) -> tuple[Size, Size]:
    """The least or the greatest of new / old, as a top and a bottom. An empty axis counts as 1 / 1."""
    (top, bottom), *others = [
        (te.select(term(old) == 0, 1, term(new)), te.maximum(old, 1)) for new, old in zip(news, olds)
    ]
    for new, old in others:
        wins = new * bottom < top * old if least else new * bottom > top * old
        top, bottom = te.select(wins, new, top), te.select(wins, old, bottom)
    return node.graph.size_of(top, "ratio_top"), node.graph.size_of(bottom, "ratio_bottom", least=1)


def _table(
    node: OnnxNode, op: Operator, stretch: _Stretch, transform: str, *tables: Value, **attrs: Any
) -> Value:
    fields = {"old": stretch.old, "new": stretch.new, "ratio": stretch.ratio, "transform": transform}
    return node.apply(op, stretch.scale, *tables, *stretch.region, **fields, **attrs)


def _nearest(node: OnnxNode, stretches: Sequence[_Stretch], transform: str, rounding: str) -> Value:
    x = node.input()
    repeats = [1] * len(x.shape)

    def picks(stretch: _Stretch) -> Value:
        return _table(node, resizing.nearest_pixels, stretch, transform, rounding=rounding)

    for stretch in stretches:
        times, old = stretch.factor, stretch.old
        if times and times.is_integer() and not stretch.region and transform != "align_corners":
            # These positions repeat with each pixel, so a short axis shows whether pixels are just repeated.
            short = replace(stretch, old=3, new=3 * int(times), ratio=(int(times), 1))
            probe = node.data_of(picks(short), "the probe")
            if stretch.new == old * int(times) and np.array_equal(probe, np.arange(3).repeat(int(times))):
                repeats[stretch.axis] = int(times)
                continue
        x = node.apply(ops.gather, x, picks(stretch), axis=stretch.axis)
    return node.apply(ops.repeat, x, repeats=tuple(repeats))


def _filtered(node: OnnxNode, stretches: Sequence[_Stretch], transform: str, cubic: float | None) -> Value:
    """Integers are rounded to the nearest that their type holds."""
    dtype, inside_only, antialias = node.input().dtype, node.flag("exclude_outside"), node.flag("antialias")
    if not stretches:
        return node.input()
    x, radius = node.apply(ops.cast, node.input(), dtype=_arithmetic(node)), 1 if cubic is None else 2
    # Innermost first: its reads are the scattered ones, so they are best done before the others enlarge.
    for stretch in sorted(stretches, key=lambda stretch: -stretch.axis):
        reach: Size = radius
        if antialias and stretch.new != 0:
            shrink = node.apply(ops.minimum, stretch.scale, scalar(1, x))
            widened = node.apply(ops.div, scalar(radius, x), shrink)
            reach = _whole(node, node.apply(ops.ceil, widened), "reach")
        form = {"cubic": cubic, "antialias": antialias, "inside_only": inside_only}
        weights = _table(node, resizing.filter_weights, stretch, transform, reach=reach, **form)
        pixels = _table(node, resizing.filter_pixels, stretch, transform, weights)
        if inside_only or antialias:
            weights = node.apply(ops.div, weights, node.apply(ops.reduce_sum, weights, axes=1, keepdims=True))
        weights = node.apply(resizing.without_zeros, weights)
        x = node.apply(resizing.interpolate, x, pixels, weights, axis=stretch.axis)
    return node.apply(ops.cast, x if dtype in FLOATS else node.apply(ops.rint, x), dtype=dtype)


# Operators that read an image at places which another input holds.


def grid_sample(node: OnnxNode) -> Value:
    x, grid, prefix = node.input(0), node.floats(1), "bi" if node.opset < 20 else ""
    mode = node.choice("mode", f"{prefix}linear", "nearest", f"{prefix}cubic").removeprefix("bi")
    grid = node.graph.conform(grid, (*x.shape[:1], *grid.shape[1:-1], len(x.shape) - 2))
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    attrs = {"mode": mode, "padding": padding, "align_corners": node.flag("align_corners")}
    if mode == "nearest":
        return node.apply(sampling.grid_sample, x, grid, **attrs)
    return on_reals(node, sampling.grid_sample, grid, **attrs)


def affine_grid(node: OnnxNode) -> Value:
    """ONNX's own body squeezes without axes, which needs every size and drops a batch of one."""
    theta, shape = node.floats(), node.sizes(1)
    if len(theta.shape) != 3 or len(shape) not in (4, 5):
        raise ModelError(
            f"it needs a batch of matrices and 4 or 5 sizes, not {theta.shape} and {list(shape)}."
        )
    sizes = node.graph.extents(shape[2:], "a size of the grid is negative.")
    theta = node.graph.conform(theta, (theta.shape[0], len(sizes), len(sizes) + 1))
    return node.apply(sampling.affine_grid, theta, sizes=sizes, align_corners=node.flag("align_corners"))


def roi_align(node: OnnxNode) -> Value:
    (x, boxes), ratio = _image_and_boxes(node, 4), node.integer("sampling_ratio", 0)
    images = node.graph.conform(node.input(2), boxes.shape[:1])
    require_within(node, images, 0, x.shape[0] - 1, "an image's number")
    bins = _bins(node.integer("output_height", 1), node.integer("output_width", 1))
    conventions = ("output_half_pixel",) if node.opset < 16 else ("half_pixel", "output_half_pixel")
    half_pixel = node.choice("coordinate_transformation_mode", *conventions) == "half_pixel"
    scale, mode = node.number("spatial_scale", 1), node.choice("mode", "avg", "max")
    spans = node.apply(sampling.aligned_bins, boxes, bins=bins, scale=scale, half_pixel=half_pixel)
    samples: Size = ratio
    if ratio <= 0:
        most = node.apply(sampling.most_samples, spans)
        require_within(node, most, 0, _MOST_SAMPLES, "the side of a bin")
        samples = node.graph.size_from(node.apply(ops.clip, most, low=1, high=_MOST_SAMPLES), "samples")
    x = node.apply(ops.identity, node.apply(ops.transpose, x, perm=(0, 2, 3, 1)))  # a copy, and not a view
    attrs = {"bins": bins, "samples": samples, "adaptive": ratio <= 0, "mode": mode}
    y = node.apply(sampling.roi_align, x, spans, images, **attrs)
    return node.apply(ops.transpose, y, perm=(0, 3, 1, 2))


def max_roi_pool(node: OnnxNode) -> Value:
    (x, boxes), scale = _image_and_boxes(node, 5), node.number("spatial_scale", 1)
    images = node.apply(ops.cast, node.apply(ops.take, boxes, axis=1, position=0), dtype="int64")
    require_within(node, images, 0, x.shape[0] - 1, "an image's number")
    spans = [
        node.apply(sampling.whole_bins, boxes, axis=axis, bins=bins, scale=scale, size=x.shape[2 + axis])
        for axis, bins in enumerate(_bins(*node.integers("pooled_shape")))
    ]
    window = tuple(node.graph.size_from(node.apply(sampling.most_pixels, v), "pixels") for v in spans)
    return node.apply(sampling.roi_max_pool, x, *spans, images, window=window)


def _image_and_boxes(node: OnnxNode, columns: int) -> tuple[Value, Value]:
    x, boxes = node.floats(0), node.floats(1)
    if (len(x.shape), len(boxes.shape)) != (4, 2):
        raise ModelError(f"it needs images of rank 4 and boxes of rank 2, not {x.shape} and {boxes.shape}.")
    return x, node.graph.conform(boxes, (boxes.shape[0], columns))


def _bins(*counts: int) -> tuple[int, ...]:
    if len(counts) != 2 or min(counts) < 1:
        raise ModelError(f"the result needs a positive height and width, not {list(counts)}.")
    return counts


CONVERTERS: dict[str, Converter] = {
    "Resize": resize,
    "Upsample": upsample,
    "AffineGrid": affine_grid,
    "GridSample": grid_sample,
    "MaxRoiPool": max_roi_pool,
    "RoiAlign": roi_align,
}
