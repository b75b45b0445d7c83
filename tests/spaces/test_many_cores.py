"""Layers of real networks give every one of 64 threads work, in nearly even shares."""

import math

import numpy as np
import pytest
from compiling import calls_of
from onnx_builder import Builder, randn
from spaces.workloads import conv, matmul

from tilewright.ir.index import known
from tilewright.ir.loops import For, statements
from tilewright.target import parse_target

THREADS = 64


def attention():
    b = Builder()
    q, k, v = (b.input(randn(1, 12, *shape)) for shape in ((197, 64), (64, 197), (197, 64)))
    return b.model(b.node("MatMul", b.node("Softmax", b.node("MatMul", q, k)), v))


def integer_layer():
    b, weights = Builder(), np.ones((128, 128, 3, 3), np.int8)
    return b.model(b.node("ConvInteger", b.input(np.ones((1, 128, 28, 28), np.uint8)), weights, pads=[1] * 4))


LAYERS = {
    "first": lambda: conv((1, 3, 224, 224), (64, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "last 3x3": lambda: conv((1, 512, 7, 7), (512, 512, 3, 3), pads=[1] * 4),
    "last 1x1": lambda: conv((1, 2048, 7, 7), (512, 2048, 1, 1)),
    "depthwise": lambda: conv((1, 144, 56, 56), (144, 1, 3, 3), pads=[1] * 4, group=144),
    "integer": integer_layer,
    "tokens": lambda: matmul((128, 1536), (1536, 384)),
    "one token": lambda: matmul((1, 768), (768, 3072)),
    "attention": attention,
}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_whole_items_leave_few_threads_idle(layer):
    steps = calls_of(LAYERS[layer](), parse_target("llvm -mcpu=znver4", THREADS))
    (function,) = [step.kernel.code.function for step in steps if step.group.anchor or step.group.chained]
    items = [
        known(x.var.size) for x in statements(function.body) if isinstance(x, For) and x.kind == "parallel"
    ]
    assert items[-1] / (math.ceil(items[-1] / THREADS) * THREADS) >= 0.7
