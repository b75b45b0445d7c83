"""Attention for a GPU: restate it with an online softmax, in tiles that fit a block's shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tilewright import ops
from tilewright.errors import UnsupportedError
from tilewright.graph.attention_fusion import fuse_attention
from tilewright.graph.fusion import traits_of
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.simplify import is_reshape
from tilewright.ir.expr import itemsize
from tilewright.ir.index import Size, index, known
from tilewright.ops.arguments import checked_axes
from tilewright.ops.attention import causal_attention
from tilewright.ops.normalisation import softmax_or_zeros
from tilewright.ops.online_softmax import Tile, from_diagonals, online_attention, tiled_scores
from tilewright.target import Gpu
from tilewright.target.instructions import matrix_instructions

_TILES = (64, 64), (64, 32), (32, 32), (32, 16), (16, 16), (8, 8), (4, 4), (2, 2), (1, 1)
# When each gives zeros.
_SOFTMAXES: dict[object, str] = {ops.softmax: "never", softmax_or_zeros: "if masked"}
_MOST_NODES = 96  # in a group that has taken in its masks
_FRAGMENT = 16
_SUMS_OF_A_THREAD, _MOST_THREADS = 32, 256


def fuse_online_attention(
    graph: Graph, groups: Sequence[FusionGroup], gpu: Gpu, most_inputs: int
) -> list[FusionGroup]:
    """Join the kernels of each attention that `with_online_softmax` can restate."""

    def suits(group: FusionGroup) -> bool:
        return len(group.inputs) <= most_inputs and bool(_restated(group, gpu))

    groups = fuse_attention(graph, groups, 1, suits)
    return _with_masks(graph, groups, most_inputs) if any(group.chained for group in groups) else groups


def with_online_softmax(groups: Sequence[FusionGroup], gpu: Gpu) -> list[FusionGroup]:
    """Each attention's group in tiles, whose products take the type that its inputs are rounded to."""
    expansion = cache(_from_diagonals)  # layers share their masks
    return [_with_expansions(_restated(x, gpu), expansion) if x.chained else _tiled(x, gpu) for x in groups]


def _with_expansions(group: FusionGroup | None, expansion: Callable[[Value], Node | None]) -> FusionGroup:
    assert group and group.anchor
    masks = (x for x in group.inputs if x.shape[-2:] == group.anchor.output.shape[-2:])
    return replace(group, nodes=(*filter(None, map(expansion, masks)), *group.nodes))


def _from_diagonals(mask: Value) -> Node | None:
    """A constant that depends only on the distance from query to key, as a causal mask does, is kept so."""
    if mask.data is None or min(mask.sizes[-2:]) < 2:
        return None
    bits = mask.data.view(f"uint{8 * mask.data.itemsize}")
    if not np.array_equal(bits[..., 1:, 1:], bits[..., :-1, :-1]):
        return None
    diagonals = np.concatenate([mask.data[..., :0:-1, 0], mask.data[..., 0, :]], axis=-1)
    return Node(from_diagonals, (Value.of(diagonals, mask.name),), {"rows": mask.sizes[-2]}, mask)


