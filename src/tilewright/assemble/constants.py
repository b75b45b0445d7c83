"""Pack a model's weights as its kernels want them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright.assemble.steps import Step
from tilewright.graph.graph import Value
from tilewright.graph.memory import aligned
from tilewright.ir.expr import itemsize
from tilewright.ir.index import known
from tilewright.ir.layout import Layout
from tilewright.runtime import allocate


def pack_constants(steps: Sequence[Step]) -> tuple[NDArray[np.uint8], dict[tuple[Value, Layout], int]]:
    """All the weights, in the order that they are used, and the offset of each."""
    offsets: dict[tuple[Value, Layout], int] = {}
    sources, top = [], 0
    for step in steps:
        for operand in step.operands:
            if step.group.is_constant(operand[0]) and operand not in offsets:
                sources.append(step.group)
                offsets[operand], top = top, top + aligned(stored_bytes(*operand))
    memory = allocate(top)
    for group, ((value, layout), start) in zip(sources, offsets.items()):
        layout.pack(group.data(value), memory[start : start + stored_bytes(value, layout)].view(value.dtype))
    return memory, offsets


def stored_bytes(value: Value, layout: Layout) -> int:
    return known(layout.elements(value.shape)) * itemsize(value.dtype)
