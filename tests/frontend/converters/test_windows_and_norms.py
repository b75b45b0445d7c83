import numpy as np
import pytest
from dynamic_shapes import check_dynamic_node
from onnx_builder import Builder, check_model, check_node, one_node, randn, run_onnxruntime

import tilewright as tw

X = randn(2, 4, 7, 10)
IMAGE, SIZES = ["n", 4, "h", "w"], {"n": (1, 2, 1), "h": (7, 4, 12), "w": (8, 9, 5)}


def row(*numbers):
    return np.float32([[numbers]])


def test_an_average_counts_declared_pads_but_never_the_overhang():
    attrs = {"kernel_shape": [3], "strides": [2], "pads": [1, 0], "ceil_mode": 1}
    check_node("AveragePool", row(3, 6, 9, 12, 15), **attrs, count_include_pad=1, expected=row(3, 9, 13.5))
    check_node("AveragePool", row(3, 6, 9, 12, 15), **attrs, expected=row(4.5, 9, 13.5))


def test_ceil_mode_adds_no_window_to_valid_padding():
    attrs = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    check_node("MaxPool", row(1, 2, 3), **attrs, expected=row(2))


def test_a_window_that_would_start_in_the_last_pad_is_dropped():
    attrs = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    check_node("MaxPool", row(-1, -2, -3), **attrs, expected=row(-1, -2))


@pytest.mark.parametrize(
    ("mode", "expected"), [("SAME_LOWER", row(10, 21, 32)), ("SAME_UPPER", row(21, 32, 3))]
)
def test_the_odd_pad_goes_where_the_mode_says(mode, expected):
    check_node("Conv", row(1, 2, 3), row(1, 10), auto_pad=mode, expected=expected)


def test_output_padding_extends_a_transposed_convolution_with_computed_values():
    attrs = {"strides": [2], "pads": [1, 1], "output_padding": [1]}
    check_node("ConvTranspose", row(1, 2), row(1, 10, 100), **attrs, expected=row(10, 102, 20, 200))
    check_node("ConvTranspose", X, randn(4, 3, 3, 4), group=2, strides=[2, 3], output_padding=[1, 2])


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_finds_the_first_maximum_and_never_the_padding(order):
    x = np.maximum(X, 0).astype("uint8")
    attrs = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "dilations": [1, 2]}
    model, feeds = one_node("MaxPool", x.astype("float32"), **attrs, storage_order=order, outputs=2)
    values, positions = run_onnxruntime(model, feeds)
    model, feeds = one_node("MaxPool", x, **attrs, storage_order=order, outputs=2)
    check_model(model, feeds, [values.astype("uint8"), positions])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "constants", "attrs"),
    [
        ("Conv", [randn(3, 4, 3, 4)], {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("Conv", [randn(4, 1, 1, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2], "group": 4}),
        ("ConvTranspose", [randn(4, 2, 3, 3)], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "outputs": 2}),
        ("LpPool", [], {"kernel_shape": [2, 3], "p": 3, "pads": [1, 0, 0, 1]}),
        ("GlobalLpPool", [], {"p": 1}),
        ("InstanceNormalization", [randn(4), -randn(4)], {}),
        ("GroupNormalization", [randn(4), -randn(4)], {"num_groups": 2}),
        ("MeanVarianceNormalization", [], {}),
        ("LpNormalization", [], {"axis": 2, "p": 1}),
        ("Hardmax", [], {"opset": 11, "axis": 2}),
        ("Softmax", [], {"opset": 11}),
    ],
)
def test_one_build_takes_images_of_any_size(op, constants, attrs):
    check_dynamic_node(op, [IMAGE], SIZES, *constants, **attrs)


def test_an_image_smaller_than_the_window_is_an_error():
    b = Builder()
    model = tw.compile(b.model(b.node("MaxPool", b.input(X, "x", IMAGE), kernel_shape=[3, 3])))
    with pytest.raises(tw.InputError, match="larger than the padded input"):
        model.run({"x": X[:, :, :2]})


def test_col2im_sums_overlapping_blocks():
    attrs = {"strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2]}
    check_node("Col2Im", randn(2, 12, 18), [5, 6], [3, 2], **attrs)


def test_a_large_mean_spoils_no_variance():
    x = randn(3, 64) + 1000
    centred = x - x.astype("float64").mean(1, keepdims=True)
    expected = (centred / centred.std(1, keepdims=True)).astype("float32")
    check_node("LayerNormalization", x, np.ones(64, "float32"), expected=expected, atol=1e-3)
    check_node("MeanVarianceNormalization", x, axes=[1], expected=expected, atol=1e-3)


def test_an_lp_norm_neither_overflows_nor_divides_by_zero():
    x = np.float32([[3e30, -4e30], [0, 0], [3e-30, 4e-30]])
    check_node("LpNormalization", x, expected=np.float32([[0.6, -0.8], [0, 0], [0.6, 0.8]]))


def test_batch_norm_of_each_position_in_opset_7():
    parameters = [randn(4, 7, 10) ** n for n in (1, 3, 5, 2)]
    check_node("BatchNormalization", X, *parameters, spatial=0, opset=7)


def test_masked_logits_weigh_nothing_and_large_ones_do_not_overflow():
    x = np.float32([[-np.inf] * 40 + [400, 400]])
    check_node("Softmax", x, expected=np.float32([[0] * 40 + [0.5, 0.5]]))


def test_a_confident_row_keeps_its_small_loss():
    expected = np.float32([[-2 * np.exp(-18), -18, -18], [-np.log(2), -np.log(2), -np.inf]])
    check_node("LogSoftmax", np.float32([[0, -18, -18], [5, 5, -np.inf]]), expected=expected, atol=0)


def test_a_spelt_out_log_of_exponentials_keeps_small_terms():
    b = Builder()
    x = b.input(np.float32([[0, -18], [-30, -31], [2, 1], [-np.inf, -np.inf]]))
    y = b.node("Log", b.node("ReduceSum", b.node("Exp", x), [1], keepdims=0))
    check_model(b.model(y), b.feeds, [np.logaddexp(*b.feeds[x].T)], atol=0)
