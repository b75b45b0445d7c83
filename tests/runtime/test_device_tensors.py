"""Tensors that stay on a GPU. A fake does work only when it is waited for, so a missing wait shows."""

import contextlib
import gc
import pickle

import numpy as np
import pytest
from fake_drivers import fake_driver
from fake_drivers.tensors import Stream, Tensor
from onnx_builder import Builder, randn
from small_models import embedding

import tilewright as tw
from tilewright import te
from tilewright.compat import onnxruntime as ort
from tilewright.runtime.gpu import dlpack
from tilewright.runtime.gpu.tensors import GpuId, on_device
from tilewright.runtime.model import profile_once

pytestmark = pytest.mark.slow

X = randn(6, 4)
assert_equal = np.testing.assert_array_equal


def flipping():
    """y is twice x, upside down, so computing it in the place of x would show."""
    b = Builder()
    flipped = b.node("Slice", b.input(X, "x", ["n", 4]), *np.int64([[-1], [-(2**31)], [0], [-1]]))
    model = b.model(b.node("Mul", flipped, np.float32(2)))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    return model


@pytest.fixture(scope="module", params=["cuda", "rocm"])
def machine(request):
    with fake_driver(request.param, count=2) as gpu:
        yield gpu


@pytest.fixture
def gpu(machine):
    gc.collect()
    machine.wait_for_all(0)
    machine.copied.clear()
    return machine


@pytest.fixture
def kind(gpu):
    return gpu.devices[0].kind


@pytest.fixture
def model(kind):
    return tw.compile(flipping(), target=kind)


@pytest.mark.parametrize("misaligned", [False, True])
def test_a_run_takes_and_gives_device_tensors_and_nothing_crosses_the_bus(gpu, model, misaligned):
    stream = Stream(gpu)
    model.run({"x": X})
    gpu.copied.clear()
    y = model.run({"x": stream.tensor(X, misaligned)})["y"]
    assert_equal(stream.download(model.run({"x": y})["y"]), 4 * X)
    assert not gpu.copied
    assert (y.shape, y.dtype) == (X.shape, X.dtype)
    for copy in (y.numpy(), np.from_dlpack(y, device="cpu"), pickle.loads(pickle.dumps(y)).numpy()):
        assert_equal(copy, 2 * X[::-1])


def test_a_run_on_a_stream_is_in_order_and_waits_for_nothing(gpu, model):
    stream = Stream(gpu)
    model.run({"x": X})
    x, launches = stream.tensor(X), gpu.launches
    first = model.run({"x": x}, stream=stream)["y"]
    x.overwrite(X + 1)
    second = model.run({"x": x}, stream=stream.cuda_stream)["y"]
    assert gpu.launches == launches
    assert_equal(stream.download(first), 2 * X[::-1])
    assert_equal(stream.download(second), 2 * (X + 1)[::-1])


def test_other_streams_and_the_host_wait_for_a_run_that_has_not_finished(gpu, model):
    ours, theirs = Stream(gpu), Stream(gpu)
    for read in (theirs.download, np.asarray, lambda y: model.run({"x": y})["y"].numpy()[::-1] / 2):
        x = randn(7, 4) + gpu.launches
        assert_equal(read(model.run({"x": ours.tensor(x)}, stream=ours)["y"]), 2 * x[::-1])


def test_runs_on_two_streams_take_turns_with_the_models_own_buffers(gpu, model):
    ours, theirs = Stream(gpu), Stream(gpu)
    model.run({"x": ours.tensor(X, misaligned=True)}, stream=ours)
    model.run({"x": theirs.tensor(X, misaligned=True)}, stream=theirs)
    assert not ours.record.steps and theirs.record.steps


