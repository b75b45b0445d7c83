"""One ONNX node as a converter sees it: checked access to its inputs and attributes."""

import copy
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto

from tilewright import limits
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.inputs import supported_type
from tilewright.frontend.onnx.tensors import type_name
from tilewright.frontend.onnx.traversal import label
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Item
from tilewright.graph.origins import refusal
from tilewright.graph.sequences import TensorSequence
from tilewright.ir.expr import FLOATS, INTEGERS
from tilewright.ir.index import Size, known, product, symbols
from tilewright.ops.arguments import checked_axis
from tilewright.ops.movement import reshaped

Converter: TypeAlias = Callable[["OnnxNode"], Value | Sequence[Item]]


class RunGraph(Protocol):
    """Converts a subgraph, which sees the names around its node, into the node's graph or into `graph`."""

    def __call__(
        self, proto: onnx.GraphProto, arguments: Sequence[Item], graph: Graph | None = None
    ) -> list[Item]: ...


class OnnxNode:
    """It notes what was read, so that an input or attribute which no converter knows is never ignored.

    An attribute with no default is required. Errors need not name the node: the importer adds that.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: Sequence[Item],
        graph: Graph,
        opset: int,
        used: Container[str],
        run_graph: RunGraph,
    ) -> None:
        self.proto, self.graph, self.opset, self.label = proto, graph, opset, label(proto)
        self.apply, self.run_graph = graph.apply, run_graph
        self.items, self._used = inputs, used
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_inputs = {i for i, value in enumerate(inputs) if value is not None}
        self._unread_attributes = set(self._attributes)

    def with_inputs(self, *inputs: Item) -> "OnnxNode":
        """For another operator's converter, which then reads this node's attributes."""
        twin = copy.copy(self)
        twin.items, twin._unread_inputs = inputs, set()
        if len(inputs) > len(self.proto.input):  # messages name an input by its place
            twin.proto = copy.deepcopy(self.proto)
            twin.proto.input.extend([""] * (len(inputs) - len(self.proto.input)))
        return twin

    def anything(self, position: int = 0) -> Item:
        self._unread_inputs.discard(position)
        return self.items[position] if position < len(self.items) else None

    def sequence(self, position: int = 0) -> TensorSequence:
        if not isinstance(found := self.anything(position), TensorSequence):
            raise ModelError(f"input {position} must be a sequence.")
        return found

    def optional(self, position: int) -> Value | None:
        if not isinstance(found := self.anything(position), Value | None):
            raise ModelError(f"input {position} must be a tensor, not a sequence.")
        return found

    def input(self, position: int = 0) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing.")
        return value

    def floats(self, position: int = 0) -> Value:
        """An input of an operator that is implemented only for floats."""
        if (value := self.input(position)).dtype not in FLOATS:
            raise UnsupportedError(f"it is supported for floats, not for {value.dtype}.")
        return value

    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(len(self.items), 1))]

    def constant(self, position: int) -> NDArray[Any]:
        """An input that must be known now, because it decides a rank or the like."""
        return self.data_of(self.input(position), f"its input {self.proto.input[position]!r}")

    def data_of(self, value: Value, subject: str) -> NDArray[Any]:
        if value.data is None:
            message = f"{subject} must be a constant, but is known only at run time."
            raise refusal(self.graph, [value], message)
        return value.data

    def known(self, n: Size, subject: str) -> int:
        if isinstance(n, int):
            return n
        raise refusal(self.graph, symbols(n), f"{subject} must be known at compile time, but is {n}.")

    def sizes(self, position: int, default: Sequence[Size] | None = None) -> tuple[Size, ...]:
        """A list of integers that may be constant, symbolic or computed in a run."""
        if default is not None and self.optional(position) is None:
            return tuple(default)
        value, name = self.input(position), self.proto.input[position]
        if value.dtype not in INTEGERS or len(value.shape) > 1:
            raise ModelError(f"{name!r} must be a list of integers, not {value.dtype}{list(value.shape)}.")
        check_length(self.known(product(value.shape), f"the length of {name!r}"), f"the list {name!r}")
        if value.data is not None:
            return tuple(map(int, value.data.flat))
        return tuple(
            self.graph.integer_of(n, f"{name}[{i}]") for i, n in enumerate(self.graph.scalars(value))
        )

    def size(self, position: int) -> Size:
        value = self.scalar(position)
        if value.dtype not in INTEGERS:
            raise ModelError(f"{self.proto.input[position]!r} must be an integer, not {value.dtype}.")
        return self.graph.integer_of(self.graph.scalars(value)[0], self.proto.input[position])

    def scalar(self, position: int) -> Value:
        """An input of one element, without its axes."""
        value = self.input(position)
        if any(isinstance(n, int) and n != 1 for n in value.shape):
            raise ModelError(f"{self.proto.input[position]!r} must be one value, not {list(value.shape)}.")
        return self.apply(reshaped, self.graph.conform(value, [1] * len(value.shape)), shape=())

    def moved_sizes(
        self, name: str, position: int, since: int, default: Sequence[Size] | None = None
    ) -> tuple[Size, ...]:
        """As `moved_integers`, for a list that need not be known now."""
        if self.opset >= since:
            return self.sizes(position, default)
        return self.integers(name) if default is None or self.has(name) else tuple(default)

    def constant_integers(self, position: int, default: Sequence[int] | None = None) -> tuple[int, ...]:
        if default is None or self.optional(position) is not None:
            self.constant(position)  # refuses a list that is known only in a run
        return tuple(map(known, self.sizes(position, default)))

    def constant_scalar(self, position: int) -> Any:
        if (data := self.constant(position)).size != 1:
            raise ModelError(f"{self.proto.input[position]!r} must be one value, not {list(data.shape)}.")
        return data.item()

    def moved_integers(
        self, name: str, position: int, since: int, default: Sequence[int] | None = None
    ) -> tuple[int, ...]:
        """A list that was an attribute until the opset `since` made it an input."""
        if self.opset >= since:
            return self.constant_integers(position, default)
        return self.integers(name, default)

    def has(self, name: str) -> bool:
        return name in self._attributes

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot change the result."""
        self._unread_attributes.difference_update(names)

    def attribute(self, name: str, kind: int, default: object = None) -> Any:
        self.ignore(name)
        if (found := self._attributes.get(name)) is None:
            if default is None:
                raise ModelError(f"the attribute {name!r} is missing.")
            return default
        if found.type != kind or found.ref_attr_name:
            wanted = next(text for text, code in AttributeProto.AttributeType.items() if code == kind)
            raise ModelError(f"the attribute {name!r} must be of type {wanted}.")
        return onnx.helper.get_attribute_value(found)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.attribute(name, AttributeProto.INT, default))

    def element_type(self, name: str, default: str = "", subject: str = "its result") -> str:
        """An attribute that holds ONNX's number for a type."""
        if default and not self.has(name):
            return default
        return supported_type(type_name(self.integer(name)), subject)

    def flag(self, name: str, default: bool = False) -> bool:
        return self.integer(name, default) != 0

    def number(self, name: str, default: float | None = None) -> float:
        return float(self.attribute(name, AttributeProto.FLOAT, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self.attribute(name, AttributeProto.INTS, default))

    def choice(self, name: str, *supported: str) -> str:
        """A text attribute. The first supported value is the default."""
        text: str = self.attribute(name, AttributeProto.STRING, b"").decode(errors="replace") or supported[0]
        if text not in supported:
            raise UnsupportedError(f"{name}={text!r} is not supported. These are: {', '.join(supported)}.")
        return text

    def axis(self, x: Value, default: int | None = None) -> int:
        return checked_axis(self.integer("axis", default), len(x.shape))

    def wants(self, position: int) -> bool:
        """Whether anything reads this output."""
        return position < len(self.proto.output) and self.proto.output[position] in self._used

    def check_all_read(self) -> None:
        for name in sorted(self._unread_attributes, key=str):
            raise UnsupportedError(f"the attribute {name!r} is not supported in opset {self.opset}.")
        for position in sorted(self._unread_inputs):
            raise ModelError(f"in opset {self.opset} it takes no input {position}.")


def check_length(length: int, subject: str) -> None:
    """Of a list that the compiler holds item by item."""
    if length > limits.LIST_LENGTH:
        raise UnsupportedError(
            f"{subject} has {length:,} items, past the limit of {limits.LIST_LENGTH:,}. Check what makes it."
        )


def scalar(number: float, like: Value) -> Value:
    return Value.of(np.array(number, like.dtype))
