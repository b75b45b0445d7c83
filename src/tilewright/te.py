"""The tensor-expression language: a tensor is defined by a formula for one element.

k = reduce_axis(depth, "k")
c = compute((rows, columns), lambda i, j: sum(a[i, k] * b[k, j], over=k))
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import ExpressionError
from tilewright.ir.evaluate import keeps_identity
from tilewright.ir.expr import FLOATS, FP16_TYPES, Hole, Op, cast, op
from tilewright.ir.index import Index, Size, Var, size
from tilewright.ir.node import Expr
from tilewright.ir.stage import Reducer, Reduction, Stage, Tensor, is_products, loads_in
from tilewright.ir.term import Operand, Term, apply, checked_dtype, unguarded_read, unify

__all__ = [
    "Tensor",
    "Term",
    "ceil",
    "compute",
    "compute_many",
    "const",
    "cos",
    "erf",
    "exp",
    "floor",
    "limits",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "prod",
    "reduce",
    "reduce_axis",
    "round",
    "select",
    "sin",
    "sqrt",
    "sum",
    "symbol",
    "tanh",
]

Axes: TypeAlias = Term | Sequence[Term]


class _Total(Hole):
    """One result of a reduction, which `compute` finds in a formula and makes the stage's own."""

    reduction: Reduction


def symbol(name: str) -> Index:
    """A symbolic dimension: a size that is known only when the kernel runs. It is at least 1."""
    return Var(_name(name))


def placeholder(shape: Iterable[Size], dtype: DTypeLike = "float32", name: str = "input") -> Tensor:
    return Tensor(_name(name), _shape(shape), checked_dtype(dtype))


def reduce_axis(extent: Size, name: str = "k") -> Term:
    if isinstance(extent, tuple):
        raise ExpressionError(f"an axis runs from 0, so give its extent alone, not the range {extent}.")
    return Term(Var(_name(name), _shape([extent])[0]))


def compute(
    shape: Iterable[Size], formula: Callable[..., Operand], name: str = "compute", axes: Sequence[str] = ()
) -> Tensor:
    """The tensor whose element is `formula(*indices)`. A formula holds at most one reduction.

    The axes take their names from `axes`, or else from the formula's parameters.
    """

    @functools.wraps(formula)
    def single(*point: Term) -> Sequence[Operand]:
        if isinstance(value := formula(*point), list | tuple):
            raise ExpressionError(f"the formula of {name!r} gives several values. Use compute_many().")
        return (value,)

    return compute_many(shape, single, name, axes)[0]


def compute_many(
    shape: Iterable[Size],
    formula: Callable[..., Sequence[Operand]],
    name: str = "compute",
    axes: Sequence[str] = (),
) -> tuple[Tensor, ...]:
    """Several tensors of one shape, computed together."""
    name, extents, names = _name(name), _shape(shape), [*map(_name, axes)] or _parameters(formula)
    variables = tuple(Var(names[d] if d < len(names) else f"i{d}", n) for d, n in enumerate(extents))
    try:
        inspect.signature(formula).bind(*variables)
    except TypeError:
        raise ExpressionError(
            f"{name!r} has {len(extents)} axes, so its formula takes as many indices."
        ) from None
    results = formula(*map(Term, variables))
    if not isinstance(results, list | tuple) or not results:
        raise ExpressionError(f"the formula of {name!r} must give a tuple of values. For one, use compute().")
    if unguarded := unguarded_read(results):
        raise ExpressionError(f"in {name!r}, {unguarded}")
    values = tuple(unify(value)[0] for value in results)
    reductions = {v.reduction for value in values for v in value.free if isinstance(v, _Total)}
    if len(reductions) > 1:
        raise ExpressionError(f"{name!r} holds several reductions. Give each a compute() of its own.")
    reduction = reductions.pop() if reductions else None
    _check_bound(name, values, (*variables, *(reduction.totals if reduction else ())))
    if reduction:
        if spatial := [axis for axis in reduction.axes if axis in variables]:
            raise ExpressionError(f"{name!r} reduces over its own axis `{spatial[0]}`. Use reduce_axis().")
        _check_bound(name, reduction.terms, (*variables, *reduction.axes))
    outputs = tuple(
        Tensor(name if slot == 0 else f"{name}.{slot}", extents, value.dtype)
        for slot, value in enumerate(values)
    )
    stage = Stage(outputs, variables, values, reduction)
    for tensor in outputs:
        tensor.stage = stage
    return outputs


