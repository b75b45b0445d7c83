"""Steps of Gaussian elimination on the square matrices in the last two axes."""

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.reductions import best_position


def pivot_rows(x: Tensor) -> Tensor:
    """The row whose first element is the largest."""
    row = te.reduce_axis(x.shape[-2], "row")
    return te.compute(
        x.shape[:-2], lambda *at: best_position(abs(x[(*at, row, 0)]), row, (row,)), "pivot_rows"
    )


def pivots(x: Tensor, rows: Tensor) -> Tensor:
    """The first element of those rows, negated where moving the row to the top takes a swap."""

    def element(*at: Term) -> Term:
        pivot = x[(*at, rows[at], 0)]
        return te.select(rows[at] == 0, pivot, -pivot)

    return te.compute(rows.shape, element, "pivots")


def eliminate(x: Tensor, rows: Tensor) -> Tensor:
    """What is left, a row and a column smaller, once those rows have cleared the first column."""

    def element(*at: Term) -> Term:
        outer, i, j = at[:-2], at[-2] + 1, at[-1] + 1
        top = rows[outer]
        row, pivot = te.select(i == top, 0, i), x[(*outer, top, 0)]
        factor = te.select(pivot == 0, 0, x[(*outer, row, 0)] / pivot)
        return x[(*outer, row, j)] - factor * x[(*outer, top, j)]

    return te.compute((*x.shape[:-2], x.shape[-2] - 1, x.shape[-1] - 1), element, "eliminate")
