"""A stage's procedure as loops: its tasks go to cores or to GPU threads, and every access is made safe."""

from collections.abc import Sequence

from tilewright.ir import loops
from tilewright.ir.expr import Array, Load, op
from tilewright.ir.index import Index, Size, Var, ceil_div, index, maximum, minimum, product
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Block, CooperativeStage, For, Statement, Store
from tilewright.ir.node import Expr, rewriter
from tilewright.ir.stage import Procedure, is_inside
from tilewright.lower.storage import Allocation, allocated, whole

_WORTH_SHARING = 8192  # steps of all the tasks
_THREADS = 32  # in a block: few, so that a few long tasks still spread over the device
_NEIGHBOURS = 64  # tasks that a core runs in step


def lower_procedure(name: str, procedure: Procedure, on_gpu: bool) -> Block:
    if any(task.size == 0 for task in procedure.tasks):
        return ()
    allocations: dict[Array, Allocation] = {
        t: Allocation.of(t.name, t.dtype, Layout.plain(t.rank), whole(t.shape)) for t in procedure.scratch
    }
    block = (CooperativeStage(f"{name}.steps", _on_threads(procedure)),) if on_gpu else _on_cores(procedure)
    block = loops.map_expressions(loops.map_statements(block, _safe_store), rewriter(_safe_load))
    return allocated(allocations, block)


def _on_threads(procedure: Procedure) -> Block:
    count = product(task.size for task in procedure.tasks)
    block, thread = Var("block", ceil_div(count, _THREADS)), Var("thread", _at_most(count, _THREADS))
    number = block * _THREADS + thread
    exists = op("lt", number, index(count))
    body = loops.when(exists, lambda: _numbered(procedure.tasks, number, procedure.body))
    return (For(block, (For(thread, body, "thread", "thread.x"),), "thread", "block.x"),)


def _at_most(count: Size, most: int) -> int:
    return min(count, most) if isinstance(count, int) else most


def _on_cores(procedure: Procedure) -> Block:
    tasks, body = list(procedure.tasks), procedure.body
    steps = index(product(task.size for task in tasks) * procedure.effort).range[1]
    if tasks and tasks[-1].size != 1 and _walks_columns(body, last := tasks[-1]):
        tasks[-1] = run = Var("run", ceil_div(last.size, _NEIGHBOURS))
        member = Var("member", minimum(last.size - run * _NEIGHBOURS, _NEIGHBOURS))
        body = loops.map_statements(
            loops.with_values(body, {last: run * _NEIGHBOURS + member}),
            lambda x: (For(member, (x,)),) if isinstance(x, Store) else (x,),
        )
    number = Var("task", product(task.size for task in tasks))
    shared = steps >= _WORTH_SHARING and number.range[1] > 0
    return (For(number, _numbered(tasks, number, body), "parallel" if shared else "serial"),)


def _walks_columns(body: Block, task: Var) -> bool:
    """Whether neighbouring tasks take the same steps on neighbouring elements, and so share cache lines."""
    match body:
        case (For(var, inner),):
            return task not in index(var.size).free and _walks_columns(inner, task)
        case (Store((Load(indices=(*_, column)),)),):
            return column is task
    return False


def _numbered(tasks: Sequence[Var], number: Index, body: Block) -> Block:
    """The body for the task with this number."""
    digits: dict[Expr, Expr] = {}
    for task in reversed(tasks[1:]):
        extent = maximum(task.size, 1)
        digits[task], number = number % extent, number // extent
    return loops.with_values(body, digits | dict.fromkeys(tasks[:1], number))


def _safe_store(statement: Statement) -> Block:
    match statement:
        case Store((Load() as target,), values):
            return (Store((loops.access(target.array, target.indices, is_inside(target)),), values),)
    return (statement,)


def _safe_load(expr: Expr) -> Expr:
    if not isinstance(expr, Load):
        return expr
    inside = is_inside(expr)
    return op("select", inside, loops.access(expr.array, expr.indices, inside), expr.outside)
