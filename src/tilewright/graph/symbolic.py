"""Symbolic shape inference: run an operator's own stages on small tensors whose elements are formulas.

That is how shape arithmetic is resolved, whichever operators an exporter spelt it with.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright import te
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import COMPARISONS, Array, Const, Load, Op, cast, const, op, value_of
from tilewright.ir.index import Compound, Index, Size, Var, index, known, size, symbols
from tilewright.ir.node import Expr, rewriter, substitute, walk
from tilewright.ir.stage import Stage, Tensor, stages_behind

Elements: TypeAlias = NDArray[Any]  # of numbers, or of objects that are each an Expr
Rule: TypeAlias = Callable[[Expr], Expr]

MOST_ELEMENTS = 64
_TALLEST = 40  # of a formula; a longer computation is left to kernels
_LIFTED = {"add", "sub", "mul", "div", "mod", "min", "max", *COMPARISONS}
_LARGEST_FACTOR = 4096  # in arithmetic on sizes; a larger one suggests a hash, which is meant to wrap


def expressions_in(attribute: object) -> Iterator[Expr]:
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, list | tuple):
        for item in attribute:
            yield from expressions_in(item)


def with_symbols(attribute: Any, values: Mapping[Expr, Expr]) -> Any:
    """An attribute or a shape, with some symbols replaced."""
    if isinstance(attribute, Expr):
        found = substitute(attribute, values)
        return size(found) if isinstance(found, Index) else found
    if isinstance(attribute, list | tuple) and any(expressions_in(attribute)):
        return tuple(with_symbols(item, values) for item in attribute)
    return attribute


def element(array: Elements, point: tuple[int, ...], dtype: str) -> Expr:
    found = array[point]
    return found if isinstance(found, Expr) else const(found.item(), dtype)


def evaluate_symbolically(result: Tensor, inputs: Mapping[Tensor, Elements], rule: Rule) -> Elements | None:
    """None if a stage is large, or reads at a position that is not known."""
    arrays: dict[Array, Elements] = dict(inputs.items())

    def step(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return rule(expr)
        if any(at.terms for at in expr.indices):
            return expr
        point, array = tuple(map(known, expr.indices)), arrays[expr.array]
        inside = all(0 <= at < n for at, n in zip(point, array.shape))
        return element(array, point, expr.dtype) if inside else expr.outside

    for stage in stages_behind([result], inputs):
        extents = [axis.size for axis in (*stage.axes, *stage.reduce_axes)]
        if stage.procedure or symbols(*extents) or math.prod(map(known, extents)) > MOST_ELEMENTS:
            return None
        found = [np.empty(tuple(map(known, output.shape)), object) for output in stage.outputs]
        for point in np.ndindex(found[0].shape):
            values = _at(stage, point, rewriter(step))
            if any(x.height > _TALLEST or isinstance(x, Load) for x in walk(values)):
                return None
            for array, value in zip(found, values):
                array[point] = value
        arrays.update(zip(stage.outputs, found))
    return arrays[result]


def _at(stage: Stage, point: Sequence[int], simplify: Rule) -> list[Expr]:
    bound = _binding(stage.axes, point)
    if reduction := stage.reduction:
        totals = reduction.reducer.identity
        for inner in itertools.product(*(range(known(axis.size)) for axis in reduction.axes)):
            both = bound | _binding(reduction.axes, inner)
            terms = [simplify(substitute(term, both)) for term in reduction.terms]
            totals = tuple(map(simplify, reduction.reducer.merge(totals, terms)))
        bound |= dict(zip(reduction.totals, totals))
    return [simplify(substitute(value, bound)) for value in stage.values]


def _binding(axes: Sequence[Var], point: Sequence[int]) -> dict[Expr, Expr]:
    return dict(zip(axes, map(index, point)))


def folded(expr: Expr, least: Callable[[Size], float], narrowed: Callable[[Index], None]) -> Expr:
    """One operation with what is known worked out. `least` bounds a size from below.

    Exporters also compute with sizes in int32. That is done as in int64, and `narrowed` is told of each
    size that must then fit.
    """
    if isinstance(expr, Compound) and expr.kind in ("min", "max"):
        for low, high in (expr.parts, expr.parts[::-1]):
            if least(high - low) >= 0:
                return low if expr.kind == "min" else high
    if not isinstance(expr, Op):
        return expr
    if all(value_of(arg) is not None for arg in expr.args):
        return const(evaluate([te.compute((), lambda: expr)], {})[0].item(), expr.dtype)
    wide = [found for arg in expr.args if (found := _widened(arg)) is not None]
    if len(wide) == len(expr.args) and (expr.name in _LIFTED or (expr.name, expr.dtype) == ("cast", "int64")):
        for n in wide:
            narrowed(n)
        if expr.name == "cast":
            return wide[0]
        return cast(folded(op(expr.name, *wide), least, narrowed), expr.dtype)
    match expr.name, expr.args:
        case ("lt" | "le" | "eq" | "ne", (Index() as a, Index() as b)):
            below, above = least(b - a), least(a - b)
            settled_by_a_tie = (expr.name == "le" and below == 0) or (expr.name == "lt" and above == 0)
            if below > 0 or above > 0 or settled_by_a_tie:
                truth = {"lt": below > 0, "le": below >= 0, "eq": False, "ne": True}[expr.name]
                return const(truth, "bool")
    return expr


def _widened(expr: Expr) -> Index | None:
    match expr:
        case Const(dtype="int32"):
            return index(int(expr.value))
        case Op(name="cast", dtype="int32", args=(Index() as n,)):
            products = [atom.parts for atom in n.terms if isinstance(atom, Compound) and atom.kind == "mul"]
            if any(parts.count(part) > 3 for parts in products for part in parts):
                return None  # a power's repeated squares may wrap without being used
            return n if max(map(abs, n.terms.values()), default=0) <= _LARGEST_FACTOR else None
    return None
