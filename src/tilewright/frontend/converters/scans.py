"""Running totals, and the operators that keep the elements which a mask marks."""

from functools import partial

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.converters.selection import require_within
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.ops import scans


def cumulative(node: OnnxNode, kind: str) -> Value:
    axis, exclusive, reverse = node.constant_scalar(1), node.flag("exclusive"), node.flag("reverse")
    return node.apply(scans.scan, node.input(), axis=axis, kind=kind, exclusive=exclusive, reverse=reverse)


def log_cum_sum_exp(node: OnnxNode) -> Value:
    return node.apply(scans.scan, node.floats(), axis=node.axis(node.input(), 0), kind="log_sum_exp")


def non_zero(node: OnnxNode) -> Value:
    x = node.input()
    positions = marked_positions(node.graph, node.apply(ops.not_equal, x, scalar(0, x)), "nonzero")
    return node.apply(scans.unravel, positions, shape=x.shape)


def compress(node: OnnxNode) -> Value:
    x, mask = node.input(0), node.input(1)
    if (mask.dtype, len(mask.shape)) != ("bool", 1):
        raise ModelError(f"the condition must be a list of bool, not {mask.dtype}{list(mask.shape)}.")
    x, axis = along_axis_or_flat(node, x)
    positions = marked_positions(node.graph, mask, "kept")
    if node.graph.least(x.shape[axis] - mask.shape[0]) < 0:
        require_within(node, positions, 0, x.shape[axis] - 1, "a position where the condition is true")
    return node.apply(ops.gather, x, positions, axis=axis)


def along_axis_or_flat(node: OnnxNode, x: Value) -> tuple[Value, int]:
    return (x, node.axis(x)) if node.has("axis") else (node.apply(ops.reshape, x, shape=-1), 0)


def marked_positions(graph: Graph, mask: Value, name: str) -> Value:
    """Where a tensor of bool is true, in row-major order. `name` is for their count."""
    flat = graph.apply(ops.reshape, mask, shape=-1)
    count = graph.size_from(graph.apply(scans.count_true, flat), name, most=flat.shape[0])
    if flat.data is not None:  # which would take the interpreter long
        return Value.of(np.flatnonzero(flat.data).astype(np.int64))
    return graph.apply(scans.true_positions, flat, count=count)


CONVERTERS: dict[str, Converter] = {
    "Compress": compress,
    "CumProd": partial(cumulative, kind="product"),
    "CumSum": partial(cumulative, kind="sum"),
    "LogCumSumExp": log_cum_sum_exp,
    "NonZero": non_zero,
}
