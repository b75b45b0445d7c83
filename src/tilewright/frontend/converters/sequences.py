"""Sequences and optionals, which exist only at compile time: a list of values, and a value or None."""

from itertools import accumulate

import numpy as np
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.converters.shapes import joined
from tilewright.frontend.node import Converter, Item, OnnxNode, check_length
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.index import Size
from tilewright.ops.axes import checked_axis, replaced
from tilewright.ops.slicing import strided_slice


def empty(node: OnnxNode) -> list[list[Value]]:
    node.ignore("dtype")
    return [[]]


def at(node: OnnxNode) -> Value:
    items = node.sequence(0)
    return items[_position(node, 1, len(items), len(items) - 1)]


def insert(node: OnnxNode) -> list[list[Value]]:
    items = node.sequence(0)
    position = _position(node, 2, len(items), len(items))
    return [[*items[:position], node.input(1), *items[position:]]]


def erase(node: OnnxNode) -> list[list[Value]]:
    items = node.sequence(0)
    return [list(replaced(items, _position(node, 1, len(items), len(items) - 1)))]


def split(node: OnnxNode) -> list[list[Value]]:
    x, given, keepdims = node.input(), node.optional(1), node.flag("keepdims", True)
    axis = node.axis(x, 0)
    sizes: list[Size]
    if given is not None and given.shape:
        sizes = list(node.graph.extents(node.sizes(1), "the size of a part is negative."))
        fits = term(sum(sizes)) == x.shape[axis]
        node.graph.require(fits, f"the parts {sizes} do not add up to axis {axis} of {x.shape}.")
    else:
        n, each = (
            node.known(x.shape[axis], "the size of the axis"),
            1 if given is None else node.constant_scalar(1),
        )
        if each < 1:
            raise ModelError(f"cannot split into parts of size {each}.")
        check_length(n // each, "the sequence")
        if given is None and not keepdims:
            return [[node.apply(ops.take, x, axis=axis, position=i) for i in range(n)]]
        sizes = [min(each, n - start) for start in range(0, n, each)]
    origin: tuple[Size, ...] = (0,) * len(x.shape)

    def part(start: Size, n: Size) -> Value:
        starts, shape = replaced(origin, axis, start), replaced(x.shape, axis, n)
        return node.apply(strided_slice, x, starts=starts, steps=(1,) * len(shape), shape=shape)

    return [list(map(part, accumulate(sizes, initial=0), sizes))]


def concat(node: OnnxNode) -> Value:
    items, stacked = node.sequence(0), node.flag("new_axis")
    if not items:
        raise ModelError("the sequence is empty, so the result has no shape.")
    axis = checked_axis(node.integer("axis"), len(items[0].shape) + stacked)
    return joined(
        node, [node.apply(ops.expand_dims, x, axes=axis) for x in items] if stacked else items, axis
    )


def sequence_map(node: OnnxNode) -> list[list[Value]]:
    body, count = node.attribute("body", AttributeProto.GRAPH), len(node.sequence(0))
    given = map(node.anything, range(len(node.proto.input)))
    columns = [x if isinstance(x, list) else [x] * count for x in given]
    if any(len(column) != count for column in columns):
        raise ModelError(f"its sequences differ in length: {[len(column) for column in columns]}.")
    rows = [node.run_graph(body, arguments) for arguments in zip(*columns)]
    if not all(isinstance(x, Value) for row in rows for x in row):
        raise ModelError("its body must give tensors.")
    return [[x for row in rows if isinstance(x := row[i], Value)] for i in range(len(body.output))]


def optional(node: OnnxNode) -> list[Item]:
    node.ignore("type")
    return [node.anything(0)]


def optional_element(node: OnnxNode) -> list[Item]:
    if (element := node.anything(0)) is None:
        raise ModelError("the optional is empty.")
    return [element]


def _position(node: OnnxNode, slot: int, count: int, last: int) -> int:
    """An input that counts from either end of a sequence. Left out, it is `last`."""
    position = last if node.optional(slot) is None else int(node.constant_scalar(slot))
    if not -count <= position <= last:
        raise ModelError(f"a sequence of {count} tensors has no position {position}.")
    return position + count if position < 0 else position


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": concat,
    "Optional": optional,
    "OptionalGetElement": optional_element,
    "OptionalHasElement": lambda node: Value.of(np.array(node.anything(0) is not None)),
    "SequenceAt": at,
    "SequenceConstruct": lambda node: [node.inputs()],
    "SequenceEmpty": empty,
    "SequenceErase": erase,
    "SequenceInsert": insert,
    "SequenceLength": lambda node: Value.of(np.array(len(node.sequence(0)), "int64")),
    "SequenceMap": sequence_map,
    "SplitToSequence": split,
}
