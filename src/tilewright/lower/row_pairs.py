"""The K loop of a microkernel whose instruction multiplies two rows by two columns, such as Arm's smmla.

While the loop runs, a vector holds such a square of sums. Afterwards, two squares make two rows of four.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir import loops
from tilewright.ir.expr import all_of, const, op
from tilewright.ir.index import Index, Var, index, known, minimum
from tilewright.ir.loops import Block, Buffer, For, Store
from tilewright.ir.node import Expr
from tilewright.lower.storage import read, scratch
from tilewright.schedule import Plan
from tilewright.schedule.nest import Loop, Point
from tilewright.target.instructions import INSTRUCTIONS


def sum_by_row_pairs(
    plan: Plan,
    start: Point,
    dot: Loop,
    tile: Sequence[Loop],
    sums: Buffer,
    k_loop: Callable[[Callable[[Point], Block]], Block],
) -> Block | None:
    """Add to `sums`, which spans the loops of `tile`. None if the tile is not rows by whole vectors."""
    nest, wanted, sizes = start.nest, INSTRUCTIONS[dot.tag], dict(zip(tile, map(known, sums.shape)))
    *outer, across = tile
    broadcast, vector = sorted(wanted.operands(nest.stage) or (), key=partial(_moves, start, across))
    if sizes[across] != wanted.n or _moves(start, across, broadcast):
        return None
    down = next((loop for loop in outer if not _moves(start, loop, vector)), None)
    if any(start.extents[loop.name] != index(sizes[loop]) for loop in tile if loop is not down):
        return None
    rows, height = (sizes[down], start.extents[down.name]) if down else (1, index(1))
    others = {loop: Var(loop.name, sizes[loop]) for loop in outer if loop is not down}
    pair, half, lane = Var("pair", (rows + 1) // 2), Var("half", 2), Var(across.name, wanted.n)
    slots = [*others.values(), half, pair]
    squares = scratch("squares", sums.dtype, [slot.size for slot in (*slots, lane)], "local")
    square, per_word = loops.access(squares, [*slots, lane]), wanted.k // 2

    def each(statement: Store) -> Block:
        return loops.nested(slots, (For(lane, (statement,), "vector"),))

    def word(point: Point, operand: Expr, row: Index, column: Index, first: Index) -> Expr:
        point = point.enter(across.name, column)
        if down:  # an odd row is paired with itself
            point = point.enter(down.name, minimum(row, height - 1))
        terms, zero = point.extents[dot.name], const(0, operand.dtype)
        parts = []
        for term in (first + step for step in range(per_word)):
            at = point.enter(dot.name, minimum(term, terms - 1))
            counts = [op("lt", term, terms), *(x.condition for x in at.limits if nest.reduces(x.loop))]
            parts.append(op("select", all_of(counts), *read(plan, at, [operand]), zero))
        return op("word", *parts)

    def update(point: Point) -> Block:
        for loop, var in others.items():
            point = point.enter(loop.name, var)
        left = [
            word(point, broadcast, 2 * pair + row, index(0), index(first))
            for row in range(2)
            for first in (0, per_word)
        ]
        right = word(point, vector, index(0), 2 * half + lane // 2, lane % 2 * per_word)
        return each(Store((square,), (op(f"dot.{dot.tag}", *left, right, square),)))

    def unzipped(row: int) -> Block:
        steps = {**others, across: lane}
        total = loops.access(sums, [steps.get(loop, index(row)) for loop in tile])
        halves = (loops.access(squares, [*others.values(), n, row // 2, lane]) for n in range(2))
        store = Store((total,), (op("add", total, op(f"unzip.{row % 2}", *halves)),))
        return loops.nested(list(others.values()), (For(lane, (store,), "vector"),))

    clear = each(Store((square,), (const(0, sums.dtype),)))
    return loops.allocating([squares], (*clear, *k_loop(update), *sum(map(unzipped, range(rows)), ())))


def _moves(point: Point, loop: Loop, operand: Expr) -> bool:
    return not point.nest.roots[loop.name].isdisjoint(operand.free)
