"""Rewrites that make a graph cheaper without choosing anything.

Dead code elimination, batch norm folding, strength reduction, and horizontal fusion of matmuls.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Operator, Value
from tilewright.graph.structure import sums_exactly
from tilewright.ops.movement import along_axis, reshaped, strided_slice

_MOST_MERGED = 16  # layers in one matmul
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 2.0**-110, 2.0**64
_LARGEST_SHIFT = 2.0**16  # that is folded: a model may add and subtract a larger one in order to round


def simplify(graph: Graph) -> Graph:
    """The graph with only live nodes, cheaper forms of some, and a node for every result."""
    rewrites = _fold_scales, _multiply_by_reciprocals, _reshape_before_layers, _merge_layers, _own_outputs
    for rewrite in rewrites:
        graph = rewrite(without_dead_nodes(graph))
    return graph


def without_dead_nodes(graph: Graph) -> Graph:
    needed, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if node.output in needed:
            nodes.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=nodes[::-1])


def _own_outputs(graph: Graph) -> Graph:
    """Each output has memory of its own, so one that is an input, a constant or a repeat is copied."""
    nodes, outputs, unclaimed = list(graph.nodes), [], {node.output for node in graph.nodes}
    for name, value in graph.outputs:
        if value not in unclaimed:
            nodes.append(copy_of(value))
            value = nodes[-1].output
        unclaimed.discard(value)
        outputs.append((name, value))
    return replace(graph, nodes=nodes, outputs=outputs)


def split_concatenations(graph: Graph, most_inputs: int) -> Graph:
    """Join many tensors in several steps, for a device whose kernels take only so many."""
    narrowed = replace(graph, nodes=[])
    for node in graph.nodes:
        while node.op is ops.concat and len(node.inputs) > most_inputs:
            parts = node.inputs
            runs = [parts[start : start + most_inputs] for start in range(0, len(parts), most_inputs)]
            node = replace(node, inputs=tuple(narrowed.apply(ops.concat, *run, **node.attrs) for run in runs))
        narrowed.nodes.append(node)
    return narrowed


def copy_of(value: Value) -> Node:
    return Node(ops.identity, (value,), {}, Value(value.name, value.shape, value.dtype))


def _fold_scales(graph: Graph) -> Graph:
    """A convolution followed by constant scales and shifts of its channels, as in batch norm, is one."""
    readers, results = graph.readers(), set(graph.results)
    replaced: dict[Node, list[Node]] = {}
    for conv in graph.nodes:
        if conv.op is not ops.conv or (weights := conv.inputs[1].data) is None or weights.dtype.kind != "f":
            continue
        if sums_exactly(weights):  # scaled weights would be rounded, and the sums no longer exact
            continue
        value, chain = conv.output, []
        largest = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), initial=0)
        scale, shift = np.ones(len(weights)), np.zeros(len(weights))
        while value not in results and len(readers[value]) == 1:
            node = readers[value][0]
            if (step := _affine(node, value)) is None:
                break
            folded = scale * step[0], shift * step[0] + step[1]
            if not _stay_in_range(largest, *folded):
                break
            (scale, shift), value = folded, node.output
            chain.append(node)
        if len(chain) > 1 or (scale != 1).any():
            per_output = (-1, *[1] * (weights.ndim - 1))
            data = (weights * scale.reshape(per_output)).astype(weights.dtype)
            scaled = Value.of(data, conv.inputs[1].name)
            bias = Value.of(shift.reshape(per_output[:-1]).astype(weights.dtype), "bias")
            replaced |= {node: [] for node in chain}
            replaced[conv] = [
                replace(conv, inputs=(conv.inputs[0], scaled)),
                Node(ops.add, (conv.output, bias), {}, value),
            ]
    return graph.replacing(replaced)


def _affine(node: Node, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
    """(a, b) if the node computes a * value + b, with finite constants for each channel."""
    if node.op not in (ops.add, ops.sub, ops.mul, ops.div) or node.output.shape != value.shape:
        return None
    first = node.inputs[0] is value
    data = node.inputs[1 if first else 0].data
    if data is None or (node.op is ops.div and not (first and data.all())) or not np.isfinite(data).all():
        return None
    shape = (1,) * (len(value.shape) - data.ndim) + data.shape
    if data.size != shape[1]:
        return None
    c, one, zero = data.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    if node.op in (ops.mul, ops.div):
        return (c if node.op is ops.mul else 1 / c), zero
    if node.op is ops.add:
        return one, c
    return (one, -c) if first else (-one, c)


def _stay_in_range(largest: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> bool:
    """Whether folding makes no channel's `largest` weight so large or so small that its products suffer."""
    scaled = np.abs(scale) * largest
    underflows = (scaled > 0) & (scaled < _SMALLEST_WEIGHT) & (largest >= _SMALLEST_WEIGHT)
    fits = (scaled <= _LARGEST_WEIGHT).all() and (np.abs(shift) <= _LARGEST_SHIFT).all()
    return bool(fits and not underflows.any())


