"""Loads and stores at one point of a nest, each with no more of a predicate than it needs."""

from collections.abc import Sequence

from tilewright.ir.bounds import never_negative, within
from tilewright.ir.expr import Load, all_of, const, in_range, op
from tilewright.ir.index import Index
from tilewright.ir.loops import access
from tilewright.ir.node import Expr, rewriter, substitute
from tilewright.ir.stage import Tensor, is_inside
from tilewright.schedule import Plan
from tilewright.schedule.digits import Limit, Point


def read(plan: Plan, point: Point, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Expressions over a stage's axes, as expressions over the loops with every load made safe."""
    axes = point.axes

    def rule(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and isinstance(expr.array, Tensor)):
            return expr
        inside = _needs_no_fill(plan, expr, expr.array)
        masks = []
        for limit in point.limits:
            overrun = point.nest.roots[limit.loop]
            moved = [(d, substitute(at, axes)) for d, at in enumerate(expr.indices) if at.free & overrun]
            if not all(_has_storage(plan, expr.array, d, at) for d, at in moved):
                masks.append(limit.condition)
        return op("select", inside, access(expr.array, expr.indices, all_of([inside, *masks])), expr.outside)

    visit, memo = rewriter(rule), dict[Expr, Expr]()
    return tuple(substitute(visit(expr), axes, memo) for expr in exprs)


def targets(plan: Plan, point: Point) -> tuple[Expr, ...]:
    """The elements that the stage defines at this point."""
    stage, axes = point.nest.stage, point.axes
    element = stage.axes if point.nest.stored_at is None else point.nest.stored_at
    indices = [at for x in element if isinstance(at := substitute(x, axes), Index)]
    limits = [limit for limit in point.limits if not point.nest.reduces(limit.loop)]
    if point.nest.stored_at is not None:  # a step past the end may name any element
        counts = all_of([substitute(point.nest.stored_if, axes), *(limit.condition for limit in limits)])
        return tuple(access(tensor, indices, counts) for tensor in stage.outputs)
    return tuple(
        access(
            tensor, indices, all_of([x.condition for x in limits if not _spills(plan, tensor, indices, x)])
        )
        for tensor in stage.outputs
    )


def _needs_no_fill(plan: Plan, load: Load, tensor: Tensor) -> Expr:
    """Where memory holds the load's value: inside the tensor, or in a border of the right fill."""
    layout = plan.layout(tensor)
    if not layout.border or const(layout.fill, load.dtype) is not load.outside:
        return is_inside(load)
    spans = [(layout.margins(d), n) for d, n in enumerate(tensor.shape)]
    return all_of([in_range(at, -before, n + after) for at, ((before, after), n) in zip(load.indices, spans)])


def _has_storage(plan: Plan, tensor: Tensor, axis: int, at: Expr) -> bool:
    """Whether reading there is harmless even in a step that does not count."""
    assert isinstance(at, Index)
    if tensor not in (*plan.kernel.inputs, *plan.kernel.outputs):
        return never_negative(at)  # a stage's storage reaches as far as anything reads
    layout = plan.layout(tensor)
    return within(at, -layout.margins(axis)[0], layout.capacity(axis, tensor.shape[axis]))


def _spills(plan: Plan, tensor: Tensor, indices: Sequence[Index], limit: Limit) -> bool:
    """Whether every step that breaks the limit would store into spare room, and nowhere else."""
    if tensor not in plan.kernel.outputs:
        return limit.tail == "pad"
    layout = plan.layout(tensor)
    return any(
        at - n is limit.value - limit.extent
        and not any(layout.margins(axis))
        and within(at, 0, layout.capacity(axis, n))
        for axis, (at, n) in enumerate(zip(indices, tensor.shape))
    )
