"""What a model's names may stand for besides tensors, and how branches and loops hand those on.

An item is a tensor, a sequence, nothing (an empty optional), or `Either` of two items. That last is how a
rank, or the presence of an optional, is left to the run. Regions know only tensors, so a `Crossing` takes an
item apart at a region's edge and puts it together on the other side.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilewright import limits, ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.graph.graph import Graph, Value
from tilewright.graph.regions import Fork, Iteration, loop, newer
from tilewright.graph.sequences import Outline, Ragged, TensorSequence, pack
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, Var, index
from tilewright.ops.arguments import RankError

_MOST_RANKS = 4  # that a loop may carry under one name


@dataclass(frozen=True, eq=False)
class Either:
    """`yes` in the runs where `flag` is not 0, and `no` in the others."""

    flag: Size
    yes: Item
    no: Item


Case: TypeAlias = Value | TensorSequence | None
Item: TypeAlias = Case | Either
Arm: TypeAlias = Callable[[Graph], Sequence[Item]]


class ChangingRankError(UnsupportedError):
    """A loop cannot carry a tensor whose rank keeps changing."""


def settled(graph: Graph, item: Item) -> Item:
    """Without the cases that cannot arise here."""
    if not isinstance(item, Either):
        return item
    if (is_set := graph.decided(item.flag)) is not None:
        return settled(graph, item.yes if is_set else item.no)
    yes, no = settled(graph, item.yes), settled(graph, item.no)
    return item if (yes, no) == (item.yes, item.no) else Either(item.flag, yes, no)


def cases(item: Item) -> list[Case]:
    return [*cases(item.yes), *cases(item.no)] if isinstance(item, Either) else [item]


def mapped(item: Item, change: Callable[[Value], Value]) -> Item:
    """With each case that is a tensor changed."""
    if isinstance(item, Either):
        return Either(item.flag, mapped(item.yes, change), mapped(item.no, change))
    return change(item) if isinstance(item, Value) else item


def are_alike(found: Sequence[Case]) -> bool:
    """Whether one tensor or sequence could stand for them all, with no loss but that of its sizes."""
    return len(set(map(_key, found, [_are_shapes(found)] * len(found)))) == 1


def choose(graph: Graph, flag: Size, then: Arm, otherwise: Arm) -> list[Item]:
    """A branch, whose arms may give items that differ in any way but their types."""
    if (is_set := graph.decided(flag)) is not None:
        return list((then if is_set else otherwise)(graph))
    fork, results = Fork(graph, flag), []
    for body, arm, other, taken in zip(fork.bodies, (then, otherwise), (otherwise, then), (True, False)):
        try:
            results.append(arm(body))
        except (ModelError, RankError) as error:  # a branch often guards what these shapes do not allow
            graph.rule_out(flag, taken, str(error))
            return list(other(graph))
    return join(fork, *results)


def join(fork: Fork, first: Sequence[Item], second: Sequence[Item]) -> list[Item]:
    """End a branch, whose two arms give these."""
    if len(first) != len(second):
        raise ModelError(f"its branches give {len(first)} and {len(second)} results, which must be as many.")
    arms = [[settled(body, x) for x in items] for body, items in zip(fork.bodies, (first, second))]
    pairs = [pair for pair in zip(*arms) if pair[0] is not pair[1]]
    crossings = [Crossing.of_branch(pair, fork) for pair in pairs]
    tensors = [
        [x for crossing, pair in zip(crossings, pairs) for x in crossing.tensors(body, pair[k])]
        for k, body in enumerate(fork.bodies)
    ]
    outputs = iter(fork.close(*tensors))
    joined = iter([crossing.item(fork.graph, outputs) for crossing in crossings])
    return [a if a is b else next(joined) for a, b in zip(*arms)]


@dataclass(frozen=True)
class Trip:
    """As an `Iteration`, but it carries items."""

    carried: Sequence[Item]
    stacked: Sequence[Value] = ()
    going: Value | None = None


def repeat(
    graph: Graph,
    build: Callable[[Graph, Size, list[Item]], Trip],
    initial: Sequence[Item],
    trips: Size | None,
    going: Value | None = None,
) -> tuple[list[Item], list[Value]]:
    """As `regions.loop`. It starts again whenever a trip gives a kind of item that was not allowed for."""
    born = Var("now")
    crossings = [Crossing.of_loop([item], born) for item in initial]

    def trip(body: Graph, step: Size, carried: list[Value]) -> Iteration:
        given = iter(carried)
        before = [crossing.item(body, given) for crossing in crossings]
        result = build(body, step, before)
        after = [settled(body, item) for item in result.carried]
        wider = [crossing.including(cases(item), born) for crossing, item in zip(crossings, after)]
        if wider != crossings:
            crossings[:] = wider
            raise _WidenedError
        tensors = [x for crossing, item in zip(crossings, after) for x in crossing.tensors(body, item)]
        return Iteration(tensors, result.stacked, result.going)

    while True:
        if any(len(crossing.forms) > _MOST_RANKS for crossing in crossings):
            raise ChangingRankError("the rank of a value keeps changing from trip to trip.")
        first = [x for crossing, item in zip(crossings, initial) for x in crossing.tensors(graph, item)]
        is_ragged = [x for crossing in crossings for x in crossing.are_ragged()]
        try:
            finals, stacks = loop(graph, trip, first, trips, going, np.flatnonzero(is_ragged).tolist())
        except _WidenedError:
            continue
        last = iter(finals)
        return [crossing.item(graph, last) for crossing in crossings], stacks


class _WidenedError(Exception):
    pass


@dataclass(frozen=True)
class _Form:
    """Cases that are alike: tensors like `sample`, sequences with an `outline`, or else nothing."""

    key: Hashable
    sample: tuple[str, tuple[Size, ...]] | None = field(default=None, compare=False)
    outline: Outline | None = None
    prefix: tuple[Value | Ragged, ...] = ()  # the parts that all have from before the region, which stay put

    def tensors(self, graph: Graph, case: Case) -> list[Value]:
        """Those of a case of another form only fill the place."""
        if self.outline:
            parts = case.parts[len(self.prefix) :] if isinstance(case, TensorSequence) else ()
            if isinstance(case, TensorSequence) and case.shortcut and parts and not self.prefix:
                parts = (case.packed,)
            return [*pack(graph, parts, self.outline)]
        if isinstance(case, Value):
            return [case]
        if not self.sample:
            return []
        dtype, shape = self.sample
        return [graph.apply(ops.broadcast_to, Value.of(np.zeros((), dtype)), shape=shape)]

    def case(self, graph: Graph, tensors: Iterator[Value]) -> Case:
        if not self.outline:
            return next(tensors) if self.sample else None
        data, table = next(tensors), next(tensors)
        run = [Ragged.of(graph, data, table, self.outline)] if self.outline.ranks else []
        return TensorSequence(graph, self.outline.dtype, (*self.prefix, *run))


@dataclass(frozen=True)
class Crossing:
    """The tensors of each form in turn. If there are several forms, a `flag` or else a number tells which."""

    forms: tuple[_Form, ...] = ()
    by_length: bool = False
    flag: Size | None = None

    @staticmethod
    def of_branch(pair: Sequence[Item], fork: Fork) -> Crossing:
        found = [case for item in pair for case in cases(item)]
        prefix = _shared_parts([x.parts if isinstance(x, TensorSequence) else () for x in found])
        crossing = Crossing(by_length=_are_shapes(found), flag=fork.flag if len(found) == 2 else None)
        return crossing.including(found, fork.born, prefix)

    @staticmethod
    def of_loop(items: Sequence[Item], born: Var) -> Crossing:
        return Crossing().including([case for item in items for case in cases(item)], born)

    def including(
        self, found: Iterable[Case], born: Var, prefix: tuple[Value | Ragged, ...] = ()
    ) -> Crossing:
        """Sizes that were made after `born` mean nothing across the edge."""
        forms = {form.key: form for form in self.forms}
        for case in found:
            form = forms.setdefault(key := _key(case, self.by_length), _Form(key))
            if isinstance(case, Value) and not form.sample:
                shape = tuple(0 if newer(born, [n]) or index(n).range[0] < 0 else n for n in case.shape)
                forms[key] = replace(form, sample=(case.dtype, shape))
            elif isinstance(case, TensorSequence):
                own = replace(case, parts=case.parts[len(prefix) :]).outline
                own = replace(own, dims=tuple(None if n is None or newer(born, [n]) else n for n in own.dims))
                known = form.outline if form.outline and (form.outline.ranks or not own.ranks) else own
                if own.ranks and own.dtype != known.dtype:
                    raise ModelError(f"a sequence of {known.dtype} would become one of {own.dtype}.")
                forms[key] = _Form(key, None, known.including([own]), prefix)
        kinds = {str(x.sample[0]) for x in forms.values() if x.sample}
        kinds |= {f"a sequence of {x.outline.dtype}" for x in forms.values() if x.outline}
        if len(kinds) > 1:
            raise ModelError(f"one value would be {' or '.join(sorted(kinds))}, but its types must agree.")
        return replace(self, forms=tuple(forms.values()))

    @property
    def _is_numbered(self) -> bool:
        return len(self.forms) > 1 and self.flag is None

    def are_ragged(self) -> list[bool]:
        """For each of its tensors, whether it is part of a sequence."""
        found = [False] if self._is_numbered else []
        for form in self.forms:
            found += [True, True] if form.outline else [False] if form.sample else []
        return found

    def tensors(self, graph: Graph, item: Item) -> list[Value]:
        if isinstance(item := settled(graph, item), Either):
            fork = Fork(graph, item.flag)
            return fork.close(*map(self.tensors, fork.bodies, (item.yes, item.no)))
        own = [form.key for form in self.forms].index(_key(item, self.by_length))
        found = [Value.of(np.array(own, np.int64))] if self._is_numbered else []
        for number, form in enumerate(self.forms):
            found += form.tensors(graph, item if number == own else None)
        return found

    def item(self, graph: Graph, tensors: Iterator[Value]) -> Item:
        number = graph.size_from(next(tensors), "case") if self._is_numbered else 0
        found = [form.case(graph, tensors) for form in self.forms]
        if self.flag is not None and len(found) == 2:
            return Either(self.flag, *found)
        return by_number(graph, number, dict(enumerate(found)))


def by_number(graph: Graph, number: Size, items: dict[int, Case]) -> Item:
    """The item under a number that the run finds, which is one of those given."""
    *others, (_, last) = items.items()
    found: Item = last
    for n, item in reversed(others):
        found = Either(graph.flag_of(term(number) == n, "case"), item, found)
    return settled(graph, found)


def _key(case: Case, by_length: bool) -> Hashable:
    if isinstance(case, Value):
        return case.dtype, len(case.shape), case.shape if by_length else None
    return case and "sequence"


def _are_shapes(found: Sequence[Case]) -> bool:
    """Whether they might be lists of sizes, whose lengths are then ranks."""
    shapes = [x.shape if isinstance(x, Value) and x.dtype == "int64" else () for x in found]
    return all(len(x) == 1 and isinstance(x[0], int) and x[0] <= limits.RANK for x in shapes)


def _shared_parts(lists: Sequence[Sequence[Value | Ragged]]) -> tuple[Value | Ragged, ...]:
    shared = []
    for first, *others in zip(*lists):
        if any(other is not first for other in others):
            break
        shared.append(first)
    return tuple(shared)
