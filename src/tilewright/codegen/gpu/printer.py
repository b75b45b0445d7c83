"""One launch as a source file that stands alone, in any dialect."""

import math
from collections.abc import Iterator
from itertools import takewhile

from tilewright.codegen.c.values import CPrinter, bare, identifier
from tilewright.codegen.elementary import expander
from tilewright.codegen.fp16 import widener
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.codegen.gpu.values import GpuValues, without_small_conversions
from tilewright.errors import UnsupportedError
from tilewright.ir import loops
from tilewright.ir.expr import Op
from tilewright.ir.index import index, known
from tilewright.ir.loops import Access, Block, Statement
from tilewright.ir.node import rewriter, walk
from tilewright.lower.gpu import LaunchLoops

_CONSTRAINTS = {"float32": "f", "uint32": "r", "int32": "r", "uint64": "l"}


def kernel_name(launch: LaunchLoops) -> str:
    return f"tw_{identifier(launch.stage)}_kernel"


def print_launch(launch: LaunchLoops, dialect: Dialect, name: str = "") -> str:
    body = loops.map_expressions(launch.function.body, rewriter(widener(native=True)))
    body = loops.map_expressions(body, rewriter(expander(dialect.lacks)))
    if dialect.converts_slowly:
        body = loops.map_expressions(body, rewriter(without_small_conversions))
    for expr in walk(loops.expressions(body)):
        if isinstance(expr, Op) and expr.name in dialect.lacks:
            raise UnsupportedError(
                f"{launch.stage!r} takes {expr.name} of {expr.dtype}, which we cannot do in "
                f"{dialect.language}. Use float32, or the target 'cpu'."
            )
    if dialect.language.startswith("OpenCL"):
        body = _closed_by_barriers(body)
    printer = _GpuPrinter(GpuValues(dialect, launch.shared))
    signature = _signature(launch, printer.values, name or kernel_name(launch))
    lines = list(printer.block(body))
    lines[:0] = _shared(launch, printer.values)
    x, y, z = launch.threads
    heading = f"// {x} x {y} x {z} threads a block, {launch.shared_bytes} bytes of shared memory"
    preamble = "\n".join([heading, dialect.preamble.rstrip(), *printer.values.c.helpers.values()])
    indented = "".join(f"  {line}\n" for line in lines)
    return f"{preamble}\n\n{signature} {{\n{indented}}}\n"


def _closed_by_barriers(body: Block) -> Block:
    """After a barrier in a branch, PoCL runs each later test for one thread and follows it for all.

    It then writes out of bounds. A second barrier that ends the branch prevents that. One also follows a loop
    that ends in a test of the thread, or the optimiser would join that to the same test after the loop.
    """
    bound = (x for x in loops.statements(body) if isinstance(x, loops.For))
    threads = {loop.var for loop in bound if loop.thread.startswith("thread.")}

    def closed(block: Block) -> Block:
        waits = loops.contains(block, loops.Barrier)
        return (*block, loops.Barrier()) if waits and not isinstance(block[-1], loops.Barrier) else block

    def changed(statement: Statement) -> Block:
        if isinstance(statement, loops.If):
            return (loops.inside(statement, closed),)
        if isinstance(statement, loops.For) and not statement.thread:
            backwards = reversed(list(loops.statements(statement.body)))
            ending = takewhile(lambda x: not isinstance(x, loops.Barrier), backwards)
            if any(isinstance(x, loops.If) and threads & x.condition.free for x in ending):
                return closed((statement,))
        return (statement,)

    return loops.map_statements(body, changed)


def _always_waits(loop: loops.For) -> bool:
    """Whether only we know that a loop with a barrier takes a step. A test before it is a branch to PoCL."""
    steps = index(loop.var.size)
    return bool(steps.terms) and steps.range[0] >= 1 and loops.contains(loop.body, loops.Barrier)


