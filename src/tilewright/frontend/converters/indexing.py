"""Operators that pick some of a tensor's elements, or add some around them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode
from tilewright.graph.graph import Graph, Value
from tilewright.graph.sizes import LARGEST, term
from tilewright.ir.index import Size, ceil_div, maximum, size, symbols
from tilewright.ir.term import Term
from tilewright.ops import gathering, slicing
from tilewright.ops.axes import checked_axes, without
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
        return te.minimum(te.maximum(te.select(term(bound) < 0, bound + n, bound), first), last)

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
            graph.require(
                (term(n) > 0) | (term(sum(pair)) == 0), "an empty axis has no elements to pad with."
            )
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
    return node.apply(slicing.strided_slice, x, starts=starts, steps=steps, shape=shape)


def _checked_indices(node: OnnxNode, extent: Size) -> Value:
    indices = node.input(1)
    node.graph.check(
        node.apply(gathering.any_outside, indices, low=-extent, high=extent - 1),
        f"{node.proto.input[1]!r} holds an index out of range. The valid range is {-extent} to {extent - 1}.",
    )
    return indices


CONVERTERS: dict[str, Converter] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "Pad": pad,
    "Slice": strided_slice,
    "Split": split,
    "Trilu": trilu,
}
