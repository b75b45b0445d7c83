"""Quantised layers with full-range weights, each beside its exact answer in NumPy."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx_builder import Builder


class Steps(NamedTuple):
    """A quantised tensor of a model."""

    name: str
    scale: np.float32
    zero: np.integer


def integers(shape, dtype, most=None):
    """Over the type's whole range, with both its ends side by side, where 16-bit sums would saturate."""
    low, high = (-most, most) if most else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    data = np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)
    data.flat[: data.size // 8], data.flat[data.size - data.size // 8 :] = high, low
    return data


def convolved(x, w, stride=1, pad=0, groups=1):
    windows = sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 2), w.shape[2:], (2, 3))
    parts = zip(np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(w, groups))
    return np.concatenate([np.einsum("ncyxij,kcij->nkyx", a, b) for a, b in parts], 1)


def saturated(steps, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(steps) + int(zero), limits.min, limits.max).astype(zero.dtype)


class Network(Builder):
    """In QDQ form. `answers` gives each layer's float64 steps from the integers of the layers before it."""

    def __init__(self, dtype, most_weight=None):
        super().__init__()
        self.dtype, self.most_weight, self.answers = dtype, most_weight, {}

    def start(self, *shape, dims=None):
        return Steps(self.input(integers(shape, self.dtype), dims=dims), np.float32(0.02), self._zero())

    def conv(self, x, shape, stride=1, pad=0, groups=1, relu=False):
        (weights, real), bias = self._weights(shape, 0), np.linspace(-1, 1, shape[0], dtype="f")
        y = self.node("Conv", self.real(x), weights, bias, strides=[stride] * 2, pads=[pad] * 4, group=groups)

        def answer(a):
            sums = convolved(a, real, stride, pad, groups) + bias[:, None, None]
            return np.maximum(sums, 0) if relu else sums

        return self._layer(self.node("Relu", y) if relu else y, answer, x)

    def dense(self, x, outputs, depth):
        weights, real = self._weights((outputs, depth), 0)
        y = self.node("Gemm", self.node("Flatten", self.real(x)), weights, transB=1)
        return self._layer(y, lambda a: a.reshape(len(a), -1) @ real.T, x)

    def add(self, x, y):
        return self._layer(self.node("Add", self.real(x), self.real(y)), np.add, x, y)

    def concat(self, *parts):
        y = self.node("Concat", *map(self.real, parts), axis=1)
        return self._layer(y, lambda *reals: np.concatenate(reals, 1), *parts)

    def max_pool(self, x):
        y = self.node("MaxPool", self.real(x), kernel_shape=[2, 2])
        return self._layer(y, lambda a: sliding_window_view(a, (2, 2), (2, 3)).max((4, 5)), x, like=x)

    def mean(self, x):
        y = self.node("GlobalAveragePool", self.real(x))
        return self._layer(y, lambda a: a.mean((2, 3), keepdims=True), x)

    def real(self, x):
        return self.node("DequantizeLinear", *x)

    def _weights(self, shape, axis):
        data = integers(shape, np.int8, self.most_weight)
        scales = np.linspace(0.5, 1, shape[axis], dtype="f") / np.float32(100 * data[0].size ** 0.5)
        real = data * scales.astype(float).reshape(-1, *[1] * (len(shape) - 1))
        return self.node("DequantizeLinear", data, scales, axis=axis), real

    def _zero(self):
        return self.dtype(np.iinfo(self.dtype).min + 90 + 7 * len(self.answers))

    def _layer(self, y, answer, *sources, like=None):
        scale, zero = like[1:] if like else (np.float32(0.03 + 0.001 * len(self.answers)), self._zero())
        made = Steps(self.node("QuantizeLinear", y, scale, zero), scale, zero)

        def steps(found):
            reals = [(found[x.name].astype(float) - int(x.zero)) * float(x.scale) for x in sources]
            return answer(*reals) / float(scale)

        self.answers[made] = steps
        return made


def network(dtype, most_weight=None):
    """A first layer, a residual block, grouped and depthwise layers, and a head."""
    n = Network(dtype, most_weight)
    x = n.max_pool(n.conv(n.start(2, 3, 13, 15), (24, 3, 3, 3), stride=2, pad=1, relu=True))
    x = n.add(n.conv(x, (24, 24, 3, 3), pad=1), x)
    x = n.conv(n.conv(x, (32, 12, 1, 1), groups=2), (32, 1, 3, 3), pad=1, groups=32)
    n.dense(n.mean(x), 21, 32)
    return n
