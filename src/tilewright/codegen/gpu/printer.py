"""One launch as a source file that stands alone, in any dialect."""

import math
from collections.abc import Iterator

from tilewright.codegen.elementary import expander
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.codegen.gpu.values import Values, bare, identifier
from tilewright.codegen.halves import widener
from tilewright.errors import UnsupportedError
from tilewright.ir.expr import TRUE, Op
from tilewright.ir.index import index, known
from tilewright.ir.loops import (
    Access,
    Allocate,
    Barrier,
    Block,
    For,
    If,
    Instruction,
    Let,
    Statement,
    Store,
    Team,
    While,
    accesses,
    buffer_of,
    expressions,
    inside,
    map_expressions,
    map_statements,
    statements,
    with_values,
)
from tilewright.ir.node import Expr, rewriter, walk
from tilewright.lower.gpu import LaunchLoops

_CONSTRAINTS = {"float32": "f", "uint32": "r", "int32": "r", "uint64": "l"}


def kernel_name(launch: LaunchLoops) -> str:
    return f"tw_{identifier(launch.stage)}_kernel"


def print_launch(launch: LaunchLoops, dialect: Dialect) -> str:
    body = map_expressions(launch.function.body, rewriter(widener(native=True)))
    body = map_expressions(body, rewriter(expander(dialect.lacks)))
    for expr in walk(expressions(body)):
        if isinstance(expr, Op) and expr.name in dialect.lacks:
            raise UnsupportedError(
                f"{launch.stage!r} takes {expr.name} of {expr.dtype}, which we cannot do in "
                f"{dialect.language}. Use float32, or the target 'cpu'."
            )
    if dialect.language.startswith("OpenCL"):
        body = map_statements(body, _closed_by_barriers)
    printer = _Printer(Values(dialect, launch.shared))
    signature, lines = _signature(launch, printer.values), list(printer.block(body))
    lines[:0] = _shared(launch, printer.values)
    x, y, z = launch.threads
    return "\n".join(
        [
            f"// {x} x {y} x {z} threads a block, {launch.shared_bytes} bytes of shared memory",
            dialect.preamble.rstrip(),
            *printer.values.c.helpers.values(),
            "",
            f"{signature} {{",
            *(f"  {line}" for line in lines),
            "}\n",
        ]
    )


def _closed_by_barriers(statement: Statement) -> Block:
    """After a barrier in a branch, PoCL runs each later test for one thread and follows it for all.

    It then writes out of bounds. A second barrier that ends the branch prevents that.
    """

    def closed(block: Block) -> Block:
        waits = any(isinstance(x, Barrier) for x in statements(block))
        return (*block, Barrier()) if waits and not isinstance(block[-1], Barrier) else block

    return (inside(statement, closed) if isinstance(statement, If) else statement,)


def _signature(launch: LaunchLoops, values: Values) -> str:
    dialect, function = values.dialect, launch.function
    parameters = [
        dialect.buffer.format(
            type="const " * (buffer not in launch.written) + values.c.stored_type(buffer.dtype),
            # The promise would let a load move up, past the wait for the launch before this one.
            restrict=dialect.restrict * (not launch.overlaps or buffer in launch.constants),
            name=values.name(buffer),
            slot=slot,
        )
        for slot, buffer in enumerate(function.buffers)
    ]
    parameters += [
        dialect.size.format(name=values.name(var), slot=slot)
        for slot, var in enumerate(function.sizes, len(parameters))
    ]
    return dialect.kernel.format(
        name=kernel_name(launch),
        parameters=",".join(f"\n    {parameter}" for parameter in (*parameters, *dialect.implicit)),
        threads=math.prod(launch.threads),
        **dict(zip("xyz", launch.threads)),
    )


