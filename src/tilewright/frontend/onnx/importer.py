"""Converts a model's nodes one by one, and gives every failure the name of its node."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx

from tilewright.activity import counted
from tilewright.errors import ExpressionError, ModelError, OpenInputsError, UnsupportedError, printable
from tilewright.frontend import fed_ports
from tilewright.frontend.inputs import new_graph
from tilewright.frontend.onnx.converters import CONVERTERS, OPSETS
from tilewright.frontend.onnx.converters.packed import expanded, read_packed
from tilewright.frontend.onnx.description import ModelDescription, describe_model
from tilewright.frontend.onnx.forks import Walk
from tilewright.frontend.onnx.functions import Functions
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.precision import in_single_precision
from tilewright.frontend.onnx.tensors import array_of
from tilewright.frontend.onnx.traversal import check_node_count, label, live_nodes, operator_name, reads
from tilewright.graph.containers import add_output
from tilewright.graph.graph import Graph, Value, check_extent
from tilewright.graph.items import Item, settled
from tilewright.graph.origins import refusal
from tilewright.graph.precision import round_for_all_readers
from tilewright.graph.simplify import without_dead_nodes
from tilewright.graph.sizes import ContradictionError
from tilewright.graph.symbolic import MOST_ELEMENTS
from tilewright.ir.index import symbols
from tilewright.ops.arguments import RankError
from tilewright.runtime.feeds import Shapes, Values

_OWN_LAYOUTS = "com.microsoft.nchwc.", "com.ms.internal.nhwc."
_NAMES_SHOWN = 5  # for each unsupported operator


def import_model(model: onnx.ModelProto, shapes: Shapes | None = None, values: Values | None = None) -> Graph:
    """The inputs in `values` become constants, and are not inputs of the graph."""
    description = describe_model(model)
    _checked_opset(description)  # which says more than a fault in the inputs would
    graph, arguments = new_graph(
        fed_ports(description.inputs, description.defaults, shapes, values), shapes, values
    )
    for port, result in zip(description.outputs, add_model(graph, model, description, arguments)):
        add_output(graph, port.name, result, port.dtype)
        if isinstance(result, Value):
            graph.declared |= {
                n: dim for n, dim in zip(result.shape, port.dims or ()) if isinstance(dim, str)
            }
    graph.declared |= {var: var.name for x in graph.inputs for var in symbols(*x.shape)}
    round_for_all_readers(graph)
    return without_dead_nodes(graph)


def add_model(
    graph: Graph, model: onnx.ModelProto, description: ModelDescription, arguments: Mapping[str, Item]
) -> list[Item]:
    """Add its nodes to a graph, and give its outputs."""
    opset = _checked_opset(description)
    if not description.outputs:
        raise ModelError("the model has no outputs.")
    named = {x for x in arguments.values() if isinstance(x, Value)}
    scope = _NameScope(Functions(model), opset, named, itertools.count(1), graph)
    return scope.run(model.graph, arguments, graph)


@dataclass(frozen=True)
class _NameScope:
    """The values by their ONNX names. An initialiser is decoded when it is first read."""

    functions: Functions
    opset: int
    named: set[Value]
    converted: Iterator[int]  # counts the nodes of the whole model
    graph: Graph
    items: dict[str, Item | onnx.TensorProto | onnx.SparseTensorProto] = field(default_factory=dict)
    outer: _NameScope | None = None
    used: Container[str] = ()
    # Exporters repeat themselves. Sharing the work also gives equal sizes from data one symbol.
    done: dict[Hashable, Sequence[Item]] = field(default_factory=dict)

    def run(self, proto: onnx.GraphProto, arguments: Mapping[str, Item], graph: Graph) -> list[Item]:
        """Add the nodes of `proto`, which is nested in this scope, to `graph`."""
        stored = {t.name: t for t in proto.initializer} | {t.values.name: t for t in proto.sparse_initializer}
        nodes = live_nodes(proto)
        last_reads = {name: number for number, node in enumerate(nodes) for name in reads(node)}
        last_reads |= {entry.name: len(nodes) for entry in proto.output}
        last_reads.pop("", None)
        scope = replace(self.inside(graph), items={**stored, **arguments}, used=last_reads)
        walk = Walk(scope, last_reads)
        for number, node in enumerate(nodes if graph.label else counted(nodes, "converting nodes")):
            walk.add(number, node)
        walk.finish(len(nodes))
        return [scope.find(entry.name) for entry in proto.output]

    def inside(self, graph: Graph) -> _NameScope:
        return replace(self, graph=graph, items={}, outer=self, done={})

    def add(self, node: onnx.NodeProto) -> None:
        check_node_count(next(self.converted))
        graph, around, root = self.graph, self.graph.label, self.graph.root
        graph.label = f"{around}: {label(node)}" if around else label(node)
        try:
            inputs = [self.find(name) for name in node.input]
            key = _computation(node, inputs, self.used)
            results = self.done.get(key)
            if results is None:
                converted = OnnxNode(node, inputs, graph, self.opset, self.used, partial(self.call, graph))
                draws, results = root.draws, self.convert(converted)
                if root.draws == draws:
                    self.done[key] = results
            for name, item in zip(node.output, results):
                self.define(name, item)
        except OpenInputsError as error:
            raise error.saying(f"{label(node)}: {error}") from None
        except UnsupportedError as error:
            raise UnsupportedError(f"{label(node)}: {error}") from None
        except (ModelError, ExpressionError) as error:
            raise ModelError(f"{label(node)}: {error}") from None
        except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
            # Sizes far beyond any memory, and the like, fail inside NumPy.
            raise ModelError(f"{label(node)} is malformed: {type(error).__name__}: {error}") from error
        finally:
            graph.label = around

    def call(
        self, here: Graph, proto: onnx.GraphProto, arguments: Sequence[Item], graph: Graph | None = None
    ) -> list[Item]:
        """As `run`, with arguments by position."""
        names = [entry.name for entry in proto.input]
        defaults = {t.name for t in proto.initializer}
        if len(arguments) > len(names) or not defaults.issuperset(names[len(arguments) :]):
            raise ModelError(f"its graph takes {len(names)} inputs, but is given {len(arguments)}.")
        return self.run(proto, dict(zip(names, arguments)), graph or here)

    def convert(self, node: OnnxNode) -> Sequence[Item]:
        proto, inputs = node.proto, node.items
        if self.functions.local(proto) or operator_name(proto) not in CONVERTERS:
            if not self.functions.defines(proto, self.opset):
                raise UnsupportedError("the operator is not supported.")
            body, opset = self.functions.expand(proto, inputs, self.opset)
            return replace(self, opset=opset, items={}, outer=None).call(node.graph, body, inputs)
        try:
            return in_single_precision(node, _convert)
        except (ExpressionError, ModelError, TypeError) as error:
            # With numbers for its sizes, the node either converts or shows what is really wrong with it.
            unknown = symbols(*(n for x in inputs if isinstance(x, Value) for n in x.shape))
            is_named = any(re.search(rf"(?<!\w){re.escape(x.name)}(?!\w)", str(error)) for x in unknown)
            to_blame = isinstance(error, TypeError) or is_named
            if not (unknown and to_blame) or isinstance(error, ContradictionError | RankError):
                raise
            names = ", ".join(printable(var.name) for var in unknown)
            raise refusal(node.graph, unknown, f"it needs to know the sizes {names}: {error}") from None

    def find(self, name: str) -> Item:
        if not name:
            return None
        if name not in self.items:
            if self.outer is None:
                raise ModelError(f"nothing in the model defines {name!r}.")
            return settled(self.graph, self.outer.find(name))
        if isinstance(found := self.items[name], onnx.TensorProto | onnx.SparseTensorProto):
            subject = f"the initialiser {name!r}"
            found = Value.of(array_of(found, subject))
            self.define(name, found)
            check_extent(found, subject)
        return settled(self.graph, found)

    def define(self, name: str, item: Item) -> None:
        self.items[name] = item
        # A no-op gives a second name to a value, which keeps its first.
        if name and isinstance(item, Value) and item not in self.named:
            self.named.add(item)
            item.name = str(name)  # it is bytes if it is not UTF-8


def _computation(node: onnx.NodeProto, inputs: Sequence[Item], used: Container[str]) -> Hashable:
    """Equal for two nodes of one graph only if they have the same results, unless those are random."""

    def identity(x: Item) -> Hashable:
        if (
            not isinstance(x, Value)
            or x.data is None
            or x.data.size > MOST_ELEMENTS
            or x.wide
            or x.step is not None
        ):
            return x
        return x.dtype, x.shape, x.data.tobytes()

    if not inputs:  # a constant, which may be large
        return object()
    attributes = [attribute.SerializeToString() for attribute in node.attribute]
    wanted = [name in used for name in node.output]
    return operator_name(node), node.overload, *map(identity, inputs), *attributes, *wanted


def _checked_opset(description: ModelDescription) -> int:
    if any(node.operator.startswith(_OWN_LAYOUTS) for node in description.unsupported):
        raise UnsupportedError(
            "ONNX Runtime saved this model in layouts of its own, such as nchwc, which fit only its "
            "kernels on one machine. Use the model from before, or save it with ORT_ENABLE_EXTENDED."
        )
    if description.unsupported:
        names: dict[str, list[str]] = {}
        for node in description.unsupported:
            names.setdefault(node.operator, []).append(repr(node.name))
        lines = ["the model uses operators that are not supported:"]
        for operator, found in names.items():
            more = f" and {len(found) - _NAMES_SHOWN} more" if len(found) > _NAMES_SHOWN else ""
            noun = "nodes" if len(found) > 1 else "node"
            lines.append(f"  {operator}: {noun} {', '.join(found[:_NAMES_SHOWN])}{more}")
        if any(len(found) > _NAMES_SHOWN for found in names.values()):
            lines.append("  Run `tilewright inspect` on the model to list every node.")
        raise UnsupportedError("\n".join(lines))
    if description.opset is None:
        raise ModelError("the model does not say which ONNX opset it uses.")
    if 0 < description.opset < OPSETS[0] and all(
        _is_as_in_the_first_opset(x, description.opset) for x in description.operators
    ):
        return OPSETS[0]
    if description.opset not in OPSETS:
        raise UnsupportedError(
            f"the model uses opset {description.opset}, and {OPSETS[0]} to {OPSETS[-1]} are supported. "
            "Export it again, or convert it with onnx.version_converter."
        )
    return description.opset


def _is_as_in_the_first_opset(operator: str, opset: int) -> bool:
    if not onnx.defs.has(operator, OPSETS[0]):
        return not onnx.defs.has(operator)
    return onnx.defs.get_schema(operator, OPSETS[0]).since_version <= opset


def _convert(node: OnnxNode) -> Sequence[Item]:
    result: Value | Sequence[Item] | None = read_packed(node)
    if result is None:
        node.items = [expanded(x) for x in node.items]
        result = CONVERTERS[operator_name(node.proto)](node)
    results = [result] if isinstance(result, Value) else result
    node.check_all_read()
    for position in range(len(results), len(node.proto.output)):
        if node.wants(position):
            raise UnsupportedError(
                f"its output {position}, {node.proto.output[position]!r}, is not supported."
            )
    return results