def _signature(launch: LaunchLoops, values: GpuValues, name: str) -> str:
    dialect, function = values.dialect, launch.function
    parameters = []
    for slot, buffer in enumerate(function.buffers):
        kind = values.c.stored_type(buffer.dtype)
        if buffer not in launch.written:
            kind = f"const {kind}"
        # `restrict` would let a load move up, past the wait for the launch before this one.
        restrict = "" if launch.overlaps and buffer not in launch.constants else dialect.restrict
        parameter = dialect.buffer.format(type=kind, restrict=restrict, name=values.name(buffer), slot=slot)
        parameters.append(parameter)
    for slot, var in enumerate(function.sizes, len(parameters)):
        parameters.append(dialect.size.format(name=values.name(var), slot=slot))
    return dialect.kernel.format(
        name=name,
        parameters=",".join(f"\n    {parameter}" for parameter in (*parameters, *dialect.implicit)),
        threads=math.prod(launch.threads),
        **dict(zip("xyz", launch.threads)),
    )


def _shared(launch: LaunchLoops, values: GpuValues) -> Iterator[str]:
    space, body = values.dialect.shared_space, launch.function.body
    if launch.shared:
        yield values.dialect.pool.format(lines=launch.shared_bytes // 16)
        if any(isinstance(x, loops.Instruction) and x.operands for x in loops.statements(body)):
            yield "const uint tw_base = (uint)__cvta_generic_to_shared(tw_shared);"
    for buffer, start in launch.shared.items():
        pointer = f"{space}{values.c.stored_type(buffer.dtype)}*"
        if buffer in values.named:  # one that only instructions touch goes by its address
            yield f"{pointer} const {values.name(buffer)} = ({pointer})(tw_shared + {start // 16});"


class _GpuPrinter(CPrinter):
    values: GpuValues

    def _statement(self, statement: Statement, alone: bool) -> Iterator[str]:
        values = self.values
        match statement:
            case loops.For(var, body, "thread", axis) if var.size != 1:
                level, name = axis.split(".")
                number = getattr(values.dialect, level).format(axis=name, number="xyz".index(name))
                first = f"const {values.type(var)} {values.name(var, axis)} = ({values.type(var)}){number};"
                yield from self._scoped(body, alone, first)
            case loops.For(var, body) if _always_waits(statement):
                stop, name = self._text(index(var.size)), values.name(var)
                yield from self._with_definitions(
                    f"{values.type(index(var.size))} {name} = 0;", *self._pragmas(statement)
                )
                yield from (*self._braced("do ", body), f"while (++{name} < ({stop}));")
            case loops.Allocate(buffer, body):
                kind, count = values.c.stored_type(buffer.dtype), known(buffer.elements)
                yield from self._scoped(body, alone, f"{kind} {values.name(buffer)}[{count}];")
            case loops.CooperativeStage(_, body):
                yield from self._scoped(body, alone)
            case loops.Barrier():
                yield values.dialect.barrier
            case loops.Instruction():
                yield from self._instruction(statement)
            case _:
                yield from super()._statement(statement, alone)

    def _pragmas(self, loop: loops.For) -> list[str]:
        if loop.kind == "unrolled":
            self.values.unrolled.add(loop.var)
            return ["#pragma unroll"]
        return ["#pragma unroll 1"] if loops.contains(loop.body, loops.Barrier) else []

    def _instruction(self, instruction: loops.Instruction) -> list[str]:
        values, outputs, inputs = self.values, [], []
        values.begin([*instruction.results, *instruction.operands])
        for position, expr in enumerate((*instruction.results, *instruction.operands)):
            scope = loops.buffer_of(expr).scope if isinstance(expr, Access) else "local"
            if isinstance(expr, Access) and scope == "shared":
                inputs.append(f'"r"{values.shared_address(expr)}')
            elif isinstance(expr, Access) and scope == "global":
                inputs.append(f'"l"{values.pointer(expr)}')
            elif isinstance(expr, Access) and position < len(instruction.results):
                mode = "+" if instruction.updates else "="
                outputs.append(f'"{mode}{_CONSTRAINTS[expr.dtype]}"({values.element(expr)})')
            else:
                inputs.append(f'"{_CONSTRAINTS[expr.dtype]}"({bare(values.text(expr))})')
        operands = f"{', '.join(outputs)} : {', '.join(inputs)}"
        return self._with_definitions(f'asm volatile("{instruction.text}" : {operands} : "memory");')
