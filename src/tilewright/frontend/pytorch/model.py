"""A captured graph as a model: its inputs and weights, and its calls converted one by one."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from tilewright import ops
from tilewright.activity import counted
from tilewright.errors import ExpressionError, ModelError, OpenInputsError, UnsupportedError
from tilewright.frontend import Frontend, Port
from tilewright.frontend.inputs import new_graph, supported_type
from tilewright.frontend.pytorch import elementwise, layers, movement
from tilewright.frontend.pytorch.aten import AtenCall, AtenGraph, Formula, Number, Ref, TensorType
from tilewright.frontend.pytorch.node import AtenNode, Converter, Views
from tilewright.frontend.pytorch.symbols import Symbols
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Item
from tilewright.graph.precision import round_for_all_readers, rounded, widened
from tilewright.graph.simplify import without_dead_nodes
from tilewright.ir.expr import FLOATS, FP16_TYPES
from tilewright.ir.index import Var, symbols
from tilewright.ir.term import Term
from tilewright.ops.movement import listed
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.files import SourceFile

CONVERTERS: dict[str, Converter] = {**elementwise.CONVERTERS, **movement.CONVERTERS, **layers.CONVERTERS}

# These depend on the very type, or read so little of a large table that widening it would be a waste.
_TRUE_TYPES = {"_to_copy", "prims.convert_element_type", "view.dtype", "embedding", "cond"}
_DISCONTINUOUS = {
    "ceil",
    "floor",
    "floor_divide",
    "fmod",
    "remainder",
    "round",
    "sign",
    "trunc",
    "sort",
    "topk",
}
_DISCONTINUOUS |= {"div.Tensor_mode", "div.Scalar_mode", "max.dim", "min.dim"}


def converter_for(operator: str) -> Converter | None:
    """A table's key is one overload, or else the name that all of them share."""
    if "out" in operator.rpartition(".")[2].split("_"):
        return None
    return next((CONVERTERS[name] for name in _names(operator) if name in CONVERTERS), None)


def _names(operator: str) -> tuple[str, str]:
    return operator, operator.rpartition(".")[0]


