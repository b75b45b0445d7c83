"""Put a quantised model on integer kernels.

A convolution or matmul of dequantised values becomes a dequantisation of integer sums. That then takes in
the bias and the next quantisation's scale (requantisation), and fusion makes all of it the epilogue.

Both operands can always be int16, with their zero points taken off. With constant weights that fit a byte,
the inputs stay bytes: the padding holds their zero point, and what that adds to each sum, its excess, is
worked out from the weights (zero-point compensation).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.fusion import traits_of
from tilewright.graph.graph import Graph, Node, Operator, Value
from tilewright.graph.simplify import without_dead_nodes
from tilewright.ir.stage import is_small
from tilewright.ops.movement import strided_slice
from tilewright.ops.quantisation import (
    dequantise,
    integer_conv,
    integer_matmul,
    quantise,
    recentre,
    whole_steps,
)
from tilewright.target import Cpu
from tilewright.target.instructions import byte_instruction

BYTES = ("uint8", "int8")

_MOST_EXCESS = 2**30  # of a sum and of its bias, so that the two together fit an int32
_MOST_DEPTH = 3  # of the sums that a scale is folded through: a bias, a residual and an activation

_Sums: TypeAlias = tuple[Value, Value]  # integer sums, and their excess
_Call: TypeAlias = tuple[Operator, *tuple[Value, ...]]  # an operator and its inputs


@dataclass(frozen=True)
class Multiplier:
    """What a device's dot product takes."""

    inputs: str | None  # the type of bytes, if it takes bytes at all
    only_small: bool = False
    depth: int = 1

    @staticmethod
    def of(cpu: Cpu) -> "Multiplier":
        if not (found := byte_instruction(cpu)):
            return Multiplier(None, depth=2)
        _, dot = found
        return Multiplier(dot.types[0], bool(dot.widened_by), dot.k)

    def as_bytes(self, weights: NDArray[Any]) -> NDArray[np.int8] | None:
        narrow = weights.astype(np.int8)
        fits = self.inputs and np.array_equal(narrow, weights) and (is_small(narrow) or not self.only_small)
        return narrow if fits else None


@dataclass(frozen=True)
class Products:
    """Adds contractions of q - zero with constant int16 weights."""

    graph: Graph
    multiplier: Multiplier
    recentred: dict[tuple[Value, Value | int, str], Value]

    def matmul(self, q: Value, zero: Value, weights: Value, data: NDArray[Any]) -> _Sums:
        apply, offsets = self.graph.apply, np.zeros(data.shape[1], np.int16)
        if (narrow := self.multiplier.as_bytes(data)) is None:
            # Weights that had a zero point of their own fit once each column is centred.
            offsets = (data.min(axis=0) + data.max(axis=0) + 1) // 2
            narrow = self.multiplier.as_bytes(data - offsets)
        if narrow is None:
            words = self._recentred(q, zero, "int16")
            return apply(integer_matmul, words, Value.of(data, weights.name)), _whole(0)
        q, zero = self._bytes(q, zero)
        excess = apply(ops.mul, zero, _whole(data.sum(axis=0)))
        if offsets.any():
            rows = apply(ops.reduce_sum, apply(ops.cast, q, dtype="int32"), axes=(-1,), keepdims=True)
            excess = apply(ops.sub, excess, apply(ops.mul, rows, _whole(offsets)))
        return apply(integer_matmul, q, Value.of(narrow, weights.name)), excess

    def conv(self, q: Value, zero: Value, weights: Value, data: NDArray[Any], **attrs: Any) -> _Sums:
        apply, groups, narrow = self.graph.apply, attrs.get("groups", 1), self.multiplier.as_bytes(data)
        fillable = zero.data is not None or all(n == 0 for pair in attrs["pads"] for n in pair)
        if fillable and data.shape[:2] == (groups, 1):  # depthwise: no dot product applies, so any type does
            zero = apply(ops.cast, zero, dtype="int32")
        elif fillable and narrow is not None:
            (q, zero), data = self._bytes(q, zero), narrow
        else:
            q, zero = self._recentred(q, zero, "int16"), _whole(0)
        sums = data.reshape(len(data), -1).sum(axis=1).reshape(-1, *[1] * (data.ndim - 2))
        missing = -data.shape[1] % self.multiplier.depth  # channels that the last dot product lacks
        if groups == 1 and len(data) > 1 and missing:
            channels, taps, spare = data.shape[1], data.shape[-1], -data.shape[-1] % self.multiplier.depth
            if channels < 4 and attrs["dilations"][-1] == 1 and channels * spare <= missing * taps:
                # Neighbouring pixels already lie side by side, so an image's planes need no interleaving.
                *others, (before, after) = attrs["pads"]
                attrs = {**attrs, "pads": (*others, (before, after + spare)), "by_rows": True}
                data = np.pad(data, [*[(0, 0)] * (data.ndim - 1), (0, spare)])
            else:
                pads = ((0, 0), (0, missing), *[(0, 0)] * (data.ndim - 2))
                q, data = apply(ops.pad, q, pads=pads), np.pad(data, pads)
        fill = 0 if zero.data is None else int(zero.data.item())
        result = apply(integer_conv, q, Value.of(data, weights.name), **attrs, fill=fill)
        return result, apply(ops.mul, zero, _whole(sums))

    def _bytes(self, q: Value, zero: Value) -> tuple[Value, Value]:
        """The same numbers as the device's kind of byte, and their zero point as an int32."""
        zero, wanted = self.graph.apply(ops.cast, zero, dtype="int32"), self.multiplier.inputs
        if wanted is None or q.dtype == wanted:
            return q, zero
        shift = _whole(128 if wanted == "int8" else -128)
        return self._recentred(q, shift, wanted), self.graph.apply(ops.sub, zero, shift)

    def _recentred(self, q: Value, zero: Value, dtype: str) -> Value:
        key = q, zero if zero.data is None else int(zero.data.item()), dtype
        if key not in self.recentred:
            self.recentred[key] = self.graph.apply(recentre, q, zero, dtype=dtype)
        return self.recentred[key]


