"""Walk a plan's nests from the outside in, placing each stage and its storage where the plan says.

Bounds inference is not a pass of its own. A loop's body is lowered first, and what it reads of a stage
attached there gives that stage's region, so storage covers every access by construction.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from tilewright.ir import loops
from tilewright.ir.bounds import highest
from tilewright.ir.expr import Array, all_of, op
from tilewright.ir.index import Index, Var, ceil_div, index, maximum, minimum, size
from tilewright.ir.loops import (
    Allocate,
    Block,
    CooperativeStage,
    For,
    If,
    Let,
    LoopFunction,
    Statement,
    Store,
    Subnormals,
)
from tilewright.ir.stage import contraction_operands
from tilewright.lower import storage
from tilewright.lower.procedure import lower_procedure
from tilewright.lower.reduction import lower_matrix, lower_reduction
from tilewright.lower.storage import Allocation, Span
from tilewright.lower.subnormals import in_mode
from tilewright.schedule import Plan
from tilewright.schedule.legality import MOST_COPIES, extent_problems
from tilewright.schedule.nest import Loop, Nest, Point, Split
from tilewright.schedule.plan import explained

_ROLLED_SLOWDOWN = 4  # of a tile's steps when each runs alone, and waits for its own sums


def lower(plan: Plan, cooperative: Container[str] = (), flushes: bool = False) -> LoopFunction:
    """`cooperative` names the stages that the threads of a GPU block compute together.

    `flushes` is for a device that is slow over subnormal numbers.
    """
    kernel = plan.kernel
    allocations: dict[Array, Allocation] = {
        t: Allocation.of(plan.names[t], t.dtype, plan.layout(t), storage.whole(t.shape))
        for t in (*kernel.inputs, *kernel.outputs)
    }
    body = _Lowering(plan, allocations, cooperative, flushes).place(None, (), frozenset())
    body = storage.bind_buffers(body, allocations)
    if (copies := _most_copies(body)) > MOST_COPIES:
        reason = f"nested unrolling makes {copies:.0f} copies, and the limit is {MOST_COPIES}. Unroll less."
        raise explained("lower the schedule", reason, plan)
    halos = [statement for tensor in kernel.outputs for statement in storage.fill_halo(allocations[tensor])]
    buffers = tuple(allocation.buffer for allocation in allocations.values())
    return LoopFunction(buffers, kernel.sizes, (*halos, *body))


class _Lowering:
    def __init__(
        self, plan: Plan, allocations: dict[Array, Allocation], cooperative: Container[str], flushes: bool
    ) -> None:
        self.plan, self.allocations, self.cooperative, self.flushes = plan, allocations, cooperative, flushes
        self.threads: set[Var] = set()  # the variables that differ within a block

    def place(self, place: tuple[str, str] | None, body: Block, scope: frozenset[Var]) -> Block:
        """Put the stages that are computed at `place` ahead of the body that uses them."""
        plan = self.plan
        for name in reversed(plan.attached_at(place)):
            nest = plan.nests[name]
            private = [tensor for tensor in nest.stage.outputs if tensor not in self.allocations]
            is_cooperative = name in self.cooperative
            # A cooperative stage's region spans all the threads of a block.
            fixed = scope - self.threads if is_cooperative else scope
            region = storage.infer_region(private, body, fixed) if private else None
            if plan.is_output(name) or (region is not None and nest.is_whole):
                shape = storage.whole(nest.stage.outputs[0].shape)
                region = [_covering(span, used) for span, used in zip(shape, region or shape)]
            if region is None:
                continue
            if nest.stored_at is None:
                work = self.stage(name, region, fixed)
                spans = [_padded(nest, axis, span) for axis, span in zip(nest.axes, region)]
            else:  # as_matmul gave it axes that are not its tensor's
                work = self.stage(name, storage.whole([axis.size for axis in nest.stage.axes]), fixed)
                spans = region
            if nest.stage.procedure:
                body = (*lower_procedure(name, nest.stage.procedure, is_cooperative), *body)
            body = (CooperativeStage(name, work), *body) if is_cooperative else (*work, *body)
            allocations: dict[Array, Allocation] = {
                t: Allocation.of(plan.names[t], t.dtype, plan.layout(t), spans, plan.stored(name))
                for t in private
            }
            if allocations:
                body = storage.allocated(allocations, body)
        return body

    def stage(self, name: str, region: Sequence[Span], scope: frozenset[Var]) -> Block:
        nest = self.plan.nests[name]
        origins = {axis: span.start for axis, span in zip(nest.stage.axes, region)}
        counts = {axis: span.count for axis, span in zip(nest.axes, region)}
        start = Point(nest.sized(counts), origins, counts, scope)

        for problem in extent_problems(nest, start.extents):
            raise explained(f"compute {name!r} where it is placed", problem, self.plan)

        def define(point: Point) -> Block:
            targets = storage.targets(self.plan, point)
            return (Store(targets, storage.read(self.plan, point, nest.stage.values)),)

        if nest.matrix_instruction:
            body = partial(lower_matrix, self.plan, start, partial(self.loops, name))
        elif nest.stage.reduction:
            body = partial(lower_reduction, self.plan, start, partial(self.loops, name), self.flushes)
        else:
            body = partial(self.loops, name, start, nest.loops, define)
        # Counts that were clipped to the tensor may be negative, and fusing two of those would give steps.
        block = loops.when(all_of([op("lt", index(0), span.count) for span in region]), body)
        if nest.auto_unroll:
            block = _unroll_short_loops(block, nest.auto_unroll)
        return in_mode(nest.stage, self.plan.kernel, block) if self.flushes else block

    def loops(self, name: str, point: Point, todo: Sequence[Loop], inner: Callable[[Point], Block]) -> Block:
        """Enter each loop of `todo` in turn, with `inner` giving the innermost body."""
        if not todo:
            return inner(point)
        loop, extent = todo[0], point.extents[todo[0].name]
        if loop.is_fixed:
            extent = index(max(int(extent.range[1]), 0))
        if extent.range[1] <= 0:
            return ()

        def rest(point: Point) -> Block:
            body = self.loops(name, point, todo[1:], inner)
            body = (*storage.prefetches(self.allocations, point, loop.name), *body)
            return self.place((name, loop.name), body, point.scope)

        if loop.name in point.entered:  # an unrolled loop that was rolled up, further out
            return self.tails(point, loop, rest)
        if extent.range[1] == 1:
            body = self.tails(point.enter(loop.name, index(0)), loop, rest)
            return (For(Var(loop.name, 1), body, "thread", loop.tag),) if loop.kind == "thread" else body
        var, kind = Var(loop.name, extent), loop.kind
        if kind == "unrolled" and point.nest.reduces(loop.name) and self._rolls_k_loop(point):
            kind = "serial"
        if loop.kind == "virtual" or loop.tag.startswith("thread."):
            self.threads.add(var)
        return (For(var, self.tails(point.enter(loop.name, var), loop, rest), kind, loop.tag),)

    def _rolls_k_loop(self, point: Point) -> bool:
        """Only a contraction's: the taps of a window over one channel each have tests of their own."""
        stage = point.nest.stage
        operands = contraction_operands(stage) if point.in_short_tile and not self.plan.has_threads else None
        return operands is not None and stage.reduce_axes[0].size != 1

    def tails(self, point: Point, loop: Loop, rest: Callable[[Point], Block]) -> Block:
        """The tests that the loop just entered makes possible. Limits that get none become masks."""
        if loop.kind == "vector":
            return rest(point)
        nest = point.nest
        for limit in point.limits:
            # The last K block must run even if it adds nothing, since it applies the epilogue.
            in_k_block = nest.reduces(limit.loop) and nest.order.index(loop.name) < nest.k_loop_start
            if limit.tail in ("guard", "shift") and not in_k_block:
                inside = replace(point, guarded=point.guarded | {limit.loop})
                return loops.when(limit.condition, partial(self.tails, inside, loop, rest))
        if peeled := point.peel():
            return loops.when(peeled[0], *(partial(self.tails, side, loop, rest) for side in peeled[1:]))
        if not self.plan.has_threads and (tile := point.unplaced_tile()):
            return _shifted_or_rolled(point, *tile, lambda placed: self.tails(placed, loop, rest))
        stage = nest.stage
        undecided = stage.needed.free.intersection(stage.axes).difference(point.axes)
        if stage.is_conditional and not point.needed and not undecided:
            (needed,) = storage.read(self.plan, point, [stage.needed])
            return loops.when(needed, partial(rest, replace(point, needed=True)))
        return rest(point)


