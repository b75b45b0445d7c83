"""Converts the nodes that read an item with two cases, such as a tensor that may have lost an axis.

Those nodes are converted once for each case, in the arms of a branch. The branch lasts only until its results
are alike again, so that the rest of the model is compiled once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import onnx

from tilewright.errors import ModelError, OpenInputsError, UnsupportedError
from tilewright.frontend.onnx.traversal import label, operator_name, reads
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Case, Either, Item, are_alike, cases, join, settled
from tilewright.graph.origins import refusal
from tilewright.graph.regions import Fork
from tilewright.ir.index import Size, symbols

_DEEPEST = 6  # forks within forks, each of which doubles the work
_MOST_COPIES = 64  # of nodes in forks within forks, unless compiling for each shape would not spare them


class Scope(Protocol):
    """The names of one ONNX graph, and the `Graph` that its nodes go into."""

    @property
    def graph(self) -> Graph: ...

    def find(self, name: str) -> Item: ...

    def define(self, name: str, item: Item) -> None: ...

    def add(self, node: onnx.NodeProto) -> None:
        """Convert a node, none of whose inputs has two cases."""

    def inside(self, graph: Graph) -> Scope: ...


class Walk:
    """Takes a graph's nodes in order. `last_reads` has the number of the last node to read each name."""

    def __init__(self, scope: Scope, last_reads: Mapping[str, int], outer: Walk | None = None) -> None:
        self._scope, self._last_reads = scope, last_reads
        self._depth: int = outer._depth + 1 if outer else 0
        self._copies: Iterator[int] = outer._copies if outer else itertools.count()
        self._fork: Fork | None = None
        self._arms: Sequence[Walk] = ()
        self._nodes: list[tuple[int, onnx.NodeProto]] = []  # those in the fork
        self._made: dict[str, None] = {}  # their results

    def add(self, number: int, node: onnx.NodeProto) -> None:
        made = [name for name in reads(node) if name in self._made] if self._fork else []
        flags = self._flags(node)
        if self._fork and (self._fork.flag in flags or any(map(self._is_split, made))):
            self._add_to_arms(number, node)
        elif self._fork and (made or flags):
            self.finish(number)
            self.add(number, node)
        elif flags:
            self._open(flags[0], node)
            self._add_to_arms(number, node)
        else:
            self._scope.add(node)

    def finish(self, number: int) -> None:
        """Give the scope all that is read from that node on."""
        if not self._fork:
            return
        names = [name for name in self._made if self._last_reads.get(name, -1) >= number]
        for arm in self._arms:
            arm.finish(number)
        results = join(self._fork, *([arm._scope.find(name) for name in names] for arm in self._arms))
        for name, item in zip(names, results):
            self._scope.define(name, item)
        self._fork, self._arms, self._nodes, self._made = None, (), [], {}

    def _flags(self, node: onnx.NodeProto) -> list[Size]:
        """Of the inputs that have two cases here."""
        if operator_name(node) == "Identity" and not any(name in self._made for name in node.input):
            return []
        try:
            items = [self._scope.find(name) for name in node.input if name not in self._made]
        except (ModelError, UnsupportedError):
            return []  # converting it will say what is wrong
        if operator_name(node) == "Concat":
            items = _of_one_rank(self._scope.graph, items, node)
        return [item.flag for item in items if isinstance(item, Either)]

    def _cases(self, name: str) -> list[Case]:
        if name in self._made:
            return [case for arm in self._arms for case in arm._cases(name)]
        return cases(self._scope.find(name))

    def _is_split(self, name: str) -> bool:
        """What is known in each arm, such as a rank, may be needed as a constant there."""
        found = self._cases(name)
        return not are_alike(found) or all(isinstance(x, Value) and x.elements is not None for x in found)

    def _open(self, flag: Size, node: onnx.NodeProto) -> None:
        if self._depth == _DEEPEST:
            raise UnsupportedError(
                f"{label(node)}: it reads more than {_DEEPEST} optionals, or tensors whose ranks depend on "
                "sizes. Name the axes of each Squeeze that leads to it, or read the optionals one at a time."
            )
        self._fork = Fork(self._scope.graph, flag)
        self._arms = [Walk(self._scope.inside(x), self._last_reads, self) for x in self._fork.bodies]

    def _add_to_arms(self, number: int, node: onnx.NodeProto) -> None:
        assert self._fork
        graph, flag = self._scope.graph, self._fork.flag
        if self._depth and next(self._copies) > _MOST_COPIES:
            problem = refusal(graph, symbols(flag), f"{label(node)}: its rank depends on too many sizes.")
            if isinstance(problem, OpenInputsError):
                raise problem
        self._nodes.append((number, node))
        self._made |= dict.fromkeys(filter(None, node.output))
        for arm, taken in zip(self._arms, (True, False)):
            try:
                arm.add(number, node)
            except OpenInputsError:
                raise
            except UnsupportedError as error:  # with numbers for its sizes, it may not come to that
                raise refusal(graph, symbols(flag), str(error)) from None
            except ModelError as error:  # the model cannot run in that case, so only the other is left
                nodes, self._fork, self._arms, self._nodes, self._made = self._nodes, None, (), [], {}
                graph.rule_out(flag, taken, str(error))
                for again in nodes:
                    self.add(*again)
                return


def _of_one_rank(graph: Graph, items: Sequence[Item], node: onnx.NodeProto) -> list[Item]:
    """Rule out the cases that differ from a plain tensor among them, without trying each combination."""
    rank = next((len(x.shape) for x in items if isinstance(x, Value)), None)

    def fits(item: Item) -> bool:
        return any(isinstance(x, Value) and len(x.shape) == rank for x in cases(item))

    for item in items:
        while isinstance(item := settled(graph, item), Either) and fits(item.yes) != fits(item.no):
            message = (
                f"{label(node)}: its inputs differ in rank, since a Squeeze dropped an axis of only some."
            )
            graph.rule_out(item.flag, fits(item.no), message)
    return [settled(graph, item) for item in items]
