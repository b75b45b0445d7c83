"""What a model declares and uses, found without converting it."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from tilewright.errors import InputError, ModelError, OpenInputsError, printable
from tilewright.frontend.onnx.converters import CONVERTERS
from tilewright.frontend.onnx.functions import Functions
from tilewright.frontend.onnx.tensors import type_name
from tilewright.frontend.onnx.traversal import live_nodes, operator_name
from tilewright.ir.index import Size, Var
from tilewright.runtime.feeds import unknown_name

Dims: TypeAlias = Sequence[int | str | None]  # a name, None or -1 leaves a size open


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a symbol or None; `dims` is None if the rank is unknown."""

    name: str
    dtype: str
    dims: tuple[int | str | None, ...] | None

    @property
    def shape_text(self) -> str:
        return (
            "[...]"
            if self.dims is None
            else f"[{', '.join('?' if d is None else printable(d) for d in self.dims)}]"
        )

    def __str__(self) -> str:
        return f"{self.name!r}: {self.dtype}{self.shape_text}"


@dataclass(frozen=True)
class UnsupportedNode:
    name: str
    operator: str


@dataclass(frozen=True)
class ModelDescription:
    """`operators` counts the nodes that the outputs depend on, however nested, the commonest first."""

    opset: int | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: Mapping[str, int]
    unsupported: tuple[UnsupportedNode, ...]


def describe_model(model: onnx.ModelProto) -> ModelDescription:
    graph, functions = model.graph, Functions(model)
    opset = _opset(model.opset_import) or (1 if 0 < model.ir_version < 3 else None)
    nodes = list(_reached(graph, functions, opset or 1))
    constants = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    return ModelDescription(
        opset=opset,
        inputs=tuple(_port(entry) for entry in graph.input if entry.name not in constants),
        outputs=tuple(map(_port, graph.output)),
        operators=dict(Counter(operator_name(node) for node, _ in nodes).most_common()),
        unsupported=tuple(
            UnsupportedNode(node.name or next(filter(None, node.output)), operator_name(node))
            for node, version in nodes
            if operator_name(node) not in CONVERTERS and not functions.defines(node, version)
        ),
    )


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return max((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default=None)


def _reached(
    graph: onnx.GraphProto, functions: Functions, opset: int
) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Each live node and its opset, also in subgraphs and, once, in each function that is called."""
    pending, called = [(graph, opset)], set[tuple[str, str, str]]()
    while pending:
        graph, opset = pending.pop()
        for node in live_nodes(graph):
            yield node, opset
            pending += [(attribute.g, opset) for attribute in node.attribute if attribute.HasField("g")]
            if (function := functions.local(node)) and (
                key := (node.domain, node.op_type, node.overload)
            ) not in called:
                called.add(key)
                outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
                body = onnx.GraphProto(node=function.node, output=outputs)
                pending.append((body, _opset(function.opset_import) or opset))


def _port(entry: onnx.ValueInfoProto) -> Port:
    if not isinstance(entry.name, str):  # protobuf gives bytes that it cannot decode as they are
        raise ModelError(f"the name {entry.name!r} is not UTF-8 text. Export the model again.")
    kind, tensor = entry.type.WhichOneof("value"), entry.type.tensor_type
    if kind not in (None, "tensor_type"):
        return Port(entry.name, str(kind).removesuffix("_type"), None)
    dims = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(entry.name, type_name(tensor.elem_type), dims)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Exporters also write an unknown size as -1 or "?", and two of those need not be equal.
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "*", "-1", "None") else str(dim.dim_param)


# The shape of each input, from what the model declares and what the caller gives. Open sizes are symbols.


def resolve_shapes(inputs: Sequence[Port], given: Mapping[str, Dims]) -> dict[str, tuple[Size, ...]]:
    if not isinstance(given, Mapping):
        raise InputError(f"input_shapes maps names to shapes, as in {{'x': (1, 3)}}, but it is {given!r}.")
    ports = {port.name: port for port in inputs}
    shapes: dict[str, Dims] = {}
    symbols: dict[str, tuple[int, str]] = {}  # each one's size, and the input that gave it
    for name, sizes in given.items():
        if name not in ports:
            raise unknown_name("input", name, ports)
        shapes[name] = _checked(ports[name], sizes)
        for dim, size in zip(ports[name].dims or (), shapes[name]):
            if (
                isinstance(dim, str)
                and isinstance(size, int)
                and symbols.setdefault(dim, (size, name))[0] != size
            ):
                first, other = symbols[dim]
                raise InputError(
                    f"the dimension {dim!r} is {first} in the input {other!r} but {size} in {name!r}."
                )
    if unranked := [port for port in inputs if port.name not in shapes and port.dims is None]:
        message = f"these inputs have no rank: {', '.join(map(str, unranked))}."
        raise OpenInputsError(message, shapes=tuple(port.name for port in unranked))
    sizes_by_name: dict[str, Size] = {name: size for name, (size, _) in symbols.items()}

    def size_at(port: Port, dims: Dims, axis: int) -> Size:
        declared = port.dims[axis] if port.dims else None
        dim = declared if dims[axis] is None or isinstance(declared, int) else dims[axis]
        if isinstance(dim, int):
            return dim
        name = dim or f"{port.name}.{axis}"
        return sizes_by_name.setdefault(name, Var(name, least=0, typical=_typical(dims, axis)))

    found = {port: shapes.get(port.name, port.dims or ()) for port in inputs}
    return {p.name: tuple(size_at(p, dims, axis) for axis in range(len(dims))) for p, dims in found.items()}


def _typical(dims: Dims, axis: int) -> int:
    """A guess from where a size stands: a batch, an image's side, or else a sequence."""
    if axis == 0 and len(dims) > 1:
        return 1
    return 224 if len(dims) == 4 and any(dims[channels] in (1, 3, 4) for channels in (1, 3)) else 128


def _checked(port: Port, sizes: Dims) -> Dims:
    try:
        if isinstance(sizes, str | bytes):
            raise TypeError
        shape = tuple(n if n is None or isinstance(n, str) else operator.index(n) for n in sizes)
    except TypeError:
        raise InputError(
            f"the shape of {port.name!r} must be a list of whole numbers, not {sizes!r}."
        ) from None
    subject = f"the shape {list(shape)} given for {port.name!r}"
    if any(isinstance(n, int) and n < -1 for n in shape):
        raise InputError(f"{subject} has a negative size. Only -1, which leaves a size open, is allowed.")
    shape = tuple(None if n == -1 else n for n in shape)
    if port.dims is not None and len(shape) != len(port.dims):
        raise InputError(f"{subject} has rank {len(shape)}, but the model declares {port.shape_text}.")
    for axis, (dim, size) in enumerate(zip(port.dims or (), shape)):
        if isinstance(dim, int) and size not in (dim, None):
            raise InputError(
                f"{subject} contradicts the model, which fixes axis {axis} of {port.shape_text}."
            )
    return shape
