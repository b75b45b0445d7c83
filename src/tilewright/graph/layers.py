"""The layers of a model, and which arithmetic each gets on a CPU. `arithmetic.py` then restates them.

A layer is a matmul or a convolution of float32 with constant weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from tilewright import ops
from tilewright.graph.arithmetic import Restater
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.quantised import Multiplier
from tilewright.ir.index import Size, product, size, typical
from tilewright.target import Cpu
from tilewright.target.instructions import usable_instructions

ARITHMETICS = ("float32", "int16", "bfloat16", "int8", "weights8")  # that the tuner chooses among

_FEWEST_WEIGHTS = 2**12
_TERMS = range(16, 2**15)  # of a sum: with fewer there is no gain, and with more too great an error
_FEW_ROWS = 8  # of a matmul that waits for its weights, so that rounding its input would gain nothing
_WORTH_MEASURING = 0.9  # an estimated gain
_WINOGRAD_GAIN = 2.2  # with its transforms
_WINOGRAD_READING = 2  # its weights are up to 4 times as large, and half of that time is hidden
_ROUNDING_CYCLES = 0.25  # for each element of an input that is in the second cache
_ROUNDING_BYTES = 6  # that the two passes move for each element of one that is not
_LAUNCH_CYCLES = 4000


class Layer(NamedTuple):
    key: str  # from its weights, which records know it by
    offered: tuple[str, ...]  # the arithmetics that it could have, and might gain by
    arithmetic: str
    multiplies_bfloat16: bool  # whether in that arithmetic its input is rounded too, for an instruction


@dataclass(frozen=True)
class Mixture:
    """An arithmetic for each layer, by its key. One that is left out, or cannot have it, stays in float32."""

    arithmetics: Mapping[str, str]


@dataclass(frozen=True)
class Probe:
    """Each of these layers is computed in several arithmetics, and an input picks which result goes on.

    `switches` has an index into `ARITHMETICS` for each layer in turn.
    """

    arithmetics: Mapping[str, tuple[str, ...]]
    switches: Value


Precision: TypeAlias = str | Mixture | Probe


def at_precision(graph: Graph, cpu: Cpu, precision: Precision) -> tuple[Graph, dict[Value, Layer]]:
    """Also the layers, by their results, unless the precision is float32."""
    if precision == "float32":
        return graph, {}
    restater, layers = Restater(replace(graph, nodes=[]), Multiplier.of(cpu)), {}
    constants = {x for inner in graph.root.nested() for node in inner.nodes for x in node.inputs}
    is_cached = sum(x.data.nbytes for x in constants if x.data is not None) < cpu.l2 * cpu.threads
    for node in graph.nodes:
        if not _is_layer(node):
            restater.add(node)
            continue
        gain = _gain("int16", node, cpu, is_cached)
        has_rows = _elements(node.output.shape[:-1]) > _FEW_ROWS or node.op is ops.conv
        by_instruction = has_rows and _gain("bfloat16", node, cpu, is_cached) > 1
        offered = _offered(node, cpu, gain, by_instruction)
        key = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(node.inputs[1].constant()).data)[:10]
        wanted = precision.arithmetics.get(key) if isinstance(precision, Mixture) else precision
        suits = wanted in offered and (precision != "int16" or gain > 1)
        layer = Layer(key, tuple(offered), str(wanted) if suits else "float32", by_instruction)
        layers[node.output] = layer
        if isinstance(precision, Probe):
            _add_switched(restater, node, layer, precision)
        else:
            restater.add(node, layer.arithmetic, by_instruction)
    return restater.graph, layers


def _add_switched(restater: Restater, node: Node, layer: Layer, probe: Probe) -> None:
    graph, result = restater.graph, node.output
    others = [x for x in probe.arithmetics.get(layer.key, ()) if x in layer.offered]
    if not others:
        restater.add(node)
        return
    restater.add(replace(node, output=(chosen := replace(result))))
    switch = graph.apply(ops.take, probe.switches, axis=0, position=list(probe.arithmetics).index(layer.key))
    for name in others:
        restater.add(replace(node, output=(other := replace(result))), name, layer.multiplies_bfloat16)
        is_on = graph.apply(ops.equal, switch, Value.of(np.array(ARITHMETICS.index(name))))
        chosen = graph.apply(ops.where, is_on, other, chosen)
    graph.nodes[-1] = replace(graph.nodes[-1], output=result)


def _is_layer(node: Node) -> bool:
    if node.op not in (ops.matmul, ops.conv) or node.attrs.get("groups", 1) != 1:
        return False
    x, weights = node.inputs[0], node.inputs[1].data
    if weights is None or x.is_constant or weights.dtype != np.float32 or weights.size < _FEWEST_WEIGHTS:
        return False
    return (node.op is ops.conv or weights.ndim == 2) and bool(np.isfinite(weights).all())


def _offered(node: Node, cpu: Cpu, gain_in_int16: float, multiplies_bfloat16: bool) -> list[str]:
    weights, found = node.inputs[1].constant(), list[str]()
    sizes = np.abs(weights)
    if not 2**-60 < sizes.max() < 2**60:  # where scales and their products stay in range
        return found
    depth = weights.shape[1 if node.op is ops.conv else 0]
    if depth in _TERMS and depth * math.prod(weights.shape[2:]) in _TERMS:
        found += ["int16"] if gain_in_int16 > _WORTH_MEASURING else []
        found += ["int8"] if Multiplier.of(cpu).inputs else []
    if node.op is ops.matmul:
        peaks = np.concatenate([sizes.max(axis=0), sizes.max(axis=1)])
        fits_float16 = ((peaks == 0) | ((peaks > 2**-13) & (peaks < 2**15))).all()
        found += ["bfloat16", "weights8", *(["float16"] if fits_float16 else [])]
    elif multiplies_bfloat16 and depth in _TERMS:
        found.append("bfloat16")
    return found


def _gain(dtype: str, node: Node, cpu: Cpu, is_cached: bool) -> float:
    """How many times as fast, by one core's cycles. A small model's weights stay in the cache."""
    x, weights = node.inputs
    outputs = weights.sizes[0 if node.op is ops.conv else 1]
    terms, taps = math.prod(weights.sizes) // outputs, math.prod(weights.sizes[2:])
    dot = next((x for x in usable_instructions(cpu).values() if x.types[0] == dtype), None)
    # Over float32's. With 512-bit vectors, a separate addition takes a port from the multiplications.
    speed = 0.4 if not dot else 1.9 if dot.accumulates else 1.0 if dot.n == 16 else 1.5
    if dtype == "bfloat16":
        if not (dot and cpu.is_quick_on_bfloat16):
            return 0
        speed *= math.sqrt(dot.m)
    floats = _elements(node.output.shape) * terms / (cpu.fma_per_cycle * cpu.vector_bytes / 4)
    reading = 0 if is_cached else 4 * terms * outputs / cpu.rates.memory
    before, after = max(floats, reading), max(floats / speed, reading / 2)
    if taps > 1 and {*node.attrs["strides"], *node.attrs["dilations"]} == {1}:
        before = min(before, floats / _WINOGRAD_GAIN + _WINOGRAD_READING * reading)
    elements = _elements(x.shape)
    spills = 4 * elements > cpu.l2 * cpu.threads / 2
    rounding = elements * (_ROUNDING_CYCLES + (_ROUNDING_BYTES / cpu.rates.l3 if spills else 0))
    return before / (after + rounding + _LAUNCH_CYCLES)


def _elements(shape: tuple[Size, ...]) -> int:
    return typical(size(product(shape)))
