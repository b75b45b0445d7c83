"""Fusion says why each kernel's result is stored."""

import numpy as np
import pytest
from compiling import partitioned
from onnx_builder import Builder, randn

from tilewright.frontend.onnx import import_model
from tilewright.graph.fusion import FusionRefusal, fuse


def product(b, x):
    return b.node("MatMul", x, randn(8, 8))


def chain(b, x, length):
    for _ in range(length):
        x = b.node("Sin", x)
    return x


def forked(b, x):
    return [b.node("Sin", x), b.node("Cos", x)]


CASES = {
    "an output": (FusionRefusal.RESULT, lambda b, x: [b.node("Relu", product(b, x))]),
    "two products": (FusionRefusal.MAIN_READER, lambda b, x: [product(b, product(b, x))]),
    "before a product": (FusionRefusal.MAIN_READER, lambda b, x: [product(b, b.node("Sin", x))]),
    "a residual": (
        FusionRefusal.TAKEN,
        lambda b, x: [b.node("Add", product(b, x), product(b, b.input(randn(8, 8))))],
    ),
    "a softmax": (FusionRefusal.UNALIGNED, lambda b, x: [b.node("Softmax", product(b, x))]),
    "a fork": (FusionRefusal.SHARED, lambda b, x: forked(b, b.node("Exp", x))),
    "a fork after a product": (FusionRefusal.SHARED, lambda b, x: forked(b, product(b, x))),
    "a broadcast": (FusionRefusal.BROADCAST, lambda b, x: [b.node("Add", b.node("Sin", x), randn(3, 8, 8))]),
    "a scan": (FusionRefusal.PROCEDURE, lambda b, x: [b.node("CumSum", b.node("Sin", x), np.int64(1))]),
    "a long chain": (FusionRefusal.NODES, lambda b, x: [chain(b, x, 30)]),
    "a long epilogue": (FusionRefusal.NODES, lambda b, x: [chain(b, product(b, x), 30)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_kernel_ends_for_the_right_reason(case):
    b, (refusal, build) = Builder(), CASES[case]
    parts = partitioned(b.model(*build(b, b.input(randn(8, 8)))))
    assert (parts.refusals[0], parts.refusals[-1]) == (refusal, FusionRefusal.RESULT)
    assert len(parts.refusals) == len(parts.groups)


def test_a_limit_on_inputs_is_named_and_asking_changes_nothing():
    b = Builder()
    graph = import_model(b.model(b.node("Add", product(b, b.input(randn(8, 8))), b.input(randn(8, 8)))))
    groups = fuse(graph, 2, refusals := {})
    assert [refusals[group.output] for group in groups] == [FusionRefusal.INPUTS, FusionRefusal.RESULT]
    assert [group.nodes for group in groups] == [group.nodes for group in fuse(graph, 2)]
