"""Cheaper arithmetic for a CPU's layers, at the `precision` that the user asks for.

A layer is a matmul or a convolution of float32 with constant weights. One that would not gain is left alone.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.ir.index import Size, product, size, typical
from tilewright.ops.matrices import widening_matmul
from tilewright.ops.movement import strided_slice
from tilewright.ops.quantisation import integer_conv, integer_matmul
from tilewright.ops.rounding import LARGEST, LEAST_UNIT, as_int16, int16_units, longest
from tilewright.target import Cpu
from tilewright.target.instructions import usable_instructions

_FEWEST_WEIGHTS = 2**12
_TERMS = range(16, 2**15)  # of a sum: with fewer there is no gain, and with more too great an error
_WINOGRAD_GAIN = 2.2  # with its transforms
_WINOGRAD_READING = 2  # its weights are up to 4 times as large, and half of that time is hidden
_ROUNDING_CYCLES = 0.25  # for each element of an input that is in the second cache
_ROUNDING_BYTES = 6  # that the two passes move for each element of one that is not
_LAUNCH_CYCLES = 4000


def at_precision(graph: Graph, cpu: Cpu, precision: str) -> Graph:
    if precision == "float32":
        return graph
    rewritten, rounder = replace(graph, nodes=[]), _Rounder()
    constants = {x for inner in graph.root.nested() for node in inner.nodes for x in node.inputs}
    is_cached = sum(x.data.nbytes for x in constants if x.data is not None) < cpu.l2 * cpu.threads
    for node in graph.nodes:
        if node.op is ops.add and rounder.results.intersection(node.inputs):
            rewritten.nodes.append(replace(node, inputs=tuple(map(_flushed, node.inputs))))
        elif not _is_layer(node):
            rewritten.nodes.append(node)
        elif precision != "int16":
            rewritten.nodes.append(_with_narrow_weights(node, precision))
        elif _gains_in_int16(node, cpu, is_cached):
            rounder.add(rewritten, node)
        else:
            rewritten.nodes.append(node)
    return rewritten


def _is_layer(node: Node) -> bool:
    if node.op not in (ops.matmul, ops.conv) or node.attrs.get("groups", 1) != 1:
        return False
    x, weights = node.inputs[0], node.inputs[1].data
    if weights is None or x.is_constant or weights.dtype != np.float32 or weights.size < _FEWEST_WEIGHTS:
        return False
    return (node.op is ops.conv or weights.ndim == 2) and bool(np.isfinite(weights).all())


def _flushed(bias: Value) -> Value:
    """A dead channel's is often subnormal, which a float32 layer takes as 0 too, since it is very slow."""
    if bias.data is None:
        return bias
    return Value.of(np.where(np.abs(bias.data) < LEAST_UNIT, np.float32(0), bias.data), bias.name)


def _with_narrow_weights(node: Node, dtype: str) -> Node:
    x, weights = node.inputs
    if node.op is not ops.matmul:
        return node
    with np.errstate(over="ignore"):
        narrow = weights.constant().astype(dtype)
    largest = float(np.abs(narrow).max())
    if not (2**-10 if dtype == "float16" else 0) < largest < math.inf:  # the type's range would spoil them
        return node
    return replace(node, op=widening_matmul, inputs=(x, Value.of(narrow, weights.name)))


