import numpy as np
import pytest
from onnx_builder import check_node, randn


@pytest.mark.parametrize(
    "attrs",
    [
        {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 5]},
        {"auto_pad": "VALID"},
        {"strides": [2, 1], "dilations": [2, 3], "pads": [0, 2, 3, 1]},
    ],
)
def test_grouped_convolution(attrs):
    check_node("Conv", randn(2, 6, 11, 9), randn(15, 2, 4, 2), randn(15), group=3, **attrs)


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"strides": [2, 3], "pads": [1, 0, 1, 1], "output_padding": [1, 2]},
        {"strides": [2, 5], "dilations": [2, 1]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 3], "output_shape": [10, 10]},
        {"strides": [2, 3], "output_shape": [12, 14]},
    ],
)
def test_grouped_transposed_convolution(attrs):
    check_node("ConvTranspose", randn(2, 4, 5, 4), randn(4, 3, 3, 4), randn(6), group=2, **attrs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_pools(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    window = rng.integers(2, 4, rank)
    attrs = {
        "kernel_shape": window.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, [*window, *window]).tolist(),
        "ceil_mode": seed % 2,
    }
    x = -1 - abs(randn(2, 3, *rng.integers(5, 9, rank)))  # a pad of 0 would win every maximum
    check_node("MaxPool", x, **attrs)
    check_node("AveragePool", x, **attrs)
    check_node("AveragePool", x, count_include_pad=1, **attrs)


def test_ceil_mode_drops_a_window_that_starts_in_the_pad():
    x, attrs = np.float32([[[1, 2, 3]]]), {"kernel_shape": [2], "strides": [2], "pads": [1, 1]}
    check_node("MaxPool", x, ceil_mode=1, expected=np.float32([[[1, 3]]]), **attrs)


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pools(op):
    check_node(op, randn(2, 3, 5, 7))
