"""Gathers and scatters: operators that read or write at indices held in a tensor.

A negative index counts from the end. One that is out of range is clamped, and so is harmless.
`any_outside` is how to notice it.
"""

from collections.abc import Callable
from contextlib import ExitStack

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS, INTEGERS
from tilewright.ir.index import Size, known, product
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import checked_axis, of_tensors, pointwise, replaced, without
from tilewright.ops.elementwise import cast
from tilewright.ops.procedures import Steps, updated

_REDUCTIONS: dict[str, Callable[[Term, Term], Term]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == "bool" else old + new,
    "mul": lambda old, new: old & new if old.dtype == "bool" else old * new,
    "max": lambda old, new: old | new if old.dtype == "bool" else te.maximum(old, new),
    "min": lambda old, new: old & new if old.dtype == "bool" else te.minimum(old, new),
}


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


def gather_nd(x: Tensor, indices: Tensor, *, batch: int) -> Tensor:
    """The last axis of `indices` holds a point in the axes of `x` that follow `batch` shared ones."""
    depth = indices.shape[-1] if indices.rank else None
    fits = isinstance(depth, int) and 0 <= batch < indices.rank and batch + depth <= x.rank
    if not (fits and isinstance(depth, int) and indices.shape[:batch] == x.shape[:batch]):
        raise ExpressionError(f"indices of shape {indices.shape} do not fit {x.shape}, with {batch} shared.")

    def element(*at: Term) -> Term:
        outer, inner = at[: indices.rank - 1], at[indices.rank - 1 :]
        point = [wrapped(indices[(*outer, d)], x.shape[batch + d]) for d in range(depth)]
        return x[(*at[:batch], *point, *inner)]

    return te.compute((*indices.shape[:-1], *x.shape[batch + depth :]), element, "gather_nd")


def one_hot(indices: Tensor, values: Tensor, *, axis: int, depth: Size, wrap: bool = False) -> Tensor:
    """`values[1]` where a new axis equals the index, and `values[0]` elsewhere. -1 may `wrap` round."""

    def element(*at: Term) -> Term:
        i = indices[without(at, [axis])].astype("int64")
        hit = (i == at[axis]) | (i == at[axis] - depth) if wrap else i == at[axis]
        return te.select(hit, values[1], values[0])

    return te.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element, "one_hot")


def reverse_prefixes(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    """Each sequence of a batch with its first `lengths[b]` steps reversed."""

    def element(*at: Term) -> Term:
        t, length = at[time_axis], lengths[at[batch_axis]].astype("int64")
        return x[replaced(at, time_axis, te.select(t < length, length - 1 - t, t))]

    return te.compute(x.shape, element, "reverse_prefixes")


def overwrite(x: Tensor, update: Tensor, starts: Tensor, *, axis: int, circular: bool) -> Tensor:
    """`x` with `update` written along an axis, from `starts[b]` on for each b of the first axis."""

    def element(*at: Term) -> Term:
        i = at[axis] - starts[at[0]].astype("int64")
        i = i % x.shape[axis] if circular else i
        return te.select((i >= 0) & (i < update.shape[axis]), update[replaced(at, axis, i)], x[at])

    return te.compute(x.shape, element, "overwrite")


# The positions of the true elements of a mask.


def count_true(mask: Tensor) -> Tensor:
    i = te.reduce_axis(mask.shape[0], "i")
    return te.compute((), lambda: te.sum(mask[i].astype("int64"), over=i), "count_true")


def true_positions(mask: Tensor, *, count: Size) -> Tensor:
    """Where the first `count` true elements of a vector are."""

    def steps(p: Steps, out: Tensor) -> None:
        found = p.variable(0, "found")
        with p.loop(mask.shape[0]) as i, p.when(found < count):
            p.set(out[found], i)  # kept only if it counts, which spares a branch on the data
            p.set(found, found + mask[i].astype("int64"))

    return updated((count,), lambda i: 0, (), steps, mask.shape[0], "true_positions")


def unravel(positions: Tensor, *, shape: tuple[Size, ...]) -> Tensor:
    """Row `d` has the index along axis `d` of each position in a row-major tensor."""

    def element(axis: Term, i: Term) -> Term:
        rest, digits = positions[i], []
        for n in shape[:0:-1]:
            digits.append(rest % n)
            rest = rest // n
        return te.mux(axis, [rest, *digits[::-1]])

    return te.compute((len(shape), *positions.shape), element, "unravel")


# Scatters. Updates of one element apply in row-major order.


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