def _multiply_by_reciprocals(graph: Graph) -> Graph:
    """Division is slow, and the last bit of a quotient does not matter to erf or to a softmax."""
    readers, results = graph.readers(), set(graph.results)

    def is_smoothed(value: Value, steps: int, by: tuple[Operator, ...] = (ops.erf, ops.softmax)) -> bool:
        """Whether only `by` reads it. A softmax may follow sums, but erf would show a sum's cancellation."""
        for node in readers.get(value, ()):
            may_pass = steps > 0 and node.op in (ops.add, ops.where)
            if node.op not in by and not (may_pass and is_smoothed(node.output, steps - 1, (ops.softmax,))):
                return False
        return value not in results

    replaced = {}
    for node in graph.nodes:
        if node.op is ops.div and node.output.dtype == "float32" and is_smoothed(node.output, 2):
            x, divisor = node.inputs
            data = divisor.data
            if data is not None and data.size == 1 and 2**-20 < abs(data.item()) < 2**20:
                inverse = Value.of(np.array(1 / data), divisor.name)
                replaced[node] = [Node(ops.mul, (x, inverse), {}, node.output)]
    return graph.replacing(replaced)


# Rewrites around matmuls with constant weights, which turn other work into views or epilogues.


class _Layer(NamedTuple):
    """A matmul with constant weights, and the addition of a constant bias if that alone reads it."""

    product: Node
    shift: Node | None

    @property
    def nodes(self) -> list[Node]:
        return [self.product, self.shift] if self.shift else [self.product]

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def bias(self) -> Value | None:
        return next(x for x in self.shift.inputs if x is not self.product.output) if self.shift else None


def is_reshape(node: Node) -> bool:
    return node.op in (ops.reshape, reshaped)


def _reshape_before_layers(graph: Graph) -> Graph:
    """A Gemm's rows are flattened and then restored. Restored first, what follows can be its epilogue."""
    readers, results = graph.readers(), set(graph.results)
    replaced: dict[Node, list[Node]] = {}
    for layer in _layers(graph, readers):
        (x, weights), after = layer.product.inputs, readers.get(layer.output, [])
        if layer.output in results or len(after) != 1 or not is_reshape(after[0]):
            continue
        output = after[0].output
        if len(output.shape) <= len(x.shape) or output.shape[-1] != weights.shape[1]:
            continue
        rows = replace(x, shape=(*output.shape[:-1], x.shape[-1]), wide=None, formulas=None)
        view = Node(reshaped, (x,), {"shape": rows.shape}, rows)
        replaced |= {node: [] for node in layer.nodes}
        replaced[after[0]] = [view, *_layer(rows, weights, layer.bias, layer.product.output, output)]
    return graph.replacing(replaced)


def _merge_layers(graph: Graph) -> Graph:
    """Layers that read one value and are then cut into heads, as for queries, keys and values, are one."""
    readers, results = graph.readers(), set(graph.results)
    siblings: dict[Value, list[_Layer]] = {}
    for layer in _layers(graph, readers):
        x, weights = layer.product.inputs
        if layer.output not in results and len(readers[weights]) == 1 and _is_cut(layer.output, readers):
            siblings.setdefault(x, []).append(layer)
    replaced: dict[Node, list[Node]] = {}
    for x, layers in siblings.items():
        if 1 < len(layers) <= _MOST_MERGED:
            replaced |= {node: [] for layer in layers for node in layer.nodes}
            replaced[layers[0].product] = _merged(x, layers)
    return graph.replacing(replaced)


def _layers(graph: Graph, readers: Mapping[Value, list[Node]]) -> list[_Layer]:
    found, results = [], set(graph.results)
    for node in graph.nodes:
        if node.op is ops.matmul and (weights := node.inputs[1].data) is not None and weights.ndim == 2:
            after = readers.get(node.output, [])
            shifted = (
                len(after) == 1
                and node.output not in results
                and after[0].op is ops.add
                and any(x.data is not None and x.shape == weights.shape[1:] for x in after[0].inputs)
            )
            found.append(_Layer(node, after[0] if shifted else None))
    return found


def _layer(x: Value, weights: Value, bias: Value | None, like: Value, output: Value) -> list[Node]:
    if bias is None:
        return [Node(ops.matmul, (x, weights), {}, output)]
    product = replace(like, shape=output.shape)
    return [Node(ops.matmul, (x, weights), {}, product), Node(ops.add, (product, bias), {}, output)]


def _is_cut(value: Value, readers: Mapping[Value, list[Node]]) -> bool:
    """Whether it is only reshaped, perhaps after a scale, so that it has no epilogue to lose."""
    after = readers[value]
    if len(after) == 1 and after[0].op in (ops.mul, ops.div) and any(not x.shape for x in after[0].inputs):
        after = readers.get(after[0].output, [])
    return len(after) == 1 and is_reshape(after[0])


def _merged(x: Value, layers: Sequence[_Layer]) -> list[Node]:
    def joined(values: Sequence[Value]) -> Value:
        data = np.concatenate([value.data for value in values if value.data is not None], axis=-1)
        return replace(Value.of(data, values[0].name), fp16=all(value.fp16 for value in values))

    weights = [layer.product.inputs[1] for layer in layers]
    biases = [layer.bias or Value.of(np.zeros(w.sizes[1], w.dtype)) for layer, w in zip(layers, weights)]
    ends = [0, *itertools.accumulate(w.sizes[1] for w in weights)]
    whole = replace(layers[0].output, shape=(*x.shape[:-1], ends[-1]))
    bias = joined(biases) if any(layer.shift for layer in layers) else None
    nodes = _layer(x, joined(weights), bias, layers[0].product.output, whole)
    for layer, start in zip(layers, ends):
        cut = along_axis(layer.output.shape, -1, start, layer.output.shape[-1])
        nodes.append(Node(strided_slice, (whole,), cut, layer.output))
    return nodes
