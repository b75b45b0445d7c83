"""Resizing images. Positions are exact fractions, so that no rounding error can pick another pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term
from tilewright.ops.arguments import (
    PerAxis,
    check_choice,
    check_floats,
    of_tensors,
    per_axis,
    pointwise,
    replaced,
)
from tilewright.ops.sampling import cubic_weight
from tilewright.ops.windows import channel_axis, compute_image, image_shape, stored

TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_MOST_UNROLLED = 4
_NEGLIGIBLE = 2.0**-100
_SCALE_STEPS = 2**32  # any float32 from 1 / 512 up is a whole number of these


@of_tensors
def resize(
    x: Tensor,
    *,
    size: PerAxis,
    method: str = "nearest",
    coordinates: str = "half_pixel",
    layout: str = "NCHW",
) -> Tensor:
    """`x` with new spatial sizes. "nearest" rounds positions half up, but "asymmetric" ones down."""
    check_choice("method", method, ("nearest", "linear"))
    check_choice("kind of coordinates", coordinates, ("half_pixel", "asymmetric", "align_corners"))
    batch, channels, *olds = image_shape(x, layout)
    news = per_axis("size", size, len(olds))
    if 0 in olds:
        raise ExpressionError(f"an empty spatial axis of {x.shape} has no elements to resize.")
    if method == "linear":
        check_floats("a linear resize", x)
        axes = [axis for axis in range(1, x.rank) if axis != channel_axis(x, layout)]
        # Innermost first: its reads are the scattered ones, so they are best done before the others enlarge.
        for axis, new in reversed(list(zip(axes, news))):
            x = x if new == x.shape[axis] else _interpolated(x, axis, new, coordinates)
        return x

    def nearest(i: Term, old: Size, new: int) -> Term:
        top, bottom = _position(i, old, new, coordinates)
        return top // bottom if coordinates == "asymmetric" else (2 * top + bottom) // (2 * bottom)

    def element(n: Term, c: Term, *at: Term) -> Term:
        return x[stored([n, c, *map(nearest, at, olds, news)], layout)]

    return compute_image((batch, channels, *news), layout, element, "resize")


def _position(i: Term, old: Size, new: int, coordinates: str) -> tuple[Term, int]:
    """Where element `i` of the result lies along the input: a numerator and a denominator."""
    match coordinates:
        case "asymmetric":
            return i * old, new
        case "align_corners":
            return i * (old - 1), max(new - 1, 1)
    return (2 * i + 1) * old - new, 2 * new


def _interpolated(x: Tensor, axis: int, new: int, coordinates: str) -> Tensor:
    old = x.shape[axis]

    def element(*at: Term) -> Term:
        top, bottom = _position(at[axis], old, new, coordinates)
        top = te.maximum(top, 0)
        below, fraction = top // bottom, (top % bottom).astype(x.dtype) / bottom
        low, high = (x[replaced(at, axis, i)] for i in (below, te.minimum(below + 1, old - 1)))
        return low * (1 - fraction) + high * fraction

    return te.compute(replaced(x.shape, axis, new), element, "resize")


# Resampling one axis through tables, which say where each new element reads and with what weights.
#
# Each table takes the axis's `scale` and the two ends of its `region`, if it has one, as scalars, and the
# other fields of `_Resampling` as attributes.


class _Position(NamedTuple):
    """`rest / unit` of the way from the pixel `below` to the next. Both are integers where they can be."""

    below: Term
    rest: Term
    unit: Term

    @staticmethod
    def of_fraction(top: Term, bottom: Operand) -> "_Position":
        unit = te.maximum(bottom, 1)
        return _Position(top // unit, top % unit, unit)

    @staticmethod
    def of_real(at: Term) -> "_Position":
        return _Position(te.floor(at).astype("int64"), at - te.floor(at), te.const(1, at.dtype))


@dataclass(frozen=True)
class _Resampling:
    """From `old` elements to `new`. A scale that comes from sizes is exactly `ratio`, top over bottom."""

    scale: Tensor
    region: Sequence[Tensor]
    old: Size
    new: Size
    ratio: tuple[Size, Size] | None
    transform: str

    def position(self, i: Term) -> _Position:
        """Where a new element lies among the old."""
        if self.transform == "align_corners":
            return _Position.of_fraction(i * (self.old - 1), self.new - 1)
        if self.transform == "tf_crop_and_resize":
            return _Position.of_real(self.cropped(i))
        if self.ratio:
            return self._by_ratio(i, *(te.const(n, "int64") for n in self.ratio))
        if self.transform == "half_pixel_symmetric":  # in floats, its several roundings would move ties
            top = (self.scale[()] * _SCALE_STEPS).astype("int64")
            return self._by_ratio(i, top, te.const(_SCALE_STEPS, "int64"))
        return self._by_scale(i)

    def cropped(self, i: Term) -> Term:
        start, end = (bound[()] for bound in self.region)
        last, steps = te.const(self.old - 1, start.dtype), te.const(self.new - 1, start.dtype)
        spread = start * last + i.astype(start.dtype) * (end - start) * last / steps
        # Rounding must not push the final element of a region that ends with the image off it.
        spread = te.select(i == self.new - 1, end * last, spread)
        return te.select(steps > 0, spread, 0.5 * (start + end) * last)

    def shrink(self) -> tuple[Term, Term]:
        """The scale, or 1 if that is less, as a top and a bottom."""
        top, bottom = (te.const(n, self.scale.dtype) for n in self.ratio or (self.scale[()], 1))
        return te.minimum(top, bottom), bottom

    def _by_ratio(self, i: Term, top: Term, bottom: Term) -> _Position:
        centre = (2 * i + 1) * bottom
        match self.transform:
            case "asymmetric":
                scaled = 2 * i * bottom
            case "tf_half_pixel_for_nn":  # an axis that keeps its scale is left alone
                scaled = te.select(top == bottom, centre - top, centre)
            case "half_pixel_symmetric":
                scaled = centre + (top * (self.old - 1) - bottom * self.new)
            case "pytorch_half_pixel":
                scaled = te.select(te.const(self.new, "int64") > 1, centre - top, 0)
            case _:
                scaled = centre - top
        return _Position.of_fraction(scaled, 2 * top)

    def _by_scale(self, place: Term) -> _Position:
        """One division, so a tie is exact. Its rounding also undoes the scale's: 1 / 0.33333334 is 3."""
        by = self.scale[()]
        i, news = place.astype(by.dtype), te.const(self.new, by.dtype)
        match self.transform:
            case "asymmetric":
                return _Position.of_real(i / by)
            case "tf_half_pixel_for_nn":
                return _Position.of_real(te.select(by == 1, i, (i + 0.5) / by))
            case "pytorch_half_pixel":
                return _Position.of_real(te.select(news > 1, (i + 0.5) / by - 0.5, 0))
        return _Position.of_real((i + 0.5) / by - 0.5)


