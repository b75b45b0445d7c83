"""The model graph: SSA values, nodes that each apply one operator from `ops`, and effects between them.

An effect is what the host does between kernels: it gives a symbol its value, tests a requirement, or runs
a region. Each waits for the values that it reads and for the effects before it, and for nothing else. So
passes may reorder and fuse nodes freely, as long as they keep `Graph.results` in memory.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright import limits
from tilewright.errors import UnsupportedError
from tilewright.graph.sizes import Requirement, Sizes, Symbol
from tilewright.graph.symbolic import Elements, element, evaluate_symbolically, expressions_in
from tilewright.ir.evaluate import evaluate, is_quick
from tilewright.ir.expr import Array, itemsize, load, value_of
from tilewright.ir.index import Size, Var, index, known, symbols
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor, loads_in, stages_behind
from tilewright.ir.term import Term
from tilewright.ops.arguments import BroadcastError, MayDifferError, conform, replaced
from tilewright.ops.movement import concat, listed
from tilewright.runtime.program import TensorSpec

Definition: TypeAlias = tuple[Sequence[Tensor], Tensor]  # the placeholders and the result
Operator = Callable[..., Tensor]
T = TypeVar("T")

_JOINED_AT_ONCE = 32  # each element of a concatenation evaluates all of its parts


@dataclass(eq=False)
class Value(Array):
    """A tensor of the model. It has `data` if it is known at compile time.

    A small one that follows from symbolic sizes has their `formulas`. A constant that only kernels read may
    be `deferred` instead of having data.
    """

    data: NDArray[Any] | None = field(default=None, repr=False)
    formulas: Elements | None = field(default=None, repr=False)
    step: NDArray[Any] | None = field(default=None, repr=False)  # the scales that `data` was dequantised by
    wide: Value | None = field(default=None, repr=False)  # of a 16-bit float: the float32 behind it
    fp16: bool = field(default=False, repr=False)  # of a float32: whether the model has it as float16
    deferred: Callable[[], NDArray[Any]] | None = field(default=None, repr=False)

    @staticmethod
    def of(data: NDArray[Any], name: str = "constant") -> Value:
        return Value(name, data.shape, data.dtype.name, data)

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.deferred is not None

    def constant(self) -> NDArray[Any]:
        """Its data. A deferred one's is made anew each time."""
        if self.deferred:
            return self.deferred()
        assert self.data is not None
        return self.data

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, where it must not be symbolic."""
        return tuple(map(known, self.shape))

    @property
    def elements(self) -> Elements | None:
        return self.formulas if self.data is None else self.data


@dataclass(frozen=True, eq=False)
class Node:
    """`output = op(*inputs, **attrs)`. Attributes are plain data: sizes, numbers, text and tuples of them."""

    op: Operator
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    output: Value

    def define(self) -> Definition:
        """The operator applied to fresh placeholders."""
        tensors = [Tensor(f"in{i}", x.shape, x.dtype) for i, x in enumerate(self.inputs)]
        return tensors, self.op(*tensors, **self.attrs)

    @property
    def definition(self) -> Definition:
        """As `define`, but shared with nodes that are alike."""
        return _shared_definition(self.op, self.inputs, self.attrs)

    @property
    def symbols(self) -> list[Var]:
        shapes = [n for value in (*self.inputs, self.output) for n in value.shape]
        return symbols(*shapes, *expressions_in(list(self.attrs.values())))

    def evaluate(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        tensors, result = self.definition
        return evaluate([result], dict(zip(tensors, arrays)))[0]

    def __str__(self) -> str:
        arguments = [repr(v.name) for v in self.inputs] + [f"{k}={v!r}" for k, v in self.attrs.items()]
        out = self.output
        return f"{out.name!r}: {out.dtype}{list(out.shape)} = {self.op.__name__}({', '.join(arguments)})"


@dataclass(frozen=True)
class Check:
    """The run fails with `message` if `failed`, a scalar bool, is true."""

    failed: Value
    message: str


@dataclass(frozen=True, eq=False)
class ControlRegion:
    """A branch or a loop, whose bodies the host runs. They read values of the graphs around them freely.

    It gives their values to `symbols`, which are the sizes of `outputs` that were not known before it.
    """

    bodies: tuple[Graph, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    symbols: frozenset[Var]
    control: Size | None  # a branch's condition, or a loop's most trips
    label: str


Effect: TypeAlias = Symbol | Requirement | ControlRegion


def needs(effect: Effect) -> list[Value]:
    """The values that must be in memory for an effect."""
    if isinstance(effect, ControlRegion):
        return [*effect.inputs, *(value for body in effect.bodies for value in body.captured)]
    return [read.array for read in loads_in([effect.expr]) if isinstance(read.array, Value)]


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that any number of steps leads to. `following` is asked once about each."""
    found, pending = set[T](), list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += following(item)
    return found


