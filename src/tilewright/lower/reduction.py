"""A reducing stage's loops: the microkernel's accumulators, the K loop that updates them, and the epilogue.

With K blocking, the accumulators are saved after each block but the last, and reloaded before the next.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

from tilewright.ir import loops
from tilewright.ir.bounds import highest
from tilewright.ir.expr import FALSE, FLOATS, TRUE, Hole, all_of, cast, const, op
from tilewright.ir.index import Index, Size, Var, index, known, maximum, size
from tilewright.ir.loops import Access, Allocate, Block, Buffer, Combine, For, MatrixProduct, Store
from tilewright.ir.node import Expr, substitute
from tilewright.lower.row_pairs import sum_by_row_pairs
from tilewright.lower.storage import read, scratch, targets
from tilewright.lower.subnormals import epilogue_in_mode
from tilewright.schedule import Plan
from tilewright.schedule.nest import Loop, Nest, Point
from tilewright.schedule.plan import explained
from tilewright.target.instructions import MATRIX_INSTRUCTIONS, dot_named

Enter: TypeAlias = Callable[[Point, Sequence[Loop], Callable[[Point], Block]], Block]

_LONG_EPILOGUE = 16  # instructions


def lower_reduction(plan: Plan, start: Point, enter: Enter, flushes: bool) -> Block:
    """`enter` lowers a run of the stage's loops around an innermost body."""
    nest = start.nest
    first_block = nest.order.index(nest.k_blocks[0]) if nest.k_blocks else nest.k_loop_start
    blocked = nest.loops[first_block : nest.k_loop_start]

    def k_blocks(point: Point) -> Block:
        # Partial sums are kept by loop step and not by element, so a shifted tile is not added twice.
        held = [loop for loop in blocked if not nest.reduces(loop.name) and loop.kind != "thread"]
        tile = _microkernel_loops(nest)
        partials = _buffers(point, "partial", [*held, *tile]) if blocked else []
        body = enter(point, blocked, lambda p: _Accumulators(plan, p, enter, flushes).run(partials, held))
        return loops.allocating(partials, body)

    return enter(start, nest.loops[:first_block], k_blocks)


