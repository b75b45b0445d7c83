"""One stage's loop nest. A loop is a digit of an axis, or of several fused axes, in mixed radix.

A `Nest` is the loops. A `Point` goes back from their values to those of the axes, and finds the tails.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from tilewright.ir.bounds import never_negative, remainders
from tilewright.ir.expr import TRUE, op
from tilewright.ir.index import Index, Size, Var, ceil_div, index, maximum, minimum, product
from tilewright.ir.loops import LoopKind
from tilewright.ir.node import Expr
from tilewright.ir.stage import Stage, Tensor

Tail: TypeAlias = Literal["guard", "mask", "peel", "shift", "pad"]

_WIDE = 16  # lanes


@dataclass(frozen=True)
class Loop:
    name: str
    kind: LoopKind = "serial"
    tag: str = ""  # a thread loop's GPU axis, or a tensorized loop's instruction

    @property
    def is_fixed(self) -> bool:
        """Whether it runs to its greatest extent, even where the true one is less."""
        return self.kind in ("vector", "unrolled", "virtual", "tensorized") or self.tag.startswith("thread.")


@dataclass(frozen=True)
class Split:
    """parent = outer * factor + inner, with `tail` saying what happens past the parent's end.

    With `parts`, the factor follows the parent's extent so that `outer` has at most that many steps.
    """

    parent: str
    outer: str
    inner: str
    factor: int
    tail: Tail
    parts: int = 0


@dataclass(frozen=True)
class Fuse:
    parts: tuple[str, ...]
    fused: str


@dataclass(frozen=True)
class PrefetchHint:
    """Each step of the loop `at` prefetches its share of what the next step of the loop `span` will read."""

    tensor: Tensor
    at: str
    span: str


@dataclass(frozen=True)
class Nest:
    """A stage, its loops from the outermost in, and its `place`: the (stage, loop) that it is attached to."""

    stage: Stage
    axes: Mapping[str, Var]
    loops: tuple[Loop, ...]
    relations: tuple[Split | Fuse, ...] = ()
    place: tuple[str, str] | None = None
    prefetches: tuple[PrefetchHint, ...] = ()
    ceded: tuple[str, ...] = ()  # outer loops that reverse_compute_at gave to its consumer, so they run once
    stored_at: tuple[Index, ...] | None = None  # the element that a point defines, if not the point itself
    stored_if: Expr = TRUE
    auto_unroll: int = 0  # inner loops of at most this many steps in all are unrolled

    @staticmethod
    def of(stage: Stage) -> Nest:
        axes: dict[str, Var] = {}
        for axis in (*stage.axes, *stage.reduce_axes):
            axes[fresh_name(axis.name, axes)] = axis
        return Nest(stage, axes, tuple(map(Loop, axes)))

    @property
    def is_whole(self) -> bool:
        """Whether all of the stage is computed, however little of it is read."""
        return self.stored_at is not None or self.stage.procedure is not None

    @cached_property
    def order(self) -> list[str]:
        return [loop.name for loop in self.loops]

    @cached_property
    def roots(self) -> dict[str, frozenset[Var]]:
        """For every loop that there is or was, the axes that it is a digit of."""
        found = {name: frozenset([axis]) for name, axis in self.axes.items()}
        for relation in self.relations:
            if isinstance(relation, Split):
                found[relation.outer] = found[relation.inner] = found[relation.parent]
            else:
                found[relation.fused] = frozenset().union(*(found[part] for part in relation.parts))
        return found

    def leaves(self, name: str) -> set[str]:
        """The present loops that decide the value of one that there is or was."""
        found = {name}
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent in found:
                found |= {relation.outer, relation.inner}
            elif isinstance(relation, Fuse) and found.intersection(relation.parts):
                found.add(relation.fused)
        return found.intersection(self.order)

    def reduces(self, name: str) -> bool:
        return not self.roots[name].isdisjoint(self.stage.reduce_axes)

    def extents(self, given: Mapping[str, Index] | None = None) -> dict[str, Index]:
        """Every loop's extent, where those in `given` are not what the stage and its splits say."""
        given = given or {}
        if (key := tuple(given.items())) not in self._extents:
            self._extents[key] = self._measure(given)
        return self._extents[key]

    @cached_property
    def _extents(self) -> dict[object, dict[str, Index]]:
        return {}

    def _measure(self, given: Mapping[str, Index]) -> dict[str, Index]:
        found = {name: given.get(name, index(axis.size)) for name, axis in self.axes.items()}
        # A reduction that may be empty still takes one step, under a guard, so that its epilogue runs.
        found |= {name: maximum(found[name], 1) for name in self.axes if self.reduces(name)}
        for relation in self.relations:
            if isinstance(relation, Split):
                whole = found[relation.parent]
                short = not whole.terms and 0 < whole.offset < relation.factor
                if short and self._runs_whole(relation, whole.offset):
                    short = False
                most = whole.range[1] / relation.factor
                found[relation.outer] = _at_most(ceil_div(whole, relation.factor), most)
                found[relation.inner] = given.get(relation.inner, whole if short else index(relation.factor))
            else:
                parts = [found[part] for part in relation.parts]
                found[relation.fused] = _at_most(product(parts), math.prod(part.range[1] for part in parts))
        return found

    def _runs_whole(self, split: Split, steps: int) -> bool:
        """A wide vector that is mostly full is quicker than an exact one, which loads in pieces."""
        is_vector = Loop(split.inner, "vector") in self.loops
        return is_vector and split.tail in ("mask", "pad") and _WIDE <= split.factor < 2 * steps

    def sized(self, given: Mapping[str, Index] | None = None) -> Nest:
        """The nest with a factor for each split into parts, from the greatest extent of its parent."""
        nest = self
        for position, split in enumerate(self.relations):
            if isinstance(split, Split) and split.parts:
                most = nest.extents(given)[split.parent].range[1]
                factor = split.factor if math.isinf(most) else max(-(-int(most) // split.parts), 1)
                relations = (*nest.relations[:position], replace(split, factor=factor))
                nest = replace(nest, relations=(*relations, *nest.relations[position + 1 :]))
        return nest

    @cached_property
    def matrix_instruction(self) -> str:
        """The one that the last three loops are, if any."""
        return self.loops[-1].tag if self.loops and self.loops[-1].kind == "tensorized" else ""

    @cached_property
    def microkernel_start(self) -> int:
        """Where the microkernel starts: the innermost loops, whose accumulators are all in registers."""
        start = len(self.loops)
        if self.matrix_instruction:
            return start - 3
        for loop in reversed(self.loops):
            unrolled_spatial = loop.kind == "unrolled" and not self.reduces(loop.name)
            if not (unrolled_spatial or loop.kind in ("vector", "tensorized")):
                break
            start -= 1
        return start

    @cached_property
    def k_loop_start(self) -> int:
        """Where the K loop starts: the reduction loops that run directly around the microkernel."""
        start = self.microkernel_start
        while start and self.reduces(self.order[start - 1]):
            start -= 1
        return start

    @cached_property
    def k_blocks(self) -> list[str]:
        """The loops over K blocks: reduction loops further out. Partial sums are saved between steps."""
        return [name for name in self.order[: self.k_loop_start] if self.reduces(name)]


def _at_most(extent: Size, most: float) -> Index:
    """Arithmetic on the extent of a clipped region can forget how small that is."""
    if math.isfinite(most) and most + 1 <= index(extent).range[1]:
        return minimum(extent, math.ceil(most))
    return index(extent)


def fresh_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    return next(n for n in (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3))) if n not in taken)


