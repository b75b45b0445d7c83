"""A script's directives, kept so that they can be given to a native schedule in an order that it accepts.

A native primitive is checked at once, while TVM lets a script vectorize before it reorders, or place a
stage before it splits the consumer. So only the directives that shape loops are applied as they come. That
names the loops and catches most mistakes on their own line. Marks and placements wait for `replay`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from tilewright import InputError, Layout, Schedule, ScheduleError, UnsupportedError, te
from tilewright.compat.tvm.native import (
    MOST_COPIES,
    MOST_LANES,
    Allocate,
    Index,
    Nest,
    Plan,
    Size,
    Tensor,
    lower,
    minimum,
    statements,
    warn,
)

Place: TypeAlias = tuple[str, str]  # a stage and one of its loops

_THREADS = {f"{level}Idx.{axis}": f"{level}.{axis}" for level in ("block", "thread") for axis in "xyz"}
_THREADS |= dict.fromkeys(("vthread", "vthread.x", "vthread.y", "vthread.z", "cthread"), "vthread")


@dataclass(frozen=True)
class Directive:
    """A native primitive. Its `names` are of stages and tensors, which another schedule may number anew."""

    primitive: str
    names: tuple[str, ...]
    arguments: tuple[Any, ...] = ()
    made: str = ""  # the stage that it adds

    def apply(self, s: Schedule) -> Any:
        result = getattr(s, self.primitive)(*self.names, *self.arguments)
        if self.primitive == "reverse_compute_at":
            s.compute_root(self.names[1])  # until the end, so that its consumer's loops can still change
        return result


class Draft:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.shaped = Schedule(tensors)
        self.original = self.shaped.plan
        self.steps: list[Directive] = []
        self.marks: dict[Place, tuple[str, ...]] = {}  # a primitive and its other arguments
        self.places: dict[str, Place] = {}
        self.inlined: set[str] = set()
        self.unroll_limits: dict[Place, int] = {}
        self.alignments: dict[str, tuple[int, int, int]] = {}  # an axis, and its stride's factor and offset
        self.moves: list[dict[Place, Place]] = []  # loops that changed stage, so that handles can follow
        self.hidden: set[Place] = set()  # loops of one step, which TVM would have dropped

    @property
    def is_blank(self) -> bool:
        return not (
            self.steps or self.marks or self.places or self.inlined or self.unroll_limits or self.alignments
        )

    @property
    def binds(self) -> bool:
        return any(mark[0] == "bind" for mark in self.marks.values())

    def copy(self) -> Draft:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def nest(self, stage: str) -> Nest:
        if stage not in self.shaped.plan.nests:
            stages = ", ".join(self.shaped.plan.nests)
            raise ScheduleError(
                f"{stage!r} has no loops: it is an input, or inlined. The stages are: {stages}."
            )
        return self.shaped.plan.nests[stage]

    def split(self, stage: str, loop: str, factor: int | None, parts: int | None = None) -> tuple[str, str]:
        self._check_unmarked(stage, [loop])
        arguments = (loop, factor) if parts is None else (loop, None, "guard", parts)
        outer, inner = self._do(Directive("split", (stage,), arguments))
        self._carry({(stage, loop): (stage, inner)}, {(stage, loop): (stage, outer)})
        return outer, inner

    def split_into(self, stage: str, loop: str, parts: int) -> tuple[str, str]:
        extent = self.nest(stage).extents()[self._present(stage, loop)[1]]
        if parts < 1:
            raise ScheduleError(f"cannot split {loop} of {stage!r} into {parts} parts. Ask for 1 or more.")
        if not extent.terms:
            return self.split(stage, loop, None, parts)
        warn(
            f"{loop} of {stage!r} has the symbolic extent {extent}, and a split's factor is a constant. "
            f"So its {parts} parts take elements in turn, where TVM's take runs of them."
        )
        within, part = self.split(stage, loop, parts)
        self.reorder(stage, [part, within])
        return part, within

    def fuse(self, stage: str, loops: Sequence[str]) -> str:
        if len(loops) == 1:
            return self._present(stage, loops[0])[1]
        self._check_unmarked(stage, loops)
        fused: str = self._do(Directive("fuse", (stage,), tuple(loops)))
        self._carry({(stage, loops[-1]): (stage, fused)}, {(stage, loops[0]): (stage, fused)})
        return fused

    def reorder(self, stage: str, loops: Sequence[str]) -> None:
        self._do(Directive("reorder", (stage,), tuple(loops)))

    def cache_read(self, stage: str, tensor: str, scope: str) -> str:
        return self._add(Directive("cache_read", (stage, tensor), (_scope(scope),)))

    def cache_write(self, stage: str, scope: str) -> str:
        loops = self.nest(stage).order
        cache = self._add(Directive("cache_write", (stage,), (_scope(scope),)))
        self._move(loops, stage, cache)
        return cache

    def set_scope(self, stage: str, scope: str) -> None:
        self._do(Directive("set_scope", (stage,), (_scope(scope),)))

    def double_buffer(self, stage: str) -> None:
        self._do(Directive("double_buffer", (stage,)))

    def storage_align(self, stage: str, axis: int, factor: int, offset: int) -> None:
        if not 0 <= axis < len(self.nest(stage).stage.axes) or factor < 1:
            raise ScheduleError(f"storage_align takes a spatial axis of {stage!r}, and a factor from 1 up.")
        if stage in self.alignments and self.alignments[stage][0] != axis:
            raise UnsupportedError(f"one axis of {stage!r} is already aligned, and only one can be.")
        self.alignments[stage] = axis, factor, offset

    def rfactor(self, stage: str, loop: str, axis: int) -> str:
        nest = self.nest(stage)
        if axis < 0:
            axis += len(nest.stage.axes) + 1
        self._check_unmarked(stage, [name for name in nest.order if nest.reduces(name)])
        return self._add(Directive("rfactor", (stage,), (loop, axis)))

    def reverse_compute_at(self, stage: str, producer: str, loop: str) -> None:
        if producer in self.places:
            raise ScheduleError(f"{producer!r} is already placed. Move its consumer {stage!r} first.")
        loops = self.nest(producer).order
        self._do(Directive("reverse_compute_at", (stage, producer), (loop,)))
        ceded = loops[: loops.index(loop) + 1]
        self._move(ceded, producer, stage)
        self.hidden |= {(producer, name) for name in ceded}
        self.places[producer] = stage, loop

    def inline_now(self, stage: str) -> None:
        self._do(Directive("compute_inline", (stage,)))
        self.places.pop(stage, None)

    def inline(self, stage: str) -> None:
        self.compute_root(stage)
        self.inlined.add(stage)

    def compute_at(self, stage: str, parent: str, loop: str) -> None:
        place = self._present(parent, loop)
        self.compute_root(stage)
        self.places[stage] = place

    def compute_root(self, stage: str) -> None:
        self.nest(stage)
        self.places.pop(stage, None)
        self.inlined.discard(stage)

    def mark(self, stage: str, loop: str, *primitive: str) -> None:
        if self.marks.get(self._present(stage, loop)) != primitive:
            self._check_unmarked(stage, [loop])
        self.marks[stage, loop] = primitive

    def bind(self, stage: str, loop: str, thread: str) -> None:
        if thread not in _THREADS:
            raise UnsupportedError(f"cannot bind a loop to {thread!r}. Choose from: {', '.join(_THREADS)}.")
        self.mark(stage, loop, "bind", _THREADS[thread])

    def pragma(self, stage: str, loop: str, key: str, value: Any) -> None:
        place = self._present(stage, loop)
        if key == "auto_unroll_max_step":
            self.unroll_limits[place] = int(value)
        elif key != "unroll_explicit":
            raise UnsupportedError(
                f"the pragma {key!r} is not supported. Only auto_unroll_max_step and unroll_explicit are."
            )
        elif not value and not self.binds:  # a GPU's own compiler unrolls either way
            warn("unroll_explicit=0 changes nothing: Tilewright always writes an unrolled loop out in full.")

    def _do(self, step: Directive) -> Any:
        result = step.apply(self.shaped)
        self.steps.append(step)
        return result

    def _add(self, step: Directive) -> str:
        made: str = step.apply(self.shaped)
        self.steps.append(replace(step, made=made))
        return made

    def _present(self, stage: str, loop: str) -> Place:
        if loop not in (order := self.nest(stage).order):
            raise ScheduleError(
                f"{stage!r} has no loop {loop}: it was split, fused or moved. It has: {', '.join(order)}."
            )
        return stage, loop

    def _check_unmarked(self, stage: str, loops: Sequence[str]) -> None:
        for loop in loops:
            if mark := self.marks.get((stage, loop)):
                raise ScheduleError(
                    f"{loop} of {stage!r} already has {mark[0]}(). Split and fuse first, and mark it once."
                )

    def _move(self, loops: Sequence[str], source: str, target: str) -> None:
        change = {(source, loop): (target, loop) for loop in loops}
        self.moves.append(change)
        self.marks = {change.get(place, place): mark for place, mark in self.marks.items()}
        self.hidden = {change.get(place, place) for place in self.hidden}
        self._carry(change, change)

    def _carry(self, attached: dict[Place, Place], limits: dict[Place, Place]) -> None:
        """Move attached stages and unroll limits from replaced loops to their successors."""
        self.places = {stage: attached.get(place, place) for stage, place in self.places.items()}
        self.unroll_limits = {limits.get(place, place): n for place, n in self.unroll_limits.items()}


def _scope(scope: str) -> str:
    """Whether shared memory is sized at the launch is for each dialect to decide."""
    return "shared" if scope == "shared.dyn" else scope


# Give a draft's directives to a native schedule: shapes, then inlining, then placements, then marks.


T = TypeVar("T")
Marks: TypeAlias = Mapping[Place, tuple[str, ...]]
Regions: TypeAlias = Mapping[str, Sequence[Size]]  # for each placed stage, the shape of its storage

_LANES = 32  # of each vector that an overlong vectorized loop is cut into
_MOST_ACCUMULATORS = 256  # that a GPU's thread keeps in registers


def replay(draft: Draft, arguments: Sequence[Tensor]) -> Schedule:
    """The schedule of a kernel with these arguments, in this order."""
    s, names = _shape(draft, _with_storage(draft, arguments))
    scheduled = [step.names[0] for step in draft.steps if step.primitive in ("split", "fuse", "reorder")]
    scheduled += [*(stage for stage, _ in (*draft.marks, *draft.unroll_limits)), *draft.alignments]
    for stage in dict.fromkeys(scheduled):
        if names[stage] not in s.plan.nests:
            warn(f"{stage!r} is inlined and has no loops, so the directives for them have no effect.")
    places, marks = _places(draft, names), _renamed(draft.marks, names, s.plan)
    limits, regions = _renamed(draft.unroll_limits, names, s.plan), _regions(s, places, marks)
    for stage, alignment in draft.alignments.items():
        if names[stage] in s.plan.nests:
            _align(s, names[stage], regions, *alignment)
    if draft.binds:
        for (stage, _), limit in limits.items():
            s.auto_unroll(stage, limit)
        limits = dict.fromkeys(_microkernel_loops(s.plan), _MOST_ACCUMULATORS)
    for place, limit in limits.items():
        marks = _auto_unrolled(s.plan, place, limit, marks, places, regions) | marks
    fitted = {}
    for (stage, loop), mark in marks.items():
        marked = _as_vector(s, stage, loop, regions) if mark == ("vectorize",) else loop
        fitted[stage, marked] = mark
        places = {child: (stage, marked) if at == (stage, loop) else at for child, at in places.items()}
    _finish(s, places, fitted)
    return s


def placed_extents(draft: Draft, arguments: Sequence[Tensor], stage: str) -> dict[str, Index]:
    """The extents of a stage's loops where it is computed."""
    if stage not in draft.places:
        return draft.nest(stage).extents()
    s, names = _shape(draft, arguments)
    regions = _regions(s, _places(draft, names), _renamed(draft.marks, names, s.plan))
    return _extents(s.plan, names[stage], regions)


