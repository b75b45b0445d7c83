"""Exported GPU models: OpenCL's on PoCL, and the others against fake drivers."""

import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib
from exported import (
    PROGRAMS,
    STRICT,
    Failure,
    Loaded,
    execute,
    export_with,
    run_example,
    run_like_a_test_runner,
)
from onnx_builder import Builder, randn
from runtime.gpu_programs import scale_twice
from small_models import embedding

import tilewright as tw
from tilewright.runtime import Model

pytestmark = pytest.mark.slow

NO_DEVICE, OUT_OF_MEMORY, BAD_INPUT = 3, 4, 5


def assert_same(instance, compiled, feeds):
    for ours, theirs in zip(instance.run(feeds), compiled.run(feeds).values(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_example_gives_pythons_numbers(tmp_path):
    model, feeds = embedding()
    compiled = tw.compile(model, target="opencl")
    (want,) = compiled.run(feeds).values()
    (got,) = run_example(export_with(compiled, tmp_path / "out"), feeds, [want])
    assert np.array_equal(got, want)


def test_a_test_runner_leaves_nothing_behind(tmp_path):
    b = Builder()
    compiled, feeds = (
        tw.compile(b.model(b.node("Mul", b.input(randn(40)), randn(40))), target="opencl"),
        b.feeds,
    )
    # PoCL leaks once in any process that compiles, so its cache is filled first, and nothing is suppressed.
    with Loaded(export_with(compiled, tmp_path / "plain")) as instance:
        assert_same(instance, compiled, feeds)
    folder = export_with(compiled, tmp_path / "out", sanitize=True)
    env = {"ASAN_OPTIONS": "use_sigaltstack=0"}  # PoCL's LLVM puts a stack of its own in that one's place
    expected = compiled.run(feeds).values()
    run_like_a_test_runner(folder, feeds, expected, sanitize=True, counts_threads=False, env=env)


def test_several_libraries_start_opencl_at_the_same_moment(tmp_path):
    folder = export_with(Model(scale_twice("opencl").engine()), tmp_path / "out")
    copies = [shutil.copytree(folder, tmp_path / name) / "libmodel.so" for name in "abc"]
    source = PROGRAMS / "at_once.c"
    execute("cc", *STRICT, f"-I{folder}", source, "-pthread", "-ldl", "-o", program := tmp_path / "at_once")
    for _ in range(3):
        assert execute(program, *copies) == "created\n" * 3


def test_a_cache_grows_from_nothing_and_a_bad_token_fails_one_run(tmp_path):
    b, cache = Builder(), randn(2, 0, 8)
    rows = b.node("Gather", randn(10, 8), b.input(np.int64([[0]]), "ids", ["batch", "length"]))
    longer = b.node("Concat", b.input(cache, "cache", ["batch", "past", 8]), rows, axis=1)
    compiled = tw.compile(b.model(longer), target="opencl")
    with Loaded(export_with(compiled, tmp_path / "out")) as instance:
        with pytest.raises(Failure, match="In this run batch is 2, length is 1, past is 0") as caught:
            instance.run({"ids": np.int64([[3], [10]]), "cache": cache})
        assert caught.value.status == BAD_INPUT
        for length in (5, 1, 1):
            feeds = {"ids": np.arange(2 * length).reshape(2, length), "cache": cache}
            assert_same(instance, compiled, feeds)
            (cache,) = instance.run(feeds)


def test_sizes_come_from_data_and_may_be_too_large(tmp_path):
    b = Builder()
    ones = b.node("Expand", b.input(np.float32([1])), b.input(np.int64([2, 2])))
    kept = b.node("Compress", ones, b.input([True], dims=["n"]), axis=0)
    compiled = tw.compile(b.model(ones, kept), target="opencl")
    with Loaded(export_with(compiled, tmp_path / "out")) as instance:
        feeds = {"x0": np.float32([7]), "x1": np.int64([2**32, 2**32]), "x2": np.array([True])}
        with pytest.raises(Failure, match="a tensor would have") as caught:
            instance.run(feeds)
        assert caught.value.status == OUT_OF_MEMORY
        for rows in (5, 1, 300):
            assert_same(
                instance, compiled, feeds | {"x1": np.int64([rows, 3]), "x2": np.arange(rows) % 2 == 1}
            )


def test_a_stored_program_with_a_script_is_exported(tmp_path):
    path = Path(__file__).parents[1] / "stored" / "version2_opencl.tw"
    model = tw.load(path)
    feeds = {x.name: np.ones(x.shape_with([3] * len(x.shape)), x.dtype) for x in model.inputs}
    with Loaded(export_with(path, tmp_path / "out")) as instance:
        assert_same(instance, model, feeds)


def test_opencl_says_what_it_lacks_or_cannot_compile(tmp_path):
    program = scale_twice("opencl")
    broken = replace(program, kernels=(replace(program.kernels[0], image=b"this is not OpenCL"),))
    folder = export_with(Model(broken.engine()), tmp_path / "out")
    for index, message in ((99, "no OpenCL device 99"), (0, r"(?s)cannot compile kernel 'scale_it'.*'this'")):
        with pytest.raises(Failure, match=message) as caught:
            Loaded(folder, device_index=index)
        assert caught.value.status == NO_DEVICE
    (tmp_path / "no_drivers").mkdir()
    with pytest.raises(AssertionError, match="OpenCL finds no device"):
        like = [np.empty(0)] * len(program.outputs)
        run_example(
            folder, {"pixels": randn(100)}, like, env={"OCL_ICD_VENDORS": str(tmp_path / "no_drivers")}
        )


def test_a_missing_driver_is_a_status(tmp_path):
    with pytest.raises(Failure, match="cannot load Metal") as caught:
        Loaded(export_with(Model(scale_twice("metal").engine()), tmp_path / "out"))
    assert caught.value.status == NO_DEVICE


@pytest.mark.parametrize(("kind", "system"), [("cuda", "macos-aarch64"), ("metal", "windows-x86_64")])
def test_a_platform_that_has_no_such_driver_is_refused(kind, system, tmp_path):
    with pytest.raises(tw.TargetError, match=f"{system} has no {kind} driver"):
        tw.export(Model(scale_twice(kind).engine()), tmp_path / "out", platform=system)


def test_cuda_hip_and_metal_pass_against_fake_drivers():
    """The fakes take the real libraries' names, and AddressSanitizer must be loaded first."""
    sanitizer = execute("clang-19", f"-print-file-name=libclang_rt.asan-{platform.machine()}.so").strip()
    env = {"LD_PRELOAD": sanitizer, "ASAN_OPTIONS": "detect_leaks=0"}  # Python's; the checks count ours
    # Under the sanitizer, NVRTC no longer finds its own files.
    env["LD_LIBRARY_PATH"] = str(Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent)
    checks = Path(__file__).with_name("fake_driver_checks.py")
    assert " passed" in execute(
        sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", checks, env=env
    )
