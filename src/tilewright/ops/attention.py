"""The attention of a language model, and the rotary embedding of its queries and keys."""

import math
from collections.abc import Callable

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size, ceil_div, index, known, size
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term
from tilewright.ops.online_softmax import LOWEST, Chunks, Tile

HEADS_FOR_TOKENS = (0, 2, 1, 3)  # the transpose between the layouts of queries and of keys
_QUERIES, _KEYS = 48, 64  # of a tile, and of a chunk


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turn the first pairs of each head. `x` is (batch, tokens, heads, width), and the others (..., pairs).

    A pair is two neighbours if `interleaved`, and else a number from each half of those that turn.
    """
    pairs = known(cos.shape[-1])

    def element(b: Term, t: Term, h: Term, d: Term) -> Term:
        pair, side = (d // 2 % pairs, d % 2) if interleaved else (d % pairs, d // pairs % 2)
        first, second = (pair * 2, pair * 2 + 1) if interleaved else (pair, pair + pairs)
        at = (*([0 if cos.shape[0] == 1 else b] if cos.rank == 3 else []), t, pair)
        u, v = x[b, t, h, first], x[b, t, h, second]
        turned = te.select(side < 1, u * cos[at] - v * sin[at], v * cos[at] + u * sin[at])
        return te.select(d < 2 * pairs, turned, x[b, t, h, d])

    return te.compute(x.shape, element, "rotary")


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float,
    window: int = 0,
    softcap: float = 0,
    tile: Tile | None = None,
) -> Tensor:
    """Each query attends to the keys up to its own position, or to the last `window` of those.

    `q` and the result are (batch, tokens, heads, width), and a sample's first token is at its `starts`.
    Without those, the tokens are the last of the keys. A `bias` broadcasts to (batch, heads, tokens, keys).
    `k` and `v` are (batch, groups, keys, width), of any float type, and a group of heads shares each.

    A group's queries, token by token, are cut into tiles, and its keys into chunks. Each chunk has a softmax
    of its own, and the results are rescaled to their common peak, so that no row of scores is ever whole.
    Chunks that no query of a tile can see are skipped. With a `tile`, the chunks merge one by one, as a GPU
    wants them to.
    """
    batch, tokens, heads, width = q.shape
    if known(heads) % known(k.shape[1]) or k.shape[3] != width or k.shape[:3] != v.shape[:3]:
        raise ExpressionError(f"queries {q.shape} do not fit keys {k.shape} and values {v.shape}.")
    if tile:
        return _online_attention(q, k, v, starts, bias, scale, window, softcap, tile)
    members, depth = known(heads) // known(k.shape[1]), known(v.shape[3])
    rows = members if tokens == 1 else _QUERIES
    tiles, chunks = (batch, k.shape[1], ceil_div(tokens * members, rows)), ceil_div(k.shape[2], _KEYS)

    def stage(role: Role, shape: tuple[Size, ...], formula: Callable[..., Term]) -> Tensor:
        return labelled(role, te.compute(shape, formula, role.name.lower()))

    def start(b: Term) -> Term:
        return Term(index(k.shape[2] - tokens)) if starts is None else starts[b].astype("int64")

    def reader(role: Role, x: Tensor) -> Callable[..., Term]:
        """Past the last token, which may be anything, the last is read again. Many queries share a copy."""

        def element(b: Term, g: Term, c: Term, j: Term, d: Term) -> Term:
            return x[b, g, te.minimum(c * _KEYS + j, start(b) + (tokens - 1)), d].astype("float32")

        if tokens == 1:
            return element
        copy = stage(role, (*x.shape[:2], chunks, _KEYS, x.shape[3]), element)
        return lambda *at: copy[at]

    def first_to_see(b: Term, t: Term, key: Term) -> Term:
        """Of a tile's rows."""
        return (key - start(b)) * members - t * rows

    def is_seen(b: Term, t: Term, c: Term) -> Term:
        seen = first_to_see(b, t, c * _KEYS) < rows
        return seen & (first_to_see(b, t, c * _KEYS + _KEYS - 1 + window) > 0) if window else seen

    def query(b: Term, g: Term, t: Term, r: Term, d: Term) -> Term:
        row = t * rows + r
        return q.padded((b, row // members, g * members + row % members, d), 0) * scale

    def masked(total: Term, b: Term, g: Term, t: Term, c: Term, j: Term, r: Term) -> Term:
        def has_come_to(key: Term) -> Term:  # in 32 bits, as the scores are
            return te.clamp(first_to_see(b, t, key), 0, rows).astype("int32") <= r.astype("int32")

        row = t * rows + r
        total = _adjusted(total, softcap, bias, b, g * members + row % members, row // members, c * _KEYS + j)
        seen = has_come_to(c * _KEYS + j)
        return te.select(seen & ~has_come_to(c * _KEYS + j + window) if window else seen, total, -math.inf)

    def product(b: Term, g: Term, t: Term, c: Term, j: Term, r: Term) -> Term:
        d = te.reduce_axis(width, "d")
        return te.sum(queries[b, g, t, r, d] * keys(b, g, c, j, d), over=d)

    def over_keys(merge: Callable[..., Term], term: Callable[[Term], Term]) -> Term:
        j = te.reduce_axis(_KEYS, "j")
        return merge(term(j), over=j)

    def peak(*at: Term) -> Term:
        return te.maximum(over_keys(te.max, lambda j: scores[(*at[:-1], j, at[-1])]), LOWEST)

    def mix(b: Term, g: Term, t: Term, c: Term, d: Term, r: Term) -> Term:
        return over_keys(te.sum, lambda j: weights[b, g, t, c, j, r] * values(b, g, c, j, d))

    def summary(*at: Term) -> Term:
        """A chunk's mixed values, and after them its peak and the sum of its weights."""
        d, row = at[-2], (*at[:-2], at[-1])
        return te.select(d < depth, mixed.padded(at, 0), te.select(d == depth, peaks[row], masses[row]))

    by_chunk, by_key = (*tiles, chunks), (*tiles, chunks, _KEYS, rows)
    queries = stage(Role.QUERIES, (*tiles, rows, width), query)
    keys, values = reader(Role.KEYS, k), reader(Role.VALUES, v)
    if tokens == 1:  # its products come one at a time, and are masked a vector at a time
        products = stage(Role.SCORES, by_key, product)
        scores = stage(Role.MASKED_SCORES, by_key, lambda *at: masked(products[at], *at))
    else:
        scores = stage(Role.SCORES, by_key, lambda *at: masked(product(*at), *at))
    peaks = stage(Role.CHUNK_PEAKS, (*by_chunk, rows), peak)
    weights = stage(Role.WEIGHTS, by_key, lambda *at: te.exp(scores[at] - peaks[(*at[:-2], at[-1])]))
    masses = stage(
        Role.CHUNK_MASSES,
        (*by_chunk, rows),
        lambda *at: over_keys(te.sum, lambda j: weights[(*at[:-1], j, at[-1])]),
    )
    mixed = stage(Role.MIXED_VALUES, (*by_chunk, depth, rows), mix)
    summaries = stage(Role.CHUNKS, (*by_chunk, depth + 2, rows), summary)
    te.only_where(summaries, lambda b, g, t, c, d, r: is_seen(b, t, c))
    attended = _merged(summaries, is_seen)

    def element(b: Term, t: Term, h: Term, d: Term) -> Term:
        row = t * members + h % members
        return attended[b, h // members, row // rows, d, row % rows]

    return te.compute((batch, tokens, heads, depth), element, "attention")


def _adjusted(score: Term, softcap: float, bias: Tensor | None, *at: Term) -> Term:
    score = te.tanh(score * (1 / softcap)) * softcap if softcap else score
    if bias is None:
        return score
    return score + bias.padded([*(0 if n == 1 else i for i, n in zip(at, bias.shape[:2])), *at[2:]], 0)


def _online_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    bias: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    tile: Tile,
) -> Tensor:
    """A tile's rows are tokens of one head or, for a single token, the heads that share its keys."""
    batch, tokens, heads, width = q.shape
    members, is_prompt = known(heads) // known(k.shape[1]), tokens != 1
    if not is_prompt:
        most, keys, _ = tile.in_float32()
        tile = Tile(max(n for n in range(1, most + 1) if members % n == 0), keys)
    down, across = (tile.queries, 1) if is_prompt else (1, tile.queries)  # its tokens and its heads

    def start(b: Term) -> Term:
        return Term(index(k.shape[2] - tokens)) if starts is None else starts[b].astype("int64")

    def head_and_token(h: Term, t: Term, r: Term) -> tuple[Term, Term]:
        return (h, t * down + r) if is_prompt else (h * across + r, t)

    def is_seen(b: Term, h: Term, t: Term, c: Term) -> Term:
        behind = start(b) + t * down - c * tile.keys  # from the chunk's first key to the tile's first token
        return (behind > -down) & (behind < tile.keys - 1 + window) if window else behind > -down

    def query(b: Term, h: Term, t: Term, r: Term, d: Term) -> Term:
        head, token = head_and_token(h, t, r)
        return q.padded((b, token, head, d), 0) * scale

    def reader(x: Tensor) -> Callable[..., Term]:
        def element(b: Term, h: Term, t: Term, c: Term, j: Term, d: Term) -> Term:
            key = c * tile.keys + j  # past the last token, the cache may hold anything
            found = x.padded((b, h * across // members, key, d), 0)
            return found if starts is None else te.select(key < start(b) + tokens, found, 0)

        return element

    def score(b: Term, h: Term, t: Term, c: Term, r: Term, j: Term) -> Term:
        (head, token), key = head_and_token(h, t, r), c * tile.keys + j
        behind = start(b) + token - key
        total = _adjusted(products[b, h, t, c, r, j], softcap, bias, b, head, token, key)
        return te.select((behind >= 0) & (behind < window) if window else behind >= 0, total, -math.inf)

    def row_of(b: Term, t: Term, h: Term) -> tuple[Term, ...]:
        return b, h // across, t // down, t % down + h % across

    counts = batch, known(heads) // across, ceil_div(tokens, down), ceil_div(k.shape[2], tile.keys)
    chunks = Chunks(counts, tile, is_seen)
    products = chunks.products(width, query, reader(k))
    return chunks.attended((batch, tokens, heads, v.shape[3]), row_of, score, reader(v))


def _merged(summaries: Tensor, is_seen: Callable[[Term, Term, Term], Term]) -> Tensor:
    *tiles, chunks, entries, rows = summaries.shape
    depth = size(entries - 2)

    def over_chunks(
        merge: Callable[..., Term], at: tuple[Term, ...], term: Callable[[Term], Term], unseen: float = 0
    ) -> Term:
        c = te.reduce_axis(chunks, "c")
        return merge(te.select(is_seen(at[0], at[2], c), term(c), unseen), over=c)

    def peak(*at: Term) -> Term:
        return over_chunks(te.max, at, lambda c: summaries[(*at[:3], c, depth, at[3])], LOWEST)

    def share(*at: Term) -> Term:
        return te.exp(summaries[(*at[:4], depth, at[4])] - peaks[(*at[:3], at[4])])

    def rescaled(at: tuple[Term, ...], entry: Term | Size) -> Term:
        return over_chunks(
            te.sum, at, lambda c: shares[(*at[:3], c, at[-1])] * summaries[(*at[:3], c, entry, at[-1])]
        )

    def element(*at: Term) -> Term:
        return rescaled(at, at[3]) * inverses[(*at[:3], at[4])]

    peaks = labelled(Role.PEAKS, te.compute((*tiles, rows), peak, "peaks"))
    shares = labelled(Role.SHARES, te.compute((*tiles, chunks, rows), share, "shares"))
    inverses = te.compute((*tiles, rows), lambda *at: 1 / rescaled(at, depth + 1), "inverse_masses")
    labelled(Role.INVERSE_MASSES, inverses)
    return labelled(Role.ATTENDED, te.compute((*tiles, depth, rows), element, "attended"))
