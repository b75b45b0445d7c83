"""Exported libraries against the fake drivers. `test_gpu_libraries.py` runs these in a sanitized process."""

import _ctypes
import contextlib
import ctypes
import functools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import exported
import numpy as np
import pytest
from exported import Failure, Loaded, assert_same, export_with
from fake_drivers import fake_driver
from fake_drivers.libraries import serve
from fake_drivers.tensors import Stream
from onnx_builder import Builder, randn, run_onnxruntime
from runtime.gpu_programs import NEGATIVE, THREADS, scale_twice, source
from small_models import assert_close, running_sums
from tiny_decoders import onnx_decoder, onnx_logits, some_tokens, write_folder

from tilewright.runtime import Model, TensorSpec

BAD_ARGUMENT, NO_DEVICE, OUT_OF_MEMORY, BAD_INPUT, DEVICE_FAILED = 1, 3, 4, 5, 6
TOO_BRIGHT = "the first pixel is too bright"
SHARED_BYTES = {"cuda": 60_000, "rocm": 16, "metal": 16}
every_kind = pytest.mark.parametrize("kind", ["cuda", "rocm", "metal"])

del os.environ["LD_PRELOAD"]  # the compilers need no sanitizer


def scripted(kind):
    """Launches twice, reads a result, grows the buffer that holds it, and launches again."""
    fixed = scale_twice(kind, shared_bytes=SHARED_BYTES[kind], overlaps=True, warp=32)
    grid, nbytes = (["div", "size", ["sum", THREADS - 1, 1, "size0"], THREADS], 1, 1), ["sum", 0, 4, "size0"]
    first = ["launch", 0, *grid, "size0"]
    too_bright = ["lt", "bool", ["cast", "float32", 100.0], ["read", "float32", 7, 0]]
    script = [
        *(["reserve", 7, nbytes], first, first, ["if", too_bright, [["fail", 1]], []]),
        *(["reserve", 7, ["sum", 0, 8, "size0"]], ["reserve", 1, nbytes], ["launch", 1, *grid, "size0"]),
        ["let", "size1", "size0"],
    ]
    pixels, y = (TensorSpec(name, ("n",), "float32") for name in ("pixels", "y"))
    specs = {"inputs": (pixels,), "outputs": (y, *fixed.outputs[1:])}
    return replace(fixed, **specs, temporaries=(0, 1, 0), script=script, refusals=(TOO_BRIGHT,))


class Library:
    def __init__(self, kind, folder):
        self.kind, self.program = kind, scripted(kind)
        counting = (
            *exported.SANITIZED,
            "-Qunused-arguments",
            "-include",
            f"{exported.PROGRAMS}/counted_heap.h",
        )
        with mock.patch.object(exported, "SANITIZED", counting):
            self.folder = export_with(Model(self.program.engine()), folder, sanitize=True)
        loaded = ctypes.CDLL(self.folder / "libmodel.so")
        self.blocks, self.calls, self.failing_call = (
            ctypes.c_long.in_dll(loaded, f"heap_{name}") for name in ("blocks", "calls", "failing_call")
        )

    def create(self, **options):
        return Loaded(self.folder, weights_path=bytes(self.folder / "model.weights"), **options)

    @contextlib.contextmanager
    def on(self, **settings):
        """Afterwards nothing may be left, on the device or the heap, and the thread is as it was."""
        with fake_driver(self.kind, **settings) as gpu:
            gpu.remember(self.program.kernels[0].image, source(self.kind), self.program.arch)
            serve(gpu, self.kind)
            yield gpu
            assert_tidy(gpu, self)


def assert_tidy(gpu, library):
    assert not gpu.misuses
    assert not gpu.held()
    assert library.blocks.value == 0
    match library.kind:
        case "cuda":
            assert gpu.api.retained == gpu.api.thread.contexts == gpu.api.swept == []
        case "rocm":
            assert gpu.api.thread.device == 0
        case "metal":
            assert not gpu.api.objc.objects and not gpu.api.objc.thread.pools


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return functools.cache(lambda kind: Library(kind, tmp_path_factory.mktemp(kind) / "out"))


@pytest.fixture
def library(libraries, kind):
    return libraries(kind)


def check(instance, size=100):
    pixels = np.random.default_rng(size).random(size, np.float32)
    assert np.array_equal(instance.run({"pixels": pixels})[0], pixels * 3 * 0.5)


@contextlib.contextmanager
def failing(status, message):
    with pytest.raises(Failure, match=message) as caught:
        yield
    assert caught.value.status == status


