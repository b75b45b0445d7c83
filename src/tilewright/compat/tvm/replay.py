"""Give a draft's directives to a native schedule: shapes, then inlining, then placements, then marks."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from tilewright import te
from tilewright.compat.tvm.draft import Draft, Place
from tilewright.compat.tvm.gaps import warn
from tilewright.errors import InputError, ScheduleError
from tilewright.ir.index import Index, Size, minimum
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Allocate, statements
from tilewright.ir.stage import Tensor
from tilewright.lower import lower
from tilewright.schedule import Plan, Schedule
from tilewright.schedule.legality import MOST_COPIES, MOST_LANES

T = TypeVar("T")
Marks: TypeAlias = Mapping[Place, tuple[str, ...]]
Rooms: TypeAlias = Mapping[str, Sequence[Size]]  # for each placed stage, the shape of its storage

_LANES = 32  # of each vector that an overlong vectorized loop is cut into
_MOST_SUMS = 256  # that a GPU's thread keeps in registers


def replay(draft: Draft, arguments: Sequence[Tensor]) -> Schedule:
    """The schedule of a kernel with these arguments, in this order."""
    s, names = _shape(draft, _with_storage(draft, arguments))
    scheduled = [step.names[0] for step in draft.steps if step.primitive in ("split", "fuse", "reorder")]
    scheduled += [*(stage for stage, _ in (*draft.marks, *draft.unroll_limits)), *draft.alignments]
    for stage in dict.fromkeys(scheduled):
        if names[stage] not in s.plan.nests:
            warn(f"{stage!r} is inlined and has no loops, so the directives for them have no effect.")
    places, marks = _places(draft, names), _renamed(draft.marks, names, s.plan)
    limits, rooms = _renamed(draft.unroll_limits, names, s.plan), _rooms(s, places, marks)
    for stage, alignment in draft.alignments.items():
        if names[stage] in s.plan.nests:
            _align(s, names[stage], rooms, *alignment)
    if draft.binds:
        for (stage, _), limit in limits.items():
            s.auto_unroll(stage, limit)
        limits = dict.fromkeys(_register_tiles(s.plan), _MOST_SUMS)
    for place, limit in limits.items():
        marks = _auto_unrolled(s.plan, place, limit, marks, places, rooms) | marks
    fitted = {}
    for (stage, loop), mark in marks.items():
        marked = _as_vector(s, stage, loop, rooms) if mark == ("vectorize",) else loop
        fitted[stage, marked] = mark
        places = {guest: (stage, marked) if at == (stage, loop) else at for guest, at in places.items()}
    _finish(s, places, fitted)
    return s


def placed_extents(draft: Draft, arguments: Sequence[Tensor], stage: str) -> dict[str, Index]:
    """The extents of a stage's loops where it is computed."""
    if stage not in draft.places:
        return draft.nest(stage).extents()
    s, names = _shape(draft, arguments)
    rooms = _rooms(s, _places(draft, names), _renamed(draft.marks, names, s.plan))
    return _extents(s.plan, names[stage], rooms)


def _places(draft: Draft, names: Mapping[str, str]) -> dict[str, Place]:
    return {names[guest]: (names[host], loop) for guest, (host, loop) in draft.places.items()}


def _renamed(by_place: Mapping[Place, T], names: Mapping[str, str], plan: Plan) -> dict[Place, T]:
    """Under the schedule's own names, and without the stages that it has inlined."""
    return {(names[stage], loop): x for (stage, loop), x in by_place.items() if names[stage] in plan.nests}


def _with_storage(draft: Draft, arguments: Sequence[Tensor]) -> list[Tensor]:
    """A native output is computed whole at the root, so an argument that is not gets a twin that is."""
    moved = [draft.original.nests.get(stage) for stage in (*draft.places, *draft.inlined)]
    stages = {nest.stage for nest in moved if nest}
    found = list(arguments)
    for position, tensor in enumerate(arguments):
        if tensor.stage in stages and tensor not in draft.original.kernel.outputs:
            warn(
                f"{tensor.name!r} is inlined or computed inside another stage, and is also an argument. "
                "It is computed a second time to fill the argument; leave it out of the list to save that."
            )
            found[position] = _twin(tensor)
    return found


def _twin(tensor: Tensor) -> Tensor:
    assert tensor.stage
    twin = te.placeholder(tensor.shape, tensor.dtype, f"{tensor.name}.whole")
    value = tensor.stage.values[tensor.stage.outputs.index(tensor)]
    twin.stage = replace(tensor.stage, outputs=(twin,), values=(value,))
    return twin


