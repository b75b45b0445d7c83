"""Loops as C99 functions for one thread, which allocate nothing.

C lets an object be used as only one type, so all memory is arrays of one type each, never raw bytes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.codegen.c.arithmetic import C99, CArithmetic, held_as
from tilewright.codegen.c.values import CPrinter, CValues, bare
from tilewright.codegen.function import SYMBOL, flattened
from tilewright.errors import ScheduleError
from tilewright.ir.expr import COMPARISONS, FALSE, FLOATS, TRUE, Op, cast, op, whole_vector
from tilewright.ir.index import Index, Size, Var, index, known, maximum, size
from tilewright.ir.loops import (
    Access,
    Allocate,
    Block,
    Buffer,
    Call,
    Fail,
    For,
    If,
    Let,
    LoopFunction,
    MatrixProduct,
    Prefetch,
    Statement,
    Store,
    flat_buffer,
    inside,
    map_expressions,
    with_values,
    written_buffers,
)
from tilewright.ir.node import Expr, rewriter

_STACK_BYTES = 2048  # the largest buffer that goes on the stack, where a compiler can keep it in registers
_FRAME_BYTES = 4096  # of all such buffers that are live at once

PREAMBLE = """\
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "The kernels rely on IEEE 754 arithmetic. Build this file without -ffast-math."
#endif

/* A product is rounded, so that all its readers agree, except where the kernels ask for a multiply-add. */
#if defined(__clang__) || !(defined(__GNUC__) || defined(_MSC_VER))
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma fp_contract(off)
#endif
#if defined(FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__)
#define TW_FMA(suffix, a, b, c) fma##suffix(a, b, c)
#else
#define TW_FMA(suffix, a, b, c) ((a) * (b) + (c))
#endif

