"""Operators that sort: TopK, Unique and NonMaxSuppression."""

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.converters.scans import along_axis_or_flat, marked_positions
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Value
from tilewright.graph.sizes import term
from tilewright.ir.index import minimum, product, size
from tilewright.ops import scans, scattering, sorting, suppression
from tilewright.ops.axes import without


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
    g, (x, axis) = node.graph, along_axis_or_flat(node, node.input())
    n, others = x.shape[axis], without(range(len(x.shape)), [axis])
    rows = g.apply(ops.transpose, x, perm=(axis, *others))
    rows = g.apply(ops.reshape, rows, shape=(n, product(rows.shape[1:])))
    order = g.apply(sorting.sort_rows, rows)
    is_first = g.apply(sorting.starts_a_run, g.apply(ops.gather, rows, order))
    starts = marked_positions(g, is_first, "unique")
    firsts, counts = g.apply(ops.gather, order, starts), g.apply(sorting.run_lengths, starts, end=n)
    runs = g.apply(scans.scan, g.apply(ops.cast, is_first, dtype="int64"), axis=0)
    runs = g.apply(ops.sub, runs, scalar(1, runs))
    inverse = g.apply(scattering.scatter_elements, runs, order, runs, axis=0, reduction="none")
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
    floor = [value] if (value := setting(4, scores.dtype)) else []
    (threshold,) = g.scalars(overlap)
    g.require((threshold >= 0) & (threshold <= 1), "the IoU threshold must be from 0 to 1.")
    most = n if limit.data is None or limit.data >= 2**31 else size(minimum(n, max(int(limit.data), 0)))
    fields = g.apply(suppression.box_fields, boxes, centred=node.flag("center_point_box"))
    kept = g.apply(suppression.kept_boxes, fields, scores, limit, overlap, *floor, most=most)
    positions = marked_positions(g, g.apply(ops.greater_equal, kept, scalar(0, kept)), "selected")
    return g.apply(suppression.triples, kept, g.apply(scans.unravel, positions, shape=kept.shape))


CONVERTERS: dict[str, Converter] = {"NonMaxSuppression": non_max_suppression, "TopK": top_k, "Unique": unique}