@dataclass(frozen=True)
class AtenModel(Frontend):
    """`inputs` and `outputs` give the public names. An input with none has `weights`, or follows from sizes.

    With `in_memory_order`, each tensor's axes come and go in the order that PyTorch stores them in.
    """

    graph: AtenGraph
    inputs: Mapping[str, str]
    weights: Mapping[str, NDArray[Any]]
    outputs: Mapping[int, str]  # by position
    limits: Mapping[Formula, tuple[float, float]] = field(default_factory=dict)  # within which it holds
    in_memory_order: bool = False
    files: tuple[SourceFile, ...] = ()
    maker: str = ""  # the version of PyTorch that read the files

    def ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        results = (self.graph.outputs[position] for position in self.outputs)
        kinds = [x.type if isinstance(x, Ref) else x for x in results]
        return (
            [self._port(name, self.graph.inputs[own]) for own, name in self.inputs.items()],
            [self._port(name, kind) for name, kind in zip(self.outputs.values(), kinds)],
        )

    def to_graph(self, shapes: Shapes | None, values: Values | None) -> Graph:
        check_supported(self.graph)
        graph, items = new_graph(self.ports()[0], shapes, values)
        sizes, arguments = Symbols(graph), dict[str, Any]()
        for own, name in self.inputs.items():
            x, kind = items[name], self.graph.inputs[own]
            assert isinstance(x, Value)
            if isinstance(kind, TensorType):
                order = self._order(kind)
                arguments[own] = x = _permuted(graph, x, sorted(range(len(order)), key=order.__getitem__))
                for formula, n in zip(kind.dims, x.shape):
                    sizes.learn(formula, n)
                    if isinstance(n, Var) and not isinstance(formula, int):
                        n.typical = self.graph.examples.get(formula, n.typical)
            elif kind:
                _learn_number(sizes, kind, x)
        for own, x in arguments.items():
            kind = self.graph.inputs[own]
            assert isinstance(kind, TensorType)
            arguments[own] = graph.conform(x, [sizes.size(n) for n in kind.dims])
        for formula, (low, high) in self.limits.items():
            if sizes.knows(formula):
                n = sizes.size(formula)
                message = f"the model was exported for {n} from {low:g} to {high:g}."
                graph.require(sizes.term(formula) >= int(low), message)
                if high < float("inf"):
                    graph.require(sizes.term(formula) <= int(high), message)
        arguments |= {own: _constant(array, own) for own, array in self.weights.items()}
        results = _Walk(self.graph, sizes).run([arguments.get(own) for own in self.graph.inputs])
        for position, name in self.outputs.items():
            x, source = results[position], self.graph.outputs[position]
            if isinstance(source, Ref) and source.type:
                x = _permuted(graph, x, self._order(source.type))
            graph.outputs.append((name, x))
        graph.declared |= {var: var.name for x in graph.inputs for var in symbols(*x.shape)}
        round_for_all_readers(graph)
        return without_dead_nodes(graph)

    def in_memory(self) -> Frontend:
        return replace(self, weights={name: x.copy() for name, x in self.weights.items()}, files=())

    def digest(self) -> str | None:
        """A model that was given in memory never goes to the disk."""
        digests = [file.digest() for file in self.files if SourceFile.at(file.path) == file]
        return repr((self.maker, digests)) if digests and all(digests) else None

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.weights.values(), *self.graph.constants.values()):
            digest.update(repr((array.dtype.name, array.shape)).encode() + array.tobytes())
        calls = [(x.operator, x.arguments, x.keywords) for x in _all_calls(self.graph)]
        digest.update(repr(calls).encode())
        return digest.hexdigest()[:32]

    def node_count(self) -> int:
        return sum(self.operators().values())

    def operators(self) -> dict[str, int]:
        """How many calls of each there are, the commonest first."""
        return dict(Counter(call.operator for call in _all_calls(self.graph)).most_common())

    def sample_shapes(self) -> Shapes:
        kinds = {name: self.graph.inputs[own] for own, name in self.inputs.items()}
        return {
            name: [n if isinstance(n, int) else self.graph.examples.get(n) for n in kind.dims]
            for name, kind in kinds.items()
            if isinstance(kind, TensorType)
        }

    def index_limit(self, name: str) -> int:
        own = {key for key, public in self.inputs.items() if public == name}
        lookups = (x.arguments for x in self.graph.calls if x.operator == "embedding.default")
        return min((int(table.type.dims[0]) for table, at, *_ in lookups if at.name in own), default=0)

    def _port(self, name: str, kind: TensorType | Number | None) -> Port:
        assert kind
        dims = [kind.dims[d] for d in self._order(kind)] if isinstance(kind, TensorType) else []
        return Port(name, kind.dtype, tuple(_spelt(n) for n in dims))

    def _order(self, kind: TensorType) -> tuple[int, ...]:
        return kind.order if kind.order and self.in_memory_order else tuple(range(len(kind.dims)))


def _spelt(n: int | Formula) -> int | str:
    return int(n) if isinstance(n, int) or n.is_Integer else str(n)


