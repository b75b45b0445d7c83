"""The reference interpreter: runs unscheduled stages with NumPy, a whole stage at a time.

It folds constants, transforms weights, and is what generated code is checked against.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.fork import delaying_forks
from tilewright.ir.expr import BYTE_DOT, FLOATS, INTEGERS, Array, Const, Load, Op, without_byte_dot
from tilewright.ir.index import Clamped, Compound, Index, Var, resolve
from tilewright.ir.layout import strided
from tilewright.ir.loops import Access, Allocate, Block, For, If, Let, Store, While
from tilewright.ir.node import Expr, substitute
from tilewright.ir.stage import Procedure, Reducer, Reduction, Stage, Tensor, stages_behind

Data: TypeAlias = NDArray[Any]

_MOST_HELD = 2**24  # terms of a reduction that are in memory at once
_MOST_STEPS = 2**13
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "mod": np.mod, "neg": np.negative},
    **{"abs": np.abs, "min": np.minimum, "max": np.maximum, "select": np.where},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"exp": np.exp, "log": np.log, "sqrt": np.sqrt, "tanh": np.tanh, "sin": np.sin, "cos": np.cos},
    **{"fmod": np.fmod, "floor": np.floor, "ceil": np.ceil, "round": np.rint},
    **{"shl": np.left_shift, "shr": np.right_shift},
    # NumPy may take a power of 0.5 as a square root, which differs at -inf and -0.
    "pow": lambda a, b: np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), abs(a), a), b),
    "fma": lambda a, b, c: a * b + c,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "div": lambda a, b: a / b if a.dtype.name in FLOATS else a // b,
}


def evaluate(
    outputs: Sequence[Tensor], inputs: Mapping[Tensor, Data], sizes: Mapping[Var, int] | None = None
) -> list[Data]:
    """The outputs' values, which may be read-only views of the inputs."""
    arrays: dict[Array, Data] = dict(inputs.items())
    with np.errstate(all="ignore"):
        for stage in stages_behind(outputs, inputs):
            arrays.update(zip(stage.outputs, _run(stage, arrays, sizes or {})))
    return [arrays[tensor] for tensor in outputs]


def is_quick(output: Tensor) -> bool:
    """Whether the interpreter would soon be done. It takes a procedure's steps one at a time."""
    efforts = [stage.procedure.effort for stage in stages_behind([output]) if stage.procedure]
    return all(isinstance(effort, int) and effort <= _MOST_STEPS for effort in efforts)


def keeps_identity(reducer: Reducer) -> bool:
    """Whether merging the identity with itself gives it back. NaN passes, as from a mean of nothing."""
    identity = [_Grid((), {}, {})(value) for value in reducer.identity]
    with np.errstate(all="ignore"):
        merged = _merge(reducer, identity, identity)
        return all(got == value or got != got for got, value in zip(merged, identity))