@dataclass(frozen=True)
class Limit:
    """A step counts only while `value < extent`. `loop` is the one that may overrun."""

    loop: str
    value: Index
    extent: Index
    tail: str

    @property
    def condition(self) -> Expr:
        return op("lt", self.value, self.extent)


@dataclass(frozen=True)
class Point:
    """A place inside a nest: the loops entered so far, and the tails chosen on the way."""

    nest: Nest
    origins: Mapping[Var, Index]  # where the region that is being computed starts
    given: Mapping[str, Index]  # extents: those of the region, and of peeled inner loops
    scope: frozenset[Var]  # every loop variable in scope, those of enclosing stages included
    entered: Mapping[str, Index] = field(default_factory=dict)
    pinned: Mapping[str, Index] = field(default_factory=dict)  # outer loops known to be at their last step
    starts: Mapping[str, Index] = field(
        default_factory=dict
    )  # of tiles that are known to fit, by parent loop
    guarded: frozenset[str] = frozenset()  # limits that an enclosing test has dealt with
    needed: bool = False  # whether an enclosing test has found the stage's condition to hold

    @cached_property
    def extents(self) -> dict[str, Index]:
        return self.nest.extents(self.given)

    @property
    def limits(self) -> list[Limit]:
        """The limits that the loops entered so far can break."""
        return [limit for limit in self._solved[1] if limit.loop not in self.guarded]

    @cached_property
    def axes(self) -> dict[Expr, Expr]:
        """The value of each axis that the loops entered so far decide."""
        values = self._solved[0]
        return {
            axis: values[name] + self.origins.get(axis, 0)
            for name, axis in self.nest.axes.items()
            if name in values
        }

    def enter(self, loop: str, value: Index) -> Point:
        scope = self.scope | {value} if isinstance(value, Var) else self.scope
        return replace(self, entered={**self.entered, loop: value}, scope=scope)

    def peel(self) -> tuple[Expr, Point, Point] | None:
        """If a peeled split's outer value has just become known: (is a full tile?, then, otherwise)."""
        for split in self.nest.relations:
            if isinstance(split, Split) and split.tail == "peel" and split.inner not in self.given:
                whole, outer = self.extents[split.parent], self._solved[0].get(split.outer)
                if outer is None or not self._has_tail(split):
                    continue
                left = whole - outer * split.factor
                known = remainders(whole, split.factor)
                if known and len(known - {0}) == 1:
                    rest = index(max(known))
                else:  # a masked vector is quickest at its full width
                    is_vector = Loop(split.inner, "vector") in self.nest.loops
                    rest = maximum(minimum(left, split.factor if is_vector else split.factor - 1), 1)
                pinned = self.pinned if whole.terms else {**self.pinned, split.outer: whole // split.factor}
                return (
                    op("le", index(split.factor), left),
                    replace(self, given={**self.given, split.inner: index(split.factor)}),
                    replace(self, given={**self.given, split.inner: rest}, pinned=pinned),
                )
        return None

    def unplaced_tile(self) -> tuple[Split, Index] | None:
        """An unrolled tile that has just become known, and its start, if there may be no room to shift it."""
        for split in self.nest.relations:
            if isinstance(split, Split) and split.tail == "shift" and split.parent not in self.starts:
                is_ahead = (
                    Loop(split.inner, "unrolled") in self.nest.loops and split.inner not in self.entered
                )
                outer = self._solved[0].get(split.outer)
                if (
                    is_ahead
                    and outer is not None
                    and self.extents[split.parent].terms
                    and self._has_tail(split)
                ):
                    return split, outer * split.factor
        return None

    @property
    def in_short_tile(self) -> bool:
        """Whether a tile's height is known only to the run. Such a tile should take little code."""
        return any(
            loop.kind == "unrolled" and not self.nest.reduces(loop.name) and self._is_short(loop.name)
            for loop in self.nest.loops
        )

    def _is_short(self, loop: str) -> bool:
        step = self.entered.get(loop)
        return bool(self.extents[loop].terms or (isinstance(step, Var) and index(step.size).terms))

    def starting(self, split: Split, start: Index) -> Point:
        scope = self.scope | {start} if isinstance(start, Var) else self.scope
        return replace(self, starts={**self.starts, split.parent: start}, scope=scope)

    def _has_tail(self, split: Split) -> bool:
        whole = self.extents[split.parent]
        return whole is not self.extents[split.inner] and remainders(whole, split.factor) != {0}

    @cached_property
    def _solved(self) -> tuple[dict[str, Index], list[Limit]]:
        values, extents = dict(self.entered), self.extents
        limits = [
            Limit(loop.name, values[loop.name], extents[loop.name], "guard")
            for loop in self.nest.loops
            if loop.name in values and loop.is_fixed and extents[loop.name].terms
        ]
        for relation in reversed(self.nest.relations):
            if isinstance(relation, Fuse):
                if relation.fused in values:
                    values.update(digits_of(values[relation.fused], relation.parts, extents))
            elif relation.outer in values and relation.inner in values:
                whole = extents[relation.parent]
                start = self.pinned.get(relation.outer, values[relation.outer]) * relation.factor
                ragged = relation.tail != "peel" and self._has_tail(relation)
                if relation.parent in self.starts:
                    start, ragged = self.starts[relation.parent], False
                elif ragged and relation.tail == "shift":
                    start = maximum(minimum(start, whole - relation.factor), 0)
                    ragged = not never_negative(whole - relation.factor)
                values[relation.parent] = start + values[relation.inner]
                if ragged:
                    limits.append(Limit(relation.parent, values[relation.parent], whole, relation.tail))
        # These come first: the guard for one implies any other limit on the same axis.
        empty = [
            Limit(name, values[name], index(axis.size), "guard")
            for name, axis in self.nest.axes.items()
            if name in values and self.nest.reduces(name) and extents[name] is not index(axis.size)
        ]
        return values, [limit for limit in (*empty, *limits) if limit.condition is not TRUE]


def digits_of(value: Index, parts: tuple[str, ...], extents: Mapping[str, Index]) -> dict[str, Index]:
    """The values of loops that were fused into one."""
    found = dict.fromkeys(parts, index(0))
    moving = [part for part in parts if extents[part].constant != 1] or parts[:1]
    for part in moving[:0:-1]:
        radix = extents[part] if extents[part].terms else index(max(extents[part].offset, 1))
        value, found[part] = value // radix, value % radix
    return found | dict.fromkeys(moving[:1], value)
