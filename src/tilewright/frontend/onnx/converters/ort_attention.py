"""The fused attention of ONNX Runtime's transformer optimiser, and the embeddings that go with it.

They are taken apart into the nodes that an exporter writes, which our own passes then fuse.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.elementwise import stretchable
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.converters.ort_fusions import biased
from tilewright.frontend.onnx.converters.ort_quantised import matmul_integer_to_float
from tilewright.frontend.onnx.converters.quantisation import single
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, size
from tilewright.ops import robust
from tilewright.ops.movement import along_axis, ramp, strided_slice
from tilewright.ops.quantisation import dequantise


def attention(node: OnnxNode) -> list[Value]:
    x, weights = (
        of_rank(node.floats(0), 3, "its input"),
        of_rank(node.floats(1), 2, "its weights"),
    )
    projected = biased(node, node.apply(ops.matmul, x, weights), 2)
    return _self_attention(node, projected, node.optional(3), node.optional(4), node.optional(5))


def quantised_attention(node: OnnxNode) -> list[Value]:
    of_rank(node.input(0), 3, "its input")
    operands = (node.optional(position) for position in (0, 1, 3, 4, 6, 7, 2))
    projected = matmul_integer_to_float(node.with_inputs(*operands))
    return _self_attention(node, projected, node.optional(5), node.optional(8), None)


def _self_attention(
    node: OnnxNode, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    """`past` has the keys and then the values, along its first axis."""
    node.ignore("rotary_embedding_dim")
    for name in ("past_present_share_buffer", "do_rotary"):
        if node.flag(name):
            raise UnsupportedError(f"{name} is not supported. Use the model from before it was optimised.")
    width = node.known(projected.shape[-1], "the width of the weights")
    widths = node.integers("qkv_hidden_sizes", ()) or (width // 3,) * 3
    if len(widths) != 3 or sum(widths) != width or min(widths) < 1:
        raise ModelError(f"weights of width {width} do not hold queries, keys and values of {list(widths)}.")
    q, k, v = (_heads(node, part) for part in parts_of(node, projected, widths))
    new = k.shape[2]
    if past:
        past = node.graph.conform(of_rank(past, 5, "its past"), (2, *past.shape[1:]))
        k, v = (_after(node, node.apply(ops.take, past, axis=0, position=n), x) for n, x in enumerate((k, v)))
    y = _attend(node, _scores(node, q, k, new, mask, bias), v)
    if not node.wants(1):
        return [y]
    return [y, node.apply(ops.concat, *(node.apply(ops.expand_dims, x, axes=0) for x in (k, v)))]


def multi_head_attention(node: OnnxNode) -> list[Value]:
    if node.optional(8) or node.optional(9):
        raise UnsupportedError(
            "a cache that is shared is not supported. Export without past_present_share_buffer."
        )
    query, key, value = node.floats(0), node.optional(1), node.optional(2)
    if len(query.shape) == 5 and not key:
        given = _unpacked(node, query, 3)
    elif key and len(key.shape) == 5 and not value:
        given = [query, *_unpacked(node, key, 2)]
    elif key and value:
        given = [query, key, value]
    else:
        raise ModelError("it needs keys and values, unless they are packed with the queries or each other.")
    if bias := node.optional(3):
        widths = [x.shape[-1] if len(x.shape) == 3 else x.shape[1] * x.shape[-1] for x in given]
        shifts = parts_of(node, node.graph.conform(bias, [size(sum(widths))]), widths)
        # Keys and values that are already cut into heads are from a cache, and have had theirs.
        given = [node.apply(ops.add, x, b) if len(x.shape) == 3 else x for x, b in zip(given, shifts)]
    q, k, v = (x if len(x.shape) == 4 else _heads(node, x) for x in given)
    new = k.shape[2]
    if node.optional(6) or node.optional(7):
        k, v = _after(node, node.floats(6), k), _after(node, node.floats(7), v)
    scores = _scores(node, q, k, new, node.optional(4), node.optional(5))
    return [_attend(node, scores, v), k, v, scores]


def of_rank(x: Value, rank: int, subject: str) -> Value:
    if len(x.shape) != rank:
        raise ModelError(f"{subject} must have {rank} axes, not {list(x.shape)}.")
    return x


def parts_of(node: OnnxNode, x: Value, widths: Sequence[Size]) -> list[Value]:
    bounds = [(size(sum(widths[:n])), width) for n, width in enumerate(widths)]
    return [node.apply(strided_slice, x, **along_axis(x.shape, -1, *bound)) for bound in bounds]


def _unpacked(node: OnnxNode, x: Value, count: int) -> list[Value]:
    """From (batch, tokens, heads, count, width)."""
    batch, tokens, heads, _, width = x.shape
    x = node.graph.conform(x, (batch, tokens, heads, count, width))
    slices = (node.apply(ops.take, x, axis=3, position=n) for n in range(count))
    return [node.apply(ops.reshape, part, shape=(batch, tokens, size(heads * width))) for part in slices]


def _heads(node: OnnxNode, x: Value) -> Value:
    """(batch, tokens, hidden) as (batch, heads, tokens, width)."""
    heads, hidden = node.integer("num_heads"), of_rank(x, 3, "a query, key or value").shape[2]
    if heads < 1 or node.known(hidden, "the hidden size") % heads:
        raise ModelError(f"a hidden size of {hidden} does not make {heads} heads.")
    cut = node.apply(ops.reshape, x, shape=(*x.shape[:2], heads, hidden // heads))
    return node.apply(ops.transpose, cut, perm=(0, 2, 1, 3))


def _after(node: OnnxNode, past: Value, new: Value) -> Value:
    past = of_rank(past, 4, "a past key or value")
    past = node.graph.conform(past, (*new.shape[:2], past.shape[2], new.shape[3]))
    return node.apply(ops.concat, past, new, axis=2)


def _scores(node: OnnxNode, q: Value, k: Value, new: Size, mask: Value | None, bias: Value | None) -> Value:
    """The last `new` keys are not from the past."""
    batch, heads, queries, width = q.shape
    k = node.graph.conform(k, (batch, heads, keys := k.shape[2], width))
    scale = node.number("scale", 0) or 1 / math.sqrt(node.known(width, "the size of a head"))
    scores = node.apply(ops.matmul, q, node.apply(ops.transpose, k, perm=(0, 1, 3, 2)))
    scores = node.apply(ops.mul, scores, scalar(scale, scores))
    hidden, zero = scalar(node.number("mask_filter_value", -10000), scores), scalar(0, scores)
    if bias:
        bias = node.graph.conform(of_rank(bias, 4, "its bias"), (*bias.shape[:2], queries, keys))
        scores = node.apply(ops.add, scores, stretchable(node, bias, scores.shape, "a bias"))
    visible = mask and _visible(node, mask, batch, queries, keys)
    added = visible and node.apply(ops.where, visible, zero, hidden)
    if node.flag("unidirectional"):
        masked = Value.of(np.array(True))
        if new != queries:  # the last query sees all the keys even then
            numbers = node.apply(ramp, Value.of(np.array(1)), Value.of(np.array(1)), count=queries)
            masked = node.apply(ops.less, numbers, node.graph.from_sizes([queries], ()))
            masked = node.apply(ops.expand_dims, masked, axes=1)
        pairs = node.apply(ops.broadcast_to, masked, shape=(queries, keys))
        is_later = node.apply(ops.triangle, pairs, upper=True, diagonal=size(keys - new + 1))
        added = node.apply(ops.where, is_later, scalar(float(np.finfo(zero.dtype).min), zero), added or zero)
    return node.apply(ops.add, scores, added) if added else scores


def _visible(node: OnnxNode, mask: Value, batch: Size, queries: Size, keys: Size) -> Value | None:
    """Whether each query may see each key, shaped to broadcast with the scores."""
    graph = node.graph
    match mask.shape:
        case (_,):
            visible = _within_lengths(node, mask, batch, keys)
            return node.apply(ops.reshape, visible, shape=(batch, 1, 1, keys))
        case (_, 1) if keys != 1:  # it stands for no mask
            return None
        case (_, _):
            mask = node.apply(ops.reshape, graph.conform(mask, (batch, keys)), shape=(batch, 1, 1, keys))
        case (_, _, _):
            mask = node.apply(ops.expand_dims, graph.conform(mask, (batch, queries, keys)), axes=1)
        case _:
            raise UnsupportedError(f"a mask of shape {list(mask.shape)} is not supported.")
    return node.apply(ops.greater, mask, scalar(0, mask))


def _within_lengths(node: OnnxNode, bounds: Value, batch: Size, keys: Size) -> Value:
    """From the end of each sample's keys and then, if the list is twice as long, their starts."""
    graph, (count,) = node.graph, bounds.shape
    fits = (term(count) == batch) | (term(count) == 2 * batch) | (term(count) == 3 * batch + 2)
    graph.require(
        graph.are_equal(count, batch) or fits, f"a mask of {count} lengths does not fit a batch of {batch}."
    )

    def column(start: Size) -> Value:
        part = node.apply(strided_slice, bounds, starts=(start,), steps=(1,), shape=(batch,))
        return node.apply(ops.reshape, part, shape=(batch, 1))

    positions = node.apply(ramp, scalar(0, bounds), scalar(1, bounds), count=keys)
    visible = node.apply(ops.less, positions, column(0))
    if graph.are_equal(count, batch):
        return visible
    has_starts = node.apply(ops.equal, *(graph.from_sizes([n], ()) for n in (count, size(2 * batch))))
    starts = node.apply(ops.where, has_starts, column(batch), scalar(0, bounds))
    return node.apply(ops.bitwise_and, visible, node.apply(ops.greater_equal, positions, starts))


