import numpy as np
import pytest
from onnx_builder import Builder, check_node, one_node, randn

import tilewright as tw


@pytest.mark.parametrize(("exclusive", "reverse", "axis"), [(0, 0, -1), (1, 0, 0), (0, 1, 1), (1, 1, 2)])
def test_running_sums_in_each_direction(exclusive, reverse, axis):
    check_node("CumSum", randn(5, 3, 71), np.int32(axis), opset=11, exclusive=exclusive, reverse=reverse)


def test_running_totals_of_integers_keep_every_bit():
    x = np.int64([2**53 + 1, 3, -(2**60), 1])
    check_node("CumSum", x, [0], expected=x.cumsum())
    check_node(
        "CumProd", np.int32([3, -2, 7, 5]), 0, opset=26, exclusive=1, expected=np.int32([1, 3, -6, -42])
    )


def test_a_float16_running_sum_does_not_stall():
    model, feeds = one_node("CumSum", np.ones(6000, np.float16), 0)
    np.testing.assert_array_equal(
        *tw.compile(model).run(feeds).values(), np.arange(1, 6001).astype(np.float16)
    )


def test_log_cum_sum_exp_is_stable_and_keeps_infinities():
    x = np.float32([[-np.inf, -np.inf, 1000, 1000, -5], [1, np.inf, np.inf, np.nan, 2], [0, -30, -20, 0, 1]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x.astype(float), 1).astype(np.float32)
    check_node("LogCumSumExp", x, opset=29, axis=1, expected=expected, atol=0)


def test_positions_from_a_mask_work_at_any_size_in_the_middle_of_a_model():
    b = Builder()
    x = b.input(randn(1, 1, 3), "x", ["a", "b", 3])
    places = b.node("NonZero", b.node("Relu", x))
    picked = b.node("GatherND", x, b.node("Transpose", places))
    model = tw.compile(b.model(places, b.node("CumSum", picked, 0)))
    for data in (randn(7, 33, 3), -np.ones((2, 2, 3), np.float32), np.ones((1, 1, 3), np.float32)):
        found, sums = model.run({"x": data}).values()
        np.testing.assert_array_equal(found, np.array(np.nonzero(data > 0)), strict=True)
        np.testing.assert_array_equal(sums, data[data > 0].cumsum(), strict=True)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.float32([0, np.nan, -0.0, 2]), [[1, 3]]),
        (np.array(True), np.zeros((0, 1))),
        (np.zeros((2, 0), np.int8), [[], []]),
    ],
)
def test_non_zero_of_nan_of_a_scalar_and_of_nothing(x, expected):
    model, feeds = one_node("NonZero", x, opset=9)
    np.testing.assert_array_equal(*tw.compile(model).run(feeds).values(), np.int64(expected), strict=True)


@pytest.mark.parametrize("axis", [None, -1, 0])
def test_compress_takes_a_condition_of_any_length_but_no_slice_beyond_the_end(axis):
    b, x = Builder(), randn(4, 5)
    result = b.node("Compress", b.input(x, "x"), b.input([True], "keep", ["n"]), axis=axis)
    model = tw.compile(b.model(result))
    with pytest.raises(tw.InputError, match=r"Compress.*out of range"):
        model.run({"x": x, "keep": np.ones(21, bool)})
    for keep in ([False, True, True], [False], [True, False, False, True] + [False] * 30):
        (got,) = model.run({"x": x, "keep": np.array(keep)}).values()
        np.testing.assert_array_equal(got, np.compress(keep, x, axis), strict=True)
