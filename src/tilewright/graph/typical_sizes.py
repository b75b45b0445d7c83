"""Cost models guess each dynamic size. If a model's strides would leave little of a guess, it was too low."""

import math

from tilewright.graph.graph import Graph, Value
from tilewright.ir.index import Index, symbols, typical

_LEAST_SIDE, _LEAST_LENGTH = 7, 32  # of a model's smallest image, and of its shortest sequence
_MOST_TYPICAL = 2**14


def raise_typical_sizes(graph: Graph) -> None:
    """So a signal of 128 samples becomes a second of speech, unless it comes in chunks with a state."""
    shapes = [node.output.shape for inner in graph.nested() for node in inner.nodes]
    derived = {n for shape in shapes for n in shape if isinstance(n, Index) and math.isinf(n.range[1])}
    results = {_outline(value) for _, value in graph.outputs}
    for value in graph.inputs:
        has_state = any(x is not value and len(x.shape) > 1 and _outline(x) in results for x in graph.inputs)
        least = 1 if has_state else _LEAST_SIDE if len(value.shape) > 3 else _LEAST_LENGTH
        for var in symbols(*value.shape):
            own = [n for n in derived if n.free == {var}]
            while least < var.typical < _MOST_TYPICAL and min(map(typical, own), default=least) < least:
                var.typical *= 2


def _outline(value: Value) -> object:
    return value.dtype, tuple(n if isinstance(n, int) else None for n in value.shape)
