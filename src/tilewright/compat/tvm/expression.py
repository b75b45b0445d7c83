"""Scalar expressions under TVM's typing: mixed types are promoted, and indices and sizes are int32."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tilewright import ExpressionError, UnsupportedError, te
from tilewright.compat.tvm.native import FLOATS, Index, Size, Term, checked_dtype, indices, itemsize, value_of

Value: TypeAlias = "ScalarOperators | float | np.generic"


class IntImm(int):
    """A size. Being an int, it also works wherever Python or NumPy wants one."""

    dtype: str

    def __new__(cls, dtype: str, value: int) -> Self:
        number = super().__new__(cls, value)
        number.dtype = dtype
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return IntImm, (self.dtype, int(self))

    @property
    def value(self) -> int:
        return int(self)

    def astype(self, dtype: str) -> PrimExpr:
        return const(int(self), dtype)


def lifted(function: Callable[..., Term]) -> Callable[..., PrimExpr]:
    """A function of terms as a function of TVM values, which it gets in their common type."""

    def call(*values: Value) -> PrimExpr:
        terms, dtype = promoted(*values)
        result = function(*terms)
        return PrimExpr(result, dtype if result.dtype == terms[0].dtype else result.dtype)

    return call


def _operator(function: Callable[[Term, Term], Term], swap: bool = False) -> Callable[[Any, Value], Any]:
    def method(a: ScalarOperators, b: Value) -> Any:
        if getattr(b, "ndim", 0):
            return NotImplemented  # a whole tensor, which broadcasts
        return lifted(function)(*((b, a) if swap else (a, b)))

    return method


def _true_divide(a: Term, b: Term) -> Term:
    if a.dtype not in FLOATS:
        raise ExpressionError(
            f"`{a} / {b}` divides integers, which can round either way. Use // or tir.truncdiv."
        )
    return a / b


def floor_remainder(a: Term, b: Term) -> Term:
    return a - a // b * b if a.dtype in FLOATS else a % b


def _power_of_two(count: Term) -> int:
    if (bits := value_of(count.expr)) is None:
        raise UnsupportedError(f"a shift by `{count}` is not supported. Shift by a constant.")
    return 1 << int(bits)


class ScalarOperators(ABC):
    """Python's operators, for anything that stands for a scalar."""

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators here

    @abstractmethod
    def asobject(self) -> PrimExpr: ...

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, swap=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swap=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, swap=True)
    __truediv__, __rtruediv__ = _operator(_true_divide), _operator(_true_divide, swap=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, swap=True)
    __mod__, __rmod__ = _operator(floor_remainder), _operator(floor_remainder, swap=True)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __xor__ = __rxor__ = _operator(operator.xor)
    __lshift__ = _operator(lambda a, b: a * _power_of_two(b))
    __rshift__ = _operator(lambda a, b: a // _power_of_two(b))
    __lt__, __gt__ = _operator(operator.lt), _operator(operator.gt)
    __le__, __ge__ = _operator(operator.le), _operator(operator.ge)

    def __neg__(self) -> PrimExpr:
        return lifted(operator.neg)(self)

    def __invert__(self) -> PrimExpr:
        return lifted(operator.invert)(self)

    def equal(self, other: Value) -> PrimExpr:
        return lifted(operator.eq)(self, other)

    def astype(self, dtype: str) -> PrimExpr:
        expr, dtype = self.asobject(), element_type(dtype)
        if isinstance(expr.term.expr, Index) and dtype == "int32":
            return PrimExpr(expr.term, dtype)
        return PrimExpr(_in_type(expr.term, dtype))


class PrimExpr(ScalarOperators):
    """`term` may be wider than `dtype`: an int32 index stays a native index, whose range is known."""

    def __init__(self, term: Term, dtype: str | None = None) -> None:
        self.term, self.dtype = term, dtype or term.dtype

    def asobject(self) -> PrimExpr:
        return self

    @property
    def exact(self) -> Term:
        return _in_type(self.term, self.dtype)

    @property
    def value(self) -> float:
        if (number := value_of(self.term.expr)) is None:
            raise ExpressionError(f"`{self}` has no value until the kernel runs.")
        return number

    def same_as(self, other: object) -> bool:
        return isinstance(other, PrimExpr) and self.term.expr is other.term.expr

    def __eq__(self, other: object) -> Any:
        return self._compared(other, operator.eq)

    def __ne__(self, other: object) -> Any:
        return self._compared(other, operator.ne)

    def _compared(self, other: object, relation: Callable[[Any, Any], Any]) -> Any:
        if not isinstance(other, ScalarOperators | int | float | np.generic):
            return NotImplemented
        return _Comparison(lifted(relation)(self, other).term, relation(self.same_as(other), True))

    def __hash__(self) -> int:
        return id(self.term.expr)

    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        if (number := value_of(self.term.expr)) is None:
            raise ExpressionError(
                f"`{self}` has no value until the kernel runs, so Python cannot branch on it. "
                "Use te.if_then_else in place of `if`, and te.all and te.any in place of `and` and `or`."
            )
        return bool(number)

    def __repr__(self) -> str:
        return repr(self.term)


class _Comparison(PrimExpr):
    """As in TVM, `a == b` is an expression, and to Python it says whether the two are one object."""

    def __init__(self, term: Term, truth: bool) -> None:
        super().__init__(term)
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


class Var(PrimExpr):
    """A size known only at the call or, with a float type, a scalar argument."""

    def __init__(self, name: str = "tindex", dtype: str = "int32") -> None:
        self.name, dtype = name, element_type(dtype)
        self.scalar = te.placeholder((), dtype, name) if dtype in FLOATS else None
        super().__init__(self.scalar[()] if self.scalar else Term(te.symbol(name)), dtype)


class Range(NamedTuple):
    min: IntImm | PrimExpr
    extent: IntImm | PrimExpr


class IterVar(PrimExpr):
    """An axis of an operation, or a loop that a schedule made, which also knows its `stage`."""

    def __init__(
        self, axis: indices.Var, *, reduces: bool, start: Size = 0, last: bool = False, stage: str = ""
    ) -> None:
        super().__init__(Term(axis + start), "int32")
        self.axis, self.name, self.reduces, self.last, self.stage = axis, axis.name, reduces, last, stage
        self.dom = Range(from_size(start), from_size(axis.size))

    @property
    def var(self) -> Self:
        return self


def element_type(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return checked_dtype({"float": "float32", "int": "int32", "uint1": "bool"}.get(name, name))


def const(value: float, dtype: str | None = None) -> PrimExpr:
    return convert(value).astype(dtype) if dtype else convert(value)


def convert(value: Value) -> PrimExpr:
    """A Python int is int32 and a float is float32, though neither loses digits until it is used."""
    if isinstance(value, ScalarOperators):
        return value.asobject()
    if isinstance(value, np.generic):
        return const(value.item(), value.dtype.name)
    if isinstance(value, bool):
        return PrimExpr(te.const(value, "bool"))
    if isinstance(value, int):
        dtype = getattr(value, "dtype", "int32" if -(2**31) <= value < 2**31 else "int64")
        return PrimExpr(Term(indices.index(value)), dtype)
    if isinstance(value, float):
        return PrimExpr(te.const(value, "float64"), "float32")
    raise ExpressionError(f"expected a number or an expression, not a {type(value).__name__}.")


def promoted(*values: Value) -> tuple[list[Term], str]:
    """The values as terms of one type, and TVM's name for that type."""
    exprs = [convert(value) for value in values]
    dtype = functools.reduce(_wider, (expr.dtype for expr in exprs))
    if dtype == "int32" and all(expr.term.dtype == "int64" for expr in exprs):
        return [expr.term for expr in exprs], dtype
    return [_in_type(expr.term, dtype) for expr in exprs], dtype


def to_size(value: Value) -> Size:
    """Whole floats count, since scripts write `N / bn` in shapes."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return int(value)
    expr = convert(value).term.expr
    if not isinstance(expr, Index):
        raise ExpressionError(f"`{value}` is no size. Use whole numbers and te.var().")
    return indices.size(expr)


def from_size(size: Size) -> IntImm | PrimExpr:
    plain = indices.size(size)
    return IntImm("int32", plain) if isinstance(plain, int) else PrimExpr(Term(plain), "int32")


def _wider(a: str, b: str) -> str:
    return max(a, b, key=lambda t: (t in FLOATS, t != "bool", itemsize(t), t.startswith("u")))


def _in_type(term: Term, dtype: str) -> Term:
    number = value_of(term.expr)
    if number is not None and dtype not in (*FLOATS, "bool"):
        low, high = te.limits(dtype)
        if low <= number <= high:
            return te.const(int(number), dtype)
    if number is not None and dtype == "bool":
        return te.const(bool(number), dtype)
    return term.astype(dtype)
