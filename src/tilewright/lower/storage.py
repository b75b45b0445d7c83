"""Where tensors are kept and how they are reached.

Bounds inference gives a stage its region, and that its buffer. Each load and store then gets no more of a
predicate than it needs.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import reduce

from tilewright.ir import loops
from tilewright.ir.bounds import highest, lowest, never_negative, within
from tilewright.ir.expr import Array, Load, all_of, conjuncts, const, in_range, itemsize, op
from tilewright.ir.index import Index, Size, Var, index, index_at, maximum, minimum, product, size, typical
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Block, Buffer, For, Prefetch, Scope, Store
from tilewright.ir.node import Expr, rewriter, substitute
from tilewright.ir.stage import Tensor, is_inside
from tilewright.schedule import Plan
from tilewright.schedule.nest import Limit, Point, Split
from tilewright.schedule.plan import Storage

_WORTH_SHARING = 32768  # elements of a buffer, below which one thread fills its halo
_FILL_LANES = 16
_LINE = 64  # bytes of a cache line
_MOST_LINES = 32  # in one step; more would only fill the queue of outstanding misses


@dataclass(frozen=True)
class Span:
    """A region along one axis: `count` elements from `start` are computed, and `room` are allocated."""

    start: Index
    count: Index
    room: Size


@dataclass(frozen=True)
class Allocation:
    """A buffer that holds a region of a tensor, starting at `origin`."""

    buffer: Buffer
    layout: Layout
    origin: Sequence[Size]

    @staticmethod
    def of(
        name: str, dtype: str, layout: Layout, spans: Sequence[Span], storage: Storage | None = None
    ) -> "Allocation":
        shape = [span.room for span in spans]
        measures = layout.strides(shape), layout.elements(shape)
        buffer = Buffer(name, layout.extents(shape), dtype, *measures, **asdict(storage or Storage()))
        return Allocation(buffer, layout, [span.start for span in spans])


def whole(shape: Sequence[Size]) -> list[Span]:
    return [Span(index(0), index(n), n) for n in shape]


def scratch(name: str, dtype: str, shape: Sequence[Size], scope: Scope) -> Buffer:
    return Allocation.of(name, dtype, Layout.plain(len(shape)), whole(shape), Storage(scope)).buffer


def infer_region(tensors: Sequence[Array], users: Block, scope: Container[Var]) -> list[Span] | None:
    """Bounds inference: the region covering each access in `users`, with the variables in `scope` fixed."""
    found = [x for x in loops.accesses(users) if x.array in tensors]
    if not found:
        return None
    spans = []
    for axis, extent in enumerate(tensors[0].shape):
        indices = dict.fromkeys(x.indices[axis] for x in found)
        start = maximum(reduce(minimum, [lowest(at, scope) for at in indices]), 0)
        # A read that is tested against the end needs no room beyond it.
        untested = {
            x.indices[axis]
            for x in found
            if op("lt", x.indices[axis], index(extent)) not in conjuncts(x.predicate)
        }
        ends = [
            highest(at, scope) if at in untested else _clipped(highest(at, scope), extent) for at in indices
        ]
        last = reduce(maximum, ends)
        room = maximum(minimum(_most(last - start), _most(last)) + 1, 1)
        if room.terms and math.isfinite(room.range[1]):  # a GPU, or a stack, needs a fixed size
            room = index(int(room.range[1]))
        count = _clipped(last, extent) - start + 1
        if not count.constant:
            count = minimum(count, minimum(room, extent))
        spans.append(Span(start, count, size(room)))
    return spans


def _clipped(last: Index, extent: Size) -> Index:
    return last if never_negative(extent - 1 - last) else minimum(last, extent - 1)


def _most(value: Index) -> Index:
    bound = highest(value)
    return bound if math.isinf(value.range[1]) else minimum(bound, int(value.range[1]))


def bind_buffers(block: Block, allocations: Mapping[Array, Allocation]) -> Block:
    """Turn accesses to tensors, by logical index, into accesses to their buffers."""

    def rule(expr: Expr) -> Expr:
        if not (isinstance(expr, Access) and (allocation := allocations.get(expr.array))):
            return expr
        local = [at - start for at, start in zip(expr.indices, allocation.origin)]
        return loops.access(allocation.buffer, allocation.layout.position(local), expr.predicate)

    return loops.map_expressions(block, rewriter(rule))


def allocated(allocations: Mapping[Array, Allocation], block: Block) -> Block:
    """The block inside the allocations, with its accesses bound to them."""
    return loops.allocating([x.buffer for x in allocations.values()], bind_buffers(block, allocations))


def fill_halo(allocation: Allocation) -> Block:
    """Write a buffer's halo. The arena is reused, so its producer does this on every run."""
    buffer, layout = allocation.buffer, allocation.layout
    edged = [p for p, (axis, _) in enumerate(layout.digits) if any(layout.margins(axis))]
    if not edged or 0 in buffer.shape:
        return ()
    plane = Var("plane", product(buffer.shape[: edged[0]]))
    leading = [plane // product(buffer.shape[p + 1 : edged[0]]) % buffer.shape[p] for p in range(edged[0])]
    strips: Block = ()
    spans = [(index(0), extent) for extent in buffer.shape]
    for position in edged:
        (before, after), extent = layout.margins(layout.digits[position][0]), buffer.shape[position]
        for start, count in ((index(0), before), (index(extent) - after, after)):
            if count:
                spans[position] = start, count
                strips += _fill(buffer, leading, spans[edged[0] :], const(layout.fill, buffer.dtype))
        spans[position] = index(before), extent - before - after
    shared = index(buffer.elements).range[1] > _WORTH_SHARING and plane.range[1] > 0
    return (For(plane, strips, "parallel" if shared else "serial"),)


def _fill(buffer: Buffer, leading: list[Index], spans: Sequence[tuple[Index, Size]], value: Expr) -> Block:
    *outer, inner = edges = [Var(f"edge{d}", count) for d, (_, count) in enumerate(spans)]
    target = loops.access(buffer, [*leading, *(start + var for (start, _), var in zip(spans, edges))])
    vector = isinstance(inner.size, int) and 1 < inner.size <= _FILL_LANES
    row = For(inner, (Store((target,), (value,)),), "vector" if vector else "serial")
    return loops.nested(outer, (row,), "serial")


def read(plan: Plan, point: Point, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Expressions over a stage's axes, as expressions over the loops with every load made safe."""
    axes = point.axes

    def rule(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and isinstance(expr.array, Tensor)):
            return expr
        inside = _needs_no_fill(plan, expr, expr.array)
        masks = []
        for limit in point.limits:
            overrun = point.nest.roots[limit.loop]
            moved = [(d, index_at(at, axes)) for d, at in enumerate(expr.indices) if at.free & overrun]
            if not all(_has_storage(plan, expr.array, d, at) for d, at in moved):
                masks.append(limit.condition)
        element = loops.access(expr.array, expr.indices, all_of([inside, *masks]))
        return op("select", inside, element, expr.outside)

    visit, memo = rewriter(rule), dict[Expr, Expr]()
    return tuple(substitute(visit(expr), axes, memo) for expr in exprs)


def targets(plan: Plan, point: Point) -> tuple[Expr, ...]:
    """The elements that the stage defines at this point."""
    stage, axes = point.nest.stage, point.axes
    element = stage.axes if point.nest.stored_at is None else point.nest.stored_at
    indices = [index_at(x, axes) for x in element]
    limits = [limit for limit in point.limits if not point.nest.reduces(limit.loop)]
    if point.nest.stored_at is not None:  # a step past the end may name any element
        counts = all_of([substitute(point.nest.stored_if, axes), *(limit.condition for limit in limits)])
        return tuple(loops.access(tensor, indices, counts) for tensor in stage.outputs)
    elements = []
    for tensor in stage.outputs:
        tests = [x.condition for x in limits if not _lands_in_padding(plan, tensor, indices, x)]
        elements.append(loops.access(tensor, indices, all_of(tests)))
    return tuple(elements)


def _needs_no_fill(plan: Plan, load: Load, tensor: Tensor) -> Expr:
    """Where memory holds the load's value: inside the tensor, or in a halo of the right fill."""
    layout = plan.layout(tensor)
    if not layout.border or const(layout.fill, load.dtype) is not load.outside:
        return is_inside(load)
    spans = [(layout.margins(d), n) for d, n in enumerate(tensor.shape)]
    return all_of([in_range(at, -before, n + after) for at, ((before, after), n) in zip(load.indices, spans)])


def _has_storage(plan: Plan, tensor: Tensor, axis: int, at: Index) -> bool:
    """Whether reading there is harmless even in a step that does not count."""
    if tensor not in (*plan.kernel.inputs, *plan.kernel.outputs):
        return never_negative(at)  # a stage's storage reaches as far as anything reads
    layout = plan.layout(tensor)
    return within(at, -layout.margins(axis)[0], layout.capacity(axis, tensor.shape[axis]))


def _lands_in_padding(plan: Plan, tensor: Tensor, indices: Sequence[Index], limit: Limit) -> bool:
    """Whether every step that breaks the limit would store into spare room, and nowhere else."""
    if tensor not in plan.kernel.outputs:
        return limit.tail == "pad"
    layout = plan.layout(tensor)
    return any(
        at - n is limit.value - limit.extent
        and not any(layout.margins(axis))
        and within(at, 0, layout.capacity(axis, n))
        for axis, (at, n) in enumerate(zip(indices, tensor.shape))
    )


def prefetches(allocations: Mapping[Array, Allocation], point: Point, loop: str) -> Iterator[Prefetch]:
    """The hints for the top of `loop`, which `point` has just entered. Each step gives an even share."""
    nest = point.nest
    for hint in nest.prefetches:
        loads = [x for x in nest.stage.loads if x.array is hint.tensor]
        if hint.at != loop or not loads or not all(isinstance(v, Var) for x in loads for v in x.free):
            continue
        allocation, between = allocations[hint.tensor], nest.order[nest.order.index(hint.span) + 1 :]
        inside = point
        for name in between:
            inside = inside.enter(name, Var(name, point.extents[name]))
        positions = [
            allocation.layout.position([index_at(at, inside.axes) for at in x.indices]) for x in loads
        ]
        offsets = [allocation.buffer.offset(position) for position in positions]
        start = reduce(minimum, [lowest(offset, point.scope) for offset in offsets])
        length = max((highest(offset, point.scope) - start).range[1] for offset in offsets) + 1
        step, steps = index(0), 1.0
        for name in between[: nest.order.index(loop) - nest.order.index(hint.span)]:
            most = _likely_steps(point, name)
            step, steps = (
                step * int(min(most, 2**31)) + minimum(point.entered[name], int(min(most, 2**31)) - 1),
                steps * most,
            )
        if math.isinf(length * steps):
            continue
        # Each line of a step's share is from a run of its own: memory is faster at several runs than at one.
        lines = math.ceil(length / steps / (_LINE // itemsize(hint.tensor.dtype)))
        run = math.ceil(length / lines)
        for first in range(0, min(lines, _MOST_LINES) * run, run):
            yield Prefetch(allocation.buffer, start + int(length) + first + step * math.ceil(run / steps))


def _likely_steps(point: Point, loop: str) -> float:
    """A symbolic extent may cut a block of tiles short, and prefetching must be done by then."""
    most = point.extents[loop].range[1]
    for split in point.nest.relations:
        if isinstance(split, Split) and split.inner == loop and (whole := point.extents[split.parent]).terms:
            return min(most, max(typical(highest(whole)) * 3 // 4, 1))
    return most
