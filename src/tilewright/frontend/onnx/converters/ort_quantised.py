"""What ONNX Runtime's quantisers write beyond the standard: dequantise, compute, quantise."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters import quantisation, recurrent, windows
from tilewright.frontend.onnx.converters.ort_fusions import biased, channels_first, channels_last
from tilewright.frontend.onnx.converters.quantisation import along, byte_zero, centred, requantised, single
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Operator, Value
from tilewright.ops import robust
from tilewright.ops.quantisation import dequantise, quantise

# The sixteen numbers of each of bitsandbytes' types.
_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def binary(op: Operator, node: OnnxNode) -> Value:
    return _quantised(node, node.apply(op, _real(node, 0), _real(node, 3)), 6)


def unary(compute: Callable[[OnnxNode, Value], Value], node: OnnxNode) -> Value:
    return _quantised(node, compute(node, _real(node, 0)), 3)


def pool(convert: Converter, node: OnnxNode, x: Value) -> Value:
    last = node.flag("channels_last")
    y = convert(node.with_inputs(channels_first(node, x) if last else x))
    assert isinstance(y, Value)
    return channels_last(node, y) if last else y


def conv(node: OnnxNode) -> Value:
    if not node.flag("channels_last"):
        return quantisation.qlinear_conv(node)
    others = map(node.optional, range(1, 9))
    return channels_last(
        node, quantisation.qlinear_conv(node.with_inputs(channels_first(node, node.input()), *others))
    )


def reduce_mean(node: OnnxNode, x: Value) -> Value:
    return node.apply(robust.reduce_mean, x, axes=node.integers("axes"), keepdims=node.flag("keepdims", True))


def leaky_relu(node: OnnxNode, x: Value) -> Value:
    return node.apply(ops.leaky_relu, x, alpha=node.number("alpha", 0.01))


def softmax(node: OnnxNode, x: Value) -> Value:
    axis = node.axis(x, -1)
    if node.integer("opset") >= 13:
        return node.apply(ops.softmax, x, axes=axis)
    rows = node.apply(ops.reshape, x, shape=(*x.shape[:axis], -1))
    return node.apply(ops.reshape, node.apply(ops.softmax, rows, axes=axis), shape=x.shape)


def concat(node: OnnxNode) -> Value:
    parts = [_real(node, position) for position in range(2, max(len(node.proto.input), 3), 3)]
    return _quantised(node, node.apply(ops.concat, *parts, axis=node.axis(parts[0])), 0)


def where(node: OnnxNode) -> Value:
    return _quantised(node, node.apply(ops.where, node.input(), _real(node, 1), _real(node, 4)), 7)


def gemm(node: OnnxNode) -> Value:
    swapped = node.flag("transB")
    a, b = centred(node, 0, 2, 0), centred(node, 3, 5, 0 if swapped else 1)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ModelError(f"it multiplies two matrices, not {a.shape} and {b.shape}.")
    a = node.apply(ops.transpose, a, perm=(1, 0)) if node.flag("transA") else a
    sums = node.apply(ops.matmul, a, node.apply(ops.transpose, b, perm=(1, 0)) if swapped else b)
    if bias := node.optional(6):
        sums = node.apply(ops.add, sums, bias)
    scale = node.apply(ops.mul, single(node, 1), scalar(node.number("alpha", 1), node.floats(1)))
    scale = node.apply(ops.mul, scale, along(node, node.floats(4), sums, 1))
    if node.optional(7):
        return requantised(node, sums, scale, 7)
    return node.apply(dequantise, sums, scale, scalar(0, sums))


def matmul_integer_to_float(node: OnnxNode) -> Value:
    """The optimiser may leave the two scales in either order, so a list of them is always the columns'."""
    a, b = centred(node, 0, 4, -2), centred(node, 1, 5, -1)
    scale = node.apply(ops.mul, *(along(node, node.floats(at), b, -1) for at in (2, 3)))
    sums = node.apply(ops.matmul, a, b)
    return biased(node, node.apply(dequantise, sums, scale, scalar(0, sums)), 6)


