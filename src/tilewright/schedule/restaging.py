"""The primitives that add, remove or move stages, as functions from one plan to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.ir.expr import TRUE, Load, all_of, cast, const, load, op
from tilewright.ir.index import Var, ceil_div, index, index_at, product, size
from tilewright.ir.loops import Scope
from tilewright.ir.node import Expr, rewriter, substitute
from tilewright.ir.stage import Role, Stage, Tensor, factors, is_aligned, is_inside, narrowed
from tilewright.schedule.nest import Fuse, Loop, Nest, Point, Split, digits_of, fresh_name
from tilewright.schedule.plan import Plan, Storage, refuse


def inline(plan: Plan, stage: str) -> Plan:
    producer = plan.nests[stage].stage
    if plan.is_output(stage):
        refuse(f"{stage!r} is an output, so it must be stored. Only stages between others can be inlined.")
    _check_own_axes(plan, stage)
    nests = {name: nest for name, nest in plan.nests.items() if name != stage}
    for name in plan.consumers(stage):
        nest = nests[name]
        axes, reads = dict(nest.axes), [x for x in nest.stage.loads if x.array in producer.outputs]
        if producer.reduction:
            _check_no_procedure(plan, name)
            if nest.stage.reduction or len({x.indices for x in reads}) > 1 or is_inside(reads[0]) is not TRUE:
                refuse(
                    f"{stage!r} is a reduction, and {name!r} reduces too, reads several of its elements "
                    "or reads past its edge. Use compute_at."
                )
            for axis in producer.reduce_axes:
                axes[fresh_name(axis.name, [*axes, *nest.roots])] = axis
        loops = (*nest.loops, *(Loop(axis) for axis in axes if axis not in nest.axes))
        nests[name] = replace(nest, stage=nest.stage.inlining(producer), axes=axes, loops=loops)
    return replace(plan, nests=nests)


def cache_read(plan: Plan, stage: str, source: Tensor, scope: Scope) -> tuple[Plan, str]:
    copy = _cache_of(plan, source)
    axes = tuple(Var(f"i{d}", n) for d, n in enumerate(source.shape))
    nest = plan.nests[stage]

    def redirect(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.array is source:
            return load(copy, expr.indices, expr.outside)
        return expr

    reader = replace(nest, stage=nest.stage.map(rewriter(redirect)))
    copying = Stage((copy,), axes, (load(source, axes),), role=Role.COPY)
    return _preceded(plan, stage, Nest.of(copying), reader, scope)


def cache_write(plan: Plan, stage: str, scope: Scope) -> tuple[Plan, str]:
    _check_own_axes(plan, stage)
    nest = plan.nests[stage]
    outputs = nest.stage.outputs
    caches = tuple(_cache_of(plan, output) for output in outputs)
    axes = tuple(Var(name, axis.size) for name, axis in zip(nest.axes, nest.stage.axes))
    copy = Nest.of(Stage(outputs, axes, tuple(load(cache, axes) for cache in caches)))
    writer = replace(nest, stage=replace(nest.stage, outputs=caches))
    plan = _reattached(plan, stage, caches[0].name, nest.order)
    return _preceded(plan, stage, writer, replace(copy, place=nest.place), scope)


def rfactor(plan: Plan, stage: str, loop: str, position: int) -> tuple[Plan, str]:
    nest = plan.nests[stage]
    reduction, spatial = nest.stage.reduction, nest.stage.axes
    digits = [name for name in nest.order if nest.reduces(name)]
    if not reduction or loop not in digits:
        refuse(f"only a reduction loop can be factored. {stage!r} has: {', '.join(digits) or 'none'}.")
    if not (isinstance(position, int) and 0 <= position <= len(spatial)):
        refuse(f"the new axis goes at a position from 0 to {len(spatial)}.")
    if marked := [x.name for x in nest.loops if x.name in digits and x.kind != "serial"]:
        refuse(f"{marked[0]} is already marked, and would move to the new stage. Factor first.")

    guarded = tuple(replace(r, tail="guard") if isinstance(r, Split) else r for r in nest.relations)
    point = Point(replace(nest, relations=guarded), {}, {}, frozenset())
    variables = {name: Var(name, point.extents[name]) for name in digits}
    for name, var in variables.items():
        point = point.enter(name, var)
    own = [Var(name, axis.size) for name, axis in zip(nest.axes, spatial)]
    values: dict[Expr, Expr] = {**point.axes, **dict(zip(spatial, own))}
    counts = all_of([limit.condition for limit in point.limits])
    terms = tuple(
        op("select", counts, substitute(term, values), identity)
        for term, identity in zip(reduction.terms, reduction.reducer.identity)
    )
    kept = variables.pop(loop)
    own.insert(position, kept)
    shape = tuple(axis.size for axis in own)
    partials = tuple(
        Tensor(fresh_name(f"{stage}.partial{slot or ''}", plan.tensors), shape, term.dtype)
        for slot, term in enumerate(terms)
    )
    first = Stage(partials, tuple(own), terms)
    if variables:
        rest = replace(reduction, axes=tuple(variables.values()), terms=terms)
        first = replace(first, values=reduction.totals, reduction=rest)

    across = Var(loop, kept.size)
    reads = tuple(load(partial, [*spatial[:position], across, *spatial[position:]]) for partial in partials)
    second = replace(
        nest,
        stage=replace(nest.stage, reduction=replace(reduction, axes=(across,), terms=reads)),
        axes={**dict(zip(nest.axes, spatial)), loop: across},
        loops=tuple(x for x in nest.loops if x.name == loop or x.name not in digits),
        relations=_spatial_relations(nest),
    )
    return _preceded(plan, stage, Nest.of(first), second, "global")


def reverse_compute_at(plan: Plan, stage: str, producer: str, loop: str) -> Plan:
    """The consumer takes over the outer loops, and the producer is computed at the last of them."""
    _check_own_axes(plan, producer)
    _check_own_axes(plan, stage)
    nest, source = plan.nests[stage], plan.nests[producer]
    reads = [x for x in nest.stage.loads if x.array in source.stage.outputs]
    if not reads or nest.stage.reduction or not all(is_aligned(x, nest.stage.axes) for x in reads):
        refuse(
            f"{stage!r} must be elementwise over {producer!r}. "
            f"Otherwise tile {stage!r} itself, and use compute_at({producer!r}, {stage!r}, ...)."
        )
    if nest.relations or nest.prefetches or any(x.kind != "serial" for x in nest.loops):
        refuse(f"the loops of {stage!r} would be replaced, and it is already scheduled. Move it first.")
    if source.ceded or source.place not in (None, nest.place):
        refuse(f"{producer!r} is already placed. Move its consumer first.")
    outer = source.order[: source.order.index(loop) + 1]
    if any(map(source.reduces, outer)):
        legal = source.order[: next(p for p, name in enumerate(source.order) if source.reduces(name))]
        refuse(
            f"the sums of {producer!r} are not finished at {loop}. Legal loops: {', '.join(legal) or 'none'}."
        )
    inner = [Loop(name) for name in source.order[len(outer) :] if not source.reduces(name)]
    relations = tuple(
        replace(r, tail="mask") if isinstance(r, Split) and r.tail == "pad" else r
        for r in _spatial_relations(source)
    )
    plan = _reattached(plan, producer, stage, outer)
    # Over a single step's region, the producer's own outer loops run once.
    consumer = replace(
        nest,
        axes=dict(zip(source.axes, nest.stage.axes)),
        loops=(*source.loops[: len(outer)], *inner),
        relations=relations,
        ceded=(),
    )
    loops = (*map(Loop, outer), *source.loops[len(outer) :])
    attached = replace(source, loops=loops, place=(stage, loop), ceded=tuple(outer))
    return replace(plan, nests={**plan.nests, stage: consumer, producer: attached})


def _check_no_procedure(plan: Plan, stage: str) -> None:
    if plan.nests[stage].stage.procedure:
        refuse(f"{stage!r} ends in a procedure, whose loops are fixed. It stays a stage of its own.")


def _check_own_axes(plan: Plan, stage: str) -> None:
    _check_no_procedure(plan, stage)
    if plan.nests[stage].stored_at is not None:
        refuse(f"as_matmul has replaced the axes of {stage!r}. Schedule its product instead.")


def _spatial_relations(nest: Nest) -> tuple[Split | Fuse, ...]:
    return tuple(r for r in nest.relations if not nest.reduces(r.parent if isinstance(r, Split) else r.fused))


def _cache_of(plan: Plan, tensor: Tensor) -> Tensor:
    return Tensor(fresh_name(f"{plan.names[tensor]}.cache", plan.tensors), tensor.shape, tensor.dtype)


def _reattached(plan: Plan, old: str, new: str, loops: Sequence[str]) -> Plan:
    """Stages that were computed at those loops of `old` follow them to `new`."""
    moved = {
        name: replace(nest, place=(new, nest.place[1]))
        for name, nest in plan.nests.items()
        if nest.place and nest.place[0] == old and nest.place[1] in loops
    }
    return replace(plan, nests={**plan.nests, **moved})


def _preceded(plan: Plan, stage: str, new: Nest, changed: Nest, scope: Scope) -> tuple[Plan, str]:
    """The plan with a new stage just ahead of one that has changed to read it, and the new one's name."""
    outputs = new.stage.outputs
    nests: dict[str, Nest] = {}
    for name, nest in plan.nests.items():
        nests |= {outputs[0].name: new, name: changed} if name == stage else {name: nest}
    tensors: Mapping[str, Tensor] = {**plan.tensors, **{tensor.name: tensor for tensor in outputs}}
    storage = {**plan.storage, outputs[0]: Storage(scope)}
    return replace(plan, nests=nests, tensors=tensors, storage=storage), outputs[0].name


