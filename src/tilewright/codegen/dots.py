"""Dot-product instructions as calls of LLVM's intrinsics."""

from tilewright.codegen.arithmetic import binary
from tilewright.codegen.builder import Builder, Value, literal, type_name
from tilewright.ir.expr import itemsize
from tilewright.target.instructions import INSTRUCTIONS


def dot(b: Builder, name: str, sums: Value, x: Value, y: Value) -> Value:
    """Each 32-bit lane of `x` and `y` holds the operands of that lane's sum."""
    wanted = INSTRUCTIONS[name]
    b.module.instructions.add(name)
    intrinsic, lanes = f"llvm.{wanted.intrinsic}", sums.lanes * 4 // itemsize(wanted.spelt_as)
    vector = type_name(wanted.spelt_as, lanes)
    operands = [
        b.pure(f"bitcast {v} to {vector}", wanted.spelt_as, lanes, v)
        for v in (b.splat(v, sums.lanes) for v in (x, y))
    ]
    if wanted.accumulates:
        return b.call(intrinsic, "int32", sums.lanes, sums, *operands)
    if wanted.widened_by:
        pairs = b.call(intrinsic, "int16", 2 * sums.lanes, *operands)
        operands = [pairs, b.splat(literal(1, "int16"), pairs.lanes)]
        intrinsic = f"llvm.{INSTRUCTIONS[wanted.widened_by].intrinsic}"
    return binary(b, "add", sums, b.call(intrinsic, "int32", sums.lanes, *operands))