def only_where(tensor: Tensor, condition: Callable[..., Term]) -> None:
    """Let a computed tensor be skipped where `condition(*indices)` is false. Its readers select it away."""
    assert tensor.stage
    tensor.stage = replace(tensor.stage, needed=condition(*map(Term, tensor.stage.axes)).expr)


def reduce(
    merge: Callable[[Sequence[Term], Sequence[Term]], Sequence[Operand]],
    identity: Sequence[float],
    terms: Sequence[Operand],
    over: Axes,
    name: str = "reduce",
) -> tuple[Term, ...]:
    """Merge tuples of `terms` over some axes. `merge` must be associative and commutative."""
    if not (isinstance(terms, list | tuple) and isinstance(identity, list | tuple) and terms):
        raise ExpressionError(f"the identity and the terms of {name} must be tuples, even of one value.")
    exprs = tuple(unify(term)[0] for term in terms)
    axes = []
    for axis in over if isinstance(over, Iterable) else [over]:
        if not (isinstance(axis, Term) and isinstance(axis.expr, Var) and axis.expr.extent is not None):
            raise ExpressionError(
                f"cannot reduce over `{axis}`. Make an axis with reduce_axis(); "
                "for the greater or lesser of two values, use maximum() or minimum()."
            )
        if axis.expr in axes:
            raise ExpressionError(f"{name} lists the axis `{axis}` twice.")
        axes.append(axis.expr)
    if name in ("sum", "prod", "max", "min") and exprs[0].dtype == "bool":
        raise ExpressionError(f"{name} does not take `{exprs[0]}`, a bool. Convert it with .astype('int32').")
    left, right = (tuple(Hole(f"{side}{i}", e.dtype) for i, e in enumerate(exprs)) for side in "ab")
    merged = merge([Term(hole) for hole in left], [Term(hole) for hole in right])
    if not isinstance(merged, list | tuple) or not len(merged) == len(identity) == len(exprs):
        raise ExpressionError(
            f"{name} has {len(exprs)} terms, so its identity and merge need tuples of that length."
        )
    for value in merged:
        if any(v not in (*left, *right) for v in unify(value)[0].free) or any(loads_in(unify(value))):
            raise ExpressionError(f"the merge of {name} may use only its two arguments and numbers.")
    reducer = Reducer(
        name,
        tuple(unify(value, hole)[0] for value, hole in zip(identity, left)),
        left,
        right,
        tuple(unify(value, hole)[0] for value, hole in zip(merged, left)),
    )
    if not keeps_identity(reducer):
        raise ExpressionError(
            f"{tuple(identity)} is not the identity of {name}: merged with itself, it changes. "
            "A schedule may use it any number of times, so add a starting value after the reduction."
        )
    totals = tuple(_Total(f"total{i or ''}", expr.dtype) for i, expr in enumerate(exprs))
    reduction = Reduction(reducer, tuple(axes), exprs, totals, reducer.is_sum and is_products(exprs[0]))
    for total in totals:
        total.reduction = reduction
    return tuple(Term(total, unguarded_read(terms)) for total in totals)


def sum(term: Term, over: Axes) -> Term:
    """16-bit floats are summed in float32. If the term is a product, so is that, as on tensor cores."""
    if isinstance(term, Term) and term.dtype in FP16_TYPES:
        wide = cast(term.expr, "float32")
        if isinstance(term.expr, Op) and term.expr.name == "mul":
            wide = op("mul", *(cast(factor, "float32") for factor in term.expr.args))
        return sum(Term(wide, term.unguarded), over).astype(term.dtype)
    return reduce(lambda a, b: [a[0] + b[0]], [0], [term], over, "sum")[0]


