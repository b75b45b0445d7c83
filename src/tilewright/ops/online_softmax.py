"""Attention by an online softmax, in which a tile of queries goes through the keys a chunk at a time.

Each chunk has a softmax of its own, which gives a peak, a mass and mixed values. Two such triples merge by
rescaling to the greater peak. That is associative, so it is an ordinary reduction over the chunks: it can
run in registers, and `rfactor` splits it over the keys.

A stage's leading indices name a tile and a chunk. All are padded to whole tiles.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright import te
from tilewright.ir.index import Size, known
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term, fma

Formula: TypeAlias = Callable[..., Term]

LOWEST = float(np.finfo(np.float32).min)
_FRAGMENT = 16  # the multiple that tensor cores take


class Tile(NamedTuple):
    queries: int
    keys: int
    dtype: str = "float32"  # that the operands of both products are rounded to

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
        or_zeros: bool = False,
    ) -> Tensor:
        """`row_of` gives the tile and the row for all but the last index of the result.

        With `or_zeros`, a row whose scores are all minus infinity gives zeros, and not NaN.
        """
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
            return te.select(total == 0, 0, sums / total) if or_zeros else sums / total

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


def _wide(x: Term) -> Term:
    return x.astype("float32")


def _rescaled_sum(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    share, rises = te.exp(-abs(a[0] - b[0])), a[0] < b[0]
    old, new = te.select(rises, share, 1), te.select(rises, 1, share)
    return [te.maximum(a[0], b[0]), *(fma(x, old, y * new) for x, y in zip(a[1:], b[1:]))]
