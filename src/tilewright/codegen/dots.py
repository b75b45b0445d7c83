"""Dot-product instructions as calls of LLVM's intrinsics, each as its row in `INSTRUCTIONS` says."""

from tilewright.codegen.arithmetic import operate, reinterpret
from tilewright.codegen.builder import Builder, LlvmValue, literal, type_name, type_suffix
from tilewright.ir.expr import Op, itemsize, op
from tilewright.ir.index import Var
from tilewright.ir.loops import Access, access
from tilewright.ir.node import Expr
from tilewright.target.instructions import INSTRUCTIONS, OperandLayout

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


def dot(b: Builder, name: str, x: LlvmValue, y: LlvmValue, sums: LlvmValue) -> LlvmValue:
    """Each 32-bit lane of `x` and `y` holds the operands of that lane's sum. A scalar serves every lane."""
    wanted, lanes = INSTRUCTIONS[name], sums.lanes
    b.module.instructions.add(name)
    words = [b.splat(v, lanes) for v in (x, y)]
    if OperandLayout.ONE_WORD in wanted.layouts and x.lanes != y.lanes:  # the intrinsic takes it second
        words = [x, _from_a_lane(b, y, lanes)] if x.lanes else [y, _from_a_lane(b, x, lanes)]
    count = lanes * 4 // itemsize(wanted.spelt_as)
    vector = f"<{count} x {_HALF_TYPES.get(wanted.spelt_as) or type_name(wanted.spelt_as)}>"
    operands = [b.pure(f"bitcast {v} to {vector}", wanted.spelt_as, count, v) for v in words]
    arguments = [(vector, v) for v in operands]
    if wanted.accumulates:
        return _call(b, wanted.intrinsic, sums.dtype, lanes, [(sums.type, sums), *arguments])
    if wanted.widened_by:
        pairs = _call(b, wanted.intrinsic, "int16", 2 * lanes, arguments)
        ones = b.splat(literal(1, "int16"), pairs.lanes)
        products = b.call(f"llvm.{INSTRUCTIONS[wanted.widened_by].intrinsic}", sums.dtype, lanes, pairs, ones)
    else:
        products = _call(b, wanted.intrinsic, sums.dtype, lanes, arguments)
    return operate(b, "add", sums, products)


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
