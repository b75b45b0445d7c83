"""Sequences of tensors.

A sequence is a list of parts. A part is one tensor, or a `Ragged` run of as many as a run finds. So a
sequence whose length is known costs nothing, and appending to any sequence only adds a part. It is packed
into a single run where a region hands it on, or where its tensors are picked at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Value
from tilewright.graph.regions import Iteration, loop
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, product, size
from tilewright.ops import indexing, ragged, reductions
from tilewright.ops.arguments import replaced, without
from tilewright.ops.movement import along_axis, reshaped, strided_slice


@dataclass(frozen=True)
class Outline:
    """What is known of some tensors of one type. With no ranks, there are none."""

    dtype: str
    ranks: frozenset[int] = frozenset()
    dims: tuple[Size | None, ...] = ()  # the sizes that all share, with 1s in front up to the highest rank

    @staticmethod
    def of(dtype: str, shape: Sequence[Size | None]) -> Outline:
        return Outline(dtype, frozenset([len(shape)]), tuple(shape))

    def including(self, others: Iterable[Outline]) -> Outline:
        outlines = [x for x in (self, *others) if x.ranks]
        width = max((len(x.dims) for x in outlines), default=0)
        columns = zip(*((1,) * (width - len(x.dims)) + x.dims for x in outlines))
        dims = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)
        return Outline(self.dtype, frozenset(rank for x in outlines for rank in x.ranks), dims)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Tensors that lie one after another in `data`, from `starts`. `ops/ragged.py` describes the table."""

    data: Value
    table: Value
    starts: Value
    outline: Outline

    @staticmethod
    def of(graph: Graph, data: Value, table: Value, outline: Outline) -> Ragged:
        counts = graph.apply(ragged.element_counts, table)
        return Ragged(data, table, graph.apply(reductions.scan, counts, axis=0, exclusive=True), outline)

    @property
    def length(self) -> Size:
        return self.table.shape[0]

    def entry(self, graph: Graph, position: Size, column: int, name: str) -> Size:
        """Of the table. It is 0 for a position past the end."""
        row = graph.apply(ops.take, self.table, axis=0, position=position)
        return graph.size_of(graph.scalars(row)[column], name)

    def start(self, graph: Graph, position: Size) -> Size:
        """Where a tensor starts in `data`, or where that ends."""
        if position == 0 or None not in self.outline.dims:
            return size(position * product(n for n in self.outline.dims if n is not None))
        found = graph.size_from(graph.apply(ops.take, self.starts, axis=0, position=position), "start")
        at_end = (term(position) == self.length).astype("int64")
        return graph.size_of(term(found) + at_end * self.data.shape[0], "start")

    def element(self, graph: Graph, position: Size, rank: int) -> Value:
        """The tensor at a position, if it has that rank."""
        dims = list(enumerate(self.outline.dims, 1))[len(self.outline.dims) - rank :]
        shape = [self.entry(graph, position, d, f"element.{d - 1}") if n is None else n for d, n in dims]
        flat = _run(graph, self.data, self.start(graph, position), product(shape))
        return graph.apply(reshaped, flat, shape=tuple(shape))

    def between(self, graph: Graph, first: Size, stop: Size) -> Ragged:
        begin, end = self.start(graph, first), self.start(graph, stop)
        data = _run(graph, self.data, begin, graph.size_of(term(end) - begin, "elements"))
        return Ragged.of(graph, data, _run(graph, self.table, first, size(stop - first)), self.outline)


@dataclass(eq=False)
class TensorSequence:
    """`graph` is where it was made. It is packed there, and not in each trip of a loop that reads it."""

    graph: Graph = field(repr=False)
    dtype: str
    parts: tuple[Value | Ragged, ...] = ()
    shortcut: Callable[[], Ragged] | None = None  # a quicker way to pack it

    @property
    def tensors(self) -> list[Value] | None:
        """All of them, if their number is known."""
        found = [part for part in self.parts if isinstance(part, Value)]
        return found if len(found) == len(self.parts) else None

    @property
    def length(self) -> Size:
        return size(sum(part.length if isinstance(part, Ragged) else 1 for part in self.parts))

    @cached_property
    def outline(self) -> Outline:
        outlines = (x.outline if isinstance(x, Ragged) else Outline.of(x.dtype, x.shape) for x in self.parts)
        return Outline(self.dtype).including(outlines)

    @cached_property
    def packed(self) -> Ragged:
        if len(self.parts) == 1 and isinstance(self.parts[0], Ragged):
            return self.parts[0]
        if self.shortcut:
            return self.shortcut()
        return Ragged.of(self.graph, *pack(self.graph, self.parts, self.outline), self.outline)


