"""A program's script as the C function `tw_gpu_script`. `runtime/gpu/script.py` says what a script means.

Its formulas become expressions again, so that the code generator's C gives their arithmetic.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.codegen.c.arithmetic import Arithmetic
from tilewright.codegen.c.language import C99
from tilewright.codegen.c.values import Values, bare
from tilewright.codegen.halves import widener
from tilewright.ir.expr import Hole, Op, bitcast, cast, const, itemsize, op
from tilewright.ir.node import Expr
from tilewright.runtime.gpu.program import GpuProgram, Script
from tilewright.runtime.gpu.script import exchanged

_widen = widener(native=False)


def print_script(program: GpuProgram) -> str:
    exchanges = sum(len(spec.open_sizes) for spec in (*program.inputs, *program.outputs))
    printer = _Printer({exchanged(k): f"sizes[{k}]" for k in range(exchanges)})
    given = len(printer.variables)
    lines = list(printer.block(_whole(program)))
    declared = [f"__attribute__((unused)) int64_t {x} = 0;" for x in [*printer.variables.values()][given:]]
    body = "".join(f"    {line}\n" for line in ("(void)e, (void)sizes;", *declared, *lines, "return 0;"))
    head = "static int tw_gpu_script(tw_engine *e, int64_t *sizes)"
    return "\n".join(["#include <math.h>", *printer.c.helpers.values(), f"{head} {{\n{body}}}\n"])


def _whole(program: GpuProgram) -> Script:
    """Fixed launches are a script too. One that is given starts by saying how long the inputs are."""
    if program.script is None:
        return [["launch", k, *launch.grid, *launch.sizes] for k, launch in enumerate(program.launches)]
    names = dict.fromkeys(name for spec in program.inputs for name in spec.open_sizes)
    sizes: dict[int | str, str] = {name: exchanged(k) for k, name in enumerate(names)}
    lengths = [
        ["reserve", k, ["mul", "size", np.dtype(x.dtype).itemsize, *(sizes.get(n, n) for n in x.shape)]]
        for k, x in enumerate(program.inputs)
        if x.open_sizes
    ]
    return [*lengths, *program.script]


class _Printer(Values):
    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__(Arithmetic(C99))
        self.variables = variables

    def block(self, script: Script) -> Iterator[str]:
        for statement in script:
            match statement:
                case ["let", name, value]:
                    yield from self._with([self._expr(value)], f"{self._variable(name)} = {{}};")
                case ["if", condition, body, otherwise]:
                    yield from self._with([self._expr(condition)], "if ({}) {{")
                    yield from (*self._nested(body), "} else {", *self._nested(otherwise), "}")
                case ["while", condition, body]:
                    test = self._with([self._expr(condition)], "if (!({}) || e->driver.status) break;")
                    yield from ("for (;;) {", *(f"    {line}" for line in test), *self._nested(body), "}")
                case ["fail", number]:
                    yield f"return {number:d};"
                case ["reserve", buffer, nbytes]:
                    both = [self._expr(nbytes), self._expr(nbytes, "float64")]
                    yield from self._with(both, f"tw_gpu_reserve(e, {buffer:d}, {{}});")
                case ["launch", template, *numbers]:
                    # The templates of copies are numbered from the end.
                    number = f"TW_GPU_TEMPLATES - {-template:d}" if template < 0 else f"{template:d}"
                    call = f"tw_gpu_queue(e, {number}, (const int64_t[])" + "{{{}}});"
                    yield from self._with([*map(self._expr, numbers)], call)

    def _nested(self, script: Script) -> list[str]:
        return [f"    {line}" for line in self.block(script)]

    def _with(self, values: Sequence[Expr], line: str) -> list[str]:
        self.begin(values)
        self.lines = []
        listed = ", ".join([bare(self.text(value)) for value in values])
        return [*self.lines, line.format(listed)]

    def _variable(self, name: str) -> str:
        return self.variables.setdefault(name, f"v{len(self.variables)}")

    def _expr(self, formula: Any, sizes: str = "int64") -> Expr:
        """Sums and products of sizes are worked out in the type `sizes`."""
        match formula:
            case str():
                value: Expr = Hole(self._variable(formula), "int64")
            case ["sum", offset, *parts]:
                pairs = zip(parts[::2], parts[1::2])
                terms = [op("mul", const(scale, sizes), self._expr(part, sizes)) for scale, part in pairs]
                return reduce(lambda a, b: op("add", a, b), [*terms, *[const(offset, sizes)] * bool(offset)])
            case ["div" | "mod" as name, "size", a, b]:
                value = op(name, self._expr(a), op("max", self._expr(b), const(1, "int64")))
            case [name, "size", *parts]:
                return reduce(lambda a, b: op(name, a, b), [self._expr(part, sizes) for part in parts])
            case ["read", dtype, buffer, position]:
                place = const(buffer, "int64"), self._expr(position), const(itemsize(dtype), "int64")
                bits = cast(Op.intern("uint64", place, name="read"), f"uint{8 * itemsize(dtype)}")
                value = cast(bits, dtype) if dtype in ("bool", bits.dtype) else bitcast(bits, dtype)
            case ["cast", dtype, int() | float() as number]:
                value = const(number, dtype)
            case ["cast", dtype, part]:
                value = _widen(cast(self._expr(part), dtype))
            case [name, _, *parts]:
                value = _widen(op(name, *map(self._expr, parts)))
            case _:
                value = const(formula, "int64")
        return cast(value, sizes) if value.dtype == "int64" else value

    def _compute(self, expr: Expr) -> str:
        match expr:
            case Hole():
                return expr.name
            case Op(name="read"):
                return f"tw_gpu_read(e, {', '.join(bare(self.text(arg)) for arg in expr.args)})"
        return super()._compute(expr)
