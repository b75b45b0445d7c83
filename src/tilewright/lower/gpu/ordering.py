"""What Hopper needs to be told about order, since its tensor cores and its launches run by themselves."""

from collections.abc import Container
from dataclasses import replace

from tilewright.ir.expr import Array
from tilewright.ir.loops import (
    Allocate,
    Barrier,
    Block,
    For,
    Instruction,
    MatrixProduct,
    Statement,
    Team,
    accesses,
    buffer_of,
    map_statements,
    statements,
)
from tilewright.target.matrix import MATRIX_INSTRUCTIONS


def with_fences(block: Block) -> Block:
    """A barrier alone does not show the threads' writes to a tensor core that reads by itself."""

    def fenced(statement: Statement) -> Block:
        fence = Instruction("fence.proxy.async.shared::cta;")
        return (fence, statement) if isinstance(statement, Barrier) else (statement,)

    products = [x.instruction for x in statements(block) if isinstance(x, MatrixProduct)]
    needed = any(MATRIX_INSTRUCTIONS[name].asynchronous for name in products)
    return map_statements(block, fenced) if needed else block


def after_the_last_launch(block: Block, constants: Container[Array]) -> Block:
    """Wait for the launch before this one as late as possible, and then let the next one get ready."""
    for position, statement in enumerate(block):
        if any(buffer_of(x).scope == "global" and x.array not in constants for x in accesses((statement,))):
            if isinstance(statement, Team | Allocate) or (isinstance(statement, For) and statement.thread):
                inner = replace(statement, body=after_the_last_launch(statement.body, constants))
                return (*block[:position], inner, *block[position + 1 :])
            steps = Instruction("griddepcontrol.wait;"), Instruction("griddepcontrol.launch_dependents;")
            return (*block[:position], *steps, *block[position:])
    return block
