"""Operators that only move data: reshapes, transposes, slices, joins and padding.

Their indices never depend on data, so most fuse into their readers' indices and cost nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, Size, index, maximum, product, size, symbols
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term
from tilewright.ops.arguments import (
    Axes,
    Pads,
    PerAxis,
    RankError,
    broadcast_point,
    check_choice,
    check_symbols_agree,
    checked_axes,
    checked_axis,
    is_whole,
    of_tensors,
    pad_pairs,
    per_axis,
    replaced,
    whole,
    without,
)
from tilewright.ops.reductions import row_major

Bounds: TypeAlias = int | Sequence[int | None] | None


@of_tensors
def identity(x: Tensor) -> Tensor:
    """A copy, for where a result needs storage of its own."""
    return te.compute(x.shape, lambda *at: x[at], "identity")


@of_tensors
def reshape(x: Tensor, *, shape: Size | Sequence[Size]) -> Tensor:
    """One size may be -1, which stands for whatever the others leave."""
    asked = _sizes(shape)
    sizes = list(asked)
    if sizes.count(-1) == 1 and all(isinstance(n, Index) or n == -1 or n > 0 for n in sizes):
        sizes[sizes.index(-1)] = size(product(x.shape) // product(n for n in sizes if n != -1))
    if any(isinstance(n, int) and n < 0 for n in sizes):
        raise ExpressionError(f"cannot reshape {x.shape} to {asked}. Beside one -1, sizes must be positive.")
    if product(sizes) != product(x.shape):
        raise ExpressionError(
            f"cannot reshape {x.shape} to {asked}: the sizes must multiply to {product(x.shape)}."
        )
    return reshaped(x, shape=sizes)


def reshaped(x: Tensor, *, shape: Sequence[Size]) -> Tensor:
    """As `reshape`, where the caller sees to it that the element counts agree."""
    if tuple(shape) == x.shape:
        return x
    return te.compute(shape, lambda *at: x.padded(_source(at, shape, x.shape), 0), "reshape")


def _source(at: Sequence[Term], shape: Sequence[Size], old: Sequence[Size]) -> list[Operand]:
    """Division by symbols seldom simplifies, so runs of axes with equal counts are kept apart."""
    if symbols(*shape, *old):
        for i, j in itertools.product(range(len(shape) + 1), range(len(old) + 1)):
            equal = product(shape[:i]) == product(old[:j]) or product(shape[i:]) == product(old[j:])
            if equal and 0 < i + j < len(shape) + len(old):
                return [*_source(at[:i], shape[:i], old[:j]), *_source(at[i:], shape[i:], old[j:])]
    if 0 in old:
        return [0] * len(old)
    flat = index(0)
    for term, n in zip(at, shape):
        assert isinstance(term.expr, Index)
        flat = flat if n == 1 else flat * n + term.expr
    digits = [flat // product(old[d + 1 :]) for d in range(len(old))]
    return [digit % n if d else digit for d, (digit, n) in enumerate(zip(digits, old))]


@of_tensors
def squeeze(x: Tensor, *, axes: Axes = None) -> Tensor:
    """`x` without some axes of size 1, or without all of them."""
    units = tuple(axis for axis, n in enumerate(x.shape) if n == 1)
    dropped = units if axes is None else checked_axes(axes, x.rank)
    if not set(dropped) <= set(units):
        raise ExpressionError(f"cannot squeeze the axes {dropped} of {x.shape}: only {units} have size 1.")
    return reshape(x, shape=without(x.shape, dropped))


@of_tensors
def expand_dims(x: Tensor, *, axes: int | Sequence[int]) -> Tensor:
    """`x` with new axes of size 1, at these positions of the result."""
    added = axes if isinstance(axes, Sequence) else [axes]
    shape = list(x.shape)
    for axis in sorted(checked_axes(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return reshape(x, shape=shape)


@of_tensors
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    """Axis `d` of the result is axis `perm[d]` of `x`. With no `perm` the axes are reversed."""
    axes = tuple(range(x.rank))
    order = axes[::-1] if perm is None else checked_axes(perm, x.rank)
    if len(order) != x.rank:
        raise ExpressionError(f"{perm} is not an order of the axes of {x.shape}. Name each axis once.")
    if order == axes:
        return x
    shape = [x.shape[d] for d in order]
    return te.compute(shape, lambda *at: x[tuple(at[order.index(d)] for d in axes)], "transpose")


@of_tensors
def broadcast_to(x: Tensor, *, shape: Size | Sequence[Size]) -> Tensor:
    full = _sizes(shape)
    if len(full) < x.rank or any(n not in (1, m) for n, m in zip(x.shape[::-1], full[::-1])):
        raise ExpressionError(
            f"cannot broadcast {x.shape} to {full}. Counted from the end, each size must be kept or be 1."
        )
    if full == x.shape:
        return x
    return te.compute(full, lambda *at: x[broadcast_point(x.shape, at)], "broadcast_to")


def _sizes(shape: Size | Sequence[Size]) -> tuple[Size, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    if not all(isinstance(n, Index) or is_whole(n) for n in sizes):
        raise ExpressionError(f"{shape!r} is no shape: each size is a symbol or a whole number.")
    return tuple(map(size, sizes))


# Slices.


@of_tensors
def slice(
    x: Tensor, *, starts: Bounds = None, stops: Bounds = None, steps: Bounds = None, axes: Axes = None
) -> Tensor:
    """Python's `start:stop:step` along each of `axes`, which are the leading ones unless named."""
    bounds = (starts, stops, steps)
    if axes is None:
        axes = range(max((len(b) for b in bounds if isinstance(b, Sequence)), default=1))
    along = checked_axes(axes, x.rank)
    columns = [b if isinstance(b, Sequence) else [b] * len(along) for b in bounds]
    numbers_fit = all(n is None or is_whole(n) for column in columns for n in column) and 0 not in columns[2]
    if not numbers_fit or any(len(column) != len(along) for column in columns):
        raise ExpressionError(
            f"starts {starts}, stops {stops} and steps {steps} do not make a slice. Each needs a whole "
            f"number or None for each of the axes {along}, and no step may be 0."
        )
    firsts, gaps, shape = [0] * x.rank, [1] * x.rank, list(x.shape)
    for axis, start, stop, step in zip(along, *columns):
        if not start and stop is None and step in (None, 1):
            continue
        if not isinstance(n := x.shape[axis], int):
            raise ExpressionError(f"cannot slice axis {axis}, whose size {n} is symbolic. Use te.compute.")
        picked = range(n)[start:stop:step]
        firsts[axis], gaps[axis], shape[axis] = picked.start if picked else 0, picked.step, len(picked)
    return strided_slice(x, starts=firsts, steps=gaps, shape=shape)


