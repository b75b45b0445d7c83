"""The models and tensor expressions that `version1_kernels.jsonl` has records for: one for each kind of key.

Each is tuned for a device that is offered all its algorithms.
"""

import numpy as np
from compiling import tasks_of
from graph.test_attention import attention, softmax
from onnx_builder import Builder, randn
from quantised_models import integers
from spaces.workloads import ZEN, bottleneck, conv, matmul

from tilewright import te
from tilewright.kernels import kernel_task
from tilewright.options import Options
from tilewright.target import parse_target

CUDA = parse_target("cuda -arch=sm_80")


def _attention(dims):
    b = Builder()
    return b.model(attention(b, softmax, dims=dims)[1])


def _integer_convolution():
    b = Builder()
    x, weights = b.input(integers((1, 32, 8, 8), np.uint8)), integers((32, 32, 3, 3), np.int8)
    return b.model(b.node("ConvInteger", x, weights, np.uint8(7), pads=[1] * 4))


def _narrow_weights():
    b = Builder()
    return b.model(b.node("MatMul", b.input(randn(1, 128)), randn(128, 128).astype("e").astype("f")))


def _product(rows):
    a, b, k = te.placeholder((rows, 24), name="a"), te.placeholder((24, 32), name="b"), te.reduce_axis(24)
    return [a, b, te.compute((rows, 32), lambda i, j: te.sum(a[i, k] * b[k, j], over=k), "c")]


def in_strips(s, target, choose):
    s.split("c", s.loops("c")[0], choose("height", (4, 2, 8)))


def _of_model(model, device=ZEN, precision="float32"):
    (task,) = tasks_of(model, device, Options(precision=precision))
    return task


TASKS = {
    "3x3": lambda: _of_model(conv((1, 48, 12, 12), (48, 48, 3, 3), pads=[1] * 4)),
    "1x1": lambda: _of_model(conv((1, 48, 6, 6), (48, 48, 1, 1))),
    "sequence": lambda: _of_model(conv((1, 32, 60), (32, 32, 3), pads=[1, 1])),
    "matmul": lambda: _of_model(matmul((19, 64), (64, 48))),
    "16-bit weights": lambda: _of_model(_narrow_weights()),
    "integers": lambda: _of_model(_integer_convolution()),
    "then depthwise": lambda: _of_model(bottleneck((1, 16, 64, 64), (64, 16, 1, 1), pads=[1] * 4)),
    "attention": lambda: _of_model(_attention((None, None))),
    "open attention": lambda: _of_model(_attention(("queries", "keys"))),
    "GPU": lambda: _of_model(conv((1, 32, 12, 12), (32, 32, 3, 3), pads=[1] * 4), CUDA),
    "GPU float16": lambda: _of_model(matmul((64, 64), (64, 64)), CUDA, "float16"),
    "expression": lambda: kernel_task(_product(16), ZEN, None, None),
    "open expression": lambda: kernel_task(_product(te.symbol("n")), ZEN, None, None),
    "own space": lambda: kernel_task(_product(16), ZEN, in_strips, None),
}
