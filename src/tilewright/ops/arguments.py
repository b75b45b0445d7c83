"""What operators make of their arguments: checks, axis numbers, sizes that must agree, and broadcasting."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec, Protocol, TypeAlias, TypeVar

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, Size, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term, unify

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Tensor])

PerAxis: TypeAlias = int | Sequence[int]
Pads: TypeAlias = int | Sequence[int | Sequence[Size]]
Axes: TypeAlias = int | Sequence[int] | None
TensorOrNumber: TypeAlias = Tensor | float


def of_tensors(op: Callable[P, R]) -> Callable[P, R]:
    """Marks an operator whose positional parameters are all tensors, and refuses anything else there."""
    parameters = inspect.signature(op).parameters.values()
    slots = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    options = ", ".join(f"{p.name}=" for p in parameters if p.kind == p.KEYWORD_ONLY)

    @functools.wraps(op)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        given = [(x, slots[i] if i < len(slots) else None) for i, x in enumerate(args)]
        for x, slot in given + [(kwargs[p.name], p) for p in slots if p.name in kwargs]:
            if not (isinstance(x, Tensor) or (x is None and slot and slot.default is None)):
                raise _not_a_tensor(op.__name__, x, options)
        return op(*args, **kwargs)

    return checked


def _not_a_tensor(name: str, x: object, options: str = "") -> ExpressionError:
    way_out = "Describe an array with te.placeholder(shape, dtype), and pass it to the built kernel."
    if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
        way_out = f"Pass them one by one: {name}(*tensors)."
    elif options and not hasattr(x, "shape"):
        way_out = f"Give options by name: {options}"
    return ExpressionError(f"{name} takes tensors, not {type(x).__name__}. {way_out}")


def check_floats(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise ExpressionError(f"{name} takes floats, but {x.name!r} is {x.dtype}. Convert it with ops.cast.")


def check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ExpressionError(f"{value!r} is not a {what}. Choose from: {', '.join(choices)}.")


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def whole(what: str, value: int, least: int = 1) -> int:
    if not is_whole(value) or value < least:
        raise ExpressionError(f"{what} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def per_axis(what: str, value: PerAxis, count: int, least: int = 1) -> tuple[int, ...]:
    """A whole number for each of `count` axes, where one number stands for them all."""
    numbers = value if isinstance(value, Sequence) else [value] * count
    if len(numbers) != count or not all(is_whole(n) and n >= least for n in numbers):
        raise ExpressionError(
            f"{what} must be a whole number from {least} up, or {count} of them, one for each axis, "
            f"not {value!r}."
        )
    return tuple(map(int, numbers))


def pad_pairs(pads: Pads, count: int, signed: bool = False) -> tuple[tuple[Size, Size], ...]:
    """(before, after) for each of `count` axes."""
    each = pads if isinstance(pads, Sequence) else [pads] * count
    pairs = [pad if isinstance(pad, Sequence) else (pad, pad) for pad in each]
    numbers_fit = all(
        isinstance(n, Index) or (is_whole(n) and (signed or n >= 0)) for pair in pairs for n in pair
    )
    if len(pairs) != count or not numbers_fit or any(len(pair) != 2 for pair in pairs):
        raise ExpressionError(
            f"pads must be a whole number{'' if signed else ' from 0 up'}, or {count} entries, one for each "
            f"axis, that are each such a number or (before, after), not {pads!r}."
        )
    return tuple((size(before), size(after)) for before, after in pairs)


def checked_axis(axis: int, rank: int) -> int:
    """A negative axis counts from the end."""
    if not (is_whole(axis) and -rank <= axis < rank):
        valid = f" Its axes are {-rank} to {rank - 1}." if rank else ""
        raise RankError(f"axis {axis!r} does not exist in a tensor of rank {rank}.{valid}")
    return int(axis) % rank


def checked_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """None stands for every axis."""
    if axes is None:
        return tuple(range(rank))
    given = axes if isinstance(axes, Sequence) else [axes]
    found = tuple(checked_axis(axis, rank) for axis in given)
    if len(set(found)) < len(found):
        raise ExpressionError(f"the axes {tuple(given)} name one axis twice. Name each once.")
    return found


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """A shape or a point with `new` in place of one axis."""
    return (*items[:axis], *new, *items[axis + 1 :])


def without(items: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


# Dynamic shapes: sizes that an operator needs to agree, and that only a run can compare.
#
# A graph answers these errors: it checks the sizes at run time, and applies the operator again to views
# whose sizes agree by construction.


class MayDifferError(ExpressionError):
    """One axis of `tensor` must have the size `wanted`."""

    def __init__(self, tensor: Tensor, axis: int, wanted: Size) -> None:
        super().__init__(
            f"axis {axis} of {tensor.shape} must have the size {wanted}. Use one symbol for equal sizes."
        )
        self.tensor, self.axis, self.wanted = tensor, axis, wanted


class RankError(ExpressionError):
    """An operator does not fit the number of axes, whatever their sizes."""


class BroadcastError(ExpressionError):
    """`shapes` clash at `axis`, which counts from their ends."""

    def __init__(self, shapes: Sequence[Sequence[Size]], axis: int) -> None:
        super().__init__(
            f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast. "
            "Counted from the end, their sizes must be equal or 1."
        )
        self.shapes, self.axis = [tuple(shape) for shape in shapes], axis


def check_symbols_agree(a: Tensor, axis_a: int, b: Tensor, axis_b: int) -> None:
    """Two unequal numbers are left to the operator, which has a better message."""
    m, n = a.shape[axis_a], b.shape[axis_b]
    if m != n and not isinstance(n, int):
        raise MayDifferError(b, axis_b % b.rank, m)
    if m != n and not isinstance(m, int):
        raise MayDifferError(a, axis_a % a.rank, n)


def conform(x: Tensor, *, shape: Sequence[Size], stretched: Sequence[int] = ()) -> Tensor:
    """`x` under sizes that equal its own when it runs. Along `stretched` its own may also be 1."""

    def element(*at: Term) -> Term:
        point = [
            te.minimum(i, n - 1) if axis in stretched else i for axis, (i, n) in enumerate(zip(at, x.shape))
        ]
        return x.padded(point, 0)

    return x if tuple(shape) == x.shape else te.compute(shape, element, "conform")


# NumPy's broadcasting: shapes align at their ends, and an axis of size 1 stretches.


def broadcast_shape(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise BroadcastError(shapes, axis)
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast_point(shape: Sequence[Size], point: Sequence[Term]) -> tuple[Operand, ...]:
    """Where a tensor of this shape is read for a point of the broadcast result."""
    return tuple(0 if n == 1 else i for n, i in zip(shape, point[len(point) - len(shape) :]))


def pointwise(name: str, formula: Callable[..., Operand], *xs: TensorOrNumber) -> Tensor:
    """One stage that applies `formula` to the matching elements of `xs`. A number is passed as it is."""
    shapes = [x.shape for x in xs if isinstance(x, Tensor)]
    for x in xs:
        if not (shapes and isinstance(x, Tensor | int | float | np.generic)):
            raise _not_a_tensor(name, x)

    def element(*at: Term) -> Operand:
        return formula(*(x[broadcast_point(x.shape, at)] if isinstance(x, Tensor) else x for x in xs))

    return te.compute(broadcast_shape(*shapes), element, name)


def binary(name: str, formula: Callable[[Term, Term], Term], a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """As `pointwise`, but a number takes the type of the tensor beside it."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype != b.dtype:
        raise ExpressionError(
            f"mixed types: {name} of {a.dtype} and {b.dtype}. Convert one side with ops.cast."
        )
    return pointwise(name, lambda u, v: formula(*map(Term, unify(u, v))), a, b)


# Families of public operators that differ only in their name and formula.


class UnaryOperator(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...


class BinaryOperator(Protocol):
    def __call__(self, a: TensorOrNumber, b: TensorOrNumber) -> Tensor: ...


def unary_operator(name: str, formula: Callable[[Term], Term]) -> UnaryOperator:
    def op(x: Tensor) -> Tensor:
        return pointwise(name, formula, x)

    return _named(op, name)


def binary_operator(name: str, formula: Callable[[Term, Term], Term]) -> BinaryOperator:
    def op(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
        return binary(name, formula, a, b)

    return _named(op, name)


def _named(op: F, name: str) -> F:
    """Records are kept under an operator's name, and pickle finds it in the package by that name."""
    op.__module__ = "tilewright.ops"
    op.__name__ = op.__qualname__ = name
    return op
