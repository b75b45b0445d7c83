"""Loop programs: what a scheduled kernel lowers to, and what a back end prints."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from tilewright.ir.expr import FALSE, TRUE, Array, bytes_of
from tilewright.ir.index import Index, Size, Var, index, index_at, size, total
from tilewright.ir.node import Expr, substitute, walk

LoopKind: TypeAlias = Literal["serial", "parallel", "vector", "unrolled", "thread", "virtual", "tensorized"]
Scope: TypeAlias = Literal["global", "shared", "warp", "local"]


@dataclass(eq=False)
class Buffer(Array):
    """Memory. Its shape is that of the layout's digits, and `elements` includes any stride padding.

    `copies` counts the stages of a GPU's software pipeline, which fills each copy ahead of its use. With a
    `swizzle` of that many bytes, the 16-byte pieces of each such row are permuted by the row's number, so
    that reading a column causes no bank conflict.
    """

    strides: tuple[Size, ...]
    elements: Size
    scope: Scope = "global"
    copies: int = 1
    swizzle: int = 0

    @property
    def nbytes(self) -> Size:
        return size(self.elements * bytes_of(self.dtype))

    def offset(self, position: Sequence[Index]) -> Index:
        return total([(at * stride, 1) for at, stride in zip(position, self.strides)])


def flat_buffer(name: str, dtype: str = "uint8", elements: Size = 0) -> Buffer:
    """A row of elements. One whose length nothing depends on has 0."""
    return Buffer(name, (elements,), dtype, (1,), elements)


class Access(Expr):
    """An element in memory. Where `predicate` is false nothing is touched, and a read gives anything."""

    array: Array

    @property
    def predicate(self) -> Expr:
        return self.args[0]

    @property
    def indices(self) -> tuple[Index, ...]:
        return typing.cast("tuple[Index, ...]", self.args[1:])

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return Access.intern(self.dtype, args, array=self.array)


def access(array: Array, indices: Sequence[Size], predicate: Expr = TRUE) -> Access:
    return Access.intern(array.dtype, (predicate, *map(index, indices)), array=array)


class Address(Expr):
    """Where an element of a GPU's shared memory is, before any swizzle."""


def address_of(element: Expr) -> Expr:
    return Address.intern("uint32", (element,))


class Statement:
    """The base of all that a block can hold."""


Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class For(Statement):
    """Runs `body` for `var` from 0 up to its extent.

    A vector or unrolled loop has a constant extent, and a vector loop holds only stores. `thread`
    names the GPU axis of a thread loop. The steps of a virtual loop act as threads of one block do.
    """

    var: Var
    body: Block
    kind: LoopKind = "serial"
    thread: str = ""


@dataclass(frozen=True)
class If(Statement):
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class While(Statement):
    """Runs `body` for as long as `condition`, which is computed anew before each iteration, holds."""

    condition: Expr
    body: Block


@dataclass(frozen=True)
class Let(Statement):
    """For the rest of its block, `var` is what the int64 `value` is now, which must be in its range."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Store(Statement):
    """Computes every value, then writes each to its target."""

    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Allocate(Statement):
    """Memory that lives for `body`, and starts out holding anything."""

    buffer: Buffer
    body: Block


@dataclass(frozen=True)
class Subnormals(Statement):
    """Whether the arithmetic in `body` may take subnormal operands and results as 0."""

    flushed: bool
    body: Block


@dataclass(frozen=True)
class Prefetch(Statement):
    """A hint to fetch the cache line at `offset`, which may be beyond the buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True)
class Call(Statement):
    """Runs another function on sizes and on parts of buffers, each given by its first element."""

    symbol: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Fail(Statement):
    """Stops the program, which reports `status`."""

    status: int


@dataclass(frozen=True)
class CooperativeStage(Statement):
    """A stage that all the threads of a GPU block run together, whichever of them reach it.

    One that is inside no other is a launch. One that runs `ahead` fills a copy that nobody reads yet.
    """

    stage: str
    body: Block
    ahead: bool = False


@dataclass(frozen=True)
class Barrier(Statement):
    """Each thread of a block waits for the others, and then sees what they wrote to shared memory."""


@dataclass(frozen=True)
class Combine(Statement):
    """A cross-thread reduction: the threads along an axis each end up with the merge of all their `totals`.

    `merged` is written over `totals` and the holes `others`.
    """

    totals: tuple[Expr, ...]
    others: tuple[Expr, ...]
    merged: tuple[Expr, ...]
    thread: str


@dataclass(frozen=True)
class MatrixProduct(Statement):
    """accumulators += left * right over every `row`, `column` and `depth`, by the threads along thread.x.

    `accumulators` is a thread's first, and `MatrixInstruction` says which ones it holds. With `lag`, the
    product may still be under way until the next one has started.
    """

    instruction: str
    accumulators: Expr
    left: Expr
    right: Expr
    axes: tuple[Var, Var, Var]  # row, column, depth
    lag: bool = False


