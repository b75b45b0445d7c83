"""From the values of a nest's loops back to those of its axes, and what each split's tail needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.ir.bounds import never_negative, remainders
from tilewright.ir.expr import TRUE, op
from tilewright.ir.index import Index, Var, index, maximum, minimum
from tilewright.ir.node import Expr
from tilewright.schedule.nest import Fuse, Loop, Nest, Split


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
    origins: Mapping[Var, Index]  # where the box that is being computed starts
    given: Mapping[str, Index]  # extents: those of the box, and of peeled inner loops
    scope: frozenset[Var]  # every loop variable in scope, those of enclosing stages included
    entered: Mapping[str, Index] = field(default_factory=dict)
    pinned: Mapping[str, Index] = field(default_factory=dict)  # outer loops known to be at their last step
    guarded: frozenset[str] = frozenset()  # limits that an enclosing test has dealt with
    needed: bool = False  # whether an enclosing test has found the stage's condition to hold

    @cached_property
    def extents(self) -> dict[str, Index]:
        return self.nest.extents(self.given)

    @property
    def limits(self) -> list[Limit]:
        """The limits that the loops entered so far can break."""
        return [limit for limit in self._solved[1] if limit.loop not in self.guarded]

    @property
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
                    rest = maximum(minimum(left, split.factor - (not is_vector)), 1)
                pinned = self.pinned if whole.terms else {**self.pinned, split.outer: whole // split.factor}
                return (
                    op("le", index(split.factor), left),
                    replace(self, given={**self.given, split.inner: index(split.factor)}),
                    replace(self, given={**self.given, split.inner: rest}, pinned=pinned),
                )
        return None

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
                whole, start = (
                    extents[relation.parent],
                    self.pinned.get(relation.outer, values[relation.outer]),
                )
                start *= relation.factor
                ragged = relation.tail != "peel" and self._has_tail(relation)
                if ragged and relation.tail == "shift":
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