def _shared(launch: LaunchLoops, values: Values) -> Iterator[str]:
    space = values.dialect.shared_space
    if launch.shared:
        yield values.dialect.pool.format(lines=launch.shared_bytes // 16)
        if any(isinstance(x, Instruction) and x.operands for x in statements(launch.function.body)):
            yield "const uint tw_base = (uint)__cvta_generic_to_shared(tw_shared);"
    for buffer, start in launch.shared.items():
        pointer = f"{space}{values.c.stored_type(buffer.dtype)}*"
        if buffer in values.named:  # one that only instructions touch goes by its address
            yield f"{pointer} const {values.name(buffer)} = ({pointer})(tw_shared + {start // 16});"


class _Printer:
    def __init__(self, values: Values) -> None:
        self.values, self.dialect = values, values.dialect

    def block(self, block: Block) -> Iterator[str]:
        values = self.values
        for statement in block:
            match statement:
                case For(var, body) if var.size == 1:
                    yield from self._scoped(with_values(body, {var: index(0)}), len(block) == 1)
                case For(var, body, "thread", axis):
                    level, name = axis.split(".")
                    number = getattr(self.dialect, level).format(axis=name, number="xyz".index(name))
                    first = (
                        f"const {values.type(var)} {values.name(var, axis)} = ({values.type(var)}){number};"
                    )
                    yield from self._scoped(body, len(block) == 1, first)
                case For():
                    yield from self._loop(statement)
                case If(condition, body, otherwise):
                    test = self._text(condition)
                    yield from self._with_definitions()
                    yield from self._braced(f"if ({test}) ", body)
                    yield from self._braced("else ", otherwise) if otherwise else ()
                case While(condition, body):
                    test = self._text(condition)
                    yield from self._braced(
                        "while (true) ", body, *self._with_definitions(f"if (!({test})) break;")
                    )
                case Let(var, value):
                    kind, text = values.type(var), self._text(value)
                    yield from self._with_definitions(f"const {kind} {values.name(var)} = ({kind})({text});")
                case Allocate(buffer, body):
                    kind = values.c.stored_type(buffer.dtype)
                    first = f"{kind} {values.name(buffer)}[{known(buffer.elements)}];"
                    yield from self._scoped(body, len(block) == 1, first)
                case Team(_, body):
                    yield from self._scoped(body, len(block) == 1)
                case Store():
                    yield from self._store(statement)
                case Barrier():
                    yield self.dialect.barrier
                case Instruction():
                    yield from self._instruction(statement)

    def _scoped(self, body: Block, alone: bool, *first: str) -> Iterator[str]:
        yield from (*first, *self.block(body)) if alone else self._braced("", body, *first)

    def _braced(self, head: str, body: Block, *first: str) -> Iterator[str]:
        yield from (f"{head}{{", *(f"  {line}" for line in (*first, *self.block(body))), "}")

    def _text(self, expr: Expr) -> str:
        self.values.begin([expr])
        return bare(self.values.text(expr))

    def _with_definitions(self, *lines: str) -> list[str]:
        found, self.values.lines = [*self.values.lines, *lines], []
        return found

    def _loop(self, loop: For) -> Iterator[str]:
        extent = index(loop.var.size)
        name, stop = self.values.name(loop.var), self._text(extent)
        yield from self._with_definitions()
        if loop.kind == "unrolled":
            self.values.unrolled.add(loop.var)
            yield "#pragma unroll"
        elif any(isinstance(x, Barrier) for x in statements(loop.body)):
            yield "#pragma unroll 1"
        stop = stop if stop.isalnum() else f"({stop})"
        yield from self._braced(
            f"for ({self.values.type(extent)} {name} = 0; {name} < {stop}; ++{name}) ", loop.body
        )

    def _store(self, store: Store) -> list[str]:
        values = self.values
        targets = [target for target in store.targets if isinstance(target, Access)]
        values.begin([*store.values, *(arg for target in targets for arg in target.args)])
        results = [values.text(value) for value in store.values]
        read = {x.array for x in accesses((Store((), store.values),))}
        if len(targets) > 1 and any(t.array in read or buffer_of(t).scope == "global" for t in targets):
            results = [values.define(values.type(value), text) for value, text in zip(store.values, results)]
        lines = []
        for target, result in zip(targets, results):
            test = "" if target.predicate is TRUE else f"if ({bare(values.text(target.predicate))}) "
            lines.append(f"{test}{bare(values.element(target))} = {bare(result)};")
        return self._with_definitions(*lines)

    def _instruction(self, instruction: Instruction) -> list[str]:
        values, outputs, inputs = self.values, [], []
        values.begin([*instruction.results, *instruction.operands])
        for position, expr in enumerate((*instruction.results, *instruction.operands)):
            scope = buffer_of(expr).scope if isinstance(expr, Access) else "local"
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
