"""16-bit floats as storage. All arithmetic, and so every sum, stays in float32.

A front end computes a model's own 16-bit nodes through `widened` and `rounded`. The next such node reads the
result from before its rounding, so the model becomes a float32 graph with casts at its ends. But where a
rounded value is used, whatever it may be compared with is rounded too. Otherwise `s - min(s)` could be
negative, if only the minimum went through a cast.

`store_in_fp16` is a pass for GPUs. It takes only what an anchor reads, and what goes from one anchor's
epilogue to another's. Masks, scores and the inputs of norms would lose the most and save the least.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright import ops
from tilewright.graph.fusion import traits_of
from tilewright.graph.graph import Graph, Node, Value, needs, reachable
from tilewright.graph.group import FusionGroup
from tilewright.graph.simplify import without_dead_nodes
from tilewright.ir.expr import FLOATS, FP16_TYPES, Load, Op
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr
from tilewright.ir.stage import Reduction, Tensor, stages_behind
from tilewright.ops.attention import causal_attention
from tilewright.ops.packed import packed_matmul


def widened(graph: Graph, x: Value, exact: bool) -> Value:
    """An operand, in float32 if it has 16 bits. Unless `exact`, it is the value from before its rounding."""
    if x.dtype not in FP16_TYPES:
        return x
    if x.wide is not None and not exact:
        return x.wide
    wide = graph.apply(ops.cast, x, dtype="float32")
    wide.name, wide.fp16 = x.name, x.dtype == "float16"
    if x.wide is None and wide.data is not None:  # any other belongs to one region of the graph
        x.wide = wide
    return wide


def rounded(graph: Graph, x: Value, dtype: str) -> Value:
    """A result of `widened` operands, back in the 16-bit float that the model gives it, if it does."""
    if x.dtype not in FLOATS or dtype not in FP16_TYPES:
        return x
    narrow = graph.apply(ops.cast, x, dtype=dtype)
    # A constant is folded before all its readers are known, so it keeps no more than its type holds.
    if x.dtype == "float32" and (x.data is None or np.array_equal(x.data, np.asarray(narrow.data))):
        narrow.wide, x.fp16 = x, dtype == "float16"
    return narrow


def round_for_all_readers(model: Graph) -> None:
    """Once the graph is whole: where the model uses a rounded value, all of its readers get the same."""
    graphs = list(model.nested())
    roundings = [node for graph in graphs for node in graph.nodes if _rounds(node)]
    if not roundings:
        return
    live = [without_dead_nodes(graph) for graph in graphs]
    used = {value for graph in live for node in graph.nodes for value in node.inputs}
    used.update(value for graph in live for effect in graph.effects for value in needs(effect))
    used.update(value for graph in live[1:] for value in graph.results)
    declared = {node.inputs[0]: node.output.dtype for node in roundings}
    seen = [node.inputs[0] for node in roundings if node.output in used]
    changes = _rounded_alike([node for graph in live for node in graph.nodes], declared, seen)
    for graph in graphs:
        graph.nodes = graph.replacing(changes).nodes


def _rounds(node: Node) -> bool:
    return node.op is ops.cast and node.output.wide is node.inputs[0]


def _rounded_alike(
    nodes: Sequence[Node], fp16: Mapping[Value, str], seen: Iterable[Value]
) -> dict[Node, list[Node]]:
    """Replacements for some nodes, given the values that someone has `seen` rounded.

    `fp16` has the type that the model gives each float32 that stands for a 16-bit float.
    """
    makers, readers = {node.output: node for node in nodes}, Graph(nodes=list(nodes)).readers()
    # Whoever rounds a value rounds those that were only handed on to it.
    behind = reachable(seen, lambda value: _handed_on(makers[value]) if value in makers else ())
    rounded = {value for value in behind if value in fp16 and len(readers.get(value, ())) > 1}
    exact, pending = set[Value](), list(rounded)
    while pending:  # and no node mixes a rounded value with one that is not
        if (value := pending.pop()) not in exact:
            exact.add(value)
            for reader in readers.get(value, ()):
                beside = [x for x in reader.inputs if x in fp16 and x not in exact]
                rounded.update(beside)
                pending += [*beside, reader.output] if value in _handed_on(reader) else beside
    return {node: _rounding(node, fp16[node.output]) for node in nodes if node.output in rounded}


def _cast_to(value: Value, result: Value) -> Node:
    return Node(ops.cast, (value,), {"dtype": result.dtype}, result)


def _rounding(node: Node, dtype: str) -> list[Node]:
    value = node.output
    raw, narrow = replace(value), Value(value.name, value.shape, dtype)
    return [replace(node, output=raw), _cast_to(raw, narrow), _cast_to(narrow, value)]


def _handed_on(node: Node) -> set[Value]:
    """The inputs whose elements may come out as they went in, but for their sign."""
    tensors, result = node.definition
    stages = stages_behind([result], tensors)
    ends = list(result.stage.values if result.stage else ())
    ends += [x for stage in stages if stage.procedure for x in stage.loads]
    merged: dict[Expr, Reduction] = {
        total: stage.reduction
        for stage in stages
        if stage.reduction and all(_picks(x) for x in stage.reduction.reducer.merged)
        for total in stage.reduction.totals
    }

    def sources(expr: Expr) -> Sequence[Expr]:
        if expr.dtype != "float32":
            return ()
        if isinstance(expr, Load) and isinstance(expr.array, Tensor) and expr.array.stage:
            return expr.array.stage.values
        if expr in merged:
            return merged[expr].terms
        return expr.args if _picks(expr) else ()

    read = {x.array for x in reachable(ends, sources) if isinstance(x, Load) and x.dtype == "float32"}
    return {value for value, tensor in zip(node.inputs, tensors) if tensor in read}


def _picks(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in ("select", "mux", "min", "max", "neg", "abs")


def round_before_fp16(graph: Graph, groups: Sequence[FusionGroup]) -> Graph:
    """Storing one of the model's own fp16 values rounds it, so those that it meets must be rounded too."""
    fp16 = {node.output: "float16" for node in graph.nodes if node.output.fp16}
    stored = [x for group in groups if group.anchor for x in (*_sources(group), group.output) if x in fp16]
    return graph.replacing(_rounded_alike(graph.nodes, fp16, stored)) if stored else graph