def _permuted(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else graph.apply(ops.transpose, x, perm=tuple(order))


def _constant(array: NDArray[Any], name: str) -> Value:
    supported_type(array.dtype.name, f"the tensor {name!r}")
    return Value.of(array, name)


def _learn_number(sizes: Symbols, number: Number, x: Value) -> None:
    (found,) = sizes.graph.scalars(x)
    if number.dtype == "int64":
        sizes.learn(number.formula, sizes.graph.integer_of(found, x.name))
    else:
        sizes.known[number.formula] = found


def check_supported(graph: AtenGraph) -> None:
    labels = dict.fromkeys(call.label for call in _all_calls(graph) if not converter_for(call.operator))
    if lacking := "".join(f"\n  {label}" for label in labels):
        raise UnsupportedError(
            f"the model uses operators that are not supported:{lacking}\n  Write those with others or, "
            "under torch.compile, put them in a function that has @torch.compiler.disable."
        )


def _all_calls(graph: AtenGraph) -> Iterator[AtenCall]:
    for call in graph.calls:
        yield call
        for body in call.arguments:
            yield from _all_calls(body) if isinstance(body, AtenGraph) else ()


class _Walk:
    """Converts one graph, which may be an arm of a branch."""

    def __init__(self, source: AtenGraph, sizes: Symbols) -> None:
        self.source, self.sizes, self.graph, self.views = source, sizes, sizes.graph, Views()
        self.values: dict[Ref, Any] = {Ref(name): _constant(x, name) for name, x in source.constants.items()}
        arguments = [[call.arguments, list(call.keywords.values())] for call in source.calls]
        self.used = set(_refs([arguments, source.outputs]))

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        self.values |= {Ref(name): x for name, x in zip(self.source.inputs, arguments)}
        around = self.graph.label
        for call in self.source.calls if around else counted(self.source.calls, "converting nodes"):
            self.graph.label = call.label
            try:
                self._add(call)
            except OpenInputsError as error:
                raise error.saying(f"{call.label}: {error}") from None
            except (UnsupportedError, ExpressionError, ModelError) as error:
                raise UnsupportedError(f"{call.label}: {error}") from None
        self.graph.label = around
        return [self._output(x) for x in self.source.outputs]

    def _add(self, call: AtenCall) -> None:
        convert, names = converter_for(call.operator), _names(call.operator)
        assert convert
        is_exact = not _DISCONTINUOUS.isdisjoint(names) or any(
            x and x.dtype not in FLOATS for x in call.results
        )

        def resolved(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(resolved, x))
            if isinstance(x, Number):
                return self._number(x)
            if not isinstance(x, Ref):
                return x
            value = self._find(x)
            return widened(self.graph, value, is_exact) if _TRUE_TYPES.isdisjoint(names) else value

        node = AtenNode(call, self.graph, self.sizes, self.views, self.used, self._arm)
        found = convert(node, *resolved(call.arguments), **{k: resolved(x) for k, x in call.keywords.items()})
        for position, (x, kind) in enumerate(
            zip([found] if isinstance(found, Value) else found or (), call.results)
        ):
            if isinstance(x, Value) and isinstance(kind, TensorType):
                self.values[Ref(call.name, position)] = self._finished(x, kind, call.name)

    def _finished(self, x: Value, kind: TensorType, name: str) -> Value:
        for formula, n in zip(kind.dims, x.shape):  # which names a size that depends on data
            self.sizes.learn(formula, n)
        if kind.dtype in FP16_TYPES and x.dtype in FLOATS and x.dtype != kind.dtype:
            x = rounded(self.graph, x, kind.dtype)
        x = self.graph.apply(ops.cast, x, dtype=supported_type(kind.dtype, "its result"))
        if self.graph.nodes and self.graph.nodes[-1].output is x:
            x.name = name
        return x

    def _find(self, ref: Ref) -> Value:
        if not isinstance(found := self.values.get(ref), Value):
            raise UnsupportedError(f"result {ref.position} of {ref.name} is only for training.")
        return found

    def _number(self, number: Number) -> Any:
        """An integer is a size, a float is a tensor of no axes, and a truth is a formula."""
        if number.dtype == "int64":
            return self.sizes.size(number.formula)
        found = self.sizes.term(number.formula)
        return found if number.dtype == "bool" else self._scalar(found.astype(number.dtype))

    def _scalar(self, formula: Term) -> Value:
        return self.graph.apply(listed, elements=(formula.expr,), shape=())

    def _output(self, x: Any) -> Any:
        if isinstance(x, Number):
            return self._scalar(self.sizes.term(x.formula).astype(x.dtype))
        return self._find(x) if isinstance(x, Ref) else x

    def _arm(self, source: AtenGraph, arguments: Sequence[Any], body: Graph) -> list[Item]:
        return _Walk(source, Symbols(body, dict(self.sizes.known))).run(arguments)


def _refs(argument: Any) -> Iterator[Ref]:
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, list):
        for x in argument:
            yield from _refs(x)
