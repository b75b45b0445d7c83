"""Cast and CastLike."""

from tilewright import ops
from tilewright.frontend.node import Converter, OnnxNode
from tilewright.frontend.tensors import supported_type, type_name
from tilewright.graph.graph import Value
from tilewright.ops.narrowing import POWERS_OF_TWO, power_of_two, saturating_cast


def converted(node: OnnxNode, x: Value, dtype: str) -> Value:
    """By the node's `saturate` and `round_mode`, which apply only to 8-bit floats."""
    saturate, rounding = node.flag("saturate", True), node.choice("round_mode", "up", "down", "nearest")
    if dtype == POWERS_OF_TWO:
        return node.apply(power_of_two, x, rounding=rounding, saturate=saturate)
    if dtype.startswith("float8") and saturate:
        return node.apply(saturating_cast, x, dtype=dtype, infinities=node.opset >= 24 or "uz" not in dtype)
    return node.apply(ops.cast, x, dtype=dtype)


def cast(node: OnnxNode) -> Value:
    return converted(node, node.input(), supported_type(type_name(node.integer("to")), "its result"))


def cast_like(node: OnnxNode) -> Value:
    return converted(node, node.input(0), node.input(1).dtype)


CONVERTERS: dict[str, Converter] = {"Cast": cast, "CastLike": cast_like}
