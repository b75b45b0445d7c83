"""From loops over threads to the program of one thread.

What all threads must do together cannot stand under a test that only some pass. So such tests, and the
loops of virtual threads, sink past it to the statements that each thread does alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.ir.bounds import highest
from tilewright.ir.expr import TRUE, all_of, op
from tilewright.ir.index import Index, Size, Var, index, known, maximum, size
from tilewright.ir.loops import (
    Access,
    Allocate,
    Block,
    Buffer,
    Combine,
    CooperativeStage,
    For,
    If,
    Statement,
    Store,
    access,
    buffer_of,
    contains,
    inside,
    map_expressions,
    map_statements,
    statements,
)
from tilewright.ir.node import Expr, rewriter
from tilewright.lower.storage import scratch
from tilewright.schedule.plan import refuse
from tilewright.schedule.primitives import THREAD_AXES

_READ_BY_ALL = 8  # parts, so few that each thread merges them sooner than wait at another barrier


def launch_axes(body: Block) -> dict[str, Var]:
    """For each GPU axis, the number of this block or thread. Its extent is the largest bound to it."""
    extents = dict.fromkeys(THREAD_AXES, index(1))
    for loop in statements(body):
        if isinstance(loop, For) and loop.thread:
            most = index(loop.var.size).range[1]
            bound = highest(loop.var.size) if math.isinf(most) else index(int(most))
            extents[loop.thread] = maximum(extents[loop.thread], bound)
    return {axis: Var(axis, size(extent)) for axis, extent in extents.items()}


def for_one_thread(body: Block, axes: Mapping[str, Var]) -> Block:
    threads = frozenset(var for axis, var in axes.items() if axis.startswith("thread."))
    return _bound(body, axes, frozenset(axes), threads)


def _bound(block: Block, axes: Mapping[str, Var], idle: frozenset[str], varying: frozenset[Var]) -> Block:
    """No loop has taken the `idle` axes. The variables in `varying` differ within a block."""
    result: list[Statement] = []
    for statement in block:
        within, spare = varying, idle
        if isinstance(statement, CooperativeStage):  # every block has its own
            spare = frozenset(axis for axis in axes if axis.startswith("thread."))
        elif isinstance(statement, For):
            spare = idle - {statement.thread}
            if statement.kind == "virtual" or statement.thread.startswith("thread."):
                within |= {statement.var}
        statement = inside(statement, lambda body: _bound(body, axes, spare, within))  # noqa: B023
        match statement:
            case Store(targets, values):
                first = all_of([op("eq", axes[x], index(0)) for x in sorted(idle) if axes[x].size != 1])
                result.append(Store(tuple(_only_if(first, target) for target in targets), values))
            case For(var, body, "thread", axis):
                exists = op("lt", axes[axis], index(var.size))
                if exists is TRUE or axis.startswith("thread."):
                    result += _under(exists, (statement,))
                else:  # all the threads of a block agree on it
                    result.append(If(exists, (statement,)))
            case For(var, body, "virtual"):
                result += _interleaved(var, body)
            case For(var, body) if _is_collective(statement) and varying & index(var.size).free:
                refuse(
                    f"threads must work together inside {var.name}, but take different numbers of its steps. "
                    "Place the shared stage further out, or split that loop by a fixed factor."
                )
            case If(condition, body, otherwise) if _is_collective(statement) and varying & condition.free:
                result += (*_under(condition, body), *_under(op("not", condition), otherwise))
            case _:
                result.append(statement)
    return tuple(result)


def _only_if(condition: Expr, target: Expr) -> Expr:
    """Threads that nothing tells apart would all write the same value, so only the first does."""
    assert isinstance(target, Access)
    if buffer_of(target).scope == "local":
        return target
    return access(target.array, target.indices, all_of([condition, target.predicate]))


def _is_collective(statement: Statement) -> bool:
    return contains((statement,), CooperativeStage, Combine)


def _under(condition: Expr, block: Block) -> Block:
    """The block with a test around all of it that is not collective."""
    if condition is TRUE:
        return block
    result: list[Statement] = []
    for statement in block:
        last = result[-1] if result else None
        if isinstance(statement, CooperativeStage | Combine):
            result.append(statement)
        elif _is_collective(statement):
            result.append(inside(statement, lambda body: _under(condition, body)))
        elif isinstance(last, If) and last.condition is condition and not _is_collective(last):
            result[-1] = If(condition, (*last.body, statement))
        else:
            result.append(If(condition, (statement,)))
    return tuple(result)


def _interleaved(var: Var, block: Block) -> Block:
    """Each statement for all the virtual threads in turn, with a copy of each local buffer for each."""

    def sunk(statement: Statement) -> Statement:
        match statement:
            case CooperativeStage():
                return statement
            case Allocate(buffer, body) if buffer.scope == "local":
                wider, body = _one_for_each(var, buffer, body)
                return Allocate(wider, _interleaved(var, body))
            case For(inner, _, kind) if kind == "vector" or var in index(inner.size).free:
                return For(var, (statement,), "unrolled")
            case If(condition) if var in condition.free:
                return For(var, (statement,), "unrolled")
            case For() | If() | Allocate():
                return inside(statement, lambda body: _interleaved(var, body))
        return For(var, (statement,), "unrolled")

    return tuple(map(sunk, block))


def _one_for_each(var: Var, buffer: Buffer, body: Block) -> tuple[Buffer, Block]:
    wider = replace(
        buffer,
        shape=(var.size, *buffer.shape),
        strides=(buffer.elements, *buffer.strides),
        elements=size(var.size * buffer.elements),
    )

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Access) and expr.array is buffer:
            return access(wider, [var, *expr.indices], expr.predicate)
        return expr

    return wider, map_expressions(body, rewriter(rule))


def _shuffled_lanes(axis: str, threads: Sequence[int], warp: int) -> int:
    """How many neighbours along an axis merge by shuffles, which need every warp to be full."""
    return math.gcd(threads[0], warp) if axis == "thread.x" and math.prod(threads) % warp == 0 else 1


def expand_combines(body: Block, axes: Mapping[str, Var], warp: int) -> Block:
    """Cross-thread reductions: by shuffles within a warp, and by a tree in shared memory beyond it."""
    threads = [axes[f"thread.{name}"] for name in "xyz"]

    def expanded(statement: Statement) -> Block:
        if not isinstance(statement, Combine):
            return (statement,)
        along, totals = axes[statement.thread], statement.totals
        lanes = _shuffled_lanes(statement.thread, [known(var.size) for var in threads], warp)
        steps = [
            Store(totals, _merged(statement, totals, [op("shuffle", index(1 << bit), x) for x in totals]))
            for bit in range(lanes.bit_length() - 1)
        ]
        if along.size == lanes:
            return tuple(steps)
        return (*steps, *_through_shared(statement, threads, along, lanes))

    return map_statements(body, expanded)


def _through_shared(combine: Combine, threads: Sequence[Var], along: Var, lanes: int) -> Block:
    totals, parts, mine = combine.totals, known(along.size) // lanes, along // lanes
    shape = [parts if var is along else var.size for var in threads[::-1]]
    dtypes = [total.dtype for total in totals]
    buffers = {t: scratch("parts", t, [dtypes.count(t), *shape], "shared") for t in dict.fromkeys(dtypes)}

    def part(number: Size, predicate: Expr = TRUE) -> tuple[Expr, ...]:
        at: list[Index] = [index(number) if var is along else var for var in threads[::-1]]
        return tuple(access(buffers[t], [dtypes[:n].count(t), *at], predicate) for n, t in enumerate(dtypes))

    leads = op("eq", along % lanes, index(0))
    steps = [Store(part(mine, leads), totals)]
    while parts > _READ_BY_ALL:
        half = (parts + 1) // 2
        active = op("and", leads, op("lt", mine, index(parts - half)))
        low, high = part(mine, active), part(mine + half, active)
        steps.append(Store(low, _merged(combine, low, high)))
        parts = half
    result = part(0)
    for number in range(1, parts):
        result = _merged(combine, result, part(number))
    return (*(CooperativeStage("parts", (step,)) for step in steps), Store(totals, result))


def _merged(combine: Combine, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    values = dict(zip((*combine.totals, *combine.others), (*left, *right)))
    return tuple(map(rewriter(lambda expr: values.get(expr, expr)), combine.merged))
