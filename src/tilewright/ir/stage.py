"""What is computed, apart from how: tensors, the stages that define them, and kernels of stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NoReturn

from numpy.typing import NDArray

from tilewright.errors import ExpressionError
from tilewright.ir.bounds import out_of_bounds
from tilewright.ir.expr import (
    FLOATS,
    FP16_TYPES,
    INTEGERS,
    TRUE,
    Array,
    Const,
    Hole,
    Load,
    Op,
    all_of,
    cast,
    const,
    in_range,
    load,
    op,
)
from tilewright.ir.index import Clamped, Index, Size, Var, clamped, index, symbols
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Block, expressions, map_expressions
from tilewright.ir.node import Expr, rewriter, substitute, walk
from tilewright.ir.term import Operand, Term, number, unguarded_read, unify

_POLYNOMIALS, _POLYNOMIAL_LENGTH = ("exp", "log", "tanh", "erf", "pow", "sin", "cos"), 18
_NARROW_TYPES = {"float32": FP16_TYPES, "int32": ("uint8", "int8")}  # by the type that they are summed in


@dataclass(eq=False)
class Tensor(Array):
    """An input, or one output of a stage."""

    stage: Stage | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Term:
        """An element. An index that is more than arithmetic on the axes, as one from data is, is clamped.

        Any other must stay inside, except under a select, where a read outside gives 0.
        """
        operands = indices if isinstance(indices, tuple) else (indices,)
        found, unguarded = self._indices(operands), unguarded_read(operands)
        for axis, (at, extent) in enumerate(zip(found, self.shape)):
            if 0 not in self.shape and (how := out_of_bounds(at, extent)):
                unguarded = (
                    f"index `{at}` {how} outside axis {axis} of {self.name!r}, whose size is {extent}. "
                    "Guard the read with select(), or use .padded(indices, value)."
                )
        return Term(load(self, found), unguarded)

    def padded(self, indices: Sequence[Operand], outside: float) -> Term:
        """An element, or `outside` beyond the edges."""
        indices = indices if isinstance(indices, list | tuple) else (indices,)
        found, fill = self._indices(indices), number(outside, self.dtype)
        inside = [in_range(at.args[0], 0, n) for at, n in zip(found, self.shape) if isinstance(at, Clamped)]
        return Term(op("select", all_of(inside), load(self, found, fill), fill), unguarded_read(indices))

    def _indices(self, indices: Sequence[Operand]) -> list[Index]:
        if len(indices) != self.rank:
            raise ExpressionError(f"{self.name!r} has {self.rank} axes, but got {len(indices)} indices.")
        found = []
        for operand, extent in zip(indices, self.shape):
            if isinstance(operand, slice):
                raise ExpressionError(
                    f"{self.name!r} is read an element at a time. To slice it, use ops.slice."
                )
            (at,) = unify(operand)
            if at.dtype not in INTEGERS:
                raise ExpressionError(f"index `{at}` of {self.name!r} is {at.dtype}. Use .astype('int64').")
            found.append(at if isinstance(at, Index) else clamped(cast(at, "int64"), extent))
        return found

    def _whole(self, other: object) -> NoReturn:
        raise ExpressionError(f"{self.name!r} is a whole tensor. Index it in a formula, or use tw.ops.")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _whole
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _whole

    def __iter__(self) -> NoReturn:
        raise ExpressionError(f"{self.name!r} is a single tensor: index it, as in {self.name}[i].")


@dataclass(frozen=True)
class Reducer:
    """An associative and commutative way to merge tuples: `merged` is written over `left` and `right`."""

    name: str
    identity: tuple[Expr, ...]
    left: tuple[Hole, ...]
    right: tuple[Hole, ...]
    merged: tuple[Expr, ...]

    @property
    def is_sum(self) -> bool:
        return len(self.merged) == 1 and self.only_adds

    @property
    def only_adds(self) -> bool:
        """Whether it is one sum, or several side by side."""
        return self.merged == tuple(op("add", a, b) for a, b in zip(self.left, self.right))

    def merge(self, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
        values: dict[Expr, Expr] = dict(zip((*self.left, *self.right), (*left, *right)))
        return tuple(substitute(expr, values) for expr in self.merged)


@dataclass(frozen=True, eq=False)
class Reduction:
    """`terms` merged over `axes`, in any order. The stage's values see the result through the holes `totals`.

    A `fused` sum may use fused multiply-adds, since its products were written as its own term. Any other
    product, such as one that was inlined into it, is rounded: it may have other readers, which must agree.
    """

    reducer: Reducer
    axes: tuple[Var, ...]
    terms: tuple[Expr, ...]
    totals: tuple[Hole, ...]
    fused: bool = False

    def added_to(self, accumulators: Sequence[Expr], terms: Sequence[Expr]) -> tuple[Expr, ...]:
        """The accumulators after one step, given what `self.terms` are at that step."""
        if self.fused:
            return (_multiply_add(terms[0], accumulators[0]),)
        return self.reducer.merge(accumulators, terms)


def is_products(term: Expr) -> bool:
    """Whether a term is a product of floats, or a sum of such products, any of which may be left out."""
    match term:
        case Op(name="add", args=(a, b)):
            return is_products(a) and is_products(b)
        case Op(name="select", args=(_, a, Const(value=0))):
            return is_products(a)
    return isinstance(term, Op) and term.name == "mul" and term.dtype in FLOATS


def _multiply_add(term: Expr, total: Expr) -> Expr:
    match term:
        case Op(name="mul", args=(a, b)):
            return op("fma", a, b, total)
        case Op(name="add", args=(a, b)):
            return _multiply_add(b, _multiply_add(a, total))
        case Op(name="select", args=(counts, a, Const(value=0))):
            return op("select", counts, _multiply_add(a, total), total)
    return op("add", total, term)


@dataclass(frozen=True, eq=False)
class Procedure:
    """Loops that change a stage's result in place. `body` runs for each point of `tasks`, in any order.

    Its stores target a Load of the result or of `scratch`, and one that falls outside does nothing.
    No task touches an element that another writes. `effort` is roughly how many steps one takes.
    """

    tasks: tuple[Var, ...]
    scratch: tuple[Tensor, ...]
    body: Block
    effort: Size

    @property
    def exprs(self) -> tuple[Expr, ...]:
        extents = [*(task.size for task in self.tasks), *(n for t in self.scratch for n in t.shape)]
        return (*map(index, extents), *expressions(self.body))


class Role(Enum):
    """The part that a stage plays, as whatever made it says. A search space finds its stages by these.

    A role changes no result, and is no part of a record's key.
    """

    COPY = auto()  # that a schedule asked for

    # Winograd's convolution, in order. Each transform is two stages, one for each axis of the image.
    PHASES = auto()  # the input of a strided convolution, with its phases as channels
    INPUT_COLUMNS = auto()
    TRANSFORMED_INPUT = auto()
    PRODUCTS = auto()
    OUTPUT_ROWS = auto()
    WINOGRAD_OUTPUT = auto()

    # Paired products. Inside Winograd's convolution, the transformed input is their scaled input.
    SCALED_INPUT = auto()
    CROSS_TERMS = auto()  # each row's sum of a0 a1, which pairing adds and must take off again
    PAIRED_PRODUCTS = auto()

    # What keeps both algorithms accurate.
    GUARD = auto()  # says which tiles or rows are unsafe
    PATCH = auto()  # a padded copy of an unsafe tile's inputs
    FALLBACK = auto()  # the direct form, computed only where it is unsafe

    # Products with a packed matrix. The other operand may first be rounded to bytes, a group at a time.
    GROUP_STEPS = auto()
    GROUP_BYTES = auto()
    GROUP_SUMS = auto()
    UNPACKED = auto()
    PACKED_PRODUCTS = auto()

    # Causal attention: the operands, the softmax of each chunk of keys, and the merging of the chunks.
    QUERIES = auto()
    KEYS = auto()
    VALUES = auto()
    SCORES = auto()
    MASKED_SCORES = auto()
    CHUNK_PEAKS = auto()
    WEIGHTS = auto()
    CHUNK_MASSES = auto()
    MIXED_VALUES = auto()
    CHUNKS = auto()
    PEAKS = auto()
    SHARES = auto()
    INVERSE_MASSES = auto()
    ATTENDED = auto()
    ONLINE_SOFTMAX = auto()  # merges the chunks in one reduction, in place of the five roles above

    @property
    def takes_epilogue(self) -> bool:
        """Whether the stage may be inlined into elementwise work after it, which then has its role."""
        return self in (Role.WINOGRAD_OUTPUT, Role.PAIRED_PRODUCTS, Role.PACKED_PRODUCTS, Role.ONLINE_SOFTMAX)


@dataclass(frozen=True, eq=False)
class Stage:
    """Defines each of `outputs`, at the point `axes`, as the matching one of `values`.

    A `procedure` then runs over the whole result, as a sort, a scan or a scatter does.
    Nobody uses the values at a point where `needed` is false, so they may be left out.
    """

    outputs: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduction: Reduction | None = None
    procedure: Procedure | None = None
    needed: Expr = TRUE
    role: Role | None = None

    @property
    def is_conditional(self) -> bool:
        return self.needed is not TRUE

    @property
    def reduce_axes(self) -> tuple[Var, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return (*self.reduction.terms, *self.values) if self.reduction else self.values

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (*self.formulas, *(self.procedure.exprs if self.procedure else ()), self.needed)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(loads_in(self.exprs))

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        own = (*self.outputs, *self.procedure.scratch) if self.procedure else ()
        found = dict.fromkeys(x.array for x in self.loads)
        return tuple(array for array in found if isinstance(array, Tensor) and array not in own)

    @cached_property
    def epilogue_length(self) -> int:
        """Roughly the instructions that one element's values take."""
        names = [x.name for x in walk(self.values) if isinstance(x, Op)]
        return sum(_POLYNOMIAL_LENGTH if name in _POLYNOMIALS else 1 for name in names)

    def map(self, change: Callable[[Expr], Expr]) -> Stage:
        """The stage with each of its expressions changed."""
        reduction = self.reduction and replace(self.reduction, terms=tuple(map(change, self.reduction.terms)))
        steps = self.procedure and replace(self.procedure, body=map_expressions(self.procedure.body, change))
        values, needed = tuple(map(change, self.values)), change(self.needed)
        return replace(self, values=values, reduction=reduction, procedure=steps, needed=needed)

    def inlining(self, producer: Stage) -> Stage:
        """The stage with the producer's definition in place of each load from it.

        A producer that reduces hands its reduction over, so it must be read at one point only.
        """
        moved = []

        def rule(expr: Expr) -> Expr:
            if not (isinstance(expr, Load) and expr.array in producer.outputs):
                return expr
            point: dict[Expr, Expr] = dict(zip(producer.axes, expr.indices))
            if producer.reduction:
                terms = tuple(substitute(term, point) for term in producer.reduction.terms)
                moved.append(replace(producer.reduction, terms=terms))
            value = substitute(producer.values[producer.outputs.index(expr.array)], point)
            return op("select", is_inside(expr), value, expr.outside)

        stage = self.map(rewriter(rule))
        if producer.role and producer.role.takes_epilogue and not self.role:
            stage = replace(stage, role=producer.role)
        return replace(stage, reduction=moved[0]) if moved else stage


