"""The scalar functions that TVM offers in both `te` and `tir`."""

import builtins
import functools
import math
import operator
from collections.abc import Callable

import ml_dtypes

from tilewright import te
from tilewright.compat.tvm.expression import (
    PrimExpr,
    Value,
    const,
    convert,
    element_type,
    floor_remainder,
    lifted,
    promoted,
)
from tilewright.ir.expr import FLOATS
from tilewright.ir.term import Term

__all__ = [
    "abs",
    "all",
    "any",
    "ceil",
    "ceildiv",
    "cos",
    "div",
    "erf",
    "exp",
    "exp2",
    "floor",
    "floordiv",
    "floormod",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log2",
    "log10",
    "max_value",
    "min_value",
    "nearbyint",
    "pow",
    "power",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]


def if_then_else(cond: Value, t: Value, f: Value) -> PrimExpr:
    terms, dtype = promoted(t, f)
    return PrimExpr(te.select(convert(cond).exact, *terms), dtype)


def all(*conditions: Value) -> PrimExpr:
    return functools.reduce(operator.and_, map(convert, conditions))


def any(*conditions: Value) -> PrimExpr:
    return functools.reduce(operator.or_, map(convert, conditions))


def min_value(dtype: str) -> PrimExpr:
    return _limit(element_type(dtype), 0)


def max_value(dtype: str) -> PrimExpr:
    return _limit(element_type(dtype), 1)


def _limit(dtype: str, side: int) -> PrimExpr:
    """TVM's limits of a float type are finite."""
    if dtype in FLOATS:
        return const(float(ml_dtypes.finfo(dtype).max) * (1 if side else -1), dtype)
    return PrimExpr(te.const(te.limits(dtype)[side], dtype))


def _rounding(function: Callable[[Term], Term]) -> Callable[..., PrimExpr]:
    return lifted(lambda x: function(x) if x.dtype in FLOATS else x)


def _trunc(x: Term) -> Term:
    return te.select(x < 0, te.ceil(x), te.floor(x))


def _round_half_away(x: Term) -> Term:
    return te.select(builtins.abs(x - _trunc(x)) == 0.5, x + (x - _trunc(x)), te.round(x))


def _truncdiv(a: Term, b: Term) -> Term:
    if a.dtype in FLOATS:
        return a / b
    return te.select((a % b != 0) & ((a < 0) ^ (b < 0)), a // b + 1, a // b)


exp, log, sqrt, erf, tanh, sin, cos = map(lifted, (te.exp, te.log, te.sqrt, te.erf, te.tanh, te.sin, te.cos))
floor, ceil, trunc = map(_rounding, (te.floor, te.ceil, _trunc))
round, nearbyint = map(_rounding, (_round_half_away, te.round))
abs = lifted(builtins.abs)
pow = power = lifted(te.power)
exp2 = lifted(lambda x: te.power(2, x))
log2 = lifted(lambda x: te.log(x) / math.log(2))
log10 = lifted(lambda x: te.log(x) / math.log(10))
rsqrt = lifted(lambda x: 1 / te.sqrt(x))
sigmoid = lifted(lambda x: 1 / (1 + te.exp(-x)))
tan = lifted(lambda x: te.sin(x) / te.cos(x))
isnan = lifted(lambda x: x != x)
isinf = lifted(lambda x: builtins.abs(x) == math.inf)
isfinite = lifted(lambda x: builtins.abs(x) < math.inf)
floordiv = indexdiv = lifted(operator.floordiv)
floormod = indexmod = lifted(floor_remainder)
ceildiv = lifted(lambda a, b: (a + b - 1) // b)
div = truncdiv = lifted(_truncdiv)
truncmod = lifted(lambda a, b: a - (_trunc(a / b) if a.dtype in FLOATS else _truncdiv(a, b)) * b)
