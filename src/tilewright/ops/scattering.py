"""Operators that write at indices held in a tensor. Updates of one element apply in row-major order.

As in `gathering`, a negative index counts from the end and a bad one is clamped.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size, known, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.axes import checked_axis, replaced, without
from tilewright.ops.gathering import wrapped
from tilewright.ops.procedures import Steps, updated

_REDUCTIONS: dict[str, Callable[[Term, Term], Term]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == "bool" else old + new,
    "mul": lambda old, new: old & new if old.dtype == "bool" else old * new,
    "max": lambda old, new: old | new if old.dtype == "bool" else te.maximum(old, new),
    "min": lambda old, new: old & new if old.dtype == "bool" else te.minimum(old, new),
}


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    """Each update goes to the same point of `x`, but for one axis, where `indices` says."""
    axis = checked_axis(axis, x.rank)

    def steps(p: Steps, out: Tensor, *line: Term) -> None:
        with p.loop(indices.shape[axis]) as i:
            at = (*line[:axis], i, *line[axis:])
            target = out[replaced(at, axis, wrapped(indices[at], x.shape[axis]))]
            p.set(target, _REDUCTIONS[reduction](target, updates[at]))

    _check_updates(x, updates, indices.shape)
    lines = without(indices.shape, [axis])
    return updated(x.shape, lambda *at: x[at], lines, steps, indices.shape[axis], "scatter_elements")


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """Each row of `indices` gives the leading indices of the slice of `x` that one update goes to."""
    rows, depth = indices.shape[:-1], known(indices.shape[-1])

    def steps(p: Steps, out: Tensor, *inside: Term) -> None:
        with ExitStack() as loops:
            row = [loops.enter_context(p.loop(n)) for n in rows]
            target = out[(*(wrapped(indices[(*row, d)], x.shape[d]) for d in range(depth)), *inside)]
            p.set(target, _REDUCTIONS[reduction](target, updates[(*row, *inside)]))

    _check_updates(x, updates, (*rows, *x.shape[depth:]))
    return updated(x.shape, lambda *at: x[at], x.shape[depth:], steps, product(rows), "scatter_nd")


def _check_updates(x: Tensor, updates: Tensor, shape: Sequence[Size]) -> None:
    if (updates.dtype, updates.rank) != (x.dtype, len(shape)):
        raise ExpressionError(
            f"the updates must be {x.dtype}{list(shape)}, not {updates.dtype}{list(updates.shape)}."
        )
