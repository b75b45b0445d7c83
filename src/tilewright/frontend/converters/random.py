"""The random operators. Their numbers follow from the seed, the node, the run and the trips of any loops."""

import struct
from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.frontend.tensors import supported_type, type_name
from tilewright.graph.graph import Value
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size
from tilewright.ops import random, scans
from tilewright.runtime.program import RUN_NUMBER

Draw = Callable[[OnnxNode, tuple[Size, ...], str], Value]


def uniform(node: OnnxNode, shape: tuple[Size, ...], dtype: str) -> Value:
    low, high = node.number("low", 0), node.number("high", 1)
    return node.apply(random.uniform, _key(node), shape=shape, dtype=dtype, low=low, high=high)


def normal(node: OnnxNode, shape: tuple[Size, ...], dtype: str) -> Value:
    mean, scale = node.number("mean", 0), node.number("scale", 1)
    return node.apply(random.normal, _key(node), shape=shape, dtype=dtype, mean=mean, scale=scale)


def drawn(node: OnnxNode, draw: Draw, like: bool) -> Value:
    shape, default = (node.input().shape, node.input().dtype) if like else (node.integers("shape"), "float32")
    if (dtype := _dtype(node, default)) not in FLOATS:
        raise ModelError(f"it draws floats, not {dtype}. Set the attribute 'dtype'.")
    return draw(node, shape, dtype)


def bernoulli(node: OnnxNode) -> Value:
    chances = _widened(node, node.floats())
    fractions = node.apply(random.uniform, _key(node), shape=chances.shape, dtype=chances.dtype)
    return node.apply(
        ops.cast, node.apply(ops.less, fractions, chances), dtype=_dtype(node, node.input().dtype)
    )


def multinomial(node: OnnxNode) -> Value:
    logits, samples = _widened(node, node.floats()), node.integer("sample_size", 1)
    if len(logits.shape) != 2:
        raise ModelError(f"it takes (batch, classes), not {list(logits.shape)}.")
    node.graph.require_natural(logits.shape[1] - 1, "there must be a class to draw.")
    totals = node.apply(scans.scan, node.apply(ops.softmax, logits), axis=1)
    fractions = node.apply(random.uniform, _key(node), shape=(logits.shape[0], samples), dtype=logits.dtype)
    return node.apply(
        ops.cast, node.apply(random.search_rows, totals, fractions), dtype=_dtype(node, "int32")
    )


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
    if (run := next((value for value in graph.inputs if value.name == RUN_NUMBER), None)) is None:
        graph.inputs.append(run := Value(RUN_NUMBER, (), "int64"))
    graph.draws += 1
    (seed,) = struct.unpack(
        "<I", struct.pack("<f", node.number("seed", 0) if whole_seed is None else whole_seed)
    )
    return node.apply(random.derive_key, run, counters=(seed, graph.draws, *node.graph.steps))


def _dtype(node: OnnxNode, default: str) -> str:
    return supported_type(type_name(node.integer("dtype")), "its result") if node.has("dtype") else default


def _widened(node: OnnxNode, x: Value) -> Value:
    return x if x.dtype == "float64" else node.apply(ops.cast, x, dtype="float32")


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": bernoulli,
    "Dropout": dropout,
    "Multinomial": multinomial,
    "RandomNormal": partial(drawn, draw=normal, like=False),
    "RandomNormalLike": partial(drawn, draw=normal, like=True),
    "RandomUniform": partial(drawn, draw=uniform, like=False),
    "RandomUniformLike": partial(drawn, draw=uniform, like=True),
}
