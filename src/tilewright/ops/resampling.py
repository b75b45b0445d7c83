"""Resampling one axis through tables, which say where each new element reads and with what weights."""

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.axes import replaced
from tilewright.ops.sampling import cubic_weight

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


def source_positions(scale: Tensor, *region: Tensor, old: Size, new: Size, transform: str) -> Tensor:
    """Where each new element lies among the old. `scale` and the two ends of a region are scalars."""
    olds, news, by = te.const(old, scale.dtype), te.const(new, scale.dtype), scale[()]

    def element(place: Term) -> Term:
        i = place.astype(scale.dtype)
        centred = (i + 0.5) / by - 0.5
        match transform:
            case "align_corners":
                return i * (olds - 1) / te.maximum(news - 1, 1)
            case "asymmetric":
                return i / by
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / by
            case "half_pixel_symmetric":
                return olds / 2 * (1 - news / (olds * by)) + centred
            case "pytorch_half_pixel":
                return te.select(news > 1, centred, 0)
            case "tf_crop_and_resize":
                start, end = (bound[()] for bound in region)
                spread = start * (olds - 1) + i * (end - start) * (olds - 1) / (news - 1)
                return te.select(news > 1, spread, 0.5 * (start + end) * (olds - 1))
        return centred

    return te.compute((new,), element, "source_positions")


def within(positions: Tensor, *, old: Size) -> Tensor:
    last = te.const(old - 1, positions.dtype)
    return te.compute(positions.shape, lambda i: (positions[i] >= 0) & (positions[i] <= last), "within")


def nearest_pixels(positions: Tensor, *, old: Size, rounding: str) -> Tensor:
    def element(i: Term) -> Term:
        at = positions[i]
        rounded = (te.ceil(at - 0.5), te.floor(at + 0.5), te.floor(at), te.ceil(at))[
            ROUNDINGS.index(rounding)
        ]
        return te.minimum(te.maximum(rounded.astype("int64"), 0), old - 1)

    return te.compute(positions.shape, element, "nearest_pixels")


def filter_weights(
    positions: Tensor, shrink: Tensor, *, old: Size, reach: Size, cubic: float | None, inside_only: bool
) -> Tensor:
    """(new elements, taps), not normalised, for the `reach` pixels on each side of a position.

    `cubic` is the filter's coefficient, or None for a linear one. Distances count `shrink` times, a scalar.
    """

    def element(i: Term, tap: Term) -> Term:
        below, step = te.floor(positions[i]), tap - reach + 1
        distance = abs(step.astype(below.dtype) - (positions[i] - below)) * shrink[()]
        weight = (
            te.maximum(1 - distance, 0) if cubic is None else cubic_weight(te.minimum(distance, 2), cubic)
        )
        pixel = below.astype("int64") + step
        return te.select((pixel >= 0) & (pixel < old), weight, 0) if inside_only else weight

    return te.compute((positions.shape[0], 2 * reach), element, "filter_weights")


def filter_pixels(positions: Tensor, weights: Tensor, *, old: Size) -> Tensor:
    """The pixels of `filter_weights`. A tap of no weight reads the centre, so that it spreads no NaN."""

    def element(i: Term, tap: Term) -> Term:
        step = te.select(weights[i, tap] == 0, 0, tap - weights.shape[1] // 2 + 1)
        return te.minimum(te.maximum(te.floor(positions[i]).astype("int64") + step, 0), old - 1)

    return te.compute(weights.shape, element, "filter_pixels")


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
