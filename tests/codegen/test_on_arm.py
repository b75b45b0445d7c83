"""Code for AArch64 keeps its sums in registers, and gives the right answers under qemu."""

import re

import numpy as np
import pytest
from back_ends import run_in_qemu
from compiling import calls_of
from onnx_builder import Builder, randn, run_model, run_onnxruntime
from quantised_models import network
from small_models import assert_close

from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def run_on_arm(model, feeds, like, folder, chip="neoverse-n1"):
    return run_in_qemu(model, feeds, like, folder, chip, "aarch64", chip)


def bottleneck_and_attention():
    b = Builder()
    x = b.node("Conv", b.input(randn(1, 3, 30, 26)), randn(16, 3, 3, 3) / 5, strides=[2, 2], pads=[1] * 4)
    x = b.node("Relu", b.node("Conv", x, randn(16, 16, 3, 3) / 12, randn(16), pads=[1] * 4))
    y = b.node("Relu", b.node("Conv", x, randn(96, 16, 1, 1) / 4))
    y = b.node("Relu", b.node("Conv", y, randn(96, 1, 3, 3) / 3, group=96, pads=[1] * 4))
    x = b.node("Add", b.node("Conv", y, randn(16, 96, 1, 1) / 10), x)
    tokens = b.node("Transpose", b.node("Reshape", x, [1, 16, -1]), perm=[0, 2, 1])
    q, k, v = (b.node("MatMul", tokens, randn(16, 16) / n) for n in (4, 5, 6))
    weights = b.node("Softmax", b.node("MatMul", q, b.node("Transpose", k, perm=[0, 2, 1])))
    return b.model(b.node("Gelu", b.node("MatMul", weights, v))), b.feeds


def test_convolutions_and_attention_are_right(tmp_path):
    model, feeds = bottleneck_and_attention()
    expected = run_onnxruntime(model, feeds)
    assert_close(run_on_arm(model, feeds, expected, tmp_path), expected)


@pytest.mark.parametrize("chip", ["neoverse-n1", "cortex-a72"])
def test_a_quantised_network_agrees_with_this_machine(tmp_path, chip):
    """Only the first has a dot product. A tie may round the other way where products and sums are fused."""
    n = network(np.uint8)
    model = n.model(*(list(n.answers)[position].name for position in (3, 5)))
    expected = run_model(model, n.feeds)
    for got, want in zip(run_on_arm(model, n.feeds, expected, tmp_path, chip), expected):
        assert np.abs(got.astype(int) - want).max() <= 1
        assert (got != want).mean() < 0.01


@pytest.mark.parametrize(("chip", "integer"), [("v1", False), ("n1", True)])
def test_the_main_loop_has_no_spill_and_multiplies_by_lanes(chip, integer):
    b, (operator, inputs, weights) = Builder(), ("ConvInteger", "i1", "i1") if integer else ("Conv", "f", "f")
    image, filters = b.input(np.ones((1, 64, 56, 56), inputs)), np.ones((128, 64, 3, 3), weights)
    model = b.model(b.node(operator, image, filters, strides=[2, 2], pads=[1] * 4))
    steps = calls_of(model, parse_target(f"llvm -mcpu=neoverse-{chip}", 2))
    (text,) = [step.kernel.code.source("asm") for step in steps if step.group.anchor]
    blocks = re.split(r"\n\.LBB|\n\tb\.\w+\t", text)
    loop = max(blocks, key=lambda block: len(re.findall(r"fmla|sdot", block)))
    assert len(re.findall(r"fmla|sdot", loop)) >= 64
    assert not re.search(r"q\d+, \[sp", loop)
    assert loop.count("ld1r") < 4  # of 24 loads
