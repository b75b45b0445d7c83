"""Matrix instructions, by hand."""

import numpy as np
import pytest
from gpu_runner import A100, H100, M1, T4, Job, assert_jobs_match
from kernel_runner import assert_matches_interpreter

import tilewright as tw
from tilewright import ops, te
from tilewright.backends import automatic
from tilewright.ir.choose import Chooser


def by_hand(
    instruction="mma.sync", dtype="float16", rows=32, pad=True, shared=True, swizzle=0, transposed=False
):
    a = te.placeholder((45, 37) if transposed else (37, 45), dtype, "a")
    b = te.placeholder((21, 45) if transposed else (45, 21), dtype, "b")
    s = tw.Schedule([a, b, c := ops.batch_matmul(a, b, transpose_a=transposed, transpose_b=transposed)])
    left, right, product = s.as_matmul(c, ["i"], ["j"], (rows, 16, 16 if pad else 1))
    s.compute_inline(product)
    down, across, m, n = s.tile(c, "m", "n", rows, 16)
    steps, k = s.split(c, "k", 16)
    s.bind(c, down, "block.x")
    s.bind(c, across, "thread.y")
    s.reorder(c, steps, m, n, k)
    s.tensorize(c, m, instruction)
    for operand in (left, right) if shared else ():
        s.compute_at(operand, c, steps)
        s.bind(operand, s.split(operand, s.loops(operand)[-1], 32)[1], "thread.x")
        if transposed:
            s.set_layout(operand, tw.Layout(((0, 1), (2, 1), (1, 1))))
        if swizzle:
            s.swizzle(operand, swizzle)
    return s


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "shape"), [(T4, "m16n8k8"), (A100, "m16n8k16")])
@pytest.mark.parametrize("transposed", [False, True])
def test_any_shape_runs_on_tensor_cores_by_padding(gpu, shape, transposed):
    job = Job(by_hand(transposed=transposed, swizzle=32 * transposed).plan, gpu, np.random.default_rng(0))
    assert_jobs_match([job])
    assert f"mma.sync.aligned.{shape}" in job.code.source("ptx")


@pytest.mark.parametrize(
    ("options", "target", "reason"),
    [
        ({"dtype": "float32"}, T4, "32-bit sums of float16, bfloat16, uint8 or int8 products"),
        ({"rows": 24}, T4, "multiples of 16, 16 and 16 steps"),
        ({"pad": False}, T4, "cannot skip a tail"),
        ({"shared": False}, T4, "from shared memory"),
        ({}, M1, "lacks mma.sync. It has: no matrix instruction"),
        ({"instruction": "wgmma", "rows": 64}, A100, "lacks wgmma. It has: mma.sync"),
        ({"instruction": "wgmma", "rows": 64}, H100, "swizzled"),
    ],
)
def test_misuse_is_refused_with_the_way_out(options, target, reason):
    with pytest.raises(tw.ScheduleError, match=reason):
        tw.build(by_hand(**options), target=target)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("copies", [1, 3])
def test_wgmma_never_reads_a_copy_that_is_being_filled(copies, transposed):
    a, b = (
        te.placeholder((192, 64) if transposed else (64, 192), "float16"),
        te.placeholder((192, 64), "float16"),
    )
    c = ops.batch_matmul(a, b, transpose_a=transposed)
    choices = {"instruction": "wgmma", "depth": 32, "slices": 1, "parts": 1, "copies": 3}
    automatic(s := tw.Schedule([a, b, c]), H100, Chooser(choices))
    s.double_buffer("batch_matmul.right", copies)
    assert_jobs_match([job := Job(s.plan, H100, np.random.default_rng(0))])
    assert ("wait_group.sync.aligned 1" in job.code.source()) == (copies == 3)


def test_a_restated_convolution_is_right_on_a_cpu_too():
    x, w = te.placeholder((2, 3, 9, 7), name="x"), te.placeholder((5, 3, 3, 3), name="w")
    s = tw.Schedule([x, w, y := ops.conv(x, w, pads=1, strides=2)])
    batch, channel, *image = s.loops(y)[:4]
    s.as_matmul(y, [batch, *image], [channel], (8, 4, 16))
    assert_matches_interpreter(s.plan, np.random.default_rng(0))
