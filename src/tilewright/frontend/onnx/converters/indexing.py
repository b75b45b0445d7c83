"""Gathers, scatters, slices and padding: operators on some of a tensor's elements."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.graph.sizes import LARGEST, term
from tilewright.ir.expr import INTEGERS
from tilewright.ir.index import Size, ceil_div, maximum, product, size, symbols
from tilewright.ir.term import Term
from tilewright.ops import indexing, movement
from tilewright.ops.arguments import checked_axes, checked_axis, replaced, without
from tilewright.ops.movement import padded

_FAR = 10**9  # exporters write "to the end" as a bound of at least this


class _Pick(NamedTuple):
    start: Size
    length: Size
    step: Size = 1


def gather(node: OnnxNode) -> Value:
    x = node.input()
    axis = node.axis(x, 0)
    indices = _checked_indices(node, x.shape[axis])
    if indices.elements is not None and indices.shape == ():
        position = node.size(1)
        if isinstance(position, int) or node.graph.least(position) >= 0:
            return node.apply(ops.take, x, axis=axis, position=position)
    return node.apply(ops.gather, x, indices, axis=axis)


def gather_elements(node: OnnxNode) -> Value:
    x, indices = node.input(), node.input(1)
    axis = node.axis(x, 0)
    for m, n in zip(without(indices.shape, [axis]), without(x.shape, [axis])):
        node.graph.require(term(m) <= n, f"indices of shape {indices.shape} do not fit {x.shape}.")
    return node.apply(ops.gather_elements, x, _checked_indices(node, x.shape[axis]), axis=axis)


def strided_slice(node: OnnxNode) -> Value:
    x = node.input()
    starts, ends = node.moved_sizes("starts", 1, since=10), node.moved_sizes("ends", 2, since=10)
    axes = checked_axes(node.moved_integers("axes", 3, 10, range(len(starts))), len(x.shape))
    steps = node.sizes(4, [1] * len(starts)) if node.opset >= 10 else (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} do not make a slice.")
    bounds = zip(axes, starts, ends, steps)
    return _sliced(node, x, {axis: _pick(node.graph, x.shape[axis], *rest) for axis, *rest in bounds})


def _pick(graph: Graph, n: Size, start: Size, end: Size, step: Size) -> _Pick:
    """Unlike Python, ONNX moves a start before the first element onto it even when walking backwards."""
    step = min(max(step, -LARGEST), LARGEST) if isinstance(step, int) else step
    graph.require(term(step) != 0, "a slice cannot have a step of 0.")
    back = graph.simplified(term(step) < 0).astype("int64")

    def position(bound: Size, first: Term) -> Term:
        last = n - back
        if isinstance(bound, int) and abs(bound) >= _FAR and (symbols(n) or abs(bound) >= LARGEST):
            if abs(bound) < LARGEST:
                graph.require(term(n) < abs(bound), f"an axis of size {n} is too long for its slice.")
            return last if bound > 0 else te.minimum(first, last)
        return te.clamp(te.select(term(bound) < 0, bound + n, bound), first, last)

    first, stop = position(start, term(0)), position(end, -back)
    stride, span = te.maximum(step, -term(step)), te.select(back == 1, first - stop, stop - first)
    count = graph.size_of(te.maximum((span + stride - 1) // stride, 0), f"{start}:{end}", like=n)
    if count in (0, 1):
        step = 1
    return _Pick(0 if count == 0 else graph.size_of(first, str(start)), count, step)


def split(node: OnnxNode) -> list[Value]:
    x, count = node.input(), len(node.proto.output)
    axis = node.axis(x, 0)
    n = x.shape[axis]
    if node.integer("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {node.integer('num_outputs')}, but it has {count} outputs.")
    sizes = node.moved_sizes("split", 1, 13, ())
    if not sizes:
        each = ceil_div(n, count) if node.opset >= 18 else size(n // count)
        sizes = (*[each] * (count - 1), size(n - each * (count - 1)) if node.opset >= 18 else each)
    message = f"cannot split an axis of size {n} into {count} parts of sizes {list(sizes)}."
    if len(sizes) != count:
        raise ModelError(message)
    sizes = node.graph.extents(sizes, message)
    *starts, end = map(size, accumulate(sizes, initial=0))
    node.graph.require_equal(end, n, message)
    return [_sliced(node, x, {axis: _Pick(*part)}) for part in zip(starts, sizes)]


def pad(node: OnnxNode) -> Value:
    x, mode, graph = node.input(), node.choice("mode", "constant", "edge", "reflect", "wrap"), node.graph
    rank, amounts = len(x.shape), node.moved_sizes("pads", 1, since=11)
    axes = checked_axes(node.constant_integers(3, range(rank)), rank)
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"{len(axes)} axes need {2 * len(axes)} pads, not {list(amounts)}.")
    for amount in amounts:
        graph.require_uncut(amount)
    pairs = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    message = f"the pads {list(amounts)} remove more than there is of {x.shape}."
    for axis, pair in pairs.items():
        graph.require_natural(size(x.shape[axis] + sum(pair)), message)

    def positive(n: Size) -> Size:
        return graph.extents([n], "")[0] if graph.least(n) >= 0 else size(maximum(n, 0))

    def cropped(v: Value) -> Value:
        cuts = {d: (positive(-a), positive(-b)) for d, (a, b) in pairs.items()}
        counts = graph.extents([size(v.shape[d] - sum(cut)) for d, cut in cuts.items()], message)
        return _sliced(node, v, {d: _Pick(cut[0], count) for (d, cut), count in zip(cuts.items(), counts)})

    added = tuple((positive(a), positive(b)) for a, b in (pairs.get(axis, (0, 0)) for axis in range(rank)))
    fill = node.optional(2) if node.opset >= 11 else Value.of(np.array(node.number("value", 0), x.dtype))
    if mode != "constant":  # what a negative pad removes is not there to be copied
        x = cropped(x)
        for n, pair in zip(x.shape, added):
            can_copy = (term(n) > 0) | (term(sum(pair)) == 0)
            graph.require(can_copy, "an empty axis has no elements to pad with.")
        return node.apply(padded, x, pads=added, mode=mode)
    if fill is None or 0 in fill.shape:
        return cropped(node.apply(padded, x, pads=added, mode=mode))
    fill = node.apply(ops.reshape, fill, shape=())
    if fill.data is not None and fill.dtype == x.dtype:
        return cropped(node.apply(padded, x, pads=added, mode=mode, value=fill.data.item()))
    everywhere = node.apply(ops.broadcast_to, Value.of(np.array(True)), shape=x.shape)
    inside, wider = (node.apply(padded, v, pads=added, mode=mode) for v in (everywhere, x))
    return cropped(node.apply(ops.where, inside, wider, fill))


def trilu(node: OnnxNode) -> Value:
    diagonal = 0 if node.optional(1) is None else node.size(1)
    return node.apply(ops.triangle, node.input(), upper=node.flag("upper", True), diagonal=diagonal)


def _sliced(node: OnnxNode, x: Value, picks: Mapping[int, _Pick]) -> Value:
    if not picks:
        return x
    starts, shape, steps = zip(*(picks.get(d, _Pick(0, n)) for d, n in enumerate(x.shape)))
    return node.apply(movement.strided_slice, x, starts=starts, steps=steps, shape=shape)


def _checked_indices(node: OnnxNode, extent: Size) -> Value:
    indices = node.input(1)
    node.graph.check(
        node.apply(indexing.any_outside, indices, low=-extent, high=extent - 1),
        f"{node.proto.input[1]!r} holds an index out of range. The valid range is {-extent} to {extent - 1}.",
    )
    return indices


def gather_nd(node: OnnxNode) -> Value:
    x, indices, batch = node.input(0), node.input(1), node.integer("batch_dims", 0)
    if not 0 <= batch < min(len(x.shape), len(indices.shape)):
        raise ModelError(f"{x.shape} and indices of shape {indices.shape} cannot share {batch} axes.")
    depth = node.known(indices.shape[-1], "the length of an index")
    indices = node.graph.conform(indices, (*x.shape[:batch], *indices.shape[batch:]))
    for position, n in enumerate(x.shape[batch : batch + depth]):
        require_within(node, node.apply(ops.take, indices, axis=-1, position=position), -n, n - 1, "an index")
    return node.apply(indexing.gather_nd, x, indices, batch=batch)


def one_hot(node: OnnxNode) -> Value:
    indices, values = node.input(0), node.graph.conform(node.input(2), (2,))
    depth = node.graph.integer_of(node.graph.scalars(node.scalar(1))[0], "depth")
    (depth,) = node.graph.extents([depth], "the depth is negative.")
    axis = checked_axis(node.integer("axis", -1), len(indices.shape) + 1)
    return node.apply(indexing.one_hot, indices, values, axis=axis, depth=depth, wrap=node.opset >= 11)


def hardmax(node: OnnxNode) -> Value:
    x = node.floats()
    axis = node.axis(x, -1 if node.opset >= 13 else 1)
    rows = x
    if node.opset < 13:
        rows = node.apply(ops.reshape, x, shape=(*x.shape[:axis], product(x.shape[axis:])))
    if 0 in x.shape:
        return x
    first, values = node.apply(ops.argmax, rows, axes=axis), Value.of(np.arange(2, dtype=x.dtype))
    marked = node.apply(indexing.one_hot, first, values, axis=axis, depth=rows.shape[axis])
    return node.apply(ops.reshape, marked, shape=x.shape)


def eye_like(node: OnnxNode) -> Value:
    x, diagonal = node.input(), node.integer("k", 0)
    if len(x.shape) != 2:
        raise ModelError(f"it takes a matrix, not {x.shape}.")
    one = Value.of(np.ones((), node.element_type("dtype", x.dtype)))
    ones = node.apply(ops.broadcast_to, one, shape=x.shape)
    upper = node.apply(ops.triangle, ones, upper=True, diagonal=diagonal)
    return node.apply(ops.triangle, upper, upper=False, diagonal=diagonal)


def reverse_sequence(node: OnnxNode) -> Value:
    x, batch, time = node.input(), node.integer("batch_axis", 1), node.integer("time_axis", 0)
    if {batch, time} != {0, 1} or len(x.shape) < 2:
        raise ModelError(
            f"the batch and time must be the first two axes of {x.shape}, not {batch} and {time}."
        )
    lengths = node.graph.conform(node.input(1), (x.shape[batch],))
    require_within(node, lengths, 0, x.shape[time], "a sequence's length")
    return node.apply(indexing.reverse_prefixes, x, lengths, batch_axis=batch, time_axis=time)


def tensor_scatter(node: OnnxNode) -> Value:
    cache, update, starts = node.input(0), node.input(1), node.optional(2)
    axis, circular = node.axis(cache, -2), node.choice("mode", "linear", "circular") == "circular"
    if axis == 0 or len(update.shape) != len(cache.shape):
        raise ModelError(f"cannot write {update.shape} into {cache.shape} along axis {axis}.")
    update = node.graph.conform(update, replaced(cache.shape, axis, update.shape[axis]))
    room = cache.shape[axis] - update.shape[axis]
    node.graph.require(term(room) >= 0, "the update is longer than the cache.")
    if starts is None:
        starts = node.apply(ops.broadcast_to, Value.of(np.array(0, "int64")), shape=cache.shape[:1])
    elif not circular:
        require_within(node, starts, 0, room, "a write index")
    starts = node.graph.conform(starts, cache.shape[:1])
    return node.apply(indexing.overwrite, cache, update, starts, axis=axis, circular=circular)


def require_within(node: OnnxNode, values: Value, low: Size, high: Size, what: str) -> None:
    if values.dtype not in INTEGERS:
        raise ModelError(f"{what} must be an integer, not {values.dtype}.")
    failed = node.apply(indexing.any_outside, values, low=low, high=high)
    node.graph.check(failed, f"{what} is out of range. The valid range is {low} to {high}.")


def scatter_elements(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    axis = node.axis(x, 0)
    misfit = f"indices of shape {list(indices.shape)} do not fit {list(x.shape)} along axis {axis}."
    if len(indices.shape) != len(x.shape):
        raise ModelError(misfit)
    for n, room in zip(without(indices.shape, [axis]), without(x.shape, [axis])):
        node.graph.require(term(n) <= room, misfit)
    require_within(node, indices, -x.shape[axis], x.shape[axis] - 1, "an index")
    updates = _updates(node, indices.shape)
    return node.apply(indexing.scatter_elements, x, indices, updates, axis=axis, reduction=_reduction(node))


def scatter_nd(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    depth = node.known(indices.shape[-1], "the length of an index") if indices.shape else None
    if depth is None or depth > len(x.shape):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}.")
    for position, n in enumerate(x.shape[:depth]):
        require_within(node, node.apply(ops.take, indices, axis=-1, position=position), -n, n - 1, "an index")
    updates = _updates(node, (*indices.shape[:-1], *x.shape[depth:]))
    return node.apply(indexing.scatter_nd, x, indices, updates, reduction=_reduction(node))


def max_unpool(node: OnnxNode) -> Value:
    x, indices, window = node.input(0), node.input(1), node.integers("kernel_shape")
    count = len(window)
    strides, pads = node.integers("strides", [1] * count), node.integers("pads", [0] * 2 * count)
    if {len(x.shape) - 2, len(indices.shape) - 2, len(strides), len(pads) / 2} != {count}:
        raise ModelError(f"the indices, window, strides and pads do not all fit {list(x.shape)}.")
    spans = zip(x.shape[2:], strides, window, pads, pads[count:])
    shape = node.sizes(2, (*x.shape[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in spans)))
    if len(shape) != len(x.shape):
        raise ModelError(f"the output shape {list(shape)} must have {len(x.shape)} sizes.")
    shape = node.graph.extents(shape, f"the output shape {list(shape)} has a negative size.")
    require_within(node, indices, 0, product(shape) - 1, "an index")
    zeros = node.apply(ops.broadcast_to, scalar(0, x), shape=(product(shape),))
    flat = (node.apply(ops.reshape, v, shape=-1) for v in (node.graph.conform(indices, x.shape), x))
    filled = node.apply(indexing.scatter_elements, zeros, *flat, axis=0, reduction="none")
    return node.apply(ops.reshape, filled, shape=shape)


def _updates(node: OnnxNode, shape: tuple[Size, ...]) -> Value:
    updates, dtype = node.input(2), node.input(0).dtype
    if (updates.dtype, len(updates.shape)) != (dtype, len(shape)):
        raise ModelError(
            f"the updates must be {dtype}{list(shape)}, not {updates.dtype}{list(updates.shape)}."
        )
    return node.graph.conform(updates, shape)


def _reduction(node: OnnxNode) -> str:
    means = [] if node.input().dtype == "bool" else ["mean"]
    return node.choice("reduction", "none", "add", "mul", "max", "min", *means)


CONVERTERS: dict[str, Converter] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "Pad": pad,
    "Slice": strided_slice,
    "Split": split,
    "Trilu": trilu,
    "EyeLike": eye_like,
    "GatherND": gather_nd,
    "Hardmax": hardmax,
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "TensorScatter": tensor_scatter,
    "MaxUnpool": max_unpool,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
}
