"""Every reader of a tensor sees the same bits, on every back end, however its kernel was fused."""

import numpy as np
import pytest
from back_ends import BACK_ENDS, run_on
from onnx_builder import Builder, randn

from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.schedule import Schedule
from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def readers_of_products():
    """(model, feeds, outputs). NumPy rounds each step, and so must we."""
    b, x, y, keep = Builder(), randn(8, 50), randn(9, 50)[1:], np.ones((8, 50), bool)
    keep[3], low, expected = False, np.finfo(np.float32).min, {}
    first, second, mask, pairs = b.input(x), b.input(y), b.input(keep), b.input(randn(64, 2))

    def scaled(factor):  # each is a tensor of its own, so each is fused on its own
        return b.node("Mul", first, np.float32(factor)), x * np.float32(factor)

    s, value = scaled(0.37)
    least = value.min(1, keepdims=True)
    expected[b.node("Sqrt", b.node("Sub", s, b.node("ReduceMin", s, [1])))] = np.sqrt(value - least)
    s, value = scaled(0.41)
    s, value = b.node("Add", s, second), value + y
    expected[b.node("Equal", s, b.node("ReduceMax", s, [1]))] = value == value.max(1, keepdims=True)
    expected[b.node("Sub", b.node("Mul", first, second), b.node("Mul", second, first))] = x * 0
    s, value = scaled(1e10)
    expected[b.node("Softmax", s)] = (value == value.max(1, keepdims=True)).astype("f")
    masked = b.node("Mul", b.node("Where", mask, np.float32(0), low), np.float32(1 / 2.3))
    expected[b.node("Equal", b.node("Softmax", masked), np.float32(1 / 50))] = keep | True
    cross = b.node("Mul", b.node("Mul", pairs, np.float32([1, -1])), b.node("Gather", pairs, [1, 0], axis=1))
    expected[b.node("ReduceSum", cross, [1])] = np.zeros((64, 1), "f")
    return b.model(*expected), b.feeds, list(expected.values())


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_product_is_rounded_for_all_its_readers(back_end, tmp_path):
    model, feeds, expected = readers_of_products()
    for got, want in zip(run_on(back_end, model, feeds, expected, tmp_path), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("own", [False, True])
def test_a_sum_fuses_only_the_products_that_are_its_own_term(own):
    a, b, k = te.placeholder((64,)), te.placeholder((64,)), te.reduce_axis(64)
    products = te.compute((64,), lambda i: a[i] * b[i], "products")
    s = Schedule([a, b, te.compute((), lambda: te.sum(a[k] * b[k] if own else products[k], k))])
    if not own:
        s.compute_inline(products)
    assert ("vfmadd" in compile_kernel(s.plan, parse_target("llvm -mcpu=haswell")).source("asm")) == own
