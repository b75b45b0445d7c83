"""Products, attention, convolutions, pools, norms and reductions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.errors import UnsupportedError
from tilewright.frontend.pytorch.aten import AtenGraph
from tilewright.frontend.pytorch.elementwise import promoted
from tilewright.frontend.pytorch.node import AtenNode, Converter, Operand, axis_of
from tilewright.graph.graph import Value
from tilewright.graph.items import Item, choose
from tilewright.graph.regions import truth
from tilewright.ir.index import Size, product, size
from tilewright.ir.term import Term
from tilewright.ops.normalisation import softmax_or_zeros

Dims = int | Sequence[int] | None


def _product(node: AtenNode, a: Value, b: Value, rank: int) -> Value:
    """Of the tensors from before ATen flattened them to that rank, so that what follows can be fused."""
    left, right = (node.views.reshaped.get(x, x) for x in (a, b))
    weights = node.views.expanded.get(right, right)
    if rank == 2 or weights.shape == b.shape[-2:]:
        is_flattened = len(left.shape) > rank and left.shape[-1] == a.shape[-1]
        return node.onnx("MatMul", left if is_flattened else a, b if rank == 2 else weights)
    has_matrices = left.shape[-2:] == a.shape[-2:] and right.shape[-2:] == b.shape[-2:]
    return node.onnx(
        "MatMul", *((left, right) if has_matrices and left.shape[:-2] == right.shape[:-2] else (a, b))
    )


def _matmul(node: AtenNode, a: Value, b: Value) -> Value:
    return node.reshaped(_product(node, a, b, len(a.shape)), node.shape)


def _addmm(node: AtenNode, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    found = promoted("Mul", node, _product(node, a, b, 2), alpha) if alpha != 1 else _product(node, a, b, 2)
    if beta != 0:
        found = node.reshaped(found, node.shape) if len(bias.shape) > 1 else found
        found = promoted("Add", node, found, bias if beta == 1 else promoted("Mul", node, bias, beta))
    return node.reshaped(found, node.shape)


def _attention(
    node: AtenNode,
    queries: Value,
    keys: Value,
    values: Value,
    attn_mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool = True,
) -> Value:
    if dropout:
        raise UnsupportedError("attention with dropout is for training. Call .eval() on the model.")
    rank = len(keys.shape)
    if enable_gqa and rank > 2:
        keys, values = (_for_each_head(node, x, queries.shape[-3]) for x in (keys, values))
    scores = node.onnx("MatMul", queries, node.permuted(keys, [*range(rank - 2), rank - 1, rank - 2]))
    if scale is None:
        scale = node.onnx("Reciprocal", node.onnx("Sqrt", node.tensor(queries.shape[-1], "float64")))
    scores = scores if scale == 1 else promoted("Mul", node, scores, scale)
    if is_causal:
        everywhere = node.expanded(node.tensor(True, "bool"), scores.shape[-2:])
        earlier = node.graph.apply(ops.triangle, everywhere, upper=False, diagonal=0)
        scores = node.onnx("Where", earlier, scores, node.tensor(-math.inf))
    if attn_mask is None:
        return node.onnx("MatMul", node.onnx("Softmax", scores, axis=-1), values)
    if attn_mask.dtype == "bool":
        attn_mask = node.onnx("Where", attn_mask, node.tensor(0), node.tensor(-math.inf))
    chances = node.graph.apply(softmax_or_zeros, promoted("Add", node, scores, attn_mask), axes=-1)
    return node.onnx("MatMul", chances, values)


def _flash_attention(
    node: AtenNode, *given: Any, attn_mask: Value | None = None, scale: Operand | None
) -> list[Value]:
    queries, keys, values, dropout, is_causal, *_ = given
    return [_attention(node, queries, keys, values, attn_mask, dropout, is_causal, scale)]


def _biased_attention(node: AtenNode, *given: Any, scale: Operand | None) -> list[Value]:
    return _flash_attention(node, *given[:3], *given[5:], attn_mask=given[3], scale=scale)


def _for_each_head(node: AtenNode, x: Value, heads: Size) -> Value:
    *batch, own, rows, columns = x.shape
    if own in (1, heads):
        return x
    spread = node.reshaped(x, (*batch, own, 1, rows, columns))
    repeated = node.expanded(spread, (*batch, own, size(heads // own), rows, columns))
    return node.reshaped(repeated, (*batch, heads, rows, columns))


def _per_axis(numbers: int | Sequence[int], count: int) -> list[int]:
    listed = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return listed * count if len(listed) == 1 else listed


def _convolution(node: AtenNode, x: Value, weights: Value, bias: Value | None, *geometry: Any) -> Value:
    *spacings, is_transposed, extra, groups = geometry
    strides, pads, dilations, extra = (_per_axis(n, len(x.shape) - 2) for n in (*spacings, extra))
    attributes = {"strides": strides, "pads": 2 * pads, "dilations": dilations, "group": groups}
    if is_transposed:
        return node.onnx("ConvTranspose", x, weights, bias, **attributes, output_padding=extra)
    return node.onnx("Conv", x, weights, bias, **attributes)


def _pool(
    node: AtenNode, rank: int, operator: str, x: Value, *geometry: Any, **attributes: Any
) -> list[Value]:
    """An image may come without a batch."""
    window, strides, pads = (_per_axis(n, rank) for n in geometry)
    attributes |= {"kernel_shape": window, "strides": strides or window, "pads": 2 * pads}
    images = x if len(x.shape) == rank + 2 else node.reshaped(x, (1, *x.shape))
    found = node.onnx_results(1 + node.wants(1), operator, images, **attributes)
    return found if images is x else [node.reshaped(y, y.shape[1:]) for y in found]


def _max_pool(rank: int, node: AtenNode, x: Value, *given: Any) -> list[Value]:
    *geometry, dilations, ceil_mode = given
    attributes = {"dilations": _per_axis(dilations, rank), "ceil_mode": ceil_mode}
    peaks, *places = _pool(node, rank, "MaxPool", x, *geometry, **attributes)
    return [peaks, *(node.onnx("Mod", at, node.tensor(product(x.shape[-rank:]), "int64")) for at in places)]


def _average_pool(rank: int, node: AtenNode, x: Value, *given: Any) -> list[Value]:
    *geometry, ceil_mode, with_pads, divisor = given
    if divisor is not None:
        raise UnsupportedError("divisor_override is not supported. Scale the result instead.")
    return _pool(node, rank, "AveragePool", x, *geometry, ceil_mode=ceil_mode, count_include_pad=with_pads)


def _affine(node: AtenNode, weight: Value | None, bias: Value | None, shape: Sequence[Size]) -> list[Value]:
    return [
        node.expanded(node.tensor(usual if x is None else x), shape) for x, usual in ((weight, 1), (bias, 0))
    ]


def _batch_norm(node: AtenNode, x: Value, *given: Any) -> Value:
    weight, bias, mean, variance, _, epsilon = given
    operands = *_affine(node, weight, bias, mean.shape), node.tensor(mean), node.tensor(variance)
    return node.onnx("BatchNormalization", x, *operands, epsilon=float(epsilon))


def _layer_norm(node: AtenNode, x: Value, shape: Sequence[Size], *given: Any) -> list[Value]:
    weight, bias, epsilon = given
    scale, count = _affine(node, weight, None, shape)[0], 3 if node.wants(1) or node.wants(2) else 1
    attributes = {"axis": -len(shape), "epsilon": float(epsilon)}
    return node.onnx_results(count, "LayerNormalization", x, scale, bias and node.tensor(bias), **attributes)


def _group_norm(node: AtenNode, x: Value, weight: Value | None, bias: Value | None, *given: Any) -> Value:
    *_, groups, epsilon = given
    operands = _affine(node, weight, bias, x.shape[1:2])
    return node.onnx("GroupNormalization", x, *operands, num_groups=groups, epsilon=float(epsilon))


def _along(op: Any, node: AtenNode, x: Value, dim: int, *_: object) -> Value:
    rows = node.reshaped(node.tensor(x), x.shape or (1,))
    return node.reshaped(node.graph.apply(op, rows, axes=axis_of(x, dim)), x.shape)


def _axes(x: Value, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(axis_of(x, d) for d in listed) if x.shape else []


def _reduced(operator: str, node: AtenNode, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    x, axes = node.tensor(x), node.integers(*_axes(x, dims))
    counted = node.tensor(x, "uint8") if x.dtype == "bool" else x
    operator = {"ReduceSum": "ReduceMax"}.get(operator, operator) if x.dtype == "bool" else operator
    return node.onnx(operator, counted, axes, keepdims=keepdim, noop_with_empty_axes=1)


def _any(node: AtenNode, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    x = node.tensor(x, "bool")
    return x if dims == [] else _reduced("ReduceMax", node, x, dims, keepdim)


def _position(operator: str, node: AtenNode, x: Value, dim: int | None, keepdim: bool) -> Value:
    rows = node.reshaped(x, (product(x.shape),)) if dim is None or not x.shape else x
    found = node.onnx(operator, node.tensor(rows, "uint8") if x.dtype == "bool" else rows, axis=dim or 0)
    return node.reshaped(found, node.shape)


def _extreme(kind: str, node: AtenNode, *given: Any) -> list[Value]:
    return [_reduced(f"Reduce{kind}", node, *given), _position(f"Arg{kind}", node, *given)]


def _moments(
    node: AtenNode, x: Value, dims: Dims, correction: float | None, keepdim: bool = False
) -> list[Value]:
    """The variance and the mean."""
    x, mean = node.tensor(x), _reduced("ReduceMean", node, x, dims, True)
    deviations, count = node.onnx("Sub", x, mean), product(x.shape[d] for d in _axes(x, dims))
    squares = _reduced("ReduceSum", node, node.onnx("Mul", deviations, deviations), dims, keepdim)
    freedom = promoted("Max", node, promoted("Sub", node, count, 1 if correction is None else correction), 0)
    return [node.onnx("Div", squares, freedom), node.reshaped(mean, squares.shape)]


def _variance(node: AtenNode, *given: Any, **keywords: Any) -> Value:
    return _moments(node, *given, **keywords)[0]


def _cumulative(operator: str, node: AtenNode, x: Value, dim: int) -> Value:
    return node.onnx(operator, node.tensor(x), node.tensor(dim, "int64")) if x.shape else node.tensor(x)


def _top(node: AtenNode, x: Value, k: Size, dim: int, largest: bool, is_sorted: bool = True) -> list[Value]:
    if not x.shape:
        return [x, node.tensor(0, "int64")]
    x = node.tensor(x, "uint8") if x.dtype == "bool" else x
    return node.onnx_results(2, "TopK", x, node.integers(k), axis=dim, largest=largest)


def _sort(node: AtenNode, x: Value, dim: int, descending: bool, stable: bool | None = None) -> list[Value]:
    return _top(node, x, x.shape[dim] if x.shape else 1, dim, descending)


def _branch(
    node: AtenNode, test: Value | Term | bool, then: AtenGraph, otherwise: AtenGraph, operands: Sequence[Any]
) -> list[Item]:
    if isinstance(test, Term):
        flag = node.graph.flag_of(test, node.call.name)
    else:
        flag = truth(node.graph, node.tensor(test, "bool"))
    return choose(node.graph, flag, *(partial(node.run_graph, arm, operands) for arm in (then, otherwise)))


CONVERTERS: dict[str, Converter] = {
    "mm.default": _matmul,
    "bmm.default": _matmul,
    "addmm.default": _addmm,
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_efficient_attention": _biased_attention,
    "_scaled_dot_product_cudnn_attention": _biased_attention,
    "convolution": _convolution,
    **{f"max_pool{rank}d_with_indices": partial(_max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (2, 3)},
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_softmax": partial(_along, ops.softmax),
    "_safe_softmax": partial(_along, softmax_or_zeros),
    "_log_softmax": partial(_along, ops.log_softmax),
    **dict.fromkeys(("sum", "prims.sum"), partial(_reduced, "ReduceSum")),
    "mean": partial(_reduced, "ReduceMean"),
    "prod": partial(_reduced, "ReduceProd"),
    **dict.fromkeys(("amax", "max.default"), partial(_reduced, "ReduceMax")),
    **dict.fromkeys(("amin", "min.default"), partial(_reduced, "ReduceMin")),
    "any": _any,
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "max.dim": partial(_extreme, "Max"),
    "min.dim": partial(_extreme, "Min"),
    **dict.fromkeys(("var.correction", "prims.var"), _variance),
    "var_mean.correction": _moments,
    "cumsum": partial(_cumulative, "CumSum"),
    "cumprod": partial(_cumulative, "CumProd"),
    "logcumsumexp": lambda node, x, dim: node.onnx("LogCumSumExp", x, axis=dim) if x.shape else x,
    "topk": _top,
    "sort": _sort,
    "cond": _branch,
}
