"""Rewrite launches into what WGSL can say, or refuse them.

Indices are computed in 32 bits. Where sizes are symbolic, whether they fit is known only in a run. So such a
launch gains one more size, its *reach*, which no index exceeds. A driver refuses any size beyond 32 bits.
"""

import typing
from dataclasses import replace
from functools import lru_cache

from tilewright.codegen.elementary import expander
from tilewright.codegen.fp16 import widener
from tilewright.errors import ScheduleError, UnsupportedError
from tilewright.ir import loops
from tilewright.ir.expr import FALSE, TRUE, Op, bitcast, const, op, without_byte_dot
from tilewright.ir.index import (
    Atom,
    Clamped,
    Compound,
    Index,
    Var,
    index,
    is_moving,
    known,
    maximum,
    minimum,
    product,
    resolve,
    symbols,
    total,
)
from tilewright.ir.loops import Block, CooperativeStage, For, If, Statement
from tilewright.ir.node import Expr, rewriter, walk
from tilewright.lower.gpu import GpuFunction, LaunchLoops
from tilewright.runtime.gpu.webgpu_limits import MOST_BUFFERS

_ROUNDINGS = ("floor", "ceil", "round")


def legalised(function: GpuFunction) -> GpuFunction:
    return replace(function, launches=tuple(map(_legal, function.launches)))


def _legal(launch: LaunchLoops) -> LaunchLoops:
    function = launch.function
    if len(function.buffers) > MOST_BUFFERS:
        raise ScheduleError(
            f"cannot build {launch.stage!r} for WebGPU: it takes {len(function.buffers)} buffers, and the "
            f"limit is {MOST_BUFFERS}. Compute it in several kernels."
        )
    body = function.body
    rules = [_exact_division] if any(map(_rounds, walk(loops.expressions(body)))) else []
    for rule in (without_byte_dot, widener(native=False), *rules, expander({"erf"}), _nan_test):
        body = loops.map_expressions(body, rewriter(rule))
    body = loops.map_statements(body, _unrolled)
    indices = [x for x in walk(loops.expressions(body)) if isinstance(x, Index)]
    if any(isinstance(x, Var) and not is_narrow(x) for x in indices):
        raise UnsupportedError(
            f"{launch.stage!r} has a loop of 2^31 steps or more, and WebGPU counts in 32 bits. "
            "Use smaller tensors, or the target 'cpu'."
        )
    sizes = function.sizes
    if sizes:
        sizes += (typing.cast(Var, _reach(list(filter(is_narrow, indices)))),)  # only the host reads it
    return replace(launch, function=replace(function, sizes=sizes, body=body))


def _rounds(expr: Expr) -> bool:
    if not isinstance(expr, Op):
        return False
    return expr.name in _ROUNDINGS or (
        expr.name == "cast" and "float" in expr.args[0].dtype and "int" in expr.dtype
    )


def _exact_division(expr: Expr) -> Expr:
    """WGSL's own may be off by a few ulp, so that the floor of 6 / 3 is 1."""
    if isinstance(expr, Op) and (expr.name, expr.dtype) == ("div", "float32"):
        return op("quotient", *expr.args)
    return expr


def _nan_test(expr: Expr) -> Expr:
    """A driver may take `x != x` to be false."""
    match expr:
        case Op(name="eq" | "ne", args=(a, b)) if a is b and a.dtype == "float32":
            size = op("and", bitcast(a, "int32"), const(0x7FFFFFFF, "int32"))
            is_nan = op("lt", const(0x7F800000, "int32"), size)
            return is_nan if expr.name == "ne" else op("not", is_nan)
    return expr


def _unrolled(statement: Statement) -> Block:
    """WGSL cannot ask for that, and an array stays in registers only if its indices are constants."""
    match statement:
        case For(var, body, kind) if kind == "unrolled" or var.size == 1:
            copies = [loops.with_values(body, {var: index(n)}) for n in range(known(var.size))]
            return tuple(CooperativeStage(var.name, x) for x in copies)  # which prints as a scope
        case If(condition, body, otherwise) if condition in (TRUE, FALSE):
            return (CooperativeStage("taken", body if condition is TRUE else otherwise),)
    return (statement,)


@lru_cache(maxsize=8192)
def is_narrow(value: Index) -> bool:
    """Whether it fits 32 bits in every run that the driver allows."""
    most = _magnitude(value)
    return resolve(most, dict.fromkeys(symbols(most), 1)) < 2**31


@lru_cache(maxsize=8192)
def _magnitude(value: Index) -> Index:
    """A bound on the absolute value, in symbolic sizes alone."""
    widest = max(map(abs, value.range))
    if widest < 2**31:
        return index(int(widest))
    match value:
        case Var(extent=None):
            return maximum(value, -value)
        case Var(extent=Index() as extent) | Clamped(extent=extent):
            return _magnitude(extent)
        case Compound(kind="mul"):
            return index(product(map(_magnitude, value.parts)))
        case Compound(kind="mod", parts=(_, divisor)):
            return _magnitude(divisor)
        case Compound(kind="div", parts=(top, divisor)):
            least = int(max(divisor.range[0], 1)) if is_moving(divisor) or divisor.reads else divisor
            return _magnitude(top) // maximum(least, 1) + 1
        case Compound(kind=kind, parts=(a, b)):
            is_lesser = kind == "min" and min(a.range[0], b.range[0]) >= 0
            return (minimum if is_lesser else maximum)(_magnitude(a), _magnitude(b))
    return total([(_magnitude(atom), abs(scale)) for atom, scale in value.terms.items()], abs(value.offset))


def _reach(indices: list[Index]) -> Index:
    """At least the magnitude of each one that depends on a size."""
    bounds = [x for x in dict.fromkeys(map(_magnitude, indices)) if x.terms]
    scales: dict[Atom, int] = {}
    for bound in bounds:
        for atom, scale in bound.terms.items():
            scales[atom] = max(scales.get(atom, 0), scale)
    return total(scales.items(), max((bound.offset for bound in bounds), default=0))
