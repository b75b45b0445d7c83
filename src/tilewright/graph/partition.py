"""The passes that need no choice, in their order."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tilewright.graph.attention_fusion import fuse_attention
from tilewright.graph.depthwise_fusion import fuse_depthwise
from tilewright.graph.fusion import FusionRefusal, fuse
from tilewright.graph.graph import Graph, Region, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.layouts import BLOCK, add_borders, block_channels, convert_inputs, convert_outputs
from tilewright.graph.precision import before_halving, in_half_precision
from tilewright.graph.simplify import narrow_concatenations, simplify
from tilewright.graph.subpixel import split_phases
from tilewright.graph.weight_compression import narrow_weights, tie_weights
from tilewright.ir.layout import Layout
from tilewright.target import Gpu


@dataclass(frozen=True)
class Partition:
    """A graph as kernels. `layouts` lack their borders, which depend on the algorithms chosen."""

    graph: Graph
    groups: list[FusionGroup]
    layouts: dict[Value, Layout]
    bordered: bool = True
    refusals: tuple[FusionRefusal, ...] = ()  # why each group's result is stored

    def layouts_for(self, groups: Iterable[FusionGroup]) -> Mapping[Value, Layout]:
        """The final layouts of what these groups touch."""
        return add_borders(self.layouts, groups) if self.bordered else self.layouts


def partition(graph: Graph, gpu: Gpu | None = None, half: bool = False) -> Partition:
    """The groups of the graphs inside it come after its own."""
    inner = {id(body): partition(body, gpu, half) for region in graph.regions for body in region.bodies}
    effects = [
        replace(x, bodies=tuple(inner[id(body)].graph for body in x.bodies)) if isinstance(x, Region) else x
        for x in graph.effects
    ]
    graph = replace(graph, effects=effects)
    graph, most_inputs = simplify(split_phases(graph)), math.inf
    if gpu:  # a launch also takes its result, and perhaps partial ones
        graph = narrow_concatenations(graph, most_inputs := gpu.max_arguments - 2)
    graph, tied = (graph, {}) if gpu else tie_weights(narrow_weights(graph))
    graph = convert_inputs(graph, fewest_channels=BLOCK // 2 if gpu else 0)
    if gpu and any(node.output.half for node in graph.nodes):
        graph = before_halving(graph, fuse(graph, most_inputs))
    groups = fuse(graph, most_inputs, reasons := dict[Value, FusionRefusal]())
    graph, groups = convert_outputs(
        graph, groups if gpu else fuse_depthwise(graph, fuse_attention(graph, groups))
    )
    refusals = [reasons.get(group.output, FusionRefusal.LAYOUT) for group in groups]
    layouts = block_channels(graph, groups, channels_last=bool(gpu)) | tied
    if gpu:
        groups, layouts = in_half_precision(groups, layouts, everywhere=half)
    for part in inner.values():
        groups += part.groups
        layouts |= part.layouts
        refusals += part.refusals
    return Partition(graph, groups, layouts, bordered=not gpu, refusals=tuple(refusals))
