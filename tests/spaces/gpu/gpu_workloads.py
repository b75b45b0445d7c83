"""The kernels of small models as a GPU gets them, and random candidates for them."""

from random import Random

import numpy as np
from compiling import partitioned, variants_of
from gpu_runner import Job
from onnx_builder import Builder, randn
from spaces.workloads import blocked, conv, matmul, plain, scheduled

from tilewright.backends import candidates


def residual(channels=24, size=9):
    """A 3x3 convolution between others, with a bias, a residual sum and an activation."""
    b = Builder()
    x = b.node("Conv", b.input(randn(2, 8, size, size)), randn(channels, 8, 1, 1))
    y = b.node("Conv", x, randn(channels, channels, 3, 3), randn(channels), pads=[1] * 4)
    return b.model(b.node("Conv", b.node("Relu", b.node("Add", y, x)), randn(3, channels, 1, 1)))


# Each is a model, the position of the anchor, and its algorithm.
CONTRACTIONS = {
    "3x3 with an epilogue": (residual(), 1, "direct"),
    "first layer": (conv((1, 3, 19, 17), (20, 3, 7, 7), strides=[2, 2], pads=[3] * 4), 0, "direct"),
    "deep 1x1": (conv((1, 520, 5, 3), (40, 520, 1, 1)), 0, "direct"),
    "grouped": (conv((1, 32, 7, 9), (48, 8, 3, 3), group=4, dilations=[2, 1]), 0, "direct"),
    "1-d, weights given": (conv((2, 9, 37), (11, 9, 3), constant=False), 0, "direct"),
    "dense": (matmul((3, 50, 264), (264, 72)), 0, "direct"),
    "odd matmul": (matmul((67, 131), (131, 35), constant=False), 0, "direct"),
    "left transposed": (matmul((136, 72), (136, 48), constant=False, transposed="a"), 0, "direct"),
    "both transposed": (matmul((2, 136, 72), (2, 40, 136), constant=False, transposed="ab"), 0, "direct"),
}
OTHERS = {
    **{f"winograd{tile}": (residual(), 1, f"winograd{tile}") for tile in (2, 4, 6)},
    "winograd of one tile": (residual(size=3), 1, "winograd4"),
    "vector times matrix": (matmul((1, 200), (200, 37)), 0, "direct"),
    "depthwise": (blocked("Conv", (1, 24, 9, 7), randn(24, 1, 3, 3), group=24, pads=[1] * 4), 1, "direct"),
    "max pool": (blocked("MaxPool", (2, 16, 9, 9), kernel_shape=[3, 3], strides=[2, 2]), 1, "direct"),
    "global pool": (blocked("GlobalAveragePool", (1, 40, 7, 7)), 1, "direct"),
    "softmax": (plain("Softmax", (3, 7, 1000)), 0, "direct"),
    "softmax down columns": (plain("Softmax", (3, 50, 12), axis=1), 0, "direct"),
    "layer norm": (plain("LayerNormalization", (9, 384), randn(384), randn(384)), 0, "direct"),
    "long sum": (plain("ReduceSum", (2, 70001), np.array([1])), 0, "direct"),
    "argmax": (plain("ArgMax", (5, 333), axis=1), 0, "direct"),
    "transpose": (plain("Transpose", (33, 5, 24), perm=[2, 1, 0]), 0, "direct"),
}


def kernel_for(gpu, model, anchor, algorithm, half=""):
    parts = partitioned(model, gpu, precision=half or "float32")
    group = ([group for group in parts.groups if group.anchor] or parts.groups[-1:])[anchor]
    return variants_of(group, gpu)[algorithm].kernel(parts.layouts)


def sampled_jobs(kernel, gpu, count, seed):
    """The favourite, and others from all over the space."""
    favourite, *others = candidates(kernel, gpu)
    chosen = [favourite, *Random(seed).sample(others, min(count - 1, len(others)))]
    return [Job(scheduled(kernel, gpu, c.choices).plan, gpu, np.random.default_rng(0)) for c in chosen]
