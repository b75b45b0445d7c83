"""Adjacent elements as one value. Its type, such as "float32x4", can also be that of an access."""

from collections.abc import Sequence

from tilewright.ir.expr import Op, itemsize, op
from tilewright.ir.index import Index, Var, index, known
from tilewright.ir.node import Expr


class Pack(Expr):
    """Its arguments side by side."""

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return pack(args)


class Lane(Expr):
    """One element of a packed value."""

    number: int

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return lane(args[0], self.number)


def lane(packed: Expr, number: int) -> Expr:
    return Lane.intern(lanes_of(packed.dtype)[0], (packed,), number=number)


def pack(values: Sequence[Expr]) -> Expr:
    dtype, first = f"{values[0].dtype}x{len(values)}", values[0]
    if isinstance(first, Lane) and first.args[0].dtype == dtype:
        whole = first.args[0]
        if all(value is lane(whole, number) for number, value in enumerate(values)):
            return whole
    return Pack.intern(dtype, tuple(values))


def lanes_of(dtype: str) -> tuple[str, int]:
    """A type's element type, and how many of those it packs."""
    element, _, count = dtype.partition("x")
    return element, int(count or 1)


def bytes_of(dtype: str) -> int:
    element, count = lanes_of(dtype)
    return itemsize(element) * count


def is_aligned_run(offset: Index, var: Var) -> bool:
    """Whether the steps of `var` are at adjacent offsets, from a multiple of their number."""
    first, width = offset - var, known(var.size)
    return var not in first.free and not any(n % width for n in (first.offset, *first.terms.values()))


def whole_vector(expr: Expr, var: Var) -> Expr:
    """A rewrite rule: a bound that all the steps of `var` pass or fail together, as one test."""
    if isinstance(expr, Op) and expr.name in ("lt", "le") and var in expr.free:
        low, high = expr.args
        if isinstance(low, Index) and isinstance(high, Index):
            vectors = (high - low - (expr.name == "lt")) // var.size
            if var not in vectors.free:
                return op("le", index(0), vectors)
    return expr
