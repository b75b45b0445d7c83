"""The analytic model's view of a GPU: occupancy, latencies in cycles, and how a load moves through memory."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.ir.expr import TRUE, Load, whole_vector
from tilewright.ir.index import Index, Var, index, is_aligned_run, typical
from tilewright.ir.layout import Layout
from tilewright.ir.node import rewriter, substitute
from tilewright.ir.stage import is_inside
from tilewright.schedule import Plan, Schedule
from tilewright.spaces.space import tensor_of
from tilewright.target import Gpu

LATENCY = 600  # of a load from global memory
LAUNCH = 2000  # from the end of one launch to the start of the next
_MOST_RESIDENT = 16  # blocks on one unit
_SYMBOLIC = 2**16  # stands for a stride that is not known


def resident_blocks(gpu: Gpu, threads: int, shared_bytes: int, registers: float) -> int:
    """How many such blocks a unit runs at once. It is 0 if one does not fit, or would spill."""
    if shared_bytes > gpu.shared_bytes or registers > gpu.max_registers:
        return 0
    by_shared = max(gpu.unit_shared_bytes // (shared_bytes + 1024), 1)
    by_threads = max(gpu.unit_threads // threads, 1)
    return min(by_shared, by_threads, int(gpu.unit_registers / threads / registers), _MOST_RESIDENT)


def slowest(*times: float) -> float:
    """Of things that overlap, but never perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def streamed(gpu: Gpu, nbytes: float) -> float:
    """A launch that only moves so many bytes."""
    return LAUNCH + 2 * LATENCY + nbytes / gpu.units / gpu.cache_bytes_per_cycle


def usual_steps(axis: Var) -> int:
    """For estimates. A symbolic extent is never taken to be 1."""
    return axis.size if isinstance(axis.size, int) else max(typical(axis.size), 2)


def _offset(plan: Plan, read: Load) -> Index:
    layout = plan.layout(tensor_of(read))
    digits = zip(layout.position(read.indices), layout.strides(read.array.shape))
    return sum((at * stride for at, stride in digits), index(0))


def stride_along(plan: Plan, read: Load, axis: Var) -> float:
    """The elements between the first two steps. It is infinite for an axis that the load ignores."""
    if axis not in read.free or axis.size == 1:
        return math.inf
    offset = _offset(plan, read)
    first, second = (substitute(offset, {axis: index(n)}) for n in (0, 1))
    assert isinstance(first, Index) and isinstance(second, Index)
    return abs((second - first).constant or _SYMBOLIC)


def run_along(plan: Plan, read: Load, axis: Var) -> int:
    """How many steps, up to 16, make one aligned vector that is all inside the tensor or all outside."""
    for width in (16, 8, 4, 2):
        if isinstance(axis.size, int) and axis.size % width == 0:
            lane = Var("lane", width)
            values = {axis: Var("run", axis.size // width) * width + lane}
            offset, inside = (
                substitute(x, dict(values.items())) for x in (_offset(plan, read), is_inside(read))
            )
            assert isinstance(offset, Index)
            test = TRUE if lane not in inside.free else rewriter(partial(whole_vector, var=lane))(inside)
            if lane not in test.free and is_aligned_run(offset, lane):
                return width
    return 1


def pack_innermost(s: Schedule, read: Load, axes: Sequence[Var]) -> None:
    """Store a constant with the dimensions that follow these axes last, in their order."""

    def place(dimension: int) -> int:
        return max((p for p, axis in enumerate(axes) if axis in read.indices[dimension].free), default=-1)

    digits = tuple((dimension, 1) for dimension in sorted(range(len(read.indices)), key=place))
    if read.array not in s.plan.layouts:
        s.set_layout(tensor_of(read), Layout(digits))


def share_tile(s: Schedule, stage: str, outer: str, inner: str, lanes: int, threads: Sequence[int]) -> None:
    """Share two adjacent loops among all of a block's threads, which take a vector each in turn."""
    vectors, lane = s.split(stage, inner, lanes)
    turns, together = s.split(stage, s.fuse(stage, outer, vectors), math.prod(threads))
    reduced = [loop for loop in s.loops(stage) if s.plan.nests[stage].reduces(loop)]
    s.reorder(stage, *bind_threads(s, stage, together, threads), *reduced, turns, lane)
    for loop in (*reduced, turns):
        s.unroll(stage, loop)
    s.vectorize(stage, lane)


def bind_threads(s: Schedule, stage: str, loop: str, threads: Sequence[int]) -> tuple[str, ...]:
    """Give each of a block's threads a step of a loop. Returns the loops that it becomes."""
    planes, plane = s.split(stage, loop, threads[0] * threads[1])
    bound = (planes, *s.split(stage, plane, threads[0]))
    for part, axis in zip(bound, "zyx"):
        s.bind(stage, part, f"thread.{axis}")
    return bound
