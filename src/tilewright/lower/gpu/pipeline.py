"""Software pipelining: fill the copies of a shared stage some steps ahead of the loop that reads them.

Each step waits for its own copy, passes one barrier, starts the fill of a later copy, and computes. Where
the device has no `cp.async`, the fill loads into registers before the computing and stores after it.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from tilewright.ir.expr import Array, bytes_of, const, op
from tilewright.ir.index import Index, Size, Var, index, known
from tilewright.ir.loops import (
    Access,
    Barrier,
    Block,
    Buffer,
    CooperativeStage,
    For,
    If,
    Instruction,
    MatrixProduct,
    Statement,
    Store,
    access,
    accesses,
    allocating,
    buffer_of,
    contains,
    map_expressions,
    map_statements,
    statements,
    when,
    with_values,
    written_buffers,
)
from tilewright.ir.node import Expr, rewriter
from tilewright.lower.gpu.fragments import WAIT_FOR_EARLIER_PRODUCTS, wait_for_products
from tilewright.lower.gpu.shared import copy_bytes
from tilewright.lower.storage import scratch
from tilewright.target.instructions import MATRIX_INSTRUCTIONS

_MOST_HELD = 32  # values that one thread holds for one stage while it computes


def pipelined(block: Block, asynchronous: bool, constants: Container[Array]) -> Block:
    done: set[Buffer] = set()  # an inner loop's first fills stand in the body of the loop around it

    def changed(loop: Statement) -> Block:
        if isinstance(loop, For) and loop.kind in ("serial", "unrolled"):
            fills = [x for x in loop.body if isinstance(x, CooperativeStage) and set(_filled(x)) - done]
            if fills:
                done.update(buffer for stage in fills for buffer in _filled(stage))
                return _with_fills_ahead(loop, fills, asynchronous, constants)
        return (loop,)

    return map_statements(block, changed)


def _filled(stage: CooperativeStage) -> list[Buffer]:
    if contains(stage.body, CooperativeStage):
        return []
    return [buffer for buffer in written_buffers(stage.body) if buffer.copies > 1]


def _with_fills_ahead(
    loop: For, fills: Sequence[CooperativeStage], asynchronous: bool, constants: Container[Array]
) -> Block:
    var, steps = loop.var, index(loop.var.size)
    buffers = {buffer for stage in fills for buffer in _filled(stage)}
    copies = min(buffer.copies for buffer in buffers)
    work = tuple(x for x in loop.body if not any(x is stage for stage in fills))
    drain: Block = ()
    last = work[-1]
    if copies > 2 and isinstance(last, MatrixProduct) and _can_lag(last, buffers):
        work, drain = (*work[:-1], replace(last, lag=True)), wait_for_products(last)
    lead = copies - 2 if drain else copies - 1  # a product that lags is still reading the last step's copy

    def fill(stages: Sequence[CooperativeStage], step: Index) -> Block:
        """For a step that may be past the end."""
        bodies = [_as_async_copies(stage.body) if stage in direct else stage.body for stage in stages]
        body = _in_copy(sum(bodies, ()), buffers, var % copies)
        return when(op("lt", step, steps), lambda: with_values(body, {var: step}))

    direct = [stage for stage in fills if asynchronous and _is_plain_copy(stage)]
    commit: Block = (Instruction("cp.async.commit_group;"),) if direct else ()
    wait: Block = (Instruction(f"cp.async.wait_group {lead - 1};"),) if direct else ()
    # Weights come first: they can be on their way while the launch before this one is still running.
    weights = [t for t in direct if all(x.array in constants or x.array in buffers for x in accesses(t.body))]
    first = Var("first", lead)
    early = For(first, fill(weights, first), "unrolled")
    start = For(first, (*fill([t for t in fills if t not in weights], first), *commit), "unrolled")

    held: list[Buffer] = []
    before, after = fill(direct, var + lead), list[Statement]()
    for stage in (stage for stage in fills if stage not in direct):
        if _fits_registers(stage.body):
            loads, stores = _by_registers(fill([stage], var + lead), [], held)
            before, after = (*before, *loads), [*after, *stores]
        else:
            before += fill([stage], var + lead)
    ahead = (CooperativeStage(fills[0].stage, before, ahead=True), *commit)
    work = _in_copy(work, buffers, var % copies)
    put = (CooperativeStage(fills[0].stage, tuple(after), ahead=True),) if after else ()
    # An asynchronous product starts first, so that the fills overlap it.
    work = (*work, *ahead, *put, WAIT_FOR_EARLIER_PRODUCTS) if drain else (*ahead, *work, *put)
    body = allocating(held, (*wait, Barrier(), *work))
    prologue = CooperativeStage(fills[0].stage, (early, start) if weights else (start,))
    return (prologue, replace(loop, body=body), *drain)


def _can_lag(product: MatrixProduct, buffers: set[Buffer]) -> bool:
    """An operand with a single copy would be overwritten under it."""
    operands = {buffer_of(product.left), buffer_of(product.right)}
    return MATRIX_INSTRUCTIONS[product.instruction].asynchronous and operands <= buffers


def _in_copy(block: Block, buffers: Container[Array], copy: Index) -> Block:
    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Access) and expr.array in buffers:
            stride = copy_bytes(buffer_of(expr)) // bytes_of(expr.array.dtype)
            return expr.rebuild((expr.predicate, expr.indices[0] + copy * stride))
        return expr

    return map_expressions(block, rewriter(rule))


def _is_plain_copy(stage: CooperativeStage) -> bool:
    stores = [x for x in statements(stage.body) if isinstance(x, Store)]
    return all(
        isinstance(value, Access)
        and (buffer_of(value).scope, buffer_of(target).scope) == ("global", "shared")
        and bytes_of(value.dtype) in (4, 8, 16)
        for store in stores
        for target, value in zip(store.targets, store.values)
    )


def _as_async_copies(block: Block) -> Block:
    def copy(target: Expr, value: Expr) -> Block:
        assert isinstance(target, Access) and isinstance(value, Access)
        nbytes = bytes_of(value.dtype)
        wanted = op("select", value.predicate, const(nbytes, "int32"), const(0, "int32"))  # the rest is zeros
        text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}, %2;"
        return when(target.predicate, lambda: (Instruction(text, (target,), (value, wanted)),))

    def changed(statement: Statement) -> Block:
        if isinstance(statement, Store):
            return sum(map(copy, statement.targets, statement.values), ())
        return (statement,)

    return map_statements(block, changed)


def _fits_registers(block: Block, steps: Size = 1) -> bool:
    """Whether a thread's share of a fill is a few values, in loops that can be unrolled."""
    for statement in block:
        match statement:
            case For(var, body, kind) if isinstance(var.size, int):
                fits = _fits_registers(body, steps * (1 if kind == "thread" else var.size))
            case If(_, body, otherwise):
                fits = _fits_registers((*body, *otherwise), steps)
            case Store(targets):
                fits = known(steps) * len(targets) <= _MOST_HELD
            case _:
                fits = False
        if not fits:
            return False
    return True


def _by_registers(block: Block, around: list[Var], buffers: list[Buffer]) -> tuple[Block, Block]:
    """(a block that computes the values into new local `buffers`, one that stores them from there)."""
    loads: list[Statement] = []
    stores: list[Statement] = []
    for statement in block:
        match statement:
            case For(var, body, kind):
                loop = statement if kind == "thread" else replace(statement, kind="unrolled")
                first, second = _by_registers(body, around if kind == "thread" else [*around, var], buffers)
                loads.append(replace(loop, body=first))
                stores.append(replace(loop, body=second))
            case If(condition, body, otherwise):
                then, other = _by_registers(body, around, buffers), _by_registers(otherwise, around, buffers)
                loads.append(If(condition, then[0], other[0]))
                stores.append(If(condition, then[1], other[1]))
            case Store(targets, values):
                new = [scratch("held", value.dtype, [x.size for x in around], "local") for value in values]
                held = tuple(access(buffer, [buffer.offset(around)]) for buffer in new)
                buffers += new
                loads.append(Store(held, values))
                stores.append(Store(targets, held))
    return tuple(loads), tuple(stores)
