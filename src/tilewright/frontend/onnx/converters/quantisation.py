"""Quantisation, and the products of quantised tensors."""

import math

import ml_dtypes
import numpy as np

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters import windows
from tilewright.frontend.onnx.converters.elementwise import converted, stretchable
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.graph.quantised import BYTES
from tilewright.ir.expr import FLOATS, LOW_BIT_TYPES
from tilewright.ir.index import ceil_div
from tilewright.ops.arguments import replaced
from tilewright.ops.block_formats import FORMATS, dequantise_blocks
from tilewright.ops.quantisation import byte_range, dequantise, quantise, recentre, spread_blocks

_WORDS = (*BYTES, "int16", "uint16")


def quantize_linear(node: OnnxNode) -> Value:
    x, (scale, zero) = node.input(), _parameters(node)
    dtype = _type(node, "output_dtype", zero.dtype if zero else "uint8")
    if zero and zero.dtype != dtype:
        raise ModelError(f"its zero point is {zero.dtype}, but its output_dtype is {dtype}.")
    precision = _type(node, "precision", scale.dtype if scale.dtype in FLOATS else "float32")
    ratio = node.apply(ops.div, _cast(node, x, precision), _cast(node, scale, precision))
    if dtype in LOW_BIT_TYPES and "int" not in dtype:
        ratio = _cast(node, ratio, "float32")
        if zero:
            ratio = node.apply(ops.add, ratio, _cast(node, zero, "float32"))
        return converted(node, ratio, dtype)
    node.ignore("saturate")  # it applies only to floats
    if dtype not in (*_WORDS, *LOW_BIT_TYPES):
        raise UnsupportedError(f"it cannot give {dtype}.")
    ratio = _cast(node, node.apply(ops.rint, ratio) if precision == "float64" else ratio, "float32")
    held = "int8" if dtype in LOW_BIT_TYPES else dtype
    q = node.apply(quantise, ratio, _cast(node, zero or _zero(held), held))
    if dtype in LOW_BIT_TYPES:
        limits = ml_dtypes.iinfo(np.dtype(dtype))
        q = node.apply(ops.minimum, node.apply(ops.maximum, q, scalar(limits.min, q)), scalar(limits.max, q))
    return _cast(node, q, dtype)


def dequantize_linear(node: OnnxNode) -> Value:
    q, (scale, zero) = node.input(), _parameters(node)
    dtype = _type(node, "output_dtype", scale.dtype if scale.dtype in FLOATS else "float32")
    if zero and zero.dtype != q.dtype:
        raise ModelError(f"its zero point is {zero.dtype}, but its input is {q.dtype}.")
    scale = _cast(node, scale, "float64" if dtype == "float64" else "float32")
    if q.dtype in LOW_BIT_TYPES and "int" not in q.dtype:
        x = _cast(node, q, scale.dtype)
        x = node.apply(ops.sub, x, _cast(node, zero, scale.dtype)) if zero else x
        return _cast(node, node.apply(ops.mul, x, scale), dtype)
    if q.dtype not in (*_WORDS, *LOW_BIT_TYPES, "int32"):
        raise UnsupportedError(f"it cannot take {q.dtype}.")
    held = "int8" if q.dtype in LOW_BIT_TYPES else q.dtype
    x = node.apply(dequantise, _cast(node, q, held), scale, _cast(node, zero or _zero(held), held))
    if x.data is not None and scale.data is not None and held in BYTES:
        x.step = scale.data.ravel()
    return _cast(node, x, dtype)


def dequantize_packed(node: OnnxNode) -> Value:
    x, shape = node.input(), node.integers("shape")
    if not node.has("format"):
        raise ModelError("the attribute 'format' is missing.")
    name = node.choice("format", *(f"gguf:{name}" for name in FORMATS)).removeprefix("gguf:")
    numbers, nbytes = FORMATS[name].numbers, FORMATS[name].nbytes
    if (x.dtype, len(x.shape)) != ("uint8", 1) or not shape or min(shape) < 0 or shape[-1] % numbers:
        raise ModelError(
            f"{x.dtype}{list(x.shape)} is not the bytes of {list(shape)} in blocks of {numbers}."
        )
    count = math.prod(shape) // numbers
    blocks = node.apply(ops.reshape, node.graph.conform(x, [count * nbytes]), shape=(count, nbytes))
    y = node.apply(ops.reshape, node.apply(dequantise_blocks, blocks, format=name), shape=shape)
    return _cast(node, y, _type(node, "output_dtype", "float32"))


def dynamic_quantize_linear(node: OnnxNode) -> list[Value]:
    return dynamically_quantised(node.graph, _cast(node, node.floats(), "float32"))


def dynamically_quantised(graph: Graph, x: Value) -> list[Value]:
    """The bytes, their scale and their zero point."""
    pair = graph.apply(byte_range, x)
    scale, zero = (graph.apply(ops.take, pair, axis=0, position=at) for at in (0, 1))
    zero = graph.apply(ops.cast, zero, dtype="uint8")
    return [graph.apply(quantise, graph.apply(ops.div, x, scale), zero), scale, zero]


