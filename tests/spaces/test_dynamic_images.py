"""Convolutions over images of symbolic size: whole tiles with no test inside, and every size right."""

import re

import numpy as np
import pytest
from compiling import calls_of, partitioned
from dynamic_shapes import check_at_sizes
from onnx_builder import Builder, randn

from tilewright.ir.index import typical
from tilewright.target import parse_target

LAYERS = {
    "pointwise": ("Conv", (70, 24, 1, 1), {}),
    "K blocks": ("Conv", (64, 640, 1, 1), {}),
    "strided": ("Conv", (12, 24, 1, 1), {"strides": [2, 2]}),
    "dilated": ("Conv", (20, 24, 3, 3), {"dilations": [2, 2], "pads": [2] * 4}),
    "winograd": ("Conv", (32, 32, 3, 3), {"pads": [1] * 4}),
    "stem": ("Conv", (32, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "depthwise": ("Conv", (24, 1, 5, 5), {"group": 24, "pads": [2] * 4}),
    "transposed": ("ConvTranspose", (24, 24, 2, 2), {"strides": [2, 2]}),
}


def layer(name, after="Relu"):
    op_type, shape, attrs = LAYERS[name]
    b, channels = Builder(), shape[1] * attrs.get("group", 1)
    weights = randn(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))
    y = b.node(op_type, b.input(np.float32(0), "x", ["n", channels, "h", "w"]), weights, **attrs)
    return b.model(b.node(after, y)), channels


@pytest.mark.parametrize("name", LAYERS)
def test_every_remainder_of_a_tile_is_right(name):
    model, channels = layer(name, "Gelu" if name == "pointwise" else "Relu")
    shapes = [*((1 + w % 2, 1 + w % 3, w) for w in range(1, 31)), (2, 29, 1), (1, 45, 37)]
    check_at_sizes(model, [{"x": randn(n, channels, h, w)} for n, h, w in shapes])


@pytest.mark.parametrize("name", ["pointwise", "strided", "dilated"])
def test_no_row_of_a_tile_is_tested(name):
    calls = calls_of(layer(name)[0], parse_target("llvm -mcpu=cascadelake", 2))
    (text,) = (call.kernel.code.source("loops") for call in calls if call.group.anchor)
    assert "let " in text and not re.search(r"unrolled for .*\n *if ", text)


def test_an_upsampled_image_decides_the_size_of_a_sum():
    b = Builder()
    x = b.input(np.float32(0), "x", [1, 2, "h", "w"])
    half = b.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    model = b.model(b.node("Add", x, b.node("Resize", half, "", np.float32([1, 1, 2, 2]))))
    ((_, result),) = partitioned(model).graph.outputs
    assert [str(n) for n in result.shape[2:]] == ["2 * (h // 2)", "2 * (w // 2)"]
    check_at_sizes(model, [{"x": randn(1, 2, 4, 6)}])


@pytest.mark.parametrize(("has_state", "least", "most"), [(False, 32, 64), (True, 1, 2)])
def test_a_signal_is_guessed_long_enough_for_the_models_strides(has_state, least, most):
    b = Builder()
    y = b.node("Conv", b.input(np.float32(0), "x", [1, 1, "samples"]), randn(4, 1, 320), strides=[320])
    state = [b.node("Tanh", b.input(randn(2, 8)))] if has_state else []
    (_, frames), *_ = partitioned(b.model(y, *state)).graph.outputs
    assert least <= typical(frames.shape[2]) <= most


def test_a_blocked_image_is_flattened_and_reflected_at_any_size():
    b = Builder()
    y = b.node("Conv", b.input(np.float32(0), "x", [1, 3, "h", "w"]), randn(20, 3, 1, 1))
    flat = b.node("Reshape", y, np.int64([1, 20, -1]))
    model = b.model(
        b.node("Pad", b.node("Concat", flat, flat, axis=2), np.int64([0, 0, 1, 0, 0, 1]), mode="reflect")
    )
    check_at_sizes(model, [{"x": randn(1, 3, h, w)} for h, w in ((1, 1), (3, 7), (17, 49), (49, 1))])


def test_a_flattened_row_number_may_be_compared_with_the_largest_integer():
    b = Builder()
    x = b.input(np.float32(0), "x", ["h", "w"])
    height = b.node("Gather", b.node("Shape", x), np.int64(0))
    rows = b.node("Unsqueeze", b.node("Range", np.int64(0), height, np.int64(1)), np.int64([1]))
    kept = b.node("Expand", b.node("Less", rows, np.int64(2**63 - 1)), b.node("Shape", x))
    model = b.model(b.node("Reshape", b.node("Where", kept, x, np.float32(0)), np.int64([-1])))
    check_at_sizes(model, [{"x": randn(5, 7)}])
