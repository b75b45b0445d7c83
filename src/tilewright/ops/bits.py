"""Operators on the bits of each element."""

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import INTEGERS, itemsize
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, reinterpreted, shifted
from tilewright.ops.broadcasting import binary, pointwise


def shift(x: Tensor, amounts: Tensor, *, left: bool) -> Tensor:
    """A right shift copies the sign. An amount outside [0, bits) shifts every bit out."""
    if x.dtype not in INTEGERS:
        raise ExpressionError(f"only integers can be shifted, not {x.dtype}.")
    bits, name = 8 * itemsize(x.dtype), "shl" if left else "shr"

    def element(v: Term, amount: Term) -> Term:
        emptied = shifted(name, shifted(name, v, bits - 1), 1)
        for bit in range(bits.bit_length() - 1):
            v = te.select((amount & (1 << bit)) != 0, shifted(name, v, 1 << bit), v)
        return te.select((amount >= 0) & (amount < bits), v, emptied)

    return binary("shift", element, x, amounts)


def reinterpret(x: Tensor, *, dtype: str) -> Tensor:
    """The same bits as another type of the same width."""
    if itemsize(x.dtype) != itemsize(dtype):
        raise ExpressionError(f"{x.dtype} and {dtype} differ in width, so they cannot share bits.")
    if x.dtype == dtype:
        return x
    if {x.dtype, dtype} <= {*INTEGERS, "bool"}:
        return pointwise("reinterpret", lambda v: v != 0 if dtype == "bool" else v.astype(dtype), x)
    return pointwise("reinterpret", lambda v: reinterpreted(v, dtype), x)
