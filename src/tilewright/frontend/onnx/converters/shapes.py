"""Operators that rearrange, repeat or join whole tensors."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

from tilewright import ops, te
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph.graph import Value
from tilewright.graph.items import Either, Item
from tilewright.graph.sizes import LARGEST, term
from tilewright.ir.index import Size, index, name_of, product, size
from tilewright.ops.arguments import checked_axes, checked_axis, without
from tilewright.ops.movement import reshaped, strided_slice, tiled

_MOST_UNSURE = 4  # axes that a Squeeze may or may not drop, each of which doubles its cases


def reshape(node: OnnxNode) -> Value:
    x, asked, graph = node.input(), node.sizes(1), node.graph
    message, copies = f"cannot reshape {x.shape} to {asked}.", not node.flag("allowzero")
    sizes = [_zero_copied(node, n, axis, message) if copies else n for axis, n in enumerate(asked)]
    unsure = [axis for axis, n in enumerate(sizes) if graph.least(n) < 0]
    if len(unsure) == 1 and sizes[unsure[0]] == -1:
        sizes[unsure[0]] = _quotient(x.shape, without(sizes, unsure), message)
    elif unsure:
        graph.require(sum((term(sizes[axis]) == -1).astype("int64") for axis in unsure) <= term(1), message)
        # In floats, since a product that wraps could pass for the right count.
        roughly = reduce(mul, (te.maximum(term(n), 1).astype("float64") for n in sizes))
        graph.require(roughly < LARGEST, message)
        rest = term(product(x.shape)) // abs(term(product(sizes)))
        for axis in unsure:
            n = term(sizes[axis])
            graph.require(n >= -1, message)
            sizes[axis] = graph.size_of(te.select(n < 0, rest, n), name_of(asked[axis]))
    return _relaid(node, x, sizes, message)


def _zero_copied(node: OnnxNode, n: Size, axis: int, message: str) -> Size:
    shape, graph = node.input().shape, node.graph
    if axis >= len(shape):
        graph.require(term(n) != 0, f"{message} A 0 copies an axis that it does not have.")
    elif n == 0:
        return shape[axis]
    elif graph.least(n) < 0:
        return graph.integer_of(te.select(term(n) == 0, shape[axis], n), name_of(n))
    elif n != shape[axis]:
        # A size of some other axis keeps its identity, at the price of refusing a 0 that would copy more.
        graph.require((term(n) != 0) | (term(shape[axis]) == 0), f"{message} There a 0 copies a size.")
    return n


def _quotient(shape: Sequence[Size], others: Sequence[Size], message: str) -> Size:
    """What a -1 stands for. Sizes that both sides have are cancelled first, since they may be 0."""
    top, bottom = list(shape), []
    if 0 in others:
        raise ModelError(message)
    for n in others:
        if n in top:
            top.remove(n)
        else:
            bottom.append(n)
    return size(index(product(top)) // product(bottom))


def _relaid(node: OnnxNode, x: Value, shape: Sequence[Size], message: str) -> Value:
    node.graph.require_equal(product(x.shape), product(shape), message)
    return node.apply(ops.reshape if product(x.shape) == product(shape) else reshaped, x, shape=tuple(shape))


def flatten(node: OnnxNode) -> Value:
    x, axis = node.input(), node.integer("axis", 1)
    if axis != len(x.shape):
        axis = checked_axis(axis, len(x.shape))
    return node.apply(ops.reshape, x, shape=(product(x.shape[:axis]), product(x.shape[axis:])))


def squeeze(node: OnnxNode) -> Value | list[Item]:
    x = node.input()
    if not (node.has("axes") if node.opset < 13 else node.optional(1)):
        x = node.apply(ops.reshape, x, shape=tuple(n for n in x.shape if n != 1))
        flags = {n: node.graph.flag_of(term(n) == 1, f"{n} is 1") for n in x.shape}
        unsure = {n: flag for n, flag in flags.items() if node.graph.decided(flag) is not False}
        for n in list(unsure)[_MOST_UNSURE:]:
            node.known(n, "with no axes, each size")
        return [_squeezed(node, x, list(unsure.items()))]
    axes = checked_axes(node.moved_integers("axes", 1, 13), len(x.shape))
    if not axes and any(node.graph.least(n) <= 1 and n != 0 for n in x.shape):
        raise UnsupportedError("runtimes disagree on what an empty list of axes means. Name the axes.")
    message = f"the axes {list(axes)} of {x.shape} are not all of size 1."
    for axis in axes:
        node.graph.require_equal(x.shape[axis], 1, message)
    x = node.graph.conform(x, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    return node.apply(ops.reshape, x, shape=without(x.shape, axes))


def _squeezed(node: OnnxNode, x: Value, unsure: Sequence[tuple[Size, Size]]) -> Item:
    """`unsure` has each size that may be 1, and its flag."""
    if not unsure:
        return x
    (n, flag), *others = unsure
    first = tuple(1 if m == n else m for m in x.shape)
    cut = node.apply(strided_slice, x, starts=(0,) * len(first), steps=(1,) * len(first), shape=first)
    dropped = node.apply(ops.reshape, cut, shape=tuple(m for m in x.shape if m != n))
    return Either(flag, _squeezed(node, dropped, others), _squeezed(node, x, others))


def unsqueeze(node: OnnxNode) -> Value:
    x, asked = node.input(), node.moved_integers("axes", 1, since=13)
    shape = list(x.shape)
    for axis in sorted(checked_axes(asked, len(shape) + len(asked))):
        shape.insert(axis, 1)
    return node.apply(ops.reshape, x, shape=tuple(shape))


def transpose(node: OnnxNode) -> Value:
    x = node.input()
    return node.apply(ops.transpose, x, perm=node.integers("perm", range(len(x.shape))[::-1]))


def expand(node: OnnxNode) -> Value:
    x, asked, graph = node.input(), node.sizes(1), node.graph
    shape = graph.broadcast_shape(x.shape, graph.extents(asked, f"cannot expand {x.shape} to {asked}."))
    return node.apply(ops.broadcast_to, graph.stretch(x, shape), shape=shape)


def tile(node: OnnxNode) -> Value:
    x, asked = node.input(), node.sizes(1)
    message = f"repeats must be a whole number from 0 up for each axis of {x.shape}, not {asked}."
    if len(asked) != len(x.shape):
        raise ModelError(message)
    repeats = node.graph.extents(asked, message)
    return node.apply(tiled, x, shape=tuple(size(n * count) for n, count in zip(x.shape, repeats)))


def depth_to_space(node: OnnxNode) -> Value:
    (n, c, h, w), b = _image_and_block(node)
    depth = c // (b * b)
    if node.choice("mode", "DCR", "CRD") == "DCR":
        return _shuffled(node, (n, b, b, depth, h, w), (0, 3, 4, 1, 5, 2), (n, depth, h * b, w * b))
    return _shuffled(node, (n, depth, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, depth, h * b, w * b))


def space_to_depth(node: OnnxNode) -> Value:
    (n, c, h, w), b = _image_and_block(node)
    perm = (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return _shuffled(node, (n, c, h // b, b, w // b, b), perm, (n, c * b * b, h // b, w // b))


def _image_and_block(node: OnnxNode) -> tuple[tuple[Size, ...], int]:
    sizes, block = node.input().shape, node.integer("blocksize")
    if len(sizes) != 4 or block < 1:
        raise ModelError(f"it needs an input of rank 4 and a positive blocksize, not {sizes} and {block}.")
    return sizes, block


def _shuffled(node: OnnxNode, split: Sequence[Size], perm: Sequence[int], joined: Sequence[Size]) -> Value:
    x = node.input()
    blocks = _relaid(node, x, tuple(map(size, split)), f"cannot reshape {x.shape} into whole blocks.")
    moved = node.apply(ops.transpose, blocks, perm=perm)
    return node.apply(ops.reshape, moved, shape=tuple(map(size, joined)))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda node: node.graph.joined(node.inputs(), node.axis(node.input())),
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Reshape": reshape,
    "SpaceToDepth": space_to_depth,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
