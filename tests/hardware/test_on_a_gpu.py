"""What only a real GPU can settle. Run `pytest -m gpu -n auto`; a back end with no GPU here is skipped."""

import os
from dataclasses import replace
from random import Random

import numpy as np
import onnxruntime
import pytest
from codegen.operations import assert_identical, exact_operations, pairs
from gpu_runner import Job
from lower.random_kernels import KernelMaker, random_schedule
from onnx_builder import randn
from small_models import assert_right, classifier, embedding
from spaces.gpu.gpu_workloads import CONTRACTIONS, OTHERS, kernel_for, sampled_jobs

import tilewright as tw
from tilewright import ops, te
from tilewright.cli.demo import resnet18
from tilewright.codegen import GpuCode
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import DTYPES
from tilewright.runtime.gpu import find_devices
from tilewright.select.records import read_records
from tilewright.target import parse_target

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
COUNT = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "6"))


@pytest.fixture(params=["cuda", "rocm", "metal", "opencl"])
def gpu(request):
    try:
        find_devices(request.param)
    except tw.TargetError as error:
        pytest.skip(str(error))
    if request.param == "opencl":
        import pyopencl

        if not any(
            d.type & pyopencl.device_type.GPU for p in pyopencl.get_platforms() for d in p.get_devices()
        ):
            pytest.skip("the only OpenCL device is a CPU")
    return parse_target(request.param)


@pytest.mark.parametrize("name", [*CONTRACTIONS, *OTHERS])
@pytest.mark.parametrize("half", [False, True])
def test_candidates_are_right(gpu, name, half):
    model, anchor, algorithm = (CONTRACTIONS | OTHERS)[name]
    kernel = kernel_for(gpu, model, anchor, "direct" if half else algorithm, half)
    for job in sampled_jobs(kernel, gpu, COUNT, name):
        job.check(job.on_device(), 1e-4 if "winograd" in name else 1e-5)


@pytest.mark.parametrize("first", range(0, 8 * COUNT, 8))
def test_random_schedules_are_right(gpu, first):
    for random in map(Random, range(first, first + 8)):
        maker = KernelMaker(random)
        maker.dtype = maker.dtype if gpu.float64 else maker.dtype.replace("64", "32")
        job = Job(random_schedule(maker.make(), random, gpu).plan, gpu, np.random.default_rng(0), maker.sizes)
        job.check(job.on_device())


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "float64"])
def test_exact_operations_match_the_interpreter(gpu, dtype):
    operations, arrays = exact_operations(dtype), pairs(dtype)
    del operations["as float64"]
    a, b = (te.placeholder(array.shape, dtype) for array in arrays)
    results = [te.compute(a.shape, lambda i, f=f: f(a[i], b[i])) for f in operations.values()]
    got = tw.build([a, b, *results], target=gpu)(*arrays)
    assert_identical(operations, got, evaluate(results, dict(zip((a, b), arrays))))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-4), ("float16", 5e-3)])
def test_a_whole_network_is_right_every_time(gpu, precision, tolerance):
    """A race between launches, or within one, would show as a run that differs."""
    compiled = tw.compile(model := resnet18(), target=gpu, precision=precision)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = [{spec.name: randn(*spec.shape) for spec in compiled.inputs} for _ in range(2)]
    first = [next(iter(compiled.run(feed).values())) for feed in feeds]
    for feed, got in zip(feeds, first):
        want = session.run(None, feed)[0]
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
    for turn in range(100):
        np.testing.assert_array_equal(next(iter(compiled.run(feeds[turn % 2]).values())), first[turn % 2])


def test_a_saved_model_runs_and_survives_a_bad_index(gpu, tmp_path):
    model, feeds = embedding()
    tw.compile(model, target=gpu).save(tmp_path / "m.tw")
    loaded = tw.load(tmp_path / "m.tw")
    with pytest.raises(tw.InputError, match="lookup"):
        loaded.run({"ids": np.array([0, 10, 1])})
    assert_right(loaded, model, feeds)


def test_tuning_records_valid_trials(gpu, tmp_path):
    model, feeds = classifier()
    tw.tune(model, target=gpu, records=(records := tmp_path / "r.jsonl"), trials=12, quiet=True)
    found = read_records(records)
    assert found and all(record.seconds and not record.failure for record in found)
    assert_right(tw.compile(model, target=gpu, records=records), model, feeds)


def test_a_faulting_kernel_costs_one_trial(gpu, tmp_path, monkeypatch):
    """The first trial is launched on far more rows than its buffers hold."""
    x, real, faults = te.placeholder((te.symbol("n"), 4096), name="x"), GpuCode.program, iter([True])

    def program(code, sizes):
        found = real(code, sizes)
        if next(faults, False):
            found = replace(found, script=real(code, dict.fromkeys(sizes, 2**20)).script)
        return found

    monkeypatch.setattr(GpuCode, "program", program)
    tw.tune([x, ops.softmax(x)], target=gpu, records=(records := tmp_path / "r.jsonl"), trials=4, quiet=True)
    trials = [record for record in read_records(records) if record.kind == "trial"]
    assert [record.failure is None for record in trials] == [False, True, True, True]