@every_kind
def test_a_compiled_model_gives_what_onnx_runtime_does(kind, tmp_path):
    with fake_driver(kind) as gpu:
        export_with(model := running_sums(), tmp_path / "out", target=kind)
        serve(gpu, kind)
        with Loaded(tmp_path / "out") as instance:
            for steps in (2, 70, 1):
                feeds = {"rows": randn(steps, 3)}
                assert_close(instance.run(feeds), run_onnxruntime(model, feeds))
        assert not gpu.held()


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_device_tensors_are_used_in_order_on_the_callers_stream(kind, tmp_path):
    b, x = Builder(), randn(5, 4)
    model = b.model(b.node("Neg", b.input(x, dims=["n", 4])))
    with fake_driver(kind, count=2) as gpu:
        export_with(model, tmp_path / "out", target=kind, sanitize=True)
        serve(gpu, kind)
        with Loaded(tmp_path / "out") as instance:
            stream, other = Stream(gpu), Stream(gpu)
            given, first, second, third = (stream.tensor(x * k) for k in range(1, 5))
            instance.run_into([given], [first], stream.cuda_stream)
            given.overwrite(x + 1)
            instance.run_into([given], [second], stream.cuda_stream)
            assert not gpu.launches
            instance.run_into([first], [third], other.cuda_stream)
            gpu.wait_for(other.record)
            assert_same([stream.download(y) for y in (first, second, third)], [-x, -(x + 1), x])
            instance.run_into([third], [third])
            assert_same([stream.download(third)], [-x])
            assert not gpu.copied
            instance.run_into([given], [result := np.empty_like(x)], stream.cuda_stream)
            assert_same([result], [-(x + 1)])
            for bad in (Stream(gpu, device=1).tensor(x), stream.tensor(randn(4, 5).T)):
                with failing(BAD_ARGUMENT, "on a GPU, so it must be aligned, in row-major order and on .* 0"):
                    instance.run_into([bad], [first])


def test_a_decoders_state_stays_on_the_device_if_it_is_there(tmp_path):
    model, tokens = onnx_decoder("Concat"), some_tokens(5)
    with fake_driver("cuda") as gpu:
        export_with(write_folder(tmp_path / "in", model), tmp_path / "out", target="cuda", sanitize=True)
        serve(gpu, "cuda")
        stream, expected, zeros = Stream(gpu), onnx_logits(model, tokens), np.zeros((2, 9, 64), "float32")
        logits, bound = np.empty_like(expected[0]), 1e-4 * np.abs(expected).max()
        on_gpu = stream.tensor(zeros[0])
        with Loaded(tmp_path / "out") as instance:
            for state, most in ((on_gpu, logits.nbytes), (zeros[1], zeros[1].nbytes)):
                gpu.copied.clear()
                for start, stop in ((0, 3), (3, 4), (4, 5)):
                    inputs = [tokens[start:stop], np.array(start), state]
                    instance.run_into(inputs, [logits], stream.cuda_stream)
                    np.testing.assert_allclose(logits, expected[stop - 1], rtol=0, atol=bound)
                assert max(nbytes for _, nbytes in gpu.copied) == most
            assert_same([zeros[1]], [stream.download(on_gpu)])


def test_metal_has_no_streams(libraries):
    library = libraries("metal")
    with library.on(), library.create() as instance, failing(BAD_ARGUMENT, "only cuda and rocm have streams"):
        instance.run_into([randn(3)], [randn(3), np.zeros(3, "uint8"), np.zeros((0, 2), "int64")], 0)


@every_kind
def test_sizes_grow_and_shrink_on_the_chosen_device(library):
    with library.on(count=2) as gpu, library.create(device_index=1) as instance:
        for size in (100, 3, 5000, 100):
            check(instance, size)
        assert {thing.device for thing in gpu.held()} == {1}


@every_kind
def test_a_refused_input_fails_one_run_and_no_more(library):
    with library.on(max_grid=(50, 50, 50)), library.create() as instance:
        for first, message in ((-1, NEGATIVE), (99, f"{TOO_BRIGHT} In this run n is 2")):
            with failing(BAD_INPUT, message):
                instance.run({"pixels": np.float32([first, 0])})
        if library.kind != "metal":  # which states no limit
            with failing(BAD_INPUT, "needs 51 blocks along x"):
                check(instance, 51 * THREADS)
        check(instance)


@every_kind
def test_a_run_that_exhausts_the_device_leaves_the_instance_usable(library):
    with library.on(memory=20_000), library.create() as instance:
        with failing(OUT_OF_MEMORY, "out of GPU memory"):
            check(instance, 6000)
        check(instance)


@every_kind
def test_a_fault_is_a_status(library):
    with library.on(faulty_launch=1), library.create() as instance:
        for _ in range(2):
            with failing(DEVICE_FAILED, "failed while running a kernel"):
                check(instance)