def dynamic_quantize_matmul(node: OnnxNode) -> Value:
    a, scale, zero = quantisation.dynamic_quantize_linear(node)
    rest = node.input(1), scale, node.input(2), zero, node.optional(3), node.optional(4)
    return matmul_integer_to_float(node.with_inputs(a, *rest))


def matmul_bnb4(node: OnnxNode) -> Value:
    """The weights are (outputs, depth) with the high bits first, in blocks that may cross rows."""
    node.ignore("training_mode")
    x, depth, outputs, block = node.floats(), node.integer("K"), node.integer("N"), node.integer("block_size")
    if (kind := node.integer("quant_type")) not in (0, 1) or block < 1:
        raise ModelError(
            f"it takes a quant_type of 0 or 1 and a positive block_size, not {kind} and {block}."
        )
    if not node.flag("transB", True):
        raise UnsupportedError("transB=0, which is for training, is not supported.")
    packed, count = node.constant(1).ravel(), outputs * depth
    codes = np.stack([packed >> 4, packed & 15], axis=1).ravel()[:count]
    scales = np.repeat(node.constant(2).ravel().astype(x.dtype), block)[:count]
    weights = (np.array(_NF4 if kind else _FP4, x.dtype)[codes] * scales).reshape(outputs, depth)
    return node.apply(ops.matmul, x, Value.of(weights.T, node.input(1).name))


def dynamic_quantize_lstm(node: OnnxNode) -> list[Value]:
    """In floats, on the numbers that the bytes stand for. The weights are (directions, inputs, gates)."""

    def weights(position: int, scales: int) -> Value:
        q = node.input(position)
        scale, zero = (
            node.apply(ops.reshape, node.input(at), shape=(*q.shape[:1], 1, -1))
            for at in (scales, scales + 1)
        )
        return node.apply(ops.transpose, node.apply(dequantise, q, scale, zero), perm=(0, 2, 1))

    def rounded(graph: Graph, x: Value) -> Value:
        return graph.apply(dequantise, *quantisation.dynamically_quantised(graph, x))

    rest = map(node.optional, range(3, 8))
    return recurrent.lstm(node.with_inputs(node.input(), weights(1, 8), weights(2, 10), *rest), rounded)


def _real(node: OnnxNode, position: int) -> Value:
    q = node.input(position)
    return node.apply(dequantise, q, single(node, position + 1), byte_zero(node, position + 2, q.dtype))


def _quantised(node: OnnxNode, x: Value, position: int) -> Value:
    zero = byte_zero(node, position + 1, node.input().dtype)
    return node.apply(quantise, node.apply(ops.div, x, single(node, position)), zero)


_NAMED: dict[str, Converter] = {
    "DequantizeLinear": quantisation.dequantize_linear,
    "DynamicQuantizeLSTM": dynamic_quantize_lstm,
    "DynamicQuantizeMatMul": dynamic_quantize_matmul,
    "MatMulBnb4": matmul_bnb4,
    "MatMulIntegerToFloat": matmul_integer_to_float,
    "QGemm": gemm,
    "QLinearAdd": partial(binary, ops.add),
    "QLinearAveragePool": partial(unary, partial(pool, windows.CONVERTERS["AveragePool"])),
    "QLinearConcat": concat,
    "QLinearConv": conv,
    "QLinearGlobalAveragePool": partial(unary, partial(pool, windows.CONVERTERS["GlobalAveragePool"])),
    "QLinearLeakyRelu": partial(unary, leaky_relu),
    "QLinearMul": partial(binary, ops.mul),
    "QLinearReduceMean": partial(unary, reduce_mean),
    "QLinearSigmoid": partial(unary, lambda node, x: node.apply(ops.sigmoid, x)),
    "QLinearSoftmax": partial(unary, softmax),
    "QLinearWhere": where,
    "QuantizeLinear": quantisation.quantize_linear,
}

CONVERTERS = {f"com.microsoft.{name}": converter for name, converter in _NAMED.items()}
