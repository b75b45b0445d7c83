"""The operators that ONNX Runtime's optimiser and its dynamic quantiser leave in a file."""

import numpy as np
import pytest
from onnx import helper
from onnx_builder import Builder, check_model, one_node, randn, run_model, run_onnxruntime

X, ROW = randn(2, 5, 24), randn(4, 24)


def extension(name, fed, constants=(), outputs=1, **attrs):
    """(model, feeds). Only the first and the last result are wanted."""
    b = Builder()
    results = b.node(name, *map(b.input, fed), *constants, outputs=outputs, domain="com.microsoft", **attrs)
    results = np.atleast_1d(results).tolist()
    model = b.model(*dict.fromkeys([results[0], results[-1]]))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, b.feeds


@pytest.mark.parametrize(
    ("name", "constants", "attrs"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", ROW[:1], {}),
        ("FastGelu", [], {}),
        ("FastGelu", ROW[:1], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
    ],
)
def test_fused_activations_match(name, constants, attrs):
    check_model(*extension(name, [X], constants, **attrs))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize(("kind", "count"), [("", 1), ("", 2), ("", 3), ("Simplified", 1), ("Simplified", 2)])
def test_a_norm_of_a_sum_also_gives_the_sum(kind, count, outputs):
    name = f"Skip{kind}LayerNormalization"
    check_model(*extension(name, [X, X[::-1] + 1], ROW[:count], outputs, epsilon=0.1))


def test_the_simplified_norm_is_by_the_root_mean_square():
    check_model(*one_node("SimplifiedLayerNormalization", X, ROW[0], axis=-1, epsilon=0.1, stash_type=1))


@pytest.mark.parametrize(
    ("left", "right", "attrs"),
    [
        ((2, 3, 5), (5, 4), {"alpha": 0.5}),
        ((2, 5, 3), (2, 4, 5), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 5), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ],
)
def test_a_fused_matmul_transposes_and_scales(left, right, attrs):
    check_model(*extension("FusedMatMul", [randn(*left), randn(*right)], **attrs))


@pytest.mark.parametrize("scales", [(2,), (2, 32)])
def test_a_quantised_lstm_rounds_its_input_and_its_state(scales):
    rng = np.random.default_rng(0)
    w, r = (rng.integers(-63, 64, (2, depth, 32), np.int8) for depth in (6, 8))
    parameters = [rng.uniform(0.005, 0.01, scales).astype(np.float32), np.zeros(scales, np.int8)]
    constants = [w, r, randn(2, 64), "", "", "", "", *parameters, *parameters]
    model, feeds = extension(
        "DynamicQuantizeLSTM", [randn(5, 1, 6)], constants, 3, direction="bidirectional", hidden_size=8
    )
    for found, wanted in zip(run_model(model, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
