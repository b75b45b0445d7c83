"""RNN, GRU and LSTM: one matmul for all the inputs, and then a loop of ordinary nodes over time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Graph, Operator, Value
from tilewright.graph.regions import Iteration, loop
from tilewright.ir.index import Size, Var, known
from tilewright.ops import activations
from tilewright.ops.movement import along_axis, strided_slice

Activation: TypeAlias = tuple[Operator, dict[str, float]]  # with its attributes

_TYPICAL_BATCH, _TYPICAL_STEPS = 4, 128


@dataclass(frozen=True)
class _Direction:
    """What one direction has to itself. `bias` is the part that goes with the recurrent weights."""

    weights: Value
    bias: Value
    peepholes: Value | None
    functions: Sequence[Activation]
    clip: float

    def gate(self, g: Graph, function: int, x: Value) -> Value:
        clipped = x if self.clip == np.inf else g.apply(ops.clip, x, low=-self.clip, high=self.clip)
        return self.activate(g, function, clipped)

    def activate(self, g: Graph, function: int, x: Value) -> Value:
        op, attributes = self.functions[function]
        return g.apply(op, x, **attributes)


# From the projected input and the states to the new states, of which the first is the output.
Cell: TypeAlias = Callable[[Graph, _Direction, Value, list[Value]], list[Value]]


def rnn(node: OnnxNode) -> list[Value]:
    def cell(g: Graph, own: _Direction, x: Value, states: list[Value]) -> list[Value]:
        return [own.gate(g, 0, g.apply(ops.add, _product(g, states[0], own.weights, own.bias), x))]

    return _layer(node, node.floats(), cell, gates=1, functions=["Tanh"])


def gru(node: OnnxNode) -> list[Value]:
    linear_first = node.flag("linear_before_reset")

    def cell(g: Graph, own: _Direction, x: Value, states: list[Value]) -> list[Value]:
        (h,) = states

        def recurrence(state: Value, first: int, count: int) -> Value:
            weights, bias = (_part(g, v, 3, first, count, axis=0) for v in (own.weights, own.bias))
            return _product(g, state, weights, bias)

        shared = 3 if linear_first else 2  # gates whose recurrent products are one matmul
        sums = recurrence(h, 0, shared)
        update, reset = (
            own.gate(g, 0, g.apply(ops.add, _part(g, sums, shared, n), _part(g, x, 3, n))) for n in range(2)
        )
        if linear_first:
            remembered = g.apply(ops.mul, reset, _part(g, sums, 3, 2))
        else:
            remembered = recurrence(g.apply(ops.mul, reset, h), 2, 1)
        new = own.gate(g, 1, g.apply(ops.add, remembered, _part(g, x, 3, 2)))
        return [g.apply(ops.add, g.apply(ops.mul, _complement(g, update), new), g.apply(ops.mul, update, h))]

    return _layer(node, node.floats(), cell, gates=3, functions=["Sigmoid", "Tanh"])


def lstm(node: OnnxNode, rounded: Callable[[Graph, Value], Value] = lambda _, x: x) -> list[Value]:
    """What the weights multiply is first `rounded`."""
    coupled = node.flag("input_forget")

    def cell(g: Graph, own: _Direction, x: Value, states: list[Value]) -> list[Value]:
        h, c = states
        sums = g.apply(ops.add, _product(g, rounded(g, h), own.weights, own.bias), x)

        def gate(number: int, seen: Value) -> Value:
            total = _part(g, sums, 4, number)
            if own.peepholes:
                total = g.apply(ops.add, total, g.apply(ops.mul, seen, _part(g, own.peepholes, 3, number)))
            return own.gate(g, 0, total)

        admit = gate(0, c)
        kept = g.apply(ops.mul, _complement(g, admit) if coupled else gate(2, c), c)
        c = g.apply(ops.add, kept, g.apply(ops.mul, admit, own.gate(g, 1, _part(g, sums, 4, 3))))
        # As in ONNX Runtime, `clip` bounds what goes into the gates but not the cell itself.
        return [g.apply(ops.mul, gate(1, c), own.activate(g, 2, c)), c]

    x = rounded(node.graph, node.floats())
    return _layer(node, x, cell, gates=4, functions=["Sigmoid", "Tanh", "Tanh"], states=2)


def _layer(
    node: OnnxNode, x: Value, cell: Cell, gates: int, functions: list[str], states: int = 1
) -> list[Value]:
    g, clip = node.graph, node.number("clip", np.inf)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = (False, True) if direction == "bidirectional" else (direction == "reverse",)
    batch_first, count = node.opset >= 14 and node.flag("layout"), len(backwards)
    if any(len(node.input(position).shape) != 3 for position in range(3)) or not clip > 0:
        raise ModelError("X, W and R must each have 3 axes, and clip must be above 0.")

    def swapped(value: Value) -> Value:
        return g.apply(ops.transpose, value, perm=(1, 0, 2)) if batch_first else value

    def given(position: int, *shape: Size) -> Value:
        if (value := node.optional(position)) is None:
            return g.apply(ops.broadcast_to, scalar(0, x), shape=shape)
        if (value.dtype, len(value.shape)) != (x.dtype, len(shape)):
            raise ModelError(f"{node.proto.input[position]!r} must be {x.dtype}{list(shape)}.")
        return g.conform(value, shape)

    x = swapped(x)
    steps, batch, width = x.shape
    if isinstance(batch, Var):  # the importer guesses that batches come first, and kernels are tiled by that
        batch.typical = min(batch.typical, _TYPICAL_BATCH)
    if isinstance(steps, Var):
        steps.typical = max(steps.typical, _TYPICAL_STEPS)
    size = node.known(node.input(2).shape[2], "the hidden size")
    if node.integer("hidden_size", size) != size:
        raise ModelError(f"hidden_size is {node.integer('hidden_size')}, but R is made for {size}.")
    w, r = given(1, count, gates * size, width), given(2, count, gates * size, size)
    biases, lengths = given(3, count, 2 * gates * size), _lengths(node, x)
    peepholes = given(7, count, 3 * size) if states > 1 and node.optional(7) else None
    shape = (batch, count, size) if batch_first else (count, batch, size)
    initial = [swapped(given(5 + n, *shape)) for n in range(states)]
    chosen, each = list(_activations(node, functions * count)), len(functions)

    results = []
    for d, backward in enumerate(backwards):

        def own(value: Value, d: int = d) -> Value:
            return g.apply(ops.take, value, axis=0, position=d)

        first, second = (_part(g, own(biases), 2, n) for n in range(2))
        weights = _Direction(own(r), second, peepholes and own(peepholes), chosen[d * each :], clip)
        projected = _product(g, x, own(w), first)
        results.append(_time_loop(node, cell, weights, projected, [*map(own, initial)], lengths, backward))

    def joined(parts: Sequence[Value], axis: int) -> Value:
        return g.apply(ops.concat, *(g.apply(ops.expand_dims, v, axes=axis) for v in parts), axis=axis)

    outputs, *last_states = zip(*results)
    y, finals = joined(outputs, 1), [joined(parts, 0) for parts in last_states]
    return [g.apply(ops.transpose, y, perm=(2, 0, 1, 3)) if batch_first else y, *map(swapped, finals)]


def _time_loop(
    node: OnnxNode,
    cell: Cell,
    own: _Direction,
    projected: Value,
    initial: list[Value],
    lengths: Value | None,
    backward: bool,
) -> list[Value]:
    """The outputs by time, and then the last states. Past a sequence's length its output is 0."""
    steps, zero = projected.shape[0], scalar(0, projected)

    def reached(g: Graph, time: Size) -> Value:
        assert lengths
        return g.apply(ops.greater, lengths, g.from_sizes([time]))

    def body(g: Graph, step: Size, states: list[Value]) -> Iteration:
        time = steps - 1 - step if backward else step
        new = cell(g, own, g.apply(ops.take, projected, axis=0, position=time), states)
        if not lengths:
            return Iteration(new, new[:1])
        live = reached(g, time)
        kept = [g.apply(ops.where, live, *pair) for pair in zip(new, states)]
        return Iteration(kept, [g.apply(ops.where, live, kept[0], zero)])

    finals, (y,) = loop(node.graph, body, initial, steps)
    if lengths:  # ONNX Runtime gives an empty sequence the last states 0, whatever the first were
        finals = [node.apply(ops.where, reached(node.graph, 0), final, zero) for final in finals]
    return [node.apply(ops.flip, y, axes=0) if backward else y, *finals]