@dataclass(frozen=True)
class Instruction(Statement):
    """PTX text over `results` and then `operands`. An element that is not local stands for its address."""

    text: str
    results: tuple[Expr, ...] = ()
    operands: tuple[Expr, ...] = ()
    updates: bool = False  # whether it reads its results too


@dataclass(frozen=True)
class LoopFunction:
    """Takes the context, then `buffers`, then `sizes`."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    body: Block

    def __str__(self) -> str:
        from tilewright.ir.printer import format_function

        return format_function(self)


def when(condition: Expr, body: Callable[[], Block], otherwise: Callable[[], Block] = tuple) -> Block:
    """A branch that lowers only the sides that can be taken."""
    if condition in (TRUE, FALSE):
        return body() if condition is TRUE else otherwise()
    return (If(condition, body(), otherwise()),)


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If | While | Allocate | Subnormals | CooperativeStage):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def contains(block: Block, *kinds: type[Statement]) -> bool:
    return any(isinstance(statement, kinds) for statement in statements(block))


def expressions(block: Block) -> Iterator[Expr]:
    """The root of every expression in a block, loop extents included."""
    for statement in statements(block):
        match statement:
            case For(var):
                yield index(var.size)
            case If(expr) | While(expr) | Let(_, expr) | Prefetch(_, expr):
                yield expr
            case Store(targets, values) | Instruction(_, targets, values):
                yield from (*targets, *values)
            case Call(_, arguments) | Combine(arguments):
                yield from arguments
            case MatrixProduct(_, accumulators, left, right):
                yield from (accumulators, left, right)


def accesses(block: Block) -> Iterator[Access]:
    return (expr for expr in walk(expressions(block)) if isinstance(expr, Access))


def buffer_of(element: Expr) -> Buffer:
    assert isinstance(element, Access) and isinstance(element.array, Buffer)
    return element.array


def buffers_in(block: Block, scope: Scope) -> list[Buffer]:
    """Those of a scope that a block touches."""
    return [buffer for buffer in dict.fromkeys(map(buffer_of, accesses(block))) if buffer.scope == scope]


def written_buffers(block: Block) -> list[Buffer]:
    stores = [statement for statement in statements(block) if isinstance(statement, Store)]
    return list(dict.fromkeys(buffer_of(target) for store in stores for target in store.targets))


def inside(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with each block directly inside it changed."""
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    if isinstance(statement, For | While | Allocate | Subnormals | CooperativeStage):
        return replace(statement, body=change(statement.body))
    return statement


def map_statements(block: Block, change: Callable[[Statement], Block]) -> Block:
    """The block with each statement replaced, after those inside it."""
    return tuple(new for old in block for new in change(inside(old, lambda b: map_statements(b, change))))


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """The block with every expression changed, but for loop extents."""

    def visit(statement: Statement) -> Statement:
        match statement:
            case For() | Allocate() | Subnormals() | CooperativeStage():
                return replace(statement, body=tuple(map(visit, statement.body)))
            case If(condition, body, otherwise):
                return If(change(condition), tuple(map(visit, body)), tuple(map(visit, otherwise)))
            case While(condition, body):
                return While(change(condition), tuple(map(visit, body)))
            case Let(var, value):
                return Let(var, change(value))
            case Store(targets, values):
                return Store(tuple(map(change, targets)), tuple(map(change, values)))
            case Prefetch(buffer, offset):
                return Prefetch(buffer, change(offset))
            case Call(symbol, arguments):
                return Call(symbol, tuple(map(change, arguments)))
            case Combine(totals, others, merged, thread):
                return Combine(tuple(map(change, totals)), others, tuple(map(change, merged)), thread)
            case MatrixProduct(name, accumulators, left, right, axes, lag):
                return MatrixProduct(name, change(accumulators), change(left), change(right), axes, lag)
            case Instruction(text, results, operands, updates):
                return Instruction(text, tuple(map(change, results)), tuple(map(change, operands)), updates)
        return statement

    return tuple(map(visit, block))


def with_values(block: Block, values: Mapping[Expr, Expr]) -> Block:
    """The block with some variables replaced, in the extents of its loops too."""
    known = dict(values)
    for loop in statements(block):
        if isinstance(loop, For | Let) and loop.var not in known:
            extent = loop.var.extent
            if extent is not None and not extent.free.isdisjoint(known):
                known[loop.var] = Var(loop.var.name, index_at(extent, known))

    def renamed(statement: Statement) -> Block:
        if isinstance(statement, For | Let) and isinstance(var := known.get(statement.var), Var):
            return (replace(statement, var=var),)
        return (statement,)

    memo: dict[Expr, Expr] = {}
    return map_statements(map_expressions(block, lambda expr: substitute(expr, known, memo)), renamed)


def allocating(buffers: Iterable[Buffer], body: Block) -> Block:
    """The body inside an allocation of each buffer, with the first innermost."""
    for buffer in buffers:
        body = (Allocate(buffer, body),)
    return body


def nested(variables: Sequence[Var], body: Block, kind: LoopKind = "unrolled") -> Block:
    for var in reversed(variables):
        body = (For(var, body, kind),)
    return body