def _whole(numbers: int | NDArray[Any]) -> Value:
    return Value.of(np.asarray(numbers).astype(np.int32))


def on_integer_kernels(graph: Graph, multiplier: Multiplier) -> Graph:
    """The graph itself, with its nodes and those of its regions replaced."""
    for body in graph.nested():
        if any(node.op in (dequantise, recentre) for node in body.nodes):
            rewriter = _Rewriter(replace(body, nodes=[]), multiplier)
            for node in body.nodes:
                rewriter.add(node)
            body.nodes = _stay_real(_dequantise_late(rewriter.graph), rewriter.inexact).nodes
    return graph


class _Rewriter:
    """Each rule gives the node that takes the place of one. What it leaves unread is dropped later."""

    def __init__(self, graph: Graph, multiplier: Multiplier) -> None:
        self.graph, self.products = graph, Products(graph, multiplier, {})
        self.makers: dict[Value, Node] = {}
        self.inexact: set[Value] = set()  # follows a fused group, which may already be one step off

    def add(self, node: Node) -> None:
        node = replace(node, inputs=tuple(map(self._original, node.inputs)))
        rules: dict[object, Callable[[Node], _Call | None]] = {
            **dict.fromkeys((ops.conv, ops.matmul), self._product),
            **dict.fromkeys((ops.max_pool, ops.reshape, ops.transpose, strided_slice), self._movement),
            ops.add: self._bias,
            quantise: self._requantisation,
        }
        if self.inexact.intersection(node.inputs):
            self.inexact.add(node.output)
        if node.op in rules and (found := rules[node.op](node)):
            node = Node(found[0], found[1:], {}, node.output)
        self.graph.nodes.append(node)
        self.makers[node.output] = node

    def _added(self, op: Operator, *inputs: Value, **attrs: Any) -> Value:
        """As `Graph.apply`, with the rules applied in turn."""
        fresh = replace(self.graph, nodes=[])
        result = fresh.apply(op, *inputs, **attrs)
        for node in fresh.nodes:
            self.add(node)
        return result

    def _original(self, value: Value) -> Value:
        copied = self._made_by(ops.identity, value)
        return copied[0] if copied and value.dtype in BYTES else value

    def _made_by(self, op: Operator, value: Value) -> tuple[Value, ...]:
        """The inputs of the node that makes a value, if it has that operator."""
        node = self.makers.get(value)
        return node.inputs if node and node.op is op else ()

    def _steps(self, value: Value) -> tuple[Value, ...]:
        """(q, scale, zero), if the value is bytes dequantised to float32 with one scale."""
        found = self._made_by(dequantise, value)
        simple = found and found[0].dtype in BYTES and found[1].shape == found[2].shape == ()
        return found if simple and value.dtype == "float32" else ()

    def _contracted(self, node: Node, q: Value, zero: Value, data: NDArray[Any]) -> _Sums | None:
        if not data.size:
            return None
        if node.op is ops.conv:
            return self.products.conv(q, zero, node.inputs[1], data, **node.attrs)
        return self.products.matmul(q, zero, node.inputs[1], data) if data.ndim == 2 else None

    def _product(self, node: Node) -> _Call | None:
        if node.output.dtype != "int32":
            return self._real_product(node)
        (x, weights), found = map(self._words, node.inputs), self._made_by(recentre, node.inputs[0])
        if not (x and weights):
            return None
        data = weights.data if found and not found[1].shape else None
        if data is not None and (result := self._contracted(node, found[0], found[1], data)):
            return ops.sub, *result
        product = integer_conv if node.op is ops.conv else integer_matmul
        return ops.sub, self.graph.apply(product, x, weights, **node.attrs), _whole(0)

    def _words(self, value: Value) -> Value | None:
        """The difference of two bytes, as int16."""
        if value.data is not None:
            fits = value.data.min(initial=0) >= -255 and value.data.max(initial=0) <= 255
            return Value.of(value.data.astype(np.int16), value.name) if fits else None
        found = self._made_by(recentre, value)
        return self.graph.apply(recentre, *found, dtype="int16") if found else None

    def _real_product(self, node: Node) -> _Call | None:
        found, weights = self._steps(node.inputs[0]), node.inputs[1]
        if not found or weights.data is None or weights.step is None:
            return None
        (q, scale, zero), rank = found, weights.data.ndim
        axis, step = 0 if node.op is ops.conv else rank - 1, weights.step
        if step.size not in (1, weights.shape[axis]):
            return None
        along = step.reshape(-1, *[1] * (rank - 1 - axis))
        with np.errstate(all="ignore"):
            data = np.rint(weights.data / along).clip(-255, 255).astype(np.int16)
        # The scales may be along another axis of the same length, so only this proves that they factor out.
        if not np.array_equal(data * along, weights.data):
            return None
        if 255 * np.abs(data).sum(axis=tuple(d for d in range(rank) if d != axis)).max() >= _MOST_EXCESS:
            return None
        if not (result := self._contracted(node, q, zero, data)):
            return None
        self.inexact.add(node.output)
        per_output = Value.of(along[:, 0] if axis == 0 else along)
        return dequantise, result[0], self.graph.apply(ops.mul, scale, per_output), result[1]

    def _movement(self, node: Node) -> _Call | None:
        """It is cheaper on bytes. A maximum needs their order kept, and no window that is all padding."""
        if not (found := self._steps(node.inputs[0])):
            return None
        q, scale, zero = found
        if node.op is ops.max_pool:
            spans = zip(node.attrs["window"], node.attrs["dilations"], node.attrs["pads"])
            covered = all(d == 1 and all(isinstance(n, int) and n < k for n in pads) for k, d, pads in spans)
            if not (covered and scale.data is not None and scale.data > 0):
                return None
        return dequantise, self.graph.apply(node.op, q, **node.attrs), scale, zero

    def _bias(self, node: Node) -> _Call | None:
        """One that is a whole number of the sums' steps is added to them, as integer runtimes do."""
        for x, bias in (node.inputs, node.inputs[::-1]):
            found = self._made_by(dequantise, x)
            if found and x in self.inexact and found[0].dtype == "int32" and x.shape == node.output.shape:
                sums, scale, excess = found
                if bias.data is None or scale.data is None or excess.data is None:
                    return None
                with np.errstate(all="ignore"):
                    steps = bias.data.astype(np.float64) / scale.data
                    whole, rest = np.rint(steps), excess.data - np.rint(steps)
                    if np.allclose(steps, whole, rtol=3e-7, atol=0) and np.abs(whole).max() < _MOST_EXCESS:
                        return dequantise, sums, scale, Value.of(rest.astype(np.int64).astype(np.int32))
        return None

    def _requantisation(self, node: Node) -> _Call | None:
        apply, (ratio, zero) = self.graph.apply, node.inputs
        if (found := self._made_by(dequantise, ratio)) and found[0].dtype == "int32":
            self.inexact.add(node.output)  # the operator form of a fused group
        divided = self._made_by(ops.div, ratio)
        if not divided:
            return None
        x, scale = divided
        step = scale.data
        if step is None or not ((step > 2.0**-100) & (step < 2.0**100)).all():
            return None
        if (found := self._steps(x)) and _same(found[1], scale) and _same(found[2], zero):
            return ops.identity, found[0]
        if (joined := self.makers.get(x)) and joined.op is ops.concat and not (scale.shape or zero.shape):
            # Each part then leaves its own kernel as bytes.
            parts = [self._added(quantise, self._added(ops.div, part, scale), zero) for part in joined.inputs]
            return ops.identity, self._added(ops.concat, *parts, **joined.attrs)
        if x not in self.inexact:
            return None
        if (found := self._made_by(ops.relu, x)) and _is_least(zero):  # saturating does the same
            (x,) = found
        inverse = Value.of(np.asarray(1 / step, step.dtype))
        return quantise, self._divided(x, scale) or apply(ops.mul, x, inverse), zero

    def _divided(self, x: Value, scale: Value, depth: int = _MOST_DEPTH) -> Value | None:
        """x over a positive scale, if that can be folded into the constants behind it."""
        apply, node = self.graph.apply, self.makers.get(x)
        if x.data is not None:
            return apply(ops.div, x, scale)
        if node and node.op is dequantise:
            q, own, zero = node.inputs
            return apply(dequantise, q, apply(ops.div, own, scale), zero)
        if node and node.op in (ops.add, ops.relu) and depth and not scale.shape:
            parts = [part for y in node.inputs if (part := self._divided(y, scale, depth - 1))]
            return apply(node.op, *parts) if len(parts) == len(node.inputs) else None
        return None


