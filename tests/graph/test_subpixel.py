"""A transposed convolution runs as an ordinary one, with the same answers."""

from random import Random

import numpy as np
import pytest
from compiling import partitioned
from onnx_builder import Builder, check_model, randn, run_model, run_onnxruntime


def upsampler(x, weights, **attrs):
    b = Builder()
    return b.model(b.node("Relu", b.node("ConvTranspose", b.input(x), weights, **attrs))), b.feeds


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_strides_pads_and_windows_match_onnx_runtime(seed):
    random = Random(seed)
    rank = random.randint(1, 3)
    strides, window = ([random.randint(1, most) for _ in range(rank)] for most in (3, 5))
    model, feeds = upsampler(
        randn(random.randint(1, 2), 9, *(random.randint(4, 7) for _ in range(rank))),
        randn(9, random.choice([1, 5, 16]), *window) / 4,
        strides=strides,
        pads=[random.randint(0, 1) for _ in range(2 * rank)],
        output_padding=[random.randrange(stride) for stride in strides],
    )
    assert "conv_transpose" not in str(partitioned(model).graph)
    check_model(model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (5, 3), (2, 3)])
@pytest.mark.parametrize("constant", [False, True])
def test_a_nan_or_an_infinity_reaches_only_its_own_windows(taps, stride, constant):
    b, x, weights = Builder(), randn(1, 8, 14, 14), randn(8, 8, taps, taps)
    x[0, 0, 2, 2], x[0, 3, 9, 10] = np.nan, np.inf
    y = b.node("ConvTranspose", b.input(x), weights if constant else b.input(weights), strides=[stride] * 2)
    (ours,), (theirs,) = run_model(b.model(y), b.feeds), run_onnxruntime(b.model(y), b.feeds)
    assert np.isnan(ours).sum() == np.isinf(ours).sum() == 8 * taps**2
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
