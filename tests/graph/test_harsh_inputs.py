"""Every algorithm keeps what direct arithmetic promises, judged element by element.

An output is affected only by the inputs that it reads, its rounding error is in proportion to those, and what
is exact stays exact.
"""

import numpy as np
import pytest
from back_ends import C_COMPILERS, GPUS, run_on
from compiling import calls_of
from numpy.lib.stride_tricks import sliding_window_view
from onnx_builder import Builder, randn, run_model
from spaces.workloads import compiled, offered

from tilewright.select.algorithms import variants
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

MOST_ERROR = 1e-4  # of the sum of the terms' sizes
HALVING, SAME = {"strides": [2, 2]}, {"pads": [1] * 4}
# The channels and sizes of an image, the outputs and taps, the attributes, and the algorithms.
LAYERS = {
    "3x3": ((19, 17, 20), (17, 3, 3), SAME, "winograd2 winograd4 winograd6"),
    "3x3 in pairs": ((35, 13, 11), (33, 3, 3), {"pads": [1, 0, 2, 1]}, "paired_winograd2 paired_winograd4"),
    "stride 2": ((9, 21, 19), (8, 3, 3), HALVING | SAME, "winograd2 winograd4"),
    "5x5": ((8, 15, 14), (8, 5, 5), {"pads": [2] * 4}, "winograd4"),
    "2x2": ((8, 15, 17), (8, 2, 2), {}, "winograd5"),
    "1x7": ((8, 5, 23), (8, 1, 7), {"pads": [0, 3, 0, 3]}, "winograd2"),
    "sequence": ((16, 53), (8, 3), {"pads": [2, 0]}, "winograd6"),
    "stem": ((3, 33, 30), (8, 7, 7), HALVING | {"pads": [3] * 4}, "winograd5"),
    "even stem": ((3, 24, 25), (8, 6, 6), HALVING | {"pads": [1, 2, 3, 0]}, "winograd3"),
    "pointwise": ((70, 5, 7), (35, 1, 1), {}, "paired"),
    "window in pairs": ((32, 9, 8), (32, 3, 2), {"pads": [1, 0, 2, 1]}, "paired"),
}


def harsh_images(shape, seed=0):
    """A batch, with one kind of trouble in each image."""
    rng, images = np.random.default_rng(seed), []

    def image(base=None):
        images.append(rng.standard_normal(shape) if base is None else np.full(shape, base, float))
        return images[-1]

    def anywhere(first=0):
        return (..., *(rng.integers(n) for n in shape[first:]))

    def box():
        return (..., *(slice(start := rng.integers(n - 2), start + rng.integers(2, 9)) for n in shape[1:]))

    for value in (np.nan, np.inf, -np.inf, 1e2, 1e3, -1e4, 1e8, 1e30):
        image()[anywhere()] = value
        image()[anywhere(1)] *= value if np.isfinite(value) else 30
    for factor in (0, 0, 1e-9, 1e-2, 1e2):
        image()[box()] *= factor
    image(1)[box()] = 0
    image(0)[box()] = 1
    image(0)
    for density in (0.002, 0.02, 0.2):
        image()[rng.random(shape) > density] = 0
        image()[:, rng.random(shape[1:]) > density * 2] = 0
    image()[...] *= 3.0 ** np.arange(shape[-1]) % 1e30
    image()[rng.integers(shape[0])] *= 1e6
    for scale in (1e-30, 1e36):
        image()[...] *= scale
    for _ in range(4):
        image(0)[anywhere()] = 1
    return np.float32(images)


def convolved(x, weights, pads=None, strides=None):
    """In float64, term by term."""
    rank = x.ndim - 2
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    windows = sliding_window_view(padded, weights.shape[2:], range(2, x.ndim))
    windows = windows[(slice(None), slice(None), *(slice(None, None, step) for step in strides))]
    places, taps = "yx"[:rank], "ab"[:rank]
    with np.errstate(invalid="ignore"):
        return np.einsum(f"nc{places}{taps},kc{taps}->nk{places}", windows, weights.astype(float))


def assert_as_direct(got, x, weights, **attrs):
    exact, sizes = convolved(x, weights, **attrs), convolved(np.abs(x), np.abs(weights), **attrs)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    wrong = ~(np.abs(got[finite] - exact[finite]) <= MOST_ERROR * sizes[finite])
    assert not wrong.any(), f"in images {np.unique(np.nonzero(finite)[0][wrong])}"
    np.testing.assert_array_equal(got[-4:], exact[-4:])  # an impulse gives the very weights


def layer(x, weights, dims=None, **attrs):
    b = Builder()
    return b.model(b.node("Conv", b.input(x, dims=dims), weights, **attrs))


@pytest.mark.parametrize(("name", "algorithm"), [(x, a) for x in LAYERS for a in LAYERS[x][3].split()])
def test_a_convolution_is_as_good_as_the_direct_one(name, algorithm):
    image, (outputs, *taps), attrs, _ = LAYERS[name]
    x, weights = harsh_images(image), randn(outputs, image[0], *taps)
    assert_as_direct(compiled(layer(x, weights, **attrs), algorithm)(x), x, weights, **attrs)


@pytest.mark.parametrize("algorithm", ["winograd4", "paired_winograd2"])
def test_so_is_one_of_dynamic_shapes(algorithm):
    weights = randn(32, 32, 3, 3)
    run = compiled(layer(randn(1, 32, 8, 8), weights, ["n", 32, "h", "w"], **SAME), algorithm)
    for sizes in ((9, 14), (3, 5)):
        x = harsh_images((32, *sizes))
        assert_as_direct(run(x), x, weights, **SAME)


