"""One ATen call as a converter sees it: its results' types, and ways to add operators to the graph."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

from tilewright import ops
from tilewright.errors import UnsupportedError
from tilewright.frontend.onnx.converters import CONVERTERS as ONNX_CONVERTERS
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.pytorch.aten import AtenCall, AtenGraph, Ref, TensorType
from tilewright.frontend.pytorch.symbols import Symbols
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Item
from tilewright.graph.precision import widened
from tilewright.ir.expr import FP16_TYPES
from tilewright.ir.index import Index, Size, product
from tilewright.ops.movement import reshaped

Operand: TypeAlias = Value | Size | float  # a tensor, or a number of Python's
Converter: TypeAlias = Callable[..., Value | Sequence[Item] | None]

_OPSET = 23


@dataclass
class Views:
    """What each value is merely a reshaping or a broadcast of. ATen flattens tensors around every matmul."""

    reshaped: dict[Value, Value] = field(default_factory=dict)
    expanded: dict[Value, Value] = field(default_factory=dict)


@dataclass
class AtenNode:
    """A converter takes this, and then the operator's own arguments. 16-bit floats arrive as float32."""

    call: AtenCall
    graph: Graph
    symbols: Symbols
    views: Views
    used: Container[Ref]
    run_graph: Callable[[AtenGraph, Sequence[Any], Graph], list[Item]]

    @property
    def result(self) -> TensorType:
        found = self.call.results[0]
        assert isinstance(found, TensorType)
        return found

    @property
    def dtype(self) -> str:
        """That its first result is computed in."""
        return "float32" if self.result.dtype in FP16_TYPES else self.result.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        """Of its first result, as PyTorch inferred it."""
        return tuple(map(self.symbols.size, self.result.dims))

    def wants(self, position: int) -> bool:
        return Ref(self.call.name, position) in self.used

    def onnx(self, operator: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.onnx_results(1, operator, *inputs, **attributes)[0]

    def onnx_results(
        self, count: int, operator: str, *inputs: Value | None, **attributes: Any
    ) -> list[Value]:
        for name, given in attributes.items():
            if any(isinstance(x, Index) for x in (given if isinstance(given, list) else [given])):
                raise UnsupportedError(f"its {name} must not depend on a dynamic size. Make that size fixed.")
        names = ["" if x is None else x.name for x in inputs]
        proto = onnx.helper.make_node(operator, names, [self.call.name] * count, **attributes)
        node = OnnxNode(proto, inputs, self.graph, _OPSET, proto.output, _no_subgraph)
        found = ONNX_CONVERTERS[operator](node)
        node.check_all_read()
        return [found] if isinstance(found, Value) else [x for x in found if isinstance(x, Value)]

    def tensor(self, x: Operand, dtype: str = "") -> Value:
        """In that type, or else in the one that the result is computed in."""
        if isinstance(x, Index):
            x = self.graph.from_sizes([x], ())
        elif not isinstance(x, Value):
            x = Value.of(np.array(x))
        return self.graph.apply(ops.cast, x, dtype=dtype or self.dtype)

    def exactly(self, x: Operand, dtype: str) -> Value:
        """Rounded to a type that may have 16 bits, and then ready to compute with."""
        return widened(self.graph, self.tensor(x, dtype), exact=True)

    def integers(self, *sizes: Size) -> Value:
        return self.graph.from_sizes(sizes)

    def reshaped(self, x: Value, shape: Sequence[Size]) -> Value:
        source, shape = self.views.reshaped.get(x, x), tuple(shape)
        counts = product(source.shape), product(shape)
        self.graph.require_equal(*counts, f"cannot reshape {x.shape} to {shape}.")
        found = self.graph.apply(ops.reshape if counts[0] == counts[1] else reshaped, source, shape=shape)
        if found is not source:
            self.views.reshaped[found] = source
        return found

    def expanded(self, x: Value, shape: Sequence[Size]) -> Value:
        found = self.graph.apply(ops.broadcast_to, self.graph.stretch(x, shape), shape=tuple(shape))
        if found is not x:
            self.views.expanded[found] = x
        return found

    def permuted(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.graph.apply(ops.transpose, x, perm=tuple(order))


def axis_of(x: Value, dim: int) -> int:
    """A scalar counts as having one axis."""
    return dim % max(len(x.shape), 1)


def _no_subgraph(*_: object, **__: object) -> list[Item]:
    raise UnsupportedError("it needs a subgraph.")
