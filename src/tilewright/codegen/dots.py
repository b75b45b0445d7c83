"""Dot-product instructions as calls of LLVM's intrinsics, each as its row in `INSTRUCTIONS` says."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright.codegen.arithmetic import binary, operate, reinterpret
from tilewright.codegen.builder import Builder, LlvmValue, literal, type_name, type_suffix
from tilewright.errors import ScheduleError
from tilewright.ir.expr import BYTE_DOT, Op, const, is_byte_dot, itemsize, op
from tilewright.ir.index import Var, known
from tilewright.ir.loops import (
    Access,
    Allocate,
    Block,
    Buffer,
    For,
    Statement,
    Store,
    access,
    map_expressions,
    map_statements,
)
from tilewright.ir.node import Expr, rewriter, walk
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS, DotInstruction, OperandLayout, byte_instruction

# Our own values hold these as integers, so only an intrinsic's signature names them.
_HALF_TYPES = {"float16": "half", "bfloat16": "bfloat"}


def whole_word(expr: Expr, lane: Var) -> Expr:
    """A rewrite rule: of a word whose parts are adjacent, in each lane in turn, keep only the first."""
    if isinstance(expr, Op) and expr.name == "word" and isinstance(first := expr.args[0], Access):
        offset, count = first.indices[0], len(expr.args)
        varying = {atom: scale for atom, scale in offset.terms.items() if lane in atom.free}
        adjacent = tuple(access(first.array, [offset + step]) for step in range(count))
        if varying in ({}, {lane: count}) and expr.args == adjacent:
            return op("word", first)
    return expr


def with_byte_instruction(block: Block, cpu: Cpu) -> Block:
    """Each `byte_dot` by the CPU's instruction, where its vector is as wide as that."""
    if not (found := byte_instruction(cpu)):
        return block
    rule = rewriter(partial(_by_instruction, *found))

    def change(statement: Statement) -> Block:
        is_wide = isinstance(statement, For) and (statement.kind, statement.var.size) == (
            "vector",
            found[1].n,
        )
        return map_expressions((statement,), rule) if is_wide else (statement,)

    def interleave(statement: Statement) -> Block:
        if not (isinstance(statement, For) and statement.kind == "serial" and found[1].accumulates):
            return (statement,)
        return (replace(statement, body=tuple(map(_interleaved, statement.body))),)

    return map_statements(map_statements(block, interleave), change)


def _interleaved(tile: Statement) -> Statement:
    """Loop fission: the `byte_dot`s of an unrolled tile all take one step before any takes the next.

    A step waits for the one before, and a processor looks too short a way ahead to overlap whole chains.
    """
    nest, store = list[For](), tile
    while isinstance(store, For) and store.kind in ("unrolled", "vector") and len(store.body) == 1:
        nest.append(store)
        store = store.body[0]
    found = [x for x in walk(store.values) if is_byte_dot(x)] if isinstance(store, Store) else []
    shape = tuple(known(loop.var.size) for loop in nest)
    if len(found) != 1 or math.prod(shape[:-1]) == 1:
        return tile
    (whole,), strides = found, tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
    sums = Buffer("dots", shape, "int32", strides, math.prod(shape), "local")
    total = access(sums, [loop.var for loop in nest])

    def for_all(statement: Statement) -> Statement:
        return reduce(lambda inner, loop: replace(loop, body=(inner,)), nest[::-1], statement)

    by_word: dict[Expr, list[Expr]] = {}  # so that each word of codes is done with at once
    for word, four in zip(whole.args[:-1:2], whole.args[1::2]):
        first_load = next(x for x in walk([word]) if isinstance(x, Access))
        by_word.setdefault(first_load, []).append(op(whole.name, word, four, total))
    steps = [for_all(Store((total,), (x,))) for x in (whole.args[-1], *itertools.chain(*by_word.values()))]
    (last,) = map_expressions((store,), rewriter(lambda x: total if x is whole else x))
    return Allocate(sums, (*steps, for_all(last)))