def _places(draft: Draft, names: Mapping[str, str]) -> dict[str, Place]:
    return {names[stage]: (names[parent], loop) for stage, (parent, loop) in draft.places.items()}


def _renamed(by_place: Mapping[Place, T], names: Mapping[str, str], plan: Plan) -> dict[Place, T]:
    """Under the schedule's own names, and without the stages that it has inlined."""
    return {(names[stage], loop): x for (stage, loop), x in by_place.items() if names[stage] in plan.nests}


def _with_storage(draft: Draft, arguments: Sequence[Tensor]) -> list[Tensor]:
    """A native output is computed whole, at the root. An inlined or placed argument gets a twin for that."""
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


def _regions(s: Schedule, places: Mapping[str, Place], marks: Marks) -> Regions:
    """The storage that lowering gives each placed stage. Bindings matter, since threads share a region."""
    if not places:
        return {}
    placed = copy.copy(s)
    _finish(placed, places, {place: mark for place, mark in marks.items() if mark[0] == "bind"})
    regions: dict[str, Sequence[Size]] = {}
    for statement in statements(lower(placed.plan, shared_stages(placed.plan)).body):
        if isinstance(statement, Allocate) and statement.buffer.name in places:
            regions.setdefault(statement.buffer.name, statement.buffer.shape)
    return regions


