"""NumPy's broadcasting: shapes align at their ends, and an axis of size 1 stretches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term, unify
from tilewright.ops.agreement import BroadcastError
from tilewright.ops.arguments import not_a_tensor

TensorOrNumber: TypeAlias = Tensor | float


def broadcast_shape(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise BroadcastError(shapes, axis)
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast_point(shape: Sequence[Size], point: Sequence[Term]) -> tuple[Operand, ...]:
    """Where a tensor of this shape is read for a point of the broadcast result."""
    return tuple(0 if n == 1 else i for n, i in zip(shape, point[len(point) - len(shape) :]))


def pointwise(name: str, formula: Callable[..., Operand], *xs: TensorOrNumber) -> Tensor:
    """One stage that applies `formula` to the matching elements of `xs`. A number is passed as it is."""
    shapes = [x.shape for x in xs if isinstance(x, Tensor)]
    for x in xs:
        if not (shapes and isinstance(x, Tensor | int | float | np.generic)):
            raise not_a_tensor(name, x)

    def element(*at: Term) -> Operand:
        return formula(*(x[broadcast_point(x.shape, at)] if isinstance(x, Tensor) else x for x in xs))

    return te.compute(broadcast_shape(*shapes), element, name)


def binary(name: str, formula: Callable[[Term, Term], Term], a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """As `pointwise`, but a number takes the type of the tensor beside it."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype != b.dtype:
        raise ExpressionError(
            f"mixed types: {name} of {a.dtype} and {b.dtype}. Convert one side with ops.cast."
        )
    return pointwise(name, lambda u, v: formula(*map(Term, unify(u, v))), a, b)
