"""The quantised operators, one at a time."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_builder import Builder, check_model, check_node, one_node, randn, run_model, run_onnxruntime
from quantised_models import integers, saturated

import tilewright as tw

F, U8, I8 = np.float32, np.uint8, np.int8


@pytest.mark.parametrize("zero", [U8(7), I8(-3), np.uint16(40001), np.int16(-5)])
def test_quantising_takes_ties_to_even_before_the_zero_point_and_then_saturates(zero):
    x = np.concatenate([np.arange(-9, 10) / 8, [-np.inf, -1e30, -33, 31.875, 64, 1e4, 3e9, np.inf]]).astype(F)
    check_node("QuantizeLinear", x, F(0.25), zero, expected=saturated(x * 4, zero))


def test_quantising_divides_and_does_not_multiply_by_the_reciprocal():
    x = (np.arange(250, dtype=F) + F(0.5)) * F(0.3)
    assert (np.rint(x / F(0.3)) != np.rint(x * (1 / F(0.3)))).any()
    check_node("QuantizeLinear", x, F(0.3), expected=np.rint(x / F(0.3)).astype(U8))


@pytest.mark.parametrize(("axis", "block", "shape"), [(0, 0, (5,)), (-1, 0, (5,)), (1, 2, (5, 3, 5))])
def test_each_slice_or_block_has_its_own_scale_and_zero_point(axis, block, shape):
    b, parameters = Builder(), (np.abs(randn(*shape)) + F(0.1), integers(shape, I8, 20))
    q = b.node("QuantizeLinear", b.input(randn(5, 5, 5) * 30), *parameters, axis=axis, block_size=block)
    check_model(b.model(q, b.node("DequantizeLinear", q, *parameters, axis=axis, block_size=block)), b.feeds)


def test_four_bit_weights_in_blocks():
    b, x, weights, scales = Builder(), randn(3, 7), integers((7, 5), I8, 7), randn(2, 5)
    w = b.node("DequantizeLinear", weights.astype(ml_dtypes.int4), scales, axis=0, block_size=4)
    expected = x @ (weights * np.repeat(scales, 4, axis=0)[:7])
    check_model(b.model(b.node("MatMul", b.input(x), w)), b.feeds, [expected])


@pytest.mark.parametrize("x", [randn(3, 5, 67), randn(9) + 5, randn(2, 3) - 5, np.zeros((2, 2), F), randn()])
def test_dynamic_quantisation_spans_the_values_and_zero(x):
    check_model(*one_node("DynamicQuantizeLinear", np.asarray(x), outputs=3), rtol=0, atol=0)


def test_a_product_of_two_inputs_takes_zero_points_of_rows_and_columns():
    a, b, rows, columns = (integers(shape, U8) for shape in ((5, 67), (2, 67, 19), (5,), (19,)))
    expected = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    check_node("MatMulInteger", a, b, rows, columns, expected=expected)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_operator_form_is_onnx_runtimes_to_the_bit(dtype):
    b, steps, scales = Builder(), (F(0.02), dtype(9)), np.abs(randn(18)) / 900 + F(1e-4)
    x, filters = b.input(integers((1, 10, 6, 5), dtype)), integers((18, 5, 3, 3), I8, 63)
    bias, result = integers((18,), np.int32, 9000), (F(0.03), dtype(100))
    y = b.node("QLinearConv", x, *steps, filters, scales, I8([0] * 18), *result, bias, group=2, pads=[1] * 4)
    z = b.node("QLinearMatMul", x, *steps, integers((5, 18), I8, 63), scales, I8([0] * 18), *result)
    check_model(b.model(y, z), b.feeds)


IMAGE, OTHER = integers((2, 5, 4, 6), U8), integers((5, 1, 6), U8)
IN, OUT, WEIGHTS = (F(0.02), U8(100)), (F(0.03), U8(90)), integers((6, 7), I8, 63).tolist()
ROWS, COLUMNS = integers((3, 6), U8), (np.linspace(1e-3, 2e-3, 7, dtype=F), I8([0] * 7))
EXTENSIONS = {
    "QLinearAdd": ([IMAGE, *IN, OTHER, *OUT, *OUT], {}),
    "QLinearMul": ([IMAGE, *IN, OTHER, *OUT, *OUT], {}),
    "QLinearSigmoid": ([IMAGE, *IN, F(1 / 256), U8(0)], {}),
    "QLinearLeakyRelu": ([IMAGE, *IN, *OUT], {"alpha": 0.2}),
    "QLinearSoftmax": ([IMAGE, *IN, F(1 / 256), U8(0)], {"axis": 2, "opset": 11}),
    "QLinearGlobalAveragePool": ([IMAGE, *IN, *OUT], {"channels_last": 1}),
    "QLinearAveragePool": ([IMAGE, *IN, *OUT], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    "QLinearConcat": ([*OUT, IMAGE, *IN, IMAGE, *OUT], {"axis": 1}),
    "QLinearWhere": ([IMAGE > 99, IMAGE, *IN, OTHER, *OUT, *OUT], {}),
    "QGemm": ([ROWS, *IN, I8(WEIGHTS).T, *COLUMNS, np.int32(range(7)), *OUT], {"transB": 1, "alpha": 2.0}),
    "MatMulIntegerToFloat": ([ROWS, I8(WEIGHTS), IN[0], COLUMNS[0], IN[1], COLUMNS[1], randn(7)], {}),
    "DynamicQuantizeMatMul": ([randn(3, 6), I8(WEIGHTS), *COLUMNS, randn(7)], {}),
    "MatMulNBits": (
        [randn(3, 40), integers((7, 3, 8), U8), randn(21), integers((14,), U8)],
        {"K": 40, "N": 7, "bits": 4, "block_size": 16},
    ),
}


@pytest.mark.parametrize("name", EXTENSIONS)
def test_an_operator_of_onnx_runtimes_quantiser_is_within_a_step_of_its_own(name):
    b, (inputs, attrs) = Builder(), EXTENSIONS[name]
    fed = next(x for x in inputs if isinstance(x, np.ndarray))
    names = [b.input(x) if x is fed else x for x in inputs]
    model = b.model(b.node(name, *names, domain="com.microsoft", **attrs))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (ours,), (theirs,) = run_model(model, b.feeds), run_onnxruntime(model, b.feeds)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours.astype(F), theirs, rtol=1e-5, atol=1 if ours.dtype == U8 else 1e-4)


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        ([[1.0, 2.0, 3.0]], {}, "does not broadcast"),
        ([F(1), I8(0)], {"output_dtype": 2}, "zero point is int8"),
        ([[[1.0, 2.0]] * 2], {"block_size": 1}, "must be"),
        ([[[1.0, 2.0]] * 2], {}, "do not fit"),
    ],
)
def test_scales_that_do_not_fit_are_an_error(inputs, attrs, message):
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(one_node("QuantizeLinear", randn(2, 4), *inputs, **attrs)[0])
