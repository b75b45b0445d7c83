"""Join a convolution to the depthwise one after it, where the image between them would leave the cache."""

import math
from collections import Counter
from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.graph import Graph, Node
from tilewright.graph.group import FusionGroup
from tilewright.graph.layouts import BLOCK, is_depthwise
from tilewright.ir.index import typical

_LARGE = 2**18  # elements, from which an image and what is made of it overflow a core's own cache
_MOST_TERMS = 32  # in a sum: a longer one is worth an algorithm of its own, and costs more to repeat in halos


def fuse_depthwise(graph: Graph, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    makers = {group.output: group for group in groups}
    uses = Counter([*graph.results, *(value for group in groups for value in group.inputs)])
    fused: dict[FusionGroup, FusionGroup | None] = {}
    for last in groups:
        window = last.anchor
        if not (window and _is_plain(window) and is_depthwise(window)):
            continue
        between = window.inputs[0]
        first = makers.get(between)
        if not (first and first not in fused and (conv := first.anchor) and _is_plain(conv)):
            continue
        if (
            uses[between] == 1
            and sum(between in node.inputs for node in last.nodes) == 1
            and conv.attrs.get("groups", 1) == 1
            and math.prod(conv.inputs[1].sizes[1:]) <= _MOST_TERMS
            and conv.inputs[1].sizes[0] >= BLOCK
            and between.shape == conv.output.shape
            and math.prod(map(typical, between.shape)) >= _LARGE
        ):
            fused |= {first: None, last: FusionGroup((*first.nodes, *last.nodes), conv, chained=(window,))}
    return [kept for group in groups if (kept := fused.get(group, group))]


def _is_plain(conv: Node) -> bool:
    """Whether it is a float32 convolution with constant weights, of images."""
    if conv.op is not ops.conv or conv.output.dtype != "float32":
        return False
    x, weights = conv.inputs
    return len(x.shape) == 4 and weights.data is not None
