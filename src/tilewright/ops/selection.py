"""Operators that choose each element by comparing or looking up positions that a tensor holds."""

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.axes import replaced, without
from tilewright.ops.gathering import wrapped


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
