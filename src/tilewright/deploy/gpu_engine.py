"""The engine of an exported GPU model: C that carries the kernels and the script, and opens the driver."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.codegen.c.arithmetic import C99, CArithmetic
from tilewright.codegen.c.values import CValues, bare
from tilewright.codegen.fp16 import widener
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.deploy.engine import EngineCode, c_array, c_string, shipped
from tilewright.deploy.platforms import Platform
from tilewright.errors import TargetError
from tilewright.ir.expr import Hole, Op, bitcast, cast, const, itemsize, op
from tilewright.ir.node import Expr
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.gpu.program import Script, exchanged

_widen = widener(native=False)

_LACKS = {"macos": ("cuda", "rocm"), "windows": ("metal",)}


def gpu_engine(program: GpuProgram, platform: Platform) -> EngineCode:
    if program.kind not in DIALECTS:
        raise TargetError(
            f"the target {program.kind!r} is exported only for the platform 'web'. Choose that."
        )
    if program.kind in _LACKS.get(platform.system, ()):
        raise TargetError(f"{platform} has no {program.kind} driver. Choose another target or platform.")
    files = [shipped(f"gpu/{name}") for name in ("driver.h", f"{program.kind}.c", "device.c", "engine.c")]
    return EngineCode(
        program.kind,
        program.inputs,
        program.outputs,
        "\n".join([*files[:2], *_counts(program), *_tables(program), *files[2:], print_script(program)]),
        (program.constants,),
        libraries=("dl",) if platform.system == "linux" else (),
    )


def _counts(program: GpuProgram) -> Iterator[str]:
    facts = {
        "KIND": f"TW_{program.kind.upper()}",
        "ARCH": c_string(program.arch),
        "NEEDS_FLOAT64": int(program.needs_float64),
        "KERNELS": len(program.kernels),
        "TEMPLATES": len(program.templates),
        "BUFFERS": len(program.least_bytes),
        "CONSTANTS": len(program.constant_spans),
        "CHECKS": len(program.failures),
    }
    return (f"#define TW_GPU_{name} {value}" for name, value in facts.items())


def _tables(program: GpuProgram) -> Iterator[str]:
    kernels = []
    for k, x in enumerate(program.kernels):
        # Drivers read an ELF file's headers in place.
        yield c_array("__attribute__((aligned(16))) unsigned char", f"tw_gpu_image{k}", x.image)
        needs = _braced(*x.threads), x.shared_bytes, x.warp, int(x.overlaps)
        kernels.append(_braced(c_string(x.name), f"tw_gpu_image{k}", *needs))
    firsts = accumulate((len(x.buffers) for x in program.templates), initial=0)
    templates = (
        _braced(x.kernel, first, len(x.buffers), len(x.sizes), _braced(*x.grid))
        for x, first in zip(program.least_launches, firsts)
    )
    yield c_array("tw_gpu_kernel", "tw_gpu_kernels", kernels)
    yield c_array("tw_gpu_template", "tw_gpu_templates", templates)
    yield c_array("int", "tw_gpu_operands", (number for x in program.templates for number in x.buffers))
    yield c_array("size_t", "tw_gpu_least", program.least_bytes)
    yield c_array("size_t", "tw_gpu_constant_starts", (start for start, _ in program.constant_spans))
    yield c_array("int", "tw_gpu_flags", (number for number, _ in program.failures))
    yield c_array("const char *", "tw_gpu_failures", (c_string(message) for _, message in program.failures))
    yield c_array("const char *", "tw_gpu_refusals", map(c_string, program.refusals))


def _braced(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def print_script(program: GpuProgram) -> str:
    """As the C function `tw_gpu_script`. `runtime/gpu/program.py` says what a script means."""
    exchanges = sum(len(spec.symbolic_dims) for spec in (*program.inputs, *program.outputs))
    printer = _Printer({exchanged(k): f"sizes[{k}]" for k in range(exchanges)})
    given = len(printer.variables)
    lines = list(printer.block(_with_input_lengths(program)))
    declared = [f"__attribute__((unused)) int64_t {x} = 0;" for x in [*printer.variables.values()][given:]]
    body = "".join(f"    {line}\n" for line in ("(void)e, (void)sizes;", *declared, *lines, "return 0;"))
    head = "static int tw_gpu_script(tw_engine *e, int64_t *sizes)"
    return "\n".join(["#include <math.h>", *printer.c.helpers.values(), f"{head} {{\n{body}}}\n"])


def _with_input_lengths(program: GpuProgram) -> Script:
    """The C engine is given no arrays, so the script first says how long the inputs are."""
    names = dict.fromkeys(name for spec in program.inputs for name in spec.symbolic_dims)
    sizes: dict[int | str, str] = {name: exchanged(k) for k, name in enumerate(names)}
    lengths = [
        ["reserve", k, ["mul", "size", np.dtype(x.dtype).itemsize, *(sizes.get(n, n) for n in x.shape)]]
        for k, x in enumerate(program.inputs)
        if x.symbolic_dims
    ]
    return [*lengths, *program.script]


class _Printer(CValues):
    """Formulas become expressions again, so that the code generator's C gives their arithmetic."""

    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__(CArithmetic(C99))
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
                if offset:
                    terms.append(const(offset, sizes))
                return reduce(lambda a, b: op("add", a, b), terms)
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