def _shape(draft: Draft, arguments: Sequence[Tensor]) -> tuple[Schedule, dict[str, str]]:
    """The schedule with its loops shaped, and its name for each of the draft's."""
    s = Schedule(arguments)
    if unused := [name for name, tensor in draft.original.tensors.items() if tensor not in s.plan.names]:
        raise InputError(
            f"the schedule has {', '.join(unused)}, which no argument needs. List its outputs too."
        )
    names = {name: s.plan.names[tensor] for name, tensor in draft.original.tensors.items()}
    for step in draft.steps:
        step = replace(step, names=tuple(names[name] for name in step.names))
        result = step.apply(s)
        if step.made:
            names[step.made] = result
    for stage in draft.shaped.plan.nests:
        if stage in draft.inlined:
            s.compute_inline(names[stage])
    return s, names


def _finish(s: Schedule, places: Mapping[str, Place], marks: Marks) -> None:
    """Consumers are placed first: a stage can go only where all its consumers already are."""
    for stage in reversed(list(s.plan.nests)):
        if stage in places:
            s.compute_at(stage, *places[stage])
    for (stage, loop), mark in marks.items():
        getattr(s, mark[0])(stage, loop, *mark[1:])


def _rooms(s: Schedule, places: Mapping[str, Place], marks: Marks) -> Rooms:
    """Read off the storage that lowering gives each placed stage. Bindings count: a block shares a box."""
    if not places:
        return {}
    placed = copy.copy(s)
    _finish(placed, places, {place: mark for place, mark in marks.items() if mark[0] == "bind"})
    rooms: dict[str, Sequence[Size]] = {}
    for statement in statements(lower(placed.plan, shared_stages(placed.plan)).body):
        if isinstance(statement, Allocate) and statement.buffer.name in places:
            rooms.setdefault(statement.buffer.name, statement.buffer.shape)
    return rooms


def shared_stages(plan: Plan) -> list[str]:
    return [
        name
        for name, nest in plan.nests.items()
        if nest.place and (plan.stored(name).scope == "shared" or any(x.kind == "thread" for x in nest.loops))
    ]


def _extents(plan: Plan, stage: str, rooms: Rooms) -> dict[str, Index]:
    nest = plan.nests[stage]
    box = {name: minimum(n, axis.size) for (name, axis), n in zip(nest.axes.items(), rooms.get(stage, ()))}
    return nest.sized(box).extents(box)


def _align(s: Schedule, stage: str, rooms: Rooms, axis: int, factor: int, offset: int) -> None:
    """Lengthen an axis's stride until it leaves `offset` when divided by `factor`."""
    for tensor in s.plan.nests[stage].stage.outputs:
        plain = Layout.plain(tensor.rank)
        stride = plain.strides(rooms.get(stage, tensor.shape))[axis]
        if not isinstance(stride, int):
            raise ScheduleError(f"{stage!r} has the symbolic stride {stride}, so it cannot be aligned.")
        s.set_layout(tensor, replace(plain, skew=(axis, (offset - stride) % factor)))


def _register_tiles(plan: Plan) -> Iterator[Place]:
    """Where each reduction's inner spatial loops start. GPU scripts expect to have them unrolled."""
    for stage, nest in plan.nests.items():
        last = max((n for n, loop in enumerate(nest.order) if nest.reduces(loop)), default=len(nest.order))
        yield from ((stage, loop) for loop in nest.order[last + 1 : last + 2])


def _as_vector(s: Schedule, stage: str, loop: str, rooms: Rooms) -> str:
    """The loop to vectorize, once it has the extent and the position that native rules ask for."""
    if _extents(s.plan, stage, rooms)[loop].range[1] > MOST_LANES:
        loop = s.split(stage, loop, _LANES)[1]
    if s.loops(stage)[-1] != loop:
        # TVM runs the loops inside a vectorized one on whole vectors, which is this order.
        s.reorder(stage, *(name for name in s.loops(stage) if name != loop), loop)
    return loop


def _auto_unrolled(
    plan: Plan,
    start: Place,
    limit: int,
    marks: Marks,
    places: Mapping[str, Place],
    rooms: Rooms,
) -> dict[Place, tuple[str, ...]]:
    """The innermost loops from `start` in that take at most `limit` steps together."""
    stage, order = start[0], plan.nests[start[0]].order
    loops = [(stage, loop) for loop in order[order.index(start[1]) :]]
    found: dict[Place, tuple[str, ...]] = {}
    for guest, place in places.items():
        if place in loops and plan.nests[guest].order:
            found |= _auto_unrolled(plan, (guest, plan.nests[guest].order[0]), limit, marks, places, rooms)
    steps = 1.0
    for place in reversed(loops):
        mark = marks.get(place, ("unroll",))
        if mark != ("vectorize",):
            steps *= _extents(plan, place[0], rooms)[place[1]].range[1]
            if mark != ("unroll",) or steps > min(limit, MOST_COPIES) or place in places.values():
                break
            found[place] = mark
    return found
