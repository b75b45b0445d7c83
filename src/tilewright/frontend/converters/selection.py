"""Operators that look up or compare positions: GatherND, OneHot and their kin."""

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode
from tilewright.frontend.tensors import supported_type, type_name
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.expr import INTEGERS
from tilewright.ir.index import Size, product
from tilewright.ops import gathering, selection
from tilewright.ops.axes import checked_axis, replaced


def gather_nd(node: OnnxNode) -> Value:
    x, indices, batch = node.input(0), node.input(1), node.integer("batch_dims", 0)
    if not 0 <= batch < min(len(x.shape), len(indices.shape)):
        raise ModelError(f"{x.shape} and indices of shape {indices.shape} cannot share {batch} axes.")
    depth = node.known(indices.shape[-1], "the length of an index")
    indices = node.graph.conform(indices, (*x.shape[:batch], *indices.shape[batch:]))
    for position, n in enumerate(x.shape[batch : batch + depth]):
        require_within(node, node.apply(ops.take, indices, axis=-1, position=position), -n, n - 1, "an index")
    return node.apply(selection.gather_nd, x, indices, batch=batch)


def one_hot(node: OnnxNode) -> Value:
    indices, values = node.input(0), node.graph.conform(node.input(2), (2,))
    depth = node.graph.integer_of(node.graph.scalars(node.scalar(1))[0], "depth")
    (depth,) = node.graph.extents([depth], "the depth is negative.")
    axis = checked_axis(node.integer("axis", -1), len(indices.shape) + 1)
    return node.apply(selection.one_hot, indices, values, axis=axis, depth=depth, wrap=node.opset >= 11)


def hardmax(node: OnnxNode) -> Value:
    x = node.floats()
    axis = node.axis(x, -1 if node.opset >= 13 else 1)
    rows = (
        x
        if node.opset >= 13
        else node.apply(ops.reshape, x, shape=(*x.shape[:axis], product(x.shape[axis:])))
    )
    if 0 in x.shape:
        return x
    first, values = node.apply(ops.argmax, rows, axes=axis), Value.of(np.arange(2, dtype=x.dtype))
    marked = node.apply(selection.one_hot, first, values, axis=axis, depth=rows.shape[axis])
    return node.apply(ops.reshape, marked, shape=x.shape)


def eye_like(node: OnnxNode) -> Value:
    x, diagonal = node.input(), node.integer("k", 0)
    if len(x.shape) != 2:
        raise ModelError(f"it takes a matrix, not {x.shape}.")
    dtype = supported_type(type_name(node.integer("dtype")), "its result") if node.has("dtype") else x.dtype
    ones = node.apply(ops.broadcast_to, Value.of(np.ones((), dtype)), shape=x.shape)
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
    return node.apply(selection.reverse_prefixes, x, lengths, batch_axis=batch, time_axis=time)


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
    return node.apply(selection.overwrite, cache, update, starts, axis=axis, circular=circular)


def require_within(node: OnnxNode, values: Value, low: Size, high: Size, what: str) -> None:
    if values.dtype not in INTEGERS:
        raise ModelError(f"{what} must be an integer, not {values.dtype}.")
    failed = node.apply(gathering.any_outside, values, low=low, high=high)
    message = f"{what} is out of range. The valid range is {low} to {high}."
    node.graph.check(failed, message)


CONVERTERS: dict[str, Converter] = {
    "EyeLike": eye_like,
    "GatherND": gather_nd,
    "Hardmax": hardmax,
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "TensorScatter": tensor_scatter,
}
