"""Attention on a GPU: every candidate against the interpreter, and the interpreter against the CPU's form."""

import math
import os
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from gpu_runner import A100, H100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match
from kernel_runner import assert_close, random_inputs
from spaces.workloads import scheduled

from tilewright import te
from tilewright.backends import candidates
from tilewright.graph.online_attention import fitting_tile
from tilewright.ir.evaluate import evaluate
from tilewright.ir.stage import Kernel
from tilewright.lower import lower_for_gpu
from tilewright.ops.attention import causal_attention
from tilewright.target import parse_target

COUNT = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "2"))
SMALL = replace(OPENCL, max_threads=64, max_block=(64, 16, 4), shared_bytes=4096)
TOKENS, PAST = te.symbol("tokens"), te.symbol("past")

# Tokens, heads, groups, keys, the widths of a key and of a value, and what else `causal` takes.
CAUSAL = {
    "prompt": (TOKENS, 2, 1, TOKENS + PAST, 32, 32, {}),
    "one token": (1, 6, 2, PAST + TOKENS, 64, 64, {}, "", TOKENS),
    "odd prompt": (37, 1, 1, 150, 10, 23, {"window": 20, "softcap": 2.0}),
    "odd token": (1, 2, 2, 150, 10, 23, {"window": 70}),
}
SIZES = {TOKENS: 70, PAST: 67}


def causal(gpu, tokens, heads, groups, keys, width, depth, attributes, half="", tiled_for=None):
    q = te.placeholder((1, tokens, heads, width), name="q")
    k, v = (te.placeholder((1, groups, keys, n), "float16", name) for n, name in ((width, "k"), (depth, "v")))
    tile = gpu and fitting_tile(gpu, tiled_for or tokens, width, depth, half)
    return Kernel.of([q, k, v, causal_attention(q, k, v, scale=0.3, tile=tile, **attributes)])


def sampled(kernel, gpu, count):
    favourite, *others = candidates(kernel, gpu)
    chosen = [favourite, *Random(gpu.kind).sample(others, min(count - 1, len(others)))]
    return [scheduled(kernel, gpu, candidate.choices).plan for candidate in chosen]


def jobs_of(kernel, gpu, count=COUNT):
    sizes = {var: SIZES[var] for var in kernel.sizes}
    return [Job(plan, gpu, np.random.default_rng(0), sizes) for plan in sampled(kernel, gpu, count)]


@pytest.mark.parametrize("name", CAUSAL)
def test_the_online_softmax_equals_the_cpus_form(name):
    kernels = [causal(gpu, *CAUSAL[name]) for gpu in (M1, None)]
    arrays = random_inputs(kernels[0], np.random.default_rng(0), SIZES)
    assert_close(*(evaluate(x.outputs, dict(zip(x.inputs, arrays)), SIZES)[0] for x in kernels))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gpus"), [*zip(CAUSAL, [(A100, M1), (H100, VEGA), (VEGA, SMALL), (T4, OPENCL)])]
)
def test_causal_candidates_are_right(name, gpus):
    assert_jobs_match([job for gpu in gpus for job in jobs_of(causal(gpu, *CAUSAL[name]), gpu)])


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [SMALL, M1, T4, H100], ids=lambda gpu: gpu.kind + gpu.arch)
def test_heads_of_any_width_fit_the_device(gpu):
    random = Random(gpu.device)
    for _ in range(2 * COUNT):
        width, depth = (random.choice([8, 40, 64, 80, 128, 256]) for _ in range(2))
        tokens, half = random.choice([1, 5, 50, TOKENS]), random.choice(["", "float16", "bfloat16"])
        tiled_for = random.choice([1, TOKENS]) if tokens == 1 else None  # as a prompt's second kernel is
        kernel = causal(
            gpu, tokens, 64, random.choice([1, 8]), TOKENS + 60, width, depth, {}, half, tiled_for
        )
        for launch in (x for plan in sampled(kernel, gpu, 2) for x in lower_for_gpu(plan, gpu).launches):
            assert launch.shared_bytes <= gpu.shared_bytes and math.prod(launch.threads) <= gpu.max_threads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "across", "parts"),
    [((1, 1, 1, PAST + TOKENS, 64, 64, {}), 64, 1), (CAUSAL["odd token"], 32, 2)],
    ids=["a loop of symbolic length", "a loop that ends in a test of the thread"],
)
def test_pocl_takes_no_barrier_to_be_in_a_branch(case, across, parts):
    gpu = parse_target("opencl")
    kernel, choices = causal(gpu, *case), {"instruction": "fma", "across": across, "down": 1, "parts": parts}
    job = Job(scheduled(kernel, gpu, choices).plan, gpu, np.random.default_rng(0), SIZES)
    job.check(job.on_device())


def test_one_token_is_split_over_keys_and_a_long_prompt_is_not():
    def parts(tokens):
        return candidates(causal(A100, tokens, 32, 8, 4096, 128, 128, {}), A100)[0].choices["parts"]

    assert parts(1) >= 8 and parts(4096) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gpu"), [("prompt", H100), ("odd prompt", T4)])
def test_a_prompt_in_half_precision_runs_on_tensor_cores(name, gpu):
    """A weight may round the other way, which moves a result by one part in 2,048 of that weight's value."""
    jobs = jobs_of(causal(gpu, *CAUSAL[name], "float16"), gpu)
    assert_jobs_match(jobs, tolerance=2**-11)
    assert all(job.code.source().count("mma.sync") >= 2 for job in jobs)
