"""Attention for a GPU: restate it with an online softmax, in tiles that fit a block's shared memory."""

from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.graph.graph import Graph, Node
from tilewright.graph.layers import Precision
from tilewright.ir.expr import FP16_TYPES, itemsize
from tilewright.ir.index import Size, index
from tilewright.ops.attention import causal_attention
from tilewright.ops.online_softmax import Tile
from tilewright.target import Gpu
from tilewright.target.instructions import matrix_instructions

_TILES = (64, 64), (64, 32), (32, 32), (32, 16), (16, 16), (8, 8), (4, 4), (2, 2), (1, 1)
_FRAGMENT = 16
_SUMS_OF_A_THREAD, _MOST_THREADS = 32, 256


def with_tiles(graph: Graph, gpu: Gpu, precision: Precision) -> Graph:
    """Give each causal attention its tile."""

    def tiled(node: Node) -> Node:
        q, _, v, *_ = node.inputs
        if not (tile := fitting_tile(gpu, q.shape[1], q.shape[3], v.shape[3], precision)):
            raise UnsupportedError(
                f"heads of width {q.shape[3]} do not fit the shared memory of {gpu.device}. "
                "Use the target 'cpu'."
            )
        return replace(node, attrs={**node.attrs, "tile": tile})

    return graph.replacing({node: [tiled(node)] for node in graph.nodes if node.op is causal_attention})


def fitting_tile(gpu: Gpu, queries: Size, width: Size, depth: Size, precision: Precision) -> Tile | None:
    """The largest of which a unit has room for two, or else for one. Only tensor cores gain by 16 bits."""
    if not (isinstance(width, int) and isinstance(depth, int)):
        return None
    most = max(index(queries).range[1], 1)
    tiles = [Tile(int(min(rows, most)), keys) for rows, keys in _TILES]
    if precision in FP16_TYPES and matrix_instructions(gpu) and min(most, depth) >= _FRAGMENT:
        whole = [(-(-x.queries // _FRAGMENT) * _FRAGMENT, x.keys) for x in tiles if x.keys >= _FRAGMENT]
        tiles[:0] = [Tile(rows, keys, str(precision)) for rows, keys in whole]
    sums = _SUMS_OF_A_THREAD * min(gpu.max_threads, _MOST_THREADS)
    tiles = [x for x in tiles if x.queries * depth <= sums or x.queries == 1]
    fitting = [x for x in tiles if _shared_bytes(x, width, depth) <= gpu.shared_bytes]
    large = (x for x in fitting if x.dtype == fitting[0].dtype and x.keys >= 2 * _FRAGMENT)
    roomy = [x for x in large if 2 * _shared_bytes(x, width, depth) < gpu.unit_shared_bytes]
    return next(iter(roomy or fitting), None)


def _shared_bytes(tile: Tile, width: int, depth: int) -> int:
    """At most. Each row is padded by 16 bytes, and the values can take the place of the keys."""
    rows, count, size = tile.queries, tile.keys, itemsize(tile.dtype)

    def stored(rows: int, length: int, size: int) -> int:
        return rows * (-(-length * size // 16) + 1) * 16

    queries, keys = (stored(n, tile.padded(width), size) for n in (rows, count))
    values, scores = stored(count, tile.padded(depth), size), stored(rows, count, 4)
    softmax = stored(rows, count, size) + stored(2, rows, 4)
    if tile.dtype != "float32":  # tensor cores leave their sums in shared memory too
        values += stored(rows, tile.padded(depth), 4)
    return queries + scores + softmax + (max(keys, values) if keys >= softmax else keys + values)
