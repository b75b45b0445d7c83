"""Weights that are quantised in blocks, and so can stay packed. Blocks of an odd size are expanded."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters import quantisation
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.converters.ort_fusions import biased
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.frontend.onnx.tensors import page_out
from tilewright.frontend.onnx.traversal import operator_name
from tilewright.graph.graph import Value
from tilewright.graph.items import Item
from tilewright.graph.packed import Factor, PackedMatrix, PackedValue, bit_fields
from tilewright.ir.expr import FLOATS
from tilewright.ops.arguments import checked_axis, replaced
from tilewright.ops.packed import GROUPS

_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_IN_BYTES = 4  # the accuracy_level that allows activations to be rounded to int8


@dataclass(frozen=True)
class _Blocks:
    """A matrix with blocks along its rows. Its numbers are `scales * (codes - zeros)`."""

    name: str
    codes: NDArray[Any]
    shares_bytes: bool  # whether codes do, with the low bits first
    bits: int
    depth: int
    block: int
    scales: NDArray[Any]
    zeros: NDArray[Any] | int

    @property
    def can_pack(self) -> bool:
        return self.block % min(GROUPS) == 0 and self.scales.dtype != np.float64 and self.codes.size > 0

    def packed(self) -> PackedMatrix:
        factors, zeros = [self._factor("scale", self.scales, _narrowest(self.scales))], self.zeros
        if not isinstance(zeros, int):
            unsigned = zeros.astype(np.float32) + self._shift
            dtype = "uint8" if zeros.dtype.name in _BITS else "float32"
            if dtype == "uint8" and unsigned.min() == unsigned.max():
                zeros = int(unsigned.min()) - self._shift
            else:
                factors.append(self._factor("zero", unsigned.astype(dtype), dtype))
        zero = zeros + self._shift if isinstance(zeros, int) else 0
        shape = len(self.codes), self.depth
        return PackedMatrix.of(self.name, shape, self._unsigned_codes, self.bits, zero, *factors)

    def expanded(self) -> NDArray[Any]:
        dtype, blocks = np.promote_types(self.scales.dtype, np.float32), np.arange(self.depth) // self.block
        zeros = self.zeros if isinstance(self.zeros, int) else self.zeros.astype(dtype)[:, blocks]
        codes = self._unsigned_codes(slice(None))[:, : self.depth].astype(dtype) - self._shift
        return np.asarray((codes - zeros) * self.scales.astype(dtype)[:, blocks])

    @property
    def _shift(self) -> int:
        return 2 ** (self.bits - 1) if self.codes.dtype.name.startswith("int") else 0

    def _unsigned_codes(self, rows: slice) -> NDArray[np.uint8]:
        part = self.codes[rows]
        codes = bit_fields(part, self.bits) if self.shares_bytes else part.astype(np.int16) + self._shift
        page_out(self.codes)
        return codes.astype(np.uint8, copy=False)

    def _factor(self, role: str, table: NDArray[Any], dtype: str) -> Factor:
        return Factor(role, self.block, dtype, partial(_rows_of, table))


def _rows_of(table: NDArray[Any], rows: slice) -> NDArray[Any]:
    part = table[rows].copy()
    page_out(table)
    return part


def _narrowest(scales: NDArray[Any]) -> str:
    """The type that holds them exactly. Those of a model that was trained in 16 bits often fit in as many."""
    with np.errstate(over="ignore"):
        types = (ml_dtypes.bfloat16, np.float16)
        found = next((x for x in types if np.array_equal(scales.astype(x), scales)), np.float32)
    page_out(scales)
    return np.dtype(found).name


def _shaped(node: OnnxNode, position: int, *shape: int) -> NDArray[Any]:
    if (data := node.constant(position)).size != np.prod(shape):
        name = node.proto.input[position]
        raise ModelError(
            f"its input {name!r} has the shape {list(data.shape)}, and should hold {list(shape)}."
        )
    return data.reshape(shape)


def matmul_n_bits(node: OnnxNode) -> Value:
    """The weights are (outputs, blocks, bytes)."""
    x, bits, block = node.floats(), node.integer("bits", 4), node.integer("block_size")
    depth, outputs, level = node.integer("K"), node.integer("N"), node.integer("accuracy_level", 0)
    if bits not in (2, 4, 8) or node.optional(4) or node.flag("weight_prepacked"):
        raise UnsupportedError("it is supported for 2, 4 and 8 bits, with no g_idx or weight_prepacked.")
    if block < 1 or block * bits % 8 or not x.shape or node.input(1).dtype != "uint8":
        raise ModelError(
            f"it multiplies rows by blocks of whole bytes, not {list(x.shape)} by {block} numbers."
        )
    x, count = node.graph.conform(x, (*x.shape[:-1], depth)), -(-depth // block)
    zeros: NDArray[Any] | int = 2 ** (bits - 1)
    if given := node.optional(3):
        is_packed = given.dtype == "uint8"
        zeros = _shaped(node, 3, outputs, -(-count * bits // 8) if is_packed else count)
        zeros = bit_fields(zeros, bits)[:, :count] if is_packed else zeros
    codes, scales = _shaped(node, 1, outputs, count * block * bits // 8), _shaped(node, 2, outputs, count)
    weights = _Blocks(node.input(1).name, codes, True, bits, depth, block, scales, zeros)
    if weights.can_pack and x.dtype == "float32":
        return biased(node, weights.packed().times(node.graph, x, may_round=level == _IN_BYTES), 5)
    columns = Value.of(weights.expanded().T.astype(x.dtype), weights.name)
    return biased(node, node.apply(ops.matmul, x, columns), 5)


def gather_block_quantized(node: OnnxNode) -> Value:
    """An index out of range gives zeros, as in ONNX Runtime."""
    data, indices, block = node.constant(0), node.input(1), node.integer("block_size", 128)
    shares_bytes, bits = data.dtype == np.uint8, node.integer("bits", 4)
    if data.dtype.name not in ("uint8", "int4", "uint4") or bits not in ((2, 4, 8) if shares_bytes else (4,)):
        raise UnsupportedError(f"it is not supported for {bits} bits in {data.dtype.name}.")
    along, across = (
        checked_axis(node.integer(*x), data.ndim) for x in (("gather_axis", 0), ("quantize_axis", 1))
    )
    if block < 1 or indices.dtype not in ("int32", "int64"):
        raise ModelError(
            f"it takes integer indices and a positive block_size, not {indices.dtype} and {block}."
        )
    depth = data.shape[across] * (8 // bits if shares_bytes else 1)
    count, rest = -(-depth // block), np.moveaxis(data, across, -1).shape[:-1]

    def rows(position: int, length: int) -> NDArray[Any]:
        array = _shaped(node, position, *replaced(data.shape, across, length))
        return np.moveaxis(array, across, -1).reshape(-1, length)

    zeros: NDArray[Any] | int = 2 ** (bits - 1) if shares_bytes else 0
    if node.optional(3):
        zeros = (
            bit_fields(rows(3, -(-count * bits // 8)), bits)[:, :count] if shares_bytes else rows(3, count)
        )
    codes, scales = rows(0, data.shape[across]), rows(2, count)
    table = _Blocks(node.input().name, codes, shares_bytes, bits, depth, block, scales, zeros)
    length = depth if along == across else data.shape[along]
    within = node.apply(ops.minimum, indices, scalar(length - 1, indices))
    within = node.apply(ops.maximum, within, scalar(-length, indices))
    if table.can_pack and (data.ndim, along, across) == (2, 0, 1):
        found = table.packed().rows(node.graph, within)
    else:
        whole = np.moveaxis(table.expanded().reshape(*rest, depth), -1, across)
        found = node.apply(ops.gather, Value.of(whole, table.name), within, axis=along)
    shape = (*indices.shape, *[1] * (data.ndim - along - 1))
    is_valid = node.apply(ops.reshape, node.apply(ops.equal, within, indices), shape=shape)
    return node.apply(ops.where, is_valid, found, scalar(0, found))


def dequantize_linear(node: OnnxNode) -> Value:
    """A constant matrix in blocks becomes a `PackedValue`."""
    q, scales, zeros = node.input().data, node.input(1).data, node.optional(2)
    block = node.integer("block_size", 0)
    if q is None or scales is None or q.ndim != 2 or q.dtype.name not in _BITS or block < 1:
        return quantisation.dequantize_linear(node)
    axis = node.axis(node.input(), 1)
    shape = replaced(q.shape, axis, -(-q.shape[axis] // block))
    dtype = node.element_type("output_dtype") if node.integer("output_dtype", 0) else scales.dtype.name
    fits = not zeros or (zeros.data is not None and (zeros.shape, zeros.dtype) == (shape, q.dtype.name))
    if not (fits and scales.shape == shape and scales.dtype.name in FLOATS and dtype in FLOATS):
        return quantisation.dequantize_linear(node)
    codes, scales = np.moveaxis(q, axis, 1), np.moveaxis(scales, axis, 1)
    points = np.moveaxis(node.constant(2), axis, 1) if zeros else 0
    blocks = _Blocks(
        node.input().name, codes, False, _BITS[q.dtype.name], q.shape[axis], block, scales, points
    )
    if not blocks.can_pack or dtype == "float64":
        return quantisation.dequantize_linear(node)
    matrix = blocks.packed()
    wide = PackedValue(
        blocks.name, codes.shape, "float32", deferred=blocks.expanded, matrix=matrix, is_transposed=False
    )
    wide = wide if axis else wide.transposed()
    if dtype == "float32":
        return wide
    return Value(wide.name, wide.shape, dtype, wide=wide, deferred=lambda: wide.constant().astype(dtype))


def read_packed(node: OnnxNode) -> Value | None:
    """The result of a node that reads a `PackedValue` as it is, if this is one."""
    match operator_name(node.proto), *node.items[:2]:
        case "Identity", PackedValue():
            return node.input()
        case "Transpose", PackedValue() as matrix if node.integers("perm", (1, 0)) == (1, 0):
            node.input()
            return matrix.transposed()
        case "MatMul", Value(dtype="float32", shape=(*_, _)), PackedValue(is_transposed=True):
            return _product(node)
        case "Gemm", Value(dtype="float32", shape=(_, _)), PackedValue() as matrix if _is_a_layer(
            node, matrix
        ):
            return biased(node, _product(node), 2)
        case "Gather", Value() as table, Value() if table.deferred and not node.integer("axis", 0):
            if isinstance(source := table.wide or table, PackedValue) and not source.is_transposed:
                require_within(node, node.input(1), -source.sizes[0], source.sizes[0] - 1, "an index")
                return node.apply(
                    ops.cast, source.matrix.rows(node.graph, node.input(1)), dtype=node.input().dtype
                )
    return None


def _is_a_layer(gemm: OnnxNode, matrix: PackedValue) -> bool:
    bias = gemm.optional(2)
    is_plain = not gemm.flag("transA") and gemm.number("alpha", 1) == gemm.number("beta", 1) == 1
    has_a_row = not bias or bias.shape == (matrix.matrix.packing.rows,)
    return is_plain and has_a_row and gemm.flag("transB") != matrix.is_transposed


def _product(node: OnnxNode) -> Value:
    x, weights = node.input(), node.input(1)
    assert isinstance(weights, PackedValue)
    x = node.graph.conform(x, (*x.shape[:-1], weights.matrix.packing.depth))
    return weights.matrix.times(node.graph, x, may_round=False)


def expanded(x: Item) -> Item:
    """For any other node."""
    if isinstance(x, PackedValue):
        return x.expanded
    return Value.of(x.constant(), x.name) if isinstance(x, Value) and x.deferred else x


CONVERTERS: dict[str, Converter] = {
    "DequantizeLinear": dequantize_linear,
    "com.microsoft.GatherBlockQuantized": gather_block_quantized,
    "com.microsoft.MatMulNBits": matmul_n_bits,
}
