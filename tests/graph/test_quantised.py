"""Quantised models run on integer kernels, and each layer is within a step of its exact answer."""

import re

import numpy as np
import pytest
from back_ends import run_on
from compiling import calls_of
from host_targets import TARGETS
from onnx_builder import Builder, check_model, randn, run_model
from quantised_models import Network, convolved, integers, network, saturated

import tilewright as tw
from tilewright import te
from tilewright.select.records import read_records
from tilewright.target import parse_target


def run(n, layers, target):
    names = [layer.name for layer in layers]
    return dict(zip(names, run_model(n.model(*names), n.feeds, target=target)))


def assert_layers_are_right(n, found):
    for layer, steps in n.answers.items():
        exact, got = steps(found), found[layer.name]
        assert len(np.unique(got)) > 4
        wrong = got != saturated(exact, layer.zero)
        assert np.abs(exact[wrong] % 1 - 0.5).max(initial=0) < 1e-3  # only what is all but a tie
        assert np.abs(got.astype(int) - saturated(exact, layer.zero)).max() <= 1


def steps_of(model, chip):
    return calls_of(model, parse_target(f"llvm -mcpu={chip}", threads=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "most_weight"),
    [("cpu", np.int8, None), *((target, np.uint8, None) for target in TARGETS)]
    + [(target, np.uint8, 64) for target in TARGETS[1:2]],
)
def test_a_full_range_network_is_right_layer_by_layer(target, dtype, most_weight):
    n = network(dtype, most_weight)
    found = run(n, list(n.answers), target)
    assert_layers_are_right(n, found | n.feeds)
    # With the others unseen, layers fuse and their images get borders.
    seen = [list(n.answers)[position] for position in (3, 5, 7)]
    for name, fused in run(n, seen, target).items():
        assert np.abs(fused.astype(int) - found[name]).max() <= 1
        assert (fused != found[name]).mean() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("opencl", np.int8), ("cuda", np.int8), ("rocm", np.uint8)])
def test_a_quantised_layer_is_right_on_a_gpu(kind, dtype, tmp_path):
    n = Network(dtype)
    y = n.conv(n.start(1, 9, 7, 5), (24, 9, 3, 3), pad=1, relu=True)
    (found,) = run_on(kind, n.model(y.name), n.feeds, None, tmp_path)
    assert_layers_are_right(n, {y.name: found} | n.feeds)


def test_one_quantised_layer_serves_any_batch_and_image():
    n = Network(np.uint8)
    n.conv(n.start(1, 3, 5, 7, dims=["n", 3, "h", "w"]), (16, 3, 3, 3), stride=2, pad=1)
    model = tw.compile(n.model(*(layer.name for layer in n.answers)))
    for shape in ((1, 3, 5, 7), (3, 3, 30, 19)):
        feeds = dict.fromkeys(n.feeds, integers(shape, np.uint8))
        assert_layers_are_right(n, model.run(feeds) | feeds)


@pytest.mark.parametrize(
    ("chip", "most_weight", "instruction"),
    [
        ("cascadelake", None, r"vpdpbusd\s.*zmm"),
        ("alderlake", None, r"vpdpbusd\s.*ymm"),
        ("skylake-avx512", 64, r"vpmaddubsw\s.*zmm"),
        ("skylake-avx512", None, r"vpmaddwd\s.*zmm"),
        ("haswell", 64, r"vpmaddubsw\s.*ymm"),
        ("haswell", 65, r"vpmaddwd\s.*ymm"),
        ("x86-64", 64, r"\spmaddwd"),
        ("neoverse-n1", None, r"sdot"),
    ],
)
def test_a_convolution_uses_the_best_instruction_that_is_exact(chip, most_weight, instruction):
    n = Network(np.uint8, most_weight)
    y = n.conv(n.start(1, 3, 3, 3), (16, 3, 3, 3), pad=1)
    (text,) = [
        step.kernel.code.source("asm") for step in steps_of(n.model(y.name), chip) if step.group.anchor
    ]
    assert re.search(instruction, text)
    assert ("vpmaddubsw" in text) == ("vpmaddubsw" in instruction)


def test_a_residual_block_stores_only_bytes():
    n = Network(np.uint8)
    x = n.conv(n.start(1, 16, 2, 2), (16, 16, 1, 1))
    y = n.add(n.conv(x, (16, 16, 1, 1)), n.conv(n.add(n.conv(x, (16, 16, 1, 1)), x), (16, 16, 1, 1)))
    groups = [step.group for step in steps_of(n.model(y.name), "cascadelake")]
    assert [group.output.dtype for group in groups] == ["uint8"] * 6  # two are the copies at the ends


