"""One stage's loops. A loop is a digit of an axis, or of several fused axes, in mixed radix."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from tilewright.ir.expr import TRUE
from tilewright.ir.index import Index, Size, Var, ceil_div, index, maximum, minimum, product
from tilewright.ir.loops import LoopKind
from tilewright.ir.node import Expr
from tilewright.ir.stage import Stage, Tensor

Tail: TypeAlias = Literal["guard", "mask", "peel", "shift", "pad"]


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
class Lookahead:
    """Each step of the loop `at` prefetches a share of what follows the span that `span` reads."""

    tensor: Tensor
    at: str
    span: str


@dataclass(frozen=True)
class Nest:
    """A stage, its loops from the outermost in, and the (stage, loop) that it is computed under."""

    stage: Stage
    axes: Mapping[str, Var]
    loops: tuple[Loop, ...]
    relations: tuple[Split | Fuse, ...] = ()
    place: tuple[str, str] | None = None
    lookaheads: tuple[Lookahead, ...] = ()
    ceded: tuple[str, ...] = ()  # outer loops that its host has taken over, which here run once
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
        found = {name: given.get(name, index(axis.size)) for name, axis in self.axes.items()}
        # A reduction that may be empty still takes one step, under a guard, so that it has a last pass.
        found |= {name: maximum(found[name], 1) for name in self.axes if self.reduces(name)}
        for relation in self.relations:
            if isinstance(relation, Split):
                whole = found[relation.parent]
                short = not whole.terms and 0 < whole.offset < relation.factor
                found[relation.outer] = _at_most(
                    ceil_div(whole, relation.factor), whole.range[1] / relation.factor
                )
                found[relation.inner] = given.get(relation.inner, whole if short else index(relation.factor))
            else:
                parts = [found[part] for part in relation.parts]
                found[relation.fused] = _at_most(product(parts), math.prod(part.range[1] for part in parts))
        return found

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
    def tile_start(self) -> int:
        """Where the register tile starts: the innermost loops, whose sums are all held at once."""
        start = len(self.loops)
        if self.matrix_instruction:
            return start - 3
        while start and (
            self.loops[start - 1].kind in ("vector", "tensorized")
            or (self.loops[start - 1].kind == "unrolled" and not self.reduces(self.order[start - 1]))
        ):
            start -= 1
        return start

    @cached_property
    def sweep_start(self) -> int:
        """Where the reduction loops that run directly around the register tile start."""
        start = self.tile_start
        while start and self.reduces(self.order[start - 1]):
            start -= 1
        return start

    @cached_property
    def passes(self) -> list[str]:
        """The reduction loops further out, between whose steps the sums are kept in memory."""
        return [name for name in self.order[: self.sweep_start] if self.reduces(name)]


def _at_most(extent: Size, most: float) -> Index:
    """Arithmetic on the extent of a clipped box can forget how small that is."""
    return (
        minimum(extent, math.ceil(most))
        if most + 1 <= index(extent).range[1] and math.isfinite(most)
        else index(extent)
    )


def fresh_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    return next(n for n in (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3))) if n not in taken)
