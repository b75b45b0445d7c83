"""What only a real GPU can settle, the most basic first. A back end with no GPU here is skipped.

Run `pytest -m gpu -n auto`, or `benchmarks/gpu.py`, which gives each test a process of its own.
"""

import itertools
import os
from dataclasses import replace
from random import Random

import numpy as np
import onnxruntime
import pytest
from codegen.operations import assert_identical, exact_operations, pairs
from gpu_runner import Job
from lower.random_kernels import KernelMaker, random_schedule
from onnx_builder import Builder, randn
from runtime.gpu_programs import check, scale_twice, source
from small_models import assert_right, classifier, embedding, running_sums
from spaces.gpu import test_gpu_attention as attention
from spaces.gpu import test_gpu_narrow_types as narrow
from spaces.gpu import test_gpu_packed as packed
from spaces.gpu.gpu_workloads import CONTRACTIONS, OTHERS, kernel_for, sampled_jobs

import tilewright as tw
from tilewright import ops, te
from tilewright.cli.demo import resnet18
from tilewright.codegen import GpuCode
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import DTYPES
from tilewright.runtime.gpu import find_devices
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.gpu.tensors import GpuId, on_device, zeros
from tilewright.select.records import read_records
from tilewright.target import parse_target

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
COUNT = int(os.environ.get("TILEWRIGHT_TEST_CANDIDATES", "6"))
assert_equal = np.testing.assert_array_equal


@pytest.fixture(params=["cuda", "rocm", "metal", "opencl"])
def gpu(request):
    try:
        find_devices(request.param)
    except tw.TargetError as error:
        pytest.skip(str(error))
    if request.param == "opencl" and not os.environ.get("TILEWRIGHT_TEST_ANY_DEVICE"):
        import pyopencl

        if not any(
            d.type & pyopencl.device_type.GPU for p in pyopencl.get_platforms() for d in p.get_devices()
        ):
            pytest.skip("the only OpenCL device is a CPU")
    return parse_target(request.param)


def test_memory_is_cleared_written_and_read(gpu):
    device = GpuId(gpu.kind, gpu.index)
    for count in (3, 3 << 20):  # with our staging and without
        assert not zeros(device, (count,), "uint8").numpy().any()
        assert_equal(on_device(device, array := randn(count)).numpy(), array)


def test_a_handwritten_kernel_runs_and_is_timed(gpu):
    program = scale_twice(gpu.kind)
    kernel = replace(program.kernels[0], image=compile_source(source(gpu.kind), gpu).image)
    executable = GpuExecutable(replace(program, arch=gpu.arch, kernels=(kernel,)))
    check(executable)
    assert executable.time(5) > 0


def test_a_small_network_is_right(gpu):
    model, feeds = classifier()
    assert_right(tw.compile(model, target=gpu), model, feeds)


def test_new_sizes_update_the_launches(gpu):
    b = Builder()
    x = b.input(randn(1, 32), dims=["n", 32])
    model = b.model(b.node("Softmax", b.node("MatMul", b.node("Relu", x), randn(32, 48) / 8)))
    compiled = tw.compile(model, target=gpu)
    for n in (70, 5, 1, 300, 5, 0, 2):
        assert_right(compiled, model, {"x0": randn(n, 32)})


def test_branches_and_loops_read_from_the_device(gpu):
    compiled = tw.compile(model := running_sums(), target=gpu)
    for steps in (2, 70, 1):
        assert_right(compiled, model, {"rows": randn(steps, 3)})


def test_pytorchs_tensors_are_used_in_order_on_its_streams(gpu):
    torch = pytest.importorskip("torch")
    if gpu.kind not in ("cuda", "rocm") or not torch.cuda.is_available():
        pytest.skip("PyTorch has no such device")
    x = te.placeholder((te.symbol("n"), 2048), name="x")
    doubled = tw.build([x, te.compute(x.shape, lambda i, j: x[i, j] * 2, "y")], target=gpu)
    for stream, is_given in itertools.product(
        (torch.cuda.default_stream(), torch.cuda.Stream()), (False, True)
    ):
        with torch.cuda.stream(stream):
            pairs, slow = [], torch.randn(2048, 2048, device="cuda")
            for rows in range(2000, 2020):
                given = (slow @ slow)[:rows] + rows  # which is far from done when our call is made
                result = torch.from_dlpack(doubled(given, stream=stream if is_given else None))
                pairs.append((result + 0, given * 2))
                given.zero_()
            assert all(torch.equal(*pair) for pair in pairs)


def test_torch_compile_takes_a_model_on_the_gpu(gpu):
    torch = pytest.importorskip("torch")
    if gpu.kind not in ("cuda", "rocm") or not torch.cuda.is_available():
        pytest.skip("PyTorch has no such device")
    layer = torch.nn.TransformerEncoderLayer(64, 4, 96).eval().cuda()
    ours = torch.compile(layer, backend="tilewright", fullgraph=True)
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for length in (9, 20, 33):
            layer.linear2.bias.data.add_(1)
            x = torch.randn(length, 2, 64, device="cuda")
            torch.testing.assert_close(ours(x), layer(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("format", ["Q4_0", "Q8_0", "F16"])
def test_a_decoder_keeps_its_cache_as_that_grows(gpu, format, tmp_path):
    from tiny_decoders import TinyGguf, check_feeding, some_tokens  # no other test needs its packages

    model, tokens = TinyGguf(format=format, width=64, context=700), some_tokens(600)
    sequence = tw.LanguageModel(model.write(tmp_path / "m.gguf"), target=gpu.kind).start()
    check_feeding(sequence, tokens, model.logits(tokens), [1, 2, 70, 71, 72, 511, 512, 513, 599, 600], 5e-3)


@pytest.mark.parametrize("name", [*CONTRACTIONS, *OTHERS])
@pytest.mark.parametrize("half", ["", "float16", "bfloat16"])
def test_candidates_are_right(gpu, name, half):
    model, anchor, algorithm = (CONTRACTIONS | OTHERS)[name]
    kernel = kernel_for(gpu, model, anchor, "direct" if half else algorithm, half)
    for job in sampled_jobs(kernel, gpu, COUNT, name):
        job.check(job.on_device(), 1e-4 if "winograd" in name else 1e-5)


@pytest.mark.parametrize(
    ("name", "half"),
    [*((name, "") for name in attention.CAUSAL), ("prompt", "float16"), ("odd prompt", "float16")],
)
def test_attentions_candidates_are_right(gpu, name, half):
    kernel = attention.causal(gpu, *attention.CAUSAL[name], *[half] * bool(half))
    for job in attention.jobs_of(kernel, gpu, COUNT):
        job.check(job.on_device(), 2**-11 if half else 1e-5)


@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8"), ("int8", "int8")], ids="-".join)
def test_products_of_bytes_are_exact(gpu, types):
    for kernel in (narrow.byte_matmul(types), narrow.byte_matmul(types, columns=8), narrow.byte_conv(types)):
        for job in narrow.over_the_whole_range(sampled_jobs(kernel, gpu, COUNT // 2, "bytes")):
            job.check(job.on_device())


@pytest.mark.parametrize("name", packed.FORMATS)
def test_the_candidates_for_packed_weights_are_right(gpu, name):
    for rows in (1, 37):
        jobs = sampled_jobs(packed.product(rows, packed.FORMATS[name]), gpu, COUNT // 2, name)
        for job in packed.with_random_codes(jobs):
            job.check(job.on_device())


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
        assert_equal(next(iter(compiled.run(feeds[turn % 2]).values())), first[turn % 2])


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
