"""What a model declares and uses, found without converting it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx

from tilewright.errors import ModelError
from tilewright.frontend import Port
from tilewright.frontend.onnx.converters import CONVERTERS
from tilewright.frontend.onnx.functions import Functions
from tilewright.frontend.onnx.tensors import type_name
from tilewright.frontend.onnx.traversal import live_nodes, operator_name

_PASSES_ON = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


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
    defaults: tuple[Port, ...]  # initialisers that may be fed instead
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
        defaults=tuple(_port(x) for x in graph.input if x.name in constants and model.ir_version >= 4),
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
            function, key = functions.local(node), (node.domain, node.op_type, node.overload)
            if function and key not in called:
                called.add(key)
                outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
                body = onnx.GraphProto(node=function.node, output=outputs)
                pending.append((body, _opset(function.opset_import) or opset))


def _port(entry: onnx.ValueInfoProto) -> Port:
    if not isinstance(entry.name, str):  # protobuf gives bytes that it cannot decode as they are
        raise ModelError(f"the name {entry.name!r} is not UTF-8 text. Export the model again.")
    held, words = entry.type, []
    for holder in ("optional", "sequence"):
        if held.HasField(f"{holder}_type"):
            held = getattr(held, f"{holder}_type").elem_type
            words.append(holder)
    if (other := held.WhichOneof("value")) not in (None, "tensor_type"):
        return Port(entry.name, str(other).removesuffix("_type"), None)
    tensor = held.tensor_type
    dims = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(entry.name, type_name(tensor.elem_type), dims, " ".join(words) or "tensor")


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Exporters also write an unknown size as -1 or "?", and two of those need not be equal.
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "*", "-1", "None") else str(dim.dim_param)


def shortest_table(name: str, graph: onnx.GraphProto) -> int:
    """The length of the shortest table that the input indexes, or 0."""
    tables, names, lengths = {t.name: t.dims for t in graph.initializer}, {name}, []
    for node in graph.node:
        if node.op_type in _PASSES_ON and names.intersection(node.input[:1]):
            names.update(node.output)
        elif node.op_type == "Gather" and names.intersection(node.input[1:]) and node.input[0] in tables:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            lengths += list(tables[node.input[0]])[axis:][:1]
    return min(lengths, default=0)
