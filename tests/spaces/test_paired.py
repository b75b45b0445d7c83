"""Paired products add inputs to weights, so they must stay accurate whatever the scale of either."""

from random import Random

import numpy as np
import pytest
from kernel_runner import assert_matches_interpreter
from onnx_builder import Builder, randn, run_model, run_onnxruntime
from spaces.workloads import compiled, conv, kernel_of, matmul, offered, scheduled

from tilewright.backends import candidates
from tilewright.target import parse_target

HOST = parse_target("cpu", threads=2)
MODELS = {
    "pointwise": conv((2, 37, 5, 7), (35, 37, 1, 1)),
    "window": conv((1, 33, 11, 9), (50, 33, 3, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 3]),
    "1-D": conv((1, 32, 53), (32, 32, 3), strides=[2], pads=[1, 1]),
    "matmul": matmul((3, 19, 67), (67, 41)),
}


def product(x, weights, open_rows=False):
    b = Builder()
    model = b.model(b.node("MatMul", b.input(x), weights))
    if open_rows:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


@pytest.mark.parametrize("name", MODELS)
def test_candidates_compute_what_the_interpreter_does(name):
    kernel = kernel_of(MODELS[name], "paired")
    for candidate in Random(name).sample(candidates(kernel, HOST), 2):
        plan = scheduled(kernel, HOST, candidate.choices).plan
        assert_matches_interpreter(plan, np.random.default_rng(0), cpu=HOST, tolerance=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_pairing_gives_the_direct_result(name):
    (port,) = MODELS[name].graph.input
    x = randn(*(n.dim_value for n in port.type.tensor_type.shape.dim))
    (expected,) = run_onnxruntime(MODELS[name], {port.name: x})
    np.testing.assert_allclose(
        compiled(MODELS[name], "paired")(x), expected, atol=3e-6 * np.abs(expected).max()
    )


def test_each_result_is_accurate_whatever_the_scales_of_rows_columns_and_terms():
    rng = np.random.default_rng(0)
    x, weights = np.abs(randn(24, 1024)), randn(1024, 32)
    rows, terms, columns = (10 ** rng.uniform(-e, e, n) for e, n in ((20, (24, 1)), (5, 1024), (5, 32)))
    x_scaled, weights_scaled = (
        (x * rows * terms).astype("f"),
        (weights / terms[:, None] * columns).astype("f"),
    )
    got = compiled(product(x_scaled, weights_scaled), "paired")(x_scaled) / rows / columns
    expected = x_scaled.astype("d") @ weights_scaled.astype("d") / rows / columns
    np.testing.assert_allclose(got, expected, atol=1e-5 * expected.std())


def test_small_whole_numbers_stay_exact_and_a_nan_stays_in_its_row():
    x, weights = np.round(randn(16, 48) * 9), np.round(randn(48, 32) * 9)
    x[3], x[5, 7], x[:, 9], weights[:, 4], weights[9] = 0, np.nan, 1e30, 0, 0
    model = product(x, weights)
    assert offered(model) == {"direct"}
    np.testing.assert_array_equal(run_model(model, {"x0": x})[0], x.astype("d") @ weights)


def test_one_build_serves_any_number_of_rows():
    weights = randn(40, 33)
    run = compiled(product(randn(2, 9, 40), weights, open_rows=True), "paired")
    for rows in (0, 1, 2, 31):
        np.testing.assert_allclose(run(randn(rows, 9, 40)), randn(rows, 9, 40) @ weights, atol=1e-4)


@pytest.mark.parametrize(("large", "weak"), [(1e7, 0), (1e4, 1e-4)])
def test_a_large_input_that_few_columns_read_does_not_disturb_the_others(large, weak):
    x, weights = randn(128, 256), randn(256, 256)
    x[:, 7], weights[7, 1:] = large, weak
    model = product(x, weights)
    assert offered(model) == {"direct"}
    np.testing.assert_allclose(run_model(model, {"x0": x})[0], x.astype("d") @ weights, rtol=1e-5, atol=1e-4)


def test_only_dense_finite_weights_are_paired_and_only_where_adders_are_spare():
    x, weights = randn(16, 64), randn(64, 64)
    assert offered(product(x, weights)) == {"direct", "paired"}
    assert offered(product(x, weights), winograd=False) == {"direct"}
    assert offered(product(x, weights), parse_target("llvm -mcpu=haswell")) == {"direct"}
    for unsuited in (np.tril(weights), np.where(weights > 3, np.inf, weights), weights * 0):
        assert offered(product(x, unsuited.astype("f"))) == {"direct"}
