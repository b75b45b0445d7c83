"""Tables that describe tensors which lie one after another in a flat vector.

A table has a row for each tensor: its rank, and then its sizes, with 1s in front up to the table's width.
A rank of -1 stands for no tensor at all.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from tilewright import te
from tilewright.ir.index import Size, known
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term


def element_counts(table: Tensor) -> Tensor:
    def count(i: Term) -> Term:
        sizes = (table[i, column] for column in range(1, known(table.shape[1])))
        return reduce(operator.mul, sizes, (table[i, 0] >= 0).astype("int64"))

    return te.compute(table.shape[:1], count, "element_counts")


def widened(table: Tensor, *, width: int) -> Tensor:
    """With room for tensors of rank `width`."""
    added = width + 1 - known(table.shape[1])
    if not added:
        return table

    def entry(i: Term, column: Term) -> Term:
        return te.select(
            column == 0, table[i, 0], te.select(column <= added, 1, table.padded((i, column - added), 1))
        )

    return te.compute((table.shape[0], width + 1), entry, "widened")


def cut_table(lengths: Tensor, *, shape: Sequence[Size], axis: int) -> Tensor:
    """Of the parts of a tensor that is cut along an axis."""

    def entry(i: Term, column: Term) -> Term:
        sizes = [lengths[i] if d == axis else n for d, n in enumerate(shape)]
        return te.mux(column, [len(shape), *sizes])

    return te.compute((lengths.shape[0], len(shape) + 1), entry, "cut_table")


def any_misfit(table: Tensor, *, dims: Sequence[Size | None], may_be_absent: bool) -> Tensor:
    """A scalar: whether some tensor has another rank than `dims`, or other sizes than those that it gives."""
    i = te.reduce_axis(table.shape[0], "i")
    sizes = [table[i, 1 + d] for d in range(len(dims))]
    tests = [size < 0 if n is None else size != n for size, n in zip(sizes, dims)]
    misfit = reduce(operator.or_, tests, table[i, 0] != len(dims))
    if may_be_absent:
        misfit = misfit & ((table[i, 0] != -1) | (i != table.shape[0] - 1) | (i != 0))
    return te.compute(
        (), lambda: te.reduce(lambda a, b: [a[0] | b[0]], [False], [misfit], [i])[0], "any_misfit"
    )
