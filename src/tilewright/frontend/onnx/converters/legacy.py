"""Operators that ONNX tried and dropped, or that ONNX Runtime had first. Old files still use them."""

import numpy as np
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.onnx.converters import constants, elementwise, indexing, sampling
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.graph.sizes import term
from tilewright.ir.index import size
from tilewright.ops.movement import strided_slice


def affine(node: OnnxNode) -> Value:
    x = node.floats()
    return node.apply(ops.add, _scaled(node, x, "alpha"), scalar(node.number("beta", 0), x))


def image_scaler(node: OnnxNode) -> Value:
    x, bias = node.floats(), node.attribute("bias", AttributeProto.FLOATS, ())
    if len(x.shape) != 4:
        raise ModelError(f"it takes a batch of images, not {list(x.shape)}.")
    if not bias:
        return _scaled(node, x, "scale")
    x = node.graph.conform(x, (x.shape[0], len(bias), *x.shape[2:]))
    return node.apply(ops.add, _scaled(node, x, "scale"), Value.of(np.array(bias, x.dtype).reshape(-1, 1, 1)))


def crop(node: OnnxNode) -> Value:
    x, border, scale = node.input(), node.integers("border"), node.integers("scale", ())
    if len(x.shape) != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError(
            f"cannot crop {list(x.shape)} by the border {list(border)} and the scale {list(scale)}."
        )
    left, top, right, bottom = border
    message = f"the border {list(border)} and the scale {list(scale)} do not fit {list(x.shape)}."
    sides = node.graph.extents(
        scale or (size(x.shape[2] - top - bottom), size(x.shape[3] - left - right)), message
    )
    for start, n, whole in zip((top, left), sides, x.shape[2:]):
        node.graph.require(term(start + n) <= whole, message)
    return node.apply(
        strided_slice, x, starts=(0, 0, top, left), steps=(1,) * 4, shape=(*x.shape[:2], *sides)
    )


def _between_scales(op: Operator) -> Converter:
    return lambda node: _scaled(node, node.apply(op, _scaled(node, node.floats(), "beta")), "alpha")


def _scaled(node: OnnxNode, x: Value, attribute: str) -> Value:
    return node.apply(ops.mul, x, scalar(node.number(attribute, 1), x))


def _as_in(opset: int, convert: Converter) -> Converter:
    def converted(node: OnnxNode) -> Value:
        node.opset = opset
        result = convert(node)
        assert isinstance(result, Value)
        return result

    return converted


def pad(node: OnnxNode) -> Value:
    return indexing.pad(
        node.with_inputs(node.input(), node.apply(ops.reshape, node.input(1), shape=-1), node.optional(2))
    )


def arange(node: OnnxNode) -> Value:
    start = node.input(0)
    return constants.arange(node.with_inputs(start, node.input(1), node.optional(2) or scalar(1, start)))


CONVERTERS: dict[str, Converter] = {
    "Affine": affine,
    "Crop": crop,
    "DynamicSlice": _as_in(10, indexing.strided_slice),
    "ImageScaler": image_scaler,
    "MemcpyFromHost": elementwise.identity,
    "MemcpyToHost": elementwise.identity,
    "ParametricSoftplus": _between_scales(ops.softplus),
    "Scale": lambda node: _scaled(node, node.floats(), "scale"),
    "ScaledTanh": _between_scales(ops.tanh),
    "com.microsoft.ExpandDims": lambda node: node.apply(
        ops.expand_dims, node.input(), axes=node.constant_scalar(1)
    ),
    "com.microsoft.GatherND": indexing.gather_nd,
    "com.microsoft.GridSample": _as_in(16, sampling.CONVERTERS["GridSample"]),
    "com.microsoft.Pad": _as_in(11, pad),
    "com.microsoft.Range": arange,
    "com.microsoft.Trilu": indexing.trilu,
}
