"""Operators that put elements in order, keep some of them, or total them as they go."""

from functools import partial

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.graph.sizes import term
from tilewright.ir.index import minimum, product, size
from tilewright.ops import indexing, reductions, sorting
from tilewright.ops.arguments import without


def cumulative(node: OnnxNode, kind: str) -> Value:
    axis, exclusive, reverse = node.constant_scalar(1), node.flag("exclusive"), node.flag("reverse")
    x = node.input()
    return node.apply(reductions.scan, x, axis=axis, kind=kind, exclusive=exclusive, reverse=reverse)


def log_cum_sum_exp(node: OnnxNode) -> Value:
    return node.apply(reductions.scan, node.floats(), axis=node.axis(node.input(), 0), kind="log_sum_exp")


def non_zero(node: OnnxNode) -> Value:
    x = node.input()
    positions = _marked_positions(node.graph, node.apply(ops.not_equal, x, scalar(0, x)), "nonzero")
    return node.apply(indexing.unravel, positions, shape=x.shape)


def compress(node: OnnxNode) -> Value:
    x, mask = node.input(0), node.input(1)
    if (mask.dtype, len(mask.shape)) != ("bool", 1):
        raise ModelError(f"the condition must be a list of bool, not {mask.dtype}{list(mask.shape)}.")
    x, axis = _along_axis_or_flat(node, x)
    positions = _marked_positions(node.graph, mask, "kept")
    if node.graph.least(x.shape[axis] - mask.shape[0]) < 0:
        require_within(node, positions, 0, x.shape[axis] - 1, "a position where the condition is true")
    return node.apply(ops.gather, x, positions, axis=axis)


def _along_axis_or_flat(node: OnnxNode, x: Value) -> tuple[Value, int]:
    return (x, node.axis(x)) if node.has("axis") else (node.apply(ops.reshape, x, shape=-1), 0)


def _marked_positions(graph: Graph, mask: Value, name: str) -> Value:
    """Where a tensor of bool is true, in row-major order. `name` is for their count."""
    flat = graph.apply(ops.reshape, mask, shape=-1)
    count = graph.size_from(graph.apply(indexing.count_true, flat), name, most=flat.shape[0])
    if flat.data is not None:  # which would take the interpreter long
        return Value.of(np.flatnonzero(flat.data).astype(np.int64))
    return graph.apply(indexing.true_positions, flat, count=count)


def top_k(node: OnnxNode) -> list[Value]:
    x = node.input()
    axis, k = node.axis(x, -1), node.size(1) if node.opset >= 10 else node.integer("k")
    node.ignore("sorted")
    misfit = f"k must be from 0 to {x.shape[axis]}, the size of axis {axis}."
    node.graph.require(term(k) <= x.shape[axis], misfit)
    (k,) = node.graph.extents([k], misfit)
    indices = node.apply(sorting.top_indices, x, k=k, axis=axis, largest=node.flag("largest", True))
    return [node.apply(ops.gather_elements, x, indices, axis=axis), indices]


def unique(node: OnnxNode) -> list[Value]:
    g, (x, axis) = node.graph, _along_axis_or_flat(node, node.input())
    n, others = x.shape[axis], without(range(len(x.shape)), [axis])
    rows = g.apply(ops.transpose, x, perm=(axis, *others))
    rows = g.apply(ops.reshape, rows, shape=(n, product(rows.shape[1:])))
    order = g.apply(sorting.sort_rows, rows)
    is_first = g.apply(sorting.starts_a_run, g.apply(ops.gather, rows, order))
    starts = _marked_positions(g, is_first, "unique")
    firsts, counts = g.apply(ops.gather, order, starts), g.apply(sorting.run_lengths, starts, end=n)
    runs = g.apply(reductions.scan, g.apply(ops.cast, is_first, dtype="int64"), axis=0)
    runs = g.apply(ops.sub, runs, scalar(1, runs))
    inverse = g.apply(indexing.scatter_elements, runs, order, runs, axis=0, reduction="none")
    if not node.flag("sorted", True):
        by_arrival = _argsort(g, firsts)
        inverse = g.apply(ops.gather, _argsort(g, by_arrival), inverse)
        firsts, counts = (g.apply(ops.gather, v, by_arrival) for v in (firsts, counts))
    return [g.apply(ops.gather, x, firsts, axis=axis), firsts, inverse, counts]


def _argsort(g: Graph, x: Value) -> Value:
    return g.apply(sorting.top_indices, x, k=x.shape[0], axis=0, largest=False)


def non_max_suppression(node: OnnxNode) -> Value:
    g, boxes, scores = node.graph, node.floats(0), node.floats(1)
    if len(boxes.shape) != 3 or len(scores.shape) != 3:
        raise ModelError(f"boxes {list(boxes.shape)} and scores {list(scores.shape)} must each have 3 axes.")
    batch, _, n = scores.shape
    boxes = g.conform(boxes, (batch, n, 4))

    def setting(position: int, dtype: str) -> Value | None:
        if (value := node.optional(position)) is None or 0 in value.shape:
            return None
        return g.apply(ops.cast, node.scalar(position), dtype=dtype)

    limit = setting(2, "int64") or Value.of(np.array(0, np.int64))
    overlap = setting(3, boxes.dtype) or scalar(0, boxes)
    least_score = setting(4, scores.dtype)
    floor = [least_score] if least_score else []
    (threshold,) = g.scalars(overlap)
    g.require((threshold >= 0) & (threshold <= 1), "the IoU threshold must be from 0 to 1.")
    most = n if limit.data is None or limit.data >= 2**31 else size(minimum(n, max(int(limit.data), 0)))
    fields = g.apply(sorting.box_fields, boxes, centred=node.flag("center_point_box"))
    kept = g.apply(sorting.kept_boxes, fields, scores, limit, overlap, *floor, most=most)
    positions = _marked_positions(g, g.apply(ops.greater_equal, kept, scalar(0, kept)), "selected")
    return g.apply(sorting.triples, kept, g.apply(indexing.unravel, positions, shape=kept.shape))


CONVERTERS: dict[str, Converter] = {
    "Compress": compress,
    "CumProd": partial(cumulative, kind="product"),
    "CumSum": partial(cumulative, kind="sum"),
    "LogCumSumExp": log_cum_sum_exp,
    "NonZero": non_zero,
    "NonMaxSuppression": non_max_suppression,
    "TopK": top_k,
    "Unique": unique,
}
