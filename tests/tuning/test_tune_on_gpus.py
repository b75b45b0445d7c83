"""Tuning on OpenCL, and building ahead for the back ends whose compiler is ours to call."""

import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
from small_models import assert_right, convolution

import tilewright as tw
from tilewright import ops, te
from tilewright.codegen import GpuCode
from tilewright.ir.stage import Kernel
from tilewright.kernels import kernel_task
from tilewright.select.records import read_by_task
from tilewright.target import parse_target
from tilewright.tuning.reference import Reference, random_inputs
from tilewright.tuning.timing import RunKernel, Timing
from tilewright.tuning.tuner import Budget, run_tuning

pytestmark = pytest.mark.slow


def doubled():
    x = te.placeholder((256,), name="x")
    return [x, te.compute((256,), lambda i: x[i] * 2, "y")]


def by_blocks(s, target, choose):
    block, thread = s.split("y", "i", choose("threads", [128, 32, 16, 64]))
    s.bind("y", block, "block.x")
    s.bind("y", thread, "thread.x")


def tune(path, model, trials, target="opencl", **options):
    tw.tune(model, records=path, trials=trials, target=target, quiet=True, **options)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [record for record in records if record["kind"] == "trial"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_tuned_model_stays_right(tmp_path):
    model, feeds = convolution(16, 6)
    records = tune(tmp_path / "r", model, 2)
    assert records[0]["checked"] and all(record["seconds"] for record in records)
    assert records[0]["device"] == parse_target("opencl").device
    assert_right(tw.compile(model, target="opencl", records=tmp_path / "r", threads=2), model, feeds)


def test_points_over_a_limit_cost_no_trial_and_are_not_the_default(tmp_path):
    target = "opencl -max_num_threads=32"
    records = tune(tmp_path / "r", doubled(), 10, target, space=by_blocks)
    assert sorted((r["choices"]["threads"], r["failure"]) for r in records) == [(16, None), (32, None)]
    assert "128" not in str(tw.build(doubled(), target=target, space=by_blocks).schedule)


@pytest.mark.parametrize(
    ("body", "failure"),
    [("not C", "refused: .*cannot compile"), ("__builtin_trap();", "crash"), ("", "wrong answer")],
)
def test_a_bad_kernel_costs_one_trial(tmp_path, monkeypatch, body, failure):
    real, bodies = GpuCode.program, [body]

    def spoilt(code, sizes):
        program = real(code, sizes)
        if not bodies:
            return program
        (kernel,) = program.kernels
        text = f"kernel void {kernel.name}(global float* x, global float* y) {{ {bodies.pop()} }}"
        return replace(program, kernels=(replace(kernel, image=text.encode()),))

    monkeypatch.setattr(GpuCode, "program", spoilt)
    bad, good = tune(tmp_path / "r", doubled(), 2, space=by_blocks)
    assert re.match(failure, bad["failure"]) and good["checked"]


def test_an_absent_device_is_reported_before_the_model_is_read(tmp_path):
    with pytest.raises(tw.TargetError, match="no opencl device 99"):
        tw.tune("missing.onnx", records=tmp_path / "r", target=replace(parse_target("opencl"), index=99))


def test_cuda_candidates_are_built_on_other_threads_and_each_only_once(tmp_path, monkeypatch):
    real, built_by = GpuCode.program, []
    monkeypatch.setattr(
        GpuCode, "program", lambda *a: built_by.append(threading.current_thread()) or real(*a)
    )

    class ByBlockSize:
        device, slots, remote = parse_target("nvidia/nvidia-t4"), 1, False

        def measure(self, job):
            if isinstance(job, RunKernel):
                return [job.inputs[0] * 2]
            threads = [program.kernels[0].threads[0] for program in job.programs]
            return [Timing(n * 1e-6, n / threads[0]) for n in threads]

    task = kernel_task(doubled(), ByBlockSize.device, by_blocks, None)
    run_tuning([task], tmp_path / "r", Budget(trials=9), runner=ByBlockSize(), quiet=True)
    assert task.recorded(read_by_task(tmp_path / "r")) == {"threads": 16}
    assert len(built_by) == 4 and threading.current_thread() not in built_by


def test_half_precision_may_round_either_way_but_not_be_wrong():
    a, b = te.placeholder((8, 64), "float16"), te.placeholder((64, 8), "float16")
    kernel, reference = Kernel.of([a, b, ops.matmul(a, b)]), Reference()
    inputs = random_inputs(kernel, {})
    right = (inputs[a].astype("float32") @ inputs[b].astype("float32")).astype("float16")
    assert reference.accepts(kernel, {}, inputs, [np.nextafter(right, np.float16(np.inf))])
    assert not reference.accepts(kernel, {}, inputs, [right * np.float16(1.02)])
