"""Activation functions. Each keeps NaN. As in their definitions, an infinity times a gate of 0 is NaN too."""

import math

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import TensorOrNumber, pointwise, unary_operator
from tilewright.ops.elementwise import expm1, log1p


def _sigmoid(v: Term) -> Term:
    return 1 / (1 + te.exp(-v))


def _softplus(v: Term) -> Term:
    return te.maximum(v, 0) + log1p(te.exp(-abs(v)))


relu = unary_operator("relu", lambda v: te.maximum(v, 0))
sigmoid = unary_operator("sigmoid", _sigmoid)
hard_swish = unary_operator("hard_swish", lambda v: v * te.clamp(v * (1 / 6) + 0.5, 0, 1))
softplus = unary_operator("softplus", _softplus)
softsign = unary_operator("softsign", lambda v: v / (1 + abs(v)))
mish = unary_operator("mish", lambda v: v * te.tanh(_softplus(v)))
gelu = unary_operator("gelu", lambda v: 0.5 * v * (1 + te.erf(v * math.sqrt(0.5))))


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return pointwise("leaky_relu", lambda v: te.select(v < 0, v * alpha, v), x)


def prelu(x: Tensor, slope: TensorOrNumber) -> Tensor:
    return pointwise("prelu", lambda v, s: te.select(v < 0, v * s, v), x, slope)


def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    """As ONNX defines it, NaN is not above the threshold and gives 0."""
    return pointwise("thresholded_relu", lambda v: te.select(v > alpha, v, 0), x)


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pointwise("elu", lambda v: te.select(v < 0, alpha * expm1(v), v), x)


def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return pointwise("selu", lambda v: gamma * te.select(v < 0, alpha * expm1(v), v), x)


def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pointwise("celu", lambda v: te.select(v < 0, alpha * expm1(v / alpha), v), x)


def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pointwise("swish", lambda v: v * _sigmoid(alpha * v), x)


def affine(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return pointwise("affine", lambda v: alpha * v + beta, x)


def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return pointwise("scaled_tanh", lambda v: alpha * te.tanh(beta * v), x)


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return pointwise("hard_sigmoid", lambda v: te.clamp(alpha * v + beta, 0, 1), x)


def gelu_tanh(x: Tensor) -> Tensor:
    scale = math.sqrt(2 / math.pi)
    return pointwise("gelu_tanh", lambda v: 0.5 * v * (1 + te.tanh(scale * v * (1 + 0.044715 * v * v))), x)


def shrink(x: Tensor, *, bias: float, limit: float) -> Tensor:
    return pointwise(
        "shrink", lambda v: te.select(v < -limit, v + bias, te.select(v > limit, v - bias, 0)), x
    )
