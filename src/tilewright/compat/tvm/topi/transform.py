"""Operators that move elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import UnsupportedError, ops
from tilewright.compat.tvm import native
from tilewright.compat.tvm.expression import Value, convert
from tilewright.compat.tvm.native import known
from tilewright.compat.tvm.tensor import Tensor, compute, to_shape
from tilewright.compat.tvm.topi.results import result

__all__ = [
    "broadcast_to",
    "concatenate",
    "expand_dims",
    "flip",
    "full",
    "full_like",
    "gather",
    "repeat",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "strided_slice",
    "take",
    "tile",
    "transpose",
]


def _moved(tensor: native.Tensor, name: str, *inputs: Tensor) -> Tensor:
    return result(tensor, f"T_{name}", *inputs, tag="injective")


def reshape(a: Tensor, newshape: Sequence[Value]) -> Tensor:
    return _moved(ops.reshape(a.native, shape=to_shape(newshape)), "reshape", a)


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return _moved(ops.transpose(a.native, perm=axes or None), "transpose", a)


def expand_dims(a: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    first = axis + a.ndim + 1 if axis < 0 else axis
    return _moved(ops.expand_dims(a.native, axes=list(range(first, first + num_newaxis))), "expand_dims", a)


def squeeze(a: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    return _moved(ops.squeeze(a.native, axes=axis), "squeeze", a)


def broadcast_to(data: Tensor, shape: Sequence[Value]) -> Tensor:
    return _moved(ops.broadcast_to(data.native, shape=to_shape(shape)), "broadcast_to", data)


def concatenate(a_tuple: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _moved(ops.concat(*(a.native for a in a_tuple), axis=axis), "concat", *a_tuple)


def stack(a: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _moved(ops.concat(*(expand_dims(part, axis).native for part in a), axis=axis), "stack")


def split(ary: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    parts = indices_or_sections
    if isinstance(parts, Sequence):
        edges = [0, *parts, known(ary.native.shape[axis])]
        parts = [stop - start for start, stop in itertools.pairwise(edges)]
    return [_moved(part, "split", ary) for part in ops.split(ary.native, parts=parts, axis=axis)]


def flip(a: Tensor, axis: int = 0) -> Tensor:
    return _moved(ops.flip(a.native, axes=axis), "reverse_sequence", a)


def strided_slice(
    a: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
) -> Tensor:
    stops: Sequence[int | None] = end
    if slice_mode == "size":
        stops, strides = [None if n < 0 else start + n for start, n in zip(begin, end)], None
    steps = [*(strides or []), *[1] * len(begin)][: len(begin)]
    return _moved(ops.slice(a.native, starts=begin, stops=stops, steps=steps, axes=axes), "strided_slice", a)


def tile(a: Tensor, reps: Sequence[int]) -> Tensor:
    padded = expand_dims(a, 0, len(reps) - a.ndim) if len(reps) > a.ndim else a
    return _moved(ops.tile(padded.native, repeats=[*[1] * (a.ndim - len(reps)), *reps]), "tile", a)


def repeat(a: Tensor, repeats: int, axis: int) -> Tensor:
    counts = [repeats if d == axis % a.ndim else 1 for d in range(a.ndim)]
    return _moved(ops.repeat(a.native, repeats=counts), "repeat", a)


def take(
    a: Tensor, indices: Tensor, axis: int | None = None, batch_dims: int = 0, mode: str = "clip"
) -> Tensor:
    if batch_dims or mode not in ("clip", "fast"):
        raise UnsupportedError(
            "take supports only the modes clip and fast, with no batch_dims. Use te.compute."
        )
    source = ops.reshape(a.native, shape=[-1]) if axis is None else a.native
    # A native gather counts a negative index from the end, where TVM clips it.
    return _moved(ops.gather(source, ops.maximum(indices.native, 0), axis=axis or 0), "take")


def gather(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    return _moved(ops.gather_elements(data.native, indices.native, axis=axis), "gather")


def full(shape: Sequence[Value], dtype: str, fill_value: Value) -> Any:
    return compute(shape, lambda *_: convert(fill_value).astype(dtype), "T_full", "elemwise")


def full_like(x: Tensor, fill_value: Value) -> Any:
    return full(x.shape, x.dtype, fill_value)