class _Accumulators:
    """Those of one microkernel. A vector loop along the reduction keeps an accumulator in each lane."""

    def __init__(self, plan: Plan, point: Point, enter: Enter, flushes: bool) -> None:
        assert point.nest.stage.reduction
        self.plan, self.point, self.enter, self.flushes = plan, point, enter, flushes
        self.reduction = point.nest.stage.reduction
        self.loops = [loop for loop in _microkernel_loops(point.nest) if loop.name not in point.entered]
        self.spatial = [loop for loop in self.loops if not point.nest.reduces(loop.name)]
        self.buffers = _buffers(point, "sums", self.loops)

    def run(self, partials: Sequence[Buffer], held: Sequence[Loop]) -> Block:
        point, nest = self.point, self.point.nest
        first = all_of([op("eq", point.entered[name], index(0)) for name in nest.k_blocks])
        last = all_of([op("eq", point.entered[name], point.extents[name] - 1) for name in nest.k_blocks])

        def partial_sums(at: Sequence[Index]) -> tuple[Expr, ...]:
            steps = {**point.entered, **{loop.name: step for loop, step in zip(self.loops, at)}}
            return _at(partials, [steps[loop.name] for loop in (*held, *_microkernel_loops(nest))])

        def start() -> Block:
            return self._each(lambda at: Store(_at(self.buffers, at), self.reduction.reducer.identity))

        def reload() -> Block:
            return self._each(lambda at: Store(_at(self.buffers, at), partial_sums(at)))

        def save() -> Block:
            return self._each(lambda at: Store(partial_sums(at), _at(self.buffers, at)))

        def finish() -> Block:
            # A K block past the end of the reduction adds nothing, but still applies the epilogue.
            overruns = {limit.loop for limit in point.limits if nest.reduces(limit.loop)}
            done = replace(point, guarded=point.guarded | overruns)
            epilogue = self._epilogue(done)
            if self.flushes:
                epilogue = epilogue_in_mode(nest.stage, self.plan.kernel, epilogue)
            return (*self._merge_lanes(), *self._merge_threads(), *epilogue)

        body = (*loops.when(first, start, reload), *self._k_loop(), *loops.when(last, finish, save))
        return loops.allocating(self.buffers, body)

    def _k_loop(self) -> Block:
        point, nest = self.point, self.point.nest
        dot = next((loop for loop in nest.loops if loop.kind == "tensorized"), None)
        if dot and dot_named(dot.tag).m == 2:
            around = partial(self.enter, point, nest.loops[nest.k_loop_start : nest.microkernel_start])
            if found := sum_by_row_pairs(self.plan, point, dot, self.loops, self.buffers[0], around):
                return found
        update = partial(self._update_by_instruction, dot) if dot else self._update
        return self.enter(point, [x for x in nest.loops[nest.k_loop_start :] if x is not dot], update)

    def _update(self, point: Point) -> Block:
        current = self._elements(point)
        merged = self.reduction.added_to(current, read(self.plan, point, self.reduction.terms))
        counts = _within_reduction(point)
        return (Store(current, tuple(op("select", counts, new, old) for new, old in zip(merged, current))),)

    def _update_by_instruction(self, dot: Loop, point: Point) -> Block:
        wanted, extent = dot_named(dot.tag), point.extents[dot.name]
        operands = wanted.operands(point.nest.stage)
        assert operands
        lefts, rights = [], []
        for step in range(wanted.k):
            at = point.enter(dot.name, index(step))
            if op("lt", index(step), extent) is FALSE:  # a peeled tail is shorter
                a, b = (const(0, x.dtype) for x in operands)
            else:
                a, b = read(self.plan, at, operands)
            if a.dtype in FLOATS:  # where one factor of 0 is not enough, since the other may be infinite
                a = op("select", _within_reduction(at), a, const(0, a.dtype))
            lefts.append(a)
            rights.append(op("select", _within_reduction(at), b, const(0, b.dtype)))
        (total,) = current = self._elements(point)
        lanes = point.entered[self.loops[-1].name]
        if (wanted.m, wanted.n) == (1, lanes.size if isinstance(lanes, Var) else 1):
            total = op(f"dot.{dot.tag}", op("word", *lefts), op("word", *rights), total)
        else:  # fewer lanes than the instruction has
            for a, b in zip(lefts, rights):
                total = op("add", total, op("mul", cast(a, total.dtype), cast(b, total.dtype)))
        return (Store(current, (total,)),)

    def _elements(self, point: Point, buffers: Sequence[Buffer] = ()) -> tuple[Expr, ...]:
        """The epilogue does not enter a vector loop along the reduction, and so reads its lane 0."""
        at = [point.entered.get(loop.name, index(0)) for loop in self.loops]
        return tuple(
            loops.access(buffer, [*at[:-1], 0] if slot in self._alike_in_all_lanes else at)
            for slot, buffer in enumerate(buffers or self.buffers)
        )

    @cached_property
    def _alike_in_all_lanes(self) -> set[int]:
        """On a GPU, where each lane takes a register, the totals that one lane can keep for all of them."""
        nest, reducer = self.point.nest, self.reduction.reducer
        if not self.plan.has_threads or [x.kind for x in self.spatial[-1:]] != ["vector"]:
            return set()
        if any(loop.kind == "thread" and nest.reduces(loop.name) for loop in nest.loops):
            return set()  # threads merge their totals lane by lane
        along = nest.roots[self.spatial[-1].name]
        alike = {slot for slot, term in enumerate(self.reduction.terms) if along.isdisjoint(term.free)}
        for _ in reducer.merged:
            own = {side[slot] for slot in alike for side in (reducer.left, reducer.right)}
            alike = {slot for slot in alike if reducer.merged[slot].free <= own}
        return alike

    def _epilogue(self, point: Point) -> Block:
        """A long one takes the sums from memory a row at a time: unrolled, it would spill them anyway."""
        rows = self.loops[0] if self.loops and self.loops == self.spatial else None
        is_long = point.nest.stage.epilogue_length >= _LONG_EPILOGUE and not self.plan.has_threads
        if not (is_long and rows and rows.kind == "unrolled" and point.extents[rows.name].range[1] > 2):
            return self.enter(point, self.spatial, partial(self._finished, self.buffers))
        spilled, row = _buffers(point, "spilled", self.loops), Var(rows.name, point.extents[rows.name])
        spill = self._each(lambda at: Store(_at(spilled, at), _at(self.buffers, at)))
        one_row = self.enter(point.enter(rows.name, row), self.spatial, partial(self._finished, spilled))
        return loops.allocating(spilled, (*spill, For(row, one_row)))

    def _finished(self, sums: Sequence[Buffer], point: Point) -> Block:
        totals: dict[Expr, Expr] = dict(zip(self.reduction.totals, self._elements(point, sums)))
        memo: dict[Expr, Expr] = {}
        values = tuple(substitute(v, totals, memo) for v in read(self.plan, point, point.nest.stage.values))
        return (Store(targets(self.plan, point), values),)

    def _merge_lanes(self) -> Block:
        """Fold the upper lanes onto the lower ones until lane 0 holds the total."""
        if len(self.spatial) == len(self.loops):
            return ()
        steps: Block = ()
        *tile, lanes = map(known, self.buffers[0].shape)
        while lanes > 1:
            half = (lanes + 1) // 2

            def fold(at: Sequence[Index], half: int = half) -> Store:
                low, high = _at(self.buffers, at), _at(self.buffers, [*at[:-1], at[-1] + half])
                return Store(low, self.reduction.reducer.merge(low, high))

            steps += self._each(fold, [*tile, lanes - half])
            lanes = half
        return steps

    def _merge_threads(self) -> Block:
        nest = self.point.nest
        axes = [loop.tag for loop in nest.loops if loop.kind == "thread" and nest.reduces(loop.name)]
        if not axes:
            return ()
        tile = [range(known(n) if d < len(self.spatial) else 1) for d, n in enumerate(self.buffers[0].shape)]
        totals = [_at(self.buffers, list(map(index, at))) for at in itertools.product(*tile)]
        others = [tuple(Hole("other", total.dtype) for total in group) for group in totals]
        merged = list(map(self.reduction.reducer.merge, totals, others))
        return tuple(Combine(sum(totals, ()), sum(others, ()), sum(merged, ()), axis) for axis in axes)

    def _each(self, statement: Callable[[Sequence[Index]], Store], shape: Sequence[Size] = ()) -> Block:
        variables = [Var(loop.name, n) for loop, n in zip(self.loops, shape or self.buffers[0].shape)]
        body: Block = (statement(variables),)
        for loop, var in zip(self.loops[::-1], variables[::-1]):
            body = (For(var, body, loop.kind),)
        return body


