"""Restate a product with constant weights as `ops.paired` computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Node, Value
from tilewright.ir.index import product, typical
from tilewright.ops.paired import PAIRS, RUN, crossed_weights, paired_conv, paired_matmul, scaled_weights

_FEWEST = 32  # terms and columns: with fewer, scaling the rows costs more than pairing saves
_FEWEST_ROWS = 8  # with fewer, the time goes in reading the weights
_DENSE, _NEGLIGIBLE = 0.6, 2.0**-16  # the least share of the scaled weights that exceed the second
_WIDEST_RANGE = 2.0**40  # of the weights' units, so that undoing them overflows only if the result does


def in_pairs(node: Node) -> tuple[Node, list[Node]] | None:
    """The node that takes its place, and those that derive that one's weights."""
    if node.op not in (ops.conv, ops.matmul) or node.attrs.get("groups", 1) != 1:
        return None
    x, weights = node.inputs[0], node.inputs[1].data
    if weights is None or weights.dtype != np.float32 or (node.op is ops.matmul and weights.ndim != 2):
        return None
    kernels = weights if node.op is ops.conv else weights.T
    # A tile costs the same however few of its rows count, and an open sequence may have just one.
    rows = [n for n in x.shape[:-1] if isinstance(n, int)] if node.op is ops.matmul else node.output.shape[2:]
    if min(kernels.shape[:2]) < _FEWEST or typical(product(rows)) < _FEWEST_ROWS:
        return None
    matrix = _by_runs(kernels)
    if not (units := _units(matrix)):
        return None
    inputs, derived = balanced(Value.of(matrix, node.inputs[1].name), *units)
    if node.op is ops.matmul:
        return Node(paired_matmul, (x, *inputs), {}, node.output), derived
    attrs = {name: node.attrs[name] for name in ("strides", "pads", "dilations")}
    return Node(paired_conv, (x, *inputs), attrs, node.output), derived


def balanced(
    weights: Value, column_units: NDArray[Any], term_units: NDArray[Any]
) -> tuple[list[Value], list[Node]]:
    """The parts of `Balanced`, and the nodes that derive some of them."""
    units = Value.of(column_units, "units"), Value.of(term_units, "units")
    scale = Node(scaled_weights, (weights, *units), {}, Value(weights.name, weights.shape, weights.dtype))
    crossed = Value("crossed", column_units.shape, weights.dtype)
    cross = Node(crossed_weights, (scale.output,), {"rank": column_units.ndim}, crossed)
    return [scale.output, *units, cross.output], [scale, cross]


def _by_runs(kernels: NDArray[Any]) -> NDArray[Any]:
    """(outputs, channels, taps...) as (outputs, blocks of channels, taps..., channel)."""
    outputs, channels, *taps = kernels.shape
    if spare := -channels % RUN:
        kernels = np.pad(kernels, [(0, 0), (0, spare), *[(0, 0)] * len(taps)])
    return np.moveaxis(kernels.reshape(outputs, (channels + spare) // RUN, RUN, *taps), 2, -1)


def _units(matrix: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Powers of two for the columns and the terms. A term with small weights may well have large inputs."""
    sizes, terms = np.abs(matrix), tuple(range(1, matrix.ndim))
    columns = sizes.max(axis=terms)
    if not (columns < _WIDEST_RANGE).all():
        return None
    columns = _power_below(columns)
    sizes /= np.expand_dims(np.where(columns > 0, columns, 1), terms)
    units = _power_below(sizes.max(axis=0))
    # A filter bank's zeros must keep a large input's rounding error away from its small results.
    if np.count_nonzero(sizes > units * _NEGLIGIBLE) <= _DENSE * np.count_nonzero(columns) * np.count_nonzero(
        units
    ):
        return None
    # With alternating signs, the products of inputs that are all positive cancel and do not pile up.
    runs = units.reshape(-1, RUN).copy()
    runs[0::2, 0:PAIRS:2] *= -1
    runs[1::2, 1:PAIRS:2] *= -1
    return columns, runs.reshape(units.shape)


def _power_below(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.ldexp(np.sign(sizes), np.frexp(sizes)[1] - 1))
