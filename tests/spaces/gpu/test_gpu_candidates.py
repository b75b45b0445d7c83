"""Every point of a GPU's spaces fits the device and gives the interpreter's answer."""

import math
import os
import re
from dataclasses import replace
from random import Random

import gpu_shim
import numpy as np
import pytest
from gpu_runner import A100, H100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match
from lower.random_kernels import KernelMaker
from spaces.gpu.gpu_workloads import CONTRACTIONS, OTHERS, kernel_for, sampled_jobs
from spaces.workloads import conv, scheduled

from tilewright import ops, te
from tilewright.backends import automatic, candidates, compile_kernel
from tilewright.ir.choose import Chooser
from tilewright.ir.stage import Kernel
from tilewright.lower import lower_for_gpu
from tilewright.schedule import Schedule

pytestmark = pytest.mark.slow

COUNT = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "2"))
SMALL = replace(OPENCL, max_threads=64, max_block=(64, 16, 4), shared_bytes=4096, max_grid=(65535,) * 3)


@pytest.mark.parametrize("name", [*CONTRACTIONS, *OTHERS])
def test_float32_candidates_are_right_in_every_dialect(name):
    kernel = kernel_for(M1, *(CONTRACTIONS | OTHERS)[name])
    jobs = [job for gpu in (A100, VEGA, M1, OPENCL) for job in sampled_jobs(kernel, gpu, COUNT, gpu.kind)]
    assert_jobs_match(jobs, tolerance=1e-4 if "winograd" in name else 1e-5)


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_float16_candidates_are_right_and_use_tensor_cores_where_there_are_any(name):
    for gpu in (T4, H100, VEGA):
        jobs = sampled_jobs(kernel_for(gpu, *CONTRACTIONS[name], half="float16"), gpu, 2 * COUNT, name)
        assert_jobs_match(jobs)
        assert all(("mma" in job.code.source()) == (gpu.kind == "cuda") for job in jobs)


@pytest.mark.parametrize("name", [*CONTRACTIONS, *OTHERS])
def test_no_candidate_exceeds_even_a_small_device(name):
    for gpu, half in ((SMALL, ""), (H100, "" if "winograd" in name else "float16")):
        kernel = kernel_for(gpu, *(CONTRACTIONS | OTHERS)[name], half=half)
        found = candidates(kernel, gpu)
        for candidate in Random(0).sample(found, min(len(found), 5 * COUNT)):
            launches = lower_for_gpu(scheduled(kernel, gpu, candidate.choices).plan, gpu).launches
            assert all(
                x.shared_bytes <= gpu.shared_bytes and math.prod(x.threads) <= gpu.max_threads
                for x in launches
            )


@pytest.mark.parametrize("first", range(0, 10 * COUNT, 10))
def test_any_kernel_has_a_space(first):
    jobs = []
    for random in map(Random, range(first, first + 10)):
        maker, gpu = KernelMaker(random), random.choice([T4, H100, VEGA, OPENCL])
        automatic(s := Schedule(maker.make()), gpu, Chooser(random=random))
        jobs.append(Job(s.plan, gpu, np.random.default_rng(0), maker.sizes))
    assert_jobs_match(jobs)


def test_a_large_convolution_fits_apples_threadgroups_as_printed():
    """TILEWRIGHT_TEST_CANDIDATES=20 samples a thousand."""
    model, shared = conv((1, 256, 64, 64), (256, 256, 3, 3), pads=[1] * 4), []
    kernels = [kernel_for(M1, model, 0, name) for name in ("direct", "winograd2", "winograd4", "winograd6")]
    points = [(kernel, candidate.choices) for kernel in kernels for candidate in candidates(kernel, M1)]
    sources = {
        compile_kernel(scheduled(k, M1, c).plan, M1).source() for k, c in Random(0).sample(points, 50 * COUNT)
    }
    for source in sources:
        shared.append(
            16 * max(map(int, re.findall(r"threadgroup int4 tw_shared\[(\d+)\]", source)), default=0)
        )
        assert max(map(int, re.findall(r"max_total_threads_per_threadgroup\((\d+)\)", source))) <= 1024
    assert len(sources) == 50 * COUNT
    assert min(shared) > 0 and 24 * 1024 < max(shared) <= 32 * 1024


@pytest.mark.parametrize("gpu", [T4, VEGA, M1])
def test_the_default_large_matmul_makes_a_sixteenth_of_the_naive_loads_or_fewer(gpu):
    """The choices for 4096 are run on a corner of it. Each block loads as much at any size."""

    def matmul(size):
        a, b = te.placeholder((size, size)), te.placeholder((size, size))
        return Kernel.of([a, b, ops.matmul(a, b)])

    choices = candidates(matmul(4096), gpu)[0].choices
    job = Job(scheduled(matmul(256), gpu, choices).plan, gpu, np.random.default_rng(0))
    naive = 2 * 256**3 * 4
    assert 0 < sum(gpu_shim.global_loads(job.program, job.code.texts, job.inputs)) <= naive / 16
