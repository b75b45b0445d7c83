"""Matrix products."""

from collections.abc import Sequence

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.agreement import check_symbols_agree
from tilewright.ops.arguments import of_tensors
from tilewright.ops.broadcasting import broadcast_point, broadcast_shape


@of_tensors
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's: leading axes broadcast, and a vector on either side adds no axis to the result."""
    return _product("matmul", a, b)


@of_tensors
def batch_matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Products of the matrices in the last two axes, either of which may be stored transposed."""
    if min(a.rank, b.rank) < 2:
        raise ExpressionError(
            f"batch_matmul takes matrices, not {a.shape} and {b.shape}. Use ops.matmul for a vector."
        )
    return _product("batch_matmul", a, b, transpose_a, transpose_b)


@of_tensors
def dense(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weights.T + bias`: `x` is (..., inputs), `weights` (outputs, inputs) and `bias` (outputs,)."""
    if weights.rank != 2 or x.shape[-1:] != weights.shape[1:]:
        raise ExpressionError(
            f"weights {weights.shape} do not fit an input of {x.shape}. "
            "They must be (outputs, inputs), where inputs is the last size of the input."
        )
    if bias is not None and bias.shape != weights.shape[:1]:
        raise ExpressionError(f"the bias has the shape {bias.shape}. It must be {weights.shape[:1]}.")
    return _product("dense", x, weights, transpose_b=True, bias=bias)


def widening_matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `matmul`, where `b` is kept in a narrower type."""
    return _product("matmul", a, b, widening=True)


def diagonal(x: Tensor, *, sources: Sequence[int]) -> Tensor:
    """Axis d of `x` runs along axis `sources[d]` of the result, so that some run together."""
    shape = [x.shape[sources.index(axis)] for axis in range(max(sources) + 1)]
    return te.compute(shape, lambda *at: x[tuple(at[axis] for axis in sources)], "diagonal")


def _product(
    name: str,
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    widening: bool = False,
) -> Tensor:
    order_a, order_b = -1 if transpose_a else 1, -1 if transpose_b else 1
    left, right = a.shape[-2:][::order_a], b.shape[-2:][::order_b]
    if left and right:
        check_symbols_agree(a, -2 if transpose_a else -1, b, -1 if transpose_b else -len(right))
    if not left or not right or left[-1] != right[0]:
        raise ExpressionError(
            f"cannot multiply matrices of shapes {a.shape}{' transposed' * transpose_a} and "
            f"{b.shape}{' transposed' * transpose_b}. The first needs a column for each row of the second."
        )
    if a.dtype != b.dtype and not widening:
        raise ExpressionError(
            f"mixed types: {name} of {a.dtype} and {b.dtype}. Convert one side with ops.cast."
        )
    batch, rows, columns = broadcast_shape(a.shape[:-2], b.shape[:-2]), left[:-1], right[1:]
    k = te.reduce_axis(left[-1], "k")

    def element(*at: Term) -> Term:
        split = len(batch) + len(rows)
        outer, i, j = at[: len(batch)], at[len(batch) : split], at[split:]
        u = a[(*broadcast_point(a.shape[:-2], outer), *(*i, k)[::order_a])]
        v = b[(*broadcast_point(b.shape[:-2], outer), *(k, *j)[::order_b])]
        total = te.sum(u * v.astype(a.dtype), over=k)
        return total if bias is None else total + bias[j]

    names = [f"b{d}" for d in range(len(batch))] + ["i"] * len(rows) + ["j"] * len(columns)
    return te.compute((*batch, *rows, *columns), element, name, names)