def prod(term: Term, over: Axes) -> Term:
    return reduce(lambda a, b: [a[0] * b[0]], [1], [term], over, "prod")[0]


def max(term: Term, over: Axes) -> Term:
    lowest, _ = limits(unify(term)[0].dtype)
    return reduce(lambda a, b: [maximum(a[0], b[0])], [lowest], [term], over, "max")[0]


def min(term: Term, over: Axes) -> Term:
    _, highest = limits(unify(term)[0].dtype)
    return reduce(lambda a, b: [minimum(a[0], b[0])], [highest], [term], over, "min")[0]


def limits(dtype: DTypeLike) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if (name := checked_dtype(dtype)) in FLOATS:
        return -math.inf, math.inf
    return (False, True) if name == "bool" else (int(np.iinfo(name).min), int(np.iinfo(name).max))


def const(value: Operand, dtype: DTypeLike) -> Term:
    """A number, or a symbolic size, as an expression of the given type."""
    if isinstance(value, Term | Expr):
        return Term(unify(value)[0]).astype(dtype)
    return Term(unify(value, Hole("", checked_dtype(dtype)))[0])


def select(condition: Operand, a: Operand, b: Operand) -> Term:
    if isinstance(condition, bool):
        raise ExpressionError(
            f"the condition is Python's {condition}, as `==` on a size gives. Use te.const(size, 'int64')."
        )
    (test,) = unify(condition)
    if test.dtype != "bool":
        raise ExpressionError(f"the condition `{test}` is {test.dtype}, not bool. Compare it with something.")
    return Term(op("select", test, *unify(a, b)), unguarded_read([condition]))


def mux(which: Operand, options: Sequence[Operand]) -> Term:
    """`options[which]`, or the last option if there is no such one. It is free once `which` is unrolled."""
    return Term(op("mux", const(which, "int64").expr, *unify(*options)))


def maximum(a: Operand, b: Operand) -> Term:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Term:
    return apply("min", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Term:
    """Where the bounds cross, `high` wins."""
    return minimum(maximum(x, low), high)


def power(a: Operand, b: Operand) -> Term:
    return apply("pow", a, b)


def _unary(name: str) -> Callable[[Operand], Term]:
    return lambda x: apply(name, x)


exp, log, sqrt, erf, tanh = map(_unary, ("exp", "log", "sqrt", "erf", "tanh"))
sin, cos, floor, ceil, round = map(_unary, ("sin", "cos", "floor", "ceil", "round"))


def _name(name: str) -> str:
    if not isinstance(name, str):
        raise ExpressionError(f"a name must be text, not {name!r}.")
    return name


def _shape(shape: Iterable[Size]) -> tuple[Size, ...]:
    extents = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if any(isinstance(n, Term) for n in extents):
        raise ExpressionError(f"{extents} is no shape: a size cannot depend on an index. Use select().")
    if not all(isinstance(n, Index) or (isinstance(n, int | np.integer) and n >= 0) for n in extents):
        raise ExpressionError(f"{extents} is no shape: each size is a symbol or a whole number from 0 up.")
    return tuple(map(size, extents))


def _parameters(formula: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(formula).parameters.values()
    return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]


def _check_bound(name: str, exprs: Sequence[Expr], bound: Sequence[Expr]) -> None:
    for expr in exprs:
        for free in expr.free.difference(bound):
            if isinstance(free, Hole):
                raise ExpressionError(
                    f"{name!r} nests reductions. Give the inner one a compute() of its own."
                )
            if isinstance(free, Var) and free.extent is not None:
                raise ExpressionError(
                    f"{name!r} uses the axis `{free}` outside a reduction over it. "
                    f"Put that part inside sum(..., over={free}) or another reducer."
                )