@dataclass(frozen=True)
class State:
    """An input that outlasts a run, and is changed in place. Values lie in it at their `places`, in bytes.

    Those that no node makes are what earlier runs, and earlier nodes of this one, have left there.
    """

    holder: Value
    places: dict[Value, Size]
    written: list[Value]


@dataclass
class Graph(Sizes):
    """Nodes in an order that runs. Outputs are (name, value), and a value may be any of the graph's."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[tuple[str, Value]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    declared: dict[Size, str] = field(default_factory=dict)  # the model's names for symbolic dimensions
    containers: dict[tuple[str, str], TensorSpec] = field(default_factory=dict)  # by side and name
    state: State | None = None
    language: str = ""  # as in a `Program`
    precision: str = "float32"  # likewise
    parent: Graph | None = None
    steps: tuple[Var, ...] = ()  # the trip numbers of the loops around it
    draws: int = 0  # how many random operators it has, with those in its regions

    def apply(self, op: Operator, /, *inputs: Value, **attrs: Any) -> Value:
        """Add a node and return its result. If every input is known, constant folding computes it now."""
        for listing in (attrs.get("shape"), attrs.get("axes")):  # a definition's cost grows faster than rank
            _check_rank(len(listing) if isinstance(listing, tuple | list) else 0, "its result")
        try:
            tensors, result = _shared_definition(op, inputs, attrs)
        except (BroadcastError, MayDifferError) as clash:
            agreeing = self._agreeing(clash, inputs)
            if agreeing == inputs:
                raise
            return self.apply(op, *agreeing, **attrs)
        if result in tensors:
            return inputs[tensors.index(result)]
        check_extent(result, "its result")
        output = Value(op.__name__, result.shape, result.dtype)
        node = Node(op, inputs, attrs, output)
        for n in result.shape:
            self.require_natural(n)
        given = {t: found for t, value in zip(tensors, inputs) if (found := value.elements) is not None}
        if not symbols(*result.shape):
            if 0 in result.shape:
                output.data = np.zeros(output.sizes, result.dtype)
                return output
            is_known = not node.symbols and all(value.data is not None for value in inputs)
            if is_known and _is_worth_folding(result, tensors):
                (output.data,) = evaluate([result], given)
                output.step = inputs[0].step if len(inputs) == 1 else None
                return output
            formulas = evaluate_symbolically(result, given, self.fold) if len(given) == len(inputs) else None
            if formulas is not None:
                return self._listed(formulas, result.dtype)
        self.nodes.append(node)
        return output

    def joined(self, parts: Sequence[Value], axis: int) -> Value:
        """The concatenation of any number of tensors."""
        while len(parts) > 1:
            starts = range(0, len(parts), _JOINED_AT_ONCE)
            parts = [self.apply(concat, *parts[i : i + _JOINED_AT_ONCE], axis=axis) for i in starts]
        return parts[0]

    def from_sizes(self, sizes: Sequence[Size], shape: Sequence[int] | None = None) -> Value:
        """An int64 tensor of these sizes, which is a list unless `shape` says otherwise."""
        elements = np.empty(len(sizes), object)
        elements[:] = [index(n) for n in sizes]
        return self._listed(elements.reshape(-1 if shape is None else shape), "int64")

    def scalars(self, value: Value) -> list[Term]:
        """The elements of a small value, for use in `size_of` and `require`."""
        elements, points = value.elements, np.ndindex(value.sizes)
        return [
            Term(load(value, at) if elements is None else element(elements, at, value.dtype)) for at in points
        ]

    def size_from(self, value: Value, name: str = "count", most: Size | None = None) -> Size:
        """The size that an integer scalar holds. Its maker sees to it that it is from 0 to `most`."""
        (count,) = self.scalars(value)
        return self.size_of(count.astype("int64"), name, like=most)

    def check(self, failed: Value, message: str) -> None:
        """Fail with `message` if a scalar bool is true."""
        if failed.elements is None:
            self.checks.append(Check(failed, self.labelled(message)))
        else:
            self.require(~self.scalars(failed)[0], message)

    def conform(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` under sizes that must equal its own."""
        for n, wanted in zip(x.shape, shape, strict=True):
            self.require_equal(n, wanted, f"the shape {list(x.shape)} must be {list(shape)}.")
        return self.apply(conform, x, shape=tuple(shape))

    def stretch(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` with each size but 1 replaced by that of `shape`, to which it is known to broadcast."""
        sizes = tuple(n if n == 1 else m for n, m in zip(x.shape, shape[len(shape) - len(x.shape) :]))
        axes = tuple(d for d, (n, m) in enumerate(zip(x.shape, sizes)) if not self.are_equal(n, m))
        return self.apply(conform, x, shape=sizes, stretched=axes)

    def _agreeing(self, clash: BroadcastError | MayDifferError, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if isinstance(clash, MayDifferError):
            return tuple(
                self.conform(x, replaced(x.shape, clash.axis, clash.wanted))
                if position == _placeholder_number(clash.tensor)
                else x
                for position, x in enumerate(inputs)
            )
        for rest in (0, 2):  # the axes that take no part: none, or those of a matrix
            leading = [x.shape[: max(len(x.shape) - rest, 0)] for x in inputs]
            if symbols(*(n for shape in clash.shapes for n in shape)) and set(clash.shapes) <= set(leading):
                common = self.broadcast_shape(*clash.shapes)
                return tuple(
                    self.stretch(x, (*common, *x.shape[len(shape) :])) if shape in clash.shapes else x
                    for x, shape in zip(inputs, leading)
                )
        return tuple(inputs)

    def _listed(self, elements: Elements, dtype: str) -> Value:
        """A kernel makes it only if something reads it as data."""
        exprs: tuple[Expr, ...] = tuple(elements.flat)
        numbers = [value_of(expr) for expr in exprs]
        if None not in numbers:
            return Value.of(np.array(numbers, dtype).reshape(elements.shape))
        output = Value("sizes", elements.shape, dtype, formulas=elements)
        self.nodes.append(Node(listed, (), {"elements": exprs, "shape": elements.shape}, output))
        return output

    @property
    def root(self) -> Graph:
        return self.parent.root if self.parent else self

    @property
    def results(self) -> list[Value]:
        """The values that must be computed: the outputs, the checks, the state, and what effects read."""
        read = [value for effect in self.effects for value in needs(effect)]
        read += self.state.written if self.state else []
        return [value for _, value in self.outputs] + [check.failed for check in self.checks] + read

    @property
    def regions(self) -> list[ControlRegion]:
        return [effect for effect in self.effects if isinstance(effect, ControlRegion)]

    @property
    def captured(self) -> list[Value]:
        """What it reads of the graphs around it."""
        own = {*self.inputs, *(node.output for node in self.nodes)}
        own.update(value for region in self.regions for value in region.outputs)
        read = dict.fromkeys([*(value for node in self.nodes for value in node.inputs), *self.results])
        return [value for value in read if value not in own and not value.is_constant]

    def nested(self) -> Iterator[Graph]:
        """This graph, and all those inside it."""
        yield self
        for region in self.regions:
            for body in region.bodies:
                yield from body.nested()

    def replacing(self, changes: Mapping[Node, Sequence[Node]]) -> Graph:
        """The graph with other nodes, or none, in place of some."""
        return replace(self, nodes=[new for node in self.nodes for new in changes.get(node, [node])])

    def readers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found

    def interpret(self, feeds: Mapping[str, NDArray[Any]]) -> dict[Value, NDArray[Any]]:
        """The results by the reference interpreter, a node at a time. All sizes must be known."""
        found = {x: feeds[x.name] if x.name else np.zeros((), x.dtype) for x in self.inputs}

        def array(value: Value) -> NDArray[Any]:
            return value.constant() if value.is_constant else found[value]

        for node in self.nodes:
            found[node.output] = node.evaluate([array(value) for value in node.inputs])
        return {value: array(value) for value in self.results}

    def __str__(self) -> str:
        lines = [*map(str, self.nodes), *(str(x) for x in self.effects if not isinstance(x, ControlRegion))]
        for region in self.regions:
            lines.append(f"{', '.join(repr(v.name) for v in region.outputs)} = {region.label}")
            lines += [textwrap.indent(f"body:\n{body}", "  ") for body in region.bodies]
        return "\n".join(lines)


# An operator applied to placeholders. A model's layers repeat, so each such definition is made once.


def _shared_definition(op: Operator, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> Definition:
    """Equal calls may give the very same tensors, so two of these must never meet in one kernel."""
    types = tuple((x.shape, x.dtype) for x in inputs)
    return _defined(_Application(op, types, _spelt(list(attrs.items())), attrs))


def _placeholder_number(tensor: Array) -> int | None:
    """Which input a tensor stands for, when a definition's error names it."""
    is_input = isinstance(tensor, Tensor) and tensor.stage is None
    return int(tensor.name.removeprefix("in")) if is_input else None


@dataclass(frozen=True)
class _Application:
    op: Operator
    inputs: tuple[tuple[tuple[Size, ...], str], ...]
    spelling: Hashable
    attrs: Mapping[str, Any] = field(compare=False)


@lru_cache(maxsize=512)
def _defined(call: _Application) -> Definition:
    tensors = [Tensor(f"in{i}", shape, dtype) for i, (shape, dtype) in enumerate(call.inputs)]
    return tensors, call.op(*tensors, **call.attrs)


def _spelt(attribute: object) -> Hashable:
    """Numbers go by their text, which tells 0.0 from -0.0 and 1 from 1.0."""
    if isinstance(attribute, list | tuple):
        return tuple(map(_spelt, attribute))
    return attribute if isinstance(attribute, Expr) else repr(attribute)


# How large a model's tensors may be, and which are small enough to compute while compiling.


def _check_rank(rank: int, subject: str) -> None:
    if rank > limits.RANK:
        raise UnsupportedError(
            f"{subject} has {rank:,} axes, past the limit of {limits.RANK}. Merge some with a Reshape."
        )


def check_extent(x: Array, subject: str) -> None:
    """Symbolic dimensions count as 1. So do those of 0, since the others still make up strides."""
    _check_rank(len(x.shape), subject)
    if math.prod(n for n in x.shape if isinstance(n, int) and n) * itemsize(x.dtype) > limits.TENSOR_BYTES:
        raise UnsupportedError(
            f"{subject}, of {x.dtype}{list(x.shape)}, is past the limit on memory, of "
            f"{limits.TENSOR_BYTES >> 30:,} GiB for one tensor. Check the sizes that lead to it."
        )


def _is_worth_folding(result: Tensor, operands: Sequence[Tensor]) -> bool:
    """Weights of any size are transformed now, but what would grow huge is left to the run."""
    most = max([limits.FOLDED_ELEMENTS, *map(_elements, operands)])
    return all(_elements(stage.outputs[0]) <= most for stage in stages_behind([result])) and is_quick(result)


def _elements(x: Array) -> int:
    return math.prod(map(known, x.shape))
