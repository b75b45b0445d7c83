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


_OURS: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool3d.default: functools.partial(_adaptive, aten.avg_pool3d),
    aten.adaptive_max_pool2d.default: functools.partial(_adaptive, aten.max_pool2d_with_indices),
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
