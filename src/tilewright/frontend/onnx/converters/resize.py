"""Resize and Upsample, one axis at a time. Scales and tables are values, which fold where sizes are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.graph.sizes import term
from tilewright.ir.expr import FLOATS, INTEGERS, itemsize, value_of
from tilewright.ir.index import Size, size
from tilewright.ops import resizing
from tilewright.ops.arguments import checked_axes
from tilewright.ops.resizing import ROUNDINGS, TRANSFORMS

_EXACT_DIGITS = 2**8  # a scale that is a ratio of numbers this small multiplies any image's size exactly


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
    rounding = node.choice("nearest_mode", *ROUNDINGS)
    transform = node.choice("coordinate_transformation_mode", *TRANSFORMS)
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
        y = _filtered(
            node, stretches, transform, node.number("cubic_coeff_a", -0.75) if mode == "cubic" else None
        )
    for stretch in stretches:
        if stretch.region:
            inside = _table(node, resizing.within, stretch, transform)
            inside = node.apply(ops.expand_dims, inside, axes=tuple(range(1, len(x.shape) - stretch.axis)))
            fill = node.apply(
                ops.cast, Value.of(np.array(node.number("extrapolation_value", 0))), dtype=x.dtype
            )
            y = node.apply(ops.where, inside, y, fill)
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
    return "float64" if filtered and (dtype == "float64" or _is_wide_integer(dtype)) else "float32"


def _is_wide_integer(dtype: str) -> bool:
    return dtype in INTEGERS and itemsize(dtype) >= 4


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
    olds, failure = (
        [shape[axis] for axis in axes],
        f"cannot resize the axes {list(axes)} of {shape} to {news}.",
    )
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
            reach = _whole(
                node, node.apply(ops.ceil, node.apply(ops.div, scalar(radius, x), shrink)), "reach"
            )
        form = {"cubic": cubic, "antialias": antialias, "inside_only": inside_only}
        weights = _table(node, resizing.filter_weights, stretch, transform, reach=reach, **form)
        pixels = _table(node, resizing.filter_pixels, stretch, transform, weights)
        if inside_only or antialias:
            weights = node.apply(ops.div, weights, node.apply(ops.reduce_sum, weights, axes=1, keepdims=True))
        weights = node.apply(resizing.without_zeros, weights)
        x = node.apply(resizing.interpolate, x, pixels, weights, axis=stretch.axis)
    return node.apply(ops.cast, x if dtype in FLOATS else node.apply(ops.rint, x), dtype=dtype)


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": upsample}