def shared_stages(plan: Plan) -> list[str]:
    return [
        name
        for name, nest in plan.nests.items()
        if nest.place and (plan.stored(name).scope == "shared" or any(x.kind == "thread" for x in nest.loops))
    ]


def _extents(plan: Plan, stage: str, regions: Regions) -> dict[str, Index]:
    nest = plan.nests[stage]
    sizes = {
        name: minimum(n, axis.size) for (name, axis), n in zip(nest.axes.items(), regions.get(stage, ()))
    }
    return nest.sized(sizes).extents(sizes)


def _align(s: Schedule, stage: str, regions: Regions, axis: int, factor: int, offset: int) -> None:
    """Lengthen an axis's stride until it leaves `offset` when divided by `factor`."""
    for tensor in s.plan.nests[stage].stage.outputs:
        plain = Layout.plain(tensor.rank)
        stride = plain.strides(regions.get(stage, tensor.shape))[axis]
        if not isinstance(stride, int):
            raise ScheduleError(f"{stage!r} has the symbolic stride {stride}, so it cannot be aligned.")
        s.set_layout(tensor, replace(plain, skew=(axis, (offset - stride) % factor)))


def _microkernel_loops(plan: Plan) -> Iterator[Place]:
    """Where each reduction's inner spatial loops start. GPU scripts expect to have them unrolled."""
    for stage, nest in plan.nests.items():
        last = max((n for n, loop in enumerate(nest.order) if nest.reduces(loop)), default=len(nest.order))
        yield from ((stage, loop) for loop in nest.order[last + 1 : last + 2])


