"""Operators that slide a window: convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph.graph import Value
from tilewright.graph.sizes import term
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size, maximum, product, size
from tilewright.ops import pooling
from tilewright.ops.reductions import reduce_lp
from tilewright.ops.sampling import deformed_columns
from tilewright.ops.windows import Slide, Window

Pads = tuple[tuple[Size, Size], ...]


def conv(node: OnnxNode) -> Value:
    x, weights = node.input(0), node.input(1)
    window = _kernel(node, x, weights)
    geometry = _geometry(node, x.shape[2:], window)
    return _biased(node, node.apply(ops.conv, x, weights, **geometry, groups=node.integer("group", 1)))


def deform_conv(node: OnnxNode) -> Value:
    """The deformed windows are sampled into channels, which a pointwise convolution then mixes."""
    x, weights, groups = node.floats(0), node.floats(1), node.integer("offset_group", 1)
    window = _kernel(node, x, weights)
    geometry, count = _geometry(node, x.shape[2:], window), groups * math.prod(window)
    places = Window.of(window, **geometry).places(x.shape[2:])
    given = [(node.input(2), count * len(window)), (node.optional(4), count)]
    tables = [node.graph.conform(v, (x.shape[0], n, *places)) for v, n in given if v is not None]
    columns = node.apply(deformed_columns, x, *tables, window=window, **geometry, groups=groups)
    shape, ones = (weights.shape[0], weights.shape[1] * math.prod(window)), (1,) * len(window)
    weights = node.apply(ops.reshape, weights, shape=(*shape, *ones))
    pointwise = {"strides": ones, "pads": ((0, 0),) * len(ones), "dilations": ones}
    y = node.apply(ops.conv, columns, weights, **pointwise, groups=node.integer("group", 1))
    return _biased(node, y, 3)


def col2im(node: OnnxNode) -> Value:
    x, window = node.input(), node.constant_integers(2)
    sizes = node.graph.extents(node.sizes(1), "a size of the image is negative.")
    if len(x.shape) != 3 or not 0 < len(window) == len(sizes) or min(window) < 1:
        raise ModelError(f"cannot fold {x.shape} into an image of {list(sizes)} by blocks of {list(window)}.")
    geometry = _geometry(node, sizes, window)
    x = node.graph.conform(x, (*x.shape[:2], product(Window.of(window, **geometry).places(sizes))))
    return node.apply(pooling.fold, x, sizes=sizes, window=window, **geometry)


def conv_transpose(node: OnnxNode) -> Value:
    x, weights = node.input(0), node.input(1)
    window, sizes, mode = _kernel(node, x, weights), x.shape[2:], _auto_pad(node)
    strides, dilations = _per_axis(node, "strides", sizes, 1), _per_axis(node, "dilations", sizes, 1)
    extras, pads = _per_axis(node, "output_padding", sizes, 0), _explicit_pads(node, sizes)
    if node.has("output_shape") or mode.startswith("SAME"):
        wanted = node.integers("output_shape", ()) or [n * stride for n, stride in zip(sizes, strides)]
        if len(wanted) not in (len(sizes), len(x.shape)):
            raise ModelError(f"the output_shape {list(wanted)} does not fit an input of {x.shape}.")
        totals = [
            node.known(size((n - 1) * stride + (k - 1) * dilation + 1 + extra - length), "the padding")
            for n, stride, k, dilation, extra, length in zip(
                sizes, strides, window, dilations, extras, wanted[-len(sizes) :]
            )
        ]
        if min(totals) < (-1 if node.has("output_shape") and mode != "SAME_UPPER" else 0):
            raise UnsupportedError("runtimes disagree on a result that is larger than the windows cover.")
        pads = tuple(_split_pad(total, mode) if total >= 0 else (0, total) for total in totals)
    pads = tuple((before, after - extra) for (before, after), extra in zip(pads, extras))
    geometry = {"strides": strides, "pads": pads, "dilations": dilations}
    y = node.apply(ops.conv_transpose, x, weights, **geometry, groups=node.integer("group", 1))
    return _biased(node, y)


def max_pool(node: OnnxNode) -> list[Value]:
    x, attributes, column_major = node.input(), _pool_attributes(node), node.flag("storage_order")
    results = [node.apply(ops.max_pool, x, **attributes)]
    window, geometry = attributes["window"], {k: attributes[k] for k in ("strides", "pads", "dilations")}
    slides = zip(Window.of(window, **geometry).slides, x.shape[2:])
    axes = tuple(d for d, (slide, n) in enumerate(slides) if _may_miss(node, slide, n))
    if axes and x.dtype in FLOATS:  # ONNX leaves the maximum of nothing open, so it is ONNX Runtime's
        geometry |= {"window": window, "sizes": x.shape[2:], "axes": axes}
        results = [node.apply(pooling.lowest_where_empty, *results, **geometry)]
    if node.wants(1):
        results.append(node.apply(pooling.max_pool_positions, x, **attributes, column_major=column_major))
    return results


def _may_miss(node: OnnxNode, slide: Slide, n: Size) -> bool:
    """Whether a window may hold only padding: it steps over the whole axis, or fits in a pad."""
    pads = (slide.before, slide.after)
    steps_over = pads != (0, 0) and max(node.graph.least(n), 1) < slide.dilation
    return steps_over or any(node.graph.least(pad - slide.span) >= 0 for pad in pads)


def lp_pool(node: OnnxNode) -> Value:
    return node.apply(pooling.lp_pool, node.floats(), **_pool_attributes(node), p=_order(node))


def global_lp_pool(node: OnnxNode) -> Value:
    x = node.floats()
    return node.apply(reduce_lp, x, p=_order(node), axes=tuple(range(2, len(x.shape))), keepdims=True)


def _order(node: OnnxNode) -> int:
    if (p := node.integer("p", 2)) < 1:
        raise ModelError(f"p must be at least 1, not {p}.")
    return p


def average_pool(node: OnnxNode) -> Value:
    include = node.flag("count_include_pad")
    return node.apply(ops.average_pool, node.floats(), **_pool_attributes(node), count_include_pad=include)


def _pool_attributes(node: OnnxNode) -> dict[str, Any]:
    x, window = node.input(), node.integers("kernel_shape")
    if not 0 < len(window) == len(x.shape) - 2:
        raise ModelError(f"the kernel_shape {list(window)} does not fit an input of {x.shape}.")
    ceil_mode = node.flag("ceil_mode") and _auto_pad(node) == "NOTSET"  # auto_pad has its own formulas
    return {"window": window, **_geometry(node, x.shape[2:], window, ceil_mode), "ceil_mode": ceil_mode}


def _kernel(node: OnnxNode, x: Value, weights: Value) -> tuple[int, ...]:
    window = tuple(node.known(n, "the size of the kernel") for n in weights.shape[2:])
    if not 2 < len(x.shape) == len(weights.shape):
        raise ModelError(f"weights {weights.shape} do not fit an input of {x.shape}.")
    if (declared := node.integers("kernel_shape", window)) != window:
        raise ModelError(f"the kernel_shape {list(declared)} contradicts weights of shape {weights.shape}.")
    return window


def _geometry(
    node: OnnxNode, sizes: Sequence[Size], window: Sequence[int], ceil_mode: bool = False
) -> dict[str, Any]:
    strides, dilations = _per_axis(node, "strides", sizes, 1), _per_axis(node, "dilations", sizes, 1)
    pads, mode = _explicit_pads(node, sizes), _auto_pad(node)
    if mode.startswith("SAME"):
        spans = [(k - 1) * dilation + 1 for k, dilation in zip(window, dilations)]
        pads = tuple(_same_pads(*fields, mode) for fields in zip(sizes, spans, strides))
    for places in Window.of(window, strides, pads, dilations).places(sizes, ceil_mode):
        node.graph.require(term(places) >= 1, "the window is larger than the padded input.")
    return {"strides": strides, "pads": pads, "dilations": dilations}


def _same_pads(n: Size, span: int, stride: int, mode: str) -> tuple[Size, Size]:
    before, after = _split_pad(size(maximum(span - 1 - (n - 1) % stride, 0)), mode)
    lacking = size((n - 1) // stride * stride + span - n)
    # A symbolic pad may cut off what no window reaches, so that the result's size is plainly n / stride.
    return before, after if isinstance(lacking, int) else size(lacking - before)


def _auto_pad(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _split_pad(total: Size, mode: str) -> tuple[Size, Size]:
    small, large = size(total // 2), size(total - total // 2)
    return (small, large) if mode == "SAME_UPPER" else (large, small)


def _per_axis(node: OnnxNode, name: str, sizes: Sequence[Size], least: int, each: int = 1) -> tuple[int, ...]:
    """An attribute with `each` numbers for every spatial axis, whose least value is also its default."""
    count = each * len(sizes)
    numbers = node.integers(name, ()) or (least,) * count
    if len(numbers) != count or min(numbers) < least:
        raise ModelError(f"{name} must be {count} numbers of at least {least}, not {list(numbers)}.")
    return numbers


def _explicit_pads(node: OnnxNode, sizes: Sequence[Size]) -> Pads:
    pads = _per_axis(node, "pads", sizes, 0, each=2)
    if any(pads) and _auto_pad(node) != "NOTSET":
        raise ModelError("it has both pads and auto_pad.")
    return tuple(zip(pads, pads[len(pads) // 2 :]))


def _biased(node: OnnxNode, y: Value, position: int = 2) -> Value:
    if (bias := node.optional(position)) is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise ModelError(f"a bias of shape {bias.shape} does not fit {y.shape[1]} output channels.")
    per_channel = node.apply(ops.reshape, bias, shape=(*bias.shape, *[1] * (len(y.shape) - 2)))
    return node.apply(ops.add, y, per_channel)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": average_pool,
    "Col2Im": col2im,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformConv": deform_conv,
    "GlobalAveragePool": lambda node: node.apply(ops.global_average_pool, node.floats()),
    "GlobalLpPool": global_lp_pool,
    "GlobalMaxPool": lambda node: node.apply(ops.global_max_pool, node.input()),
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}
