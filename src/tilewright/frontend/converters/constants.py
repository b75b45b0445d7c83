"""Operators that make a tensor from constants and sizes."""

import math

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.node import Converter, OnnxNode
from tilewright.frontend.tensors import array_of
from tilewright.graph.graph import Value
from tilewright.graph.sizes import LARGEST
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, product
from tilewright.ir.term import Term
from tilewright.ops.filling import ramp

_PLAIN_VALUES = {
    "value_float": (AttributeProto.FLOAT, "float32"),
    "value_floats": (AttributeProto.FLOATS, "float32"),
    "value_int": (AttributeProto.INT, "int64"),
    "value_ints": (AttributeProto.INTS, "int64"),
}


def constant(node: OnnxNode) -> Value:
    for name, (kind, dtype) in _PLAIN_VALUES.items():
        if node.has(name):
            return Value.of(np.array(node.attribute(name, kind), dtype))
    if node.has("value_string") or node.has("value_strings"):
        raise UnsupportedError("text constants are not supported.")
    if node.has("sparse_value"):
        return Value.of(array_of(node.attribute("sparse_value", AttributeProto.SPARSE_TENSOR), "its value"))
    return Value.of(array_of(node.attribute("value", AttributeProto.TENSOR), "its value"))


def constant_of_shape(node: OnnxNode) -> Value:
    sizes, fill = node.sizes(0), np.zeros((), "float32")
    if node.has("value"):
        fill = array_of(node.attribute("value", AttributeProto.TENSOR), "its value")
    if fill.size != 1:
        raise ModelError(f"cannot fill the shape {list(sizes)} with a value of shape {list(fill.shape)}.")
    sizes = node.graph.extents(sizes, f"cannot fill the shape {list(sizes)}, which has a negative size.")
    return node.apply(ops.broadcast_to, Value.of(fill.reshape(())), shape=sizes)


def shape(node: OnnxNode) -> Value:
    sizes = node.input().shape
    return node.graph.from_sizes(sizes[node.integer("start", 0) : node.integer("end", len(sizes))])


def size(node: OnnxNode) -> Value:
    return node.graph.from_sizes([product(node.input().shape)], shape=())


def arange(node: OnnxNode) -> Value:
    graph, arguments = node.graph, [node.scalar(position) for position in range(3)]
    node.ignore("stash_type")  # it applies only to 16-bit floats
    wide = "float64" if arguments[0].dtype in FLOATS else "int64"
    start, limit, delta = (graph.scalars(value)[0].astype(wide) for value in arguments)
    if wide == "int64":
        ends, count = delta != 0, _whole_steps(start, limit, delta)
    else:
        count = te.ceil((limit - start) / delta)
        ends = (abs(count) < math.inf) & (abs(delta) < math.inf)
    graph.require(ends, "the range has no end: its step is 0, or one of its numbers is not finite.")
    length = graph.size_of(te.maximum(count.astype("int64"), 0), node.proto.output[0])
    return node.apply(ramp, arguments[0], arguments[2], count=length)


def _whole_steps(start: Term, limit: Term, delta: Term) -> Term:
    if all(isinstance(n.expr, Index) and abs(n.expr.offset) < LARGEST for n in (start, limit, delta)):
        return te.select(delta < 0, -((limit - start) // -delta), -((start - limit) // delta))
    # Large numbers, and those from data, may lie further apart than an int64 can say.
    low, high = te.select(delta < 0, limit, start), te.select(delta < 0, start, limit)
    span, stride = high.astype("uint64") - low.astype("uint64"), abs(delta).astype("uint64")
    return te.select(low < high, te.minimum((span - 1) // stride + 1, LARGEST).astype("int64"), 0)


CONVERTERS: dict[str, Converter] = {
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Range": arange,
    "Shape": shape,
    "Size": size,
}
