"""On x86, a contraction takes subnormal numbers as 0. Nothing else does, and no caller sees the mode."""

import numpy as np
import pytest
from compiling import calls_of
from host_targets import TARGETS
from onnx_builder import Builder, randn, run_model

import tilewright as tw
from tilewright.target import parse_target

TINY = np.float32(1e-40)
FLUSHES = parse_target().is_slow_on_subnormals
CONTRACTIONS = {
    "matmul": ("MatMul", (70, 64), (64, 80)),
    "one row": ("MatMul", (1, 64), (64, 80)),
    "pointwise": ("Conv", (1, 32, 20, 20), (32, 32, 1, 1)),
    "winograd": ("Conv", (1, 32, 20, 20), (32, 32, 3, 3)),
}


def contraction(name, scale=1):
    op_type, shape, weights = CONTRACTIONS[name]
    b = Builder()
    return b, b.node(op_type, b.input(randn(*shape) * scale), randn(*weights))


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_subnormal_inputs_count_as_0_on_every_thread(name):
    b, y = contraction(name, TINY)
    (got,) = run_model(b.model(b.node("Relu", y)), b.feeds)
    assert (not got.any()) == FLUSHES and got.max() < 1e-37


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_an_exponential_in_the_epilogue_keeps_its_small_results(name, target):
    b, y = contraction(name, np.float32(1e-6))
    (got,) = run_model(b.model(b.node("Exp", b.node("Sub", y, np.float32(95)))), b.feeds, target=target)
    np.testing.assert_allclose(got, np.exp(-95.0), rtol=1e-3)


def test_other_inputs_and_small_scales_in_an_epilogue_keep_their_values():
    b, y = contraction("matmul")
    (sums,) = run_model(b.model(y), b.feeds)
    other = b.input(np.full_like(sums, TINY))
    for result, expected in (
        (b.node("Mul", y, TINY), sums * TINY),
        (b.node("Max", b.node("Min", y, np.float32(0)), TINY), np.full_like(sums, TINY)),
        (b.node("Mul", y, other), sums * TINY),
        (b.node("Add", y, b.node("Log", other)), sums + np.log(TINY)),
    ):
        np.testing.assert_allclose(run_model(b.model(result), b.feeds)[0], expected, rtol=1e-5, atol=3e-45)


def test_later_kernels_and_the_caller_keep_subnormals():
    b, y = contraction("matmul")
    large = np.full((512, 512), TINY)
    model = tw.compile(b.model(y, b.node("Mul", b.input(large), np.float32(2))), threads=2)
    for _ in range(200):  # so that the thread which the contraction started takes some of the work
        _, doubled = model.run(b.feeds).values()
        assert (doubled.view("int32") == 2 * TINY.view("int32")).all()
    assert (large * np.float32(2)).view("int32").min() == 2 * TINY.view("int32")


@pytest.mark.parametrize(("after", "switches"), [("Relu", False), ("Erf", False), ("Sigmoid", True)])
def test_only_an_epilogue_that_needs_them_switches_for_each_tile(after, switches):
    b, y = contraction("matmul")
    model = b.model(b.node(after, b.node("Add", y, randn(80))))
    x86, arm = (
        calls_of(model, parse_target(f"llvm -mcpu={name}"))[0].kernel.code.source("loops")
        for name in ("haswell", "neoverse-n1")
    )
    assert "flush subnormals" in x86 and ("keep subnormals" in x86) == switches
    assert "subnormals" not in arm
