"""Restate a product with constant weights as `ops.paired` computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Node, Value
from tilewright.graph.structure import Units, units_of
from tilewright.ir.index import product, typical
from tilewright.ops.paired import PAIRS, RUN, crossed_weights, paired_conv, paired_matmul, scaled_weights

FEWEST_TERMS = 32  # and columns: with fewer, scaling the rows costs more than pairing saves
_FEWEST_ROWS = 8  # with fewer, the time goes in reading the weights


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
    found = units_of(by_runs.reshape(len(by_runs), -1, 1))
    if not found or (terms := paired_units(found)) is None:
        return None
    name = node.inputs[1].name
    units = [Value.of(x, "units") for x in (found.outputs, terms.reshape(by_runs.shape[1:]))]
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


def paired_units(units: Units) -> NDArray[Any] | None:
    """The terms' units for pairing, if the weights suit it."""
    # A term's rounding error reaches every output, even one that all but ignores that term.
    if not units.is_uniform:
        return None
    # With alternating signs, the products of inputs that are all positive cancel and do not pile up.
    runs = whole_runs(units.terms[None]).reshape(-1, RUN).copy()
    runs[0::2, 0:PAIRS:2] *= -1
    runs[1::2, 1:PAIRS:2] *= -1
    return runs.ravel()
