"""DFT and STFT as matrix products, and the mel filter bank."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import choose
from tilewright.graph.regions import truth
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, maximum, minimum, product, size
from tilewright.ops import fourier
from tilewright.ops.arguments import checked_axis, without
from tilewright.ops.movement import along_axis, strided_slice

_LONGEST_DIRECT = 512  # a longer transform is split in two, because its matrix grows with the square
_TYPICAL_SIDE = 128


def dft(node: OnnxNode) -> Value:
    x, inverse, onesided = node.floats(), node.flag("inverse"), node.flag("onesided")
    rank = len(x.shape)
    (axis,) = node.constant_integers(2, [-2]) if node.opset >= 20 else [node.integer("axis", 1)]
    axis = checked_axis(axis, rank)
    if axis == rank - 1:
        raise ModelError("the last axis holds real and imaginary parts, and cannot be transformed.")
    whole = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    asked = whole if node.optional(1) is None else node.size(1)
    (length,) = node.graph.extents([asked], "the length is negative.")
    order = (*without(range(rank - 1), [axis]), axis, rank - 1)
    y = _transformed(node, node.apply(ops.transpose, x, perm=order), length, inverse, onesided)
    if inverse:
        y = node.apply(ops.div, y, node.apply(ops.cast, node.graph.from_sizes([length]), dtype=x.dtype))
    return node.apply(ops.transpose, y, perm=tuple(map(order.index, range(rank))))


def stft(node: OnnxNode) -> Value:
    x, step, window = node.floats(), int(node.constant_scalar(1)), node.optional(2)
    if len(x.shape) == 2:  # PyTorch leaves out the axis of a real signal's one part
        x = node.apply(ops.expand_dims, x, axes=2)
    if len(x.shape) != 3 or step < 1 or (window is not None and len(window.shape) != 1):
        raise ModelError("it needs a signal of rank 3, a positive step and a window of rank 1.")
    length = x.shape[1] if window is None else window.shape[0]
    if node.optional(3) is not None:  # known, so that the basis is worked out once
        length = int(node.constant_scalar(3))
    node.graph.require(term(length) <= x.shape[1], "the signal is shorter than a frame.")
    frames = node.apply(fourier.frames, x, length=length, step=step)
    if window is not None:
        column = node.apply(ops.expand_dims, node.graph.conform(window, (length,)), axes=1)
        frames = node.apply(ops.mul, frames, column)
    return _transformed(node, frames, length, False, node.flag("onesided", True))


def mel_weight_matrix(node: OnnxNode) -> Value:
    """The specification leaves the edges of the triangles open, so they fall as in other runtimes."""
    bands, length, rate, low, high = map(node.constant_scalar, range(5))
    dtype = node.element_type("output_datatype", "float32")
    if min(bands, length, rate) < 1 or not 0 <= low <= high <= rate / 2:
        raise ModelError(f"cannot fit {bands} bands from {low} to {high} Hz at {rate} samples a second.")
    logs = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(logs) // rate
    bins, first, peak, last = np.arange(length // 2 + 1)[:, None], edges[:-2], edges[1:-1], edges[2:]
    widths = np.where(bins < peak, peak - first, last - peak).clip(1, None)
    return Value.of((1 - abs(bins - peak) / widths).clip(0, None).astype(dtype))


def _transformed(node: OnnxNode, x: Value, length: Size, inverse: bool, onesided: bool) -> Value:
    """The sums along the last axis but one, which is cut or extended with zeros to what `length` takes."""
    g, (*_, given, parts) = node.graph, x.shape
    if node.known(parts, "the size of the last axis") not in (1, 2):
        raise ModelError(f"the last axis of {x.shape} must have size 1 for real numbers, or 2 for complex.")
    g.require(term(length) >= 1, "the length of a transform must be positive.")
    half, real = size(length // 2 + 1), inverse and onesided
    transform = _Transform(length, inverse, half if onesided and not real else length, real)
    x = _first(g, x, size(minimum(given, half if real else length)))
    longest: Size = _LONGEST_DIRECT
    if transform.factor(x) is None:  # many signals repay a larger matrix, even one that every run must make
        longest = minimum(4 * _LONGEST_DIRECT, _LONGEST_DIRECT // 4 + 8 * product(x.shape[:-2]))
        longest = maximum(longest, _LONGEST_DIRECT if isinstance(length, int) else 0)
    is_short = g.apply(ops.less_equal, g.from_sizes([length]), g.from_sizes([longest]))
    (y,) = choose(g, truth(g, is_short), lambda g: [transform.direct(g, x)], lambda g: [transform.fast(g, x)])
    assert isinstance(y, Value)
    return y


@dataclass(frozen=True)
class _Transform:
    length: Size
    inverse: bool
    results: Size  # the first so many are wanted
    real: bool = False  # whether it is the inverse of half a spectrum
    bases: dict[Hashable, Value] = field(default_factory=dict)  # made so far, by this transform and its steps

    def direct(self, g: Graph, x: Value) -> Value:
        (*batch, given, parts), results = x.shape, 1 if self.real else 2
        matrix = self._basis(g, x, (given, parts, self.results, results))
        matrix = g.apply(ops.reshape, matrix, shape=(given * parts, self.results * results))
        y = g.apply(ops.matmul, g.apply(ops.reshape, x, shape=(*batch, given * parts)), matrix)
        return g.apply(ops.reshape, y, shape=(*batch, self.results, results))

    def factor(self, x: Value) -> int | None:
        """The rows of a matrix that the signal fills, if there is one that is not too long."""
        length = self.length
        if not isinstance(length, int) or x.shape[-2] != length or self.real:
            return None
        rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        return rows if length // rows <= max(_LONGEST_DIRECT, 4 * rows) else None

    def fast(self, g: Graph, x: Value) -> Value:
        """In about length^1.5 steps."""
        if rows := self.factor(x):
            return _first(g, self._in_two_steps(g, x, rows, self.length // rows), self.results)
        return self._by_chirps(g, x)

    def _in_two_steps(self, g: Graph, x: Value, rows: Size, columns: Size) -> Value:
        """Cooley-Tukey: transform the columns of the signal as a matrix, rotate, and transform its rows."""
        *batch, _, parts = x.shape

        def swapped(v: Value) -> Value:
            return g.apply(ops.transpose, v, perm=(*range(len(batch)), -2, -3, -1))

        y = swapped(g.apply(ops.reshape, x, shape=(*batch, rows, columns, parts)))
        twiddles = g.apply(ops.take, self._basis(g, x, (columns, 1, rows, 2)), axis=1, position=0)
        y = g.apply(fourier.rotate, replace(self, length=rows, results=rows).direct(g, y), twiddles)
        y = swapped(replace(self, length=columns, results=columns).direct(g, swapped(y)))
        return g.apply(ops.reshape, y, shape=(*batch, self.length, 2))

    def _by_chirps(self, g: Graph, x: Value) -> Value:
        """Bluestein: any length is a convolution with a chirp, done by transforms of a square length."""
        span = size(x.shape[-2] + self.results)
        if isinstance(span, int):
            side: Size = math.isqrt(span) + 1
        else:
            root = te.sqrt(term(span).astype("float64")).astype("int64") + 1
            side = g.size_of(root, "side", least=1, like=_TYPICAL_SIDE)
        count = size(side * side)
        forward = _Transform(count, False, count)

        def chirp(conjugate: bool, count: Size, turn: Size) -> Value:
            sign = scalar(1 if self.inverse != conjugate else -1, x)
            return g.apply(fourier.chirp, sign, length=self.length, count=count, turn=turn)

        signal = g.apply(fourier.extended, x, count=count, half_of=self.length if self.real else None)
        signal = g.apply(fourier.rotate, signal, factors := chirp(False, count, count))
        spectra = [
            forward._in_two_steps(g, v, side, side) for v in (signal, chirp(True, count, self.results))
        ]
        scaled = g.apply(ops.div, spectra[1], g.apply(ops.cast, g.from_sizes([count]), dtype=x.dtype))
        y = replace(forward, inverse=True)._in_two_steps(
            g, g.apply(fourier.rotate, spectra[0], scaled), side, side
        )
        y = g.apply(fourier.rotate, *(_first(g, v, self.results) for v in (y, factors)))
        return g.apply(strided_slice, y, **along_axis(y.shape, -1, 0, 1)) if self.real else y

    def _basis(self, g: Graph, like: Value, shape: tuple[Size, ...]) -> Value:
        if (key := (id(g), self.length, self.inverse, shape)) not in self.bases:
            sign = scalar(1 if self.inverse else -1, like)
            self.bases[key] = g.apply(fourier.basis, sign, length=self.length, shape=shape)
        return self.bases[key]


def _first(g: Graph, x: Value, count: Size) -> Value:
    return g.apply(strided_slice, x, **along_axis(x.shape, -2, 0, count))


CONVERTERS: dict[str, Converter] = {"DFT": dft, "MelWeightMatrix": mel_weight_matrix, "STFT": stft}
