"""Store weights in fewer bytes, where that loses nothing: in 16 bits, or once for two readers.

Many language models were trained in bfloat16 or float16, and exported with zeros after those bits. Their
embedding table is often also the last layer's weights, transposed (weight tying).
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.ir.index import product, size, symbols
from tilewright.ir.layout import Layout
from tilewright.ops.indexing import gather_columns
from tilewright.ops.matrices import widening_matmul

_MOST_ROWS = 8  # with more, arithmetic takes longer than reading
_FEWEST_ELEMENTS = 2**14
_SMALLEST_TABLE = 2**16  # with fewer, the memory is not worth a lookup that strides
_ROWS_COMPARED = 256  # at a time, so that the transposed side stays in cache


def compress_weights(graph: Graph) -> Graph:
    """Keep weights in 16 bits where that is exact, and where reading them is what takes the time."""
    given = {*graph.inputs, *graph.captured}
    decodes = bool(graph.state) or any(_appends(node) and node.inputs[0] in given for node in graph.nodes)
    replaced: dict[Node, list[Node]] = {}
    for weights, readers in graph.readers().items():
        memory_bound = all(_is_memory_bound(reader, weights, decodes) for reader in readers)
        if memory_bound and (narrow := in_16_bits(weights)):
            replaced |= {x: [replace(x, op=widening_matmul, inputs=(x.inputs[0], narrow))] for x in readers}
    return graph.replacing(replaced)


def _is_memory_bound(node: Node, weights: Value, decodes: bool) -> bool:
    """Whether it is a matmul that does little with each of these weights."""
    if node.op is not ops.matmul or node.inputs[1] is not weights or weights.data is None:
        return False
    rows = size(product(node.output.shape[:-1]))
    large = weights.dtype == "float32" and weights.data.ndim == 2 and weights.data.size >= _FEWEST_ELEMENTS
    return large and (rows <= _MOST_ROWS if isinstance(rows, int) else decodes)


def _appends(node: Node) -> bool:
    """Whether it lengthens a symbolic dimension, as with a KV cache. A matmul then likely has few rows."""
    return node.op is ops.concat and bool(symbols(node.inputs[0].shape[node.attrs.get("axis", 0)]))


def in_16_bits(weights: Value) -> Value | None:
    """If one of the two types holds them exactly."""
    assert weights.data is not None
    for dtype in (ml_dtypes.bfloat16, np.float16):
        with np.errstate(over="ignore"):
            for part in (weights.data[:4], weights.data):  # a few rows rule out most
                narrow = part.astype(dtype)
                if not np.array_equal(narrow, part):
                    break
            else:
                return Value.of(narrow, weights.name)
    return None


def tie_weights(graph: Graph) -> tuple[Graph, dict[Value, Layout]]:
    """Lookups read the matmul's weights. Each gets a layout, which holds unless the matmul packs it."""
    by_shape: dict[object, list[Value]] = {}
    for node in graph.nodes:
        if node.op in (ops.matmul, widening_matmul) and (weights := node.inputs[1]).data is not None:
            by_shape.setdefault(weights.shape[::-1], []).append(weights)
    replaced, layouts = {}, {}
    for node in graph.nodes:
        if node.op is ops.gather and len((table := node.inputs[0]).shape) == 2 and not node.attrs.get("axis"):
            twins = (x for x in by_shape.get(table.shape, []) if _is_transpose(table, x))
            if twin := next(twins, None):
                lookup = Node(gather_columns, (twin, node.inputs[1]), {"dtype": table.dtype}, node.output)
                replaced[node] = [lookup]
                layouts[twin] = Layout(((1, 1), (0, 1)))
    return graph.replacing(replaced), layouts


def _is_transpose(table: Value, weights: Value) -> bool:
    if table.data is None or weights.data is None or table.data.size < _SMALLEST_TABLE:
        return False
    runs = (slice(start, start + _ROWS_COMPARED) for start in range(0, len(table.data), _ROWS_COMPARED))
    return all(np.array_equal(table.data[run], weights.data.T[run]) for run in runs)
