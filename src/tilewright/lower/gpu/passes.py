"""The passes, in their order."""

from collections.abc import Container, Iterator

from tilewright.errors import ScheduleError, UnsupportedError
from tilewright.ir.expr import Array, Op, value_of
from tilewright.ir.index import known
from tilewright.ir.loops import (
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    Statement,
    Store,
    Team,
    accesses,
    buffer_of,
    expressions,
    map_statements,
    statements,
)
from tilewright.ir.node import walk
from tilewright.lower.gpu import limits
from tilewright.lower.gpu.combine import expand_combines
from tilewright.lower.gpu.fragments import expand_products
from tilewright.lower.gpu.launch import GpuFunction, LaunchLoops
from tilewright.lower.gpu.ordering import after_the_last_launch, with_fences
from tilewright.lower.gpu.pipeline import pipelined
from tilewright.lower.gpu.scopes import with_scopes
from tilewright.lower.gpu.shared import place_buffers, total_bytes, with_barriers
from tilewright.lower.gpu.threads import for_one_thread, launch_axes
from tilewright.lower.gpu.vectors import flattened, vectorised
from tilewright.lower.kernel import lower
from tilewright.schedule import Plan
from tilewright.schedule.refusal import Refusal, explained
from tilewright.target.gpu import Gpu
from tilewright.target.matrix import copies_asynchronously


def lower_for_gpu(plan: Plan, gpu: Gpu) -> GpuFunction:
    """Raises ScheduleError if the device could not run it. Nothing is compiled."""
    stage = "the schedule"
    try:
        plan = with_scopes(plan)
        for nest in plan.nests.values():
            if dots := [x.tag for x in nest.loops if x.kind == "tensorized" and not nest.matrix_instruction]:
                raise ScheduleError(f"{dots[0]} is a CPU's instruction, which {gpu.device} lacks.")
        function = lower(plan, [name for name in plan.nests if plan.stored(name).scope != "local"])
        given = zip(plan.kernel.inputs, function.buffers)
        constants = {buffer for tensor, buffer in given if tensor in plan.kernel.constants}
        launches = []
        for team in _roots(function.body):
            stage = repr(team.stage)
            launches.append(_launch(team, function, gpu, constants))
    except Refusal as refusal:
        raise explained(f"build {stage} for {gpu.device}", refusal, plan) from None
    touched = dict.fromkeys(buffer for launch in launches for buffer in launch.function.buffers)
    temporaries = tuple(buffer for buffer in touched if buffer not in function.buffers)
    return GpuFunction(function.buffers, temporaries, function.sizes, tuple(launches))


def _roots(block: Block) -> Iterator[Team]:
    for statement in block:
        if isinstance(statement, Allocate):
            yield from _roots(statement.body)
        elif not isinstance(statement, Team):
            yield Team("border", (statement,))
        elif statement.body:
            yield statement


def _launch(team: Team, function: Function, gpu: Gpu, constants: Container[Array]) -> LaunchLoops:
    limits.check_sizes_are_known(team.body)
    if not gpu.float64 and limits.uses_float64(team.body):
        raise UnsupportedError(
            f"{team.stage!r} computes in float64, which {gpu.device} lacks. Use float32, or the target 'cpu'."
        )
    axes = launch_axes(team.body)
    grid = tuple(axes[f"block.{name}"].size for name in "xyz")
    x, y, z = (known(axes[f"thread.{name}"].size) for name in "xyz")
    limits.check_threads((x, y, z), gpu)
    limits.check_grid(grid, (x, y, z), gpu)

    body = for_one_thread(map_statements(team.body, _without_shared_lifetimes), axes)
    body = vectorised(flattened(expand_combines(body, axes, gpu.warp)))
    body = pipelined(body, copies_asynchronously(gpu), constants)
    offsets = place_buffers(body)
    body = expand_products(with_fences(with_barriers(body, offsets)), axes["thread.x"], gpu)
    if overlaps := gpu.capability >= 90:
        body = after_the_last_launch(body, constants)

    found = list(walk(expressions(body)))
    used = frozenset().union(*(expr.free for expr in expressions(body)))
    for axis, var in axes.items():
        body = (For(var, body, "thread", axis),) if var in used else body
    touched = dict.fromkeys(b for element in accesses(body) if (b := buffer_of(element)).scope == "global")
    buffers: list[Buffer] = sorted(touched, key=lambda b: (*function.buffers, b).index(b))
    masks = [int(value_of(x.args[0]) or 0) for x in found if isinstance(x, Op) and x.name == "shuffle"]
    launch = LaunchLoops(
        stage=team.stage,
        function=Function(tuple(buffers), tuple(v for v in function.sizes if v in used), body),
        written=frozenset(buffer_of(t) for x in statements(body) if isinstance(x, Store) for t in x.targets),
        constants=frozenset(buffer for buffer in buffers if buffer in constants),
        threads=(x, y, z),
        grid=grid,
        shared=offsets,
        shared_bytes=max((start + total_bytes(buffer) for buffer, start in offsets.items()), default=0),
        warp=2 * max(masks, default=0),
        overlaps=overlaps,
    )
    limits.check_memory(launch, gpu)
    return launch


def _without_shared_lifetimes(statement: Statement) -> Block:
    """Shared buffers get fixed places, from where they are used."""
    if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
        return statement.body
    return (statement,)
