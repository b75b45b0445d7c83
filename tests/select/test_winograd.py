"""Winograd's algorithm for any window and stride gives the direct form's result."""

from random import Random

import numpy as np
import pytest
from kernel_runner import assert_matches_interpreter
from onnx_builder import randn, run_onnxruntime
from spaces.workloads import compiled, conv, kernel_of, offered, scheduled

from tilewright.backends import candidates
from tilewright.ops.winograd_matrices import filtering
from tilewright.target import parse_target

HOST = parse_target("cpu", threads=2)
HALVING = {"strides": [2, 2]}
CASES = {
    "3x3 in pairs": ("paired_winograd4", (2, 35, 9, 11), (37, 3, 3), {"pads": [1, 0, 2, 1]}),
    "3x3 at stride 2": ("winograd4", (1, 19, 17, 14), (21, 3, 3), HALVING | {"pads": [1] * 4}),
    "3x3 at stride 2 in pairs": ("paired_winograd2", (1, 32, 12, 9), (33, 3, 3), HALVING),
    "5x5": ("winograd4", (1, 9, 11, 7), (17, 5, 5), {"pads": [2] * 4}),
    "5x4 at one stride": ("winograd2", (1, 9, 13, 8), (8, 5, 4), {"strides": [2, 1], "pads": [3, 0, 0, 1]}),
    "1x7": ("winograd2", (1, 8, 5, 13), (16, 1, 7), {"pads": [0, 3, 0, 3]}),
    "7x1": ("winograd2", (1, 8, 13, 5), (16, 7, 1), {"pads": [3, 0, 3, 0]}),
    "1-D": ("winograd6", (2, 19, 53), (21, 3), {"pads": [2, 0]}),
    "1-D at stride 2 in pairs": ("paired_winograd4", (1, 32, 61), (33, 3), {"strides": [2], "pads": [1, 1]}),
    "stem": ("winograd5", (2, 3, 23, 18), (19, 7, 7), HALVING | {"pads": [3] * 4}),
    "uneven stem": ("winograd3", (1, 5, 16, 21), (8, 7, 6), HALVING | {"pads": [0, 2, 5, 0]}),
}


def case(name):
    algorithm, image, (outputs, *taps), attrs = CASES[name]
    return conv(image, (outputs, image[1], *taps), **attrs), algorithm, randn(*image)


@pytest.mark.parametrize(("tile", "taps", "stride"), [(6, 3, 1), (5, 4, 1), (4, 3, 2), (2, 7, 2), (2, 1, 1)])
def test_the_matrices_are_exact(tile, taps, stride):
    b_t, g, a_t = (np.array(matrix) for matrix in filtering(tile, taps, stride)[:3])
    x, w = np.arange(len(b_t)) ** 3 % 11, np.arange(taps) ** 2 - 3
    assert list(a_t @ ((g @ w) * (b_t @ x))) == list(np.correlate(x, w)[::stride])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_the_direct_form(name):
    model, algorithm, x = case(name)
    (expected,) = run_onnxruntime(model, {model.graph.input[0].name: x})
    np.testing.assert_allclose(compiled(model, algorithm)(x), expected, atol=3e-5 * expected.max())


@pytest.mark.parametrize("name", ["3x3 in pairs", "3x3 at stride 2"])
def test_threads_can_share_a_block_of_tiles_by_its_outputs(name):
    kernel = kernel_of(*case(name)[:2])
    chosen = Random(name).choice([x for x in candidates(kernel, HOST) if x.choices["parts"] > 1])
    plan = scheduled(kernel, HOST, chosen.choices).plan
    assert_matches_interpreter(plan, np.random.default_rng(0), cpu=HOST, tolerance=1e-5)


def test_pairs_are_as_accurate_in_a_dim_image_as_in_a_bright_one():
    model, algorithm, x = case("3x3 in pairs")
    model.graph.node[0].input.pop()  # the bias
    (expected,) = run_onnxruntime(model, {model.graph.input[0].name: x})
    scales = np.array([1e-20, 1e20], "f").reshape(2, 1, 1, 1)
    got = compiled(model, algorithm)(x * scales) / scales
    np.testing.assert_allclose(got, expected, atol=3e-5 * expected.max())


def test_other_windows_stay_direct_on_a_gpu_and_without_winograd():
    model = case("5x5")[0]
    assert offered(model) == {"direct", "winograd2", "winograd4"}
    assert offered(model, winograd=False) == offered(model, parse_target("cuda -arch=sm_80")) == {"direct"}