/* What C leaves to each compiler, and the kernels rely on. */
typedef char tw_int_has_32_bits[INT_MAX == 2147483647 ? 1 : -1];
typedef char tw_floats_have_32_and_64_bits[sizeof(float) == 4 && sizeof(double) == 8 ? 1 : -1];
typedef char tw_right_shifts_copy_the_sign[-2 >> 1 == -1 ? 1 : -1];
typedef char tw_conversions_wrap[(int8_t)255u == -1 && (int32_t)0xffffffffu == -1 ? 1 : -1];
"""


@dataclass(frozen=True)
class CFunction:
    """A kernel takes its buffers, an array for each type in `workspace`, and its sizes."""

    text: str
    helpers: tuple[str, ...]  # the definitions that it needs after PREAMBLE
    workspace: Mapping[str, Size]  # elements

    def named(self, name: str) -> str:
        return self.text.replace(SYMBOL, name, 1)


def print_kernel(function: LoopFunction) -> CFunction:
    written = written_buffers(function.body)
    printer = _C99Printer()
    values, lines = printer.values, printer.body(function.body)
    arrays = []
    for buffer in (*function.buffers, *printer.workspaces.values()):
        const = "const " if buffer in function.buffers and buffer not in written else ""
        arrays.append(f"{const}{values.c.stored_type(buffer.dtype)} *restrict {values.name(buffer)}")
    sizes = [f"int64_t {values.name(var)}" for var in function.sizes]
    return printer.finish("void", [*arrays, *sizes], lines)


def print_entry(body: Block, parameters: Sequence[str], arrays: Mapping[Buffer, str]) -> CFunction:
    """Steps that call kernels, and give a status. `arrays` has the C for each buffer."""
    printer = _C99Printer()
    printer.values.named.update(arrays.items())
    return printer.finish("int", parameters, [*printer.body(body), "return 0;"])


def _expanded(block: Block) -> Block:
    """With unrolled loops written out, and without what that shows never to run."""
    return tuple(new for old in block for new in _expanded_statement(old))


def _expanded_statement(statement: Statement) -> Block:
    match statement:
        case For(var, _, "thread" | "virtual", axis):
            raise ScheduleError(f"{var} is bound to {axis or 'vthread'}, which the target 'c' lacks.")
        case MatrixProduct(instruction):
            raise ScheduleError(f"{instruction} is a GPU's instruction. Build for a CUDA target.")
        case Prefetch():
            return ()
        case For(var) if index(var.size).range[1] <= 0:
            return ()
        case For(var, body, kind) if kind == "unrolled" or var.size == 1:
            copies = [_expanded(with_values(body, {var: index(n)})) for n in range(known(var.size))]
            if any(isinstance(x, Let) for copy in copies for x in copy):
                return tuple(For(Var(var.name, 1), copy) for copy in copies)
            return tuple(x for copy in copies for x in copy)
        case For(var, body, "vector"):
            statement = For(var, map_expressions(body, rewriter(lambda x: whole_vector(x, var))), "vector")
        case If(condition, body, otherwise) if condition in (TRUE, FALSE):
            taken = _expanded(body if condition is TRUE else otherwise)
            return (For(Var("once", 1), taken),) if any(isinstance(x, Let) for x in taken) else taken
        case Store(targets, values):
            kept = [
                (t, v) for t, v in zip(targets, values) if isinstance(t, Access) and t.predicate is not FALSE
            ]
            return (Store(tuple(t for t, _ in kept), tuple(v for _, v in kept)),) if kept else ()
    return (inside(statement, _expanded),)


def _without_dots(expr: Expr) -> Expr:
    """A rewrite rule: a dot-product instruction as the sum that it equals."""
    if not (isinstance(expr, Op) and expr.name.startswith("dot.")):
        return expr
    if len(expr.args) != 3:
        raise ScheduleError(f"C has no form of {expr.name.removeprefix('dot.')}. Leave out `tensorize`.")
    left, right, sums = expr.args
    products = [op("mul", cast(a, sums.dtype), cast(b, sums.dtype)) for a, b in zip(left.args, right.args)]
    return reduce(lambda a, b: op("add", a, b), products, sums)


class _C99Values(CValues):
    def _compute(self, expr: Expr) -> str:
        """Integers are compared in a helper, or compilers would warn of `x < 0` for an unsigned x."""
        if isinstance(expr, Op) and expr.name in COMPARISONS:
            dtype = expr.args[0].dtype
            if dtype not in FLOATS and not all(isinstance(arg, Index) for arg in expr.args):
                return self.c.compare(expr.name, dtype, [self.text(arg) for arg in expr.args])
        return super()._compute(expr)


class _C99Printer(CPrinter):
    def __init__(self) -> None:
        super().__init__(_C99Values(CArithmetic(C99)))
        self.workspaces: dict[str, Buffer] = {}
        self._used: dict[str, Index] = {}
        self._peaks: dict[str, Index] = {}
        self._stack_left = _FRAME_BYTES

    def body(self, block: Block) -> list[str]:
        return list(self.block(_expanded(flattened(map_expressions(block, rewriter(_without_dots))))))

    def finish(self, result: str, parameters: Sequence[str], lines: Sequence[str]) -> CFunction:
        names = set(re.findall(r"\w+", "\n".join(lines)))
        unused = [f"(void){name};" for x in parameters if (name := re.split(r"\W", x)[-1]) not in names]
        signature = ",".join(f"\n    {parameter}" for parameter in parameters)
        body = "".join(f"  {line}\n" for line in (*unused, *lines))
        return CFunction(
            f"static {result} {SYMBOL}({signature}) {{\n{body}}}\n",
            tuple(self.values.c.helpers.values()),
            {dtype: size(peak) for dtype, peak in self._peaks.items()},
        )

    def _statement(self, statement: Statement, alone: bool) -> Iterator[str]:
        match statement:
            case Allocate():
                yield from self._allocate(statement, alone)
            case Call(symbol, arguments):
                self.values.begin(arguments)
                yield from self._with_definitions(f"{symbol}({', '.join(map(self._argument, arguments))});")
            case Fail(status):
                yield f"return {status};"
            case Let(var):
                yield from (*super()._statement(statement, alone), f"(void){self.values.name(var)};")
            case _:
                yield from super()._statement(statement, alone)

    def _argument(self, expr: Expr) -> str:
        """An element's address, or any other expression's value. An empty tensor may be a null pointer."""
        if not isinstance(expr, Access):
            return bare(self.values.text(expr))
        name, (offset,) = self.values.name(expr.array), expr.indices
        return name if offset.constant == 0 else f"{name} + {self.values.text(offset)}"

    def _allocate(self, statement: Allocate, alone: bool) -> Iterator[str]:
        buffer, body, values = statement.buffer, statement.body, self.values
        kind, name, nbytes = values.c.stored_type(buffer.dtype), values.name(buffer), buffer.nbytes
        mention = f"(void){name};"  # all its reads may have folded away
        if isinstance(nbytes, int) and nbytes <= min(_STACK_BYTES, self._stack_left):
            self._stack_left -= nbytes
            # Spare lanes are read and then ignored, which C allows only if they hold something.
            first = f"{kind} {name}[{max(known(buffer.elements), 1)}] = {{0}};"
            yield from self._scoped(body, alone, first, mention)
            self._stack_left += nbytes
            return
        dtype = held_as(buffer.dtype)
        workspace = self.workspaces.setdefault(dtype, flat_buffer("workspace", dtype))
        before = self._used.get(dtype, index(0))
        self._used[dtype] = before + maximum(buffer.elements, 0)
        self._peaks[dtype] = maximum(self._peaks.get(dtype, 0), self._used[dtype])
        start = self._text(before)
        first = f"{kind} *const restrict {name} = {values.name(workspace)} + ({start});"
        yield from self._braced("", body, *self._with_definitions(first), mention)
        self._used[dtype] = before


class CCode:
    """A kernel for the target `c`, which only the user's compiler will build."""

    forms = ("loops", "source")
    instructions = ()

    def __init__(self, function: LoopFunction) -> None:
        self.function, self.printed = function, print_kernel(function)

    def source(self, form: str) -> str:
        return str(self.function) if form == "loops" else self.printed.text

    def build(self) -> CFunction:
        return self.printed