def labelled(role: Role, tensor: Tensor) -> Tensor:
    """The same tensor, whose stage now has a role."""
    assert tensor.stage
    stage = replace(tensor.stage, role=role)
    for output in stage.outputs:
        output.stage = stage
    return tensor


def loads_in(exprs: Iterable[Expr]) -> Iterator[Load]:
    return (expr for expr in walk(exprs) if isinstance(expr, Load))


def is_inside(read: Load) -> Expr:
    """The condition that a load is within its array; TRUE where that can be proved."""
    spans = list(zip(read.indices, read.array.shape))
    # Neither clamping nor a remainder can bring an index inside an axis that turns out to be empty.
    wrapped = [extent for at, extent in spans if any(not isinstance(atom, Var) for atom in at.terms)]
    not_empty = [op("lt", index(0), index(extent)) for extent in wrapped]
    return all_of([*(in_range(at, 0, extent) for at, extent in spans), *not_empty])


def shared_axes(read: Load, axes: Sequence[Var]) -> int:
    """How many of a load's leading indices are just the same leading axes of the stage that reads."""
    count = 0
    for at, extent, axis in zip(read.indices, read.array.shape, axes):
        if extent != axis.size or not (at is axis or (extent == 1 and at is index(0))):
            break
        count += 1
    return count


