"""Checks of what users pass to operators, and the shorthand that they may use."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeAlias, TypeVar

import numpy as np

from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, Size, size
from tilewright.ir.stage import Tensor

P = ParamSpec("P")
R = TypeVar("R")

PerAxis: TypeAlias = int | Sequence[int]
Pads: TypeAlias = int | Sequence[int | Sequence[Size]]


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
                raise not_a_tensor(op.__name__, x, options)
        return op(*args, **kwargs)

    return checked


def not_a_tensor(name: str, x: object, options: str = "") -> ExpressionError:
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
