"""Rewrite transposed convolutions as ordinary ones, which have the blocked layouts and the register tile."""

from dataclasses import replace

from tilewright import ops
from tilewright.graph.graph import Graph, Node
from tilewright.ir.index import known, symbols
from tilewright.ops.phases import interleave_phases, phase_weights


def split_phases(graph: Graph, spread_nan: bool) -> Graph:
    """A stride that does not divide its window adds taps of 0, which spread a NaN a little further."""
    return replace(graph, nodes=[new for node in graph.nodes for new in _rewritten(node, spread_nan)])


def _rewritten(node: Node, spread_nan: bool) -> list[Node]:
    if node.op is not ops.conv_transpose:
        return [node]
    (x, weights), strides = node.inputs, node.attrs["strides"]
    crops = tuple(before for before, _ in node.attrs["pads"])
    if {node.attrs["groups"], *node.attrs["dilations"]} != {1} or min(crops) < 0 or x.data is not None:
        return [node]
    if symbols(*weights.shape):
        return [node]
    if not spread_nan and any(n % stride for n, stride in zip(weights.sizes[2:], strides)):
        return [node]
    part = Graph()
    weights = part.apply(phase_weights, weights, strides=strides)
    axes = zip(x.shape[2:], node.output.shape[2:], weights.sizes[2:], strides, crops)
    pads = tuple(
        (taps - 1, max(known((size - 1 + crop) // stride + 1 - n), 0)) for n, size, taps, stride, crop in axes
    )
    ones = (1,) * len(strides)
    phases = part.apply(ops.conv, x, weights, strides=ones, pads=pads, dilations=ones, groups=1)
    attrs = {"strides": strides, "crops": crops, "shape": node.output.shape}
    return [*part.nodes, Node(interleave_phases, (phases,), attrs, node.output)]
