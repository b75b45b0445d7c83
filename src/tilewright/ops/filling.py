"""Tensors that are made from sizes and scalars."""

import math
from collections.abc import Sequence

from tilewright import te
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.reductions import row_major


def listed(*, elements: Sequence[Expr], shape: Sequence[int]) -> Tensor:
    """A small tensor whose elements, in row-major order, are formulas of symbolic sizes."""
    return te.compute(shape, lambda *at: te.mux(row_major(at, shape), elements), "listed")


def ramp(start: Tensor, step: Tensor, *, count: Size) -> Tensor:
    def element(i: Term) -> Term:
        steps = i.astype(start.dtype)
        value = start[()] + steps * step[()]
        if start.dtype not in FLOATS:
            return value
        # The way from one end of the type to the other is twice its largest number.
        return te.select(abs(value) < math.inf, value, 2 * (start[()] / 2 + steps * (step[()] / 2)))

    return te.compute((count,), element, "ramp")