def _tiled(group: FusionGroup, gpu: Gpu) -> FusionGroup:
    if not (node := group.anchor) or node.op is not causal_attention:
        return group
    (_, tokens, heads, width), (_, groups, _, depth) = node.inputs[0].shape, node.inputs[2].shape
    rows, half = (known(heads) // known(groups), "") if tokens == 1 else (tokens, group.fp16)
    if not (tile := fitting_tile(gpu, rows, width, depth, half)):
        raise UnsupportedError(
            f"heads of width {width} do not fit the shared memory of {gpu.device}. Use the target 'cpu'."
        )
    tiled = replace(node, attrs={**node.attrs, "tile": tile})
    return replace(group, nodes=tuple(tiled if x is node else x for x in group.nodes), anchor=tiled)


def _restated(group: FusionGroup, gpu: Gpu) -> FusionGroup | None:
    """If the matmuls have elementwise work and then a softmax between them, which may have rows zeroed."""
    assert group.anchor
    first, (second,), makers = group.anchor, group.chained, {node.output: node for node in group.nodes}
    (weights, v), result = second.inputs, second.output
    queries, width = first.inputs[0].shape[-2:]
    tile = fitting_tile(gpu, queries, width, v.shape[-1], group.fp16)
    if not tile or 0 in (*first.inputs[0].shape, *first.output.shape, *result.shape):
        return None
    changes: dict[Node, list[Node]] = {first: [replace(first, op=tiled_scores, attrs={"tile": tile})]}
    zeros, after, attended = "never", [], result
    if (last := makers[weights]).op is ops.where and _is_zero(last.inputs[1]):
        condition, zero, weights = last.inputs
        test, changes[last] = makers.get(condition), []
        if test and test.op is ops.is_nan and test.inputs == (weights,):
            zeros, changes[test] = "if NaN", []
        elif condition.shape[-1:] == (1,) and weights.shape == last.output.shape:
            attended = replace(result)
            after = [Node(ops.where, (condition, zero, attended), {}, result)]
        else:
            return None
    softmax = makers.get(weights)
    while softmax and is_reshape(softmax):
        softmax = makers.get(softmax.inputs[0])
    if not softmax or softmax.op not in _SOFTMAXES:
        return None
    if checked_axes(softmax.attrs.get("axes", -1), rank := len(softmax.output.shape)) != (rank - 1,):
        return None
    attrs = {"tile": tile, "zeros": _SOFTMAXES[softmax.op] if zeros == "never" else zeros}
    changes[softmax] = [replace(softmax, op=ops.identity, attrs={})]  # the reshapes then take the scores
    changes[second] = [Node(online_attention, (weights, v), attrs, attended), *after]
    nodes = tuple(new for old in group.nodes for new in changes.get(old, [old]))
    scores = {first.output}
    for node in (x for x in nodes if x is not changes[second][0] and scores.intersection(x.inputs)):
        if not is_reshape(node) and not traits_of(node).aligned.issuperset(scores.intersection(node.inputs)):
            return None
        scores.add(node.output)
    if result in scores:
        return None
    return replace(group, nodes=nodes, anchor=changes[first][0], chained=(changes[second][0],))


def _is_zero(value: Value) -> bool:
    return value.data is not None and value.data.size == 1 and not value.data.any()


def _with_masks(graph: Graph, groups: Sequence[FusionGroup], most_inputs: int) -> list[FusionGroup]:
    """A mask of queries by keys that is computed element by element is computed by each of its readers."""
    position, results = {node: i for i, node in enumerate(graph.nodes)}, set(graph.results)
    found = dict(enumerate(groups))

    def has_mask(group: FusionGroup, mask: FusionGroup) -> FusionGroup:
        return replace(group, nodes=tuple(sorted({*group.nodes, *mask.nodes}, key=position.__getitem__)))

    shapes = {group.anchor.output.shape[-2:] for group in groups if group.anchor and group.chained}
    for number in reversed(range(len(groups))):
        mask = found[number]
        if mask.output.shape[-2:] not in shapes or mask.output in results:
            continue
        users = {n: has_mask(group, mask) for n, group in found.items() if mask.output in group.inputs}
        if (
            any(group.chained for group in users.values())
            and not any(x.reduces or x.opaque for x in map(traits_of, mask.nodes))
            and all(group.chained or not group.anchor for group in users.values())
            and all(len(x.nodes) <= _MOST_NODES and len(x.inputs) <= most_inputs for x in users.values())
            and not any(traits_of(node).opaque for group in users.values() for node in group.nodes)
        ):
            found |= users
            del found[number]
    return list(found.values())


def fitting_tile(gpu: Gpu, queries: Size, width: Size, depth: Size, half: str = "") -> Tile | None:
    """The largest of which a unit has room for two, or else for one. It is in `half` only on tensor cores."""
    if not (isinstance(width, int) and isinstance(depth, int)):
        return None
    most = max(index(queries).range[1], 1)
    tiles = [Tile(int(min(rows, most)), keys) for rows, keys in _TILES]
    if matrix_instructions(gpu, (half, half)) and min(most, depth) >= _FRAGMENT:
        whole = [(-(-x.queries // _FRAGMENT) * _FRAGMENT, x.keys) for x in tiles if x.keys >= _FRAGMENT]
        tiles[:0] = [Tile(rows, keys, half) for rows, keys in whole]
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
