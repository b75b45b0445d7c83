"""A model's tensors as a program holds them: sizes in bytes, descriptions, and packed weights."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright.graph.graph import Graph, Value
from tilewright.ir.expr import itemsize
from tilewright.ir.index import Size, known, name_of, size
from tilewright.ir.layout import Layout
from tilewright.link.calls import KernelCall
from tilewright.link.memory import aligned
from tilewright.runtime import TensorSpec, allocate


def pack_constants(steps: Sequence[KernelCall]) -> tuple[NDArray[np.uint8], dict[tuple[Value, Layout], int]]:
    """All the weights, in the order that they are used, and the offset of each."""
    offsets: dict[tuple[Value, Layout], int] = {}
    sources, top = [], 0
    for step in steps:
        for operand in step.operands:
            if step.group.is_constant(operand[0]) and operand not in offsets:
                sources.append(step.group)
                offsets[operand], top = top, top + aligned(known(stored_bytes(*operand)))
    memory = allocate(top)
    for group, ((value, layout), start) in zip(sources, offsets.items()):
        layout.pack(
            group.data(value), memory[start : start + known(stored_bytes(value, layout))].view(value.dtype)
        )
    return memory, offsets


def stored_bytes(value: Value, layout: Layout) -> Size:
    return size(layout.elements(value.shape) * itemsize(value.dtype))


def plain_bytes(value: Value) -> Size:
    return stored_bytes(value, Layout.plain(len(value.shape)))


def specs_of(graph: Graph) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The inputs and the outputs, with each open size by its name or its formula."""

    def spec(name: str, value: Value) -> TensorSpec:
        shape = (n if isinstance(n, int) else graph.declared.get(n, name_of(n)) for n in value.shape)
        return TensorSpec(name, tuple(shape), value.dtype)

    return tuple(spec(x.name, x) for x in graph.inputs), tuple(spec(*output) for output in graph.outputs)
