"""Operators that read at indices held in a tensor. A negative index counts from the end.

The language clamps such an index, so a bad one is harmless. `any_outside` is how to notice it.
"""

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import INTEGERS
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import of_tensors
from tilewright.ops.axes import checked_axis, replaced, without


@of_tensors
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """NumPy's `take`: the axes of `indices` replace one axis of `x`."""
    axis = checked_axis(axis, x.rank)
    end = axis + indices.rank

    def element(*at: Term) -> Term:
        return x[(*at[:axis], wrapped(indices[at[axis:end]], x.shape[axis]), *at[end:])]

    return te.compute(replaced(x.shape, axis, *indices.shape), element, "gather")


def gather_columns(x: Tensor, indices: Tensor, *, dtype: str) -> Tensor:
    """Rows of the transpose of a matrix, in another type."""

    def element(*at: Term) -> Term:
        return x[at[-1], wrapped(indices[at[:-1]], x.shape[1])].astype(dtype)

    return te.compute((*indices.shape, x.shape[0]), element, "gather")


@of_tensors
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """For each element of `indices`, the element of `x` at the same point but for one axis."""
    axis = checked_axis(axis, x.rank)
    others = zip(without(indices.shape, [axis]), without(x.shape, [axis]))
    if indices.rank != x.rank or any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in others):
        raise ExpressionError(f"indices of shape {indices.shape} do not fit {x.shape} along axis {axis}.")

    def element(*at: Term) -> Term:
        return x[replaced(at, axis, wrapped(indices[at], x.shape[axis]))]

    return te.compute(indices.shape, element, "gather_elements")


def any_outside(indices: Tensor, *, low: Size, high: Size) -> Tensor:
    """A scalar: whether some index is below `low` or above `high`."""
    axes = [te.reduce_axis(n, f"r{d}") for d, n in enumerate(indices.shape)]
    i = _widened(indices[tuple(axes)])
    bad = (i < low) | (i > high)
    found = te.reduce(lambda a, b: [a[0] | b[0]], [False], [bad], axes)[0] if axes else bad
    return te.compute((), lambda: found, "any_outside")


def _widened(i: Term) -> Term:
    if i.dtype not in INTEGERS or i.dtype == "uint64":
        raise ExpressionError(f"indices must be integers that fit in int64, not {i.dtype}.")
    return i.astype("int64")


def wrapped(i: Term, size: Size) -> Term:
    i = _widened(i)
    return te.select(i < 0, i + size, i)
