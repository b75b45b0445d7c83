"""Matrix products."""

import numpy as np

from tilewright import ops, te
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.converters.elementwise import stretchable
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.ir.expr import FLOATS
from tilewright.ops import elimination, magnitudes


def matmul(node: OnnxNode) -> Value:
    return node.apply(ops.matmul, node.input(0), node.input(1))


def gemm(node: OnnxNode) -> Value:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    alpha, beta = node.number("alpha", 1), node.number("beta", 1)
    rank = len(a.shape)
    if len(b.shape) != 2 or (rank != 2 and node.opset < 29):
        raise ModelError(f"it multiplies two matrices, not {a.shape} and {b.shape}.")
    if node.flag("transA") and rank > 1:
        a = node.apply(ops.transpose, a, perm=(*range(rank - 2), rank - 1, rank - 2))
    if node.flag("transB"):
        b = node.apply(ops.transpose, b, perm=(1, 0))
    product = _scaled(node, node.apply(ops.matmul, a, b), alpha)
    if c is None or beta == 0:
        return product
    return node.apply(ops.add, product, _scaled(node, stretchable(node, c, product.shape, "a bias"), beta))


def determinant(node: OnnxNode) -> Value:
    x = node.floats()
    if len(x.shape) < 2:
        raise ModelError(f"it takes square matrices, not {x.shape}.")
    n = node.known(x.shape[-1], "the size of the matrices")
    x = node.graph.conform(x, (*x.shape[:-2], n, n))
    result = node.apply(ops.broadcast_to, Value.of(np.array([1, 0], x.dtype)), shape=(*x.shape[:-2], 2))
    for _ in range(n):
        rows = node.apply(elimination.pivot_rows, x)
        result = node.apply(magnitudes.times, result, node.apply(elimination.pivots, x, rows))
        x = node.apply(elimination.eliminate, x, rows)
    return node.apply(magnitudes.composed, result)


def _scaled(node: OnnxNode, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype not in FLOATS and not (factor.is_integer() and 0 <= factor <= te.limits(x.dtype)[1]):
        raise UnsupportedError(f"a factor of {factor} on {x.dtype} matrices is not supported.")
    return node.apply(ops.mul, x, scalar(factor, x))


CONVERTERS: dict[str, Converter] = {"Det": determinant, "Gemm": gemm, "MatMul": matmul}
