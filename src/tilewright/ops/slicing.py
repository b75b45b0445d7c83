"""Operators that pick elements at positions which are known in advance."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Index, Size, size
from tilewright.ir.stage import Tensor
from tilewright.ops.arguments import is_whole, of_tensors, whole
from tilewright.ops.axes import Axes, checked_axes, checked_axis, replaced, without

Bounds: TypeAlias = int | Sequence[int | None] | None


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
