"""If, Loop and Scan, which become regions."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError, OpenInputsError, UnsupportedError
from tilewright.frontend.onnx.converters.sequences import MOST_UNROLLED
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import ChangingRankError, Either, Item, Trip, choose, repeat
from tilewright.graph.origins import refusal
from tilewright.graph.regions import Iteration, inside, loop, truth
from tilewright.ir.index import Size, size, symbols
from tilewright.ops.arguments import checked_axis

_MOST_WRITTEN_OUT = 1024  # trips of a loop that can be nothing but unrolled
_Body = Callable[[Graph, Size, Sequence[Item]], Trip]


def conditional(node: OnnxNode) -> Sequence[Item]:
    arms = (node.attribute(name, AttributeProto.GRAPH) for name in ("then_branch", "else_branch"))
    return choose(
        node.graph, truth(node.graph, node.scalar(0)), *(partial(node.run_graph, x, []) for x in arms)
    )


def repetition(node: OnnxNode) -> Sequence[Item]:
    body, graph = node.attribute("body", AttributeProto.GRAPH), node.graph
    trips = None if node.optional(0) is None else node.size(0)
    going, initial = node.optional(1), [node.anything(i) for i in range(2, len(node.proto.input))]
    if len(body.input) < 2 or len(body.output) <= len(initial):
        raise ModelError("its body must take a trip number and a condition, and give a condition.")
    # With a trip count and no condition, the specification ignores the one that the body gives.
    heeded = going is not None or trips is None
    ranks = [len(entry.type.tensor_type.shape.dim) for entry in body.input[:2]]

    def trip(g: Graph, step: Size, carried: Sequence[Item]) -> Trip:
        counters = g.from_sizes([step], [1] * ranks[0]), Value.of(np.ones([1] * ranks[1], bool))
        again, *results = node.run_graph(body, [*counters, *carried], g)
        going = _tensors(g, [again], "its condition")[0] if heeded else None
        return Trip(results[: len(initial)], _tensors(g, results[len(initial) :], "what it stacks"), going)

    def rolled() -> list[Item]:
        finals, stacks = repeat(graph, trip, initial, trips, going)
        return [*finals, *stacks]

    if isinstance(trips, int) and trips <= 0 and len(body.output) == 1 + len(initial):
        return initial
    if isinstance(trips, int) and 0 < trips <= MOST_UNROLLED and _is_worth_unrolling(graph, trip, initial):
        return _unrolled(graph, trip, initial, trips, going) or rolled()
    try:
        return rolled()
    except OpenInputsError:
        raise
    except UnsupportedError as error:  # a trip may need to know what the trips before it made
        if not isinstance(error, ChangingRankError) and not isinstance(trips, int):
            raise
        refused, reason = error, f"{str(error).rstrip('.')}. To unroll the loop instead,"
    count = _MOST_WRITTEN_OUT + 1 if trips is None else node.known(trips, f"{reason} its trip count")
    if going is not None:
        node.data_of(going, f"{reason} its condition")
    if found := _unrolled(graph, trip, initial, count, going):
        return found
    raise UnsupportedError(
        f"{refused} The loop is unrolled only if it is known to end within {_MOST_WRITTEN_OUT:,} trips."
    )


def _unrolled(
    graph: Graph, trip: _Body, initial: Sequence[Item], count: int, going: Value | None
) -> list[Item] | None:
    """None if its end depends on data, or is too far."""
    rows, carried = [], list(initial)
    for step in range(count):
        if going is not None and going.data is not None and not going.data.all():
            break
        if step == _MOST_WRITTEN_OUT or (going is not None and going.data is None):
            return None
        result = trip(graph, step, carried)
        carried, going = list(result.carried), result.going
        rows.append([graph.apply(ops.expand_dims, value, axes=0) for value in result.stacked])
    return [*carried, *(graph.joined(column, 0) for column in zip(*rows))] if rows else None


def _is_worth_unrolling(graph: Graph, trip: _Body, initial: Sequence[Item]) -> bool:
    """Whether a short loop would make a length or a rank unknown."""
    if not all(isinstance(x, Value) for x in initial):
        return True
    pairs = zip(initial, trip(inside(graph), 0, initial).carried)
    return not all(
        isinstance(a, Value) and isinstance(b, Value) and len(a.shape) == len(b.shape) for a, b in pairs
    )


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
        results = _tensors(inner, node.run_graph(body, [*carried, *rows], inner), "what its body gives")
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


def _tensors(graph: Graph, items: Sequence[Item], subject: str) -> list[Value]:
    for item in items:
        if isinstance(item, Either):
            raise refusal(graph, symbols(item.flag), f"the rank of {subject} must be known at compile time.")
        if not isinstance(item, Value):
            raise ModelError(f"{subject} must be a tensor, not a sequence or an empty optional.")
    return [item for item in items if isinstance(item, Value)]


CONVERTERS: dict[str, Converter] = {
    "If": conditional,
    "Loop": repetition,
    "Scan": scan,
}
