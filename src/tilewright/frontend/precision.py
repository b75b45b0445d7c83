"""A node on float16 or bfloat16 tensors is converted in float32, and each of its results is rounded once.

The next such node reads the result from before that rounding. So a model in halves becomes a float32 graph
with casts at its ends, which every pass and every schedule already serves. But if any reader needs the
rounded value, all get it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import defs, helper, shape_inference
from onnx.checker import ValidationError

from tilewright import ops
from tilewright.errors import ExpressionError, UnsupportedError
from tilewright.frontend.node import Item, OnnxNode
from tilewright.frontend.tensors import TYPE_CODES, type_name
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.precision import cast_to
from tilewright.graph.simplify import without_dead_nodes
from tilewright.ir.expr import FLOATS, HALVES, TINY, Load, Op
from tilewright.ir.node import Expr
from tilewright.ir.stage import Reduction, Tensor, stages_behind

# These depend on the very type, or read so little of a large table that widening it would be a waste.
_TRUE_TYPES = {"BitCast", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Gather", "Shape", "Size"}
_TRUE_TYPES |= {"RandomUniformLike"}  # rounding a wider number could reach the end of the range
# For these, as for any with a result that is not a float, the last bit can change the answer outright.
_DISCONTINUOUS = {"Ceil", "Floor", "Mod", "Round", "Sign"}


def in_single_precision(
    node: OnnxNode, inputs: Sequence[Item], convert: Callable[[OnnxNode], Sequence[Item]]
) -> Sequence[Item]:
    operator, types = node.proto.op_type, {x.dtype for x in inputs if isinstance(x, Value)}
    wanted = (
        _types(node.proto, inputs, node.opset) if types & {*HALVES} and operator not in _TRUE_TYPES else []
    )
    if not wanted:
        try:
            return convert(node)
        except ExpressionError:
            for name in types & TINY.keys():
                raise UnsupportedError(f"it is not supported for {name}. Cast that first.") from None
            raise
    exact = operator in _DISCONTINUOUS or not set(wanted) <= {*FLOATS}
    node.replace_inputs(
        [_widened(node.graph, x, exact) if isinstance(x, Value) and x.dtype in HALVES else x for x in inputs]
    )
    return [
        _rounded(node.graph, x, dtype)
        if isinstance(x, Value) and x.dtype in FLOATS and dtype in HALVES
        else x
        for x, dtype in zip(convert(node), wanted)
    ]


def round_for_all_readers(model: Graph) -> None:
    """Where one reader of a half sees it rounded, let the others too, or `s - min(s)` could be negative.

    Some operators hand on their inputs' very values, so whoever rounds the result rounds those.
    """
    graphs = list(model.nested())
    if not (halves := {n.inputs[0]: n.output.dtype for g in graphs for n in g.nodes if _rounds(n)}):
        return
    live = [without_dead_nodes(graph) for graph in graphs]
    makers = {node.output: node for graph in live for node in graph.nodes}
    readers = Counter(value for node in makers.values() for value in set(node.inputs))
    seen_rounded = {node.inputs[0] for node in makers.values() if _rounds(node)}
    pending = list(seen_rounded)
    while pending:
        if maker := makers.get(pending.pop()):
            pending += (handed_on := _handed_on(maker) - seen_rounded)
            seen_rounded |= handed_on
    for graph in graphs:
        nodes = []
        for node in graph.nodes:
            value = node.output
            if value in seen_rounded and value in halves and readers[value] > 1:
                raw, narrow = replace(value), Value(value.name, value.shape, halves[value])
                nodes += [replace(node, output=raw), cast_to(raw, narrow), cast_to(narrow, value)]
            else:
                nodes.append(node)
        graph.nodes = nodes


def _rounds(node: Node) -> bool:
    return node.op is ops.cast and node.output.wide is node.inputs[0]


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


def _widened(graph: Graph, x: Value, exact: bool) -> Value:
    if x.wide is not None and not exact:
        return x.wide
    wide = graph.apply(ops.cast, x, dtype="float32")
    wide.name, wide.half = x.name, x.dtype == "float16"
    if x.wide is None and wide.data is not None:  # any other belongs to one region of the graph
        x.wide = wide
    return wide


def _rounded(graph: Graph, x: Value, dtype: str) -> Value:
    rounded = graph.apply(ops.cast, x, dtype=dtype)
    # A constant is folded before all its readers are known, so it keeps no more than its type holds.
    if x.dtype == "float32" and (x.data is None or np.array_equal(x.data, np.asarray(rounded.data))):
        rounded.wide, x.half = x, dtype == "float16"
    return rounded


def _types(node: onnx.NodeProto, inputs: Sequence[Item], opset: int) -> list[str]:
    """Of the results, or none at all for an operator that only hands on tensors, such as If.

    Where ONNX does not say, as for another domain, a float result is taken to be like the inputs.
    """
    types = {name: x.dtype for name, x in zip(node.input, inputs) if isinstance(x, Value)}
    found: dict[str, onnx.TypeProto] = {}
    with contextlib.suppress(defs.SchemaError, ValidationError, shape_inference.InferenceError, KeyError):
        schema = defs.get_schema(node.op_type, opset, "" if node.domain == "ai.onnx" else node.domain)
        allowed = [name for constraint in schema.type_constraints for name in constraint.allowed_type_strs]
        if any(a.HasField("g") for a in node.attribute) or not all(t.startswith("tensor") for t in allowed):
            return []
        given = {name: helper.make_tensor_type_proto(TYPE_CODES[t], None) for name, t in types.items()}
        found = shape_inference.infer_node_outputs(schema, node, given)
    codes = {name: result.tensor_type.elem_type for name, result in found.items()}
    half = next(dtype for dtype in types.values() if dtype in HALVES)
    return [type_name(codes[name]) if codes.get(name) else half for name in node.output]