def _attend(node: OnnxNode, scores: Value, v: Value) -> Value:
    batch, heads, queries, keys = scores.shape
    v = node.graph.conform(v, (batch, heads, keys, v.shape[3]))
    y = node.apply(ops.matmul, node.apply(ops.softmax, scores, axes=(3,)), v)
    y = node.apply(ops.transpose, y, perm=(0, 2, 1, 3))
    return node.apply(ops.reshape, y, shape=(batch, queries, size(heads * v.shape[3])))


def embed_layer_norm(node: OnnxNode) -> list[Value]:
    tables = [node.floats(2), node.floats(3), node.optional(4)]
    return _embedded(node, tables, node.floats(5), node.floats(6), node.optional(8))


def quantised_embed_layer_norm(node: OnnxNode) -> list[Value]:
    def real(position: int) -> Value:
        return node.apply(
            dequantise, node.input(position), single(node, position + 6), single(node, position + 11)
        )

    return _embedded(node, [real(2), real(3), node.optional(4) and real(4)], real(5), real(6), None)


def _embedded(
    node: OnnxNode, tables: Sequence[Value | None], scale: Value, bias: Value, positions: Value | None
) -> list[Value]:
    """The result, each sample's length by the mask, and the sum that was normalised."""
    node.ignore("mask_index_type")
    words, graph = of_rank(node.input(0), 2, "its ids"), node.graph
    if positions:
        positions = graph.conform(positions, (*positions.shape[:-1], words.shape[1]))
        positions = stretchable(node, positions, words.shape, "a position")
    else:
        positions = node.apply(ramp, scalar(0, words), scalar(1, words), count=words.shape[1])
    segments = node.optional(1) and graph.conform(node.input(1), words.shape)
    total = None
    for table, ids, what in zip(tables, (words, positions, segments), ("an id", "a position", "a segment")):
        if table and ids:
            require_within(node, ids, 0, of_rank(table, 2, "a table").shape[0] - 1, what)
            rows = node.apply(ops.gather, table, ids)
            total = node.apply(ops.add, total, rows) if total else rows
    assert total
    y = node.apply(robust.layer_norm, total, axes=(-1,), epsilon=node.number("epsilon", 1e-12))
    y = node.apply(ops.add, node.apply(ops.mul, y, scale), bias)
    if mask := node.optional(7):
        is_token = node.apply(ops.equal, graph.conform(mask, words.shape), scalar(1, mask))
        lengths = node.apply(ops.reduce_sum, node.apply(ops.cast, is_token, dtype="int32"), axes=(1,))
    else:
        lengths = node.apply(ops.broadcast_to, Value.of(np.zeros((), np.int32)), shape=words.shape[:1])
    return [y, lengths, total]


