"""Layout propagation: choose how each stored value lies in memory.

Images between convolutions keep their channels in blocks (NCHWc), so that a vector is one pixel's channels.
A direct convolution's input gets a stored halo, so that its inner loop has no bounds tests. Stencils
and Winograd's transform load whole vectors: for them a test costs less than writing the halo.

On a GPU the one block is all the channels, and there are no halos.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.simplify import copy_of
from tilewright.ir.bounds import never_negative
from tilewright.ir.index import symbols, typical
from tilewright.ir.layout import Layout
from tilewright.ir.stage import shared_axes
from tilewright.ops.quantisation import integer_conv
from tilewright.ops.rounding import bfloat16_conv

BLOCK = 16  # channels: a cache line of float32, and a whole number of vectors on every CPU
CONVOLUTIONS = (ops.conv, integer_conv, bfloat16_conv)
_WIDEST_HALO = 16  # beyond the image's own size; past it, bounds tests are cheaper than the memory


def convert_inputs(graph: Graph, fewest_channels: int = 0) -> Graph:
    """What comes from outside is row-major, so convolutions read a copy that can have any layout."""
    given, nodes = {*graph.inputs, *graph.captured, *(x for r in graph.regions for x in r.outputs)}, []
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        x = node.inputs[0] if node.op in CONVOLUTIONS else None
        if x in given and typical(x.shape[1]) >= fewest_channels:
            if x not in copies:
                nodes.append(copy_of(x))
                copies[x] = nodes[-1].output
            node = replace(node, inputs=(copies[x], *node.inputs[1:]))
        nodes.append(node)
    return replace(graph, nodes=nodes)


def convert_outputs(graph: Graph, groups: Sequence[FusionGroup]) -> tuple[Graph, list[FusionGroup]]:
    """The caller's outputs are row-major, so a convolution's result is copied into one."""
    convolved = {group.output for group in groups if group.anchor and group.anchor.op in CONVOLUTIONS}
    copies = {value: copy_of(value) for _, value in graph.outputs if value in convolved}
    outputs = [(name, copies[value].output if value in copies else value) for name, value in graph.outputs]
    changed = replace(graph, nodes=[*graph.nodes, *copies.values()], outputs=outputs)
    return changed, [*groups, *(FusionGroup((node,)) for node in copies.values())]


def block_channels(graph: Graph, groups: Sequence[FusionGroup], block: int) -> dict[Value, Layout]:
    """A layout, with no halo yet, for every value that the model stores for itself. A `block` of 0 is all."""
    convs = [(group, group.anchor) for group in groups if group.anchor and group.anchor.op in CONVOLUTIONS]
    wanted = {group.output for group, _ in convs}
    wanted |= {conv.inputs[0] for _, conv in convs if typical(conv.inputs[0].shape[1]) >= BLOCK // 2}
    in_words = [conv for _, conv in convs if conv.op is not ops.conv and "by_rows" not in conv.attrs]
    wanted |= {conv.inputs[0] for conv in in_words}
    results, blocked = set(graph.results), set[Value]()
    layouts = {}
    for group in groups:
        value = group.output
        if value in results:
            continue
        layouts[value] = Layout.plain(len(value.shape))
        if value in wanted or _keeps_channels(group, blocked):
            blocked.add(value)
            outer = ((0, 1), (1, block)) if block else ((0, 1),)
            layouts[value] = Layout((*outer, *layouts[value].digits[2:], (1, 1)))
    return layouts


def add_halos(layouts: Mapping[Value, Layout], groups: Iterable[FusionGroup]) -> dict[Value, Layout]:
    """The layouts of what these groups touch, with the halos that their windows need."""
    found: dict[Value, Layout] = {}
    for group in groups:
        found |= {v: layouts[v] for v in (*group.inputs, group.output) if v in layouts and v not in found}
        conv = group.anchor
        if conv and conv.op in CONVOLUTIONS and not is_depthwise(conv) and (x := conv.inputs[0]) in found:
            if not found[x].border:
                found[x] = replace(found[x], fill=conv.attrs.get("fill", 0.0))
            found[x] = _widened(found[x], x, _reach(conv))
    return {value: _with_stride_padding(layout, value) for value, layout in found.items()}


def _reach(conv: Node) -> Sequence[tuple[float, float]]:
    """How far a convolution reads beyond each end of each axis."""
    (x, weights), stage = conv.inputs[:2], conv.definition[1].stage
    assert stage
    if not symbols(*x.shape, *weights.shape):
        return [(-at.range[0], at.range[1] + 1 - n) for at, n in zip(stage.loads[0].indices, x.sizes)]
    # An empty image is never written, halo and all, so one whose padding alone holds a window gets none.
    pads = conv.attrs["pads"]
    windows = zip(x.shape[2:], pads, weights.shape[2:], conv.attrs["dilations"])
    if any(symbols(n, k) and not never_negative((k - 1) * d - sum(pad)) for n, pad, k, d in windows):
        pads = [(0, 0)] * len(pads)
    # A symbolic pad is one of the two halves that keep an image's size.
    spans = zip(pads, weights.shape[2:], conv.attrs["dilations"])
    return [(0, 0), (0, 0), *((typical(k) * d // 2,) * 2 if symbols(*pad) else pad for pad, k, d in spans)]


def is_depthwise(conv: Node) -> bool:
    return conv.inputs[1].shape[:2] == (conv.attrs.get("groups", 1), 1)


def _keeps_channels(group: FusionGroup, blocked: set[Value]) -> bool:
    """Whether the group turns blocked images into an image, channel by channel."""
    if not (images := blocked.intersection(group.inputs)):
        return False
    for node in group.nodes:
        tensors = [group.tensors[value] for value in node.inputs if value in images]
        stage = group.tensors[node.output].stage
        assert stage
        reads = [read for read in stage.loads if read.array in tensors]
        if reads and all(len(read.indices) == len(stage.axes) for read in reads):
            channel = stage.axes[1]
            if all(
                shared_axes(read, stage.axes) > 1 or read.indices[1].terms.get(channel) == 1 for read in reads
            ):
                images.add(node.output)
    return group.output in images


def _widened(layout: Layout, value: Value, reach: Sequence[tuple[float, float]]) -> Layout:
    halo = tuple(
        (int(max(before, layout.margins(axis)[0])), int(max(after, layout.margins(axis)[1])))
        for axis, (before, after) in enumerate(reach)
    )
    wider = replace(layout, border=halo)
    too_wide = any(sum(widths) > typical(n) + _WIDEST_HALO for widths, n in zip(halo, value.shape))
    return layout if not any(map(any, halo)) or too_wide or wider.problem(len(halo)) else wider


def _with_stride_padding(layout: Layout, value: Value) -> Layout:
    """An odd number of pixels in a plane keeps the planes from sharing cache sets."""
    pixels = math.prod(
        typical(n) + sum(layout.margins(axis)) for axis, n in enumerate(value.shape) if axis > 1
    )
    return replace(layout, skew=(1, BLOCK)) if (1, BLOCK) in layout.digits and pixels % 2 == 0 else layout
