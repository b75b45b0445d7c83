"""Sizes that an operator needs to agree, and that only a run can compare.

A graph answers these errors: it checks the sizes at run time, and applies the operator again to views
whose sizes agree by construction.
"""

from collections.abc import Sequence

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term


class MayDifferError(ExpressionError):
    """One axis of `tensor` must have the size `wanted`."""

    def __init__(self, tensor: Tensor, axis: int, wanted: Size) -> None:
        super().__init__(
            f"axis {axis} of {tensor.shape} must have the size {wanted}. Use one symbol for equal sizes."
        )
        self.tensor, self.axis, self.wanted = tensor, axis, wanted


class BroadcastError(ExpressionError):
    """`shapes` clash at `axis`, which counts from their ends."""

    def __init__(self, shapes: Sequence[Sequence[Size]], axis: int) -> None:
        super().__init__(
            f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast. "
            "Counted from the end, their sizes must be equal or 1."
        )
        self.shapes, self.axis = [tuple(shape) for shape in shapes], axis


def check_symbols_agree(a: Tensor, axis_a: int, b: Tensor, axis_b: int) -> None:
    """Two unequal numbers are left to the operator, which has a better message."""
    m, n = a.shape[axis_a], b.shape[axis_b]
    if m != n and not isinstance(n, int):
        raise MayDifferError(b, axis_b % b.rank, m)
    if m != n and not isinstance(m, int):
        raise MayDifferError(a, axis_a % a.rank, n)


def conform(x: Tensor, *, shape: Sequence[Size], stretched: Sequence[int] = ()) -> Tensor:
    """`x` under sizes that equal its own when it runs. Along `stretched` its own may also be 1."""

    def element(*at: Term) -> Term:
        point = [
            te.minimum(i, n - 1) if axis in stretched else i for axis, (i, n) in enumerate(zip(at, x.shape))
        ]
        return x.padded(point, 0)

    return x if tuple(shape) == x.shape else te.compute(shape, element, "conform")
