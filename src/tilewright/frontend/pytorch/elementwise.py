"""Arithmetic, comparisons and activations, with PyTorch's promotion of types. Also new tensors."""

import math
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.frontend.pytorch.aten import Number
from tilewright.frontend.pytorch.node import AtenNode, Converter, Operand
from tilewright.graph.graph import Value
from tilewright.graph.precision import rounded
from tilewright.ir.expr import FLOATS
from tilewright.ir.term import Term
from tilewright.ops.elementwise import reinterpret
from tilewright.ops.movement import ramp

_SAME_NAMES = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg"
_SAME_NAMES += " Reciprocal Relu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_OTHER_NAMES = {
    "bitwise_and": "And",
    "bitwise_not": "Not",
    "bitwise_or": "Or",
    "bitwise_xor": "Xor",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "maximum": "Max",
    "minimum": "Min",
    "mul": "Mul",
    "remainder": "Mod",
    "round.default": "Round",
}
_ON_BOOL = {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And", "Abs": "Identity", "Sign": "Identity"}
_COMPARISONS = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}


def promoted(operator: str, node: AtenNode, *operands: Operand, **attributes: Any) -> Value:
    operator = _ON_BOOL.get(operator, operator) if node.dtype == "bool" else operator
    return node.onnx(operator, *map(node.tensor, operands), **attributes)


