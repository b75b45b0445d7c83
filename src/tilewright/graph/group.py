"""A fusion group: nodes that are compiled as one kernel."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from tilewright import ops, te
from tilewright.graph.graph import Node, Value
from tilewright.graph.symbolic import expressions_in, with_symbols
from tilewright.ir.index import Size, Var, index
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr
from tilewright.ir.stage import Kernel, Tensor, is_small

_MOST_TRIED = 512
_twins: WeakKeyDictionary[Var, dict[float, Var]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """`nodes` run in order, and only the last one's result is stored. `anchor` is the main computation.

    `derived` gives the nodes that make some constant inputs, which run only when the data is wanted.
    """

    nodes: tuple[Node, ...]
    anchor: Node | None = None
    derived: Mapping[Value, Node] = field(default_factory=dict)
    fp16: str = ""  # the 16-bit float that the operands of its main computations are rounded to, if any
    chained: tuple[Node, ...] = ()  # further main computations, which follow the anchor
    ones: tuple[Var, ...] = ()  # symbols that this kernel takes to be 1

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def has_banded_input(self) -> bool:
        """Whether the anchor is a convolution of an image that the group itself makes."""
        conv = self.anchor
        return bool(
            conv and conv.op is ops.conv and any(node.output is conv.inputs[0] for node in self.nodes)
        )

    @cached_property
    def sizes(self) -> dict[Var, Var]:
        """The kernel's symbol for each of the graph's.

        A kernel runs only if its output has elements, so it can count on sizes of at least some number.
        """
        found = dict.fromkeys(var for node in self.nodes for var in node.symbols if var not in self.ones)
        return {var: _at_least(var, _least_for(var, self.output.shape)) for var in found}

    @cached_property
    def tensors(self) -> dict[Value, Tensor]:
        """The tensor expression of every value. Scalar constants are written into the formulas."""
        found: dict[Value, Tensor] = {}
        own: dict[Expr, Expr] = {var: twin for var, twin in self.sizes.items() if var is not twin}
        own |= dict.fromkeys(self.ones, index(1))
        for node in self.nodes:
            for value in node.inputs:
                if value not in found:
                    given = Tensor(f"in{len(found)}", with_symbols(value.shape, own), value.dtype)
                    found[value] = _scalar(value) if _is_scalar(value) else given
            inputs = [found[value] for value in node.inputs]
            result = node.op(*inputs, **{name: with_symbols(x, own) for name, x in node.attrs.items()})
            found[node.output] = ops.identity(result) if result in inputs else result
        return found

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        inside = {node.output for node in self.nodes}
        read = dict.fromkeys(value for node in self.nodes for value in node.inputs)
        return tuple(value for value in read if value not in inside and not _is_scalar(value))

    def is_constant(self, value: Value) -> bool:
        return value.is_constant or value in self.derived

    def data(self, value: Value) -> NDArray[Any]:
        if value.is_constant:
            return value.constant()
        node = self.derived[value]
        return node.evaluate([self.data(source) for source in node.inputs])

    def kernel(self, layouts: Mapping[Value, Layout]) -> Kernel:
        tensors = self.tensors
        return Kernel(
            tuple(tensors[value] for value in self.inputs),
            (tensors[self.output],),
            {tensors[value]: layouts[value] for value in (*self.inputs, self.output) if value in layouts},
            frozenset(tensors[value] for value in self.inputs if self.is_constant(value)),
            frozenset(tensors[value] for value in self.inputs if _is_small(value)),
        )

    def signature(self, layouts: Mapping[Value, Layout]) -> Hashable:
        """Equal for two groups only if their kernels are the same."""
        numbers = {value: n for n, value in enumerate((*self.inputs, *(node.output for node in self.nodes)))}

        def describe(value: Value) -> Hashable:
            identity = numbers[value] if value in numbers else self.data(value).tobytes()
            constancy = self.is_constant(value), _is_small(value)
            return identity, value.shape, value.dtype, *constancy, layouts.get(value)

        return tuple(
            (
                node.op,
                repr(node.attrs),
                *node.symbols,
                *expressions_in([*node.attrs.values()]),
                tuple(map(describe, (*node.inputs, node.output))),
            )
            for node in self.nodes
        )


def _least_for(var: Var, shape: Sequence[Size]) -> float:
    """The least value of a symbol at which a shape can have elements."""
    if var.range[0] >= 0:
        for least in range(int(var.range[0]), _MOST_TRIED):
            if all(index(n).range[1] > 0 for n in with_symbols(shape, {var: index(least)})):
                return least
    return var.range[0]


def _at_least(var: Var, least: float) -> Var:
    """Always the same symbol, so that kernels which are alike stay alike."""
    if least == var.range[0]:
        return var
    twin = Var(var.name, least=least, typical=max(var.typical, int(least)))
    return _twins.setdefault(var, {}).setdefault(least, twin)


def _is_small(value: Value) -> bool:
    return value.data is not None and is_small(value.data)


def _is_scalar(value: Value) -> bool:
    return value.data is not None and value.data.size == 1


def _scalar(value: Value) -> Tensor:
    assert value.data is not None
    number = te.const(value.data.item(), value.dtype)
    return te.compute(value.shape, lambda *at: number, "scalar")