def _is_least(zero: Value) -> bool:
    return zero.data is not None and bool((zero.data == np.iinfo(zero.dtype).min).all())


def _same(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype and a.data is not None and b.data is not None and np.array_equal(a.data, b.data)


def _dequantise_late(graph: Graph) -> Graph:
    """Each elementwise reader dequantises for itself, from the form that a contraction has had stored."""
    late, makers = replace(graph, nodes=[]), {node.output: node for node in graph.nodes}
    stored: dict[Value, Node] = {}

    def own(value: Value, reader: Node) -> Value:
        maker = makers.get(value)
        if not (maker and maker.op is dequantise and maker.inputs[0].dtype in BYTES):
            return value
        if value not in traits_of(reader).aligned:
            return value
        q, scale, zero = maker.inputs
        if q in stored:
            q, zero = stored[q].output, late.apply(recentre, zero, stored[q].inputs[1], dtype="int32")
        return late.apply(dequantise, q, scale, zero)

    for node in without_dead_nodes(graph).nodes:
        inputs = {value: own(value, node) for value in dict.fromkeys(node.inputs)}
        late.nodes.append(replace(node, inputs=tuple(inputs[value] for value in node.inputs)))
        if node.op is recentre and not node.inputs[1].shape:
            stored.setdefault(node.inputs[0], node)
    return late


def _stay_real(graph: Graph, inexact: set[Value]) -> Graph:
    """Bytes that an epilogue makes only to dequantise them, as before a residual sum, are rounded in place.

    Of two such branches the earlier one is stored, and so stays bytes.
    """
    graph = without_dead_nodes(graph)
    makers, readers, results = {x.output: x for x in graph.nodes}, graph.readers(), set(graph.results)
    real = replace(graph, nodes=[])
    position = {node.output: number for number, node in enumerate(graph.nodes)}

    def finished(value: Value) -> int:
        maker = makers.get(value)
        return position.get(maker.inputs[0] if maker and maker.op is dequantise else value, -1)

    for node in graph.nodes:
        q = node.inputs[0] if node.op is dequantise else None
        if q in inexact and q not in results and (maker := makers[q]).op is quantise:
            users = [*readers[q], *readers.get(node.output, [])]
            if (
                len(users) == 2
                and _same(maker.inputs[1], node.inputs[2])
                and len(users[1].inputs) == 2
                and node.output.dtype == "float32"
                and node.output in traits_of(users[1]).aligned
                and max(map(finished, users[1].inputs)) == position[q]
            ):
                steps = real.apply(whole_steps, *maker.inputs)
                node = Node(ops.mul, (steps, node.inputs[1]), {}, node.output)
        real.nodes.append(node)
    return real