def pack(graph: Graph, parts: Sequence[Value | Ragged], outline: Outline) -> tuple[Value, Value]:
    """The data and the table. All else is joined to the first part at once, which a loop does in place."""
    width, vectors, tables = len(outline.dims), [], []
    for part in parts:
        if isinstance(part, Ragged):
            vectors.append(part.data)
            tables.append(graph.apply(ragged.widened, part.table, width=width))
        else:
            vectors.append(_flat(graph, part))
            row = [len(part.shape), *[1] * (width - len(part.shape)), *part.shape]
            tables.append(graph.from_sizes(row, (1, width + 1)))
    if not parts:
        return Value.of(np.zeros(0, outline.dtype)), Value.of(np.zeros((0, width + 1), np.int64))

    def joined(first: Value, *others: Value) -> Value:
        return graph.apply(ops.concat, first, graph.joined(others, 0)) if others else first

    return joined(*vectors), joined(*tables)


def cut(graph: Graph, x: Value, lengths: Value, axis: int, part: Size | None = None) -> Ragged:
    """`x` in parts along an axis. The `lengths` add up to that axis, and each is `part` if that is given."""
    table = graph.apply(ragged.cut_table, lengths, shape=x.shape, axis=axis)
    outline = Outline(x.dtype, frozenset([len(x.shape)]), (*x.shape[:axis], part, *x.shape[axis + 1 :]))
    if product(x.shape[:axis]) == 1:
        return Ragged.of(graph, _flat(graph, x), table, outline)
    starts = graph.apply(reductions.scan, lengths, axis=0, exclusive=True)

    def piece(body: Graph, step: Size) -> Value:
        start, n = (body.size_from(body.apply(ops.take, v, axis=0, position=step)) for v in (starts, lengths))
        return _flat(body, body.apply(strided_slice, x, **along_axis(x.shape, axis, start, part or n)))

    return Ragged.of(graph, _collected(graph, lengths.shape[0], x.dtype, piece), table, outline)


def unstacked(graph: Graph, x: Value, axis: int) -> Ragged:
    """The slices of `x` along an axis, without that axis."""
    shape = without(x.shape, [axis])
    row = graph.from_sizes([len(shape), *shape])
    table = graph.apply(ops.broadcast_to, row, shape=(x.shape[axis], len(shape) + 1))
    return Ragged.of(graph, _flat(graph, _moved(graph, x, axis, 0)), table, Outline.of(x.dtype, shape))


def concatenated(graph: Graph, run: Ragged, rank: int, axis: int, stacked: bool) -> Value:
    """Tensors of one rank, joined along an axis that they have or, if `stacked`, along a new one."""
    width = len(run.outline.dims)
    known = run.outline.dims[width - rank :]
    shared = [d for d in range(rank) if stacked or d != axis]
    if any(known[d] is None for d in shared):
        graph.require(term(run.length) > 0, "the sequence is empty, so the result has no shape.")
    columns = {d: 1 + width - rank + d for d in range(rank)}
    shape = [run.entry(graph, 0, columns[d], f"element.{d}") if n is None else n for d, n in enumerate(known)]
    wanted = {columns[d]: shape[d] for d in shared if known[d] is None}
    for column, n in (wanted | {0: rank} if len(run.outline.ranks) > 1 else wanted).items():
        sizes = graph.apply(ops.take, run.table, axis=1, position=column)
        differ = graph.apply(indexing.any_outside, sizes, low=n, high=n)
        graph.check(differ, "the tensors of the sequence have shapes that cannot be joined.")
    if stacked:
        return _moved(graph, graph.apply(reshaped, run.data, shape=(run.length, *shape)), 0, axis)

    if known[axis] is None:
        lengths = graph.apply(ops.take, run.table, axis=1, position=columns[axis])
        total = graph.size_from(graph.apply(ops.reduce_sum, lengths), "joined")
    else:
        total = size(run.length * shape[axis])
    if product(shape[:axis]) == 1:
        return graph.apply(reshaped, run.data, shape=replaced(shape, axis, total))

    def piece(body: Graph, step: Size) -> Value:
        return _flat(body, _moved(body, run.element(body, step, rank), axis, 0))

    data = _collected(graph, run.length, run.data.dtype, piece)
    return _moved(graph, graph.apply(reshaped, data, shape=(total, *without(shape, [axis]))), 0, axis)


def _collected(graph: Graph, count: Size, dtype: str, piece: Callable[[Graph, Size], Value]) -> Value:
    """So many vectors, end to end."""

    def trip(body: Graph, step: Size, carried: list[Value]) -> Iteration:
        return Iteration([body.apply(ops.concat, *carried, piece(body, step))])

    return loop(graph, trip, [Value.of(np.zeros(0, dtype))], count, growing=[0])[0][0]


def _flat(graph: Graph, x: Value) -> Value:
    return graph.apply(reshaped, x, shape=(product(x.shape),))


def _run(graph: Graph, x: Value, start: Size, length: Size) -> Value:
    return graph.apply(strided_slice, x, **along_axis(x.shape, 0, start, length))


def _moved(graph: Graph, x: Value, source: int, target: int) -> Value:
    others = without(range(len(x.shape)), [source])
    return graph.apply(ops.transpose, x, perm=(*others[:target], source, *others[target:]))
