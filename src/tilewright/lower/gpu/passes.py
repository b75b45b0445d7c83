"""The driver of GPU lowering: infer each stage's storage scope, lower, and run the passes on each launch."""

from collections.abc import Container, Iterator
from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.ir import loops
from tilewright.ir.expr import Array, Op, value_of
from tilewright.ir.index import known
from tilewright.ir.loops import Allocate, Block, CooperativeStage, For, LoopFunction, Scope, Statement
from tilewright.ir.node import walk
from tilewright.lower.gpu.fragments import as_dependent_launch, expand_products, with_fences
from tilewright.lower.gpu.launch import GpuFunction, LaunchLoops, check_grid, check_memory, check_stage
from tilewright.lower.gpu.pipeline import pipelined
from tilewright.lower.gpu.shared import place_buffers, total_bytes, with_barriers
from tilewright.lower.gpu.threads import expand_combines, for_one_thread, launch_axes
from tilewright.lower.gpu.vectors import flattened, vectorised
from tilewright.lower.kernel import lower
from tilewright.schedule import Plan
from tilewright.schedule.nest import Nest
from tilewright.schedule.plan import IllegalPlan, explained, refuse
from tilewright.target.gpu import Gpu
from tilewright.target.instructions import THREAD_DOTS, copies_asynchronously, thread_dot


def _with_scopes(plan: Plan) -> Plan:
    """Stages at the root are global, and the others either shared or local. A warp's is shared."""
    for name, nest in reversed(list(plan.nests.items())):  # a stage's scope follows from its readers'
        stored = replace(plan.stored(name), scope=_scope(plan, name))
        if stored.scope != "shared" and (stored.copies > 1 or stored.swizzle):
            refuse(f"{name!r} has copies or a swizzle, which only a placed, shared stage can. Use set_scope.")
        plan = replace(plan, storage={**plan.storage, nest.stage.outputs[0]: stored})
    for name in plan.nests:
        _check_bindings(plan, name)
        if plan.stored(name).copies > 1:
            _check_fills_ahead(plan, name)
    return plan


def _scope(plan: Plan, name: str) -> Scope:
    nest, asked = plan.nests[name], plan.stored(name).scope
    if nest.place is None:
        if asked in ("shared", "warp"):
            refuse(f"{name!r} is shared, so it must be computed under a loop of its reader. Use compute_at.")
        return "global"
    is_bound = any(x.kind == "thread" and not nest.reduces(x.name) for x in nest.loops)
    spread = is_bound or nest.matrix_instruction
    above = {name, *_enclosing_stages(plan, name)}
    sharers = [
        user
        for reader in plan.consumers(name)
        for user in (reader, *_enclosing_stages(plan, reader))
        if user not in above and plan.stored(user).scope == "shared"
    ]
    if asked == "local" and (spread or sharers):
        why = "its loops are spread over threads" if spread else f"the shared stage {sharers[0]!r} needs it"
        refuse(f"{name!r} is local to a thread, but {why}. Use set_scope({name!r}, 'shared').")
    return "shared" if spread or sharers or asked in ("shared", "warp") else "local"


def _enclosing_stages(plan: Plan, name: str) -> list[str]:
    """The stages that one runs under, from the innermost out."""
    return list(dict.fromkeys(stage for stage, _ in plan.enclosing(name)))


def _axes(nest: Nest, last: str | None = None) -> list[str]:
    """The GPU axes that a stage's loops take, down to the loop `last`."""
    outer = nest.loops[: nest.order.index(last) + 1] if last else nest.loops
    axes = [loop.tag for loop in outer if loop.kind == "thread"]
    return [*axes, "thread.x"] if nest.matrix_instruction else axes


def _check_bindings(plan: Plan, name: str) -> None:
    nest = plan.nests[name]
    if parallel := [loop.name for loop in nest.loops if loop.kind == "parallel"]:
        refuse(f"{parallel[0]} of {name!r} is parallel, which is for a CPU's cores. Use bind.")
    axes, stage = _axes(nest), name
    if nest.place and any(axis.startswith("block.") for axis in axes):
        refuse(f"{name!r} is computed within one block, so its loops cannot be bound to blocks.")
    while plan.stored(stage).scope == "local" and (place := plan.nests[stage].place):
        stage = place[0]
        axes += _axes(plan.nests[stage], place[1])
    if twice := [axis for axis in axes if axes.count(axis) > 1]:
        refuse(f"{name!r} needs {twice[0]}, which a loop around it already has. Bind one to another axis.")


