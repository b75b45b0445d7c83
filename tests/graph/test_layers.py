"""Rewrites of matmuls with constant weights: merging, moving reshapes, tying and weight compression."""

import ml_dtypes
import numpy as np
import pytest
from compiling import calls_of, partitioned
from dynamic_shapes import check_at_sizes
from onnx_builder import Builder, check_model, randn

from tilewright.driver import compile_program
from tilewright.target import parse_target

CPU = parse_target("cpu", 2)


def anchors(model):
    return [group.anchor for group in partitioned(model).groups if group.anchor]


def weight_bytes(model):
    return compile_program(model, CPU).constants.nbytes


def test_layers_that_are_cut_into_heads_become_one_matmul():
    b = Builder()
    x = b.input(randn(2, 5, 24))
    q = b.node("Mul", b.node("Add", b.node("MatMul", x, randn(24, 16)), randn(16)), np.float32(0.25))
    k, v = b.node("MatMul", x, randn(24, 8)), b.node("Add", randn(12), b.node("MatMul", x, randn(24, 12)))
    gate = b.node("Relu", b.node("MatMul", x, randn(24, 7)))
    model = b.model(*(b.node("Reshape", y, [2, 5, -1, 4]) for y in (q, k, v)), gate)
    assert sorted(node.output.shape[-1] for node in anchors(model)) == [7, 36]
    check_model(model, b.feeds)


def test_a_gemm_between_reshapes_keeps_its_epilogue():
    b = Builder()
    x = b.input(randn(2, 5, 24))
    flat = b.node("Gemm", b.node("Reshape", x, [10, 24]), randn(24, 24), randn(24))
    model = b.model(b.node("Add", b.node("Relu", b.node("Reshape", flat, [2, 5, 24])), x))
    assert len(partitioned(model).groups) == 1
    check_model(model, b.feeds)


def test_a_quotient_that_is_rounded_is_not_made_a_product():
    b = Builder()
    quotient = b.node("Div", b.input(np.arange(200, dtype="float32") * 41), np.float32(41))
    model = b.model(b.node("Floor", quotient), b.node("Erf", quotient))
    check_model(model, b.feeds, rtol=1e-6)


def language_model(table, last):
    b = Builder()
    ids = b.input(np.array([[3, 1000, -1]]), "ids")
    return b.model(b.node("MatMul", b.node("Gather", table, ids), last)), b.feeds


@pytest.mark.parametrize(("stored", "size"), [("float32", 4), (ml_dtypes.bfloat16, 2), ("float16", 2)])
def test_tied_weights_are_stored_once_and_in_as_few_bits_as_hold_them(stored, size):
    table = randn(1001, 70).astype(stored).astype("float32")
    model, feeds = language_model(table, table.T.copy())
    assert table.size * size <= weight_bytes(model) < 1.2 * table.size * size
    check_model(model, feeds)


def test_weights_that_differ_in_one_bit_are_neither_tied_nor_compressed():
    table = randn(1001, 70).astype("float16").astype("float32")
    last = table.T.copy()
    last[-1, -1] = np.nextafter(last[-1, -1], np.inf)
    model, feeds = language_model(table, last)
    assert weight_bytes(model) >= 8 * table.size
    check_model(model, feeds)


def test_symbolic_rows_get_a_kernel_for_one_row_that_shares_the_weights():
    b = Builder()
    x = b.input(randn(1, 1, 160), "x", ["batch", "length", 160])
    past = b.input(randn(1, 4, 130), "past", ["batch", "past", 130])
    weights = randn(160, 130).astype(ml_dtypes.bfloat16).astype("float32")
    model = b.model(b.node("Concat", past, b.node("Tanh", b.node("MatMul", x, weights / 16)), axis=1))
    assert len([call for call in calls_of(model, CPU) if call.gemv]) == 1
    assert weight_bytes(model) < 4 * weights.size
    sizes = (1, 1), (1, 2), (3, 1), (2, 17)
    check_at_sizes(model, [{"x": randn(n, m, 160), "past": randn(n, 4, 130)} for n, m in sizes])


@pytest.mark.parametrize("row", [-2, 3])
def test_symbolic_rows_of_which_the_model_needs_several_compile_without_a_kernel_for_one(row):
    b = Builder()
    x = b.input(randn(8, 32), "x", ["length", 32])
    model = b.model(b.node("Add", b.node("MatMul", x, randn(32, 32) / 8), b.node("Gather", x, np.array(row))))
    check_at_sizes(model, [{"x": randn(n, 32)} for n in (4, 9)])
