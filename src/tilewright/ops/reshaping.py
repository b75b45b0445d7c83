"""Views: operators that give the same elements another shape, or pick some at positions known in advance."""

import itertools
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Index, Size, index, product, size, symbols
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term
from tilewright.ops.arguments import (
    Axes,
    broadcast_point,
    checked_axes,
    checked_axis,
    is_whole,
    of_tensors,
    replaced,
    whole,
    without,
)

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


# Operators that pick elements at positions which are known in advance.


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
    *starts, end = accumulate(sizes, initial=0)
    if size(end) != x.shape[axis]:
        raise ExpressionError(
            f"cannot split an axis of size {x.shape[axis]} into {parts} parts. "
            "Give a count that divides it, or sizes that add up to it."
        )
    origin: list[Size] = [0] * x.rank
    return tuple(
        strided_slice(
            x, starts=replaced(origin, axis, start), steps=[1] * x.rank, shape=replaced(x.shape, axis, n)
        )
        for start, n in zip(starts, sizes)
    )


@of_tensors
def take(x: Tensor, *, axis: int, position: Size) -> Tensor:
    """The slice at one position of an axis, without that axis. A negative number counts from the end."""
    axis = checked_axis(axis, x.rank)
    n = x.shape[axis]
    if isinstance(position, Index):
        return _taken(x, axis, position)
    if not is_whole(position) or (isinstance(n, int) and not -n <= position < n):
        raise ExpressionError(
            f"axis {axis} of {x.shape} has no position {position!r}. Choose from {-n} to {n - 1}, "
            "or use ops.gather for positions that a tensor holds."
        )
    return _taken(x, axis, position if position >= 0 else n + int(position))


def _taken(x: Tensor, axis: int, i: Size) -> Tensor:
    return te.compute(without(x.shape, [axis]), lambda *at: x.padded((*at[:axis], i, *at[axis:]), 0), "take")


@of_tensors
def flip(x: Tensor, *, axes: Axes = None) -> Tensor:
    """`x` reversed along some axes, or along all."""
    flipped = checked_axes(axes, x.rank)
    starts = [n - 1 if axis in flipped else 0 for axis, n in enumerate(x.shape)]
    steps = [-1 if axis in flipped else 1 for axis in range(x.rank)]
    return strided_slice(x, starts=starts, steps=steps, shape=x.shape)


def strided_slice(
    x: Tensor, *, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]
) -> Tensor:
    """Along each axis, `shape` elements from `starts` on, `steps` apart. The caller keeps them inside."""
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    return te.compute(
        shape, lambda *at: x.padded([i * s + a for i, a, s in zip(at, starts, steps)], 0), "slice"
    )