@of_tensors
def split(x: Tensor, *, parts: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """`parts` is how many equal parts to cut an axis into, or the size of each."""
    axis = checked_axis(axis, x.rank)
    sizes: list[Size]
    if isinstance(parts, Sequence):
        sizes = [whole("the size of a part", n, least=0) for n in parts]
    else:
        sizes = [x.shape[axis] // whole("parts", parts)] * parts
    *starts, end = itertools.accumulate(sizes, initial=0)
    if size(end) != x.shape[axis]:
        raise ExpressionError(
            f"cannot split an axis of size {x.shape[axis]} into {parts} parts. "
            "Give a count that divides it, or sizes that add up to it."
        )
    return tuple(strided_slice(x, **along_axis(x.shape, axis, start, n)) for start, n in zip(starts, sizes))


@of_tensors
def take(x: Tensor, *, axis: int, position: Size) -> Tensor:
    """The slice at one position of an axis, without that axis. A negative number counts from the end."""
    axis = checked_axis(axis, x.rank)
    n = x.shape[axis]
    if not isinstance(position, Index):
        if not is_whole(position) or (isinstance(n, int) and not -n <= position < n):
            raise ExpressionError(
                f"axis {axis} of {x.shape} has no position {position!r}. Choose from {-n} to {n - 1}, "
                "or use ops.gather for positions that a tensor holds."
            )
        position = position if position >= 0 else n + int(position)
    shape = without(x.shape, [axis])
    return te.compute(shape, lambda *at: x.padded((*at[:axis], position, *at[axis:]), 0), "take")


@of_tensors
def flip(x: Tensor, *, axes: Axes = None) -> Tensor:
    """`x` reversed along some axes, or along all."""
    flipped = checked_axes(axes, x.rank)
    starts = [n - 1 if axis in flipped else 0 for axis, n in enumerate(x.shape)]
    steps = [-1 if axis in flipped else 1 for axis in range(x.rank)]
    return strided_slice(x, starts=starts, steps=steps, shape=x.shape)


def along_axis(shape: Sequence[Size], axis: int, start: Size, length: Size) -> dict[str, Any]:
    """The attributes with which `strided_slice` takes a run of one axis, and all of the others."""
    axis %= len(shape)
    starts = tuple(start if d == axis else 0 for d in range(len(shape)))
    return {"starts": starts, "steps": (1,) * len(shape), "shape": replaced(shape, axis, length)}


def strided_slice(
    x: Tensor, *, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]
) -> Tensor:
    """Along each axis, `shape` elements from `starts` on, `steps` apart. The caller keeps them inside."""
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    return te.compute(
        shape, lambda *at: x.padded([i * s + a for i, a, s in zip(at, starts, steps)], 0), "slice"
    )


# Repeating, joining and padding.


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
        error = RankError if len({x.rank for x in xs}) > 1 else ExpressionError
        raise error(f"cannot join {shown}: they may differ only in the size of axis {axis}.")
    parts = [x for x in xs if x.shape[axis] != 0] or [xs[0]]
    if len(parts) == 1:
        return parts[0]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=size(0)))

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
                return te.clamp(i, 0, n - 1)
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
