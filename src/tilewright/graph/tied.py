"""An embedding table that is also the last layer's weights, transposed, is stored once."""

import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.ir.layout import Layout
from tilewright.ops.gathering import gather_columns
from tilewright.ops.matrices import widening_matmul

_FEWEST_ELEMENTS = 2**16  # with fewer, the memory is not worth a lookup that strides
_ROWS_COMPARED = 256  # at a time, so that the transposed side stays in cache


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
    if table.data is None or weights.data is None or table.data.size < _FEWEST_ELEMENTS:
        return False
    runs = (slice(start, start + _ROWS_COMPARED) for start in range(0, len(table.data), _ROWS_COMPARED))
    return all(np.array_equal(table.data[run], weights.data.T[run]) for run in runs)