@every_kind
def test_a_device_that_is_absent_or_too_small_is_refused(library):
    cases = [
        ({"count": 0}, 0, "finds no device"),
        ({"count": 2}, 2, "no .* device 2. Choose a device_index from 0 to 1"),
        ({"shared_bytes": 8}, 0, "bytes of shared memory, and Fake .* allows 8"),
        ({"warp": 16}, 0, "needs 32 threads in a warp"),
        *[({"max_threads": 32}, 0, "needs 64 threads in a block")] * (library.kind != "metal"),
        *[({"arch": "sm_90"}, 0, "built for sm_80, but Fake A100 is sm_90")] * (library.kind == "cuda"),
        *[({"arch": "sm_87"}, 0, "built for sm_80, but Fake A100 is sm_87")] * (library.kind == "cuda"),
        *[({"arch": "gfx90a"}, 0, "built for gfx906, but Fake MI50 is gfx90a")] * (library.kind == "rocm"),
    ]
    for settings, index, message in cases:
        with library.on(**settings), failing(NO_DEVICE, message):
            library.create(device_index=index)


def test_a_forked_child_is_refused_and_leaves_the_device_to_its_parent(libraries):
    library = libraries("rocm")
    with library.on() as gpu, library.create() as instance:
        if not (child := os.fork()):
            gpu.calls.clear()
            try:
                for use in (library.create, lambda: check(instance)):
                    with failing(NO_DEVICE, "forked after its parent had used it"):
                        use()
                instance.close()
                os._exit(len(gpu.calls))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        check(instance)


def live_through_one_failure(library):
    """The failures in the life of an instance."""
    try:
        instance = library.create()
    except Failure as failure:
        return [failure]
    failures = []
    with instance:
        for size in (10, 200):
            try:
                check(instance, size)
            except Failure as failure:
                failures.append(failure)
                check(instance, size)
    return failures


@every_kind
def test_any_call_of_the_driver_may_fail(library):
    with library.on() as gpu:
        assert not live_through_one_failure(library) and len(gpu.calls) > 30
        for position, call in enumerate(list(gpu.calls)):
            gpu.calls, gpu.failing_call = [], position
            failures = live_through_one_failure(library)
            only_tidies = re.search("Free|Destroy|Unload|Ctx(Release|Push|Pop)|etDevice$", call)
            assert len(failures) == 1 or (only_tidies and not failures), call
            assert all(x.status in (NO_DEVICE, OUT_OF_MEMORY, DEVICE_FAILED) and str(x) for x in failures)
            if "CtxPush" in call:  # then only the end of the context can free some things
                gpu.api.swept.clear()
            assert_tidy(gpu, library)


@every_kind
def test_any_allocation_on_the_host_may_fail(library):
    with library.on() as gpu:
        library.calls.value = 0
        assert not live_through_one_failure(library) and library.calls.value > 10
        for position in range(library.calls.value):
            library.calls.value, library.failing_call.value = 0, position
            failures = live_through_one_failure(library)
            library.failing_call.value = -1
            assert [failure.status for failure in failures] == [OUT_OF_MEMORY]
            assert_tidy(gpu, library)


@every_kind
def test_threads_create_run_and_destroy_and_the_library_is_loaded_again(library, tmp_path):
    folder = shutil.copytree(library.folder, tmp_path / "copy")

    def session():
        def work(size):
            with Loaded(folder) as own:
                check(own, size)
                check(shared, size)

        with Loaded(folder) as shared, ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(1, 51)))
        for _ in range(51):
            _ctypes.dlclose(shared._library._handle)
        with pytest.raises(OSError):
            ctypes.CDLL(folder / "libmodel.so", os.RTLD_NOLOAD)

    with library.on(count=2) as gpu, ThreadPoolExecutor(1) as secondary:
        for _ in range(2):
            secondary.submit(session).result()
        assert gpu.launches == 2 * 100 * 3


@pytest.mark.parametrize(("version", "is_early"), [(12030, True), (12020, False)])
def test_cuda_updates_its_graphs_and_starts_kernels_early_if_it_can(libraries, version, is_early):
    library = libraries("cuda")
    with library.on(arch="sm_86") as gpu:
        gpu.api.version = version
        with library.create() as instance:
            for size in (99, 5, 99, 5, 6, 7, 8, 500):
                check(instance, size)
            assert gpu.api.graphs == [[False, is_early], [False]]


def test_metal_puts_the_faster_device_first_and_asks_each_pipeline(libraries):
    library = libraries("metal")
    with library.on(count=3) as gpu:
        gpu.api.low_power = (0,)
        for index, ordinal in enumerate((1, 2, 0)):
            with library.create(device_index=index):
                assert {thing.device for thing in gpu.held()} == {ordinal}
        gpu.api.pipeline_threads = 32
        with failing(NO_DEVICE, "needs 64 threads in a block, and its pipeline on Fake M1 allows 32"):
            library.create()
