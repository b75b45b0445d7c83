"""Resize and Upsample, one axis at a time. Scales and tables are values, which fold where sizes are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.expr import FLOATS, value_of
from tilewright.ir.index import Size, size
from tilewright.ops import resampling
from tilewright.ops.axes import checked_axes
from tilewright.ops.resampling import ROUNDINGS, TRANSFORMS

_EXACT_DIGITS = 2**8  # a scale that is a ratio of numbers this small multiplies any image's size exactly


@dataclass(frozen=True)
class _Stretch:
    """`scale` and the two ends of the `region`, if there is one, are scalars."""

    axis: int
    old: Size
    new: Size
    scale: Value
    region: tuple[Value, ...] = ()

    @property
    def factor(self) -> float | None:
        return None if self.scale.data is None else float(self.scale.data)

    @property
    def idle(self) -> bool:
        ends = [None if end.data is None else float(end.data) for end in self.region]
        return self.factor == 1 and ends in ([], [0, 1])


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
            inside = node.apply(resampling.within, _positions(node, stretch, transform), old=stretch.old)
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
    """The type of positions. In float32, one on the border of two pixels falls as in other runtimes."""
    return "float64" if node.input().dtype == "float64" else "float32"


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

    def ratio(new: Size, old: Size) -> Value:
        if new == old:
            return Value.of(np.ones((), dtype))
        node.graph.require((term(new) == 0) | (term(old) > 0), failure)
        if not isinstance(old, int) and isinstance(times := size(new // old), int) and times * old == new:
            return Value.of(np.array(times, dtype))
        return node.apply(ops.div, _real(node, new, dtype), _real(node, old, dtype))

    scales = list(map(ratio, news, olds))
    if policy != "stretch":
        scale = reduce(partial(node.apply, ops.minimum if policy == "not_larger" else ops.maximum), scales)
        exact = [node.apply(ops.mul, _real(node, old, dtype), scale) for old in olds]
        news = tuple(_whole(node, node.apply(ops.add, n, scalar(0.5, n)), "resized") for n in exact)
        scales = [scale] * len(axes)
    return [_Stretch(*fields) for fields in zip(axes, olds, news, scales)]


def _positions(node: OnnxNode, stretch: _Stretch, transform: str) -> Value:
    sizes = {"old": stretch.old, "new": stretch.new}
    return node.apply(
        resampling.source_positions, stretch.scale, *stretch.region, **sizes, transform=transform
    )


def _nearest(node: OnnxNode, stretches: Sequence[_Stretch], transform: str, rounding: str) -> Value:
    x = node.input()
    repeats = [1] * len(x.shape)

    def picks(stretch: _Stretch) -> Value:
        at = _positions(node, stretch, transform)
        if rounding in ROUNDINGS:
            return node.apply(resampling.nearest_pixels, at, old=stretch.old, rounding=rounding)
        up, down = (
            node.apply(resampling.nearest_pixels, at, old=stretch.old, rounding=r) for r in ("ceil", "floor")
        )
        return node.apply(ops.where, node.apply(ops.less, stretch.scale, scalar(1, stretch.scale)), up, down)

    for stretch in stretches:
        times, old = stretch.factor, stretch.old
        if times and times.is_integer() and not stretch.region and transform != "align_corners":
            # These positions repeat with each pixel, so a short axis shows whether pixels are just repeated.
            probe = node.data_of(picks(replace(stretch, old=3, new=3 * int(times))), "the probe")
            if stretch.new == old * int(times) and np.array_equal(probe, np.arange(3).repeat(int(times))):
                repeats[stretch.axis] = int(times)
                continue
        x = node.apply(ops.gather, x, picks(stretch), axis=stretch.axis)
    return node.apply(ops.repeat, x, repeats=tuple(repeats))


def _filtered(node: OnnxNode, stretches: Sequence[_Stretch], transform: str, cubic: float | None) -> Value:
    """Integers are rounded to the nearest that their type holds."""
    dtype, inside_only = node.input().dtype, node.flag("exclude_outside")
    x, radius = node.apply(ops.cast, node.input(), dtype=_arithmetic(node)), 1 if cubic is None else 2
    # Innermost first: its reads are the scattered ones, so they are best done before the others enlarge.
    for stretch in sorted(stretches, key=lambda stretch: -stretch.axis):
        at, shrink, old = _positions(node, stretch, transform), scalar(1, x), stretch.old
        reach: Size = radius
        if node.flag("antialias") and stretch.new != 0:
            shrink = node.apply(ops.minimum, stretch.scale, shrink)
            reach = _whole(
                node, node.apply(ops.ceil, node.apply(ops.div, scalar(radius, x), shrink)), "reach"
            )
        weights = node.apply(
            resampling.filter_weights, at, shrink, old=old, reach=reach, cubic=cubic, inside_only=inside_only
        )
        pixels = node.apply(resampling.filter_pixels, at, weights, old=old)
        if inside_only or node.flag("antialias"):
            weights = node.apply(ops.div, weights, node.apply(ops.reduce_sum, weights, axes=1, keepdims=True))
        x = node.apply(resampling.interpolate, x, pixels, weights, axis=stretch.axis)
    return node.apply(ops.cast, x if dtype in FLOATS else node.apply(ops.rint, x), dtype=dtype)


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": upsample}
