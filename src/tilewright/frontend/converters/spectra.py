"""DFT and STFT as matrix products, and the mel filter bank."""

import math

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.frontend.tensors import supported_type, type_name
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, minimum, size
from tilewright.ops import fourier
from tilewright.ops.axes import checked_axis, without
from tilewright.ops.slicing import strided_slice

_LONGEST_DIRECT = 512  # a longer transform is split in two, because its matrix grows with the square


def dft(node: OnnxNode) -> Value:
    x, inverse, onesided = node.floats(), node.flag("inverse"), node.flag("onesided")
    rank = len(x.shape)
    (axis,) = node.constant_integers(2, [-2]) if node.opset >= 20 else [node.integer("axis", 1)]
    if (axis := checked_axis(axis, rank)) == rank - 1:
        raise ModelError("the last axis holds real and imaginary parts, and cannot be transformed.")
    whole = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (length,) = node.graph.extents(
        [whole if node.optional(1) is None else node.size(1)], "the length is negative."
    )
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
        frames = node.apply(
            ops.mul, frames, node.apply(ops.expand_dims, node.graph.conform(window, (length,)), axes=1)
        )
    return _transformed(node, frames, length, False, node.flag("onesided", True))


def mel_weight_matrix(node: OnnxNode) -> Value:
    """The specification leaves the edges of the triangles open, so they fall as in other runtimes."""
    bands, length, rate, low, high = map(node.constant_scalar, range(5))
    dtype = supported_type(type_name(node.integer("output_datatype", 1)), "its result")
    if min(bands, length, rate) < 1 or not 0 <= low <= high <= rate / 2:
        raise ModelError(f"cannot fit {bands} bands from {low} to {high} Hz at {rate} samples a second.")
    logs = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(logs) // rate
    bins, first, peak, last = np.arange(length // 2 + 1)[:, None], edges[:-2], edges[1:-1], edges[2:]
    widths = np.where(bins < peak, peak - first, last - peak).clip(1, None)
    return Value.of((1 - abs(bins - peak) / widths).clip(0, None).astype(dtype))


def _transformed(node: OnnxNode, x: Value, length: Size, inverse: bool, onesided: bool) -> Value:
    """The sums along the last axis but one, which is cut or extended with zeros to what `length` takes."""
    *batch, given, parts = x.shape
    if (parts := node.known(parts, "the size of the last axis")) not in (1, 2):
        raise ModelError(f"the last axis of {x.shape} must have size 1 for real numbers, or 2 for complex.")
    node.graph.require(term(length) >= 1, "the length of a transform must be positive.")
    half, real = size(length // 2 + 1), inverse and onesided
    taken, made = size(minimum(given, half if real else length)), half if onesided and not real else length
    x = _first(node, x, taken)
    if isinstance(length, int) and length > _LONGEST_DIRECT and taken == length and not real:
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor > 1:
            return _first(node, _in_two_steps(node, x, factor, length // factor, inverse), made)
    results = 1 if real else 2
    matrix = _basis(node, x, inverse, length, (taken, parts, made, results))
    matrix = node.apply(ops.reshape, matrix, shape=(taken * parts, made * results))
    y = node.apply(ops.matmul, node.apply(ops.reshape, x, shape=(*batch, taken * parts)), matrix)
    return node.apply(ops.reshape, y, shape=(*batch, made, results))


def _in_two_steps(node: OnnxNode, x: Value, rows: int, columns: int, inverse: bool) -> Value:
    """Cooley and Tukey's: transform the columns of the signal as a matrix, rotate, and transform its rows."""
    *batch, length, parts = x.shape

    def swapped(v: Value) -> Value:
        return node.apply(ops.transpose, v, perm=(*range(len(batch)), -2, -3, -1))

    y = swapped(node.apply(ops.reshape, x, shape=(*batch, rows, columns, parts)))
    twiddles = node.apply(
        ops.take, _basis(node, x, inverse, length, (columns, 1, rows, 2)), axis=1, position=0
    )
    y = node.apply(fourier.rotate, _transformed(node, y, rows, inverse, False), twiddles)
    y = swapped(_transformed(node, swapped(y), columns, inverse, False))
    return node.apply(ops.reshape, y, shape=(*batch, length, 2))


def _basis(node: OnnxNode, like: Value, inverse: bool, length: Size, shape: tuple[Size, ...]) -> Value:
    return node.apply(fourier.basis, scalar(1 if inverse else -1, like), length=length, shape=shape)


def _first(node: OnnxNode, x: Value, count: Size) -> Value:
    rank, shape = len(x.shape), (*x.shape[:-2], count, x.shape[-1])
    return node.apply(strided_slice, x, starts=(0,) * rank, steps=(1,) * rank, shape=shape)


CONVERTERS: dict[str, Converter] = {"DFT": dft, "MelWeightMatrix": mel_weight_matrix, "STFT": stft}
