"""Restate a product with constant weights as `ops.paired` computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Node, Value
from tilewright.ir.index import product, typical
from tilewright.ops.paired import PAIRS, RUN, crossed_weights, paired_conv, paired_matmul, scaled_weights

FEWEST_TERMS = 32  # and columns: with fewer, scaling the rows costs more than pairing saves
_FEWEST_ROWS = 8  # with fewer, the time goes in reading the weights
_DENSE, _NEGLIGIBLE = 0.6, 2.0**-10  # the least share of each term's scaled weights that exceed the second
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
    if min(kernels.shape[:2]) < FEWEST_TERMS or typical(product(rows)) < _FEWEST_ROWS:
        return None
    padded = whole_runs(kernels)
    by_runs = np.moveaxis(padded.reshape(len(padded), -1, RUN, *padded.shape[2:]), 2, -1)
    if not (found := units_of(np.abs(by_runs))):
        return None
    name, units = node.inputs[1].name, [Value.of(x, "units") for x in found]
    scale = Node(scaled_weights, (Value.of(by_runs), *units), {}, Value(name, by_runs.shape, x.dtype))
    cross = Node(crossed_weights, (scale.output,), {}, Value("crossed", units[0].shape, x.dtype))
    inputs, derived = (scale.output, *units, cross.output), [scale, cross]
    if node.op is ops.matmul:
        return Node(paired_matmul, (x, *inputs), {}, node.output), derived
    attrs = {name: node.attrs[name] for name in ("strides", "pads", "dilations")}
    return Node(paired_conv, (x, *inputs), attrs, node.output), derived


def whole_runs(kernels: NDArray[Any]) -> NDArray[Any]:
    """(outputs, channels, ...) with enough channels of zeros to fill the last run."""
    spare = -kernels.shape[1] % RUN
    return np.pad(kernels, [(0, 0), (0, spare), *[(0, 0)] * (kernels.ndim - 2)]) if spare else kernels


def units_of(sizes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Powers of two for the columns and the terms, if weights of these sizes suit pairing.

    A term with small weights may well have large inputs. This overwrites `sizes`.
    """
    terms = tuple(range(1, sizes.ndim))
    columns = sizes.max(axis=terms)
    if not (columns < _WIDEST_RANGE).all():
        return None
    columns = _power_below(columns)
    sizes /= np.expand_dims(np.where(columns > 0, columns, 1), terms)
    units = _power_below(sizes.max(axis=0))
    # A filter bank's zeros must keep a large input's rounding error away from its small results.
    # One term is enough to do that harm, as when a raw feature goes to a single column.
    reached = np.count_nonzero(sizes > units * _NEGLIGIBLE, axis=0)[units > 0]
    if not reached.size or reached.min() <= _DENSE * np.count_nonzero(columns):
        return None
    # With alternating signs, the products of inputs that are all positive cancel and do not pile up.
    runs = units.reshape(-1, RUN).copy()
    runs[0::2, 0:PAIRS:2] *= -1
    runs[1::2, 1:PAIRS:2] *= -1
    return columns, runs.reshape(units.shape)


def _power_below(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.ldexp(np.sign(sizes), np.frexp(sizes)[1] - 1))
