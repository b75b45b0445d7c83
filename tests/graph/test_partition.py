"""Folding, fusion and layouts: each case has the kernels expected, and still the right answer."""

import numpy as np
import pytest
from compiling import partitioned
from onnx_builder import Builder, randn, run_model, run_onnxruntime
from small_models import assert_close

import tilewright as tw
from tilewright.graph.layouts import BLOCK, add_halos


@pytest.fixture
def b():
    return Builder()


def checked(b, *outputs):
    model = b.model(*outputs)
    assert_close(run_model(model, b.feeds), run_onnxruntime(model, b.feeds))
    return partitioned(model)


def kernels(b, *outputs):
    """The operators of each kernel, leaving out the copies that change a layout."""
    found = [" ".join(node.op.__name__ for node in group.nodes) for group in checked(b, *outputs).groups]
    return [kernel for kernel in found if kernel != "identity"]


def conv(b, x=None, size=1, *bias, **attrs):
    weights = randn(20, 20 // attrs.get("group", 1), size, size) / 5
    return b.node("Conv", x or b.input(randn(1, 20, 5, 7)), weights, *bias, pads=[size // 2] * 4, **attrs)


def batch_norm(b, x):
    scale, shift, mean, variance = randn(4, 20)
    return b.node("BatchNormalization", x, scale, shift, mean, np.abs(variance))


@pytest.mark.parametrize("group", [1, 5, 20])
def test_batch_norm_folds_into_the_weights(b, group):
    y = batch_norm(b, conv(b, None, 3, randn(20), group=group))
    assert kernels(b, b.node("Relu", y)) == ["conv add relu"]


def test_a_chain_of_scales_and_shifts_folds_on_either_side(b):
    y = b.node("Sub", randn(20, 1, 1), b.node("Div", conv(b), np.float32(4)))
    assert kernels(b, b.node("Mul", randn(1, 20, 1, 1), b.node("Sub", y, np.float32(1)))) == ["conv add"]


@pytest.mark.parametrize("shape", [(7,), (5, 1), (20, 1, 7), (2, 20, 1, 1), (1, 1, 20, 1, 1)])
def test_a_scale_that_is_not_by_channel_stays(b, shape):
    assert "mul" in " ".join(kernels(b, b.node("Mul", conv(b), randn(*shape))))


def test_dividing_by_a_convolution_is_not_a_scale(b):
    y = b.node("Add", conv(b), np.float32(100))
    assert kernels(b, b.node("Div", randn(20, 1, 1), y)) == ["conv add div"]


def test_shared_weights_are_not_changed_by_folding(b):
    x, weights = b.input(randn(1, 20, 5, 7)), b.constant(randn(20, 20, 1, 1))
    first, second = (b.node("Conv", x, weights, strides=[n, n]) for n in (1, 2))
    assert kernels(b, batch_norm(b, first), second) == ["conv add", "conv"]


def test_a_convolution_that_is_also_an_output_keeps_its_values(b):
    y = conv(b)
    assert kernels(b, y, batch_norm(b, y))[0] == "conv"


def test_a_residual_joins_the_branch_that_finishes_last(b):
    x = conv(b)
    y = b.node("Add", conv(b, x), conv(b, x, 3))
    assert kernels(b, b.node("Relu", y)) == ["conv", "conv", "conv add relu"]


def test_a_value_read_twice_inside_an_epilogue_is_not_stored(b):
    y = conv(b)
    assert kernels(b, b.node("Mul", y, b.node("Sigmoid", y))) == ["conv sigmoid mul"]


def test_a_value_with_readers_in_other_kernels_is_stored_once(b):
    y = b.node("Relu", conv(b))
    pooled = b.node("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    found = kernels(b, b.node("Add", conv(b, y, 3), y), pooled, b.node("Tanh", y))
    assert sorted(found) == ["conv add", "conv relu", "max_pool", "tanh"]


def test_an_output_in_the_middle_of_an_epilogue_ends_it(b):
    y = b.node("Relu", b.node("MatMul", b.input(randn(5, 7)), randn(7, 19)))
    assert kernels(b, b.node("Tanh", y), y) == ["matmul relu", "tanh"]


def test_decomposed_gelu_is_an_epilogue(b):
    y = b.node("Add", b.node("MatMul", b.input(randn(2, 5, 7)), randn(7, 19)), randn(19))
    gate = b.node("Add", b.node("Erf", b.node("Div", y, np.float32(2**0.5))), np.float32(1))
    assert kernels(b, b.node("Mul", b.node("Mul", y, gate), np.float32(0.5))) == [
        "matmul add mul erf add mul mul"
    ]


def test_decomposed_layer_norm_is_one_kernel(b):
    x = b.input(randn(2, 5, 67) + 30)
    centred = b.node("Sub", x, b.node("ReduceMean", x, [-1]))
    variance = b.node("ReduceMean", b.node("Pow", centred, np.float32(2)), [-1])
    y = b.node("Div", centred, b.node("Sqrt", b.node("Add", variance, np.float32(1e-5))))
    assert len(kernels(b, b.node("Add", b.node("Mul", y, randn(67)), randn(67)))) == 1


def test_a_matmul_reads_through_reshapes_and_transposes(b):
    heads = b.node("Reshape", b.input(randn(7, 24)), [7, 3, 8])
    scores = b.node("MatMul", *(b.node("Transpose", heads, perm=p) for p in ([1, 0, 2], [1, 2, 0])))
    assert kernels(b, scores) == ["reshape transpose transpose matmul"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size(b):
    y = b.node("MatMul", b.input(randn(3, 5)), randn(5, 7))
    for _ in range(40):
        y = b.node("Max", b.node("Neg", y), y)
    assert max(len(group.nodes) for group in checked(b, y).groups) <= 24


def test_kernels_that_differ_only_in_a_scalar_are_not_shared(b):
    x = b.input(randn(9))
    assert kernels(b, *(b.node("Mul", x, np.float32(n)) for n in (2, 3))) == ["mul", "mul"]


def test_an_index_computed_inside_a_fused_kernel_is_still_checked(b):
    ids = b.node("Add", b.input(np.array([0, 3, 8])), np.int64(1))
    y = b.node("MatMul", b.node("Gather", randn(10, 4), ids, name="lookup"), randn(4, 5))
    checked(b, y)
    with pytest.raises(tw.InputError, match="lookup"):
        tw.compile(b.model(y)).run({"x0": np.array([0, 9, 1])})


def test_channels_stay_blocked_between_convolutions(b):
    y = b.node("MaxPool", conv(b), kernel_shape=[2, 2])
    y = b.node("Resize", y, "", np.float32([1, 1, 2, 2]))
    parts = checked(b, conv(b, b.node("AveragePool", y, kernel_shape=[2, 2])))
    assert all((1, BLOCK) in parts.layouts[group.output].digits for group in parts.groups[:-1])
    assert not parts.layouts.keys() & {*parts.graph.inputs, *parts.graph.results}


def test_a_halo_is_wide_enough_for_every_reader_and_a_max_pool_ignores_it(b):
    y = b.node("Neg", b.node("Abs", conv(b)), name="shared")
    parts = checked(
        b,
        conv(b, y, 5, strides=[2, 2]),
        conv(b, y, 7),
        b.node("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4),
    )
    borders = {value.name: layout.border for value, layout in add_halos(parts.layouts, parts.groups).items()}
    assert borders[y] == ((0, 0), (0, 0), (3, 3), (3, 3))


def test_a_scale_that_would_overflow_the_weights_stays(b):
    y = conv(b, b.input(randn(1, 20, 5, 7) * np.float32(1e-30)))
    assert kernels(b, b.node("Mul", b.node("Mul", y, np.float32(1e30)), np.float32(1e20))) == ["conv mul mul"]
