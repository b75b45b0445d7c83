"""A node on float16 or bfloat16 tensors is converted in float32, and each of its results is rounded once.

The next such node reads the result from before that rounding. So a model in halves becomes a float32 graph
with casts at its ends, which every pass and every schedule already serves. But if a later node needs the
rounded value, all get it.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import defs, helper, shape_inference
from onnx.checker import ValidationError

from tilewright import ops
from tilewright.errors import ExpressionError, UnsupportedError
from tilewright.frontend.onnx.node import Item, OnnxNode
from tilewright.frontend.onnx.tensors import TYPE_CODES, type_name
from tilewright.graph.graph import Graph, Node, Value, needs
from tilewright.graph.precision import rounded_alike
from tilewright.graph.simplify import without_dead_nodes
from tilewright.ir.expr import FLOATS, FP16_TYPES, LOW_BIT_TYPES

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
        _types(node.proto, inputs, node.opset)
        if types & {*FP16_TYPES} and operator not in _TRUE_TYPES
        else []
    )
    if not wanted:
        try:
            return convert(node)
        except ExpressionError:
            for name in types & LOW_BIT_TYPES.keys():
                raise UnsupportedError(f"it is not supported for {name}. Cast that first.") from None
            raise
    exact = operator in _DISCONTINUOUS or not set(wanted) <= {*FLOATS}
    node.replace_inputs(
        [
            _widened(node.graph, x, exact) if isinstance(x, Value) and x.dtype in FP16_TYPES else x
            for x in inputs
        ]
    )
    return [
        _rounded(node.graph, x, dtype)
        if isinstance(x, Value) and x.dtype in FLOATS and dtype in FP16_TYPES
        else x
        for x, dtype in zip(convert(node), wanted)
    ]


def round_for_all_readers(model: Graph) -> None:
    """Where the model goes on to use a rounded half, all of that half's readers get the same."""
    graphs = list(model.nested())
    roundings = [node for graph in graphs for node in graph.nodes if _rounds(node)]
    if not roundings:
        return
    live = [without_dead_nodes(graph) for graph in graphs]
    used = {value for graph in live for node in graph.nodes for value in node.inputs}
    used.update(value for graph in live for effect in graph.effects for value in needs(effect))
    used.update(value for graph in live[1:] for value in graph.results)
    halves = {node.inputs[0]: node.output.dtype for node in roundings}
    seen = [node.inputs[0] for node in roundings if node.output in used]
    changes = rounded_alike([node for graph in live for node in graph.nodes], halves, seen)
    for graph in graphs:
        graph.nodes = graph.replacing(changes).nodes


def _rounds(node: Node) -> bool:
    return node.op is ops.cast and node.output.wide is node.inputs[0]


def _widened(graph: Graph, x: Value, exact: bool) -> Value:
    if x.wide is not None and not exact:
        return x.wide
    wide = graph.apply(ops.cast, x, dtype="float32")
    wide.name, wide.fp16 = x.name, x.dtype == "float16"
    if x.wide is None and wide.data is not None:  # any other belongs to one region of the graph
        x.wide = wide
    return wide


def _rounded(graph: Graph, x: Value, dtype: str) -> Value:
    rounded = graph.apply(ops.cast, x, dtype=dtype)
    # A constant is folded before all its readers are known, so it keeps no more than its type holds.
    if x.dtype == "float32" and (x.data is None or np.array_equal(x.data, np.asarray(rounded.data))):
        rounded.wide, x.fp16 = x, dtype == "float16"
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
    half = next(dtype for dtype in types.values() if dtype in FP16_TYPES)
    return [type_name(codes[name]) if codes.get(name) else half for name in node.output]
