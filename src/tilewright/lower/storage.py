"""Where tensors are kept: the box of a stage that is needed, its buffer, and stored borders."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import reduce

from tilewright.ir.bounds import highest, lowest, never_negative
from tilewright.ir.expr import Array, conjuncts, const, op
from tilewright.ir.index import Index, Size, Var, index, maximum, minimum, product, size
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Block, Buffer, For, Scope, Store, access, accesses, map_expressions
from tilewright.ir.node import Expr, rewriter
from tilewright.schedule.plan import Storage

_WORTH_SHARING = 32768  # elements of a buffer, below which one thread fills its border
_FILL_LANES = 16


@dataclass(frozen=True)
class Span:
    """Along one axis: `count` elements from `start` are computed, and `room` are allocated."""

    start: Index
    count: Index
    room: Size


@dataclass(frozen=True)
class Home:
    """A buffer that holds a box of a tensor, starting at `origin`."""

    buffer: Buffer
    layout: Layout
    origin: Sequence[Size]

    @staticmethod
    def of(
        name: str, dtype: str, layout: Layout, spans: Sequence[Span], storage: Storage | None = None
    ) -> "Home":
        shape = [span.room for span in spans]
        measures = layout.strides(shape), layout.elements(shape)
        buffer = Buffer(name, layout.extents(shape), dtype, *measures, **asdict(storage or Storage()))
        return Home(buffer, layout, [span.start for span in spans])


def whole(shape: Sequence[Size]) -> list[Span]:
    return [Span(index(0), index(n), n) for n in shape]


def scratch(name: str, dtype: str, shape: Sequence[Size], scope: Scope) -> Buffer:
    return Home.of(name, dtype, Layout.plain(len(shape)), whole(shape), Storage(scope)).buffer


def needed_box(tensors: Sequence[Array], users: Block, scope: Container[Var]) -> list[Span] | None:
    """The box that covers every access in `users`, with the variables in `scope` held still."""
    found = [x for x in accesses(users) if x.array in tensors]
    if not found:
        return None
    spans = []
    for axis, extent in enumerate(tensors[0].shape):
        indices = dict.fromkeys(x.indices[axis] for x in found)
        start = maximum(reduce(minimum, [lowest(at, scope) for at in indices]), 0)
        # A read that is tested against the end needs no room beyond it.
        untested = {
            x.indices[axis]
            for x in found
            if op("lt", x.indices[axis], index(extent)) not in conjuncts(x.predicate)
        }
        ends = [
            highest(at, scope) if at in untested else _clipped(highest(at, scope), extent) for at in indices
        ]
        last = reduce(maximum, ends)
        room = maximum(minimum(_most(last - start), _most(last)) + 1, 1)
        if room.terms and math.isfinite(room.range[1]):  # a GPU, or a stack, needs a fixed size
            room = index(int(room.range[1]))
        count = _clipped(last, extent) - start + 1
        count = count if count.constant else minimum(count, minimum(room, extent))
        spans.append(Span(start, count, size(room)))
    return spans


def _clipped(last: Index, extent: Size) -> Index:
    return last if never_negative(extent - 1 - last) else minimum(last, extent - 1)


def _most(value: Index) -> Index:
    bound = highest(value)
    return bound if math.isinf(value.range[1]) else minimum(bound, int(value.range[1]))


def settle(block: Block, homes: Mapping[Array, Home]) -> Block:
    """Turn accesses to tensors, by logical index, into accesses to their buffers."""

    def rule(expr: Expr) -> Expr:
        if not (isinstance(expr, Access) and (home := homes.get(expr.array))):
            return expr
        local = [at - start for at, start in zip(expr.indices, home.origin)]
        return access(home.buffer, home.layout.position(local), expr.predicate)

    return map_expressions(block, rewriter(rule))


def fill_border(home: Home) -> Block:
    """Write a buffer's border. The arena is reused, so its producer does this on every run."""
    buffer, layout = home.buffer, home.layout
    edged = [p for p, (axis, _) in enumerate(layout.digits) if any(layout.margins(axis))]
    if not edged or 0 in buffer.shape:
        return ()
    plane = Var("plane", product(buffer.shape[: edged[0]]))
    leading = [plane // product(buffer.shape[p + 1 : edged[0]]) % buffer.shape[p] for p in range(edged[0])]
    strips: list[For] = []
    spans = [(index(0), extent) for extent in buffer.shape]
    for position in edged:
        (before, after), extent = layout.margins(layout.digits[position][0]), buffer.shape[position]
        for start, count in ((index(0), before), (index(extent) - after, after)):
            if count:
                spans[position] = start, count
                strips.append(_fill(buffer, leading, spans[edged[0] :], const(layout.fill, buffer.dtype)))
        spans[position] = index(before), extent - before - after
    shared = index(buffer.elements).range[1] > _WORTH_SHARING and plane.range[1] > 0
    return (For(plane, tuple(strips), "parallel" if shared else "serial"),)


def _fill(buffer: Buffer, leading: list[Index], spans: Sequence[tuple[Index, Size]], value: Expr) -> For:
    loops = [Var(f"edge{d}", count) for d, (_, count) in enumerate(spans)]
    target = access(buffer, [*leading, *(start + var for (start, _), var in zip(spans, loops))])
    lanes = loops[-1].size
    vector = isinstance(lanes, int) and 1 < lanes <= _FILL_LANES
    loop = For(loops[-1], (Store((target,), (value,)),), "vector" if vector else "serial")
    for var in loops[-2::-1]:
        loop = For(var, (loop,))
    return loop
