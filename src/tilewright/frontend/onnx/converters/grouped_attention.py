"""GroupQueryAttention and RotaryEmbedding, of which ONNX Runtime GenAI builds its language models."""

import math

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.elementwise import stretchable
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.converters.ort_attention import of_rank, parts_of
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, maximum, size
from tilewright.ops.attention import HEADS_FOR_TOKENS, causal_attention, rotary
from tilewright.ops.indexing import overwrite
from tilewright.ops.movement import padded, ramp, strided_slice

_REFUSED_INPUTS = {11: "head_sink", 12: "k_scale", 13: "v_scale", 16: "query_seqlens"}


def rotary_embedding(node: OnnxNode) -> Value:
    x, positions = node.floats(0), node.input(1)
    node.ignore("scale")  # which ONNX Runtime does not apply
    if node.flag("is_packed_batching") or len(x.shape) not in (3, 4):
        raise UnsupportedError("it is supported for inputs of 3 or 4 axes, without is_packed_batching.")
    half = node.known(of_rank(node.floats(2), 2, "a cache").shape[1], "the width of the caches")
    rotated, heads = node.integer("rotary_embedding_dim", 0) or 2 * half, node.integer("num_heads", 0)
    if rotated != 2 * half or not half:
        raise ModelError(f"it cannot rotate {rotated} numbers by caches of width {half}.")
    if len(x.shape) == 3:
        rows = _cut_into_heads(node, x, heads or node.known(x.shape[2], "the hidden size") // rotated)
    else:
        rows = node.apply(ops.transpose, x, perm=HEADS_FOR_TOKENS)
    if len(positions.shape) < 2:  # that of the first token
        positions = node.apply(ramp, node.scalar(1), scalar(1, positions), count=rows.shape[1])
    y = _rotated(node, rows, positions, 2, node.flag("interleaved"))
    return (
        node.apply(ops.reshape, y, shape=x.shape)
        if len(x.shape) == 3
        else node.apply(ops.transpose, y, perm=HEADS_FOR_TOKENS)
    )


def _rotated(node: OnnxNode, x: Value, positions: Value, caches: int, interleaved: bool) -> Value:
    """By the cosines and sines at the inputs from `caches` on."""
    cos = of_rank(node.floats(caches), 2, "a cache")
    sin, width = (
        node.graph.conform(node.floats(caches + 1), cos.shape),
        node.known(x.shape[3], "a head's size"),
    )
    if not 0 < (rotated := 2 * node.known(cos.shape[1], "the width of the caches")) <= width:
        raise ModelError(f"it cannot rotate {rotated} of {width} numbers.")
    if len(positions.shape) > 1:
        positions = node.graph.conform(positions, (positions.shape[0], x.shape[1]))
        positions = stretchable(node, positions, x.shape[:2], "a position")
    require_within(node, positions, 0, cos.shape[0] - 1, "a position")
    cos, sin = (node.apply(ops.gather, table, positions) for table in (cos, sin))
    return node.apply(rotary, x, cos, sin, interleaved=interleaved)


def _cut_into_heads(node: OnnxNode, x: Value, heads: int) -> Value:
    hidden = node.known(of_rank(x, 3, "a query, key or value").shape[2], "the hidden size")
    if heads < 1 or hidden % heads:
        raise ModelError(f"a hidden size of {hidden} does not make {heads} heads.")
    return node.apply(ops.reshape, x, shape=(*x.shape[:2], heads, hidden // heads))


def group_query_attention(node: OnnxNode) -> list[Value]:
    """A past may have room for the new tokens, or only hold the old ones. A prompt is padded at its end."""
    _refuse_extras(node)
    q, k, v = _operands(node)
    graph, (batch, tokens, _, width) = node.graph, q.shape
    (total,) = graph.extents([node.size(6)], "total_sequence_length is negative.")
    graph.require(term(total) >= tokens, "total_sequence_length is less than the number of new tokens.")
    starts = _starts(node, batch, tokens, total)
    q, k = _normalised(node, q, 14, "q_norm_epsilon"), _normalised(node, k, 15, "k_norm_epsilon")
    interleaved, (_, _, given) = node.flag("rotary_interleaved"), map(node.optional, (7, 8, 9))
    if node.flag("do_rotary"):
        positions = _positions(node, given, starts, tokens, total)
        q, k = (_rotated(node, x, positions, 7, interleaved) for x in (q, k))
    keys, values = (_present(node, node.optional(at), x, starts, total) for at, x in ((3, k), (4, v)))
    values = graph.conform(values, (*keys.shape[:3], values.shape[3]))
    y = node.apply(
        causal_attention,
        q,
        keys,
        values,
        starts,
        *([_bias(node, bias, q, total)] if (bias := node.optional(10)) else []),
        scale=node.number("scale", 0) or 1 / math.sqrt(node.known(width, "a head's size")),
        window=max(node.integer("local_window_size", -1), 0),
        softcap=node.number("softcap", 0),
    )
    return [node.apply(ops.reshape, y, shape=(batch, tokens, size(y.shape[2] * y.shape[3]))), keys, values]


def _bias(node: OnnxNode, bias: Value, q: Value, total: Size) -> Value:
    batch, tokens, heads, _ = q.shape
    keys = of_rank(bias, 4, "attention_bias").shape[3]
    node.graph.require(term(keys) >= total, "attention_bias is shorter than total_sequence_length.")
    bias = node.graph.conform(bias, (*bias.shape[:2], tokens, keys))
    return stretchable(node, bias, (batch, heads, tokens, keys), "attention_bias")


def _refuse_extras(node: OnnxNode) -> None:
    used = [name for position, name in _REFUSED_INPUTS.items() if node.optional(position)]
    used += ["smooth_softmax"] if node.integer("smooth_softmax", 0) > 0 else []
    used += [name for name in ("qk_output", "kv_cache_bit_width", "sliding_window_cache") if node.flag(name)]
    used += [] if node.flag("causal", True) else ["causal=0"]
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")
    if used:
        raise UnsupportedError(f"{used[0]} is not supported. Export the model without it.")
    if node.input().dtype != "float32":
        raise UnsupportedError(f"it is not supported for {node.input().dtype}.")


def _operands(node: OnnxNode) -> list[Value]:
    """Queries, keys and values, as (batch, tokens, heads, width)."""
    heads, groups = node.integer("num_heads"), node.integer("kv_num_heads")
    if min(heads, groups) < 1 or heads % groups:
        raise ModelError(f"{heads} heads cannot share {groups} heads of keys.")
    counts, first = (heads, groups, groups), of_rank(node.floats(), 3, "its queries")
    if node.optional(1) or node.optional(2):
        given = [of_rank(node.floats(at), 3, "a key or value") for at in range(3)]
        given = [node.graph.conform(x, (*first.shape[:2], x.shape[2])) for x in given]
    else:
        width = _cut_into_heads(node, first, sum(counts)).shape[3]
        given = parts_of(node, first, [count * width for count in counts])
    return [_cut_into_heads(node, x, count) for x, count in zip(given, counts)]


def _starts(node: OnnxNode, batch: Size, tokens: Size, total: Size) -> Value:
    """The position of each sample's first new token."""
    lasts = node.input(5)
    lasts = node.apply(ops.take, lasts, axis=1, position=0) if lasts.shape[1:] == (1,) else lasts
    lasts = node.apply(ops.cast, node.graph.conform(of_rank(lasts, 1, "seqlens_k"), [batch]), dtype="int64")
    require_within(node, lasts, 0, size(total - 1), "an entry of seqlens_k")
    starts = node.apply(ops.sub, lasts, node.graph.from_sizes([size(tokens - 1)], ()))
    return node.apply(ops.maximum, starts, Value.of(np.array(0, np.int64)))


def _normalised(node: OnnxNode, x: Value, position: int, attribute: str) -> Value:
    epsilon, scale = node.number(attribute, node.number("qk_norm_epsilon", 1e-6)), node.optional(position)
    return node.apply(ops.rms_norm, x, scale, epsilon=epsilon) if scale else x


def _positions(node: OnnxNode, given: Value | None, starts: Value, tokens: Size, total: Size) -> Value:
    """A first prompt counts on from the first of those that are given."""
    steps = node.apply(ramp, scalar(0, starts), scalar(1, starts), count=tokens)
    if given is None:
        return node.apply(ops.add, node.apply(ops.expand_dims, starts, axes=1), steps)
    given = node.graph.conform(of_rank(given, 2, "position_ids"), (starts.shape[0], tokens))
    first = node.apply(strided_slice, given, starts=(0, 0), steps=(1, 1), shape=(1, 1))
    is_first_prompt = node.apply(ops.equal, *(node.graph.from_sizes([n], ()) for n in (tokens, total)))
    return node.apply(ops.where, is_first_prompt, node.apply(ops.add, first, steps), given)


def _present(node: OnnxNode, past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    new = node.apply(ops.transpose, new, perm=HEADS_FOR_TOKENS)
    if past is None:
        node.graph.require_equal(
            total, new.shape[2], "with no past, total_sequence_length counts only new tokens."
        )
        return new
    length = of_rank(past, 4, "a past key or value").shape[2]
    past = node.graph.conform(past, (*new.shape[:2], length, new.shape[3]))
    require_within(node, starts, 0, length, "the number of past tokens")
    room = size(maximum(total - length, 0))
    past = node.apply(padded, past, pads=((0, 0), (0, 0), (0, room), (0, 0)), mode="constant")
    return node.apply(overwrite, past, new, starts, axis=2, circular=False)


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
}
