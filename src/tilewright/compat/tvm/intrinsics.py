"""The scalar functions and the reducers that TVM offers in both `te` and `tir`."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from tilewright import ExpressionError, UnsupportedError, te
from tilewright.compat.tvm import expression
from tilewright.compat.tvm.expression import IterVar, PrimExpr, Value, const, convert, lifted
from tilewright.compat.tvm.native import FLOATS, Term, Var, index

__all__ = [
    "abs",
    "all",
    "any",
    "ceil",
    "ceildiv",
    "comm_reducer",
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
    "max",
    "max_value",
    "min",
    "min_value",
    "nearbyint",
    "pow",
    "power",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]


def if_then_else(cond: Value, t: Value, f: Value) -> PrimExpr:
    terms, dtype = expression.promoted(t, f)
    return PrimExpr(te.select(convert(cond).exact, *terms), dtype)


def all(*conditions: Value) -> PrimExpr:
    return functools.reduce(operator.and_, map(convert, conditions))


def any(*conditions: Value) -> PrimExpr:
    return functools.reduce(operator.or_, map(convert, conditions))


def min_value(dtype: str) -> PrimExpr:
    return _limit(expression.element_type(dtype), 0)


def max_value(dtype: str) -> PrimExpr:
    return _limit(expression.element_type(dtype), 1)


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
floormod = indexmod = lifted(expression.floor_remainder)
ceildiv = lifted(lambda a, b: (a + b - 1) // b)
div = truncdiv = lifted(_truncdiv)
truncmod = lifted(lambda a, b: a - (_trunc(a / b) if a.dtype in FLOATS else _truncdiv(a, b)) * b)


# Reduction axes and reducers.


def reduce_axis(dom: Sequence[Value], name: str = "rv") -> IterVar:
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise ExpressionError(f"the range of {name!r} must be a pair (start, stop), not {dom!r}.")
    start, stop = map(expression.to_size, dom)
    extent = index(stop) - start
    if builtins.any(isinstance(v, Var) and v.extent is not None for v in extent.free):
        raise UnsupportedError(
            f"the length of {name!r}, `{extent}`, depends on another axis. "
            "Reduce over the longest range, and pass the condition to the reducer as where=."
        )
    if extent.range[1] < 0:
        raise ExpressionError(f"the range {tuple(dom)} of {name!r} ends before it starts.")
    return IterVar(Var(name, extent), reduces=True, start=start)


class Reducer:
    """Reduces over axes or, given more values in place of axes, combines those."""

    def __init__(
        self,
        combine: Callable[..., Any],
        identity: Callable[..., Any],
        builtin: Callable[[Term, Sequence[Term]], Term] | None = None,
    ) -> None:
        """Search spaces recognise the `builtin` reducers, such as the sum of a matmul."""
        self._combine, self._identity, self._builtin = combine, identity, builtin

    def __call__(self, expr: Any, axis: Any, *more: Any, where: Any = None, init: Any = None) -> Any:
        if not isinstance(axis, list | tuple) and not (isinstance(axis, IterVar) and axis.reduces):
            return functools.reduce(self._combine, [expr, axis, *more])
        axes = [axis] if isinstance(axis, IterVar) else axis
        for one in axes:
            if not (isinstance(one, IterVar) and one.reduces):
                raise ExpressionError(f"cannot reduce over `{one}`. Make an axis with te.reduce_axis().")
        if more:  # `where`, and perhaps `init`, were given by position
            where, init = (*more, init)[:2]
        many = isinstance(expr, list | tuple)

        def listed(values: Any) -> list[PrimExpr]:
            return [convert(value) for value in (values if many else [values])]

        def merge(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
            left, right = ([PrimExpr(term) for term in side] for side in (a, b))
            merged = listed(self._combine(left, right) if many else self._combine(*left, *right))
            return [value.astype(term.dtype).exact for value, term in zip(merged, a)]

        terms = [value.exact for value in listed(expr)]
        identity = [value.value for value in listed(self._identity(*(term.dtype for term in terms)))]
        if where is not None:
            terms = [te.select(convert(where).exact, term, zero) for term, zero in zip(terms, identity)]
        over = [Term(one.axis) for one in axes]
        if self._builtin:
            totals = [self._builtin(terms[0], over)]
        else:
            totals = list(te.reduce(merge, identity, terms, over))
        if init is not None:
            totals = merge([v.astype(t.dtype).exact for v, t in zip(listed(init), totals)], totals)
        return tuple(map(PrimExpr, totals)) if many else PrimExpr(totals[0])


def comm_reducer(
    fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Reducer:
    return Reducer(fcombine, fidentity)


sum = Reducer(lifted(operator.add), lambda _: 0, te.sum)
max = Reducer(lifted(te.maximum), lambda dtype: PrimExpr(te.const(te.limits(dtype)[0], dtype)), te.max)
min = Reducer(lifted(te.minimum), lambda dtype: PrimExpr(te.const(te.limits(dtype)[1], dtype)), te.min)
