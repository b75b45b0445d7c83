"""A stage whose last three loops are a matrix instruction. The threads of thread.x share its sums."""

from tilewright.ir.expr import TRUE, const
from tilewright.ir.index import Var
from tilewright.ir.loops import Access, Allocate, Block, For, MatrixProduct, Store, access, nested
from tilewright.ir.node import Expr, substitute
from tilewright.ir.stage import half_operands
from tilewright.lower.accesses import read, targets
from tilewright.lower.reduction import Enter
from tilewright.lower.storage import scratch
from tilewright.schedule import Plan
from tilewright.schedule.digits import Point
from tilewright.schedule.refusal import explained
from tilewright.target.matrix import MATRIX_INSTRUCTIONS


def lower_matrix(plan: Plan, start: Point, enter: Enter) -> Block:
    nest = start.nest
    name, tile = nest.matrix_instruction, nest.order[nest.tile_start :]
    instruction, operands, reduction = (
        MATRIX_INSTRUCTIONS[name],
        half_operands(nest.stage),
        nest.stage.reduction,
    )
    assert operands and reduction
    rows, columns, depth = (int(start.extents[loop].range[1]) for loop in tile)
    slots = [
        Var("down", rows // instruction.rows),
        Var("across", columns // 8),
        Var("half", 2),
        Var("pair", 2),
    ]
    sums = scratch("sums", "float32", [slot.size for slot in slots], "local")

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
        return (MatrixProduct(name, access(sums, [0] * len(slots)), left, right, axes),)

    def finish(point: Point) -> Block:
        lane, (down, across, half, pair) = Var("lane", instruction.threads), slots
        point = point.enter(tile[0], down * instruction.rows + lane // 32 * 16 + half * 8 + lane % 32 // 4)
        point = point.enter(tile[1], across * 8 + lane % 4 * 2 + pair)
        totals: dict[Expr, Expr] = {reduction.totals[0]: access(sums, slots)}
        values = tuple(substitute(value, totals) for value in read(plan, point, nest.stage.values))
        store = For(pair, (Store(targets(plan, point), values),), "vector")
        return (For(lane, nested([down, half, across], (store,)), "thread", "thread.x"),)

    def whole_tile(point: Point) -> Block:
        clear = nested(slots, (Store((access(sums, slots),), (const(0, "float32"),)),))
        sweep = enter(point, nest.loops[nest.sweep_start : nest.tile_start], update)
        return (Allocate(sums, (*clear, *sweep, *finish(point))),)

    return enter(start, nest.loops[: nest.sweep_start], whole_tile)
