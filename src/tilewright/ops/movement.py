"""Operators that repeat, join or surround tensors. Their indices never depend on data."""

import math
from collections.abc import Sequence

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size, maximum
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term
from tilewright.ops.arguments import (
    Pads,
    PerAxis,
    check_choice,
    check_symbols_agree,
    checked_axis,
    of_tensors,
    pad_pairs,
    per_axis,
    replaced,
    without,
)
from tilewright.ops.reductions import row_major


@of_tensors
def tile(x: Tensor, *, repeats: PerAxis) -> Tensor:
    """The whole of each axis several times: a b a b."""
    counts = per_axis("repeats", repeats, x.rank, least=0)
    return tiled(x, shape=tuple(n * count for n, count in zip(x.shape, counts)))


def tiled(x: Tensor, *, shape: Sequence[Size]) -> Tensor:
    """`x` again and again, until it fills `shape`."""
    if tuple(shape) == x.shape:
        return x

    def element(*at: Term) -> Term:
        return x[tuple(i if m == n else i % maximum(n, 1) for i, m, n in zip(at, shape, x.shape))]

    return te.compute(shape, element, "tile")


@of_tensors
def repeat(x: Tensor, *, repeats: PerAxis) -> Tensor:
    """Each element several times, which is nearest-neighbour upsampling: a a b b."""
    counts = per_axis("repeats", repeats, x.rank, least=0)
    shape = tuple(n * count for n, count in zip(x.shape, counts))
    if shape == x.shape:
        return x
    return te.compute(shape, lambda *at: x[tuple(i // n for i, n in zip(at, counts))], "repeat")


@of_tensors
def concat(*xs: Tensor, axis: int = 0) -> Tensor:
    if not xs:
        raise ExpressionError("concat needs at least one tensor.")
    axis = checked_axis(axis, xs[0].rank)
    for x in (x for x in xs if x.rank == xs[0].rank):
        for other in without(range(x.rank), [axis]):
            check_symbols_agree(xs[0], other, x, other)
    if len({(x.dtype, x.rank, without(x.shape, [axis])) for x in xs}) > 1:
        shown = ", ".join(f"{x.dtype}{list(x.shape)}" for x in xs)
        raise ExpressionError(f"cannot join {shown}: they may differ only in the size of axis {axis}.")
    parts = [x for x in xs if x.shape[axis] != 0] or [xs[0]]
    if len(parts) == 1:
        return parts[0]
    starts: list[Size] = [0]
    for part in parts:
        starts.append(starts[-1] + part.shape[axis])

    def read(at: tuple[Term, ...], first: int, stop: int) -> Term:
        """By halves, so that the formula stays shallow however many parts there are."""
        if stop - first == 1:
            return parts[first].padded(replaced(at, axis, at[axis] - starts[first]), 0)
        middle = (first + stop) // 2
        return te.select(at[axis] < starts[middle], read(at, first, middle), read(at, middle, stop))

    return te.compute(replaced(xs[0].shape, axis, starts[-1]), lambda *at: read(at, 0, len(parts)), "concat")


@of_tensors
def pad(x: Tensor, *, pads: Pads, mode: str = "constant", value: float = 0) -> Tensor:
    """Add (before, after) elements to each axis. The modes are NumPy's: constant, edge, reflect, wrap."""
    pairs = pad_pairs(pads, x.rank)
    check_choice("padding mode", mode, ("constant", "edge", "reflect", "wrap"))
    if value:
        te.const(value, x.dtype)  # refuses a value that the type cannot hold
    if mode != "constant" and any(n == 0 and any(pair) for n, pair in zip(x.shape, pairs)):
        raise ExpressionError(f"an empty axis of {x.shape} has no elements to pad with.")
    return padded(x, pads=pairs, mode=mode, value=value)


def padded(x: Tensor, *, pads: Sequence[tuple[Size, Size]], mode: str, value: float = 0) -> Tensor:
    """As `pad`, by amounts that may be symbolic."""
    if not any(map(any, pads)):
        return x

    def source(i: Term, n: Size) -> Operand:
        match mode:
            case "edge":
                return te.minimum(te.maximum(i, 0), n - 1)
            case "wrap":
                return i % maximum(n, 1)
            case "reflect":
                period = maximum(2 * (n - 1), 1)
                return te.minimum(i % period, period - i % period)
        return i

    def element(*at: Term) -> Term:
        point = [source(i - p[0], n) if any(p) else i for i, n, p in zip(at, x.shape, pads)]
        return x.padded(point, value if mode == "constant" else 0)

    return te.compute([n + sum(pair) for n, pair in zip(x.shape, pads)], element, "pad")


@of_tensors
def triangle(x: Tensor, *, upper: bool = True, diagonal: Size = 0) -> Tensor:
    """Each matrix with zeros below (for `upper`) or above one diagonal."""
    if x.rank < 2:
        raise ExpressionError(f"{x.shape} holds no matrices to take a triangle of: it needs two axes.")

    def element(*at: Term) -> Term:
        offset = at[-1] - at[-2]
        return te.select(offset >= diagonal if upper else offset <= diagonal, x[at], 0)

    return te.compute(x.shape, element, "triangle")


# Tensors that are made from sizes and scalars.


def listed(*, elements: Sequence[Expr], shape: Sequence[int]) -> Tensor:
    """A small tensor whose elements, in row-major order, are formulas of symbolic sizes."""
    return te.compute(shape, lambda *at: te.mux(row_major(at, shape), elements), "listed")


def ramp(start: Tensor, step: Tensor, *, count: Size) -> Tensor:
    def element(i: Term) -> Term:
        steps = i.astype(start.dtype)
        value = start[()] + steps * step[()]
        if start.dtype not in FLOATS:
            return value
        # The way from one end of the type to the other is twice its largest number.
        return te.select(abs(value) < math.inf, value, 2 * (start[()] / 2 + steps * (step[()] / 2)))

    return te.compute((count,), element, "ramp")
