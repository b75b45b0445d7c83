"""Arithmetic, logic, activations and casts."""

from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.graph.items import Item
from tilewright.graph.sizes import term
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size
from tilewright.ops import activations, elementwise, robust
from tilewright.ops.elementwise import POWERS_OF_TWO, power_of_two, saturating_cast
from tilewright.ops.normalisation import log_of_exponentials


def _direct(op: Operator, arity: int = 1) -> Converter:
    return lambda node: node.apply(op, *map(node.input, range(arity)))


def _of_floats(op: Operator, **defaults: float) -> Converter:
    """A function of one float, whose attributes have the same names in ONNX and in `ops`."""
    return lambda node: node.apply(op, node.floats(), **{k: node.number(k, v) for k, v in defaults.items()})


def _odd(op: Operator, node: OnnxNode) -> Value:
    """A function of one float that keeps the sign of a zero."""
    x = node.floats()
    return node.apply(ops.where, node.apply(ops.equal, x, scalar(0, x)), x, node.apply(op, x))


def on_reals(node: OnnxNode, op: Operator, /, *others: Value, **attrs: Any) -> Value:
    """A function of the first input that is computed in floats. For integers, the fraction is dropped."""
    x = node.input()
    real = x if x.dtype in FLOATS else node.apply(ops.cast, x, dtype="float64")
    return node.apply(ops.cast, node.apply(op, real, *others, **attrs), dtype=x.dtype)


def _variadic(op: Operator) -> Converter:
    return lambda node: reduce(partial(node.apply, op), node.inputs())


def identity(node: OnnxNode) -> list[Item]:
    """It also hands on a sequence or an optional."""
    if not any(node.proto.input):
        raise ModelError("input 0 is missing.")
    return [node.anything()]


def mean(node: OnnxNode) -> Value:
    total = reduce(partial(node.apply, ops.add), node.inputs())
    return node.apply(ops.div, total, scalar(len(node.inputs()), node.floats()))


def sign(node: OnnxNode) -> Value:
    y = node.apply(ops.sign, node.input())
    return node.apply(ops.add, y, scalar(0, y)) if y.dtype in FLOATS else y  # which takes -0 to 0


def power(node: OnnxNode) -> Value:
    x, exponent = node.input(0), node.input(1)
    if exponent.data is not None and exponent.data.size == 1:
        number, is_float = exponent.data.item(), x.dtype in FLOATS
        if number in (1, 2, 3) or (is_float and number in (0.5, -1)):
            x = node.apply(ops.reshape, x, shape=(*[1] * (len(exponent.shape) - len(x.shape)), *x.shape))
            if number in (0.5, -1):
                return node.apply(elementwise.half_power if number == 0.5 else ops.reciprocal, x)
            return reduce(partial(node.apply, ops.mul), [x] * int(number))
    if x.dtype == exponent.dtype:
        return node.apply(ops.power, x, exponent)
    if x.dtype not in FLOATS and exponent.dtype in FLOATS:
        return node.apply(elementwise.real_power, x, exponent)
    wide = "float64" if x.dtype in FLOATS else "int64"
    result = node.apply(ops.power, *(node.apply(ops.cast, v, dtype=wide) for v in (x, exponent)))
    return node.apply(ops.cast, result, dtype=x.dtype)


def clip(node: OnnxNode) -> Value:
    x = node.input()
    # The maximum comes first: where the bounds cross, the upper one wins.
    for position, name, op, side in ((1, "min", ops.maximum, -1), (2, "max", ops.minimum, 1)):
        if node.opset >= 11:
            bound = node.optional(position)
        else:
            bound = scalar(node.number(name, side * float(np.finfo("float32").max)), node.floats())
        if bound is not None:
            x = node.apply(op, x, node.apply(ops.reshape, bound, shape=()))
    return x


def prelu(node: OnnxNode) -> Value:
    x = node.input(0)
    return node.apply(ops.prelu, x, stretchable(node, node.input(1), x.shape, "a slope"))


def stretchable(node: OnnxNode, x: Value, shape: tuple[Size, ...], what: str) -> Value:
    """`x`, checked to broadcast to `shape` without changing it."""
    message = f"{what} of shape {x.shape} does not broadcast to {shape}."
    if len(x.shape) > len(shape):
        raise ModelError(message)
    for n, m in zip(x.shape[::-1], shape[::-1]):
        if isinstance(n, int) and n != 1:
            node.graph.require_equal(n, m, message)
        elif n not in (1, m):
            node.graph.require((term(n) == m) | (term(n) == 1), message)
    return node.graph.stretch(x, shape)


def gelu(node: OnnxNode) -> Value:
    exact = node.choice("approximate", "none", "tanh") == "none"
    return node.apply(ops.gelu if exact else ops.gelu_tanh, node.floats())


def shrink(node: OnnxNode) -> Value:
    return on_reals(node, activations.shrink, bias=node.number("bias", 0), limit=node.number("lambd", 0.5))


def bit_shift(node: OnnxNode) -> Value:
    if not node.has("direction"):
        raise ModelError("the attribute 'direction' is missing.")
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return node.apply(elementwise.shift, node.input(0), node.input(1), left=left)


def is_inf(node: OnnxNode) -> Value:
    negative, positive = node.flag("detect_negative", True), node.flag("detect_positive", True)
    return node.apply(ops.is_inf, node.floats(), negative=negative, positive=positive)


