"""A sum of products restated as a padded batch of matrix products. For a convolution, an implicit GEMM."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.expr import all_of, cast, const, load, op
from tilewright.ir.index import Index, Var, ceil_div, index, product, size
from tilewright.ir.node import Expr, substitute
from tilewright.ir.stage import Stage, Tensor, as_half, factors
from tilewright.schedule.digits import Point, digits_of
from tilewright.schedule.nest import Nest, fresh_name
from tilewright.schedule.plan import Plan
from tilewright.schedule.refusal import refuse
from tilewright.schedule.restaging import preceded


def restate(
    plan: Plan, stage: str, rows: Sequence[str], columns: Sequence[str], multiples: Sequence[int]
) -> tuple[Plan, tuple[str, str, str]]:
    nest = plan.nests[stage]
    if not (reduction := nest.stage.reduction) or not factors(nest.stage):
        refuse(f"{stage!r} is not a sum of products of two terms.")
    if nest.stored_at is not None or nest.place or any(loop.kind != "serial" for loop in nest.loops):
        refuse(f"the loops of {stage!r} would be replaced, and it is already scheduled. Restate it first.")
    if any(map(nest.reduces, (*rows, *columns))) or any(axis.size == 0 for axis in nest.axes.values()):
        refuse("rows and columns are spatial loops, and no axis may be empty.")
    roles = {name: "m" if name in rows else "n" if name in columns else "b" for name in nest.order}
    roles |= {name: "k" for name in nest.order if nest.reduces(name)}
    groups = {role: tuple(name for name in nest.order if roles[name] == role) for role in "bmnk"}
    extents = nest.extents()
    true = {role: product(extents[name] for name in loops) for role, loops in groups.items()}
    padded = {role: size(ceil_div(true[role], n) * n) for role, n in zip("bmnk", (1, *multiples))}

    def axes_at(values: dict[str, Var]) -> dict[Expr, Expr]:
        point = Point(nest, {}, {}, frozenset())
        for role, loops in groups.items():
            for name, digit in digits_of(values[role], loops, extents).items():
                point = point.enter(name, digit)
        # The guard of a reduction that may be empty is part of `is_real`.
        for tail in (limit for limit in point.limits if limit.extent is extents[limit.loop]):
            refuse(f"the split of {tail.loop} has a tail. Only exact splits can be restated.")
        return point.axes

    def variables() -> dict[str, Var]:
        return {role: Var(role, n) for role, n in padded.items()}

    def is_real(axes: Sequence[Var]) -> Expr:
        counts = true | {"k": product(axis.size for axis in reduction.axes)}
        return all_of([op("lt", axis, index(counts[axis.name])) for axis in axes])

    def new_stage(suffix: str, axes: Sequence[Var], value: Expr) -> Stage:
        shape = tuple(axis.size for axis in axes)
        return Stage(
            (Tensor(fresh_name(f"{stage}.{suffix}", plan.tensors), shape, value.dtype),), (*axes,), (value,)
        )

    def operand(suffix: str, factor: Expr, own: str) -> Stage | None:
        at = variables() | {role: Var(role, true[role]) for role in "mn" if role not in own}
        # Total loads stay safe in the padding, where a digit runs past its axis.
        value = substitute(as_half(factor) or factor, axes_at(at))
        if any(at[role] in value.free for role in "mn" if role not in own):
            return None
        axes = [at[role] for role in own]
        return new_stage(suffix, axes, op("select", is_real(axes), value, const(0, value.dtype)))

    pairs = [
        (operand("left", a, "bmk"), operand("right", b, "bkn"))
        for a, b in (factors(nest.stage), factors(nest.stage)[::-1])
    ]
    left, right = next((pair for pair in pairs if all(pair)), (None, None))
    if not left or not right:
        refuse("one factor must not depend on the columns, and the other not on the rows.")

    (total,), at = reduction.totals, variables()
    reads = [load(x.outputs[0], [at[axis.name] for axis in x.axes]) for x in (left, right)]
    term = op("mul", *(cast(read, total.dtype) for read in reads))
    sums = new_stage("product", [at[role] for role in "bmn"], total)
    sums = replace(sums, reduction=replace(reduction, axes=(at["k"],), terms=(term,)))

    at = variables()
    spatial = tuple(at[role] for role in "bmn")
    values = {**axes_at(at), total: load(sums.outputs[0], spatial)}
    epilogue = Stage(nest.stage.outputs, spatial, tuple(substitute(v, values) for v in nest.stage.values))
    stored_at = tuple(x for axis in nest.stage.axes if isinstance(x := values[axis], Index))
    changed = replace(Nest.of(epilogue), stored_at=stored_at, stored_if=is_real(spatial))
    for new in (left, right, sums):
        plan, _ = preceded(plan, stage, Nest.of(new), changed, "global")
    return plan, (left.outputs[0].name, right.outputs[0].name, sums.outputs[0].name)
