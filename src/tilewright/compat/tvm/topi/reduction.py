"""Reductions over some axes, or over all."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import ops
from tilewright.compat.tvm import native
from tilewright.compat.tvm.tensor import Tensor
from tilewright.compat.tvm.topi.results import result

Axes: TypeAlias = int | Sequence[int] | None


def _reduction(function: Callable[..., native.Tensor]) -> Callable[..., Tensor]:
    def call(data: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        reduced = function(data.native, axes=axis, keepdims=keepdims)
        return result(reduced, f"{data.name}_red", data, tag="comm_reduce")

    return call


def _position(function: Callable[..., native.Tensor]) -> Callable[..., Tensor]:
    def call(
        data: Tensor, axis: Axes = None, keepdims: bool = False, select_last_index: bool = False
    ) -> Tensor:
        found = function(data.native, axes=axis, keepdims=keepdims, last=select_last_index)
        return result(ops.cast(found, dtype="int32"), f"{data.name}_red", tag="comm_reduce_idx")

    return call


sum, prod = _reduction(ops.reduce_sum), _reduction(ops.reduce_prod)
max = any = _reduction(ops.reduce_max)
min = all = _reduction(ops.reduce_min)
argmax, argmin = _position(ops.argmax), _position(ops.argmin)
