"""Rewrites around matmuls with constant weights, which turn other work into views or epilogues."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.ops.reshaping import reshaped
from tilewright.ops.slicing import strided_slice

_MOST_MERGED = 16  # layers in one matmul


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


def reshape_before_layers(graph: Graph) -> Graph:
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


def merge_layers(graph: Graph) -> Graph:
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
        return replace(Value.of(data, values[0].name), half=all(value.half for value in values))

    weights = [layer.product.inputs[1] for layer in layers]
    biases = [layer.bias or Value.of(np.zeros(w.sizes[1], w.dtype)) for layer, w in zip(layers, weights)]
    ends = [0, *itertools.accumulate(w.sizes[1] for w in weights)]
    whole = replace(layers[0].output, shape=(*x.shape[:-1], ends[-1]))
    bias = joined(biases) if any(layer.shift for layer in layers) else None
    nodes, rank = _layer(x, joined(weights), bias, layers[0].product.output, whole), len(x.shape)
    for layer, start in zip(layers, ends):
        cut = {"starts": (*[0] * (rank - 1), start), "steps": (1,) * rank, "shape": layer.output.shape}
        nodes.append(Node(strided_slice, (whole,), cut, layer.output))
    return nodes