def _as_vector(s: Schedule, stage: str, loop: str, regions: Regions) -> str:
    """The loop to vectorize, once it has the extent and the position that native rules ask for."""
    if _extents(s.plan, stage, regions)[loop].range[1] > MOST_LANES:
        loop = s.split(stage, loop, _LANES)[1]
    if s.loops(stage)[-1] != loop:
        # TVM runs the loops inside a vectorized one on whole vectors, which is this order.
        s.reorder(stage, *(name for name in s.loops(stage) if name != loop), loop)
    return loop


def _auto_unrolled(
    plan: Plan, start: Place, limit: int, marks: Marks, places: Mapping[str, Place], regions: Regions
) -> dict[Place, tuple[str, ...]]:
    """The innermost loops from `start` in that take at most `limit` steps together."""
    stage, order = start[0], plan.nests[start[0]].order
    loops = [(stage, loop) for loop in order[order.index(start[1]) :]]
    found: dict[Place, tuple[str, ...]] = {}
    for child, place in places.items():
        if place in loops and plan.nests[child].order:
            found |= _auto_unrolled(plan, (child, plan.nests[child].order[0]), limit, marks, places, regions)
    steps = 1.0
    for place in reversed(loops):
        mark = marks.get(place, ("unroll",))
        if mark != ("vectorize",):
            steps *= _extents(plan, place[0], regions)[place[1]].range[1]
            if mark != ("unroll",) or steps > min(limit, MOST_COPIES) or place in places.values():
                break
            found[place] = mark
    return found