def test_an_outputs_memory_is_used_again_but_not_while_anyone_may_read_it(gpu, model):
    stream, reader = Stream(gpu), Stream(gpu)
    x = stream.tensor(X)
    y = model.run({"x": x}, stream=stream)["y"]
    address, capsule, seen = y.handle, y.__dlpack__(stream=reader.cuda_stream), np.zeros(X.nbytes, np.uint8)
    del y
    other = model.run({"x": x}, stream=stream)["y"]
    assert other.handle != address
    reader.record.steps.append(gpu.move(seen, address, X.nbytes, 0))
    del capsule
    held = set(gpu.live)
    x.overwrite(X * 0)
    again = model.run({"x": x}, stream=stream)["y"]
    assert (again.handle, set(gpu.live)) == (address, held) and not stream.download(again).any()
    assert_equal(seen.view("float32"), other.numpy().ravel())


def test_sizes_and_checks_that_depend_on_a_device_tensor_are_read_from_it(gpu, kind):
    b, stream = Builder(), Stream(gpu)
    ones = b.node("Expand", b.input(np.float32([1])), b.input(np.int64([2, 2])))
    compiled = tw.compile(
        b.model(ones, b.node("Compress", ones, b.input([True], dims=["n"]), axis=0)), target=kind
    )
    feeds = {
        "x0": np.float32([7]),
        "x1": stream.tensor(np.int64([3, 5])),
        "x2": stream.tensor(np.array([True, False, True])),
    }
    whole, kept = map(stream.download, compiled.run(feeds, stream=stream).values())
    assert (whole.shape, kept.shape) == ((3, 5), (2, 5)) and (whole == 7).all() and (kept == 7).all()
    with pytest.raises(tw.InputError, match="lookup"):
        tw.compile(embedding()[0], target=kind).run(
            {"ids": stream.tensor(np.int64([0, 10, 1]))}, stream=stream
        )


def test_a_profile_takes_device_tensors(gpu, model):
    assert [kernel.calls for kernel in profile_once(model, {"x": Stream(gpu).tensor(X)})] == [1]


def test_a_tensor_or_a_stream_that_cannot_be_used_is_refused(gpu, model):
    stream = Stream(gpu)
    for x, message in (
        (Stream(gpu, device=1).tensor(X), r"device 1, but is needed on \w+ device 0"),
        (stream.tensor(randn(4, 6).T), r"not contiguous.*\.contiguous\(\)"),
        (stream.tensor(X.astype("float64")), "has type float64"),
        (stream.tensor(randn(6, 5)), r"has shape \[6, 5\]"),
    ):
        with pytest.raises(tw.InputError, match=message):
            model.run({"x": x})
    for bad in ("default", -1, 2, True):
        with pytest.raises(tw.InputError, match="a stream is an object such as"):
            model.run({"x": X}, stream=bad)


def test_a_function_takes_and_fills_device_tensors_even_its_own_input(gpu, kind):
    n, stream = te.symbol("n"), Stream(gpu)
    x = te.placeholder((n, 4), name="x")
    flip = tw.build([x, te.compute((n, 4), lambda i, j: x[n - 1 - i, j] * 2, "y")], target=kind)
    given, out = stream.tensor(X), stream.tensor(X * 0)
    assert_equal(stream.download(flip(given, stream=stream)), 2 * X[::-1])
    assert flip(given, out=out) is out and flip(given, out=given, stream=stream) is given
    for tensor in (given, out):
        assert_equal(stream.download(tensor), 2 * X[::-1])
    assert not gpu.copied
    assert_equal(flip(given, out=np.empty_like(X)), 4 * X)
    assert min(flip.time(given, number=1, repeat=1)) > 0


def test_a_function_makes_nothing_for_a_new_size(gpu, kind):
    x = te.placeholder((te.symbol("n"), 4), name="x")
    negated = tw.build([x, te.compute(x.shape, lambda i, j: -x[i, j], "y")], target=kind)
    negated(randn(50, 4))
    held = set(gpu.live)
    for rows in range(1, 40):
        assert_equal(negated(given := randn(rows, 4)), -given)
    assert set(gpu.live) == held
    assert_equal(negated(given := randn(900, 4)), -given)


