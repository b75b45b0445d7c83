"""What linking starts from: a call of a compiled kernel for each group, and the weights packed for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.codegen import KernelCode
from tilewright.graph.graph import Graph, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.symbolic import with_symbols
from tilewright.ir.expr import all_of, itemsize, op
from tilewright.ir.index import Size, index, known, name_of, size
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr
from tilewright.link.memory import aligned
from tilewright.runtime import TensorSpec, allocate
from tilewright.schedule import Schedule


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """A kernel in each of its forms. Groups that are alike share one."""

    schedule: Schedule
    code: KernelCode


@dataclass(frozen=True, eq=False)
class KernelCall:
    group: FusionGroup
    kernel: CompiledKernel
    gemv: "KernelCall | None" = None  # runs instead, in the same workspace, if its group's `ones` are all 1

    @property
    def operands(self) -> list[tuple[Value, Layout]]:
        return list(zip((*self.group.inputs, self.group.output), self.kernel.schedule.plan.operand_layouts))

    @property
    def applies(self) -> Expr:
        """Of a `gemv`: whether it runs instead."""
        return all_of([op("eq", var, index(1)) for var in self.group.ones])

    def in_graph(self, n: Size) -> Size:
        """A size of the kernel, in the graph's symbols."""
        found: Size = with_symbols(n, {own: var for var, own in self.group.sizes.items()})
        return found


class Constants(NamedTuple):
    """All the weights, in the order that they are used."""

    memory: NDArray[np.uint8]
    offsets: dict[tuple[Value, Layout], int]


def pack_constants(calls: Sequence[KernelCall]) -> Constants:
    offsets: dict[tuple[Value, Layout], int] = {}
    sources, top = [], 0
    for call in calls:
        for operand in call.operands:
            if call.group.is_constant(operand[0]) and operand not in offsets:
                sources.append(call.group)
                offsets[operand], top = top, top + aligned(known(stored_bytes(*operand)))
    memory = allocate(top)
    for group, ((value, layout), start) in zip(sources, offsets.items()):
        place = memory[start : start + known(stored_bytes(value, layout))]
        layout.pack(group.data(value), place.view(value.dtype))
    return Constants(memory, offsets)


def stored_bytes(value: Value, layout: Layout) -> Size:
    return size(layout.elements(value.shape) * itemsize(value.dtype))


def plain_bytes(value: Value) -> Size:
    return stored_bytes(value, Layout.plain(len(value.shape)))


def specs_of(graph: Graph) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The inputs and the outputs, with each symbolic dimension by its name or its formula."""

    def spec(side: str, name: str, value: Value) -> TensorSpec:
        shape = (n if isinstance(n, int) else graph.declared.get(n, name_of(n)) for n in value.shape)
        holds = graph.containers.get((side, name))
        in_place = bool(graph.state and value is graph.state.holder)
        return TensorSpec(name, tuple(shape), value.dtype, holds=holds, in_place=in_place)

    inputs = tuple(spec("input", x.name, x) for x in graph.inputs)
    return inputs, tuple(spec("output", *output) for output in graph.outputs)
