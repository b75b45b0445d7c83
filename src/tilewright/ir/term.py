"""An expression as people write it: with Python's operators, and checked where it is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import NoReturn, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import ExpressionError
from tilewright.ir.expr import DTYPES, FLOATS, INTEGERS, LOW_BIT_TYPES, bitcast, cast, const, op
from tilewright.ir.index import Index
from tilewright.ir.node import Expr

Operand: TypeAlias = "Term | Expr | float | np.generic"

_NUMBERS = (*FLOATS, *INTEGERS)
_ACCEPTED_TYPES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "neg", "abs", "min", "max", "lt", "le"), _NUMBERS),
    **dict.fromkeys(("and", "or", "xor", "not"), (*INTEGERS, "bool")),
    **dict.fromkeys(("eq", "ne"), DTYPES),
    "mod": INTEGERS,
}


def _operator(name: str, swap: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        a, b = (other, self) if swap else (self, other)
        return _divide(a, b, name) if name in ("/", "//") else apply(name, a, b)

    return method


class Term:
    """A scalar expression. Both sides of an operator have one type; a Python number takes the other's."""

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators here

    def __init__(self, expr: Expr, unguarded: str = "") -> None:
        self.expr = expr
        self.unguarded = unguarded  # describes a read out of bounds that no select has guarded yet

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    def astype(self, dtype: DTypeLike) -> Term:
        return Term(cast(self.expr, checked_dtype(dtype)), self.unguarded)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swap=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __rpow__ = _operator("pow", swap=True)

    def __pow__(self, exponent: Operand) -> Term:
        if isinstance(exponent, int) and 0 < exponent <= 4:
            return self if exponent == 1 else self ** (exponent - 1) * self
        return apply("pow", self, exponent)

    def __neg__(self) -> Term:
        return 0 - self if self.dtype in INTEGERS else apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __eq__(self, other: Operand) -> Term:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Term:  # type: ignore[override]
        return apply("ne", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise ExpressionError(
            f"`{self}` has no value until the kernel runs, so Python cannot branch on it. "
            "Use select(condition, a, b) in place of `if`, and & | ~ in place of `and`, `or` and `not`."
        )

    def __float__(self) -> NoReturn:
        raise ExpressionError(f"`{self}` has no value until the kernel runs. Use te's functions, not math's.")

    def __repr__(self) -> str:
        return repr(self.expr)


def reinterpreted(x: Term, dtype: str) -> Term:
    """The same bits as another type."""
    return Term(bitcast(x.expr, dtype), x.unguarded)


def shifted(name: str, x: Term, places: int | Term) -> Term:
    """`name` is "shl", or "shr", which copies the sign of a signed type."""
    count = cast(places.expr, x.dtype) if isinstance(places, Term) else const(places, x.dtype)
    return Term(op(name, x.expr, count), x.unguarded)


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    """a * b + c of floats, as one instruction where there is one."""
    return apply("fma", a, b, c)


def checked_dtype(dtype: DTypeLike) -> str:
    """The name of a type, given as that or as NumPy's type."""
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    name = np.dtype(dtype).name if is_numpy else dtype
    if not isinstance(name, str) or name not in (*DTYPES, *LOW_BIT_TYPES):
        raise ExpressionError(f"{name!r} is not an element type. Choose from: {', '.join(DTYPES)}.")
    return name


def unguarded_read(operands: Iterable[object]) -> str:
    return next((x.unguarded for x in operands if isinstance(x, Term) and x.unguarded), "")


def unify(*operands: Operand) -> tuple[Expr, ...]:
    """The operands as expressions of one type."""
    plain = [_unwrapped(x) for x in operands]
    exprs = [x for x in plain if isinstance(x, Expr)]
    if len(exprs) == len(plain) and len({x.dtype for x in exprs}) == 1:
        return tuple(exprs)
    if typed := [x.dtype for x in plain if isinstance(x, Expr) and x.dtype not in ("int64", "bool")]:
        # A symbolic size is like a Python number, and takes the other side's type.
        plain = [cast(x, typed[0]) if isinstance(x, Index) else _unwrapped(x) for x in operands]
    types = list(dict.fromkeys(x.dtype for x in plain if isinstance(x, Expr)))
    if len(types) > 1:
        shown = " and ".join(f"`{x}` is {x.dtype}" for x in plain if isinstance(x, Expr))
        raise ExpressionError(f"mixed types: {shown}. Convert one side with .astype().")
    if not types:
        types = [_type_of_numbers(plain)]
    return tuple(x if isinstance(x, Expr) else number(x, types[0]) for x in plain)


def _unwrapped(operand: Operand) -> Expr | float:
    if isinstance(operand, Term):
        return operand.expr
    return operand.item() if isinstance(operand, np.generic) else operand


def _type_of_numbers(numbers: Iterable[object]) -> str:
    kinds = set(map(type, numbers))
    if float in kinds:
        return "float32"
    return "int64" if int in kinds else "bool"


def apply(name: str, *operands: Operand) -> Term:
    args = unify(*operands)
    if args[0].dtype not in (accepted := _ACCEPTED_TYPES.get(name, FLOATS)):
        raise ExpressionError(
            f"{name} does not take {args[0].dtype}, the type of `{args[0]}`. "
            f"Convert it with .astype() to one of: {', '.join(accepted)}."
        )
    return Term(op(name, *args), unguarded_read(operands))


def number(value: object, dtype: str) -> Expr:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise ExpressionError(
            f"expected a number or an expression, not a {type(value).__name__}. Index a tensor to get one."
        )
    if "float" not in dtype:
        low, high = _integer_range(dtype)
        if isinstance(value, float) or not low <= value <= high:
            raise ExpressionError(
                f"{value!r} is not a value of {dtype}. Convert the other side with .astype()."
            )
    return const(value, dtype)


@cache
def _integer_range(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)


def _divide(a: Operand, b: Operand, symbol: str) -> Term:
    quotient = apply("div", a, b)
    if (quotient.dtype in FLOATS) == (symbol == "/"):
        return quotient
    if symbol == "//":
        return apply("floor", quotient)
    raise ExpressionError(f"`/` takes floats, not {quotient.dtype}. Use `//`, or convert with .astype().")
