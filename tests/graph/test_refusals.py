"""Fusion says why each kernel's result is stored."""

import numpy as np
import pytest
from onnx_builder import Builder, randn

from tilewright.frontend import import_model
from tilewright.graph.fusion import fuse
from tilewright.graph.partition import partition
from tilewright.graph.refusals import Refusal


def product(b, x):
    return b.node("MatMul", x, randn(8, 8))


def chain(b, x, length):
    for _ in range(length):
        x = b.node("Sin", x)
    return x


def forked(b, x):
    return [b.node("Sin", x), b.node("Cos", x)]


CASES = {
    "an output": (Refusal.RESULT, lambda b, x: [b.node("Relu", product(b, x))]),
    "two products": (Refusal.MAIN_READER, lambda b, x: [product(b, product(b, x))]),
    "before a product": (Refusal.MAIN_READER, lambda b, x: [product(b, b.node("Sin", x))]),
    "a residual": (
        Refusal.TAKEN,
        lambda b, x: [b.node("Add", product(b, x), product(b, b.input(randn(8, 8))))],
    ),
    "a softmax": (Refusal.UNALIGNED, lambda b, x: [b.node("Softmax", product(b, x))]),
    "a fork": (Refusal.SHARED, lambda b, x: forked(b, b.node("Exp", x))),
    "a fork after a product": (Refusal.SHARED, lambda b, x: forked(b, product(b, x))),
    "a broadcast": (Refusal.BROADCAST, lambda b, x: [b.node("Add", b.node("Sin", x), randn(3, 8, 8))]),
    "a scan": (Refusal.PROCEDURE, lambda b, x: [b.node("CumSum", b.node("Sin", x), np.int64(1))]),
    "a long chain": (Refusal.NODES, lambda b, x: [chain(b, x, 30)]),
    "a long epilogue": (Refusal.NODES, lambda b, x: [chain(b, product(b, x), 30)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_kernel_ends_for_the_right_reason(case):
    b, (refusal, build) = Builder(), CASES[case]
    parts = partition(import_model(b.model(*build(b, b.input(randn(8, 8))))))
    assert (parts.refusals[0], parts.refusals[-1]) == (refusal, Refusal.RESULT)
    assert len(parts.refusals) == len(parts.groups)


def test_a_limit_on_inputs_is_named_and_asking_changes_nothing():
    b = Builder()
    graph = import_model(b.model(b.node("Add", product(b, b.input(randn(8, 8))), b.input(randn(8, 8)))))
    groups = fuse(graph, 2, refusals := {})
    assert [refusals[group.output] for group in groups] == [Refusal.INPUTS, Refusal.RESULT]
    assert [group.nodes for group in groups] == [group.nodes for group in fuse(graph, 2)]
