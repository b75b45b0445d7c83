"""Convolutions and their transposes, over any number of spatial axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import MayDifferError, Pads, PerAxis, RankError, of_tensors, per_axis, whole
from tilewright.ops.windows import Window, compute_image, image_shape, stored

T = TypeVar("T")


@of_tensors
def conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> Tensor:
    """`weights` is (outputs, channels / groups, ...), or for NHWC (..., channels / groups, outputs)."""
    channels, groups = image_shape(x, layout)[1], whole("groups", groups)
    first, second, taps = _weight_shape(x, weights, layout)
    outputs, depth = (first, second) if layout == "NCHW" else (second, first)
    if not isinstance(channels, int) and channels != depth * groups:
        raise MayDifferError(x, 1 if layout == "NCHW" else x.rank - 1, depth * groups)
    if channels != depth * groups or outputs % groups != 0:
        names = ("outputs", "channels / groups")
        raise _misfit(x, weights, layout, groups, *(names if layout == "NCHW" else names[::-1]))

    def weight(k: Term, c: Term, tap: Sequence[Term]) -> Term:
        return weights[(k, c, *tap) if layout == "NCHW" else (*tap, c, k)]

    window = Window.of(taps, strides, pads, dilations)
    return _convolve("conv", x, weight, window, layout, outputs, outputs // groups, depth)


@of_tensors
def depthwise_conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    layout: str = "NCHW",
) -> Tensor:
    """`weights` is (channels, multiplier, ...), or for NHWC (..., channels, multiplier).

    Channel c of `x` gives the channels from c * multiplier on.
    """
    channels = image_shape(x, layout)[1]
    inputs, multiplier, taps = _weight_shape(x, weights, layout)
    if channels != inputs:
        raise _misfit(x, weights, layout, 1, "channels", "multiplier")

    def weight(k: Term, _: Term, tap: Sequence[Term]) -> Term:
        return weights[_weight_order(k // multiplier, k % multiplier, tap, layout)]

    window = Window.of(taps, strides, pads, dilations)
    return _convolve("depthwise_conv", x, weight, window, layout, channels * multiplier, multiplier, 1)


def _weight_shape(x: Tensor, weights: Tensor, layout: str) -> tuple[Size, Size, tuple[Size, ...]]:
    """The two channel axes in the order that they are stored, and the window."""
    shape = weights.shape
    if weights.rank != x.rank:
        raise RankError(f"weights {shape} do not fit an input of {x.shape}: both need the same rank.")
    if weights.dtype != x.dtype:
        raise ExpressionError(
            f"mixed types: {weights.dtype} weights for a {x.dtype} input. Convert one with ops.cast."
        )
    return (shape[0], shape[1], shape[2:]) if layout == "NCHW" else (shape[-2], shape[-1], shape[:-2])


def _weight_order(first: T, second: T, window: Sequence[T], layout: str) -> tuple[T, ...]:
    return (first, second, *window) if layout == "NCHW" else (*window, first, second)


def _misfit(x: Tensor, weights: Tensor, layout: str, groups: int, first: str, second: str) -> ExpressionError:
    wanted = ", ".join(_weight_order(first, second, ["*window"], layout))
    divided = f", and the {groups} groups must divide the channels and the outputs" if groups > 1 else ""
    return ExpressionError(
        f"weights {weights.shape} do not fit an {layout} input of {x.shape}, which has "
        f"{image_shape(x, layout)[1]} channels. They must be ({wanted}){divided}."
    )


def _convolve(
    name: str,
    x: Tensor,
    weight: Callable[[Term, Term, Sequence[Term]], Term],
    window: Window,
    layout: str,
    outputs: Size,
    width: Size,
    depth: Size,
) -> Tensor:
    """Each group turns `depth` channels into `width` of the outputs."""
    batch, _, *sizes = image_shape(x, layout)
    c, taps = te.reduce_axis(depth, "c"), window.tap_axes()
    over = [c, *taps] if layout == "NCHW" else [*taps, c]  # in the order that the input is stored

    def element(n: Term, k: Term, *at: Term) -> Term:
        source = stored([n, k // width * depth + c, *window.source(at, taps)], layout)
        return te.sum(x.padded(source, 0) * weight(k, c, taps), over)

    return compute_image((batch, outputs, *window.places(sizes)), layout, element, name, "k")


# The transposed convolution, written as a gather: each output sums the inputs that reach it.


@of_tensors
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    output_padding: PerAxis = 0,
    groups: int = 1,
    layout: str = "NCHW",
) -> Tensor:
    """`weights` is (channels, outputs / groups, ...), or for NHWC (..., channels, outputs / groups).

    A pad crops the result, and a negative one extends it. `output_padding` extends it at the end.
    """
    (batch, channels, *sizes), groups = image_shape(x, layout), whole("groups", groups)
    inputs, width, taps = _weight_shape(x, weights, layout)
    if channels != inputs or channels % groups != 0:
        raise _misfit(x, weights, layout, groups, "channels", "outputs / groups")
    window = Window.of(taps, strides, pads, dilations, signed_pads=True)
    extras = per_axis("output_padding", output_padding, len(sizes), least=0)
    shape = [
        (n - 1) * slide.stride + slide.span - slide.before - slide.after + extra
        for n, slide, extra in zip(sizes, window.slides, extras)
    ]
    if any(isinstance(n, int) and n < 1 for n in shape):
        raise ExpressionError(f"the pads {pads} leave nothing of the result. They crop it: use smaller ones.")
    depth = channels // groups
    c, steps = te.reduce_axis(depth, "c"), window.reach_axes()

    def element(n: Term, k: Term, *at: Term) -> Term:
        place, tap, lands = window.reach(at, steps)
        channel = k // width * depth + c
        value = te.select(lands, x.padded(stored([n, channel, *place], layout), 0), 0)
        return te.sum(value * weights.padded(_weight_order(channel, k % width, tap, layout), 0), [c, *steps])

    return compute_image((batch, width * groups, *shape), layout, element, "conv_transpose", "k")


# Subpixel convolution: a strided transposed convolution as ordinary ones.
#
# An output's position modulo the strides, its phase, decides which taps reach it. So each phase is a
# convolution at stride 1, and phases with as many taps are together one, with that many times the channels.


class Phases(NamedTuple):
    """Along one axis, `number` phases from `first`, each of which has so many `taps`."""

    first: int
    number: int
    taps: int


def phase_groups(window: Sequence[int], strides: Sequence[int]) -> list[tuple[Phases, ...]]:
    """The phases of each convolution. Zero taps could pad them into one, but would spread NaNs too far."""
    axes = []
    for taps, stride in zip(window, strides):
        fewer, longer = divmod(taps, stride)
        both = Phases(0, longer, fewer + 1), Phases(longer, stride - longer, fewer)
        axes.append([phases for phases in both if phases.number and phases.taps])
    return list(itertools.product(*axes))


def phase_weights(
    weights: Tensor, *, strides: Sequence[int], group: Sequence[Phases], outputs: int
) -> Tensor:
    """(channels, outputs, ...) to (phases * outputs, channels, ...), reversed. Zeros pad the `outputs`."""
    channels, counts = weights.shape[0], [phases.number for phases in group]

    def element(k: Term, c: Term, *at: Term) -> Term:
        digits = [k // outputs // math.prod(counts[d + 1 :]) % n for d, n in enumerate(counts)]
        axes = zip(group, digits, at, strides)
        return weights.padded(
            [c, k % outputs, *(x.first + p + (x.taps - 1 - j) * s for x, p, j, s in axes)], 0
        )

    shape = (math.prod(counts) * outputs, channels, *(phases.taps for phases in group))
    return te.compute(shape, element, "weights")


def interleave_phases(
    *parts: Tensor, window: Sequence[int], strides: Sequence[int], crops: Sequence[int], shape: Sequence[Size]
) -> Tensor:
    """The convolutions' results as an image of `shape`, less the first `crops` of each spatial axis."""

    def element(n: Term, k: Term, *at: Term) -> Term:
        places = [(i + crop) // stride for i, crop, stride in zip(at, crops, strides)]
        result = te.const(0, parts[0].dtype)
        for part, group in zip(parts, phase_groups(window, strides)):
            number, is_here = te.const(0, "int64"), te.const(True, "bool")
            for i, crop, stride, phases in zip(at, crops, strides, group):
                phase = (i + crop) % stride - phases.first
                number = number * phases.number + phase % phases.number
                is_here &= (phase >= 0) & (phase < phases.number)
            outputs = part.shape[1] // math.prod(phases.number for phases in group)
            result = te.select(is_here, part[(n, number * outputs + k, *places)], result)
        return result

    return te.compute(shape, element, "interleave")
