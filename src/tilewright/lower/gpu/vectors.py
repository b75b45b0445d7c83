"""Accesses by offset, and vector loops as single statements that move up to 16 bytes at a time."""

from collections.abc import Callable, Sequence

from tilewright.ir import loops
from tilewright.ir.expr import Op, all_of, cast, conjuncts, const, itemsize, lane, op, pack, whole_vector
from tilewright.ir.index import Var, index, is_aligned_run, known
from tilewright.ir.loops import Access, Block, For, Statement, Store
from tilewright.ir.node import Expr, rewriter, substitute, walk

WIDEST = 16  # bytes
_PACKED = ("float32", "float16", "bfloat16", "int32", "int8", "uint8")
_MOST_JAMMED = 16  # stores


def flattened(block: Block) -> Block:
    def rule(expr: Expr) -> Expr:
        match expr:
            # One that is flat already comes here again if the casts around it have just cancelled.
            case Access() if len(expr.indices) == len(loops.buffer_of(expr).strides):
                return loops.access(expr.array, [loops.buffer_of(expr).offset(expr.indices)], expr.predicate)
            case Op(name="select", args=(condition, value, other)) if other is const(0, expr.dtype):
                return _zero_unless(condition, value) or expr
            case Op(name="word"):
                return _word(expr.args)
        return expr

    return loops.map_expressions(block, rewriter(rule))


def _word(parts: Sequence[Expr]) -> Expr:
    """A dot product's operand, which is one load if its bytes lie side by side."""
    first, step = parts[0], Var("lane", len(parts))
    if isinstance(first, Access) and loops.buffer_of(first).scope != "local":
        element = loops.access(first.array, [first.indices[0] + step], first.predicate)
        is_run = all(part is _at(step, n)(element) for n, part in enumerate(parts))
        if is_run and (run := _run(element, step, 0, len(parts))):
            return run
    return pack(parts)


def _zero_unless(condition: Expr, value: Expr) -> Expr | None:
    match value:
        case Access():
            both = all_of([*conjuncts(condition), *conjuncts(value.predicate)])
            return loops.access(value.array, value.indices, both)
        case Op(name="cast", args=(inner,)) if (read := _zero_unless(condition, inner)) is not None:
            return cast(read, value.dtype)
    return None


def vectorised(block: Block) -> Block:
    def merged(statement: Statement) -> Block:
        match statement:
            case For(var, body, "vector"):
                return tuple(_all_lanes(var, store) for store in body)
            case For(var, (Store() as store,), "unrolled") if _worth_jamming(var, store):
                copies = [loops.map_expressions((store,), _at(var, n))[0] for n in range(known(var.size))]
                stores = [copy for copy in copies if isinstance(copy, Store)]
                return (Store(sum((s.targets for s in stores), ()), sum((s.values for s in stores), ())),)
        return (statement,)

    return loops.map_statements(block, merged)


def _at(var: Var, step: int, given: dict[Expr, Expr] | None = None) -> Callable[[Expr], Expr]:
    memo = dict(given or {})
    return lambda expr: substitute(expr, {var: index(step)}, memo)


def _worth_jamming(var: Var, store: Store) -> bool:
    """Unroll-and-jam: as one statement, the steps share a transform's work, and load before any stores."""
    written = {loops.buffer_of(target) for target in store.targets}
    found = list(walk(store.values))
    reads = [x for x in found if isinstance(x, Access)]
    if any(x.array in written for x in reads):
        return False
    if any(isinstance(x, Op) and x.name == "mux" and var in x.args[0].free for x in found):
        return True
    loads = any(loops.buffer_of(x).scope == "global" for x in reads if var in x.free)
    few = len(store.targets) * known(var.size) <= _MOST_JAMMED
    return loads and few and all(buffer.scope == "global" for buffer in written)


def _all_lanes(var: Var, store: Statement) -> Store:
    assert isinstance(store, Store)
    runs = {x: found for x in loops.accesses((store,)) if var in x.free and (found := _runs(x, var))}
    widths = {x: known(var.size) // len(found) for x, found in runs.items()}
    lanes = []
    for step in range(known(var.size)):
        given: dict[Expr, Expr] = {x: lane(runs[x][step // n], step % n) for x, n in widths.items()}
        lanes.append(_at(var, step, given))
    pairs: list[tuple[Expr, Expr]] = []
    for target, value in zip(store.targets, store.values):
        values = [at(value) for at in lanes]
        if isinstance(target, Access) and target in runs:
            n = len(lanes) // len(runs[target])
            pairs += [(run, _packed(values[i * n : i * n + n])) for i, run in enumerate(runs[target])]
        else:
            pairs += zip((at(target) for at in lanes), values)
    return Store(*map(tuple, zip(*pairs)))


def _packed(values: Sequence[Expr]) -> Expr:
    """Lanes that all select by one condition, as padding does, are selected as a whole."""
    if all(isinstance(x, Op) and x.name == "select" and x.args[0] is values[0].args[0] for x in values):
        return op("select", values[0].args[0], *(_packed([x.args[arm] for x in values]) for arm in (1, 2)))
    return pack(values)


def _runs(element: Access, var: Var) -> list[Access]:
    """The widest aligned accesses that together are all the lanes of one, if there are any."""
    if element.dtype not in _PACKED or loops.buffer_of(element).scope == "local":
        return []
    width, lanes = WIDEST // itemsize(element.dtype), known(var.size)
    while width > 1 and width * itemsize(element.dtype) >= 4:
        if lanes % width == 0:
            found = [_run(element, var, start, width) for start in range(0, lanes, width)]
            if all(found):
                return [run for run in found if run]
        width //= 2
    return []


def _run(element: Access, var: Var, start: int, width: int) -> Access | None:
    step = Var("lane", width)
    moved = substitute(element, {var: step + start})
    assert isinstance(moved, Access)
    first, predicate = moved.indices[0] - step, moved.predicate
    if step in predicate.free:
        predicate = rewriter(lambda expr: whole_vector(expr, step))(predicate)
    if step in predicate.free or not is_aligned_run(moved.indices[0], step):
        return None
    return Access.intern(f"{element.dtype}x{width}", (predicate, first), array=element.array)