class _Grid:
    """Evaluates expressions at every point of some axes, each of which is one NumPy dimension."""

    def __init__(self, axes: Sequence[Var], arrays: Mapping[Array, Data], sizes: Mapping[Var, int]) -> None:
        self.axes, self.arrays, self.sizes = list(axes), arrays, sizes
        self.shape = tuple(max(resolve(axis.size, sizes), 0) for axis in axes)
        self.values: dict[Expr, Data] = {var: np.array(n, np.int64) for var, n in sizes.items()}
        self.values.update(zip(axes, np.indices(self.shape, np.int64, sparse=True)))

    def __call__(self, expr: Expr) -> Data:
        if expr not in self.values:
            self.values[expr] = np.asarray(self._compute(expr), expr.dtype)
        return self.values[expr]

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Const():
                return expr.value
            case Load():
                return self._load(expr)
            case Op(name="cast"):
                return _cast(self(expr.args[0]), expr.dtype)
            case Op(name="bitcast"):
                return self(expr.args[0]).view(expr.dtype)
            case Op(name="mux"):
                return _mux(self(expr.args[0]), [self(option) for option in expr.args[1:]])
            case Op(name=name) if name.startswith(BYTE_DOT):
                return self(without_byte_dot(expr))
            case Op():
                return _FUNCTIONS[expr.name](*map(self, expr.args))
            case Clamped():
                return np.clip(self(expr.args[0]), 0, self(expr.extent) - 1)
            case Compound():
                return reduce(_FUNCTIONS[expr.kind], map(self, expr.args))
        assert isinstance(expr, Index) and not isinstance(expr, Var), f"`{expr}` is not bound"
        offset = np.int64((expr.offset + 2**63) % 2**64 - 2**63)
        return sum((self(atom) * scale for atom, scale in expr.terms.items()), offset)

    def _load(self, read: Load) -> Data:
        array = self.arrays[read.array]
        if not array.size:
            return self(read.outside)
        spans = list(zip(read.indices, array.shape))
        if all(set(at.terms) <= set(self.axes) and at.range[0] >= 0 and at.range[1] < n for at, n in spans):
            # A linear map that stays inside is a view.
            corner: Any = (*(slice(at.offset, None) for at in read.indices), ...)
            strides = [
                sum(at.terms.get(axis, 0) * stride for at, stride in zip(read.indices, array.strides))
                for axis in self.axes
            ]
            shape = [n if axis in read.free else 1 for axis, n in zip(self.axes, self.shape)]
            return strided(array[corner], shape, strides)
        inside = reduce(np.logical_and, [(self(at) >= 0) & (self(at) < n) for at, n in spans])
        found: Data = array[tuple(np.clip(self(at), 0, n - 1) for at, n in spans)]
        return found if inside.all() else np.where(inside, found, self(read.outside))


def _run(stage: Stage, arrays: Mapping[Array, Data], sizes: Mapping[Var, int]) -> list[Data]:
    grid = _Grid(stage.axes, arrays, sizes)
    if stage.reduction:
        wide = _Grid((*stage.axes, *stage.reduce_axes), arrays, sizes)
        grid.values.update(zip(stage.reduction.totals, _reduce(stage.reduction, wide, len(stage.axes))))
    results = [np.broadcast_to(grid(value), grid.shape) for value in stage.values]
    if stage.procedure:
        results = [np.array(result) for result in results]
        _Tasks(stage.procedure, {**arrays, **dict(zip(stage.outputs, results))}, sizes).run()
    return results


class _Tasks(_Grid):
    """Runs all of a procedure's tasks in step. `active` marks those that have reached a statement."""

    def __init__(self, procedure: Procedure, arrays: Mapping[Array, Data], sizes: Mapping[Var, int]) -> None:
        arrays = dict(arrays)
        for tensor in procedure.scratch:
            arrays[tensor] = np.zeros([resolve(n, sizes) for n in tensor.shape], tensor.dtype)
        super().__init__(procedure.tasks, arrays, sizes)
        self.body, self.bound = procedure.body, self.values
        self.variables: dict[Array, Data] = {}

    def run(self) -> None:
        self._block(self.body, np.ones(self.shape, bool))

    def _block(self, block: Block, active: Data) -> None:
        if not active.any():
            return
        for statement in block:
            match statement:
                case For(var, body):
                    extent = self._now(var.extent or var)
                    for step in range(extent.max()):
                        self.bound[var] = np.array(step, np.int64)
                        self._block(body, active & (step < extent))
                case While(condition, body):
                    going = active
                    while (going := going & self._now(condition)).any():
                        self._block(body, going)
                case If(condition, body):
                    self._block(body, active & self._now(condition))
                case Let(var, value):
                    self.bound[var] = self._now(value)
                case Allocate(buffer, body):
                    self.variables[buffer] = np.zeros(self.shape, buffer.dtype)
                    self._block(body, active)
                case Store((Access(array=variable),), (value,)):
                    self.variables[variable] = np.where(active, self._now(value), self.variables[variable])
                case Store((Load() as target,), (value,)):
                    self._store(target, self._now(value), active)

    def _store(self, target: Load, value: Data, active: Data) -> None:
        array, indices = self.arrays[target.array], [self(at) for at in target.indices]
        for at, n in zip(indices, array.shape):
            active = active & (at >= 0) & (at < n)
        *indices, value = (np.broadcast_to(x, self.shape)[active] for x in (*indices, value))
        array[None][(np.zeros(len(value), int), *indices)] = value

    def _now(self, expr: Expr) -> Data:
        self.values = dict(self.bound)  # whatever else was computed may have changed
        return self(expr)

    def _compute(self, expr: Expr) -> Any:
        if isinstance(expr, Access):
            return self.variables[expr.array]
        return np.array(self._load(expr)) if isinstance(expr, Load) else super()._compute(expr)


