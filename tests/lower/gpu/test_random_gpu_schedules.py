"""Random expressions under random legal schedules give the interpreter's answer, in every dialect."""

import functools
import os
import re
from random import Random

import numpy as np
import pytest
from gpu_runner import H100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match
from lower.random_kernels import KernelMaker, random_schedule

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_GPU_SEEDS", "16")))
GPUS = {"cuda": (H100, T4), "rocm": (VEGA,), "metal": (M1,), "opencl": (OPENCL,)}


@functools.lru_cache(64)  # finding a legal schedule is slow, and the last test looks at the same ones again
def case(seed, kind):
    random = Random(f"{kind} {seed}")
    maker, gpu = KernelMaker(random), random.choice(GPUS[kind])
    maker.dtype = maker.dtype if gpu.float64 else maker.dtype.replace("64", "32")
    s = random_schedule(maker.make(), random, gpu)
    return s, Job(s.plan, gpu, np.random.default_rng(seed), maker.sizes)


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("first", SEEDS[::8])
def test_schedule_keeps_the_result(kind, first):
    assert_jobs_match([case(seed, kind)[1] for seed in range(first, first + 8)])


def test_the_cases_cover_what_lowering_for_a_gpu_does():
    seen = set()
    for s, job in (case(seed, kind) for kind in ("cuda", "opencl") for seed in range(16)):
        seen |= set(re.findall(r"[\w.]+", f"{s} {job.code.function}"))
    primitives = {
        "s.set_scope",
        "s.double_buffer",
        "s.swizzle",
        "s.auto_unroll",
        "vthread",
        "block.x",
        "thread.y",
    }
    assert primitives | {"barrier", "ahead", "held", "parts", "cp.async.commit_group"} <= seen
