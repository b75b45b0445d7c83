"""Winograd's algorithm on integers gives the very sums of the direct form, or is not offered."""

import numpy as np
import pytest
from host_targets import TARGETS
from onnx_builder import Builder, run_model
from quantised_models import convolved, integers

from tilewright.driver import compilation_of
from tilewright.ops.winograd import exact_tiles
from tilewright.runtime import Model
from tilewright.target import parse_target


def assert_exact(x, weights, zero, pad, tile, target, dims=None):
    b, device = Builder(), parse_target(target)
    model = b.model(b.node("ConvInteger", b.input(x, dims=dims), weights, x.dtype.type(zero), pads=[pad] * 4))
    compilation = compilation_of(model, device)
    calls = compilation.lower({task: {"algorithm": f"winograd{tile}"} for task in compilation.tasks})
    (got,) = Model(compilation.link(calls).engine()).run(b.feeds).values()
    np.testing.assert_array_equal(got, convolved(x.astype(int) - zero, weights.astype(int), pad=pad))


@pytest.mark.parametrize("target", [*TARGETS, pytest.param("opencl", marks=pytest.mark.slow)])
def test_full_range_sums_are_exact_at_odd_sizes(target):
    x, weights = integers((2, 22, 9, 7), np.uint8), integers((37, 22, 3, 3), np.int8)
    assert_exact(x, weights, 77, 1, 4, target)


@pytest.mark.parametrize(("tile", "pad", "dims"), [(2, 0, None), (4, 2, ["n", 9, "h", "w"])])
def test_signed_inputs_and_dynamic_shapes_are_exact(tile, pad, dims):
    x, weights = integers((1, 9, 6, 11), np.int8), integers((8, 9, 3, 3), np.int8)
    assert_exact(x, weights, -128, pad, tile, "cpu", dims)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_that_are_offered_do_not_wrap(sign):
    weights = np.full((16, 116, 3, 3), 126 * sign, np.int8)
    assert exact_tiles("uint8", weights) == [2, 4]
    assert exact_tiles("uint8", weights + sign) == [2]
    assert_exact(np.full((1, 116, 6, 6), 255, np.uint8), weights, 0, 1, 4, TARGETS[0])


def test_weights_whose_transform_would_leave_16_bits_keep_the_small_tile():
    assert exact_tiles("int16", np.full((8, 8, 3, 3), 227, np.int16)) == [2, 4]
    assert exact_tiles("int16", np.full((8, 8, 3, 3), -228, np.int16)) == [2]


def test_a_layer_that_could_overflow_does_not_follow_its_twin():
    b, x = Builder(), np.full((1, 120, 12, 12), 255, np.uint8)
    image, filters = b.input(x), [np.full((16, 120, 3, 3), n, np.int8) for n in (1, 127)]
    model = b.model(*(b.node("ConvInteger", image, weights) for weights in filters))
    for got, n in zip(run_model(model, b.feeds), (1, 127)):
        np.testing.assert_array_equal(got, np.full((1, 16, 10, 10), 255 * 120 * 9 * n))
