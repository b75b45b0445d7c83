"""Running totals along an axis, and the positions of the true elements of a mask."""

from collections.abc import Callable

from tilewright import te
from tilewright.ir.index import Size, maximum, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import checked_axis, replaced, without
from tilewright.ops.procedures import Steps, updated
from tilewright.ops.transcendental import log1p


def _log_add_exp(a: Term, b: Term) -> Term:
    high = te.maximum(a, b)
    return te.select(abs(high) == float("inf"), high, high + log1p(te.exp(te.minimum(a, b) - high)))


_MERGES: dict[str, tuple[Callable[[Term, Term], Term], float]] = {
    "sum": (lambda a, b: a + b, 0),
    "product": (lambda a, b: a * b, 1),
    "log_sum_exp": (_log_add_exp, float("-inf")),
}


def scan(
    x: Tensor, *, axis: int, kind: str = "sum", exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Each element merged with all before it, in order. An `exclusive` total leaves the element out."""
    axis = checked_axis(axis, x.rank)
    (merge, identity), n, direction = _MERGES[kind], x.shape[axis], -1 if reverse else 1

    def start(*at: Term) -> Term:
        return x.padded(replaced(at, axis, at[axis] - direction * exclusive), identity)

    def steps(p: Steps, out: Tensor, *line: Term) -> None:
        with p.loop(size(maximum(n - 1, 0))) as step:
            i = n - 2 - step if reverse else step + 1
            here, last = (out[(*line[:axis], at, *line[axis:])] for at in (i, i - direction))
            p.set(here, merge(last, here))

    return updated(x.shape, start, without(x.shape, [axis]), steps, n, "scan")


def count_true(mask: Tensor) -> Tensor:
    i = te.reduce_axis(mask.shape[0], "i")
    return te.compute((), lambda: te.sum(mask[i].astype("int64"), over=i), "count_true")


def true_positions(mask: Tensor, *, count: Size) -> Tensor:
    """Where the first `count` true elements of a vector are."""

    def steps(p: Steps, out: Tensor) -> None:
        found = p.variable(0, "found")
        with p.loop(mask.shape[0]) as i, p.when(found < count):
            p.set(out[found], i)  # kept only if it counts, which spares a branch on the data
            p.set(found, found + mask[i].astype("int64"))

    return updated((count,), lambda i: 0, (), steps, mask.shape[0], "true_positions")


def unravel(positions: Tensor, *, shape: tuple[Size, ...]) -> Tensor:
    """Row `d` has the index along axis `d` of each position in a row-major tensor."""

    def element(axis: Term, i: Term) -> Term:
        rest, digits = positions[i], []
        for n in shape[:0:-1]:
            digits.append(rest % n)
            rest = rest // n
        return te.mux(axis, [rest, *digits[::-1]])

    return te.compute((len(shape), *positions.shape), element, "unravel")
