"""Attention by an online softmax, in which a tile of queries goes through the keys a chunk at a time.

Each chunk has a softmax of its own, which gives a peak, a mass and mixed values. Two such triples merge by
rescaling to the greater peak. That is associative, so it is an ordinary reduction over the chunks: it can
run in registers, and `rfactor` splits it over the keys.

A stage's leading indices name a tile and a chunk. All are padded to whole tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright import te
from tilewright.ir.index import Size, ceil_div, index, known
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term, fma
from tilewright.ops.arguments import broadcast_point, broadcast_shape

Formula: TypeAlias = Callable[..., Term]
# When a row gives zeros and not NaN: if all its scores are minus infinity, or whenever its weights are NaN.
Zeros: TypeAlias = Literal["never", "if masked", "if NaN"]

LOWEST = float(np.finfo(np.float32).min)
_FRAGMENT = 16  # the multiple that tensor cores take


class Tile(NamedTuple):
    queries: int
    keys: int
    dtype: str = "float32"  # that the operands of both products are rounded to

    def in_float32(self) -> "Tile":
        """One that takes no more memory, for where the rows are too few for tensor cores."""
        return self if self.dtype == "float32" else Tile(self.queries // 2, self.keys // 2)

    def padded(self, width: Size) -> int:
        return known(width) if self.dtype == "float32" else -(-known(width) // _FRAGMENT) * _FRAGMENT


class Chunks(NamedTuple):
    """`shape` counts the tiles, along any number of axes, and then the chunks of each."""

    shape: tuple[Size, ...]
    tile: Tile
    is_seen: Formula | None = None  # of a tile and a chunk, which is skipped if not

    def products(self, width: Size, query: Formula, key: Formula) -> Tensor:
        """`query` takes a tile, a row and a place along the width. `key` takes a chunk too."""
        (rows, count, dtype), width = self.tile, self.tile.padded(width)
        queries = te.compute((*self.shape[:-1], rows, width), lambda *at: query(*at).astype(dtype), "queries")
        keys = self._stage(Role.KEYS, (count, width), lambda *at: key(*at).astype(dtype))
        labelled(Role.QUERIES, queries)
        d = te.reduce_axis(width, "d")

        def product(*at: Term) -> Term:
            return te.sum(_wide(queries[(*at[:-3], at[-2], d)]) * _wide(keys[(*at[:-2], at[-1], d)]), over=d)

        return self._stage(Role.SCORES, (rows, count), product)

    def attended(
        self,
        shape: Sequence[Size],
        row_of: Callable[..., Sequence[Term]],
        score: Formula,
        value: Formula,
        zeros: Zeros = "never",
    ) -> Tensor:
        """`row_of` gives the tile and the row for all but the last index of the result."""
        (rows, count, dtype), depth = self.tile, self.tile.padded(shape[-1])

        def over_keys(merge: Formula, term: Formula) -> Term:
            j = te.reduce_axis(count, "j")
            return merge(term(j), over=j)

        def peak(*at: Term) -> Term:
            return te.maximum(over_keys(te.max, lambda j: scores[(*at, j)]), LOWEST)

        def mass(*at: Term) -> Term:
            return over_keys(te.sum, lambda j: _wide(weights[(*at, j)]))

        def mix(*at: Term) -> Term:
            return over_keys(
                te.sum, lambda j: _wide(weights[(*at[:-1], j)]) * _wide(values[(*at[:-2], j, at[-1])])
            )

        def element(*at: Term) -> Term:
            (*tile, r), c = row_of(*at[:-1]), te.reduce_axis(self.shape[-1], "c")
            terms = [peaks[(*tile, c, r)], masses[(*tile, c, r)], mixed[(*tile, c, r, at[-1])]]
            nothing = LOWEST, 0, 0
            if self.is_seen:
                terms = [te.select(self.is_seen(*tile, c), *pair) for pair in zip(terms, nothing)]
            _, total, sums = te.reduce(_rescaled_sum, nothing, terms, c, "online_softmax")
            if zeros == "never":  # but a sum over no keys at all is 0
                return te.select(Term(index(self.shape[-1])) > 0, sums / total, 0)
            return te.select(total == 0 if zeros == "if masked" else ~(total > 0), 0, sums / total)

        scores = self._stage(Role.MASKED_SCORES, (rows, count), score)
        peaks = self._stage(Role.CHUNK_PEAKS, (rows,), peak)
        weights = self._stage(
            Role.WEIGHTS, (rows, count), lambda *at: te.exp(scores[at] - peaks[at[:-1]]).astype(dtype)
        )
        masses = self._stage(Role.CHUNK_MASSES, (rows,), mass)
        values = self._stage(Role.VALUES, (count, depth), lambda *at: value(*at).astype(dtype))
        mixed = self._stage(Role.MIXED_VALUES, (rows, depth), mix)
        return labelled(Role.ONLINE_SOFTMAX, te.compute(shape, element, "attention"))

    def _stage(self, role: Role, inside: tuple[Size, ...], formula: Formula) -> Tensor:
        tensor = labelled(role, te.compute((*self.shape, *inside), formula, role.name.lower()))
        if is_seen := self.is_seen:
            te.only_where(tensor, lambda *at: is_seen(*at[: len(self.shape)]))
        return tensor


def tiled_scores(q: Tensor, k: Tensor, *, tile: Tile) -> Tensor:
    """`q @ k`, as a view of tiles. Elementwise work may follow, and then `online_attention`."""
    batch, (queries, width), keys = broadcast_shape(q.shape[:-2], k.shape[:-2]), q.shape[-2:], k.shape[-1]
    chunks = _chunks(batch, queries, keys, tile)
    rows, count, _ = chunks.tile
    products = chunks.products(
        width,
        lambda *at: _element(q, at[:-3], at[-3] * rows + at[-2], at[-1]),
        lambda *at: _element(k, at[:-4], at[-1], at[-3] * count + at[-2]),
    )

    def score(*at: Term) -> Term:
        *outer, i, j = at
        return products[(*outer, i // rows, j // count, i % rows, j % count)]

    return te.compute((*batch, queries, keys), score, "matmul")


def online_attention(scores: Tensor, v: Tensor, *, tile: Tile, zeros: Zeros) -> Tensor:
    """The softmax of each row of `scores`, times `v`."""
    batch, (queries, keys) = broadcast_shape(scores.shape[:-2], v.shape[:-2]), scores.shape[-2:]
    chunks = _chunks(batch, queries, keys, tile)
    rows, count, _ = chunks.tile
    return chunks.attended(
        (*batch, queries, v.shape[-1]),
        lambda *at: (*at[:-1], at[-1] // rows, at[-1] % rows),
        lambda *at: _element(scores, at[:-4], at[-4] * rows + at[-2], at[-3] * count + at[-1], -math.inf),
        lambda *at: _element(v, at[:-4], at[-3] * count + at[-2], at[-1]),
        zeros,
    )


def from_diagonals(x: Tensor, *, rows: int) -> Tensor:
    """Matrices that are the same all along each diagonal. `x` lists those from the lower left corner on."""
    shape = *x.shape[:-1], rows, x.shape[-1] - rows + 1
    return te.compute(shape, lambda *at: x[(*at[:-2], at[-1] - at[-2] + (rows - 1))], "from_diagonals")


def _chunks(batch: Sequence[Size], queries: Size, keys: Size, tile: Tile) -> Chunks:
    tile = tile.in_float32()._replace(queries=1) if queries == 1 else tile
    return Chunks((*batch, ceil_div(queries, tile.queries), ceil_div(keys, tile.keys)), tile)


def _element(x: Tensor, batch: Sequence[Term], row: Term, column: Term, outside: float = 0) -> Term:
    return x.padded((*broadcast_point(x.shape[:-2], batch), row, column), outside)


def _wide(x: Term) -> Term:
    return x.astype("float32")


def _rescaled_sum(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    share, rises = te.exp(-abs(a[0] - b[0])), a[0] < b[0]
    old, new = te.select(rises, share, 1), te.select(rises, 1, share)
    return [te.maximum(a[0], b[0]), *(fma(x, old, y * new) for x, y in zip(a[1:], b[1:]))]
