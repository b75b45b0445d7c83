"""Subpixel convolution: transposed convolutions as ordinary ones, which get the microkernel."""

from tilewright import ops
from tilewright.graph.graph import Graph, Node
from tilewright.ir.index import known, symbols
from tilewright.ops.convolution import interleave_phases, phase_groups, phase_weights


def as_subpixel_convolutions(graph: Graph, block: int = 1) -> Graph:
    """Each phase starts at a `block` of channels, unless it has so few that most of that would be padding."""
    nodes = [node for node in graph.nodes if node.op is ops.conv_transpose]
    return graph.replacing({node: _rewritten(node, block) for node in nodes})


def _rewritten(node: Node, block: int) -> list[Node]:
    (x, weights), strides = node.inputs, node.attrs["strides"]
    crops = tuple(before for before, _ in node.attrs["pads"])
    if {node.attrs["groups"], *node.attrs["dilations"]} != {1} or min(crops) < 0 or x.data is not None:
        return [node]
    if symbols(*weights.shape):
        return [node]
    part, window, ones = Graph(), weights.sizes[2:], (1,) * len(strides)
    axes = zip(x.shape[2:], node.output.shape[2:], strides, crops)
    afters = [max(known((size - 1 + crop) // stride + 1 - n), 0) for n, size, stride, crop in axes]
    results, outputs = [], weights.sizes[1]
    if outputs >= block // 4:
        outputs += -outputs % block
    for group in phase_groups(window, strides):
        own = part.apply(phase_weights, weights, strides=strides, group=group, outputs=outputs)
        pads = tuple((phases.taps - 1, after) for phases, after in zip(group, afters))
        results.append(part.apply(ops.conv, x, own, strides=ones, pads=pads, dilations=ones, groups=1))
    attrs = {"window": window, "strides": strides, "crops": crops, "shape": node.output.shape}
    return [*part.nodes, Node(interleave_phases, tuple(results), attrs, node.output)]
