"""Control flow, sequences and optionals.

If, Loop and Scan become regions, unless sequences or changing ranks make them unroll.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import onnx
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.shapes import joined
from tilewright.frontend.onnx.node import Converter, Item, OnnxNode, check_length
from tilewright.graph.graph import Graph, Value
from tilewright.graph.regions import Iteration, NotTensorsError, branch, loop
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, size
from tilewright.ops.arguments import checked_axis, replaced
from tilewright.ops.movement import along_axis, strided_slice

_MOST_UNROLLED = 1024  # trips


def conditional(node: OnnxNode) -> Sequence[Item]:
    then, otherwise = (node.attribute(name, AttributeProto.GRAPH) for name in ("then_branch", "else_branch"))
    condition = node.scalar(0)

    def arm(proto: onnx.GraphProto, inner: Graph) -> list[Value]:
        return _tensors(node.run_graph(proto, [], inner))

    subject = "its condition"
    if condition.data is None:
        try:
            return branch(node.graph, condition, partial(arm, then), partial(arm, otherwise))
        except NotTensorsError as error:
            subject = f"{error}, so its condition"
    return node.run_graph(then if node.data_of(condition, subject) else otherwise, [])


def repetition(node: OnnxNode) -> Sequence[Item]:
    body = node.attribute("body", AttributeProto.GRAPH)
    trips = None if node.optional(0) is None else node.size(0)
    going, initial = node.optional(1), [node.anything(i) for i in range(2, len(node.proto.input))]
    if len(body.input) < 2 or len(body.output) <= len(initial):
        raise ModelError("its body must take a trip number and a condition, and give a condition.")
    # With a trip count and no condition, the specification ignores the one that the body gives.
    heeded = going is not None or trips is None
    ranks = [len(entry.type.tensor_type.shape.dim) for entry in body.input[:2]]

    def trip(g: Graph, step: Size, carried: Sequence[Item]) -> tuple[list[Item], list[Value], Value | None]:
        counters = g.from_sizes([step], [1] * ranks[0]), Value.of(np.ones([1] * ranks[1], bool))
        again, *results = node.run_graph(body, [*counters, *carried], g)
        stacked = _tensors(results[len(initial) :])
        return results[: len(initial)], stacked, _tensors([again])[0] if heeded else None

    def build(inner: Graph, step: Size, carried: list[Value]) -> Iteration:
        results, stacked, again = trip(inner, step, carried)
        return Iteration(_tensors(results), stacked, again)

    try:
        finals, stacks = loop(node.graph, build, _tensors(initial), trips, going)
        return [*finals, *stacks]
    except NotTensorsError as error:
        reason = f"{error}, so"
    count = _MOST_UNROLLED + 1 if trips is None else node.known(trips, f"{reason} its trip count")
    rows = []
    for step in range(count):
        if going is not None and not node.data_of(going, f"{reason} its condition").all():
            break
        if step == _MOST_UNROLLED:
            raise UnsupportedError(
                f"{reason} it is unrolled, which is done for at most {_MOST_UNROLLED} trips."
            )
        initial, row, going = trip(node.graph, step, initial)
        rows.append([node.apply(ops.expand_dims, value, axes=0) for value in row])
    return [*initial, *(node.apply(ops.concat, *column) for column in zip(*rows))]


def scan(node: OnnxNode) -> Sequence[Item]:
    count = node.integer("num_scan_inputs")
    if node.opset >= 9:
        directions = node.integers("scan_input_directions", [0] * count)
        return _scanned(node, node.graph, node.inputs(), count, directions)
    if node.optional(0) is not None:
        raise UnsupportedError("sequence_lens is not supported. Convert the model to opset 9 or later.")
    inputs = [node.input(i) for i in range(1, len(node.proto.input))]
    directions = node.integers("directions", [0] * count)

    def sample(inner: Graph, step: Size, _: list[Value]) -> Iteration:
        rows = [inner.apply(ops.take, x, axis=0, position=step) for x in inputs]
        return Iteration([], _scanned(node, inner, rows, count, directions))

    return loop(node.graph, sample, [], _common_length(node.graph, inputs, [0] * len(inputs)))[1]


def _scanned(
    node: OnnxNode, graph: Graph, inputs: list[Value], count: int, backward: Sequence[int]
) -> list[Value]:
    body, states = node.attribute("body", AttributeProto.GRAPH), len(inputs) - count
    stacked = len(body.output) - states
    along = node.integers("scan_input_axes", [0] * count)
    reversals = node.integers("scan_output_directions", [0] * stacked)
    places = node.integers("scan_output_axes", [0] * stacked)
    inputs_fit = 0 < count == len(along) == len(backward) <= len(inputs)
    if not (inputs_fit and stacked == len(reversals) == len(places)):
        raise ModelError("it needs one axis and one direction for each scanned input and output.")
    axes = [checked_axis(axis, len(x.shape)) for axis, x in zip(along, inputs[states:])]
    length = _common_length(graph, inputs[states:], axes)

    def build(inner: Graph, step: Size, carried: list[Value]) -> Iteration:
        rows = [
            inner.apply(ops.take, x, axis=axis, position=size(length - 1 - step) if back else step)
            for x, axis, back in zip(inputs[states:], axes, backward)
        ]
        results = _tensors(node.run_graph(body, [*carried, *rows], inner))
        return Iteration(results[:states], results[states:])

    results, stacks = loop(graph, build, inputs[:states], length)
    for stack, back, place in zip(stacks, reversals, places):
        rank = len(stack.shape)
        axis, others = checked_axis(place, rank), range(1, rank)
        ordered = graph.apply(ops.flip, stack, axes=0) if back else stack
        results.append(graph.apply(ops.transpose, ordered, perm=(*others[:axis], 0, *others[axis:])))
    return results


def _common_length(graph: Graph, inputs: Sequence[Value], axes: Sequence[int]) -> Size:
    first, *others = lengths = [x.shape[axis] for x, axis in zip(inputs, axes)]
    for n in others:
        graph.require_equal(first, n, f"the scanned inputs have the lengths {lengths}, which must be equal.")
    return first


def _tensors(items: Sequence[Item]) -> list[Value]:
    found = [item for item in items if isinstance(item, Value)]
    if len(found) < len(items):
        raise NotTensorsError("it handles a sequence or an empty optional")
    return found


# Sequences and optionals, which exist only at compile time: a list of values, and a value or None.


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
        n = node.known(x.shape[axis], "the size of the axis")
        each = 1 if given is None else node.constant_scalar(1)
        if each < 1:
            raise ModelError(f"cannot split into parts of size {each}.")
        check_length(n // each, "the sequence")
        if given is None and not keepdims:
            return [[node.apply(ops.take, x, axis=axis, position=i) for i in range(n)]]
        sizes = [min(each, n - start) for start in range(0, n, each)]
    parts = zip(accumulate(sizes, initial=0), sizes)
    return [[node.apply(strided_slice, x, **along_axis(x.shape, axis, start, n)) for start, n in parts]]


def concat(node: OnnxNode) -> Value:
    items, stacked = node.sequence(0), node.flag("new_axis")
    if not items:
        raise ModelError("the sequence is empty, so the result has no shape.")
    rank = len(items[0].shape)
    axis = checked_axis(node.integer("axis"), rank + 1 if stacked else rank)
    if stacked:
        items = [node.apply(ops.expand_dims, x, axes=axis) for x in items]
    return joined(node, items, axis)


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
    "If": conditional,
    "Loop": repetition,
    "Scan": scan,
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