def test_a_sessions_binding_reads_and_writes_the_devices_memory(gpu, kind):
    provider = {"cuda": "CUDAExecutionProvider", "rocm": "ROCMExecutionProvider"}[kind]
    stream = Stream(gpu)
    session = ort.InferenceSession(
        flipping(), providers=[(provider, {"user_compute_stream": stream.cuda_stream})]
    )
    value, binding = ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0), session.io_binding()
    assert_equal(session.run(None, {"x": value})[0], 2 * X[::-1], strict=True)
    gpu.copied.clear()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert (y.device_name(), y.shape()) == ("cuda", [6, 4])
    assert_equal(stream.download(y), 2 * X[::-1])

    binding.bind_input("x", "cuda", 0, np.float32, X.shape, stream.tensor(X + 1).address)
    session.run_with_iobinding(binding)
    assert binding.get_outputs() == [y]
    assert_equal(stream.download(y), 2 * (X + 1)[::-1])

    binding.bind_ortvalue_input("x", ort.OrtValue.from_dlpack(stream.tensor(X + 2)))
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, value.data_ptr())
    session.run_with_iobinding(binding)
    assert not gpu.copied
    assert_equal(binding.copy_outputs_to_cpu()[0], 2 * (X + 2)[::-1])
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([5, 4], np.float32, "cuda"))
    with pytest.raises(RuntimeError, match=r"is float32\[6, 4\], but its buffer is float32\[5, 4\]"):
        session.run_with_iobinding(binding)


def test_a_session_on_the_cpu_copies_values_that_are_on_a_gpu(gpu):
    session = ort.InferenceSession(flipping(), providers=["CPUExecutionProvider"])
    value, binding = ort.OrtValue.ortvalue_from_numpy(X * 0, "cuda"), session.io_binding()
    value.update_inplace(X)
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert_equal(Stream(gpu).download(binding.get_outputs()[0]), 2 * X[::-1])


@pytest.mark.parametrize("other", ["metal", "opencl"])
def test_metal_and_opencl_keep_their_own_tensors_and_have_no_streams(other):
    with fake_driver(other) if other == "metal" else contextlib.nullcontext():
        model = tw.compile(flipping(), target=other)
        y = model.run({"x": on_device(GpuId(other, 0), X)})["y"]
        assert_equal(model.run({"x": y})["y"].numpy(), 4 * X)
        with pytest.raises(BufferError, match=r"\.numpy\(\)"):
            y.__dlpack__()
        with pytest.raises(tw.InputError, match=f"only cuda and rocm have streams.*{other}"):
            model.run({"x": X}, stream=0)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float8_e4m3fn"])
def test_capsules_agree_with_pytorchs_in_both_directions(dtype):
    import torch

    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    capsule = theirs.__dlpack__()
    view = dlpack.view_of(capsule)
    assert (view.address, view.shape, view.dtype.name) == (theirs.data_ptr(), (2, 3), dtype)
    for version in (None, (1, 0)):
        back = torch.from_dlpack(dlpack.capsule_of(view, (1, 0), capsule, version))
        assert back.dtype == theirs.dtype and back.float().tolist() == theirs.float().tolist()


def test_an_output_that_came_back_through_another_library_is_not_reused_while_it_is_read(gpu):
    first, second = (tw.compile(flipping(), target=gpu.devices[0].kind) for _ in range(2))
    a, b = Stream(gpu), Stream(gpu)
    given, later = a.tensor(X), a.tensor(100 * X)
    first.run({"x": X}), second.run({"x": X})
    y = first.run({"x": given}, stream=a)["y"]
    theirs = Tensor(a, y.handle, X.copy())
    gpu.wait_for(a.record)
    z = second.run({"x": theirs}, stream=b)["y"]
    del y, theirs
    a.download(first.run({"x": later}, stream=a)["y"])
    assert_equal(b.download(z), 4 * X)


def test_outputs_of_alternating_sizes_keep_their_memory(gpu):
    model, stream = tw.compile(flipping(), target=gpu.devices[0].kind), Stream(gpu)
    inputs = [stream.tensor(randn(rows, 4)) for rows in (400, 8)]
    handles = [model.run({"x": x}, stream=stream)["y"]._owner for x in 3 * inputs]
    assert len(set(map(id, handles))) == 2