def _rounding(op: Operator) -> Converter:
    return lambda node: node.apply(op, node.input()) if node.input().dtype in FLOATS else node.input()


def log(node: OnnxNode) -> Value:
    """The logarithm of a sum of exponentials, as in a log-softmax that is spelt out, keeps small terms."""
    x, makers = node.floats(), {made.output: made for made in node.graph.nodes}
    total = makers.get(x)
    if total and total.op is ops.reduce_sum:
        terms = makers.get(total.inputs[0])
        if terms and terms.op is ops.exp:
            return node.apply(log_of_exponentials, *terms.inputs, **total.attrs)
    return node.apply(ops.log, x)


def converted(node: OnnxNode, x: Value, dtype: str) -> Value:
    """A cast, by the node's `saturate` and `round_mode`, which apply only to 8-bit floats."""
    saturate, rounding = node.flag("saturate", True), node.choice("round_mode", "up", "down", "nearest")
    if dtype == POWERS_OF_TWO:
        return node.apply(power_of_two, x, rounding=rounding, saturate=saturate)
    if dtype.startswith("float8") and saturate:
        return node.apply(saturating_cast, x, dtype=dtype, infinities=node.opset >= 24 or "uz" not in dtype)
    return node.apply(ops.cast, x, dtype=dtype)


CONVERTERS: dict[str, Converter] = {
    "Abs": _direct(ops.absolute),
    "Acos": _of_floats(ops.acos),
    "Acosh": _of_floats(ops.acosh),
    "Add": _direct(ops.add, 2),
    "And": _direct(ops.bitwise_and, 2),
    "Asin": partial(_odd, ops.asin),
    "Asinh": partial(_odd, ops.asinh),
    "Atan": partial(_odd, ops.atan),
    "Atanh": partial(_odd, ops.atanh),
    "BitCast": lambda node: node.apply(elementwise.reinterpret, node.input(), dtype=node.element_type("to")),
    "BitShift": bit_shift,
    "BitwiseAnd": _direct(ops.bitwise_and, 2),
    "BitwiseNot": _direct(ops.bitwise_not),
    "BitwiseOr": _direct(ops.bitwise_or, 2),
    "BitwiseXor": _direct(ops.bitwise_xor, 2),
    "Cast": lambda node: converted(node, node.input(), node.element_type("to")),
    "CastLike": lambda node: converted(node, node.input(0), node.input(1).dtype),
    "Ceil": _rounding(ops.ceil),
    "Celu": _of_floats(ops.celu, alpha=1),
    "Clip": clip,
    "Cos": _of_floats(ops.cos),
    "Cosh": _of_floats(ops.cosh),
    "Div": _direct(ops.div, 2),
    "Elu": _of_floats(ops.elu, alpha=1),
    "Equal": _direct(ops.equal, 2),
    "Erf": lambda node: on_reals(node, ops.erf),
    "Exp": _of_floats(ops.exp),
    "Expm1": _of_floats(elementwise.exp_minus_one),
    "Floor": _rounding(ops.floor),
    "Gelu": gelu,
    "Greater": _direct(ops.greater, 2),
    "GreaterOrEqual": _direct(ops.greater_equal, 2),
    "HardSigmoid": _of_floats(ops.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _of_floats(ops.hard_swish),
    "Identity": identity,
    "IsInf": is_inf,
    "IsNaN": _of_floats(ops.is_nan),
    "LeakyRelu": _of_floats(ops.leaky_relu, alpha=0.01),
    "Less": _direct(ops.less, 2),
    "LessOrEqual": _direct(ops.less_equal, 2),
    "Log": log,
    "Log1p": _of_floats(elementwise.log_one_plus),
    "Max": _variadic(ops.maximum),
    "Mean": mean,
    "Min": _variadic(ops.minimum),
    "Mish": _of_floats(ops.mish),
    "Mod": lambda node: node.apply(ops.fmod if node.flag("fmod") else ops.mod, node.input(0), node.input(1)),
    "Mul": _direct(ops.mul, 2),
    "Neg": _direct(ops.negative),
    "Not": _direct(ops.bitwise_not),
    "Or": _direct(ops.bitwise_or, 2),
    "Pow": power,
    "PRelu": prelu,
    "Reciprocal": _of_floats(ops.reciprocal),
    "Relu": _direct(ops.relu),
    "Round": _rounding(ops.rint),
    "Selu": _of_floats(ops.selu, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875),
    "Shrink": shrink,
    "Sigmoid": _of_floats(robust.sigmoid),
    "Sign": sign,
    "Sin": _of_floats(ops.sin),
    "Sinh": _of_floats(ops.sinh),
    "Softplus": _of_floats(ops.softplus),
    "Softsign": _of_floats(ops.softsign),
    "Sqrt": _of_floats(ops.sqrt),
    "Sub": _direct(ops.sub, 2),
    "Sum": _variadic(ops.add),
    "Swish": _of_floats(ops.swish, alpha=1),
    "Tan": _of_floats(ops.tan),
    "Tanh": _of_floats(ops.tanh),
    "ThresholdedRelu": _of_floats(activations.thresholded_relu, alpha=1),
    "Where": _direct(ops.where, 3),
    "Xor": _direct(ops.bitwise_xor, 2),
}
