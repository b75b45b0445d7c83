"""Reductions that the threads of a block share."""

import numpy as np
import pytest
from gpu_runner import M1, OPENCL, T4, VEGA, Job, assert_jobs_match

import tilewright as tw
from tilewright import ops, te

pytestmark = pytest.mark.slow


def shared_among(threads, rows, axis, dtype, reduce):
    x = te.placeholder((11, 203), dtype, "x")
    s = tw.Schedule([x, reduce(x)])
    for stage in s.stages():
        blocks, row = s.split(stage, s.loops(stage)[0], rows)
        s.bind(stage, blocks, "block.x")
        s.bind(stage, row, "thread.y" if axis == "thread.x" else "thread.x")
        if s.plan.nests[stage].stage.reduction:
            s.bind(stage, s.split(stage, s.loops(stage)[-1], threads)[1], axis)
    return s


@pytest.mark.parametrize("gpu", [T4, VEGA, M1, OPENCL], ids=lambda gpu: gpu.kind)
def test_blocks_of_any_size_merge_their_totals(gpu):
    cases = [
        (128, 2, "thread.x", "float32", lambda x: ops.reduce_sum(x, axes=[1])),
        (8, 8, "thread.x", "int8", lambda x: ops.argmax(x, axes=[1])),
        (24, 8, "thread.x", "int64", lambda x: ops.reduce_min(x, axes=[1])),
        (21, 3, "thread.x", "float16", lambda x: ops.reduce_max(x, axes=[1])),
        (32, 4, "thread.y", "int32", lambda x: ops.reduce_sum(x, axes=[1])),
    ]
    jobs = [Job(shared_among(*case).plan, gpu, np.random.default_rng(0)) for case in cases]
    assert_jobs_match(jobs)
    shuffles = ["shuffle" in job.code.source("loops") for job in jobs]
    assert shuffles == [gpu.kind != "opencl"] * 3 + [False] * 2