def _by_instruction(name: str, wanted: DotInstruction, expr: Expr) -> Expr:
    if not is_byte_dot(expr):
        return expr
    bits, words, fours = int(expr.name.removeprefix(BYTE_DOT)), expr.args[:-1:2], expr.args[1::2]

    def summed(words: Sequence[Expr], bits: int, total: Expr) -> Expr:
        pairs = [x for pair in zip(words, fours) for x in pair]
        run = 2 * (2**15 // (2 * 127 * (2**bits - 1)) if wanted.widened_by else 1)
        for start in range(0, len(pairs), run):
            total = op(f"dot.{name}", *pairs[start : start + run], total)
        return total

    if bits < 8 or not (wanted.widened_by or wanted.types[0] == "int8"):
        return summed(words, bits, expr.args[-1])
    # Whole bytes would saturate, or be taken as signed, so their halves are summed apart.
    four, mask = const(4, "int32"), const(0x0F0F0F0F, "int32")
    high = summed([op("and", op("shr", x, four), mask) for x in words], 4, const(0, "int32"))
    return op("add", summed([op("and", x, mask) for x in words], 4, expr.args[-1]), op("shl", high, four))


def dot(b: Builder, name: str, *operands: LlvmValue) -> LlvmValue:
    """Pairs of operands, and then the sums. Several pairs are only for an instruction that is widened.

    Each 32-bit lane of a pair holds the operands of that lane's sum. A scalar serves every lane.
    An instruction of two rows takes their four words in place of its first operand.
    """
    if not (wanted := INSTRUCTIONS.get(name)):
        raise ScheduleError(f"{name} is a GPU's instruction. Build for a GPU that has it.")
    lanes, sums = wanted.n, b.splat(operands[-1], wanted.n)
    b.module.instructions.add(name)
    if wanted.m == 2:
        both = _arguments(b, wanted, _two_rows(b, operands[:4]), operands[4])
        return _call(b, wanted.intrinsic, sums.dtype, lanes, [(sums.type, sums), *both])
    pairs = [_arguments(b, wanted, x, y) for x, y in zip(operands[::2], operands[1::2])]
    if wanted.accumulates:
        return _call(b, wanted.intrinsic, sums.dtype, lanes, [(sums.type, sums), *pairs[0]])
    if wanted.widened_by:
        shorts = [_call(b, wanted.intrinsic, "int16", 2 * lanes, pair) for pair in pairs]
        total, ones = reduce(partial(operate, b, "add"), shorts), b.splat(literal(1, "int16"), 2 * lanes)
        products = b.call(f"llvm.{INSTRUCTIONS[wanted.widened_by].intrinsic}", sums.dtype, lanes, total, ones)
    else:
        products = _call(b, wanted.intrinsic, sums.dtype, lanes, pairs[0])
    return operate(b, "add", sums, products)


def unzip(b: Builder, row: int, left: LlvmValue, right: LlvmValue) -> LlvmValue:
    """One row of two squares of sums that lie side by side."""
    lanes = ", ".join(f"i32 {2 * row + n}" for n in (0, 1, 4, 5))
    return b.pure(f"shufflevector {left}, {right}, <4 x i32> <{lanes}>", left.dtype, 4, left, right)


def _two_rows(b: Builder, words: Sequence[LlvmValue]) -> LlvmValue:
    """Each row goes in as 64 bits, so that LLVM makes one load of its two words."""
    rows = LlvmValue("poison", "int64", 2)
    for row in range(2):
        low, high = (reinterpret(b, "zext", word, "int64") for word in words[2 * row : 2 * row + 2])
        both = binary(b, "or", low, binary(b, "shl", high, literal(32, "int64")))
        rows = b.pure(f"insertelement {rows}, {both}, i64 {row}", "int64", 2, rows, both)
    return b.pure(f"bitcast {rows} to <4 x i32>", "int32", 4, rows)


def _arguments(b: Builder, wanted: DotInstruction, x: LlvmValue, y: LlvmValue) -> list[tuple[str, LlvmValue]]:
    lanes = wanted.n
    words = [b.splat(v, lanes) for v in (x, y)]
    if OperandLayout.ONE_WORD in wanted.layouts and x.lanes != y.lanes:  # the intrinsic takes it second
        words = [x, _from_a_lane(b, y, lanes)] if x.lanes else [y, _from_a_lane(b, x, lanes)]
    count = lanes * 4 // itemsize(wanted.spelt_as)
    vector = f"<{count} x {_HALF_TYPES.get(wanted.spelt_as) or type_name(wanted.spelt_as)}>"
    return [(vector, b.pure(f"bitcast {v} to {vector}", wanted.spelt_as, count, v)) for v in words]


def _call(
    b: Builder, intrinsic: str, dtype: str, lanes: int, arguments: list[tuple[str, LlvmValue]]
) -> LlvmValue:
    """Each argument comes with its type, as the intrinsic declares it."""
    result, listed = type_name(dtype, lanes), ", ".join(f"{kind} {v.name}" for kind, v in arguments)
    b.declare(result, f"llvm.{intrinsic}", *(kind for kind, _ in arguments))
    return b.pure(f"call {result} @llvm.{intrinsic}({listed})", dtype, lanes, *(v for _, v in arguments))


def _from_a_lane(b: Builder, word: LlvmValue, lanes: int) -> LlvmValue:
    """The word in every lane. Unfenced, LLVM would broadcast it as it loads, which takes a vector pipe."""
    real, vector = reinterpret(b, "bitcast", word, "float32"), type_name("float32", lanes)
    first = b.pure(f"insertelement {vector} poison, {real}, i64 0", "float32", lanes, real)
    opaque = b.call(f"llvm.arithmetic.fence.{type_suffix('float32', lanes)}", "float32", lanes, first)
    held = reinterpret(b, "bitcast", opaque, "int32")
    return b.pure(
        f"shufflevector {held}, {held.type} poison, <{lanes} x i32> zeroinitializer", "int32", lanes, held
    )