def _check_fills_ahead(plan: Plan, name: str) -> None:
    for other, nest in plan.nests.items():
        if nest.place and name in (*plan.consumers(other), *_enclosing_stages(plan, other)):
            refuse(f"{name!r} is filled ahead of its step, so it cannot read {other!r}. Inline {other!r}.")


def lower_for_gpu(plan: Plan, gpu: Gpu) -> GpuFunction:
    """Raises ScheduleError if the device could not run it. Nothing is compiled."""
    stage = "the schedule"
    try:
        plan = _with_scopes(plan)
        for nest in plan.nests.values():
            for name in (x.tag for x in nest.loops if x.kind == "tensorized" and not nest.matrix_instruction):
                if name != thread_dot(gpu):
                    whose = "another GPU's" if name in THREAD_DOTS else "a CPU's"
                    raise ScheduleError(f"{name} is {whose} instruction, which {gpu.device} lacks.")
        function = lower(plan, [name for name in plan.nests if plan.stored(name).scope != "local"])
        given = zip(plan.kernel.inputs, function.buffers)
        constants = {buffer for tensor, buffer in given if tensor in plan.kernel.constants}
        launches = []
        for root in _roots(function.body):
            stage = repr(root.stage)
            launches.append(_launch(root, function, gpu, constants))
    except IllegalPlan as refusal:
        raise explained(f"build {stage} for {gpu.device}", refusal, plan) from None
    touched = dict.fromkeys(buffer for launch in launches for buffer in launch.function.buffers)
    temporaries = tuple(buffer for buffer in touched if buffer not in function.buffers)
    return GpuFunction(function.buffers, temporaries, function.sizes, tuple(launches))


def _roots(block: Block) -> Iterator[CooperativeStage]:
    for statement in block:
        if isinstance(statement, Allocate):
            yield from _roots(statement.body)
        elif not isinstance(statement, CooperativeStage):
            yield CooperativeStage("border", (statement,))
        elif statement.body:
            yield statement


def _launch(
    root: CooperativeStage, function: LoopFunction, gpu: Gpu, constants: Container[Array]
) -> LaunchLoops:
    check_stage(root, gpu)
    axes = launch_axes(root.body)
    grid = tuple(axes[f"block.{name}"].size for name in "xyz")
    x, y, z = (known(axes[f"thread.{name}"].size) for name in "xyz")
    check_grid(grid, (x, y, z), gpu)

    body = for_one_thread(loops.map_statements(root.body, _without_shared_lifetimes), axes)
    body = vectorised(flattened(expand_combines(body, axes, gpu.warp)))
    body = pipelined(body, copies_asynchronously(gpu), constants)
    offsets = place_buffers(body)
    body = expand_products(with_fences(with_barriers(body, offsets)), axes["thread.x"], gpu)
    overlaps = gpu.capability >= 90
    if overlaps:
        body = as_dependent_launch(body, constants)

    found = list(walk(loops.expressions(body)))
    used = frozenset().union(*(expr.free for expr in loops.expressions(body)))
    for axis, var in axes.items():
        body = (For(var, body, "thread", axis),) if var in used else body
    buffers = sorted(loops.buffers_in(body, "global"), key=lambda b: (*function.buffers, b).index(b))
    masks = [int(value_of(x.args[0]) or 0) for x in found if isinstance(x, Op) and x.name == "shuffle"]
    launch = LaunchLoops(
        stage=root.stage,
        function=LoopFunction(tuple(buffers), tuple(v for v in function.sizes if v in used), body),
        written=frozenset(loops.written_buffers(body)),
        constants=frozenset(buffer for buffer in buffers if buffer in constants),
        threads=(x, y, z),
        grid=grid,
        shared=offsets,
        shared_bytes=max((start + total_bytes(buffer) for buffer, start in offsets.items()), default=0),
        warp=2 * max(masks, default=0),
        overlaps=overlaps,
    )
    check_memory(launch, gpu)
    return launch


def _without_shared_lifetimes(statement: Statement) -> Block:
    """Shared buffers get fixed places, from where they are used."""
    if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
        return statement.body
    return (statement,)
