"""The graph passes of each kind of device, in their order. Where one would have to guess, it chooses."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.errors import warn
from tilewright.graph.attention_fusion import fuse_attention
from tilewright.graph.band_fusion import fuse_bands
from tilewright.graph.fusion import FusionRefusal, fuse
from tilewright.graph.graph import ControlRegion, Graph, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.layers import Layer, Precision, at_precision
from tilewright.graph.layouts import (
    BLOCK,
    CONVOLUTIONS,
    add_halos,
    block_channels,
    convert_inputs,
    convert_outputs,
)
from tilewright.graph.online_attention import fuse_online_attention, with_online_softmax
from tilewright.graph.packed import in_floats, merge_products, tie_tables
from tilewright.graph.precision import round_before_fp16, store_in_fp16
from tilewright.graph.quantised import Multiplier, on_integer_kernels
from tilewright.graph.simplify import simplify, split_concatenations
from tilewright.graph.subpixel import as_subpixel_convolutions
from tilewright.graph.weight_compression import compress_weights, tie_weights
from tilewright.ir.choose import Choose
from tilewright.ir.expr import FP16_TYPES
from tilewright.ir.layout import Layout
from tilewright.ops.attention import causal_attention
from tilewright.target import Cpu, Gpu
from tilewright.target.instructions import byte_instruction, thread_dot

_BANDS = (2**18, 2**15, 0)  # the default first


@dataclass(frozen=True)
class Partition:
    """A graph as fusion groups. `layouts` lack their halos, which depend on the algorithms chosen."""

    graph: Graph
    groups: list[FusionGroup]
    layouts: dict[Value, Layout]
    refusals: tuple[FusionRefusal, ...]  # why each group's result is stored
    has_halos: bool  # whether an image is stored with the padding that its readers' windows need
    layers: Mapping[Value, Layer] = field(default_factory=dict)  # as `at_precision` gives them

    def layouts_for(self, groups: Iterable[FusionGroup]) -> Mapping[Value, Layout]:
        """The final layouts of what these groups touch."""
        return add_halos(self.layouts, groups) if self.has_halos else self.layouts


def cpu_passes(graph: Graph, cpu: Cpu, precision: Precision, choose: Choose) -> Partition:
    """`bands` is the fewest elements of an image that is made a band at a time, or 0 for none.

    `channels` is how many lie side by side, or 0 for all of them.
    """
    choice = functools.cache(choose)  # the bodies of branches and loops ask again

    def passes(graph: Graph) -> Partition:
        graph = merge_products(tie_tables(graph if byte_instruction(cpu) else in_floats(graph)))
        graph, layers = at_precision(simplify(as_subpixel_convolutions(graph, BLOCK)), cpu, precision)
        graph, tied = tie_weights(compress_weights(graph))
        graph = convert_inputs(graph, fewest_channels=0)
        reasons: dict[Value, FusionRefusal] = {}
        groups = fuse(graph, math.inf, reasons)
        with_attention, block = fuse_attention(graph, groups), BLOCK
        if len(with_attention) < len(groups) and choice("attention", ("fused", "apart")) == "fused":
            groups = with_attention
        if any(node.op in CONVOLUTIONS for node in graph.nodes):
            groups = fuse_bands(graph, groups, cpu, choice("bands", _BANDS) or math.inf)
            block = choice("channels", (BLOCK, 2 * BLOCK, 0))
        graph, groups = convert_outputs(graph, groups)
        layouts = block_channels(graph, groups, block) | tied
        return Partition(graph, groups, layouts, _refusals(groups, reasons), has_halos=True, layers=layers)

    partition = with_inner_graphs(passes, on_integer_kernels(graph, Multiplier.of(cpu)))
    if any(layer.arithmetic != "float32" for layer in partition.layers.values()):
        partition.graph.precision = precision if isinstance(precision, str) else "mixed"
    elif isinstance(precision, str) and precision != "float32":
        warn(f"the precision {precision} changes nothing, since no float32 layer would gain by it.")
    return partition


def gpu_passes(graph: Graph, gpu: Gpu, precision: Precision, choose: Choose) -> Partition:
    most_inputs = gpu.max_arguments - 2  # a launch also takes its result, and perhaps partial ones

    def fused(graph: Graph, reasons: dict[Value, FusionRefusal] | None = None) -> list[FusionGroup]:
        # Every block of a packed product reads all of its input, so a norm before it is a launch anyway.
        groups = fuse(graph, most_inputs, reasons, take_prologues=[causal_attention])
        return fuse_online_attention(graph, groups, gpu, most_inputs)

    def passes(graph: Graph) -> Partition:
        graph = merge_products(tie_tables(in_floats(graph)))
        graph = split_concatenations(simplify(as_subpixel_convolutions(graph)), most_inputs)
        graph = convert_inputs(graph, fewest_channels=BLOCK // 2)
        if any(node.output.fp16 for node in graph.nodes):
            graph = round_before_fp16(graph, fused(graph))
        reasons: dict[Value, FusionRefusal] = {}
        graph, groups = convert_outputs(graph, fused(graph, reasons))
        refusals = _refusals(groups, reasons)
        layouts = block_channels(graph, groups, block=0)
        groups, layouts = store_in_fp16(groups, layouts, str(precision) if precision in FP16_TYPES else None)
        return Partition(graph, with_online_softmax(groups, gpu), layouts, refusals, has_halos=False)

    only_signed = thread_dot(gpu) and not thread_dot(gpu, ["uint8"])
    return with_inner_graphs(
        passes, on_integer_kernels(graph, Multiplier("int8" if only_signed else "uint8"))
    )


def with_inner_graphs(passes: Callable[[Graph], Partition], graph: Graph) -> Partition:
    """Run the passes on a graph and on the bodies of its branches and loops, whose groups come last."""
    inner = {id(body): with_inner_graphs(passes, body) for region in graph.regions for body in region.bodies}
    effects = [
        replace(x, bodies=tuple(inner[id(body)].graph for body in x.bodies))
        if isinstance(x, ControlRegion)
        else x
        for x in graph.effects
    ]
    outer = passes(replace(graph, effects=effects))
    parts = [outer, *inner.values()]
    return replace(
        outer,
        groups=[group for part in parts for group in part.groups],
        layouts={value: layout for part in parts for value, layout in part.layouts.items()},
        layers={value: layer for part in parts for value, layer in part.layers.items()},
        refusals=tuple(refusal for part in parts for refusal in part.refusals),
    )


def _refusals(
    groups: Iterable[FusionGroup], reasons: Mapping[Value, FusionRefusal]
) -> tuple[FusionRefusal, ...]:
    return tuple(reasons.get(group.output, FusionRefusal.LAYOUT) for group in groups)
