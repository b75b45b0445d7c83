"""How many copies unrolling makes, and which loops are short enough to unroll unasked."""

import math
from dataclasses import replace

from tilewright.ir.index import index
from tilewright.ir.loops import Allocate, Block, For, If, Statement, Team, map_statements
from tilewright.schedule.legality import MOST_COPIES


def most_copies(block: Block, kinds: tuple[str, ...] = ("unrolled", "virtual")) -> float:
    """How often the loops of those kinds repeat the statement that they repeat most."""
    most = 1.0
    for statement in block:
        if isinstance(statement, For | If | Allocate | Team):
            inner = (*statement.body, *(statement.otherwise if isinstance(statement, If) else ()))
            steps = 1.0
            if isinstance(statement, For) and statement.kind in kinds:
                steps = index(statement.var.size).constant or math.inf
            most = max(most, most_copies(inner, kinds) * steps)
    return most


def unroll_short_loops(block: Block, steps: int) -> Block:
    most = min(steps, MOST_COPIES // most_copies(block))

    def unrolled(statement: Statement) -> Block:
        short = most_copies((statement,), ("serial", "parallel", "unrolled", "virtual")) <= most
        if short and isinstance(statement, For) and statement.kind == "serial":
            return (replace(statement, kind="unrolled"),)
        return (statement,)

    return map_statements(block, unrolled)
