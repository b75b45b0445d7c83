"""A layer restated in cheaper arithmetic: products of narrow numbers, or float32 with narrow weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Operator, Value
from tilewright.graph.packed import Factor, PackedMatrix
from tilewright.graph.quantised import Multiplier, Products
from tilewright.graph.weight_compression import in_16_bits
from tilewright.ops.matrices import widening_matmul
from tilewright.ops.movement import strided_slice
from tilewright.ops.quantisation import integer_conv, quantise
from tilewright.ops.rounding import (
    LARGEST,
    LEAST_UNIT,
    as_int16,
    bfloat16_conv,
    bfloat16_matmul,
    byte_units,
    int16_matmul,
    int16_rows,
    int16_units,
    longest,
)

_BLOCK = 64  # of 8-bit weights that share a scale


class Restater:
    """Adds nodes to a graph. Layers that read one value in the same way share its rounding."""

    def __init__(self, graph: Graph, multiplier: Multiplier) -> None:
        self.graph, self._products = graph, Products(graph, multiplier, {})
        self._rounded: dict[tuple[Value, int, int | None, str], tuple[Value, Value]] = {}
        self._converted: dict[tuple[Operator, Value], Value] = {}
        self._integer_results, self._rectified = set[Value](), set[Value]()

    def add(self, node: Node, arithmetic: str = "float32", multiplies_bfloat16: bool = False) -> None:
        if arithmetic in ("int16", "int8"):
            by_rows = arithmetic == "int16" and node.op is ops.matmul
            node = self._in_int16_rows(node) if by_rows else self._in_integers(node, arithmetic)
            self._integer_results.add(node.output)
        elif arithmetic == "bfloat16" and multiplies_bfloat16:
            x, weights = node.inputs
            operands = self._once(ops.cast, x, dtype=arithmetic), _narrowed(weights, arithmetic)
            node = replace(
                node, op=bfloat16_conv if node.op is ops.conv else bfloat16_matmul, inputs=operands
            )
        elif arithmetic == "weights8":
            _in_blocks(node.inputs[1]).times(self.graph, node.inputs[0], may_round=False)
            node = replace(self.graph.nodes.pop(), output=node.output)
        elif arithmetic != "float32":
            x, weights = node.inputs
            narrow = in_16_bits(weights) or _narrowed(weights, arithmetic)
            node = replace(node, op=widening_matmul, inputs=(x, narrow))
        elif node.op is ops.add and self._integer_results.intersection(node.inputs):
            node = replace(node, inputs=tuple(map(_flushed, node.inputs)))
        elif node.op is ops.relu:
            self._rectified.add(node.output)
        self.graph.nodes.append(node)

    def _once(self, op: Operator, x: Value, **attrs: object) -> Value:
        if (op, x) not in self._converted:
            self._converted[op, x] = self.graph.apply(op, x, **attrs)
        return self._converted[op, x]

    def _in_int16_rows(self, node: Node) -> Node:
        x, weights = node.inputs
        integers, steps = _rounded_weights(weights.constant().T, LARGEST)
        operands = self._once(int16_rows, x), Value.of(integers.T, weights.name), Value.of(steps, "steps")
        return Node(int16_matmul, operands, {}, node.output)

    def _in_integers(self, node: Node, arithmetic: str) -> Node:
        apply, (x, weights), attrs = self.graph.apply, node.inputs, dict(node.attrs)
        is_conv, is_signed = node.op is ops.conv, x not in self._rectified
        taps = math.prod(weights.sizes[2:]) if is_conv else 1
        by_image = is_conv and (taps > 1 or any(map(any, attrs["pads"])))
        if is_conv and not by_image:  # it may read only some pixels, so only those are rounded
            shape, strides = (*x.shape[:2], *node.output.shape[2:]), (1, 1, *attrs["strides"])
            x = apply(strided_slice, x, starts=(0,) * len(shape), steps=strides, shape=shape)
            attrs["strides"] = (1,) * len(attrs["strides"])
        dtype = "uint8" if arithmetic == "int8" and not is_signed else arithmetic
        q, units = self._input(x, 1 if is_conv else len(x.shape) - 1, taps if by_image else None, dtype)
        most = LARGEST if arithmetic == "int16" else 63 if self._products.multiplier.only_small else 127
        integers, steps = _rounded_weights(weights.constant() if is_conv else weights.constant().T, most)
        if is_conv:
            steps = steps.reshape(-1, *[1] * (len(x.shape) - 2))
        else:
            integers = integers.T
        if arithmetic == "int8":
            contract, zero = self._products.conv if is_conv else self._products.matmul, np.zeros((), dtype)
            sums = apply(ops.sub, *contract(q, Value.of(zero), weights, integers, **attrs))
        else:
            sums = apply(integer_conv, q, Value.of(integers, weights.name), **attrs, full_range=True)
        scaled = apply(ops.mul, apply(ops.cast, sums, dtype="float32"), Value.of(steps, "steps"))
        return Node(ops.mul, (scaled, units), {}, node.output)

    def _input(self, x: Value, axis: int, taps: int | None, dtype: str) -> tuple[Value, Value]:
        """The integers, and each row's unit. With a window's `taps`, an image has its loudest pixel's."""
        apply, key = self.graph.apply, (x, axis, taps, dtype)
        if key not in self._rounded:
            if dtype == "int16":
                units = apply(int16_units, x, axis=axis, taps=taps or 1)
            else:
                units = apply(byte_units, x, axis=axis, levels=int(np.iinfo(dtype).max))
            if taps:
                units = apply(ops.reduce_max, units, axes=tuple(range(2, len(x.shape))), keepdims=True)
                least = Value.of(np.array(LEAST_UNIT, np.float32))  # for an empty image
                units = apply(ops.maximum, units, least)
            inverses = apply(ops.div, Value.of(np.array(1, np.float32)), units)
            if dtype == "int16":
                q = apply(as_int16, x, inverses)
            else:
                q = apply(quantise, apply(ops.mul, x, inverses), Value.of(np.zeros((), dtype)))
            self._rounded[key] = q, units
        return self._rounded[key]


