"""Merge the threads' totals: by shuffles within a warp, and through shared memory beyond it."""

import math
from collections.abc import Mapping, Sequence

from tilewright.ir.expr import TRUE, op
from tilewright.ir.index import Index, Size, Var, index, known
from tilewright.ir.loops import Block, Combine, Statement, Store, Team, access, map_statements
from tilewright.ir.node import Expr, rewriter
from tilewright.lower.storage import scratch

_READ_BY_ALL = 8  # parts, so few that each thread merges them sooner than wait at another barrier


def shuffled_lanes(axis: str, threads: Sequence[int], warp: int) -> int:
    """How many neighbours along an axis merge by shuffles, which need every warp to be full."""
    return math.gcd(threads[0], warp) if axis == "thread.x" and math.prod(threads) % warp == 0 else 1


def expand_combines(body: Block, axes: Mapping[str, Var], warp: int) -> Block:
    threads = [axes[f"thread.{name}"] for name in "xyz"]

    def expanded(statement: Statement) -> Block:
        if not isinstance(statement, Combine):
            return (statement,)
        along, totals = axes[statement.thread], statement.totals
        lanes = shuffled_lanes(statement.thread, [known(var.size) for var in threads], warp)
        steps = [
            Store(totals, _merged(statement, totals, [op("shuffle", index(1 << bit), x) for x in totals]))
            for bit in range(lanes.bit_length() - 1)
        ]
        if along.size == lanes:
            return tuple(steps)
        return (*steps, *_through_shared(statement, threads, along, lanes))

    return map_statements(body, expanded)


def _through_shared(combine: Combine, threads: Sequence[Var], along: Var, lanes: int) -> Block:
    totals, parts, mine = combine.totals, known(along.size) // lanes, along // lanes
    shape = [len(totals), *(parts if var is along else var.size for var in threads[::-1])]
    dtypes = [total.dtype for total in totals]
    buffers = {t: scratch("parts", t, [dtypes.count(t), *shape[1:]], "shared") for t in dict.fromkeys(dtypes)}

    def part(number: Size, predicate: Expr = TRUE) -> tuple[Expr, ...]:
        place: list[Index] = [index(number) if var is along else var for var in threads[::-1]]
        return tuple(
            access(buffers[t], [dtypes[:n].count(t), *place], predicate) for n, t in enumerate(dtypes)
        )

    leads = op("eq", along % lanes, index(0))
    steps = [Store(part(mine, leads), totals)]
    while parts > _READ_BY_ALL:
        half = (parts + 1) // 2
        active = op("and", leads, op("lt", mine, index(parts - half)))
        steps.append(
            Store(part(mine, active), _merged(combine, part(mine, active), part(mine + half, active)))
        )
        parts = half
    result = part(0)
    for number in range(1, parts):
        result = _merged(combine, result, part(number))
    return (*(Team("parts", (step,)) for step in steps), Store(totals, result))


def _merged(combine: Combine, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    values = dict(zip((*combine.totals, *combine.others), (*left, *right)))
    return tuple(map(rewriter(lambda expr: values.get(expr, expr)), combine.merged))