def as_matmul(
    plan: Plan, stage: str, rows: Sequence[str], columns: Sequence[str], multiples: Sequence[int]
) -> tuple[Plan, tuple[str, str, str]]:
    """A sum of products as a padded batch of matrix products. For a convolution, that is an implicit GEMM."""
    nest = plan.nests[stage]
    reduction = nest.stage.reduction
    if not reduction or not factors(nest.stage):
        refuse(f"{stage!r} is not a sum of products of two terms.")
    if nest.stored_at is not None or nest.place or any(loop.kind != "serial" for loop in nest.loops):
        refuse(f"the loops of {stage!r} would be replaced, and it is already scheduled. Restate it first.")
    if any(map(nest.reduces, (*rows, *columns))) or any(axis.size == 0 for axis in nest.axes.values()):
        refuse("rows and columns are spatial loops, and no axis may be empty.")
    roles = {name: "k" if nest.reduces(name) else "b" for name in nest.order}
    roles |= dict.fromkeys(columns, "n") | dict.fromkeys(rows, "m")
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
        name, shape = fresh_name(f"{stage}.{suffix}", plan.tensors), tuple(axis.size for axis in axes)
        return Stage((Tensor(name, shape, value.dtype),), tuple(axes), (value,))

    def operand(suffix: str, factor: Expr, own: str) -> Stage | None:
        at = variables() | {role: Var(role, true[role]) for role in "mn" if role not in own}
        # Total loads stay safe in the padding, where a digit runs past its axis.
        value = substitute(narrowed(factor), axes_at(at))
        if any(at[role] in value.free for role in "mn" if role not in own):
            return None
        axes = [at[role] for role in own]
        return new_stage(suffix, axes, op("select", is_real(axes), value, const(0, value.dtype)))

    orders = factors(nest.stage), factors(nest.stage)[::-1]
    pairs = [(operand("left", a, "bmk"), operand("right", b, "bkn")) for a, b in orders]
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
    stored_at = tuple(index_at(axis, values) for axis in nest.stage.axes)
    changed = replace(Nest.of(epilogue), stored_at=stored_at, stored_if=is_real(spatial))
    for new in (left, right, sums):
        plan, _ = _preceded(plan, stage, Nest.of(new), changed, "global")
    return plan, (left.outputs[0].name, right.outputs[0].name, sums.outputs[0].name)
