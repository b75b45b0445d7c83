"""Nodes that are compiled as one kernel."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from tilewright import te
from tilewright.graph.graph import Node, Value
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel, Tensor


@dataclass(frozen=True, eq=False)
class Group:
    """`nodes` run in order, and only the last one's result is stored. `anchor` is the main computation.

    `derived` gives the nodes that make some constant inputs, which run only when the data is wanted.
    """

    nodes: tuple[Node, ...]
    anchor: Node | None = None
    derived: Mapping[Value, Node] = field(default_factory=dict)
    half: bool = False  # whether the anchor's inputs are rounded to float16

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @cached_property
    def tensors(self) -> dict[Value, Tensor]:
        """The tensor expression of every value. Scalar constants are written into the formulas."""
        found: dict[Value, Tensor] = {}
        for node in self.nodes:
            for value in node.inputs:
                if value not in found:
                    found[value] = (
                        _scalar(value) if _is_scalar(value) else value.placeholder(f"in{len(found)}")
                    )
            found[node.output] = node.define([found[value] for value in node.inputs])[1]
        return found

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        inside = {node.output for node in self.nodes}
        read = dict.fromkeys(value for node in self.nodes for value in node.inputs)
        return tuple(value for value in read if value not in inside and not _is_scalar(value))

    def is_constant(self, value: Value) -> bool:
        return value.data is not None or value in self.derived

    def data(self, value: Value) -> NDArray[Any]:
        if value.data is not None:
            return value.data
        node = self.derived[value]
        return node.evaluate([self.data(source) for source in node.inputs])

    def kernel(self, layouts: Mapping[Value, Layout]) -> Kernel:
        tensors = self.tensors
        return Kernel(
            tuple(tensors[value] for value in self.inputs),
            (tensors[self.output],),
            {tensors[value]: layouts[value] for value in (*self.inputs, self.output) if value in layouts},
            frozenset(tensors[value] for value in self.inputs if self.is_constant(value)),
        )

    def signature(self, layouts: Mapping[Value, Layout]) -> Hashable:
        """Equal for two groups only if their kernels are the same."""
        numbers = {value: n for n, value in enumerate((*self.inputs, *(node.output for node in self.nodes)))}

        def describe(value: Value) -> Hashable:
            identity = numbers[value] if value in numbers else self.data(value).tobytes()
            return identity, value.shape, value.dtype, self.is_constant(value), layouts.get(value)

        return tuple(
            (node.op, repr(node.attrs), tuple(map(describe, (*node.inputs, node.output))))
            for node in self.nodes
        )


def _is_scalar(value: Value) -> bool:
    return value.data is not None and value.data.size == 1


def _scalar(value: Value) -> Tensor:
    assert value.data is not None
    number = te.const(value.data.item(), value.dtype)
    return te.compute(value.shape, lambda *at: number, "scalar")
