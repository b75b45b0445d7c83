"""A script's directives, kept so that they can be given to a native schedule in an order that it accepts.

A native primitive is checked at once, while TVM lets a script vectorize before it reorders, or place a
stage before it splits the host. So only the directives that shape loops are applied as they come. That
names the loops and catches most mistakes on their own line. Marks and placements wait for `replay`.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.compat.tvm.gaps import warn
from tilewright.errors import ScheduleError, UnsupportedError
from tilewright.ir.stage import Tensor
from tilewright.schedule import Schedule
from tilewright.schedule.nest import Nest

Place: TypeAlias = tuple[str, str]  # a stage and one of its loops

_THREADS = {f"{level}Idx.{axis}": f"{level}.{axis}" for level in ("block", "thread") for axis in "xyz"}
_THREADS |= dict.fromkeys(("vthread", "vthread.x", "vthread.y", "vthread.z", "cthread"), "vthread")


@dataclass(frozen=True)
class Step:
    """A native primitive. Its `names` are of stages and tensors, which another schedule may number anew."""

    primitive: str
    names: tuple[str, ...]
    arguments: tuple[Any, ...] = ()
    made: str = ""  # the stage that it adds

    def apply(self, s: Schedule) -> Any:
        result = getattr(s, self.primitive)(*self.names, *self.arguments)
        if self.primitive == "reverse_compute_at":
            s.compute_root(self.names[1])  # until the end, so that its host's loops can still change
        return result


class Draft:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.shaped = Schedule(tensors)
        self.original = self.shaped.plan
        self.steps: list[Step] = []
        self.marks: dict[Place, tuple[str, ...]] = {}  # a primitive and its other arguments
        self.places: dict[str, Place] = {}
        self.inlined: set[str] = set()
        self.unroll_limits: dict[Place, int] = {}
        self.alignments: dict[
            str, tuple[int, int, int]
        ] = {}  # an axis, and a factor and offset for its stride
        self.moves: list[dict[Place, Place]] = []  # loops that have changed stage, for those who hold them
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
        outer, inner = self._do(Step("split", (stage,), arguments))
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
        fused: str = self._do(Step("fuse", (stage,), tuple(loops)))
        self._carry({(stage, loops[-1]): (stage, fused)}, {(stage, loops[0]): (stage, fused)})
        return fused

    def reorder(self, stage: str, loops: Sequence[str]) -> None:
        self._do(Step("reorder", (stage,), tuple(loops)))

    def cache_read(self, stage: str, tensor: str, scope: str) -> str:
        return self._add(Step("cache_read", (stage, tensor), (_scope(scope),)))

    def cache_write(self, stage: str, scope: str) -> str:
        loops = self.nest(stage).order
        cache = self._add(Step("cache_write", (stage,), (_scope(scope),)))
        self._move(loops, stage, cache)
        return cache

    def set_scope(self, stage: str, scope: str) -> None:
        self._do(Step("set_scope", (stage,), (_scope(scope),)))

    def double_buffer(self, stage: str) -> None:
        self._do(Step("double_buffer", (stage,)))

    def storage_align(self, stage: str, axis: int, factor: int, offset: int) -> None:
        if not 0 <= axis < len(self.nest(stage).stage.axes) or factor < 1:
            raise ScheduleError(f"storage_align takes a spatial axis of {stage!r}, and a factor from 1 up.")
        if stage in self.alignments and self.alignments[stage][0] != axis:
            raise UnsupportedError(f"one axis of {stage!r} is already aligned, and only one can be.")
        self.alignments[stage] = axis, factor, offset

    def rfactor(self, stage: str, loop: str, axis: int) -> str:
        nest = self.nest(stage)
        self._check_unmarked(stage, [name for name in nest.order if nest.reduces(name)])
        return self._add(Step("rfactor", (stage,), (loop, axis)))

    def reverse_compute_at(self, stage: str, producer: str, loop: str) -> None:
        if producer in self.places:
            raise ScheduleError(f"{producer!r} is already placed. Move its consumer {stage!r} first.")
        loops = self.nest(producer).order
        self._do(Step("reverse_compute_at", (stage, producer), (loop,)))
        self._move(ceded := loops[: loops.index(loop) + 1], producer, stage)
        self.hidden |= {(producer, name) for name in ceded}
        self.places[producer] = stage, loop

    def inline_now(self, stage: str) -> None:
        self._do(Step("compute_inline", (stage,)))
        self.places.pop(stage, None)

    def inline(self, stage: str) -> None:
        self.compute_root(stage)
        self.inlined.add(stage)

    def compute_at(self, stage: str, host: str, loop: str) -> None:
        place = self._present(host, loop)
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

    def _do(self, step: Step) -> Any:
        result = step.apply(self.shaped)
        self.steps.append(step)
        return result

    def _add(self, step: Step) -> str:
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

    def _carry(self, guests: dict[Place, Place], limits: dict[Place, Place]) -> None:
        """Keep what hangs on loops that have been replaced."""
        self.places = {stage: guests.get(place, place) for stage, place in self.places.items()}
        self.unroll_limits = {limits.get(place, place): n for place, n in self.unroll_limits.items()}


def _scope(scope: str) -> str:
    """Whether shared memory is sized at the launch is for each dialect to decide."""
    return "shared" if scope == "shared.dyn" else scope