@pytest.mark.parametrize("back_end", ["sse", "avx2", "neon", C_COMPILERS[0], *GPUS])
def test_so_is_that_of_each_back_end(back_end, tmp_path, monkeypatch):
    x, weights = harsh_images((8, 9, 10)), randn(8, 8, 3, 3)
    monkeypatch.setattr("tilewright.select.selector.variants", only_winograd)
    model = layer(x, weights, **SAME)
    steps = calls_of(model, parse_target("cpu"))
    assert [step.group.anchor.op.__name__ for step in steps if step.group.anchor] == ["winograd_conv"]
    (got,) = run_on(back_end, model, {"x0": x}, [np.empty_like(x)], tmp_path)
    assert_as_direct(got, x, weights, **SAME)


def only_winograd(*arguments):
    return {"winograd4": variants(*arguments)["winograd4"]}


@pytest.mark.parametrize("terms", [32, 200, 1100])
def test_a_paired_matmul_is_as_good_as_the_direct_one(terms):
    x, weights = harsh_images((terms, 5)), randn(terms, 37)
    weights[9], weights[:, 4] = 0, 0
    b = Builder()
    run = compiled(b.model(b.node("MatMul", b.input(rows := x.transpose(0, 2, 1).copy()), weights)), "paired")
    assert_as_direct(run(rows).transpose(0, 2, 1), x, weights.T[..., None])


def changed(where, change):
    weights = randn(64, 64, 3, 3)
    weights[where] = change(weights[where])
    return weights


STRUCTURED = {
    "one sign": changed(..., np.abs),
    "one sign in one output": changed(5, lambda w: -np.abs(w)),
    "whole": changed(..., lambda w: np.floor(w * 9999) * 2 + 1),
    "sixteenths in one output": changed(7, lambda w: np.floor(w * 8) / 8 + 1 / 16),
    "fixed point": changed(..., lambda w: np.floor(w * 2**13) / 2**13 + 2**-14),
    "pruned": changed(..., lambda w: w * (np.abs(w) > 0.01)),
    "one filter of zeros": changed((3, 9), lambda w: w * 0),
    "one tap of zeros": changed((..., 2, 2), lambda w: w * 0),
    "all but blind to most": changed((slice(32), slice(32)), lambda w: w * 1e-9),
    "not finite": changed((0, 0, 0, 0), lambda w: np.inf),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_weights_with_structure_stay_direct(name):
    names = offered(layer(randn(1, 64, 8, 8), STRUCTURED[name], **SAME))
    # A term that no output reads is simply left out of a paired sum.
    assert names == ({"direct", "paired"} if name == "one tap of zeros" else {"direct"})


def test_what_learned_weights_have_by_chance_is_no_structure():
    weights = randn(64, 64, 3, 3).astype(np.float16).astype("f")
    weights[3], weights[:, 5], weights[9, 9, 0, 0] = 0, 0, 0
    weights[11] *= 1e-14
    assert {"winograd4", "paired"} < offered(layer(randn(1, 64, 8, 8), weights, **SAME))


def test_a_product_is_not_paired_if_some_outputs_all_but_ignore_some_terms():
    weights = randn(256, 256, 1, 1)
    weights[:20, :20] *= 1e-6
    assert offered(layer(randn(1, 256, 4, 4), weights)) == {"direct"}


def test_a_layer_that_stays_direct_does_not_hold_back_its_like():
    b = Builder()
    x = b.node("Conv", b.input(randn(1, 64, 28, 28)), STRUCTURED["one sign"], **SAME)
    steps = calls_of(b.model(b.node("Conv", x, randn(64, 64, 3, 3), **SAME)), parse_target("cpu"))
    first, second = (step.group.anchor.op.__name__ for step in steps if step.group.anchor)
    assert first == "conv" and "winograd" in second


def test_a_window_that_may_hold_only_padding_stays_direct():
    assert offered(layer(randn(1, 8, 8, 8), randn(8, 8, 3, 3), pads=[0, 3, 0, 0])) == {"direct"}


def test_a_scale_is_not_folded_into_whole_weights():
    b, mask = Builder(), np.ones((1, 1, 12, 12), "f")
    mask[..., 3:8, 2:6] = 0
    counts = b.node("Conv", b.input(mask), ones := np.ones((1, 1, 3, 3), "f"))
    (got,) = run_model(b.model(b.node("Div", counts, np.float32(9))), b.feeds)
    np.testing.assert_array_equal(got, convolved(mask, ones).astype("f") / np.float32(9))


@pytest.mark.parametrize(
    ("inputs", "weights", "steps"),
    [
        (1e30, 1e-18, [("Mul", 1e-30)]),
        (1e-30, 1, [("Mul", 1e36)]),
        (1, 1, [("Add", 1.5 * 2**23), ("Sub", 1.5 * 2**23)]),
    ],
)
def test_nor_is_one_folded_that_would_underflow_or_undo_a_rounding(inputs, weights, steps):
    b = Builder()
    x, w = randn(1, 1, 5, 5) * np.float32(inputs), randn(3, 1, 1, 1) * np.float32(weights)
    y, expected = b.node("Conv", b.input(x), w), x * w.reshape(3, 1, 1)
    for name, number in steps:
        y = b.node(name, y, np.float32(number))
        expected = {"Mul": np.multiply, "Add": np.add, "Sub": np.subtract}[name](expected, np.float32(number))
    np.testing.assert_array_equal(run_model(b.model(y), b.feeds)[0], expected)
