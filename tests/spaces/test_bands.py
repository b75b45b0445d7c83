"""Kernels that make a large image and use it a band of rows at a time."""

from random import Random

import numpy as np
import pytest
from compiling import partitioned
from dynamic_shapes import check_at_sizes
from kernel_runner import assert_matches_interpreter
from onnx_builder import Builder, randn, run_model, run_onnxruntime
from spaces.workloads import bottleneck, kernel_of, scheduled

from tilewright.backends import CPU, candidates
from tilewright.graph import passes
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
    monkeypatch.setattr(passes, "_BANDS", (1,))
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


def depthwise(b, x, channels=24, **attrs):
    return b.node(
        "Relu", b.node("Conv", x, randn(channels, 1, 3, 3) / 3, group=channels, pads=[1] * 4, **attrs)
    )


def inverted_bottleneck(b, x):
    wide = b.node("HardSwish", b.node("Conv", x, randn(40, 24, 1, 1) / 5, randn(40)))
    return depthwise(b, wide, 40, strides=[2, 2]), 40


def pooled_bottleneck(b, x):
    wide = b.node("Conv", x, randn(32, 24, 1, 1) / 5)
    return b.node("MaxPool", wide, kernel_shape=[3, 3], pads=[1] * 4), 32


def squeeze_and_excite(b, x):
    gate = b.node("Sigmoid", b.node("Conv", b.node("GlobalAveragePool", x), randn(24, 24, 1, 1)))
    return b.node("Mul", x, gate), 24


MAKERS = {
    "depthwise": lambda b, x: (depthwise(b, x), 24),
    "inverted bottleneck": inverted_bottleneck,
    "squeeze-and-excite": squeeze_and_excite,
    "pool": lambda b, x: (b.node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4), 24),
    "resize": lambda b, x: (b.node("Resize", x, "", np.float32([1, 1, 2, 2]), mode="linear"), 24),
    "concatenation": lambda b, x: (b.node("Concat", x, b.node("Neg", x), axis=1), 48),
}


def projected(make, dims):
    """What `make` gives, between a convolution and a pointwise one."""
    b = Builder()
    x = b.node("Conv", b.input(randn(2, 40, 15, 53), "x", dims), randn(24, 40, 1, 1) / 6)
    image, channels = make(b, x)
    return b.model(
        b.node("Sigmoid", b.node("Conv", image, randn(35, channels, 1, 1) / 5, randn(35)))
    ), b.feeds


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_a_pointwise_convolution_takes_in_what_makes_its_input(name, monkeypatch):
    monkeypatch.setattr(passes, "_BANDS", (1,))
    for dims in (None, ["n", 40, "h", "w"]):
        model, feeds = projected(MAKERS[name], dims)
        parts = partitioned(model, HOST)
        spaces = [CPU.spaces.space_name(group.kernel(parts.layouts), HOST) for group in parts.groups]
        assert spaces.count("projection_fusion") == 1
        sizes = [(1, 1, 1), (1, 2, 5), (3, 17, 14), (1, 40, 31)] if dims else []
        check_at_sizes(model, [feeds, *({"x": randn(n, 40, h, w)} for n, h, w in sizes)])


def test_a_pool_takes_in_a_small_convolution(monkeypatch):
    monkeypatch.setattr(passes, "_BANDS", (1,))
    b = Builder()
    model = b.model(pooled_bottleneck(b, b.input(randn(1, 24, 7, 9), "x", ["n", 24, "h", "w"]))[0])
    assert chained(model) == [1]
    check_at_sizes(model, [{"x": randn(n, 24, h, w)} for n, h, w in ((1, 1, 1), (2, 7, 9), (1, 33, 20))])
