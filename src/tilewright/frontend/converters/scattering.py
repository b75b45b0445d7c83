"""Operators that write at indices held in a tensor."""

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.converters.selection import require_within
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, product
from tilewright.ops import scattering
from tilewright.ops.axes import without


def scatter_elements(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    axis = node.axis(x, 0)
    misfit = f"indices of shape {list(indices.shape)} do not fit {list(x.shape)} along axis {axis}."
    if len(indices.shape) != len(x.shape):
        raise ModelError(misfit)
    for n, room in zip(without(indices.shape, [axis]), without(x.shape, [axis])):
        node.graph.require(term(n) <= room, misfit)
    require_within(node, indices, -x.shape[axis], x.shape[axis] - 1, "an index")
    updates = _updates(node, indices.shape)
    return node.apply(scattering.scatter_elements, x, indices, updates, axis=axis, reduction=_reduction(node))


def scatter_nd(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    if not indices.shape or (depth := node.known(indices.shape[-1], "the length of an index")) > len(x.shape):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}.")
    for position, n in enumerate(x.shape[:depth]):
        require_within(node, node.apply(ops.take, indices, axis=-1, position=position), -n, n - 1, "an index")
    updates = _updates(node, (*indices.shape[:-1], *x.shape[depth:]))
    return node.apply(scattering.scatter_nd, x, indices, updates, reduction=_reduction(node))


def max_unpool(node: OnnxNode) -> Value:
    x, indices, window = node.input(0), node.input(1), node.integers("kernel_shape")
    count = len(window)
    strides, pads = node.integers("strides", [1] * count), node.integers("pads", [0] * 2 * count)
    if {len(x.shape) - 2, len(indices.shape) - 2, len(strides), len(pads) / 2} != {count}:
        raise ModelError(f"the indices, window, strides and pads do not all fit {list(x.shape)}.")
    spans = zip(x.shape[2:], strides, window, pads, pads[count:])
    shape = node.sizes(2, (*x.shape[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in spans)))
    if len(shape) != len(x.shape):
        raise ModelError(f"the output shape {list(shape)} must have {len(x.shape)} sizes.")
    shape = node.graph.extents(shape, f"the output shape {list(shape)} has a negative size.")
    require_within(node, indices, 0, product(shape) - 1, "an index")
    zeros = node.apply(ops.broadcast_to, scalar(0, x), shape=(product(shape),))
    flat = (node.apply(ops.reshape, v, shape=-1) for v in (node.graph.conform(indices, x.shape), x))
    filled = node.apply(scattering.scatter_elements, zeros, *flat, axis=0, reduction="none")
    return node.apply(ops.reshape, filled, shape=shape)


def _updates(node: OnnxNode, shape: tuple[Size, ...]) -> Value:
    updates, dtype = node.input(2), node.input(0).dtype
    if (updates.dtype, len(updates.shape)) != (dtype, len(shape)):
        raise ModelError(
            f"the updates must be {dtype}{list(shape)}, not {updates.dtype}{list(updates.shape)}."
        )
    return node.graph.conform(updates, shape)


def _reduction(node: OnnxNode) -> str:
    means = ["mean"] * (node.input().dtype != "bool")
    return node.choice("reduction", "none", "add", "mul", "max", "min", *means)


CONVERTERS: dict[str, Converter] = {
    "MaxUnpool": max_unpool,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
}
