"""Convert a node on float16 or bfloat16 in float32, by the rules of `graph/precision.py`."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import onnx
from onnx import defs, helper, shape_inference
from onnx.checker import ValidationError

from tilewright.errors import ExpressionError, UnsupportedError
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.tensors import TYPE_CODES, type_name
from tilewright.graph.graph import Value
from tilewright.graph.items import Item, mapped
from tilewright.graph.precision import rounded, widened
from tilewright.ir.expr import FLOATS, FP16_TYPES, LOW_BIT_TYPES

# These depend on the very type, or read so little of a large table that widening it would be a waste.
_TRUE_TYPES = {"BitCast", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Gather", "Shape", "Size"}
_TRUE_TYPES |= {"RandomUniformLike"}  # rounding a wider number could reach the end of the range
# For these, as for any with a result that is not a float, the last bit can change the answer outright.
_DISCONTINUOUS = {"Ceil", "Floor", "Mod", "Round", "Sign"}


def in_single_precision(node: OnnxNode, convert: Callable[[OnnxNode], Sequence[Item]]) -> Sequence[Item]:
    operator, types = node.proto.op_type, {x.dtype for x in node.items if isinstance(x, Value)}
    is_widened = types.intersection(FP16_TYPES) and operator not in _TRUE_TYPES
    wanted = _types(node.proto, node.items, node.opset) if is_widened else []
    if not wanted:
        try:
            return convert(node)
        except ExpressionError:
            for name in types & LOW_BIT_TYPES.keys():
                raise UnsupportedError(f"it is not supported for {name}. Cast that first.") from None
            raise
    exact = operator in _DISCONTINUOUS or not set(wanted) <= {*FLOATS}
    node.items = [widened(node.graph, x, exact) if isinstance(x, Value) else x for x in node.items]
    return [mapped(x, partial(rounded, node.graph, dtype=t)) for x, t in zip(convert(node), wanted)]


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
