"""Operators that PyTorch rewrites into others as it traces: by its own rules, and by a few of ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from tilewright.frontend.pytorch.capture import operator_name
from tilewright.frontend.pytorch.model import converter_for

aten = torch.ops.aten


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For every operator that we have no converter of."""
    known = {**decomposition_table, **dict(core_aten_decompositions().items()), **_OURS}
    return {op: rule for op, rule in known.items() if not converter_for(operator_name(op))}


def _adaptive(pool: Any, x: Any, sizes: Sequence[int]) -> Any:
    lengths = x.shape[-len(sizes) :]
    if any(not n or length % n for length, n in zip(lengths, sizes)):
        return NotImplemented
    return pool(x, [int(length // n) for length, n in zip(lengths, sizes)])


def _copy_sign(x: Any, sign: Any) -> Any:
    size = torch.true_divide(x, torch.ones_like(sign)).abs()  # which has the result's type
    return torch.where(sign.signbit(), -size, size)


def _distances(a: Any, b: Any, p: float, compute_mode: int | None = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x) if source.numel() else x.clone()


def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index(x.flatten(), [mask.flatten()])


def _rounded(x: Any, *, decimals: int) -> Any:
    wide, scale = x.to(torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


def _search_sorted(
    ordered: Any,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: object = None,
) -> Any:
    """By counting, which needs no order. A NaN comes last."""
    rows = ordered if ordered.ndim == 1 else ordered.unsqueeze(-2)
    is_after = rows > x.unsqueeze(-1) if right or side == "right" else rows >= x.unsqueeze(-1)
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _kth(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = (y.narrow(dim, k - 1, 1) if y.ndim else y for y in x.sort(dim=dim, stable=True))
    return tuple((y if keepdim else y.squeeze(dim)).contiguous() for y in found)


def _view_scatter(view: Any, x: Any, part: Any, *where: Any, **keywords: Any) -> Any:
    """`x`, with `part` where that view of it lies. Only `as_strided` depends on how it is stored."""
    if view is aten.as_strided and not (x.is_contiguous() and x.storage_offset() == 0):
        return NotImplemented
    places = view(torch.arange(x.numel()).view(x.shape), *where, **keywords)
    return aten.copy(x, aten.index_put(x.reshape(-1), [places], part.to(x.dtype)).view(x.shape))


def _encoder_layer(x: Any, width: int, heads: int, *given: Any) -> Any:
    """The quick path of `nn.TransformerEncoderLayer`, whose mask hides wherever it is not zero."""
    (*attention, is_gelu, is_norm_first, epsilon), norms, dense = given[:7], given[7:11], given[11:15]
    mask, mask_type = (*given[15:], None, None)[:2]

    def attended(x: Any) -> Any:
        split = (x @ attention[0].T + attention[1]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = split[0] @ split[1].mT * (width // heads) ** -0.5
        if mask is not None:
            scores = torch.where((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf, scores)
        return (scores.softmax(-1) @ split[2]).transpose(1, 2).flatten(2) @ attention[2].T + attention[3]

    def fed_forward(x: Any) -> Any:
        return (aten.gelu if is_gelu else aten.relu)(x @ dense[0].T + dense[1]) @ dense[2].T + dense[3]

    for step, affine in ((attended, norms[:2]), (fed_forward, norms[2:])):
        stream = x + step(aten.native_layer_norm(x, [width], *affine, epsilon)[0] if is_norm_first else x)
        x = stream if is_norm_first else aten.native_layer_norm(stream, [width], *affine, epsilon)[0]
    return x


_OURS: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool3d.default: functools.partial(_adaptive, aten.avg_pool3d),
    aten.adaptive_max_pool2d.default: functools.partial(_adaptive, aten.max_pool2d_with_indices),
    aten.as_strided_scatter.default: functools.partial(_view_scatter, aten.as_strided),
    aten.diagonal_scatter.default: functools.partial(_view_scatter, aten.diagonal),
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._cdist_forward.default: _distances,
    aten.copysign.Tensor: _copy_sign,
    aten.copysign.Scalar: lambda x, sign: _copy_sign(x, torch.full((), sign)),
    aten.fmax.default: lambda a, b: torch.where(b.isnan() | (b < a), a, b),
    aten.fmin.default: lambda a, b: torch.where(b.isnan() | (b > a), a, b),
    aten.hypot.default: lambda a, b: (a.double() ** 2 + b.double() ** 2).sqrt().to(torch.result_type(a, b)),
    aten.kthvalue.default: _kth,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_select.default: _masked_select,
    aten.round.decimals: _rounded,
    aten.searchsorted.Tensor: _search_sorted,
    aten.signbit.default: lambda x: (x < 0) | (x.reciprocal() < 0),
}