def _narrowed(weights: Value, dtype: str) -> Value:
    return Value.of(weights.constant().astype(dtype), weights.name)


def _rounded_weights(weights: NDArray[Any], most: int) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """With a unit for each output, which is along the first axis."""
    rows = weights.reshape(len(weights), -1)
    lengths = np.sqrt(np.einsum("ok,ok->o", rows, rows, dtype=np.float64))
    units = np.maximum(lengths / longest(rows.shape[1]), np.abs(rows).max(axis=1) / most)
    units = np.maximum(units, LEAST_UNIT).astype(np.float32)
    return np.rint(rows / units[:, None]).astype(np.int16).reshape(weights.shape), units


def _in_blocks(weights: Value) -> PackedMatrix:
    depth, outputs = weights.sizes

    def blocks(rows: slice) -> NDArray[np.float32]:
        part = np.pad(weights.constant().T[rows], ((0, 0), (0, -depth % _BLOCK)))
        return part.reshape(len(part), -1, _BLOCK)

    def scales(rows: slice) -> NDArray[np.float32]:
        return np.asarray(np.abs(blocks(rows)).max(axis=2) / 127)

    def codes(rows: slice) -> NDArray[np.uint8]:
        steps = np.rint(blocks(rows) / np.maximum(scales(rows), LEAST_UNIT)[..., None]) + 128
        return np.asarray(steps, np.uint8).reshape(len(steps), -1)

    return PackedMatrix.of(
        weights.name, (outputs, depth), codes, 8, 128, Factor("scale", _BLOCK, "float32", scales)
    )


def _flushed(bias: Value) -> Value:
    """A dead channel's is often subnormal, which a float32 layer takes as 0 too, since it is very slow."""
    if bias.data is None:
        return bias
    return Value.of(np.where(np.abs(bias.data) < LEAST_UNIT, np.float32(0), bias.data), bias.name)