def is_aligned(read: Load, axes: Sequence[Var]) -> bool:
    """Whether a load is of the very element that a stage with these axes computes."""
    return shared_axes(read, axes) == len(axes) == len(read.indices)


def contraction_operands(stage: Stage) -> tuple[Load, Load] | None:
    """The two loads, if the stage sums their product."""
    match factors(stage):
        case (Load() as a, Load() as b) if a is not b:
            return a, b
        case (Load(dtype="float32") as a, Op(name="cast", args=(Load() as b,))) if b.dtype in FP16_TYPES:
            return a, b
        case (Op(name="cast", dtype="int32", args=(Load() as a,)), Op(name="cast", args=(Load() as b,))):
            return (a, b) if a is not b and {a.dtype, b.dtype} <= set(INTEGERS) else None
    found = narrow_operands(stage)
    return found if found and found[0].dtype == found[1].dtype == "float16" else None


def factors(stage: Stage) -> tuple[Expr, ...]:
    """The two expressions, if the stage sums their product."""
    if stage.reduction and stage.reduction.reducer.is_sum:
        match stage.reduction.terms:
            case (Op(name="mul", args=args),):
                return args
    return ()


def narrowed(expr: Expr) -> Expr:
    """The 16-bit float that a float32 merely widens, or the byte that an int32 does, or else itself."""
    found = (_narrowed_to(expr, dtype) for dtype in _NARROW_TYPES.get(expr.dtype, ()))
    return next((narrow for narrow in found if narrow is not None), expr)


