"""`topi.testing`: operators in NumPy, which scripts check their kernels against."""

from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.native import per_axis
from tilewright.compat.tvm.topi.nn import Padding, PerAxis, get_pad_tuple

Array: TypeAlias = NDArray[Any]


def conv2d_nchw_python(a_np: Array, w_np: Array, stride: PerAxis, padding: Padding, groups: int = 1) -> Array:
    top, left, bottom, right = get_pad_tuple(padding, w_np.shape[2:])
    padded = np.pad(a_np.astype(np.float64), [(0, 0), (0, 0), (top, bottom), (left, right)])
    down, across = per_axis("stride", stride, 2)
    windows = sliding_window_view(padded, w_np.shape[2:], (2, 3))[:, :, ::down, ::across]
    pairs = zip(np.split(windows, groups, 1), np.split(w_np, groups))
    sums = np.concatenate([np.einsum("ncyxij,ocij->noyx", x, w) for x, w in pairs], 1)
    return sums.astype(a_np.dtype) if a_np.dtype.kind == "f" else sums


def conv2d_nhwc_python(a_np: Array, w_np: Array, stride: PerAxis, padding: Padding, groups: int = 1) -> Array:
    image, weights = a_np.transpose(0, 3, 1, 2), w_np.transpose(3, 2, 0, 1)
    return conv2d_nchw_python(image, weights, stride, padding, groups).transpose(0, 2, 3, 1)


def depthwise_conv2d_python_nchw(
    input_np: Array, filter_np: Array, stride: PerAxis, padding: Padding
) -> Array:
    weights = filter_np.reshape(-1, 1, *filter_np.shape[2:])
    return conv2d_nchw_python(input_np, weights, stride, padding, len(filter_np))


def softmax_python(a_np: Array, axis: int = 1) -> Array:
    powers = np.exp(a_np - a_np.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


__getattr__ = lacking(__name__, "Compare with NumPy.")
