"""A convolution and the depthwise one after it, as one kernel."""

from random import Random

import numpy as np
import pytest
from compiling import partitioned
from kernel_runner import assert_matches_interpreter
from onnx_builder import Builder, randn, run_model, run_onnxruntime
from spaces.workloads import bottleneck, kernel_of, scheduled

from tilewright.backends import candidates
from tilewright.graph import depthwise_fusion
from tilewright.target import parse_target

HOST = parse_target("cpu", threads=2)
MODELS = {
    "prime sizes": bottleneck((2, 19, 13, 17), (37, 19, 1, 1), pads=[1] * 4),
    "stride 2": bottleneck((1, 8, 15, 11), (64, 8, 1, 1), strides=[2, 2], pads=[0, 0, 1, 1]),
    "stem": bottleneck((1, 3, 21, 19), (24, 3, 3, 3), first={"strides": [2, 2], "pads": [1] * 4}),
    "dilated": bottleneck(
        (1, 9, 7, 9), (16, 9, 1, 1), (5, 2), "HardSwish", dilations=[2, 1], pads=[9, 0, 4, 1]
    ),
}


def chained(model, **options):
    return [len(group.chained) for group in partitioned(model, **options).groups if group.anchor]


@pytest.mark.parametrize("name", MODELS)
def test_any_band_gives_the_interpreters_answer(name, monkeypatch):
    monkeypatch.setattr(depthwise_fusion, "_LARGE", 0)
    kernel = kernel_of(MODELS[name])
    for candidate in Random(name).sample(candidates(kernel, HOST), 2):
        assert "band" in candidate.choices
        plan = scheduled(kernel, HOST, candidate.choices).plan
        assert_matches_interpreter(plan, np.random.default_rng(0), cpu=HOST, tolerance=1e-5)


def test_a_large_image_is_not_stored_between_them():
    model, x = bottleneck((1, 16, 64, 64), (64, 16, 1, 1), pads=[1] * 4), randn(1, 16, 64, 64)
    assert chained(model) == [1]
    feeds = {model.graph.input[0].name: x}
    np.testing.assert_allclose(run_model(model, feeds)[0], run_onnxruntime(model, feeds)[0], atol=1e-4)
    assert chained(model, target="cuda -arch=sm_80") == chained(MODELS["prime sizes"]) == [0, 0]


def test_an_image_that_something_else_reads_is_stored():
    b = Builder()
    x = b.node("Conv", b.input(randn(1, 16, 64, 64)), randn(64, 16, 1, 1))
    y = b.node("Conv", x, randn(64, 1, 3, 3), group=64, pads=[1] * 4)
    assert chained(b.model(x, y)) == chained(b.model(b.node("Add", x, y))) == [0, 0]