def _sum(operator: str, node: AtenNode, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return promoted(operator, node, a, b if alpha == 1 else promoted("Mul", node, b, alpha))


def _compared(op: Any, node: AtenNode, a: Operand, b: Operand) -> Value:
    dtype = "uint8" if node.call.operand_type == "bool" else node.call.operand_type
    return node.graph.apply(op, node.exactly(a, dtype), node.exactly(b, dtype))


def _divide(node: AtenNode, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "floor":
        quotient = promoted("Div", node, a, b)
        return _truncate(node, node.exactly(quotient, node.result.dtype)) if rounding_mode else quotient
    # As Python does it, since the floor of a rounded quotient can be one too many.
    exact = promoted("Div", node, promoted("Sub", node, a, promoted("Mod", node, a, b)), b)
    if node.dtype not in FLOATS:
        return exact
    return node.onnx(
        "Where", node.onnx("IsNaN", exact), promoted("Div", node, a, b), node.onnx("Round", exact)
    )


def _truncate(node: AtenNode, x: Value) -> Value:
    if x.dtype not in FLOATS:
        return x
    is_negative = node.onnx("Less", x, node.tensor(0))
    return node.onnx("Where", is_negative, node.onnx("Ceil", x), node.onnx("Floor", x))


def _power(node: AtenNode, x: Operand, exponent: Operand) -> Value:
    if exponent == -0.5:
        return _inverse_root(node, x)
    return promoted("Pow", node, x, exponent)


def _inverse_root(node: AtenNode, x: Operand) -> Value:
    return node.onnx("Reciprocal", promoted("Sqrt", node, x))


def _logarithm(base: int, node: AtenNode, x: Value) -> Value:
    """In float64, so that a whole power gives a whole number."""
    natural = node.onnx("Log", node.tensor(x, "float64"))
    return node.onnx("Div", natural, node.tensor(math.log(base), "float64"))


def _angle(node: AtenNode, y: Value, x: Value) -> Value:
    def is_below_zero(v: Value) -> Value:  # as -0 is
        return node.onnx("Less", promoted("Add", node, v, promoted("Reciprocal", node, v)), node.tensor(0))

    rise, run = (promoted("Abs", node, v) for v in (y, x))
    level = node.onnx("Where", node.onnx("Equal", rise, node.tensor(0)), rise, node.tensor(math.pi / 4))
    acute = node.onnx(
        "Where", node.onnx("Equal", rise, run), level, node.onnx("Atan", node.onnx("Div", rise, run))
    )
    size = node.onnx("Where", is_below_zero(x), promoted("Sub", node, math.pi, acute), acute)
    return node.onnx("Where", is_below_zero(y), node.onnx("Neg", size), size)


def _clamp(node: AtenNode, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else promoted("Max", node, x, low)
    return x if high is None else promoted("Min", node, x, high)


def _where(node: AtenNode, test: Value, a: Operand, b: Operand) -> Value:
    return node.onnx("Where", node.tensor(test, "bool"), node.tensor(a), node.tensor(b))


def _tested(operator: str, node: AtenNode, x: Value) -> Value:
    return node.onnx(operator, x) if x.dtype in FLOATS else _filled(node, 0)


def _converted(node: AtenNode, x: Value, *_: object) -> Value:
    """A float32 that a model casts down and straight up again is really rounded."""
    return node.tensor(x, node.result.dtype)


def _filled(node: AtenNode, value: Operand) -> Value:
    return node.expanded(node.tensor(value), node.shape)


def _range(node: AtenNode, start: Operand, step: Operand) -> Value:
    wide = "float64" if node.dtype in FLOATS else "int64"
    return node.graph.apply(ramp, node.tensor(start, wide), node.tensor(step, wide), count=node.shape[0])


def _drawn(operator: str, node: AtenNode, *_: object, generator: None = None) -> Value:
    return node.onnx(operator, node.expanded(node.tensor(0, node.result.dtype), node.shape))


def _item(node: AtenNode, x: Value) -> None:
    """Gives a value to the symbol that stands for the Python number."""
    (number,) = node.call.results
    if isinstance(number, Number) and number.formula.is_Symbol:
        (found,) = node.graph.scalars(node.reshaped(node.tensor(x, number.dtype), ()))
        if number.dtype == "int64":
            node.symbols.learn(number.formula, node.graph.integer_of(found, node.call.name))
        else:
            node.symbols.known[number.formula] = found


def _asserted(node: AtenNode, holds: Value | Term | bool, message: str = "an assertion failed") -> None:
    if isinstance(holds, Value):
        node.graph.check(node.onnx("Not", node.reshaped(node.tensor(holds, "bool"), ())), message)
    else:
        node.graph.require(holds, message)


def _copied(node: AtenNode, _: Value, source: Operand, non_blocking: bool = False) -> Value:
    return rounded(node.graph, _filled(node, source), node.result.dtype)


CONVERTERS: dict[str, Converter] = {
    **{name.lower(): partial(promoted, name) for name in _SAME_NAMES.split()},
    **{ours: partial(promoted, theirs) for ours, theirs in _OTHER_NAMES.items()},
    **{name: partial(_compared, op) for name, op in _COMPARISONS.items()},
    "add": partial(_sum, "Add"),
    "sub": partial(_sum, "Sub"),
    **dict.fromkeys(("div", "true_divide"), _divide),
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "fmod": partial(promoted, "Mod", fmod=1),
    "pow": _power,
    "rsqrt": _inverse_root,
    "exp2": lambda node, x: promoted("Pow", node, 2, x),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "erfc": lambda node, x: node.onnx(
        "Sub", node.tensor(1, "float64"), node.onnx("Erf", node.tensor(x, "float64"))
    ),
    "atan2": _angle,
    "trunc": _truncate,
    "clamp": _clamp,
    "where.self": _where,
    "isnan": partial(_tested, "IsNaN"),
    "isinf": partial(_tested, "IsInf"),
    "bitwise_left_shift": partial(promoted, "BitShift", direction="LEFT"),
    "bitwise_right_shift": partial(promoted, "BitShift", direction="RIGHT"),
    "gelu": lambda node, x, approximate: node.onnx("Gelu", x, approximate=approximate),
    "leaky_relu": lambda node, x, slope: node.onnx("LeakyRelu", x, alpha=float(slope)),
    "hardswish": partial(promoted, "HardSwish"),
    "_to_copy": _converted,
    "prims.convert_element_type": _converted,
    "view.dtype": lambda node, x, dtype: node.graph.apply(reinterpret, x, dtype=dtype),
    "copy": _copied,
    "fill": lambda node, _, value: _filled(node, value),
    "full": lambda node, _, value: _filled(node, value),
    "full_like": lambda node, _, value: _filled(node, value),
    "scalar_tensor": _filled,
    **dict.fromkeys(
        ("empty", "empty_strided", "empty_permuted", "empty_like"), lambda node, *_: _filled(node, 0)
    ),
    "arange.default": lambda node, end: _range(node, 0, 1),
    "arange.start": lambda node, start, end: _range(node, start, 1),
    "arange.start_step": lambda node, start, end, step: _range(node, start, step),
    "prims.iota": lambda node, length, start, step: _range(node, start, step),
    **dict.fromkeys(("rand.default", "rand_like.default"), partial(_drawn, "RandomUniformLike")),
    **dict.fromkeys(("randn.default", "randn_like.default"), partial(_drawn, "RandomNormalLike")),
    "_local_scalar_dense": _item,
    "item": _item,
    "_assert_async": _asserted,
    "_assert_scalar": _asserted,
    "_assert_tensor_metadata": lambda node, *_: None,
}