def _within_reduction(point: Point) -> Expr:
    """False for the steps of a split's tail that are past the end of the reduction."""
    return all_of([limit.condition for limit in point.limits if point.nest.reduces(limit.loop)])


def _microkernel_loops(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.loops[nest.microkernel_start :] if loop.kind != "tensorized"]


def _buffers(point: Point, name: str, spanned: Sequence[Loop]) -> list[Buffer]:
    """A buffer for each of the reducer's values, with an element for every step of those loops."""
    assert point.nest.stage.reduction
    shape = []
    for loop in spanned:
        # The lanes of a reduction all keep their accumulators, even through a K block with a narrower tail.
        extent = (point.nest.extents() if point.nest.reduces(loop.name) else point.extents)[loop.name]
        fixed = loop.kind in ("vector", "unrolled")
        shape.append(size(maximum(int(extent.range[1]) if fixed else highest(extent), 1)))
    totals = point.nest.stage.reduction.totals
    return [scratch(f"{name}{slot or ''}", total.dtype, shape, "local") for slot, total in enumerate(totals)]


def _at(buffers: Sequence[Buffer], position: Sequence[Index]) -> tuple[Expr, ...]:
    return tuple(loops.access(buffer, position) for buffer in buffers)


def lower_matrix(plan: Plan, start: Point, enter: Enter) -> Block:
    """A stage whose last three loops are a tensor-core instruction. The threads of thread.x share it."""
    nest = start.nest
    name, tile = nest.matrix_instruction, nest.order[nest.microkernel_start :]
    instruction = MATRIX_INSTRUCTIONS[name]
    operands, reduction = instruction.operands(nest.stage), nest.stage.reduction
    assert operands and reduction
    rows, columns, depth = (int(start.extents[loop].range[1]) for loop in tile)
    down, across = Var("down", rows // instruction.m), Var("across", columns // 8)
    half, pair = Var("half", 2), Var("pair", 2)
    slots = [down, across, half, pair]
    accumulators = scratch("sums", reduction.totals[0].dtype, [slot.size for slot in slots], "local")

    def update(point: Point) -> Block:
        axes = Var("row", rows), Var("column", columns), Var("depth", depth)
        for loop, var in zip(tile, axes):
            point = point.enter(loop, var)
        left, right = sorted(read(plan, point, operands), key=lambda x: axes[0] not in x.free)
        plain = all(isinstance(x, Access) and x.predicate is TRUE for x in (left, right))
        if not plain or any(nest.reduces(limit.loop) for limit in point.limits):
            raise explained(f"use {name}", "it cannot skip a tail or an edge. Pad with as_matmul.", plan)
        if axes[1] in left.free or axes[0] in right.free:
            reason = "one operand must not depend on its columns, and the other not on its rows."
            raise explained(f"use {name}", reason, plan)
        return (MatrixProduct(name, loops.access(accumulators, [0] * len(slots)), left, right, axes),)

    def finish(point: Point) -> Block:
        lane = Var("lane", instruction.threads)
        point = point.enter(tile[0], down * instruction.m + lane // 32 * 16 + half * 8 + lane % 32 // 4)
        point = point.enter(tile[1], across * 8 + lane % 4 * 2 + pair)
        totals: dict[Expr, Expr] = {reduction.totals[0]: loops.access(accumulators, slots)}
        values = tuple(substitute(value, totals) for value in read(plan, point, nest.stage.values))
        store = For(pair, (Store(targets(plan, point), values),), "vector")
        return (For(lane, loops.nested([down, half, across], (store,)), "thread", "thread.x"),)

    def whole_tile(point: Point) -> Block:
        clear = Store((loops.access(accumulators, slots),), (const(0, accumulators.dtype),))
        k_loop = enter(point, nest.loops[nest.k_loop_start : nest.microkernel_start], update)
        return (Allocate(accumulators, (*loops.nested(slots, (clear,)), *k_loop, *finish(point))),)

    return enter(start, nest.loops[: nest.k_loop_start], whole_tile)
