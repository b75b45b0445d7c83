"""Every point of a space is valid by construction, so a sample of them gives the interpreter's answer."""

import os
from random import Random

import numpy as np
import pytest
from host_targets import TARGETS
from kernel_runner import assert_matches_interpreter
from onnx_builder import randn
from spaces.workloads import blocked, conv, kernel_of, matmul, plain, scheduled

from tilewright.backends import candidates
from tilewright.target import parse_target

SAMPLES = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "1"))  # for each target, beside the default

CONVOLUTIONS = {
    "prime sizes": conv((1, 19, 7, 11), (37, 19, 3, 3), pads=[1] * 4),
    "stem": conv((1, 3, 23, 17), (16, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "pointwise batch": conv((3, 32, 5, 5), (72, 32, 1, 1)),
    "deep": conv((1, 290, 5, 7), (20, 290, 1, 1)),
    "deep window": conv((1, 67, 5, 5), (17, 67, 3, 3), pads=[1] * 4),
    "uneven": conv((2, 9, 13, 11), (21, 9, 2, 3), strides=[3, 1], dilations=[1, 2], pads=[0, 3, 2, 1]),
    "pads wider than the image": conv((1, 8, 3, 3), (5, 8, 3, 3), dilations=[12, 12], pads=[12] * 4),
    "groups of 16": conv((1, 32, 5, 7), (32, 16, 3, 3), group=2, pads=[1] * 4),
    "groups of 12": conv((2, 15, 5, 7), (36, 5, 3, 1), group=3),
    "groups of 3": conv((1, 10, 7, 5), (15, 2, 3, 3), group=5, pads=[1] * 4),
    "depthwise": conv((2, 19, 11, 13), (19, 1, 3, 3), group=19, strides=[2, 1], pads=[1] * 4),
    "depthwise times 4": conv((1, 9, 7, 7), (36, 1, 5, 5), group=9, pads=[2] * 4),
    "one output channel": conv((1, 17, 5, 19), (1, 17, 3, 3)),
    "one pixel": conv((1, 23, 3, 3), (41, 23, 3, 3)),
    "1-D": conv((2, 11, 37), (18, 11, 5), strides=[2], pads=[4, 1]),
    "3-D": conv((1, 5, 5, 7, 3), (17, 5, 3, 2, 3), pads=[1, 0, 1, 1, 1, 0]),
    "weights as an input": conv((2, 17, 5, 7), (19, 17, 3, 3), constant=False, pads=[1] * 4),
    "grouped weights as an input": conv((1, 6, 5, 7), (16, 3, 2, 2), constant=False, group=2),
}
MATMULS = {
    "prime sizes": matmul((29, 13), (13, 71)),
    "deep": matmul((17, 523), (523, 19)),
    "deep inputs": matmul((17, 263), (263, 37), constant=False),
    "one row": matmul((1, 67), (67, 131)),
    "one column": matmul((37, 19), (19, 1)),
    "outer product": matmul((19, 1), (1, 23), constant=False),
    "batched": matmul((2, 3, 7, 11), (2, 3, 11, 19), constant=False),
    "broadcast": matmul((2, 1, 7, 11), (3, 11, 19)),
    "left transposed": matmul((11, 23), (11, 19), transposed="a"),
    "right transposed": matmul((2, 13, 11), (2, 37, 11), constant=False, transposed="b"),
    "vector by matrix": matmul((23,), (2, 23, 19), constant=False),
    "matrix by vector": matmul((3, 19, 23), (23,)),
    "dot": matmul((131,), (131,), constant=False),
    "int32": matmul((7, 11), (11, 19), dtype="int32"),
    "int64": matmul((7, 11), (11, 19), constant=False, dtype="int64"),
    "float64": matmul((13, 11), (11, 37), dtype="float64"),
}
REDUCTIONS = {
    "max pool": plain("MaxPool", (2, 3, 13, 37), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": plain("AveragePool", (1, 5, 41), kernel_shape=[4], strides=[3], pads=[2, 1], ceil_mode=1),
    "global pool": plain("GlobalAveragePool", (2, 19, 7, 11)),
    "softmax": plain("Softmax", (3, 67, 131)),
    "softmax across rows": plain("Softmax", (3, 7, 19), axis=1),
    "layer norm": plain("LayerNormalization", (7, 67), randn(67), randn(67)),
    "row sum": plain("ReduceSum", (5, 263), [1]),
    "column maximum": plain("ReduceMax", (37, 19), [0]),
    "long column sum": plain("ReduceSum", (16411, 37), [0]),
    "argmax": plain("ArgMax", (5, 71), axis=1),
}
BLOCKED = {
    "max pool": blocked("MaxPool", (2, 19, 29, 23), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": blocked("AveragePool", (1, 35, 7, 11), kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    "large global pool": blocked("GlobalAveragePool", (1, 9, 131, 127)),
    "global pool": blocked("GlobalAveragePool", (2, 35, 7, 7)),
}
WINOGRAD = {
    "prime sizes": conv((1, 19, 13, 11), (37, 19, 3, 3), pads=[1] * 4),
    "batch and uneven pads": conv((3, 8, 5, 14), (16, 8, 3, 3), pads=[0, 2, 2, 0]),
    "one pixel": conv((1, 32, 3, 3), (9, 32, 3, 3)),
}


def check_sample(kernel, name, tolerance=1e-5):
    for target in TARGETS:
        cpu = parse_target(target, threads=2)
        best, *others = candidates(kernel, cpu)
        sample = Random(name + target).sample(others, min(SAMPLES, len(others)))
        for candidate in [best] * (target == "cpu" or not sample) + sample:
            print(target, candidate.choices)
            plan = scheduled(kernel, cpu, candidate.choices).plan
            assert_matches_interpreter(plan, np.random.default_rng(0), cpu=cpu, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_are_right(name):
    check_sample(kernel_of(CONVOLUTIONS[name]), name)


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls_are_right(name):
    check_sample(kernel_of(MATMULS[name]), name)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_pools_and_reductions_are_right(name):
    check_sample(kernel_of(REDUCTIONS[name]), name)


@pytest.mark.parametrize("name", BLOCKED)
def test_pools_of_blocked_channels_are_right(name):
    kernel = kernel_of(BLOCKED[name], anchor=1)
    assert (1, 16) in kernel.layouts[kernel.inputs[0]].digits
    check_sample(kernel, name)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["winograd2", "winograd4", "winograd6"])
@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_is_right(name, algorithm):
    check_sample(kernel_of(WINOGRAD[name], algorithm), name + algorithm)
