"""bfloat16 and bytes: the instructions that each device gets for them, and their results."""

import os
from dataclasses import replace

import numpy as np
import pytest
from gpu_runner import A100, H100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match
from quantised_models import integers
from spaces.gpu.gpu_workloads import CONTRACTIONS, kernel_for, sampled_jobs
from spaces.workloads import scheduled

import tilewright as tw
from tilewright import te
from tilewright.backends import candidates, compile_kernel
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel
from tilewright.ops.quantisation import integer_conv, integer_matmul
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

COUNT = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "2"))
RDNA3 = replace(parse_target("rocm -mcpu=gfx1100"), warp=64)  # as wide as the shim's
CHANNELS_LAST = Layout(((0, 1), (2, 1), (3, 1), (1, 1)))


@pytest.mark.parametrize(
    ("name", "gpu", "instruction"),
    [
        ("3x3 with an epilogue", A100, "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("left transposed", H100, ".f32.bf16.bf16"),
        ("dense", T4, None),
        ("odd matmul", M1, None),
        ("grouped", OPENCL, None),
    ],
)
def test_bfloat16_candidates_are_right(name, gpu, instruction):
    jobs = sampled_jobs(kernel_for(gpu, *CONTRACTIONS[name], half="bfloat16"), gpu, COUNT, name)
    assert_jobs_match(jobs)
    for job in jobs:
        assert instruction in job.code.source("ptx") if instruction else "mma" not in job.code.source()


def byte_matmul(types, rows=37, depth=208, columns=40, constant=True):
    a, b = te.placeholder((rows, depth), types[0], "a"), te.placeholder((depth, columns), types[1], "b")
    return Kernel((a, b), (integer_matmul(a, b),), constants=frozenset([b] if constant else []))


def byte_conv(types, channels=32):
    x, w = (
        te.placeholder((1, channels, 9, 7), types[0], "x"),
        te.placeholder((24, channels, 3, 3), types[1], "w"),
    )
    y = integer_conv(x, w, fill=93, pads=1)
    return Kernel((x, w), (y,), {x: CHANNELS_LAST, y: CHANNELS_LAST}, frozenset([w]))


def over_the_whole_range(jobs):
    for job in jobs:
        job.arrays = [integers(array.shape, array.dtype) for array in job.arrays]
        job.inputs = [job.plan.layout(t).pack(x) for t, x in zip(job.plan.kernel.inputs, job.arrays)]
    return jobs


@pytest.mark.parametrize(
    ("kernel", "gpu", "instruction"),
    [
        (byte_matmul(("uint8", "int8")), A100, "m16n8k32.row.col.s32.u8.s8.s32"),
        (byte_matmul(("int8", "uint8"), depth=77, constant=False), H100, "m16n8k32.row.col.s32.s8.u8.s32"),
        (byte_conv(("uint8", "int8")), T4, "m8n8k16.row.col.s32.u8.s8.s32"),
        (byte_conv(("int8", "int8"), 3), A100, "m16n8k32.row.col.s32.s8.s8.s32"),
        (byte_conv(("int8", "int8")), VEGA, "v_dot4_i32_i8"),
        (byte_matmul(("uint8", "int8"), depth=77, constant=False), RDNA3, "v_dot4_i32_iu8"),
        (byte_matmul(("uint8", "int8")), VEGA, ""),
        (byte_conv(("uint8", "int8")), M1, ""),
        (byte_matmul(("int8", "int8"), 9, 48, 16), OPENCL, ""),
    ],
)
def test_products_of_bytes_are_exact(kernel, gpu, instruction):
    jobs = over_the_whole_range(sampled_jobs(kernel, gpu, COUNT, instruction))
    assert_jobs_match(jobs)
    if instruction:
        assert instruction in compile_kernel(jobs[0].plan, gpu).source("ptx" if gpu.capability else "asm")


def test_a_product_too_narrow_to_fill_tensor_cores_may_take_dp4a():
    kernel = byte_matmul(("uint8", "int8"), columns=8)
    choices = next(x.choices for x in candidates(kernel, A100) if x.choices["instruction"] == "dp4a")
    (job,) = over_the_whole_range(
        [Job(scheduled(kernel, A100, choices).plan, A100, np.random.default_rng(0))]
    )
    assert_jobs_match([job])
    assert "dp4a.u32.s32" in job.code.source("ptx")


@pytest.mark.parametrize("gpu", [T4, A100], ids=["sm_75", "sm_80"])
def test_the_default_large_product_of_bytes_does_not_spill(gpu):
    kernel = byte_matmul(("uint8", "int8"), 2048, 2048, 2048)
    assert not compile_kernel(
        scheduled(kernel, gpu, candidates(kernel, gpu)[0].choices).plan, gpu
    ).spilled_bytes


@pytest.mark.parametrize("arch", ["gfx803", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1151", "gfx1201"])
def test_each_amd_chip_is_given_only_a_dot_product_that_clang_knows_it_to_have(arch):
    gpu, kernel = parse_target(f"rocm -mcpu={arch}"), byte_matmul(("int8", "int8"), 8, 16, 8)
    plan = scheduled(kernel, gpu, candidates(kernel, gpu)[0].choices).plan
    assert ("v_dot4" in compile_kernel(plan, gpu).source("asm")) == (arch != "gfx803")


def by_hand(instruction, types=("uint8", "int8")):
    s = tw.Schedule(byte_matmul(types, 5, 30, 20, constant=False))
    (stage,) = s.stages()
    i, j, k = s.loops(stage)
    (j, lane), (k, word) = s.split(stage, j, 1), s.split(stage, k, 4, "mask")
    s.reorder(stage, i, j, k, word, lane)
    s.vectorize(stage, lane)
    s.tensorize(stage, word, instruction)
    return s


def test_a_dot_product_by_hand_is_exact_with_a_tail():
    (job,) = over_the_whole_range([Job(by_hand("dp4a").plan, T4, np.random.default_rng(0))])
    assert_jobs_match([job])
    assert "dp4a.u32.s32" in job.code.source("ptx")


@pytest.mark.parametrize(
    ("instruction", "target", "reason"),
    [("dp4a", VEGA, "another GPU's"), ("sdot4", VEGA, r"sums int32\(int8\)"), ("dp4a", "cpu", "a GPU's")],
)
def test_a_dot_product_is_refused_where_it_cannot_run(instruction, target, reason):
    with pytest.raises(tw.ScheduleError, match=reason):
        tw.build(by_hand(instruction), target=target)
