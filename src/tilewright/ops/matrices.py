"""Matrix products, and the parts of determinants."""

from collections.abc import Sequence

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import broadcast_point, broadcast_shape, check_symbols_agree, of_tensors
from tilewright.ops.reductions import best_position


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
        first = f"{a.shape} transposed" if transpose_a else a.shape
        second = f"{b.shape} transposed" if transpose_b else b.shape
        raise ExpressionError(
            f"cannot multiply matrices of shapes {first} and {second}. "
            "The first needs a column for each row of the second."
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


# Steps of Gaussian elimination on the square matrices in the last two axes.


def pivot_rows(x: Tensor) -> Tensor:
    """The row whose first element is the largest."""
    row = te.reduce_axis(x.shape[-2], "row")
    return te.compute(
        x.shape[:-2], lambda *at: best_position(abs(x[(*at, row, 0)]), row, (row,)), "pivot_rows"
    )


def pivots(x: Tensor, rows: Tensor) -> Tensor:
    """The first element of those rows, negated where moving the row to the top takes a swap."""

    def element(*at: Term) -> Term:
        pivot = x[(*at, rows[at], 0)]
        return te.select(rows[at] == 0, pivot, -pivot)

    return te.compute(rows.shape, element, "pivots")


def eliminate(x: Tensor, rows: Tensor) -> Tensor:
    """What is left, a row and a column smaller, once those rows have cleared the first column."""

    def element(*at: Term) -> Term:
        outer, i, j = at[:-2], at[-2] + 1, at[-1] + 1
        top = rows[outer]
        row, pivot = te.select(i == top, 0, i), x[(*outer, top, 0)]
        factor = te.select(pivot == 0, 0, x[(*outer, row, 0)] / pivot)
        return x[(*outer, row, j)] - factor * x[(*outer, top, j)]

    return te.compute((*x.shape[:-2], x.shape[-2] - 1, x.shape[-1] - 1), element, "eliminate")
