"""Views, slices, gathers and scatters. PyTorch has inferred each result's shape, so few need working out."""

from collections.abc import Sequence
from functools import partial, reduce

from tilewright import ops
from tilewright.errors import UnsupportedError
from tilewright.frontend.pytorch.node import AtenNode, Converter, Operand, axis_of
from tilewright.graph.graph import Value
from tilewright.graph.sizes import LARGEST
from tilewright.ir.index import Size, size
from tilewright.ops.arguments import replaced, without
from tilewright.ops.indexing import any_outside
from tilewright.ops.movement import ramp, tiled

_SAME = ("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "prims.view_of")
_RESHAPES = ["view.default", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "_reshape_alias"]
_RESHAPES += ["prims.squeeze", "prims.collapse_view", "prims.split_dim"]
_REDUCTIONS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _transposed(node: AtenNode, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return node.permuted(x, order)


def _broadcast(node: AtenNode, x: Value, _: object, axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape))
    return node.expanded(node.reshaped(x, [sizes.get(d, 1) for d in range(len(node.shape))]), node.shape)


def _repeated(node: AtenNode, x: Value, repeats: Sequence[Size]) -> Value:
    x = node.reshaped(x, (*[1] * (len(repeats) - len(x.shape)), *x.shape))
    return node.graph.apply(tiled, x, shape=node.shape)


def _cut(node: AtenNode, x: Value, dim: int, start: Size | None, end: Size | None, step: Size = 1) -> Value:
    bounds = 0 if start is None else start, LARGEST if end is None else end, dim, step
    return node.onnx("Slice", x, *map(node.integers, bounds))


def _slice(node: AtenNode, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    """PyTorch may know that a bound is inside, so its length is the simpler."""
    found = _cut(node, x, dim, start, end, step)
    return node.graph.conform(found, node.shape) if all(map(node.symbols.knows, node.result.dims)) else found


def _split(node: AtenNode, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    return node.onnx_results(len(sizes), "Split", x, node.integers(*sizes), axis=dim)


def _joined(node: AtenNode, parts: Sequence[Value], dim: int) -> Value:
    """An empty vector may stand for nothing, whatever the rank."""
    kept = [node.tensor(x) for x in parts if x.shape != (0,)] or [node.tensor(parts[0])]
    return node.graph.joined(kept, axis_of(kept[0], dim))


def _padded(node: AtenNode, x: Value, pads: Sequence[Size], value: Operand) -> Value:
    axes = node.integers(*(-1 - n for n in range(len(pads) // 2)))
    return (
        node.onnx("Pad", x, node.integers(*pads[::2], *pads[1::2]), node.tensor(value), axes) if pads else x
    )


def _counted(node: AtenNode, count: Size, start: Size = 0, step: Size = 1) -> Value:
    return node.graph.apply(ramp, node.tensor(start, "int64"), node.tensor(step, "int64"), count=count)


def _strided(node: AtenNode, x: Value, _: object, strides: Sequence[Size], offset: Size | None) -> Value:
    if (order := node.call.arguments[0].type.order) is None:
        raise UnsupportedError("it reads the storage behind a view. Call .contiguous() on that first.")
    flat, shape = node.onnx("Reshape", node.permuted(x, order), node.integers(-1)), node.shape
    steps = (
        node.reshaped(_counted(node, n, 0, stride), (n, *[1] * (len(shape) - 1 - axis)))
        for axis, (n, stride) in enumerate(zip(shape, strides))
    )
    return node.onnx(
        "Gather", flat, reduce(partial(node.onnx, "Add"), steps, node.tensor(offset or 0, "int64"))
    )


def _slice_scatter(
    node: AtenNode, x: Value, part: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    axis, part = axis_of(x, dim), node.tensor(part)
    if step != 1:
        places = _cut(node, _counted(node, x.shape[axis]), 0, start, end, step)
        return _index_put(node, x, [*[None] * axis, places], part)
    before = _cut(node, x, axis, 0, start or 0)
    after = _cut(node, x, axis, size(before.shape[axis] + part.shape[axis]), None)
    joined = node.graph.joined([y for y in (before, part, after) if y.shape[axis] != 0] or [x], axis)
    return node.graph.conform(joined, x.shape)


def _select_scatter(node: AtenNode, x: Value, part: Value, dim: int, position: Size) -> Value:
    part = node.reshaped(part, replaced(x.shape, axis_of(x, dim), 1))
    return _slice_scatter(node, x, part, dim, position, None, 1)


# Only indexing with brackets counts a negative index from the end.


def _checked(node: AtenNode, indices: Value, extent: Size) -> Value:
    failed = node.graph.apply(any_outside, indices, low=0, high=extent - 1)
    node.graph.check(failed, f"an index is out of range. The valid range is 0 to {extent - 1}.")
    return indices


def _with_an_axis(node: AtenNode, x: Value) -> Value:
    return x if x.shape else node.reshaped(x, (1,))


def _index_select(node: AtenNode, x: Value, dim: int, indices: Value) -> Value:
    x = _with_an_axis(node, x)
    found = node.graph.apply(ops.gather, x, _checked(node, indices, x.shape[dim]), axis=axis_of(x, dim))
    return node.reshaped(found, node.shape)


def _gather(node: AtenNode, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    x, indices = _with_an_axis(node, x), _with_an_axis(node, indices)
    found = node.onnx("GatherElements", x, _checked(node, indices, x.shape[dim]), axis=dim)
    return node.reshaped(found, node.shape)


def _scatter(
    node: AtenNode,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if reduce and reduce not in _REDUCTIONS:
        raise UnsupportedError(f"reduce={reduce!r} is not supported. Divide a sum by a count instead.")
    if not include_self:  # any of its terms will do as the start of a maximum
        x = _scatter(node, x, dim, indices, {"sum": 0, "prod": 1}.get(str(reduce), source))
    if 0 in indices.shape:
        return x
    x, indices, updates = _with_an_axis(node, x), _with_an_axis(node, indices), node.tensor(source)
    for axis, n in enumerate(indices.shape[: len(updates.shape)]):  # the source may be the larger
        updates = _cut(node, updates, axis, 0, n)
    arguments = x, _checked(node, indices, x.shape[dim]), node.expanded(updates, indices.shape)
    found = node.onnx(
        "ScatterElements", *arguments, axis=dim, reduction=_REDUCTIONS.get(reduce or "", "none")
    )
    return node.reshaped(found, node.shape)


def _positions(node: AtenNode, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integers for each axis that has any. A mask stands for the places where it is true."""
    listed: list[Value | None] = []
    for x in indices:
        if x is not None and x.dtype in ("bool", "uint8"):
            places = node.onnx("NonZero", x)
            listed += [node.onnx("Gather", places, node.tensor(d, "int64")) for d in range(len(x.shape))]
        else:
            listed.append(x and node.tensor(x, "int64"))
    return {axis: x for axis, x in enumerate(listed) if x is not None}


def _stacked(node: AtenNode, positions: Sequence[Value]) -> Value:
    shape = node.graph.broadcast_shape(*(x.shape for x in positions))
    return node.graph.joined(
        [node.reshaped(node.expanded(x, shape), (*shape, 1)) for x in positions], len(shape)
    )


def _shown_order(axes: Sequence[int], count: int, rank: int) -> list[int]:
    """Indexing gives `count` axes first. Where its `axes` are neighbours, those take their place instead."""
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*range(count, count + first), *range(count), *range(count + first, rank)]


def _index(node: AtenNode, x: Value, indices: Sequence[Value | None]) -> Value:
    positions = _positions(node, indices)
    axes, count = list(positions), max(len(at.shape) for at in positions.values())
    if len(axes) == 1:
        return node.onnx("Gather", x, positions[axes[0]], axis=axes[0])
    grids = [(1,) * (count - len(at.shape)) + at.shape for at in positions.values()]
    is_a_grid = all(set(without(shape, [k])) == {1} for k, shape in enumerate(grids[:count]))
    if is_a_grid and count == len(axes) == axes[-1] - axes[0] + 1:  # as in resizing: one axis at a time
        for (axis, at), length in zip(positions.items(), (shape[k] for k, shape in enumerate(grids))):
            x = node.onnx("Gather", x, node.reshaped(at, (length,)), axis=axis)
        return x
    leading = node.permuted(x, [*axes, *without(range(len(x.shape)), axes)])
    found = node.onnx("GatherND", leading, _stacked(node, list(positions.values())))
    return node.permuted(found, _shown_order(axes, count, len(found.shape)))


def _index_put(
    node: AtenNode, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values, (mask, *others) = node.tensor(values), indices
    if mask and mask.dtype == "bool" and not others and set(values.shape) <= {1} and not accumulate:
        mask = node.reshaped(mask, (*mask.shape, *[1] * (len(x.shape) - len(mask.shape))))
        return node.onnx("Where", mask, node.reshaped(values, ()), x)
    positions = _positions(node, indices)
    axes, places = list(positions), _stacked(node, list(positions.values()))
    order = [*axes, *without(range(len(x.shape)), axes)]
    shape = (*places.shape[:-1], *without(x.shape, axes))
    shown = _shown_order(axes, len(places.shape) - 1, len(shape))
    values = node.reshaped(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    updates = node.permuted(node.expanded(values, [shape[d] for d in shown]), _inverse(shown))
    reduction = ("max" if x.dtype == "bool" else "add") if accumulate else "none"
    found = node.onnx("ScatterND", node.permuted(x, order), places, updates, reduction=reduction)
    return node.permuted(found, _inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_SAME, lambda node, x: x),
    **dict.fromkeys(_RESHAPES, lambda node, x, *_: node.reshaped(x, node.shape)),
    "expand": lambda node, x, _, implicit: node.expanded(x, node.shape),
    "prims.broadcast_in_dim": _broadcast,
    "permute": lambda node, x, dims: node.permuted(x, [axis_of(x, d) for d in dims]),
    "t": _transposed,
    "transpose.int": _transposed,
    "flip": lambda node, x, dims: node.graph.apply(ops.flip, x, axes=tuple(dims)) if x.shape and dims else x,
    "repeat": _repeated,
    "slice.Tensor": _slice,
    "select.int": lambda node, x, dim, at: node.onnx("Gather", x, node.tensor(at, "int64"), axis=dim),
    "split_with_sizes": _split,
    "cat": _joined,
    "constant_pad_nd": _padded,
    "tril": lambda node, x, diagonal: node.graph.apply(ops.triangle, x, upper=False, diagonal=diagonal),
    "triu": lambda node, x, diagonal: node.graph.apply(ops.triangle, x, upper=True, diagonal=diagonal),
    "as_strided": _strided,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "embedding": lambda node, table, indices, *_: _index_select(node, table, 0, indices),
    "index_select": _index_select,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "scatter_reduce": _scatter,
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "nonzero": lambda node, x: _transposed(node, node.onnx("NonZero", x)),
}