def relative_position_bias(node: OnnxNode) -> Value:
    """T5's. The table is declared as (buckets, heads), but lies the other way round."""
    table, graph = of_rank(node.floats(0), 2, "its table"), node.graph
    buckets, heads = (node.known(n, "the size of the table") for n in table.shape)
    queries, keys = graph.extents([node.size(1), node.size(2)], "a length is negative.")
    farthest, both_ways = node.integer("max_distance"), node.flag("is_bidirectional")
    each_way = buckets // 2 if both_ways else buckets
    exact = each_way // 2
    if not 0 < exact < farthest <= 2**20:
        raise ModelError(f"{buckets} buckets do not fit a max_distance of {farthest}.")
    offsets = np.arange(-farthest, farthest + 1)  # of a key from its query
    distances = np.abs(offsets) if both_ways else np.maximum(-offsets, 0)
    ratios = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(
        math.log(farthest / exact)
    )
    far = np.minimum(exact + (ratios * (each_way - exact)).astype(np.int64), each_way - 1)
    by_offset = Value.of(np.where(distances < exact, distances, far) + each_way * (both_ways & (offsets > 0)))

    rows, columns = (
        node.apply(ramp, scalar(0, by_offset), scalar(1, by_offset), count=n) for n in (queries, keys)
    )
    at = node.apply(ops.sub, columns, node.apply(ops.expand_dims, rows, axes=1))
    at = node.apply(ops.maximum, node.apply(ops.add, at, scalar(farthest, at)), scalar(0, at))
    at = node.apply(ops.minimum, at, scalar(2 * farthest, at))
    biases = node.apply(
        ops.gather, node.apply(ops.reshape, table, shape=(1, heads, buckets)), by_offset, axis=2
    )
    return node.apply(ops.gather, biases, at, axis=2)


_NAMED: dict[str, Converter] = {
    "Attention": attention,
    "EmbedLayerNormalization": embed_layer_norm,
    "MultiHeadAttention": multi_head_attention,
    "QAttention": quantised_attention,
    "QEmbedLayerNormalization": quantised_embed_layer_norm,
    "RelativePositionBias": relative_position_bias,
}

CONVERTERS = {f"com.microsoft.{name}": converter for name, converter in _NAMED.items()}