def _reduce(reduction: Reduction, grid: _Grid, kept: int) -> list[Data]:
    reducer, term = reduction.reducer, reduction.terms[0]
    if 0 in grid.shape:
        return [grid(identity) for identity in reducer.identity]
    if reducer.is_sum and isinstance(term, Op) and term.name == "mul" and term.dtype in FLOATS:
        return [_contract([grid(factor) for factor in term.args], grid.shape, kept)]
    if math.prod(grid.shape) > _MOST_HELD and max(grid.shape[kept:], default=0) > 1:
        return _merge(reducer, *(_reduce(*half, kept) for half in _bisected(reduction, grid, kept)))
    rows = [np.broadcast_to(grid(t), grid.shape).reshape(*grid.shape[:kept], -1) for t in reduction.terms]
    while (count := rows[0].shape[-1]) > 1:
        half = count // 2
        merged = _merge(reducer, [r[..., :half] for r in rows], [r[..., half : 2 * half] for r in rows])
        rows = [np.concatenate([m, r[..., 2 * half :]], -1) for m, r in zip(merged, rows)]
    first = [row[..., 0] for row in rows]
    return _merge(reducer, [np.broadcast_to(grid(i), first[0].shape) for i in reducer.identity], first)


def _bisected(reduction: Reduction, grid: _Grid, kept: int) -> Iterator[tuple[Reduction, _Grid]]:
    """The reduction over each half of its longest axis."""
    length, position = max((n, d) for d, n in enumerate(grid.shape) if d >= kept)
    for start, count in ((0, length // 2), (length // 2, length - length // 2)):
        axes = list(grid.axes)
        axes[position] = part = Var("part", count)
        terms = tuple(substitute(term, {grid.axes[position]: part + start}) for term in reduction.terms)
        yield replace(reduction, terms=terms), _Grid(axes, grid.arrays, grid.sizes)


def _merge(reducer: Reducer, left: Sequence[Data], right: Sequence[Data]) -> list[Data]:
    grid = _Grid((), {}, {})
    grid.values.update(zip((*reducer.left, *reducer.right), (*left, *right)))
    return [np.broadcast_to(grid(expr), left[0].shape) for expr in reducer.merged]


def _contract(factors: Sequence[Data], shape: Sequence[int], kept: int) -> Data:
    """A sum of products, without ever holding all the products."""
    operands: list[Any] = []
    used: set[int] = set()
    for factor in factors:
        labels = [d for d, n in enumerate(factor.shape) if n > 1]
        operands += [factor.reshape([shape[d] for d in labels]), labels]
        used.update(labels)
    repeats = math.prod(n for d, n in enumerate(shape) if d >= kept and d not in used)
    with delaying_forks():  # a fork hangs while BLAS's threads are at work
        result = np.einsum(*operands, [d for d in range(kept) if d in used], optimize=True) * repeats
    return np.reshape(result, [shape[d] if d in used else 1 for d in range(kept)])


def _mux(selector: Data, options: Sequence[Data]) -> Data:
    chosen = np.where((selector >= 0) & (selector < len(options)), selector, len(options) - 1)
    result = np.empty(np.broadcast_shapes(selector.shape, *(o.shape for o in options)), options[0].dtype)
    for number, option in enumerate(options):
        np.copyto(result, option, where=chosen == number)
    return result


def _cast(values: Data, dtype: str) -> Data:
    if values.dtype.name in FLOATS and dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wide = np.nan_to_num(values.astype(np.float64), nan=0.0, posinf=np.inf, neginf=-np.inf)
        over = wide >= float(high)
        return np.where(over, np.array(high, dtype), np.where(over, 0, wide).clip(low, None).astype(dtype))
    return values.astype(dtype)