def conv_integer(node: OnnxNode) -> Value:
    return windows.conv(node.with_inputs(centred(node, 0, 2, 1), centred(node, 1, 3, 0)))


def qlinear_matmul(node: OnnxNode) -> Value:
    a, b = centred(node, 0, 2, -2), centred(node, 3, 5, -1)
    scale = node.apply(ops.mul, along(node, node.floats(1), a, -2), along(node, node.floats(4), b, -1))
    return requantised(node, node.apply(ops.matmul, a, b), scale, 6)


def qlinear_conv(node: OnnxNode) -> Value:
    sums = windows.conv(node.with_inputs(centred(node, 0, 2, 1), centred(node, 3, 5, 0), node.optional(8)))
    scale = node.apply(ops.mul, single(node, 1), along(node, node.floats(4), sums, 1))
    return requantised(node, sums, scale, 6)


def centred(node: OnnxNode, position: int, zero_position: int, axis: int) -> Value:
    """An input of bytes, less its zero point, as int32."""
    q = node.input(position)
    if q.dtype not in BYTES:
        raise UnsupportedError(f"it is supported for uint8 and int8, not for {q.dtype}.")
    zero = node.optional(zero_position) or _zero(q.dtype)
    if zero.dtype != q.dtype:
        raise ModelError(f"a zero point is {zero.dtype}, but its tensor is {q.dtype}.")
    return node.apply(recentre, q, along(node, zero, q, axis), dtype="int32")


def requantised(node: OnnxNode, sums: Value, scale: Value, position: int) -> Value:
    """Sums whose step is `scale`, under the scale at `position` and the zero point after it."""
    ratio = node.apply(ops.div, scale, single(node, position))
    steps = node.apply(dequantise, sums, _cast(node, ratio, "float32"), _zero("int32"))
    return node.apply(quantise, steps, byte_zero(node, position + 1, node.input().dtype))


def byte_zero(node: OnnxNode, position: int, default_type: str) -> Value:
    zero = single(node, position) if node.optional(position) else _zero(default_type)
    if zero.dtype not in BYTES:
        raise UnsupportedError(f"it is supported for uint8 and int8, not for {zero.dtype}.")
    return zero


def single(node: OnnxNode, position: int) -> Value:
    x = node.input(position)
    if any(n != 1 for n in x.shape):
        raise ModelError(f"its input {position} must be one value, not {list(x.shape)}.")
    return node.apply(ops.reshape, x, shape=())


def along(node: OnnxNode, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point, shaped to broadcast with `x`. A list of them lies along `axis`."""
    if all(n == 1 for n in parameter.shape):
        return node.apply(ops.reshape, parameter, shape=())
    if (data := parameter.data) is not None and data.size and (data == data.flat[0]).all():
        return Value.of(np.array(data.flat[0]))
    if len(parameter.shape) > 1:
        return parameter
    if not -len(x.shape) <= axis < len(x.shape):
        raise ModelError(
            f"{parameter.shape[0]} scales or zero points do not fit a tensor of {list(x.shape)}."
        )
    parameter = stretchable(node, parameter, (x.shape[axis],), "a scale or zero point")
    return node.apply(ops.reshape, parameter, shape=(x.shape[axis], *[1] * len(x.shape[axis:][1:])))


def _parameters(node: OnnxNode) -> tuple[Value, Value | None]:
    """The scale and zero point, whether of the tensor, of an axis or of blocks along one."""
    x, block, axis = node.input(), node.integer("block_size", 0), node.integer("axis", 1)

    def fitted(parameter: Value) -> Value:
        if all(n == 1 for n in parameter.shape) or (len(parameter.shape) == 1 and not block):
            return along(node, parameter, x, axis)
        if block < 1 or len(parameter.shape) != len(x.shape):
            raise ModelError(
                f"scales {list(parameter.shape)} with blocks of {block} do not fit {list(x.shape)}."
            )
        blocked = node.axis(x, 1)
        length = x.shape[blocked]
        parameter = node.graph.conform(parameter, replaced(x.shape, blocked, ceil_div(length, block)))
        return node.apply(spread_blocks, parameter, axis=blocked, block=block, length=length)

    zero = node.optional(2)
    return fitted(node.input(1)), zero and fitted(zero)


def _type(node: OnnxNode, attribute: str, default: str) -> str:
    return node.element_type(attribute, subject=f"its {attribute}") if node.integer(attribute, 0) else default


def _cast(node: OnnxNode, x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else node.apply(ops.cast, x, dtype=dtype)


def _zero(dtype: str) -> Value:
    return Value.of(np.zeros((), dtype))


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": conv_integer,
    "DequantizePacked": dequantize_packed,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": lambda node: node.apply(ops.matmul, centred(node, 0, 2, -2), centred(node, 1, 3, -1)),
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": qlinear_matmul,
    "QuantizeLinear": quantize_linear,
}