def store_in_fp16(
    groups: Sequence[FusionGroup], layouts: Mapping[Value, Layout], everywhere: str | None
) -> tuple[list[FusionGroup], dict[Value, Layout]]:
    """`layouts` has the values that the model stores for itself. Its inputs and outputs keep their types.

    Unless a type is asked for `everywhere`, only what the model itself has as float16 is stored so.
    """
    allowed, dtype = None if everywhere else _declared_fp16(groups), everywhere or "float16"
    anchored = [
        group
        for group in groups
        if group.anchor
        and (allowed is None or allowed.issuperset(_operands(group)))
        and _takes_fp16(group, dtype)
    ]
    rounded = set(anchored)
    sources = {value for group in anchored for value in _sources(group)}
    # Scores with a mask added, on their way to a softmax, would all be minus infinity in a masked row.
    spared = {value for group in groups if group not in rounded for value in group.inputs} - sources
    fp16 = {
        value: _as_fp16(value, dtype)
        for group in anchored
        for value in (*_sources(group), group.output)
        if (value not in spared if allowed is None else value in allowed)
        if value.dtype == "float32" and (value in layouts or (value.data is not None and value.data.size > 1))
    }
    changed = [_converted(group, fp16, dtype if group in rounded else "") for group in groups]
    return changed, {fp16.get(value, value): layout for value, layout in layouts.items()}


def _declared_fp16(groups: Sequence[FusionGroup]) -> set[Value]:
    """Also their copies, and the weights that were folded for a node that reads one."""
    found = set[Value]()
    for group in groups:
        for node in group.nodes:
            found.update(value for value in (*node.inputs, node.output) if value.fp16)
            if not found.intersection(node.inputs):
                continue
            if node is group.anchor:
                found.update(value for value in node.inputs if value.data is not None)
            elif node.output not in found and found.issuperset(node.inputs) and traits_of(node).moves:
                found.add(node.output)
    return found


def _takes_fp16(group: FusionGroup, dtype: str) -> bool:
    """A constant that is too large for the type keeps its anchor in float32."""
    if any(value.dtype != "float32" for value in _operands(group)):
        return False
    constants = [value.data for value in _sources(group) if value.data is not None]
    return all(np.abs(data).max(initial=0) <= float(ml_dtypes.finfo(dtype).max) for data in constants)


def _operands(group: FusionGroup) -> tuple[Value, ...]:
    """What is rounded on its way into the group's main computations, which a mask never is."""
    assert group.anchor
    if group.anchor.op in (causal_attention, packed_matmul):  # whose cache, or matrix, stays as it is stored
        return group.anchor.inputs[:1]
    return (*group.anchor.inputs, *(node.inputs[1] for node in group.chained))


def _sources(group: FusionGroup) -> list[Value]:
    """The group's inputs that reach its operands."""
    needed = set(_operands(group))
    for node in reversed(group.nodes):
        if node.output in needed:
            needed.update(node.inputs)
    return [value for value in group.inputs if value in needed]


def _as_fp16(value: Value, dtype: str) -> Value:
    return Value(value.name, value.shape, dtype, None if value.data is None else value.data.astype(dtype))


def _converted(group: FusionGroup, fp16: Mapping[Value, Value], rounded: str) -> FusionGroup:
    """`rounded` is the type of its operands, unless they stay as they are."""
    sources = _sources(group) if rounded else []
    read = [value for value in group.inputs if value in fp16 and (value.data is None or value in sources)]
    nodes, main = [_cast_to(fp16[value], value) for value in read], []
    for node in group.nodes:
        is_main = node in (group.anchor, *group.chained)
        if rounded and is_main:
            widened = {x: replace(x) for x in node.inputs if x in _operands(group) and x not in read}
            for value, again in widened.items():
                narrow = Value(value.name, value.shape, rounded)
                nodes += [_cast_to(value, narrow), _cast_to(narrow, again)]
            node = replace(node, inputs=tuple(widened.get(value, value) for value in node.inputs))
            if node.op is packed_matmul:
                node = replace(node, attrs={**node.attrs, "rounded": rounded})
        nodes.append(node)
        main += [node] if is_main else []
    if group.output in fp16:
        nodes.append(_cast_to(group.output, fp16[group.output]))
    return FusionGroup(tuple(nodes), main[0] if main else None, fp16=rounded, chained=tuple(main[1:]))
