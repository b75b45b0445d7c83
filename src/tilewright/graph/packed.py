"""Packed matrices as constants of a graph, and the passes over their readers. `ops/packed.py` has the format.

Their arrays are made only when the weights are linked, one at a time, so a model is never in memory twice.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.graph.graph import Graph, Node, Value
from tilewright.ops.movement import along_axis, strided_slice
from tilewright.ops.packed import EACH_BYTE, PANEL, PLANES, Packing, packed_gather, packed_matmul

Rows: TypeAlias = Callable[[slice], NDArray[Any]]  # gives a run of a matrix's rows, an element for each
_AT_ONCE = 2**20  # numbers, which stay in the cache while they are packed
_MOST_MERGED = 4


class Factor(NamedTuple):
    role: str  # "scale", "zero" or "offset"
    block: int
    dtype: str
    rows: Rows


@dataclass(frozen=True)
class PackedMatrix:
    packing: Packing
    values: tuple[Value, ...]

    @staticmethod
    def of(
        name: str, shape: tuple[int, int], codes: Rows, kind: int | str, zero: int = 0, *factors: Factor
    ) -> "PackedMatrix":
        """`kind` is the bits of codes that come as uint8, or else the type of floats."""
        bits, dtype = (kind, "int32") if isinstance(kind, int) else (0, kind)
        packing = Packing(*shape, bits, zero, tuple((x.role, x.block) for x in factors))
        words = packing.groups, packing.group * (bits or 32) // 32
        values = [_deferred(name, packing, words, dtype, lambda rows: _words(codes(rows), packing))]
        for factor in factors:
            blocks = (-(-packing.depth // factor.block),)
            values.append(_deferred(f"{name}.{factor.role}", packing, blocks, factor.dtype, factor.rows))
        return PackedMatrix(packing, tuple(values))

    def times(self, graph: Graph, x: Value, may_round: bool) -> Value:
        """`may_round` allows the device to round `x` to bytes."""
        in_bytes = may_round and self.packing.bits > 0
        return graph.apply(packed_matmul, x, *self.values, packing=self.packing, in_bytes=in_bytes)

    def rows(self, graph: Graph, indices: Value) -> Value:
        return graph.apply(packed_gather, indices, *self.values, packing=self.packing)


@dataclass(eq=False, kw_only=True)
class PackedValue(Value):
    """A packed matrix, or its transpose, in float32. Products and lookups read `matrix` in its place."""

    matrix: PackedMatrix
    is_transposed: bool

    def transposed(self) -> "PackedValue":
        return replace(
            self,
            shape=self.shape[::-1],
            deferred=lambda: self.constant().T,
            is_transposed=not self.is_transposed,
        )

    @cached_property
    def expanded(self) -> Value:
        return replace(Value.of(self.constant(), self.name), fp16=self.fp16)


def bit_fields(data: NDArray[np.uint8], bits: int, run: int = 1) -> NDArray[np.uint8]:
    """A byte for each field of each row. A `run` of bytes gives all its lowest fields, then the next."""
    runs = data.reshape(len(data), data.shape[1] // run, run)
    fields = np.empty((*runs.shape[:2], 8 // bits, run), np.uint8)
    for number in range(8 // bits):
        fields[:, :, number] = runs >> number * bits & 2**bits - 1
    return fields.reshape(len(data), data.shape[1] * 8 // bits)


def _deferred(name: str, packing: Packing, row: tuple[int, ...], dtype: str, read: Rows) -> Value:
    shape = (-(-packing.rows // PANEL), *row, PANEL)

    def make() -> NDArray[Any]:
        whole, step = np.empty(shape, dtype), max(_AT_ONCE // (packing.depth * PANEL), 1)
        for first in range(0, len(whole), step):
            part = read(slice(first * PANEL, min((first + step) * PANEL, packing.rows))).reshape(-1, *row)
            panels = _padded(part, 0, PANEL).reshape(-1, PANEL, *row)
            whole[first : first + step] = np.moveaxis(panels, 1, -1)
        return whole

    return Value(name, shape, dtype, deferred=make)


def _words(codes: NDArray[Any], packing: Packing) -> NDArray[Any]:
    codes = _padded(codes[:, : packing.depth], 1, packing.group)
    if not packing.bits:
        return codes
    # Four codes move at once, since no shift takes a bit that is kept out of its byte.
    words, planes, low = np.ascontiguousarray(codes).view("<u4"), [], 0
    for bits in PLANES[packing.bits]:
        fields = words >> low & EACH_BYTE * (2**bits - 1) if bits < packing.bits else words
        fields = fields.reshape(-1, 8 // bits, packing.group * bits // 32)
        planes.append(fields[:, 0].copy())
        for number in range(1, 8 // bits):
            planes[-1] |= fields[:, number] << number * bits
        low += bits
    return np.concatenate(planes, axis=1).view("<i4")


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    widths = [(0, -n % multiple if d == axis else 0) for d, n in enumerate(array.shape)]
    return np.pad(array, widths) if widths[axis][1] else array


def in_floats(graph: Graph) -> Graph:
    """For a device that has no instruction for products of bytes, where rounding to them gains nothing."""
    products = (node for node in graph.nodes if node.op is packed_matmul)
    return graph.replacing({x: [replace(x, attrs={**x.attrs, "in_bytes": False})] for x in products})


def tie_tables(graph: Graph) -> Graph:
    """A lookup reads the matrix of a product, if the two are equal."""
    products, replaced = [node for node in graph.nodes if node.op is packed_matmul], {}
    for lookup in (node for node in graph.nodes if node.op is packed_gather):
        for product in (x for x in products if x.attrs["packing"] == lookup.attrs["packing"]):
            pairs = zip(lookup.inputs[:0:-1], product.inputs[:0:-1])  # the small ones first
            if all(a is b or np.array_equal(a.constant(), b.constant()) for a, b in pairs):
                replaced[lookup] = [replace(lookup, inputs=(lookup.inputs[0], *product.inputs[1:]))]
                break
    return graph.replacing(replaced)


def merge_products(graph: Graph) -> Graph:
    """Products of one input with matrices of one format become one, so that it is rounded only once."""
    readers, siblings = graph.readers(), dict[object, list[Node]]()
    for node in (x for x in graph.nodes if x.op is packed_matmul):
        x, *matrix = node.inputs
        if node.attrs["packing"].rows % PANEL == 0 and all(len(readers[value]) == 1 for value in matrix):
            format_ = node.attrs["packing"]._replace(rows=0), *(value.dtype for value in matrix)
            siblings.setdefault((x, node.attrs["in_bytes"], format_), []).append(node)
    replaced: dict[Node, list[Node]] = {}
    for nodes in (nodes for nodes in siblings.values() if 1 < len(nodes) <= _MOST_MERGED):
        first, ends = nodes[0], [0, *itertools.accumulate(x.attrs["packing"].rows for x in nodes)]
        matrix = [_joined(parts) for parts in zip(*(node.inputs[1:] for node in nodes))]
        whole = Value(first.output.name, (*first.output.shape[:-1], ends[-1]), first.output.dtype)
        attrs = {**first.attrs, "packing": first.attrs["packing"]._replace(rows=ends[-1])}
        replaced |= {node: [] for node in nodes}
        replaced[first].append(Node(packed_matmul, (first.inputs[0], *matrix), attrs, whole))
        for node, start in zip(nodes, ends):
            cut = along_axis(node.output.shape, -1, start, node.output.shape[-1])
            replaced[first].append(Node(strided_slice, (whole,), cut, node.output))
    return graph.replacing(replaced)


def _joined(parts: Sequence[Value]) -> Value:
    shape = (sum(part.sizes[0] for part in parts), *parts[0].shape[1:])
    return Value(parts[0].name, shape, parts[0].dtype, deferred=partial(_concatenated, parts))


def _concatenated(parts: Sequence[Value]) -> NDArray[Any]:
    return np.concatenate([part.constant() for part in parts])
