"""A model's halves are computed in float32. Where one is rounded, what it may be compared with must be too.

Otherwise `s - min(s)` could be negative, as when only the minimum goes through a cast.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.ir.expr import Load, Op
from tilewright.ir.node import Expr
from tilewright.ir.stage import Reduction, Tensor, stages_behind


def rounded_alike(
    nodes: Sequence[Node], halves: Mapping[Value, str], seen: Iterable[Value]
) -> dict[Node, list[Node]]:
    """Replacements for some nodes, given the values that someone has `seen` rounded.

    `halves` has the type that the model gives each float32 that stands for a half.
    """
    makers, readers = {node.output: node for node in nodes}, Graph(nodes=list(nodes)).readers()
    behind, pending = set[Value](), list(seen)
    while pending:  # whoever rounds a value rounds those that were only handed on to it
        if (value := pending.pop()) not in behind:
            behind.add(value)
            pending += _handed_on(makers[value]) if value in makers else ()
    rounded = {value for value in behind if value in halves and len(readers.get(value, ())) > 1}
    exact, pending = set[Value](), list(rounded)
    while pending:  # and no node mixes a rounded value with one that is not
        if (value := pending.pop()) not in exact:
            exact.add(value)
            for reader in readers.get(value, ()):
                beside = [x for x in reader.inputs if x in halves and x not in exact]
                rounded.update(beside)
                pending += [*beside, reader.output] if value in _handed_on(reader) else beside
    return {node: _rounding(node, halves[node.output]) for node in nodes if node.output in rounded}


def cast_to(value: Value, result: Value) -> Node:
    return Node(ops.cast, (value,), {"dtype": result.dtype}, result)


def _rounding(node: Node, dtype: str) -> list[Node]:
    value = node.output
    raw, narrow = replace(value), Value(value.name, value.shape, dtype)
    return [replace(node, output=raw), cast_to(raw, narrow), cast_to(narrow, value)]


def _handed_on(node: Node) -> set[Value]:
    """The inputs whose elements may come out as they went in, but for their sign."""
    tensors, result = node.definition
    found: set[Expr] = set()
    pending = list(result.stage.values if result.stage else ())
    stages = stages_behind([result], tensors)
    pending += [x for stage in stages if stage.procedure for x in stage.loads]
    merged: dict[Expr, Reduction] = {
        total: stage.reduction
        for stage in stages
        if stage.reduction and all(_picks(x) for x in stage.reduction.reducer.merged)
        for total in stage.reduction.totals
    }
    while pending:
        if (expr := pending.pop()) in found or expr.dtype != "float32":
            continue
        found.add(expr)
        if isinstance(expr, Load) and isinstance(expr.array, Tensor) and expr.array.stage:
            pending += expr.array.stage.values
        elif expr in merged:
            pending += merged[expr].terms
        elif _picks(expr):
            pending += expr.args
    read = {expr.array for expr in found if isinstance(expr, Load)}
    return {value for value, tensor in zip(node.inputs, tensors) if tensor in read}


def _picks(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in ("select", "mux", "min", "max", "neg", "abs")
