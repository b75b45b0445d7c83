"""Sequences and optionals. While lengths and positions are known, they are only lists in the compiler."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph import sequences
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Either, Item, Trip, by_number, choose, repeat, settled
from tilewright.graph.sequences import Ragged, TensorSequence
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, ceil_div, size
from tilewright.ops.arguments import checked_axis
from tilewright.ops.movement import along_axis, ramp, strided_slice

MOST_UNROLLED = 64  # trips of a loop over sequences, or tensors of one, that are better written out


def construct(node: OnnxNode) -> list[Item]:
    tensors = node.inputs()
    return [_with(node.graph, TensorSequence(node.graph, tensors[0].dtype), (), tensors, ())]


def at(node: OnnxNode) -> list[Item]:
    sequence = node.sequence(0)
    return [_element(node.graph, sequence, _position(node, 1, sequence.length, size(sequence.length - 1)))]


def insert(node: OnnxNode) -> list[Item]:
    sequence, graph = node.sequence(0), node.graph
    position = _position(node, 2, sequence.length, sequence.length)
    before, after = _around(graph, sequence, position, position)
    return [_with(graph, sequence, before, [node.input(1)], after)]


def erase(node: OnnxNode) -> list[Item]:
    sequence, graph = node.sequence(0), node.graph
    position = _position(node, 1, sequence.length, size(sequence.length - 1))
    before, after = _around(graph, sequence, position, size(position + 1))
    return [_with(graph, sequence, before, [], after)]


def _position(node: OnnxNode, slot: int, count: Size, last: Size) -> Size:
    """An input that counts from either end of a sequence. Left out, it is `last`."""
    graph, given = node.graph, last if node.optional(slot) is None else node.size(slot)
    message = f"a sequence of {count} tensors has no position {given}."
    graph.require((term(given) >= -term(count)) & (term(given) <= last), message)
    if graph.least(given) >= 0:
        return given
    return graph.size_of(te.select(term(given) < 0, given + count, given), "position")


def _part_at(sequence: TensorSequence, position: Size) -> int | None:
    """The number of the part that surely starts at a position, counting one past the last."""
    lengths = (part.length if isinstance(part, Ragged) else 1 for part in sequence.parts)
    starts = [size(start) for start in accumulate(lengths, initial=size(0))]
    return starts.index(position) if position in starts else None


def _element(graph: Graph, sequence: TensorSequence, position: Size) -> Item:
    number = _part_at(sequence, position)
    if number is not None and isinstance(part := sequence.parts[number], Value):
        return part
    run = sequence.packed
    ranks = sorted(run.outline.ranks)
    if not ranks:
        raise ModelError("the sequence is empty.")
    rank = run.entry(graph, position, 0, "rank") if len(ranks) > 1 else ranks[0]
    return by_number(graph, rank, {r: run.element(graph, position, r) for r in ranks})


def _around(
    graph: Graph, sequence: TensorSequence, first: Size, stop: Size
) -> tuple[Sequence[Value | Ragged], Sequence[Value | Ragged]]:
    """The parts before one position, and those from another on."""
    numbers = _part_at(sequence, first), _part_at(sequence, stop)
    if None not in numbers or not sequence.parts:
        return sequence.parts[: numbers[0]], sequence.parts[numbers[1] :]
    run = sequence.packed
    return [run.between(graph, 0, first)], [run.between(graph, stop, run.length)]


def _with(
    graph: Graph,
    sequence: TensorSequence,
    before: Sequence[Value | Ragged],
    tensors: Sequence[Value],
    after: Sequence[Value | Ragged],
) -> TensorSequence:
    # Exporters leave out an empty sequence's type, so its first tensor decides that.
    dtype = sequence.dtype if sequence.parts or not tensors else tensors[0].dtype
    for x in tensors:
        if x.dtype != dtype:
            raise ModelError(f"a sequence of {dtype} cannot hold a tensor of {x.dtype}.")
    return TensorSequence(graph, dtype, (*before, *tensors, *after))


def split(node: OnnxNode) -> list[Item]:
    x, given, keepdims, graph = node.input(), node.optional(1), node.flag("keepdims", True), node.graph
    axis = node.axis(x, 0)
    n = x.shape[axis]
    # ONNX ignores keepdims beside a size, but PyTorch exports `unbind` with both, and ONNX Runtime obliges.
    if not keepdims and not (given and given.shape) and (not given or node.constant_scalar(1) == 1):
        whole = partial(sequences.unstacked, graph, x, axis)
        if not isinstance(n, int) or n > MOST_UNROLLED**2:
            return [TensorSequence(graph, x.dtype, (whole(),))]
        slices = tuple(node.apply(ops.take, x, axis=axis, position=i) for i in range(n))
        return [TensorSequence(graph, x.dtype, slices, whole)]

    lengths, each = _listed_lengths(node, n) if given is not None and given.shape else _even_lengths(node, n)
    whole = partial(sequences.cut, graph, x, lengths, axis, each)
    count = lengths.shape[0]
    if not isinstance(count, int) or count > (MOST_UNROLLED if lengths.data is None else MOST_UNROLLED**2):
        return [TensorSequence(graph, x.dtype, (whole(),))]
    sizes = [graph.size_of(length, "part") for length in graph.scalars(lengths)]
    bounds = zip(map(size, accumulate(sizes, initial=size(0))), sizes)
    parts = tuple(node.apply(strided_slice, x, **along_axis(x.shape, axis, *bound)) for bound in bounds)
    return [TensorSequence(graph, x.dtype, parts, whole)]


def _listed_lengths(node: OnnxNode, n: Size) -> tuple[Value, Size | None]:
    """The length of each part, and the one that they all have, if that is known."""
    given, graph = node.input(1), node.graph
    if len(given.shape) != 1:
        raise ModelError(f"the sizes of the parts must be a list, not of shape {list(given.shape)}.")
    require_within(node, given, 0, n, "the size of a part")
    lengths = node.apply(ops.cast, given, dtype="int64")
    (total,) = graph.scalars(node.apply(ops.reduce_sum, lengths))
    graph.require(total == n, f"the sizes of the parts do not add up to {n}, that of the axis.")
    # Exporters cut a tensor into rows by a ConstantOfShape.
    fill = next((x.inputs[0] for x in graph.nodes if x.output is given and x.op is ops.broadcast_to), given)
    is_even = fill.data is not None and fill.data.size and (fill.data == fill.data.flat[0]).all()
    return lengths, int(fill.data.flat[0]) if is_even and fill.data is not None else None


def _even_lengths(node: OnnxNode, n: Size) -> tuple[Value, Size | None]:
    """As `_listed_lengths`. The last part takes what is left."""
    graph, each = node.graph, 1 if node.optional(1) is None else node.size(1)
    graph.require(term(each) >= 1, f"cannot split into parts of size {each}.")
    (each,) = graph.extents([each], "")
    whole, step = (graph.from_sizes([x], ()) for x in (n, each))
    left = node.apply(ramp, whole, node.apply(ops.negative, step), count=size(ceil_div(n, each)))
    return node.apply(ops.minimum, left, step), each if size(n % each) == 0 else None


def concat(node: OnnxNode) -> Value | list[Item]:
    sequence, stacked, given = node.sequence(0), node.flag("new_axis"), node.integer("axis")
    if not sequence.outline.ranks:
        raise ModelError("the sequence is empty, so the result has no shape.")

    def axis_for(rank: int) -> int:
        return checked_axis(given, rank + 1 if stacked else rank)

    tensors = sequence.tensors
    if tensors is not None and not (sequence.shortcut and len(tensors) > MOST_UNROLLED):
        axis = axis_for(len(tensors[0].shape))
        parts = [node.apply(ops.expand_dims, x, axes=axis) for x in tensors] if stacked else tensors
        return node.graph.joined(parts, axis)
    run = sequence.packed

    def joined(ranks: Sequence[int], graph: Graph) -> list[Item]:
        if len(ranks) == 1:
            return [sequences.concatenated(graph, run, ranks[0], axis_for(ranks[0]), stacked)]
        flag = graph.flag_of(term(run.entry(graph, 0, 0, "rank")) == ranks[0], "rank")
        return choose(graph, flag, partial(joined, ranks[:1]), partial(joined, ranks[1:]))

    return joined(sorted(run.outline.ranks), node.graph)


def sequence_map(node: OnnxNode) -> list[Item]:
    body, count = node.attribute("body", AttributeProto.GRAPH), node.sequence(0).length
    given = [node.anything(position) for position in range(len(node.proto.input))]
    lengths = [x.length for x in given if isinstance(x, TensorSequence)]
    for n in lengths:
        node.graph.require_equal(n, count, f"its sequences differ in length: {lengths}.")

    def trip(graph: Graph, step: Size, so_far: Sequence[Item]) -> Trip:
        arguments = [_element(graph, x, step) if isinstance(x, TensorSequence) else x for x in given]
        results = node.run_graph(body, arguments, graph)
        return Trip([_appended(graph, sequence, x) for sequence, x in zip(so_far, results)])

    results: Sequence[Item] = [TensorSequence(node.graph, "float32") for _ in body.output]
    if isinstance(count, int) and count <= MOST_UNROLLED:
        for step in range(count):
            results = trip(node.graph, step, results).carried
        return list(results)
    return repeat(node.graph, trip, results, count)[0]


def _appended(graph: Graph, sequence: Item, x: Item) -> Item:
    if isinstance(x := settled(graph, x), Either):
        arms = (partial(lambda case, g: [_appended(g, sequence, case)], case) for case in (x.yes, x.no))
        return choose(graph, x.flag, *arms)[0]
    if not (isinstance(sequence, TensorSequence) and isinstance(x, Value)):
        raise ModelError("its body must give tensors.")
    return _with(graph, sequence, sequence.parts, [x], ())


def optional(node: OnnxNode) -> list[Item]:
    node.ignore("type")
    return [node.anything(0)]


def optional_element(node: OnnxNode) -> list[Item]:
    if (element := node.anything(0)) is None:
        raise ModelError("the optional is empty.")
    return [element]


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": concat,
    "Optional": optional,
    "OptionalGetElement": optional_element,
    "OptionalHasElement": lambda node: Value.of(np.array(node.anything(0) is not None)),
    "SequenceAt": at,
    "SequenceConstruct": construct,
    "SequenceEmpty": lambda node: [TensorSequence(node.graph, node.element_type("dtype", "float32"))],
    "SequenceErase": erase,
    "SequenceInsert": insert,
    "SequenceLength": lambda node: node.graph.from_sizes([node.sequence(0).length], ()),
    "SequenceMap": sequence_map,
    "SplitToSequence": split,
}
