"""The geometry of images and of sliding windows, which convolutions, pools and their transposes share.

Operators are written over (batch, channel, *spatial). `stored` and `compute_image` put that in the order
of a layout, NCHW or NHWC.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size, ceil_div, minimum, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import Pads, PerAxis, check_choice, pad_pairs, per_axis
from tilewright.ops.reductions import Point

T = TypeVar("T")


def channel_axis(x: Tensor, layout: str, least_rank: int = 3) -> int:
    check_choice("layout", layout, ("NCHW", "NHWC"))
    if x.rank < least_rank:
        raise ExpressionError(
            f"{x.name!r} has the shape {x.shape}, but needs a batch axis and a channel axis"
            f"{' besides its spatial axes' if least_rank > 2 else ''}. Add them with ops.expand_dims."
        )
    return 1 if layout == "NCHW" else x.rank - 1


def image_shape(x: Tensor, layout: str) -> tuple[Size, ...]:
    """(batch, channels, *spatial sizes)"""
    channel_axis(x, layout)
    return _channels_first(x.shape, layout)


def stored(items: Sequence[T], layout: str) -> tuple[T, ...]:
    """(batch, channel, *spatial) in the order of a layout."""
    return tuple(items) if layout == "NCHW" else (items[0], *items[2:], items[1])


def compute_image(
    shape: Sequence[Size], layout: str, element: Callable[..., Term], name: str, channel: str = "c"
) -> Tensor:
    """`shape` and the arguments of `element` are (batch, channel, *spatial), whatever the layout."""
    axes = stored(["n", channel, *spatial_names(len(shape) - 2)], layout)
    return te.compute(stored(shape, layout), lambda *at: element(*_channels_first(at, layout)), name, axes)


def spatial_names(count: int) -> list[str]:
    return list("zyx"[3 - count :]) if count <= 3 else [f"x{d}" for d in range(count)]


def _channels_first(items: Sequence[T], layout: str) -> tuple[T, ...]:
    return tuple(items) if layout == "NCHW" else (items[0], items[-1], *items[1:-1])


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    name: str
    taps: Size
    stride: int
    before: Size
    after: Size
    dilation: int

    @property
    def span(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def places(self, n: Size, ceil_mode: bool) -> Size:
        last_start = n + self.before + self.after - self.span
        if ceil_mode:  # no window starts beyond the input
            last_start = minimum(last_start + self.stride - 1, n + self.before - 1)
        return size(last_start // self.stride + 1)

    def start(self, place: Term) -> Term:
        return place * self.stride - self.before

    def taps_within(self, place: Term, low: Size, high: Size) -> Term:
        """How many taps read from `low` up to `high`. If none does, it may be negative."""
        start, dilation = self.start(place), self.dilation
        first = te.maximum((-start + low + dilation - 1) // dilation, 0)
        return te.minimum((-start + high + dilation - 1) // dilation, self.taps) - first


@dataclass(frozen=True)
class Window:
    slides: tuple[Slide, ...]

    @staticmethod
    def of(
        taps: Sequence[Size], strides: PerAxis, pads: Pads, dilations: PerAxis, signed_pads: bool = False
    ) -> Window:
        count = len(taps)
        rows = zip(
            spatial_names(count),
            taps,
            per_axis("strides", strides, count),
            pad_pairs(pads, count, signed_pads),
            per_axis("dilations", dilations, count),
        )
        return Window(tuple(Slide(name, k, stride, *pad, d) for name, k, stride, pad, d in rows))

    def places(self, sizes: Sequence[Size], ceil_mode: bool = False) -> list[Size]:
        """How many places the window takes along each axis of an input."""
        counts = [slide.places(n, ceil_mode) for slide, n in zip(self.slides, sizes)]
        if any(isinstance(n, int) and n < 1 for n in counts):
            padded = tuple(n + slide.before + slide.after for slide, n in zip(self.slides, sizes))
            raise ExpressionError(
                f"the window {tuple(slide.span for slide in self.slides)} is larger than the padded input "
                f"{padded}. Add pads, or check the layout."
            )
        return counts

    def tap_axes(self) -> Point:
        return tuple(te.reduce_axis(slide.taps, f"k{slide.name}") for slide in self.slides)

    def source(self, place: Sequence[Term], tap: Sequence[Term]) -> Point:
        """The element that a tap reads, which may be in the padding."""
        return tuple(slide.start(i) + t * slide.dilation for slide, i, t in zip(self.slides, place, tap))

    def reach_axes(self) -> Point:
        """Axes over the windows that can cover one element. Undilated, only every stride-th tap can."""
        return tuple(
            te.reduce_axis(ceil_div(s.taps, s.stride) if s.dilation == 1 else s.taps, f"k{s.name}")
            for s in self.slides
        )

    def reach(self, at: Sequence[Term], steps: Sequence[Term]) -> tuple[Point, Point, Term]:
        """The inverse of `source` at steps of `reach_axes`: a place, a tap, and whether it lands on `at`."""
        place, tap, lands = [], [], te.const(True, "bool")
        for slide, i, t in zip(self.slides, at, steps):
            padded = i + slide.before
            if slide.dilation == 1:
                place.append(padded // slide.stride - t)
                tap.append(padded % slide.stride + t * slide.stride)
                lands = lands & (tap[-1] < slide.taps)
            else:
                start = padded - t * slide.dilation
                place.append(start // slide.stride)
                tap.append(t)
                lands = lands & (start % slide.stride == 0)
        return tuple(place), tuple(tap), lands
