"""A node that calls a function, as the graph that it stands for.

The function is one of the model's own, or the body that ONNX's specification gives an operator.
"""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import AttributeProto, GraphProto, defs, helper

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters import OPSETS
from tilewright.frontend.onnx.tensors import TYPE_CODES
from tilewright.frontend.onnx.traversal import Extent, extent_of, nested_nodes
from tilewright.graph.graph import Value


class Functions:
    """A model's own and the standard ones. A model that would expand past a limit is refused."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._local = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._versions = _versions(model.opset_import)
        calls = {key: {_callee(x) for x, *_ in nested_nodes(f.node)} for key, f in self._local.items()}
        try:
            callees_first = [key for key in TopologicalSorter(calls).static_order() if key in self._local]
        except CycleError as error:
            raise ModelError(f"the function {error.args[1][0][1]!r} calls itself.") from None
        extents: dict[tuple[str, str, str], Extent] = {}
        for key in callees_first:
            extents[key] = extent_of(self._local[key].node, lambda node: extents.get(_callee(node)))
        extent_of(model.graph.node, lambda node: extents.get(_callee(node)))

    def local(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The model's own function that the node calls."""
        return self._local.get(_callee(node))

    def defines(self, node: onnx.NodeProto, opset: int) -> bool:
        return self.local(node) is not None or self._schema(node, opset) is not None

    def expand(self, node: onnx.NodeProto, inputs: Sequence[object], opset: int) -> tuple[GraphProto, int]:
        """A graph that reads nothing from outside, and the default domain's opset inside it.

        Its inputs and outputs stand for the node's by position. One that the node leaves out is named "".
        """
        if (function := self.local(node)) is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        else:
            schema = self._schema(node, opset)
            assert schema is not None
            function = _standard_body(schema, node, inputs, self._version(node, opset))
            declared = schema.attributes.items()
            defaults = {name: a.default_value for name, a in declared if a.default_value.type}
        if len(node.input) > len(function.input) or any(node.output[len(function.output) :]):
            raise ModelError(
                f"its function has {len(function.input)} inputs and {len(function.output)} outputs."
            )
        inputs_given = [formal if actual else "" for formal, actual in zip(function.input, node.input)]
        outputs_asked = [formal if actual else "" for formal, actual in zip(function.output, node.output)]
        graph = GraphProto(
            name=function.name,
            node=function.node,
            input=[onnx.ValueInfoProto(name=name) for name in inputs_given],
            output=[onnx.ValueInfoProto(name=name) for name in outputs_asked],
        )
        absent = set(function.input) - set(inputs_given)
        for inner, *_ in list(nested_nodes(graph.node)):
            inner.input[:] = ["" if name in absent else name for name in inner.input]
            _resolve_references(inner, defaults | {attribute.name: attribute for attribute in node.attribute})
        if (inner_opset := _versions(function.opset_import).get("", opset)) not in OPSETS:
            raise UnsupportedError(
                f"its function uses opset {inner_opset}, and {OPSETS[0]} to {OPSETS[-1]} are supported."
            )
        return graph, inner_opset

    def _version(self, node: onnx.NodeProto, opset: int) -> int:
        return self._versions.get(node.domain, 1) if _domain(node.domain) else opset

    def _schema(self, node: onnx.NodeProto, opset: int) -> defs.OpSchema | None:
        version = self._version(node, opset)
        try:
            schema = defs.get_schema(node.op_type, version, _domain(node.domain))
        except (defs.SchemaError, TypeError):
            return None
        return schema if any(since <= version for since in body_versions(schema)) else None


def body_versions(schema: defs.OpSchema) -> list[int]:
    """The opsets for which the specification spells out a body."""
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _standard_body(
    schema: defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[object], opset: int
) -> onnx.FunctionProto:
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise UnsupportedError(f"the attribute {attribute.name!r} is not supported in opset {opset}.")
        if attribute.type != schema.attributes[attribute.name].type.value:  # type: ignore[attr-defined]
            raise ModelError(f"the attribute {attribute.name!r} has the wrong type.")
    if len(node.input) < schema.min_input or not all(node.input[: schema.min_input]):
        raise ModelError(f"it needs {schema.min_input} inputs.")
    version = max(since for since in body_versions(schema) if since <= opset)
    try:
        if version in schema.function_opset_versions:  # type: ignore[attr-defined]
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, node.SerializeToString(), [_type_of(value).SerializeToString() for value in inputs]
            )
    except (RuntimeError, defs.SchemaError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(str(error)) from None
    if not data:
        raise UnsupportedError("ONNX defines no body for it with these attributes and types.")
    function = onnx.FunctionProto()
    function.ParseFromString(data)
    return function


def _type_of(value: object) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    dims = [n if isinstance(n, int) else None for n in value.shape]
    return helper.make_tensor_type_proto(TYPE_CODES[value.dtype], dims)


def _resolve_references(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """A reference to an attribute that has neither a value nor a default is left out."""
    for position, attribute in reversed(list(enumerate(node.attribute))):
        if not attribute.ref_attr_name:
            continue
        if (found := given.get(attribute.ref_attr_name)) is None:
            del node.attribute[position]
        elif found.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            raise UnsupportedError(f"passing the graph {found.name!r} to a function is not supported.")
        else:
            name = attribute.name
            attribute.CopyFrom(found)
            attribute.name = name


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return _domain(node.domain), node.op_type, node.overload


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}
