"""Operators that make a tensor from constants, sizes or a seed."""

import math
import struct
from functools import partial

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.frontend.onnx.tensors import array_of
from tilewright.graph.graph import Operator, Value
from tilewright.graph.sizes import LARGEST
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, product
from tilewright.ir.term import Term
from tilewright.ops import random, reductions
from tilewright.ops.movement import ramp
from tilewright.runtime.program import RUN_NUMBER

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


# The random operators. Their numbers follow from the seed, the node, the run and the trips of any loops.


def drawn(node: OnnxNode, op: Operator, like: bool, **defaults: float) -> Value:
    shape, default = (node.input().shape, node.input().dtype) if like else (node.integers("shape"), "float32")
    dtype = node.element_type("dtype", default)
    if dtype not in FLOATS:
        raise ModelError(f"it draws floats, not {dtype}. Set the attribute 'dtype'.")
    numbers = {name: node.number(name, value) for name, value in defaults.items()}
    return node.apply(op, _key(node), shape=shape, dtype=dtype, **numbers)


def bernoulli(node: OnnxNode) -> Value:
    chances = _widened(node, node.floats())
    fractions = node.apply(random.uniform, _key(node), shape=chances.shape, dtype=chances.dtype)
    hits = node.apply(ops.less, fractions, chances)
    return node.apply(ops.cast, hits, dtype=node.element_type("dtype", node.input().dtype))


def multinomial(node: OnnxNode) -> Value:
    logits, samples = _widened(node, node.floats()), node.integer("sample_size", 1)
    if len(logits.shape) != 2:
        raise ModelError(f"it takes (batch, classes), not {list(logits.shape)}.")
    node.graph.require_natural(logits.shape[1] - 1, "there must be a class to draw.")
    totals = node.apply(reductions.scan, node.apply(ops.softmax, logits), axis=1)
    fractions = node.apply(random.uniform, _key(node), shape=(logits.shape[0], samples), dtype=logits.dtype)
    classes = node.apply(random.search_rows, totals, fractions)
    return node.apply(ops.cast, classes, dtype=node.element_type("dtype", "int32"))


def dropout(node: OnnxNode) -> list[Value]:
    node.ignore("ratio", "seed")
    x, given = node.input(), node.optional(1)
    if node.opset < 12:  # what the mask holds outside training was not yet specified
        return [x]
    if node.optional(2) is None or not node.constant_scalar(2):
        return [x, node.apply(ops.broadcast_to, Value.of(np.array(True)), shape=x.shape)]
    ratio = scalar(0.5, x) if given is None else node.apply(ops.cast, node.scalar(1), dtype=x.dtype)
    key = _key(node, node.integer("seed", 0))
    kept = node.apply(ops.less_equal, ratio, node.apply(random.uniform, key, shape=x.shape, dtype=x.dtype))
    scaled = node.apply(ops.div, x, node.apply(ops.sub, scalar(1, x), ratio))
    return [node.apply(ops.where, kept, scaled, scalar(0, x)), kept]


def _key(node: OnnxNode, whole_seed: int | None = None) -> Value:
    graph = node.graph.root
    run = next((value for value in graph.inputs if value.name == RUN_NUMBER), None)
    if run is None:
        run = Value(RUN_NUMBER, (), "int64")
        graph.inputs.append(run)
    graph.draws += 1
    seed = node.number("seed", 0) if whole_seed is None else whole_seed
    (bits,) = struct.unpack("<I", struct.pack("<f", seed))
    return node.apply(random.derive_key, run, counters=(bits, graph.draws, *node.graph.steps))


def _widened(node: OnnxNode, x: Value) -> Value:
    return x if x.dtype == "float64" else node.apply(ops.cast, x, dtype="float32")


CONVERTERS: dict[str, Converter] = {
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Range": arange,
    "Shape": shape,
    "Size": lambda node: node.graph.from_sizes([product(node.input().shape)], shape=()),
    "Bernoulli": bernoulli,
    "Dropout": dropout,
    "Multinomial": multinomial,
    "RandomNormal": partial(drawn, op=random.normal, like=False, mean=0, scale=1),
    "RandomNormalLike": partial(drawn, op=random.normal, like=True, mean=0, scale=1),
    "RandomUniform": partial(drawn, op=random.uniform, like=False, low=0, high=1),
    "RandomUniformLike": partial(drawn, op=random.uniform, like=True, low=0, high=1),
}