def _narrowed_to(expr: Expr, dtype: str) -> Expr | None:
    match expr:
        case Op(name="cast", args=(narrow,)) if narrow.dtype == dtype:
            return narrow
        case Op(name="select", args=(condition, a, b)):
            x, y = _narrowed_to(a, dtype), _narrowed_to(b, dtype)
            return None if x is None or y is None else op("select", condition, x, y)
        case Const(value=0):
            return const(expr.value, dtype)
    return None


def narrow_operands(stage: Stage) -> tuple[Load, Load] | None:
    """a and b, if the stage sums the products of two elements that are each `narrowed`."""
    match [narrowed(factor) for factor in factors(stage)]:
        case [Load() as a, Load() as b] if {a, b}.isdisjoint(factors(stage)):
            return a, b
    return None


def is_small(data: NDArray[Any]) -> bool:
    """Whether these are int8 weights of which any two, each times a uint8, sum within an int16."""
    return data.dtype == "int8" and bool(data.min(initial=0) >= -64 and data.max(initial=0) <= 64)


def stages_behind(outputs: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> list[Stage]:
    """The stages that compute `outputs` from `inputs`, producers first."""
    given, ordered = set(inputs), dict[Stage, None]()
    stack = [(t.stage, False) for t in reversed(list(outputs)) if t.stage and t not in given]
    while stack:
        stage, ready = stack.pop()
        if ready:
            ordered[stage] = None
        elif stage not in ordered:
            stack.append((stage, True))
            stack += [(t.stage, False) for t in reversed(stage.reads) if t.stage and t not in given]
    return list(ordered)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A DAG of stages between inputs and outputs: the unit that is scheduled and compiled.

    `layouts` says how the caller stores inputs and outputs; any other is row-major. `constants` are
    the inputs that are known at compile time, whose layouts a schedule is free to choose.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layouts: Mapping[Tensor, Layout] = field(default_factory=dict)
    constants: frozenset[Tensor] = frozenset()
    small: frozenset[Tensor] = frozenset()  # the constants that `is_small` holds for

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> Kernel:
        """The placeholders are the inputs and the rest the outputs, each in the order given."""
        if not (isinstance(tensors, list | tuple) and all(isinstance(t, Tensor) for t in tensors)):
            raise ExpressionError("a kernel is a list of its placeholders and outputs, as in [a, b, c].")
        if all(t.stage is None for t in tensors) or len(set(tensors)) < len(tensors):
            raise ExpressionError("a kernel lists each of its tensors once, and at least one is computed.")
        return Kernel(tuple(t for t in tensors if not t.stage), tuple(t for t in tensors if t.stage))

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            if tensor.stage is None or tensor in self.inputs or self.outputs.count(tensor) > 1:
                raise ExpressionError(f"the output {tensor.name!r} needs a compute() of its own.")
        for stage in self.stages:
            for tensor in stage.reads:
                if tensor.stage is None and tensor not in self.inputs:
                    raise ExpressionError(f"{tensor.name!r} is read but is not listed among the inputs.")

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_behind(self.outputs, self.inputs)

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The symbolic sizes, which a caller passes after the tensors."""
        shapes = [n for tensor in self.inputs for n in tensor.shape]
        extents = [axis.size for stage in self.stages for axis in (*stage.axes, *stage.reduce_axes)]
        return tuple(symbols(*shapes, *extents, *(expr for stage in self.stages for expr in stage.exprs)))

    def __str__(self) -> str:
        from tilewright.ir.printer import format_stages

        return format_stages(self.stages)