def within(scale: Tensor, *region: Tensor, **fields: Any) -> Tensor:
    """Which elements of a crop lie on the image."""
    axis = _Resampling(scale, region, **fields)
    last = te.const(axis.old - 1, scale.dtype)
    return te.compute((axis.new,), lambda i: (axis.cropped(i) >= 0) & (axis.cropped(i) <= last), "within")


def nearest_pixels(scale: Tensor, *region: Tensor, rounding: str, **fields: Any) -> Tensor:
    """`rounding` is one of `ROUNDINGS`, or "outwards": up when shrinking, and down when enlarging."""
    axis = _Resampling(scale, region, **fields)

    def element(i: Term) -> Term:
        below, rest, unit = axis.position(i)
        goes_up = {
            "round_prefer_floor": 2 * rest > unit,
            "round_prefer_ceil": 2 * rest >= unit,
            "floor": te.const(False, "bool"),
            "ceil": rest > 0,
            "outwards": (rest > 0) & (scale[()] < 1),
        }[rounding]
        return te.clamp(below + goes_up.astype("int64"), 0, axis.old - 1)

    return te.compute((axis.new,), element, "nearest_pixels")


def filter_weights(
    scale: Tensor,
    *region: Tensor,
    reach: Size,
    cubic: float | None,
    antialias: bool,
    inside_only: bool,
    **fields: Any,
) -> Tensor:
    """(new elements, taps), not normalised, for the `reach` pixels on each side of a position.

    `cubic` is the filter's coefficient, or None for a linear one. With `antialias`, shrinking widens it.
    """
    axis = _Resampling(scale, region, **fields)
    top, bottom = axis.shrink() if antialias else (1, 1)

    def element(i: Term, tap: Term) -> Term:
        (below, rest, unit), step = axis.position(i), tap - reach + 1
        apart = abs(step.astype(unit.dtype) * unit - rest).astype(scale.dtype)
        distance = apart * top / (unit.astype(scale.dtype) * bottom)
        weight = (
            te.maximum(1 - distance, 0) if cubic is None else cubic_weight(te.minimum(distance, 2), cubic)
        )
        pixel = below + step
        return te.select((pixel >= 0) & (pixel < axis.old), weight, 0) if inside_only else weight

    return te.compute((axis.new, 2 * reach), element, "filter_weights")


def filter_pixels(scale: Tensor, weights: Tensor, *region: Tensor, **fields: Any) -> Tensor:
    """The pixels of `filter_weights`. A tap of no weight reads the centre, so that it spreads no NaN."""
    axis = _Resampling(scale, region, **fields)

    def element(i: Term, tap: Term) -> Term:
        step = te.select(weights[i, tap] == 0, 0, tap - weights.shape[1] // 2 + 1)
        return te.clamp(axis.position(i).below + step, 0, axis.old - 1)

    return te.compute(weights.shape, element, "filter_pixels")


def without_zeros(weights: Tensor) -> Tensor:
    """0 times an infinite centre would be NaN. A weight that rounding loses leaves it infinite."""
    return pointwise("without_zeros", lambda w: te.select(w == 0, _NEGLIGIBLE, w), weights)


def interpolate(x: Tensor, pixels: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    new, taps = pixels.shape

    def element(*at: Term) -> Term:
        def term(tap: Term | int) -> Term:
            return x[replaced(at, axis, pixels[at[axis], tap])] * weights[at[axis], tap]

        if isinstance(taps, int) and taps <= _MOST_UNROLLED:
            return sum(map(term, range(1, taps)), term(0))
        tap = te.reduce_axis(taps, "tap")
        return te.sum(term(tap), tap)

    return te.compute(replaced(x.shape, axis, new), element, "interpolate")
