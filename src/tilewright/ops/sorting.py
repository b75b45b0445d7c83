"""Top-k, sorting and non-maximum suppression, each with a binary heap of indices.

Equal values keep the order of their indices, and NaN counts as greater than every number.
"""

from collections.abc import Callable
from typing import TypeAlias

from tilewright import te
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term
from tilewright.ops.arguments import checked_axis, replaced, without
from tilewright.ops.procedures import Steps, updated

Order: TypeAlias = Callable[[Term, Term], Term]
_LEVELS = 32  # steps for each index that goes through a heap, roughly
_FIELDS = 5  # of a box: its low corner, its high corner and its area


class _Heap:
    """The indices in `slot(0)` to `slot(count - 1)`, of which none is `above` the one at the top."""

    def __init__(
        self, p: Steps, slot: Callable[[Operand], Term], most: Size, count: Term, above: Order
    ) -> None:
        self.p, self.slot, self.most, self.above = p, slot, most, above
        self.count = p.variable(count, "count")
        with p.loop(most, self.count // 2) as step:
            parent = self.count // 2 - 1 - step
            self.sink(parent, slot(parent))

    def sink(self, position: Operand, value: Term) -> None:
        """Put an index in place of the one at `position`, and move it down to where it belongs."""
        p, slot = self.p, self.slot
        item, hole, going = p.variable(value, "item"), p.variable(position, "hole"), p.variable(True, "going")
        with p.as_long_as(going & (2 * hole + 1 < self.count)):
            left, right = 2 * hole + 1, te.minimum(2 * hole + 2, self.count - 1)
            child = p.variable(te.select(self.above(slot(right), slot(left)), right, left), "child")
            p.set(going, self.above(slot(child), item))
            with p.when(going):
                p.set(slot(hole), slot(child))
                p.set(hole, child)
        p.set(slot(hole), item)

    def pop(self) -> Term:
        top = self.p.variable(self.slot(0), "top")
        self.p.set(self.count, self.count - 1)
        self.sink(0, self.slot(self.count))
        return top

    def sort(self) -> None:
        """Leave the slots in order, with the top one last."""
        with self.p.as_long_as(self.count > 1):
            top = self.pop()
            self.p.set(self.slot(self.count), top)


def _less(a: Term, b: Term) -> Term:
    if a.dtype == "bool":
        return ~a & b
    return (a < b) | ((a == a) & (b != b)) if a.dtype in FLOATS else a < b


def _by_value(value: Callable[[Term], Term], descending: bool) -> Order:
    """Whether one index comes before another."""

    def before(i: Term, j: Term) -> Term:
        a, b = (value(j), value(i)) if descending else (value(i), value(j))
        return _less(a, b) | (~_less(b, a) & (i < j))

    return before


def top_indices(x: Tensor, *, k: Size, axis: int, largest: bool) -> Tensor:
    """The indices of the `k` largest or smallest elements along an axis, in order. It takes n log k steps."""
    axis = checked_axis(axis, x.rank)
    n = x.shape[axis]

    def steps(p: Steps, out: Tensor, *line: Term) -> None:
        def along(tensor: Tensor) -> Callable[[Operand], Term]:
            return lambda i: tensor[(*line[:axis], i, *line[axis:])]

        value, slot = along(x), along(out)
        before = _by_value(value, largest)
        heap = _Heap(p, slot, k, te.const(k, "int64"), lambda i, j: before(j, i))
        worst = p.variable(value(slot(0)), "worst")
        with p.loop(n - k) as step:
            new = value(step + k)
            with p.when(_less(worst, new) if largest else _less(new, worst)):
                heap.sink(0, step + k)
                p.set(worst, value(slot(0)))
        heap.sort()

    shape, lines = replaced(x.shape, axis, k), without(x.shape, [axis])
    return updated(shape, lambda *at: at[axis], lines, steps, n + k * _LEVELS, "top_indices")


def sort_rows(x: Tensor) -> Tensor:
    """The indices of a matrix's rows, in the order of a dictionary."""
    rows, width = x.shape

    def steps(p: Steps, out: Tensor) -> None:
        def after(i: Term, j: Term) -> Term:
            column = p.variable(0, "column")
            a, b = x[i, column], x[j, column]
            with p.as_long_as((column < width - 1) & ~_less(a, b) & ~_less(b, a)):
                p.set(column, column + 1)
            return _by_value(lambda row: x[row, column], descending=False)(j, i)

        _Heap(p, lambda i: out[i], rows, te.const(rows, "int64"), after).sort()

    return updated((rows,), lambda i: i, (), steps, rows * _LEVELS, "sort_rows")


def starts_a_run(x: Tensor) -> Tensor:
    """For each row of a matrix, whether it differs from the one before."""
    column = te.reduce_axis(x.shape[1], "column")

    def element(i: Term) -> Term:
        a, b = x[i, column], x.padded((i - 1, column), 0)
        (differs,) = te.reduce(lambda u, v: [u[0] | v[0]], [False], [_less(a, b) | _less(b, a)], column)
        return differs | (i == 0)

    return te.compute(x.shape[:1], element, "starts_a_run")


def run_lengths(starts: Tensor, *, end: Size) -> Tensor:
    """How far it is from each start to the next, or from the last to `end`."""
    (count,) = starts.shape
    return te.compute(
        starts.shape, lambda i: te.select(i + 1 < count, starts[i + 1], end) - starts[i], "run_lengths"
    )


# Non-maximum suppression: of boxes that overlap, keep the one with the best score.


def box_fields(boxes: Tensor, *, centred: bool) -> Tensor:
    """From (batch, box, 4), which holds a centre and the sizes, or else any two opposite corners."""

    def element(batch: Term, box: Term, field: Term) -> Term:
        pairs = [(boxes[batch, box, d], boxes[batch, box, d + 2]) for d in range(2)]
        low = [a - b / 2 if centred else te.minimum(a, b) for a, b in pairs]
        high = [a + b / 2 if centred else te.maximum(a, b) for a, b in pairs]
        return te.mux(field, [*low, *high, (high[0] - low[0]) * (high[1] - low[1])])

    return te.compute((*boxes.shape[:2], _FIELDS), element, "box_fields")


def kept_boxes(
    fields: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor | None = None, *, most: Size
) -> Tensor:
    """For each (batch, class), the boxes that stay, best first, and then -1 up to the length `most`.

    At most `limit` stay, each with a score above `floor`, and no two with an IoU above `overlap`.
    """
    n = scores.shape[2]

    def steps(p: Steps, out: Tensor, batch: Term, label: Term) -> None:
        slot, chosen = p.scratch([n], "int64", "heap"), p.scratch([most, _FIELDS], fields.dtype, "chosen")
        count, kept = p.variable(0, "candidates"), p.variable(0, "kept")
        with p.loop(n) as i:
            p.set(slot(count), i)
            qualifies = 1 if floor is None else (scores[batch, label, i] > floor[()]).astype("int64")
            p.set(count, count + qualifies)
        heap = _Heap(p, slot, n, count, _by_value(lambda i: scores[batch, label, i], descending=True))
        with p.as_long_as((heap.count > 0) & (kept < te.minimum(limit[()], most))):
            best = heap.pop()
            box = [p.variable(fields[batch, best, field], "box") for field in range(_FIELDS)]
            other = p.variable(0, "other")
            hidden = _overlaps(box, [chosen(other, field) for field in range(_FIELDS)], overlap[()])
            with p.as_long_as((other < kept) & ~hidden):
                p.set(other, other + 1)
            with p.when(other == kept):
                for field, value in enumerate(box):
                    p.set(chosen(kept, field), value)
                p.set(out[batch, label, kept], best)
                p.set(kept, kept + 1)

    return updated((*scores.shape[:2], most), lambda *at: -1, scores.shape[:2], steps, n * 64, "kept_boxes")


def triples(kept: Tensor, places: Tensor) -> Tensor:
    """A row (batch, class, box) for each column (batch, class, rank) of `places`."""

    def element(i: Term, column: Term) -> Term:
        batch, label = places[0, i], places[1, i]
        return te.mux(column, [batch, label, kept[batch, label, places[2, i]]])

    return te.compute((places.shape[1], 3), element, "triples")


def _overlaps(a: list[Term], b: list[Term], threshold: Term) -> Term:
    height, width = (_lesser(a[d + 2], b[d + 2]) - _greater(a[d], b[d]) for d in range(2))
    shared = _greater(_greater(height, te.const(0, height.dtype)) * width, te.const(0, width.dtype))
    return (shared > 0) & (shared / (a[4] + b[4] - shared) > threshold)


def _lesser(a: Term, b: Term) -> Term:
    """One instruction, unlike `minimum`. A box with NaN has no area, so it overlaps nothing either way."""
    return te.select(a < b, a, b)


def _greater(a: Term, b: Term) -> Term:
    return te.select(b < a, a, b)