def _gains_in_int16(node: Node, cpu: Cpu, is_cached: bool) -> bool:
    """By one core's cycles for all of the work. A small model's weights are always in the cache."""
    x, weights = node.inputs
    outputs = weights.sizes[0 if node.op is ops.conv else 1]
    terms, taps = math.prod(weights.sizes) // outputs, math.prod(weights.sizes[2:])
    if terms // taps not in _TERMS or terms not in _TERMS:
        return False
    dot = next((x for x in usable_instructions(cpu).values() if x.types[0] == "int16"), None)
    speed = (1.9 if dot.accumulates else 1.5) if dot else 0.4  # over float32's
    floats = _elements(node.output.shape) * terms / (cpu.fma_per_cycle * cpu.vector_bytes / 4)
    reading = 0 if is_cached else 4 * terms * outputs / cpu.rates.memory
    before, after = max(floats, reading), max(floats / speed, reading / 2)
    if taps > 1 and {*node.attrs["strides"], *node.attrs["dilations"]} == {1}:
        before = min(before, floats / _WINOGRAD_GAIN + _WINOGRAD_READING * reading)
    elements = _elements(x.shape)
    spills = 4 * elements > cpu.l2 * cpu.threads / 2
    rounding = elements * (_ROUNDING_CYCLES + (_ROUNDING_BYTES / cpu.rates.l3 if spills else 0))
    return after + rounding + _LAUNCH_CYCLES < before


def _elements(shape: tuple[Size, ...]) -> int:
    return typical(size(product(shape)))


class _Rounder:
    """Layers that read one value in the same way share its rounding."""

    def __init__(self) -> None:
        self.results: set[Value] = set()
        self._rounded: dict[tuple[Value, int, int], tuple[Value, Value]] = {}

    def add(self, graph: Graph, node: Node) -> None:
        x, weights = node.inputs
        if node.op is ops.matmul:
            integers, steps = _rounded_weights(weights.constant().T)
            q, units = self._input(graph, x, len(x.shape) - 1, 1)
            sums = graph.apply(integer_matmul, q, Value.of(integers.T, weights.name))
        else:
            integers, steps = _rounded_weights(weights.constant())
            steps, attrs = steps.reshape(-1, *[1] * (len(x.shape) - 2)), dict(node.attrs)
            is_pointwise = math.prod(weights.sizes[2:]) == 1 and not any(map(any, attrs["pads"]))
            if is_pointwise:  # it reads only some pixels, so only those are rounded
                shape, strides = (*x.shape[:2], *node.output.shape[2:]), (1, 1, *attrs["strides"])
                x = graph.apply(strided_slice, x, starts=(0,) * len(shape), steps=strides, shape=shape)
                attrs["strides"] = (1,) * len(attrs["strides"])
            q, units = self._input(
                graph, x, 1, 1 if is_pointwise else math.prod(weights.sizes[2:]), not is_pointwise
            )
            sums = graph.apply(integer_conv, q, Value.of(integers, weights.name), **attrs, full_range=True)
        scaled = graph.apply(ops.mul, graph.apply(ops.cast, sums, dtype="float32"), Value.of(steps, "steps"))
        graph.nodes.append(Node(ops.mul, (scaled, units), {}, node.output))
        self.results.add(node.output)

    def _input(
        self, graph: Graph, x: Value, axis: int, taps: int, by_image: bool = False
    ) -> tuple[Value, Value]:
        """The integers and their units. Windows overlap, so a whole image has that of its loudest pixel."""
        key = x, axis, taps if by_image else 0
        if key not in self._rounded:
            units = graph.apply(int16_units, x, axis=axis, taps=taps)
            if by_image:
                units = graph.apply(ops.reduce_max, units, axes=tuple(range(2, len(x.shape))), keepdims=True)
            inverses = graph.apply(ops.div, Value.of(np.array(1, np.float32)), units)
            self._rounded[key] = graph.apply(as_int16, x, inverses), units
        return self._rounded[key]


def _rounded_weights(weights: NDArray[Any]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """With a unit for each output, which is along the first axis."""
    rows = weights.reshape(len(weights), -1)
    lengths = np.sqrt(np.einsum("ok,ok->o", rows, rows, dtype=np.float64))
    units = np.maximum(lengths / longest(rows.shape[1]), np.abs(rows).max(axis=1) / LARGEST)
    units = np.maximum(units, LEAST_UNIT).astype(np.float32)
    return np.rint(rows / units[:, None]).astype(np.int16).reshape(weights.shape), units
