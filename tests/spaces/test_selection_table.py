"""Which algorithm and which space each kind of layer gets untuned, for named targets, whatever the host.

A change to this table changes the speed of real models. Measure them before you make it.
"""

import numpy as np
import pytest
from compiling import partitioned, tasks_of
from onnx_builder import Builder, randn
from spaces.workloads import bottleneck, conv, matmul, plain

from tilewright.backends import backend_of
from tilewright.target import parse_target

TARGETS = {
    "avx2": "llvm -mcpu=haswell",
    "avx512": "llvm -mcpu=cascadelake",
    "zen4": "llvm -mcpu=znver4",
    "arm": "llvm -mcpu=neoverse-n1",
    "gpu": "cuda -arch=sm_80",
}
SAME = [1] * 4


def dynamic(model, *axes):
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    return model


def integer(op_type, shape, weights, **attrs):
    b, values = Builder(), np.clip(randn(*weights) * 30, -127, 127).astype("int8")
    return b.model(b.node(op_type, b.input(np.zeros(shape, "uint8")), values, **attrs))


def attention(queries):
    b = Builder()
    q, k, v = (b.input(randn(1, 4, *shape)) for shape in ((queries, 64), (64, 128), (128, 64)))
    return b.model(b.node("MatMul", b.node("Softmax", b.node("MatMul", q, k)), v))


LAYERS = {
    "1x1": lambda: conv((1, 64, 28, 28), (128, 64, 1, 1)),
    "3x3": lambda: conv((1, 64, 56, 56), (64, 64, 3, 3), pads=SAME),
    "3x3, small image": lambda: conv((1, 128, 7, 7), (128, 128, 3, 3), pads=SAME),
    "3x3, stride 2": lambda: conv((1, 64, 56, 56), (64, 64, 3, 3), pads=SAME, strides=[2, 2]),
    "3x3, dilated": lambda: conv((1, 32, 28, 28), (32, 32, 3, 3), dilations=[2, 2]),
    "3x3, weights given": lambda: conv((1, 32, 28, 28), (32, 32, 3, 3), constant=False),
    "3x3, dynamic": lambda: dynamic(conv((1, 64, 56, 56), (64, 64, 3, 3), pads=SAME), 0, 2, 3),
    "3x1": lambda: conv((1, 64, 28, 28), (64, 64, 3, 1)),
    "1x3": lambda: conv((1, 64, 28, 28), (64, 64, 1, 3)),
    "1-D": lambda: conv((1, 64, 500), (64, 64, 3)),
    "7x7 stem": lambda: conv((1, 3, 224, 224), (64, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
    "grouped": lambda: conv((1, 64, 28, 28), (64, 16, 3, 3), group=4),
    "depthwise": lambda: conv((1, 64, 28, 28), (64, 1, 3, 3), group=64),
    "1x1, depthwise": lambda: bottleneck((1, 16, 64, 64), (96, 16, 1, 1), pads=SAME),
    "transposed": lambda: plain("ConvTranspose", (1, 64, 28, 28), randn(64, 32, 2, 2), strides=[2, 2]),
    "int8 1x1": lambda: integer("ConvInteger", (1, 64, 28, 28), (64, 64, 1, 1)),
    "int8 3x3": lambda: integer("ConvInteger", (1, 64, 28, 28), (64, 64, 3, 3), pads=SAME),
    "int8 matmul": lambda: integer("MatMulInteger", (128, 256), (256, 256)),
    "matmul": lambda: matmul((128, 384), (384, 384)),
    "matmul, 1 row": lambda: matmul((1, 384), (384, 384)),
    "matmul, dynamic": lambda: dynamic(matmul((128, 384), (384, 384)), 0),
    "matmul of inputs": lambda: matmul((128, 64), (64, 128), constant=False),
    "attention": lambda: attention(128),
    "attention, dynamic": lambda: dynamic(attention(128), 2),
    "attention, 1 query": lambda: attention(1),
    "max pool": lambda: plain("MaxPool", (1, 64, 56, 56), kernel_shape=[3, 3], strides=[2, 2]),
    "global pool": lambda: plain("GlobalAveragePool", (1, 256, 7, 7)),
    "softmax": lambda: plain("Softmax", (128, 1000)),
    "layer norm": lambda: plain("LayerNormalization", (128, 384), randn(384), randn(384)),
}

# A cell is the algorithm of the layer's first main computation or, if that is direct, its space.
TABLE = """
layer              | avx2             | avx512           | zen4             | arm              | gpu
1x1                | contraction      | contraction      | paired           | contraction      | contraction
3x3                | winograd6        | winograd4        | paired_winograd4 | winograd6        | winograd6
3x3, small image   | winograd2        | contraction      | paired_winograd2 | winograd4        | contraction
3x3, stride 2      | winograd4        | winograd2        | paired_winograd4 | winograd4        | contraction
3x3, dilated       | contraction      | contraction      | contraction      | contraction      | contraction
3x3, weights given | contraction      | contraction      | contraction      | contraction      | contraction
3x3, dynamic       | winograd6        | winograd4        | paired_winograd4 | winograd6        | winograd6
3x1                | winograd6        | winograd6        | paired_winograd4 | winograd6        | contraction
1x3                | winograd6        | winograd6        | paired_winograd4 | winograd6        | contraction
1-D                | winograd6        | winograd6        | paired_winograd4 | winograd6        | contraction
7x7 stem           | winograd5        | winograd5        | winograd5        | winograd5        | contraction
grouped            | contraction      | contraction      | contraction      | contraction      | contraction
depthwise          | general          | general          | general          | general          | general
1x1, depthwise     | depthwise_fusion | depthwise_fusion | depthwise_fusion | depthwise_fusion | contraction
transposed         | contraction      | contraction      | paired           | contraction      | contraction
int8 1x1           | contraction      | contraction      | contraction      | contraction      | contraction
int8 3x3           | winograd4        | contraction      | winograd4        | contraction      | contraction
int8 matmul        | contraction      | contraction      | contraction      | contraction      | contraction
matmul             | contraction      | contraction      | paired           | contraction      | contraction
matmul, 1 row      | contraction      | contraction      | contraction      | contraction      | general
matmul, dynamic    | contraction      | contraction      | contraction      | contraction      | contraction
matmul of inputs   | contraction      | contraction      | contraction      | contraction      | contraction
attention          | attention        | attention        | attention        | attention        | attention
attention, dynamic | attention        | attention        | attention        | attention        | attention
attention, 1 query | contraction      | contraction      | contraction      | contraction      | attention
max pool           | general          | general          | general          | general          | general
global pool        | general          | general          | general          | general          | general
softmax            | general          | general          | general          | general          | general
layer norm         | general          | general          | general          | general          | general
"""


def default_of(model, device):
    spaces = backend_of(device).spaces
    if not (tasks := tasks_of(model, device)):
        parts = partitioned(model, device)
        return spaces.space_name(parts.groups[-1].kernel(parts.layouts), device)
    choices = tasks[0].candidates[0].choices
    space = spaces.space_name(tasks[0].variant(choices).kernel(tasks[0].model.layouts), device)
    if (algorithm := choices["algorithm"]) == "direct":
        return space
    assert space == ("paired" if algorithm == "paired" else "winograd")
    return algorithm


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_gets_its_algorithm_and_its_space(layer):
    header, *rows = ([cell.strip() for cell in line.split("|")] for line in TABLE.strip().splitlines())
    (expected,) = (dict(zip(header[1:], row[1:])) for row in rows if row[0] == layer)
    model = LAYERS[layer]()
    assert {name: default_of(model, parse_target(text, 4)) for name, text in TARGETS.items()} == expected
