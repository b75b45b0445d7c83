"""Top-k, sorting and non-maximum suppression: a heap finds the first few, and a radix sort orders all.

Equal values keep the order of their indices, and NaN counts as greater than every number.
"""

from collections.abc import Callable
from typing import TypeAlias

from tilewright import te
from tilewright.ir.expr import FALSE, FLOATS, FP16_TYPES, TRUE, itemsize
from tilewright.ir.index import Size, minimum, size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term, reinterpreted, shifted
from tilewright.ops.arguments import checked_axis, replaced, without
from tilewright.ops.procedures import Steps, updated

Order: TypeAlias = Callable[[Term, Term], Term]
_LEVELS = 32  # steps for each index that goes through a heap, roughly
_PASSES = 2048  # steps of a radix sort of no elements
_FEW = 64  # a heap is quicker than sorting everything if only one in so many is wanted
_ALWAYS_FEW = 16
_SHORT = 10  # values for each byte of a key, up to which insertion is quicker
_FIELDS = 5  # of a box: its low corner, its high corner and its area


class _Heap:
    """The indices in `slot(0)` to `slot(count - 1)`, of which none is `above` the one at the top."""

    def __init__(self, p: Steps, slot: Callable[[Operand], Term], count: Size, above: Order) -> None:
        self.p, self.slot, self.above = p, slot, above
        self.count = p.variable(te.const(count, "int64"), "count")
        with p.loop(count // 2) as step:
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

    def sort(self) -> None:
        """Leave the slots in order, with the top one last."""
        with self.p.as_long_as(self.count > 1):
            top = self.p.variable(self.slot(0), "top")
            self.p.set(self.count, self.count - 1)
            self.sink(0, self.slot(self.count))
            self.p.set(self.slot(self.count), top)


class _RadixSort:
    """Puts `count` indices in order of their values, a byte at a time, or by insertion if they are few."""

    def __init__(self, p: Steps, most: Size, count: Term | None = None) -> None:
        self.p, self.most, self.count = p, most, count
        self._indices, self._keys = (p.scratch([2, most], "int64", name) for name in ("indices", "keys"))
        self._starts = p.scratch([256], "int64", "starts")

    def slot(self, place: Operand) -> Term:
        """Holds an index. Fill these first."""
        return self._indices(0, place)

    def sort(self, value: Callable[[Term], Term], descending: bool = False) -> None:
        """Equal values keep their order."""
        p = self.p
        with p.loop(self.most, self.count) as i:
            key, nbytes, sign = _ordered_bits(value(self.slot(i)))
            p.set(self._keys(0, i), ~key if descending else key)
        is_short = (te.const(self.most, "int64") if self.count is None else self.count) <= _SHORT * nbytes
        with p.when(is_short):
            self._insert()
        with p.when(~is_short):
            self._distribute(nbytes, sign)

    def _insert(self) -> None:
        p, indices, keys = self.p, self._indices, self._keys
        with p.loop(self.most, self.count) as i:
            key, index, hole = (
                p.variable(keys(0, i), "key"),
                p.variable(indices(0, i), "index"),
                p.variable(i, "hole"),
            )
            with p.as_long_as((hole > 0) & (keys(0, hole - 1) > key)):
                p.set(keys(0, hole), keys(0, hole - 1))
                p.set(indices(0, hole), indices(0, hole - 1))
                p.set(hole, hole - 1)
            p.set(keys(0, hole), key)
            p.set(indices(0, hole), index)

    def _distribute(self, nbytes: int, sign: int) -> None:
        p, indices, keys, starts = self.p, self._indices, self._keys, self._starts
        with p.loop(self.most, self.count) as i:
            p.set(keys(0, i), keys(0, i) ^ sign)
        with p.loop(nbytes) as step:
            side = step % 2
            with p.loop(256) as digit:
                p.set(starts(digit), 0)
            with p.loop(self.most, self.count) as i:
                p.set(starts(keys(side, i) & 255), starts(keys(side, i) & 255) + 1)
            total = p.variable(0, "total")
            with p.loop(256) as digit:
                p.set(total, total + starts(digit))
                p.set(starts(digit), total - starts(digit))
            with p.loop(self.most, self.count) as i:
                key = p.variable(keys(side, i), "key")
                place = p.variable(starts(key & 255), "place")
                p.set(starts(key & 255), place + 1)
                p.set(keys(1 - side, place), shifted("shr", key, 8))
                p.set(indices(1 - side, place), indices(side, i))


def _ordered_bits(x: Term) -> tuple[Term, int, int]:
    """An int64 in the order of the values, how many of its bytes count, and the sign bit among those."""
    if x.dtype in FLOATS:
        x = x.astype("float32") if x.dtype in FP16_TYPES else x
        whole = f"int{8 * itemsize(x.dtype)}"
        bits, most = reinterpreted(abs(x), whole), te.limits(whole)[1]
        x = te.select(x == x, te.select(x < 0, -bits, bits), most)
    nbytes = max(itemsize(x.dtype), 2)  # an even number, so that the indices end on the side they began
    sign = -(2 ** (8 * nbytes - 1))
    if x.dtype == "uint64":
        return x.astype("int64") ^ sign, nbytes, sign
    return x.astype("int64"), nbytes, sign if x.dtype.startswith("int") else 0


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
        is_few = (te.const(k * _FEW, "int64") < n) | (te.const(k, "int64") <= _ALWAYS_FEW)
        if is_few.expr is not FALSE:
            with p.when(is_few):
                _select_by_heap(p, value, slot, n, k, largest)
        if is_few.expr is not TRUE:
            with p.when(~is_few):
                order = _RadixSort(p, size(minimum(n, k * _FEW)))
                with p.loop(order.most) as place:
                    p.set(order.slot(place), place)
                order.sort(value, descending=largest)
                with p.loop(k) as place:
                    p.set(slot(place), order.slot(place))

    shape, lines = replaced(x.shape, axis, k), without(x.shape, [axis])
    return updated(shape, lambda *at: at[axis], lines, steps, n + k * _LEVELS + _PASSES, "top_indices")


def _select_by_heap(
    p: Steps,
    value: Callable[[Operand], Term],
    slot: Callable[[Operand], Term],
    n: Size,
    k: Size,
    largest: bool,
) -> None:
    """The slots start as the first k indices."""
    before = _by_value(value, largest)
    heap = _Heap(p, slot, k, lambda i, j: before(j, i))
    worst = p.variable(value(slot(0)), "worst")
    with p.loop(n - k) as step:
        new = value(step + k)
        with p.when(_less(worst, new) if largest else _less(new, worst)):
            heap.sink(0, step + k)
            p.set(worst, value(slot(0)))
    heap.sort()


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

        if width != 1:  # a comparison ends at the first column that differs
            return _Heap(p, lambda i: out[i], rows, after).sort()
        order = _RadixSort(p, rows)
        with p.loop(rows) as place:
            p.set(order.slot(place), place)
        order.sort(lambda row: x[row, 0])
        with p.loop(rows) as place:
            p.set(out[place], order.slot(place))

    return updated((rows,), lambda i: i, (), steps, rows * _LEVELS + _PASSES, "sort_rows")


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
        count, kept = p.variable(0, "candidates"), p.variable(0, "kept")
        order, chosen = _RadixSort(p, n, count), p.scratch([most, _FIELDS], fields.dtype, "chosen")
        with p.loop(n) as i:
            p.set(order.slot(count), i)
            qualifies = 1 if floor is None else (scores[batch, label, i] > floor[()]).astype("int64")
            p.set(count, count + qualifies)
        order.sort(lambda i: scores[batch, label, i], descending=True)
        tried = p.variable(0, "tried")
        with p.as_long_as((tried < count) & (kept < te.minimum(limit[()], most))):
            best = p.variable(order.slot(tried), "best")
            p.set(tried, tried + 1)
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

    return updated(
        (*scores.shape[:2], most), lambda *at: -1, scores.shape[:2], steps, n * 64 + _PASSES, "kept_boxes"
    )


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