def test_branches_are_joined_as_bytes():
    n = Network(np.uint8)
    x = n.start(1, 16, 3, 2)
    y = n.concat(n.conv(x, (16, 16, 1, 1)), x, n.conv(x, (5, 16, 1, 1)))
    assert {step.group.output.dtype for step in steps_of(n.model(y.name), "cascadelake")} == {"uint8"}
    found = run(n, list(n.answers), "cpu")
    assert_layers_are_right(n, found | n.feeds)
    np.testing.assert_array_equal(run(n, [y], "cpu")[y.name], found[y.name])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("channels", "window", "pad"), [(3, 7, 3), (1, 5, 0)])
def test_a_first_layer_sums_along_its_rows_with_no_interleaved_copy(target, channels, window, pad):
    n = Network(np.uint8)
    y = n.conv(n.start(2, channels, 9, 11), (20, channels, window, window), stride=2, pad=pad)
    (conv,) = [step.group.anchor for step in steps_of(n.model(y.name), "cascadelake") if step.group.anchor]
    assert (conv.inputs[0].shape[1], conv.inputs[1].shape[-1]) == (channels, 8)
    assert_layers_are_right(n, run(n, [y], target) | n.feeds)


def test_an_epilogue_neither_divides_nor_makes_bytes_that_it_does_not_store():
    n = Network(np.uint8)
    x = n.conv(n.start(1, 16, 2, 2), (16, 16, 1, 1))
    y = n.add(n.conv(x, (16, 16, 1, 1)), x)
    operators = [
        node.op.__name__ for step in steps_of(n.model(y.name), "cascadelake") for node in step.group.nodes
    ]
    assert "div" not in operators
    assert (operators.count("quantise"), operators.count("whole_steps")) == (2, 1)


def test_the_byte_multiply_is_refused_for_weights_that_might_saturate():
    a, b, k = te.placeholder((4,), "uint8"), te.placeholder((4, 8), "int8"), te.reduce_axis(4, "k")
    c = te.compute((8,), lambda j: te.sum(a[k].astype("int32") * b[k, j].astype("int32"), k), "c")
    s = tw.Schedule([a, b, c])
    s.reorder(c, "k", "j")
    s.vectorize(c, "j")
    with pytest.raises(tw.ScheduleError, match="would saturate"):
        s.tensorize(c, "k", "vpmaddubsw")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "inputs", "weights"), [("cpu", np.int8, np.uint8), *((x, np.uint8, np.int8) for x in TARGETS)]
)
def test_integer_products_of_constant_weights_are_exact(target, inputs, weights):
    b, zero = Builder(), inputs(11)
    a, w, zeros = integers((2, 5, 67), inputs), integers((67, 19), weights), integers((19,), weights)
    x, filters = integers((1, 6, 5, 4), inputs), integers((19, 6, 3, 3), weights)
    middle, image, unknown = weights(128 * (weights is np.uint8)), b.input(x), b.input(zero)
    sums = convolved(x.astype(int) - 11, filters.astype(int) - middle, pad=1)
    expected = {
        b.node("MatMulInteger", b.input(a), w, unknown, zeros): (a.astype(int) - 11)
        @ (w.astype(int) - zeros),
        b.node("ConvInteger", image, filters, zero, middle, pads=[1] * 4): sums,
        b.node("ConvInteger", image, filters, unknown, middle, pads=[1] * 4): sums,
        b.node("ConvInteger", image, filters, unknown, middle): sums[..., 1:-1, 1:-1],
    }
    for got, want in zip(run_model(b.model(*expected), b.feeds, target=target), expected.values()):
        np.testing.assert_array_equal(got, want.astype(np.int32), strict=True)


def test_scales_along_the_summed_axis_are_not_taken_for_those_of_the_outputs():
    b = Builder()
    x = b.node("DequantizeLinear", b.input(integers((3, 8), np.uint8)), np.float32(0.1), np.uint8(100))
    w = b.node("DequantizeLinear", integers((8, 8), np.int8), np.abs(randn(8)), axis=0)
    check_model(b.model(b.node("MatMul", x, w)), b.feeds, atol=1e-2)


def test_a_negative_scale_turns_a_maximum_around():
    b = Builder()
    x = b.node("DequantizeLinear", b.input(integers((1, 2, 5, 5), np.int8)), np.float32(-0.5))
    check_model(b.model(b.node("MaxPool", x, kernel_shape=[2, 2])), b.feeds)


def test_tuning_accepts_requantised_results(tmp_path):
    n, records = Network(np.uint8), tmp_path / "records.jsonl"
    x = n.start(1, 16, 24, 24)
    model = n.model(n.add(n.conv(x, (16, 16, 1, 1)), x).name)
    tw.tune(model, records=records, trials=2, quiet=True)
    assert "integer_conv" in records.read_text()
    assert not any(record.failure for record in read_records(records))
