"""Non-maximum suppression: of boxes that overlap, keep the one with the best score."""

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.procedures import Steps, updated
from tilewright.ops.sorting import Heap, by_value

_FIELDS = 5  # of a box: its low corner, its high corner and its area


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
            p.set(
                count, count + (1 if floor is None else (scores[batch, label, i] > floor[()]).astype("int64"))
            )
        heap = Heap(p, slot, n, count, by_value(lambda i: scores[batch, label, i], descending=True))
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
