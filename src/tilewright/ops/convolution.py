"""Convolutions over any number of spatial axes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.agreement import MayDifferError
from tilewright.ops.arguments import Pads, PerAxis, of_tensors, whole
from tilewright.ops.images import compute_image, image_shape, stored
from tilewright.ops.windows import Window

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
    first, second, taps = weight_shape(x, weights, layout)
    outputs, depth = (first, second) if layout == "NCHW" else (second, first)
    if not isinstance(channels, int) and channels != depth * groups:
        raise MayDifferError(x, 1 if layout == "NCHW" else x.rank - 1, depth * groups)
    if channels != depth * groups or outputs % groups != 0:
        names = ("outputs", "channels / groups")
        raise misfit(x, weights, layout, groups, *(names if layout == "NCHW" else names[::-1]))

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
    inputs, multiplier, taps = weight_shape(x, weights, layout)
    if channels != inputs:
        raise misfit(x, weights, layout, 1, "channels", "multiplier")

    def weight(k: Term, _: Term, tap: Sequence[Term]) -> Term:
        return weights[weight_order(k // multiplier, k % multiplier, tap, layout)]

    window = Window.of(taps, strides, pads, dilations)
    return _convolve("depthwise_conv", x, weight, window, layout, channels * multiplier, multiplier, 1)


def weight_shape(x: Tensor, weights: Tensor, layout: str) -> tuple[Size, Size, tuple[Size, ...]]:
    """The two channel axes in the order that they are stored, and the window."""
    shape = weights.shape
    if weights.rank != x.rank:
        raise ExpressionError(f"weights {shape} do not fit an input of {x.shape}: both need the same rank.")
    if weights.dtype != x.dtype:
        raise ExpressionError(
            f"mixed types: {weights.dtype} weights for a {x.dtype} input. Convert one with ops.cast."
        )
    return (shape[0], shape[1], shape[2:]) if layout == "NCHW" else (shape[-2], shape[-1], shape[:-2])


def weight_order(first: T, second: T, window: Sequence[T], layout: str) -> tuple[T, ...]:
    return (first, second, *window) if layout == "NCHW" else (*window, first, second)


def misfit(x: Tensor, weights: Tensor, layout: str, groups: int, first: str, second: str) -> ExpressionError:
    wanted = ", ".join(weight_order(first, second, ["*window"], layout))
    divided = f", and the {groups} groups must divide the channels and the outputs" * (groups > 1)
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
