"""Tensors that are made from sizes and scalars."""

from collections.abc import Sequence

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor
from tilewright.ops.reductions import row_major


def listed(*, elements: Sequence[Expr], shape: Sequence[int]) -> Tensor:
    """A small tensor whose elements, in row-major order, are formulas of symbolic sizes."""
    return te.compute(shape, lambda *at: te.mux(row_major(at, shape), elements), "listed")


def ramp(start: Tensor, step: Tensor, *, count: Size) -> Tensor:
    return te.compute((count,), lambda i: start[()] + i.astype(start.dtype) * step[()], "ramp")
