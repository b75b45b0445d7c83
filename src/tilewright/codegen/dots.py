"""Dot-product instructions as calls of LLVM's intrinsics."""

from tilewright.codegen.arithmetic import binary, reinterpret
from tilewright.codegen.builder import Builder, LlvmValue, literal, type_name, type_suffix
from tilewright.ir.expr import Op, itemsize, op
from tilewright.ir.index import Var
from tilewright.ir.loops import Access, access
from tilewright.ir.node import Expr
from tilewright.target.instructions import INSTRUCTIONS


def whole_word(expr: Expr, lane: Var) -> Expr:
    """A rewrite rule: of a word whose parts are adjacent, in each lane in turn, keep only the first."""
    if isinstance(expr, Op) and expr.name == "word" and isinstance(first := expr.args[0], Access):
        offset, count = first.indices[0], len(expr.args)
        varying = {atom: scale for atom, scale in offset.terms.items() if lane in atom.free}
        adjacent = tuple(access(first.array, [offset + step]) for step in range(count))
        if varying in ({}, {lane: count}) and expr.args == adjacent:
            return op("word", first)
    return expr


def dot(b: Builder, name: str, x: LlvmValue, y: LlvmValue, sums: LlvmValue) -> LlvmValue:
    """Each 32-bit lane of `x` and `y` holds the operands of that lane's sum."""
    wanted = INSTRUCTIONS[name]
    b.module.instructions.add(name)
    intrinsic, lanes = f"llvm.{wanted.intrinsic}", sums.lanes * 4 // itemsize(wanted.spelt_as)
    vector = type_name(wanted.spelt_as, lanes)
    words = [b.splat(v, sums.lanes) for v in (x, y)]
    if wanted.by_lane and x.lanes != y.lanes:
        words = [x, _from_a_lane(b, y, sums.lanes)] if x.lanes else [y, _from_a_lane(b, x, sums.lanes)]
    operands = [b.pure(f"bitcast {v} to {vector}", wanted.spelt_as, lanes, v) for v in words]
    if wanted.accumulates:
        return b.call(intrinsic, "int32", sums.lanes, sums, *operands)
    if wanted.widened_by:
        pairs = b.call(intrinsic, "int16", 2 * sums.lanes, *operands)
        operands = [pairs, b.splat(literal(1, "int16"), pairs.lanes)]
        intrinsic = f"llvm.{INSTRUCTIONS[wanted.widened_by].intrinsic}"
    return binary(b, "add", sums, b.call(intrinsic, "int32", sums.lanes, *operands))


def _from_a_lane(b: Builder, word: LlvmValue, lanes: int) -> LlvmValue:
    """The word in every lane. Unfenced, LLVM would broadcast it as it loads, which takes a vector pipe."""
    real, vector = reinterpret(b, "bitcast", word, "float32"), type_name("float32", lanes)
    first = b.pure(f"insertelement {vector} poison, {real}, i64 0", "float32", lanes, real)
    opaque = b.call(f"llvm.arithmetic.fence.{type_suffix('float32', lanes)}", "float32", lanes, first)
    held = reinterpret(b, "bitcast", opaque, "int32")
    return b.pure(
        f"shufflevector {held}, {held.type} poison, <{lanes} x i32> zeroinitializer", "int32", lanes, held
    )