def _shifted_or_rolled(point: Point, split: Split, start: Index, rest: Callable[[Point], Block]) -> Block:
    """A whole tile with no test inside it, or else a loop over its steps, which takes little code."""
    whole, factor = point.extents[split.parent], split.factor
    first, step = (
        Var(f"{split.parent}.start", whole - factor + 1),
        Var(split.inner, minimum(whole - start, factor)),
    )

    def shifted() -> Block:
        return (Let(first, minimum(start, whole - factor)), *rest(point.starting(split, first)))

    def rolled() -> Block:
        return (For(step, rest(point.starting(split, start).enter(split.inner, step))),)

    worth_a_tile = op("lt", index(factor // _ROLLED_SLOWDOWN), whole - start)
    return loops.when(all_of([op("le", index(factor), whole), worth_a_tile]), shifted, rolled)


def _most_copies(block: Block, kinds: tuple[str, ...] = ("unrolled", "virtual")) -> float:
    """How often the loops of those kinds repeat the statement that they repeat most."""
    most = 1.0
    for statement in block:
        if isinstance(statement, For | If | Allocate | Subnormals | CooperativeStage):
            inner = (*statement.body, *(statement.otherwise if isinstance(statement, If) else ()))
            steps = 1.0
            if isinstance(statement, For) and statement.kind in kinds:
                steps = index(statement.var.size).constant or math.inf
            most = max(most, _most_copies(inner, kinds) * steps)
    return most


def _unroll_short_loops(block: Block, steps: int) -> Block:
    most = min(steps, MOST_COPIES // _most_copies(block))

    def unrolled(statement: Statement) -> Block:
        short = _most_copies((statement,), ("serial", "parallel", "unrolled", "virtual")) <= most
        if short and isinstance(statement, For) and statement.kind == "serial":
            return (replace(statement, kind="unrolled"),)
        return (statement,)

    return loops.map_statements(block, unrolled)


def _covering(span: Span, used: Span) -> Span:
    """A whole axis, with room for whatever is read past its end."""
    return replace(span, room=size(maximum(span.room, highest(used.start) + used.room)))


def _padded(nest: Nest, axis: str, span: Span) -> Span:
    for split in nest.relations:
        if isinstance(split, Split) and split.parent == axis and split.tail == "pad":
            return replace(span, room=ceil_div(span.room, split.factor) * split.factor)
    return span