def _lengths(node: OnnxNode, x: Value) -> Value | None:
    """As a column."""
    if (lengths := node.optional(4)) is None:
        return None
    if len(lengths.shape) != 1:
        raise ModelError(f"the sequences' lengths must be a list, not {list(lengths.shape)}.")
    steps, batch, _ = x.shape
    lengths = node.graph.conform(lengths, (batch,))
    require_within(node, lengths, 0, steps, "a sequence's length")
    return node.apply(ops.expand_dims, node.apply(ops.cast, lengths, dtype="int64"), axes=1)


def _product(g: Graph, x: Value, weights: Value, bias: Value) -> Value:
    return g.apply(ops.add, g.apply(ops.matmul, x, g.apply(ops.transpose, weights)), bias)


def _part(g: Graph, x: Value, parts: int, first: int, count: int = 1, axis: int = -1) -> Value:
    """Some of the equal parts of an axis."""
    each = known(x.shape[axis]) // parts
    return g.apply(strided_slice, x, **along_axis(x.shape, axis, each * first, each * count))


def _complement(g: Graph, x: Value) -> Value:
    return g.apply(ops.sub, scalar(1, x), x)


# Each with the defaults of the parameters that it takes.
_FUNCTIONS: dict[str, Activation] = {
    "relu": (ops.relu, {}),
    "tanh": (ops.tanh, {}),
    "sigmoid": (ops.sigmoid, {}),
    "affine": (activations.affine, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (activations.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (activations.scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "softsign": (activations.softsign, {}),
    "softplus": (activations.softplus, {}),
}


def _activations(node: OnnxNode, defaults: list[str]) -> Iterator[Activation]:
    """Only the functions that take a parameter use up one of its listed values."""
    listed = node.attribute("activations", AttributeProto.STRINGS, ())
    names = [name.decode(errors="replace") for name in listed] or defaults
    if len(names) not in (len(defaults), 2 * len(defaults)):
        raise ModelError(f"it needs {len(defaults)} activations, not {names}.")
    values = {
        p: iter(node.attribute(f"activation_{p}", AttributeProto.FLOATS, ())) for p in ("alpha", "beta")
    }
    for name in names:
        if name.lower() not in _FUNCTIONS:
            raise UnsupportedError(f"the activation {name!r} is not one of: {', '.join(_FUNCTIONS)}.")
        op, parameters = _FUNCTIONS[name.lower()]
        yield op, {p: next(values[p], default) for p, default in parameters.items()}


CONVERTERS: dict[str, Converter] = {"GRU": gru, "LSTM": lstm, "RNN": rnn}
