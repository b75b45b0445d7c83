"""Whole models for GPUs: precision, limits, and what the vendors' compilers make of them."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import calls_of
from fake_drivers import fake_driver
from onnx_builder import Builder, randn, run_onnxruntime
from small_models import assert_right, classifier
from spaces.gpu.gpu_workloads import residual

import tilewright as tw
from tilewright import ops, te
from tilewright.codegen.gpu import toolchain
from tilewright.driver import compile_program
from tilewright.options import Options
from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def relative_error(compiled, model, feeds):
    (got,), (want,) = compiled.run(feeds).values(), run_onnxruntime(model, feeds)
    assert got.dtype == want.dtype
    return np.abs(got - want).max() / np.abs(want).max()


@pytest.mark.parametrize("kind", ["cuda", "metal"])
def test_float16_is_close_and_never_the_default(kind):
    model = residual()
    feeds = {model.graph.input[0].name: randn(2, 8, 9, 9)}
    with fake_driver(kind):
        assert relative_error(tw.compile(model, target=kind), model, feeds) < 1e-5
        assert 1e-5 < relative_error(tw.compile(model, target=kind, precision="float16"), model, feeds) < 3e-3


def test_bfloat16_holds_what_float16_cannot():
    model = residual()
    feeds = {model.graph.input[0].name: randn(2, 8, 9, 9) * np.float32(1e6)}
    with fake_driver("cuda"):
        assert (
            1e-4 < relative_error(tw.compile(model, target="cuda", precision="bfloat16"), model, feeds) < 2e-2
        )


def test_float16_leaves_alone_weights_that_it_cannot_hold():
    b = Builder()
    x = b.node("MatMul", b.input(randn(16, 16)), randn(16, 16) * np.float32(1e6))
    model, feeds = b.model(b.node("Relu", x)), b.feeds
    assert relative_error(tw.compile(model, target="opencl", precision="float16"), model, feeds) < 1e-5


def test_float16_keeps_a_fully_masked_row_finite():
    b, mask = Builder(), np.triu(np.full((16, 16), np.finfo(np.float32).min))
    scores = b.node("Add", b.node("MatMul", b.input(randn(16, 8)), randn(8, 16)), b.input(mask))
    model = b.model(b.node("MatMul", b.node("Softmax", scores), randn(16, 8)))
    assert relative_error(tw.compile(model, target="opencl", precision="float16"), model, b.feeds) < 5e-3


def test_attention_with_dynamic_shapes_keeps_its_tensor_cores():
    n, m = te.symbol("n"), te.symbol("m")
    q, k = te.placeholder((n, 12, m, 64), "float16"), te.placeholder((n, 12, 64, m), "float16")
    assert "mma" in tw.build([q, k, ops.matmul(q, k)], target="nvidia/nvidia-h100").source()


def test_rows_that_fall_as_a_size_grows_still_get_tiles():
    n = te.symbol("n")
    skipped, a, b = te.placeholder((n,)), te.placeholder((40, 16)), te.placeholder((16, 24))
    c = ops.matmul(te.compute((40 - n, 16), lambda i, k: a[i + n, k]), b)
    x, y = randn(40, 16), randn(16, 24)
    np.testing.assert_allclose(
        tw.build([skipped, a, b, c], target="opencl")(randn(7), x, y), x[7:] @ y, atol=1e-4
    )


def test_float16_convolutions_use_tensor_cores_with_no_spills():
    steps = calls_of(residual(64, 28), parse_target("nvidia/nvidia-t4"), Options(precision="float16"))
    wide = [step.kernel.code for step in steps if step.group.anchor][:2]
    assert all("mma.sync" in code.source("ptx") and not code.spilled_bytes for code in wide)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"precision": "half"}, "one of 'float32', 'float16'"),
        ({"precision": "int16", "target": "opencl"}, "which has: float32, float16"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(options, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.compile(classifier()[0], **options)


@pytest.mark.parametrize("arch", ["gfx803", "gfx906", "gfx90a", "gfx942", "gfx1100"])
def test_a_model_builds_to_code_objects(arch):
    program = compile_program(classifier()[0], parse_target(f"rocm -mcpu={arch}"))
    assert all(kernel.image[:4] == b"\x7fELF" and arch.encode() in kernel.image for kernel in program.kernels)


def test_a_wide_concatenation_stays_within_metals_buffers():
    b = Builder()
    model, feeds = b.model(b.node("Concat", *(b.input(randn(2, n + 1)) for n in range(70)), axis=1)), b.feeds
    with fake_driver("metal"):
        assert_right(tw.compile(model, target="metal"), model, feeds)


def test_a_kernel_that_spills_takes_the_next_candidate(monkeypatch):
    a, b = te.placeholder((64, 64)), te.placeholder((64, 64))
    favourite = tw.build(tensors := [a, b, ops.matmul(a, b)], target="nvidia/nvidia-t4").source()
    real = toolchain.compile_source

    def spilling(text, *arguments):
        return replace(real(text, *arguments), spilled_bytes=8 * (text in favourite))

    monkeypatch.setattr(toolchain, "compile_source", spilling)
    assert tw.build(tensors, target="nvidia/nvidia-t4").source() != favourite
