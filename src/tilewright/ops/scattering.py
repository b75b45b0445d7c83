"""Operators that write at indices held in a tensor. Updates of one element apply in row-major order.

As in `gathering`, a negative index counts from the end and a bad one is clamped.
"""

from collections.abc import Callable
from contextlib import ExitStack

from tilewright import te
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import known, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arithmetic import cast
from tilewright.ops.axes import checked_axis, replaced, without
from tilewright.ops.broadcasting import pointwise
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
    if reduction == "mean":
        return _mean(x, updates, lambda a, b: scatter_elements(a, indices, b, axis=axis, reduction="add"))

    def steps(p: Steps, out: Tensor, *line: Term) -> None:
        with p.loop(indices.shape[axis]) as i:
            at = (*line[:axis], i, *line[axis:])
            target = out[replaced(at, axis, wrapped(indices[at], x.shape[axis]))]
            p.set(target, _REDUCTIONS[reduction](target, updates[at]))

    lines = without(indices.shape, [axis])
    return updated(x.shape, lambda *at: x[at], lines, steps, indices.shape[axis], "scatter_elements")


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """Each row of `indices` gives the leading indices of the slice of `x` that one update goes to."""
    rows, depth = indices.shape[:-1], known(indices.shape[-1])
    if reduction == "mean":
        return _mean(x, updates, lambda a, b: scatter_nd(a, indices, b, reduction="add"))

    def steps(p: Steps, out: Tensor, *inside: Term) -> None:
        with ExitStack() as loops:
            row = [loops.enter_context(p.loop(n)) for n in rows]
            target = out[(*(wrapped(indices[(*row, d)], x.shape[d]) for d in range(depth)), *inside)]
            p.set(target, _REDUCTIONS[reduction](target, updates[(*row, *inside)]))

    return updated(x.shape, lambda *at: x[at], x.shape[depth:], steps, product(rows), "scatter_nd")


def _mean(x: Tensor, updates: Tensor, add: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An element's old value counts as one of the terms. Integers round down."""

    def total(part: Callable[[Term], Term]) -> Tensor:
        return add(pointwise("part", part, x), pointwise("part", part, updates))

    counts = total(lambda v: te.const(1, "int64"))
    if x.dtype in FLOATS:
        return pointwise("mean", lambda a, n: a / n, add(x, updates), cast(counts, dtype=x.dtype))
    # The two halves of each term are summed apart, so that no sum overflows.
    wide, half = "uint64" if x.dtype == "uint64" else "int64", 2**32
    highs, lows = total(lambda v: v.astype(wide) // half), total(lambda v: v.astype(wide) % half)

    def element(*at: Term) -> Term:
        high, n = highs[at], counts[at].astype(wide)
        return (high // n * half + (high % n * half + lows[at]) // n).astype(x.dtype)

    return te.compute(x.shape, element, "mean")
