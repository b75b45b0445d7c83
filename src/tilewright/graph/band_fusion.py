"""Join kernels so that a large image between them is made and used a band of rows at a time, in the cache.

There are two such joins: a small convolution to the window over each channel that follows it, and whatever
makes an image to the pointwise convolution that follows it. An inverted bottleneck gets both.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.graph.fusion import traits_of
from tilewright.graph.graph import Graph, Node
from tilewright.graph.group import FusionGroup
from tilewright.graph.layouts import BLOCK, is_depthwise
from tilewright.ir.index import typical
from tilewright.target import Cpu

_MOST_TERMS = 32  # in a sum: a longer one is worth an algorithm of its own, and costs more to repeat in halos
_FEWEST_ROWS = 7  # of an image, for each thread
_SHORTEST_LINE = 24  # pixels, since a tile does not cross lines there
_POOLS = (ops.max_pool, ops.average_pool)


def fuse_bands(graph: Graph, groups: Sequence[FusionGroup], cpu: Cpu, large: float) -> list[FusionGroup]:
    """An image of `large` elements, with what is made of it, is taken to overflow a core's own cache."""
    groups = _joined(graph, groups, large, _with_window)
    return _joined(graph, groups, large, lambda first, last: _with_projection(first, last, cpu))


def _joined(
    graph: Graph,
    groups: Sequence[FusionGroup],
    large: float,
    join: Callable[[FusionGroup, FusionGroup], FusionGroup | None],
) -> list[FusionGroup]:
    """`join` is asked about each group whose large result only another's anchor reads."""
    makers = {group.output: group for group in groups}
    uses = Counter([*graph.results, *(value for group in groups for value in group.inputs)])
    fused: dict[FusionGroup, FusionGroup | None] = {}
    for last in groups:
        if last.chained or not (last.anchor and last.anchor.inputs):
            continue
        between = last.anchor.inputs[0]
        first = makers.get(between)
        if (
            first
            and first not in fused
            and uses[between] == sum(between in node.inputs for node in last.nodes) == 1
            and len(between.shape) == 4
            and math.prod(map(typical, between.shape)) >= large
            and (both := join(first, last))
        ):
            fused |= {first: None, last: both}
    return [kept for group in groups if (kept := fused.get(group, group))]


def _with_window(first: FusionGroup, last: FusionGroup) -> FusionGroup | None:
    conv, window = first.anchor, last.anchor
    if not (conv and window and _is_plain(conv) and first.output.shape == conv.output.shape):
        return None
    if not (window.op in _POOLS or (_is_plain(window) and is_depthwise(window))):
        return None
    outputs, *terms = conv.inputs[1].sizes
    if conv.attrs.get("groups", 1) != 1 or math.prod(terms) > _MOST_TERMS or outputs < BLOCK:
        return None
    return FusionGroup((*first.nodes, *last.nodes), conv, chained=(window,))


def _with_projection(first: FusionGroup, last: FusionGroup, cpu: Cpu) -> FusionGroup | None:
    conv, (batch, channels, height, width) = last.anchor, map(typical, first.output.shape)
    if not (conv and _is_plain(conv) and _is_pointwise(conv) and last.output.shape == conv.output.shape):
        return None
    outputs = conv.inputs[1].sizes[0]
    if min(outputs, channels) < BLOCK or 4 * outputs * channels > cpu.l2 // 4:  # each band reads all weights
        return None
    if batch * height < _FEWEST_ROWS * cpu.threads or width < _SHORTEST_LINE:
        return None
    nodes, window = (*first.nodes, *last.nodes), (first.anchor, *first.chained)[-1]
    if window and _is_plain(window) and is_depthwise(window):
        return FusionGroup(nodes, first.anchor, chained=(*first.chained, conv))
    if first.chained or (window and window.op not in _POOLS):
        return None
    if any(
        traits.opaque or traits.reduces
        for node in first.nodes
        if node is not window and (traits := traits_of(node))
    ):
        return None
    if first.nodes[-1].op is ops.identity or _needs_no_kernel(first):  # the first reads across a layout
        return None
    return FusionGroup(nodes, conv)


def _needs_no_kernel(group: FusionGroup) -> bool:
    """Whether it only joins whole blocks of channels of one image, which their makers can write in place."""
    (node, *others), batch = group.nodes, group.output.shape[0]
    is_whole = all(x.shape[1] % BLOCK == 0 for x in node.inputs[:-1]) if node.op is ops.concat else False
    return is_whole and not others and batch == 1


def _is_plain(conv: Node) -> bool:
    """Whether it is a float32 convolution of images, with constant weights."""
    if conv.op is not ops.conv or conv.output.dtype != "float32":
        return False
    x, weights = conv.inputs
    return len(x.shape) == 4 and weights.data is not None


def _is_pointwise(conv: Node) -> bool:
    attrs = conv.attrs
    is_plain = attrs.get("groups", 1) == 1 and not any(map(any, attrs["pads"]))
    return is_plain and {*conv.inputs[1].sizes[2:], *attrs["strides"]} == {1}
