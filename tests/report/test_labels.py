"""Every kernel is called what it is."""

import numpy as np
import pytest
from compiling import partitioned
from graph.test_attention import attention, gated, softmax, written_out
from onnx_builder import Builder, randn
from spaces.workloads import bottleneck

from tilewright.report.findings import kind_of, shapes_of
from tilewright.report.plots import operation_unit


def labels(model):
    parts = partitioned(model, "llvm -mcpu=haswell -num-cores=1")
    checks = {check.failed for check in parts.graph.checks}
    return {kind_of(group, checks): shapes_of(group, {}) for group in parts.groups}


def test_a_convolution_that_is_fused_with_a_depthwise_one_is_no_attention():
    found = labels(bottleneck((1, 16, 64, 64), (64, 16, 1, 1), pads=[1] * 4))
    assert set(found) == {"copy", "conv + depthwise conv"}


@pytest.mark.parametrize(
    ("between", "kind"), [(softmax, "attention"), (written_out, "attention"), (gated, "matmul + matmul")]
)
def test_two_matmuls_are_an_attention_only_around_a_softmax(between, kind):
    b = Builder()
    assert set(labels(b.model(attention(b, between)[1]))) - {"copy"} == {kind}


CASES = {
    "a lookup": ({"gather", "check"}, lambda b, x: b.node("Relu", b.node("Gather", x, b.input([1, 0])))),
    "a stack": ({"concat"}, lambda b, x: b.node("Concat", x, b.input(randn(1, 3, 8)), axis=0)),
    "a join of rows": ({"concat"}, lambda b, x: b.node("Concat", x, b.node("Relu", x), axis=2)),
    "a join and a softmax": ({"softmax"}, lambda b, x: b.node("Softmax", b.node("Concat", x, x, axis=1))),
    "an outer sum": (
        {"elementwise"},
        lambda b, x: b.node("Add", b.input(randn(5, 1)), b.input(randn(1, 7))),
    ),
    "a truth value": ({"elementwise"}, lambda b, x: b.node("Less", b.input(randn()), b.input(randn()))),
    "a transpose": ({"copy"}, lambda b, x: b.node("Transpose", x)),
}


@pytest.mark.parametrize("name", CASES)
def test_other_kernels_are_named_after_their_main_work(name):
    b, (kinds, make) = Builder(), CASES[name]
    assert set(labels(b.model(make(b, b.input(randn(2 if name == "a lookup" else 1, 3, 8)))))) == kinds


def test_shapes_are_those_of_the_largest_inputs_and_none_is_guessed():
    b = Builder()
    scale = b.node("Slice", b.input(randn(2)), [0], [1])
    assert labels(b.model(b.node("Mul", b.input(randn(9)), scale))) == {"elementwise": "2, 9 → 9"}
    b = Builder()
    found = labels(b.model(b.node("NonZero", b.input(np.float32([0, 1, 2])))))
    assert any(shapes.endswith("→ 1\N{MULTIPLICATION SIGN}?") for shapes in found.values())


def test_operations_on_integers_are_no_flops():
    assert operation_unit(["float32", ""]) == "FLOP"
    assert operation_unit(["float32", "vpdpbusd"]) == operation_unit(["int32"]) == "OP"
