"""A node on float16 or bfloat16 tensors is converted in float32, and each of its results is rounded once.

The next such node reads the result from before that rounding. So a model in halves becomes a float32 graph
with casts at its ends, which every pass and every schedule already serves.
"""

from collections.abc import Callable, Sequence

import onnx
from onnx import defs, helper, shape_inference

from tilewright import ops
from tilewright.errors import ExpressionError, UnsupportedError
from tilewright.frontend.node import Item, OnnxNode
from tilewright.frontend.tensors import TYPE_CODES, type_name
from tilewright.graph.graph import Graph, Value
from tilewright.ir.expr import FLOATS, HALVES, TINY

# These depend on the very type, or read so little of a large table that widening it would be a waste.
_TRUE_TYPES = {"BitCast", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Gather", "Shape", "Size"}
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
    exact = operator in _DISCONTINUOUS or not set(wanted) <= {*FLOATS, ""}
    node.replace_inputs(
        [_widened(node.graph, x, exact) if isinstance(x, Value) and x.dtype in HALVES else x for x in inputs]
    )
    return [
        _rounded(node.graph, x, dtype) if isinstance(x, Value) and dtype in HALVES else x
        for x, dtype in zip(convert(node), wanted)
    ]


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
    if x.dtype == "float32":
        rounded.wide, x.half = x, dtype == "float16"
    return rounded


def _types(node: onnx.NodeProto, inputs: Sequence[Item], opset: int) -> list[str]:
    """Of the results, or none at all for an operator that only hands on tensors, such as If."""
    tensors = {name: x for name, x in zip(node.input, inputs) if isinstance(x, Value)}
    half = next(x.dtype for x in tensors.values() if x.dtype in HALVES)
    try:
        schema = defs.get_schema(node.op_type, opset, "" if node.domain == "ai.onnx" else node.domain)
    except defs.SchemaError:
        return [half] * len(node.output)
    allowed = [name for constraint in schema.type_constraints for name in constraint.allowed_type_strs]
    if any(a.HasField("g") for a in node.attribute) or not all(name.startswith("tensor") for name in allowed):
        return []
    # Every operator that takes a half takes float16, but many do not yet list bfloat16.
    codes = {name: TYPE_CODES["float16" if x.dtype == half else x.dtype] for name, x in tensors.items()}
    try:
        given = {name: helper.make_tensor_type_proto(code, None) for name, code in codes.items()}
        found = shape_inference.infer_node_outputs(schema, node, given)
    except (onnx.checker.ValidationError, shape_inference.InferenceError, KeyError):
        found = {}
    names = [
        type_name(found[out].tensor_type.elem_type) if out in found else half * bool(out)
        for out in node.output
    ]
    return [half if name in ("float16", "undefined") else name for name in names]
